"""Archives, tables, related images, wrong labels, review, unfamiliarity and the cache

Each is timed on 1,000 and on 10,000 images of CIFAR-10, as PNG files. Commands are timed from the
shell, start-up included, and functions after their imports.
"""

import os
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

import lowkey
from benchmarks.harness import print_table
from benchmarks.interfaces import command_seconds, write_folder
from benchmarks.peers import read_arrays
from lowkey.console import stderr
from lowkey.data import eviction
from lowkey.data.corrections import read_corrections
from lowkey.data.finding import image_files
from lowkey.data.loading import load_images
from lowkey.data.related import groups_by_features, with_related
from lowkey.data.sources import open_source
from lowkey.data.view import View
from lowkey.diagnostics import fit_calibrator
from lowkey.report.review import write_review

SIZES = (1000, 10_000)


def once(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return f"{time.perf_counter() - started:.2f} s"


def empty_cache(root):
    os.environ["LOWKEY_CACHE"] = tempfile.mkdtemp(dir=root)
    return Path(os.environ["LOWKEY_CACHE"])


def opening(root, data):
    """Python lists the images. `inspect` decodes them too."""
    table = root / "table"
    (table / "images").mkdir(parents=True)
    files = image_files([data])
    for file in files:
        os.link(file, table / "images" / file.name)
    rows = "".join(f"{file.stem},{file.parent.name}\n" for file in files)
    (table / "labels.csv").write_text(f"id,label\n{rows}")
    sources = {
        "Open a folder": data,
        "Open a table of bare ids": table,
        "Open a zip file": shutil.make_archive(root / "archive", "zip", data),
        "Open a tar.gz file": shutil.make_archive(root / "archive", "gztar", data),
    }
    for name, source in sources.items():
        empty_cache(root)
        seconds = once(open_source, source)
        empty_cache(root)
        yield name, seconds, command_seconds("inspect", source)
    yield "Open it again", once(open_source, source), command_seconds("inspect", source)


def runs(root, data, device):
    """The command's cost of a feature is what it adds to the first row."""

    def train(out, *flags):
        usual = "--epochs", 2, "--label-noise", "pair:0.3", "--device", device
        return command_seconds("train", data, "--out", root / out, *usual, *flags)

    dataset, run, files = (
        load_images(open_source(data), View(32, 32, 3)),
        root / "run",
        image_files([data]),
    )
    images, related = dataset.splits["train"], ("--set", "data.groups=related")
    yield "Train two epochs on 30% wrong labels", "", train("run")
    yield "Find related images", once(with_related, dataset), train("related", *related)
    features = torch.randn(len(images), 2688)
    yield "The same by 2,688 features", once(groups_by_features, images, images, features), ""

    corrections = root / "corrections.csv"
    corrections.write_text("path,action\n" + "".join(f"{n},keep\n" for n in images.names[::3]))
    seconds = once(read_corrections, str(corrections), dataset)
    yield "Correct a third of the labels", seconds, train("again", "--corrections", corrections)
    yield "Review", once(write_review, run), command_seconds("review", run)

    classifier = lowkey.load(run, device)
    classifier.predict(files[:64])
    seconds = command_seconds("predict", run, data, "--device", device)
    yield "Predict, with unfamiliarity", once(classifier.unfamiliarity, files), seconds
    plain = replace(classifier, familiar=None)
    yield "The same without it", once(plain.predict, files), ""


def calibrating(count):
    torch.manual_seed(0)
    for classes in (10, 1000):
        truth = torch.arange(count) % classes
        logits = torch.randn(count, classes).scatter_add(
            1, truth[:, None], torch.full((count, 1), 5.0)
        )
        labels = (truth + (torch.rand(count) < 0.3)) % classes
        name = f"`fit_calibrator`, {classes:,} classes, 30% wrong labels"
        yield name, once(fit_calibrator, logits, labels), ""


def caching(root, count):
    packs = empty_cache(root) / "images"
    packs.mkdir()
    for number in range(count):
        (packs / f"{0:016x}-{number:032x}.pack").write_bytes(bytes(100))
    yield "List a cache of as many entries", once(eviction.entries), command_seconds("cache")
    yield "Clear it", "", command_seconds("cache", "--clear")


def measure(arrays, count, device):
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        data = write_folder(root / "data", arrays, count)
        parts = (
            opening(root, data),
            runs(root, data, device),
            calibrating(count),
            caching(root, count),
        )
        return [row for part in parts for row in part]


def main(options):
    arrays = read_arrays(options.data / "cifar10", "train", max(SIZES))
    with mock.patch.dict(os.environ), mock.patch.object(stderr, "quiet", True):
        small, large = (measure(arrays, count, options.device) for count in SIZES)
    header = [f"{way}, {count:,}" for way in ("Python", "Command") for count in SIZES]
    rows = [[name, a, b, c, d] for (name, a, c), (_, b, d) in zip(small, large, strict=True)]
    print_table(["", *header], rows)
