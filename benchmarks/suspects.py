"""Wrong labels: calibration, accuracy and suspects, beside cleanlab, and one round of review.

cleanlab needs out-of-fold probabilities. For a head it gets those of scikit-learn's tuned logistic
regression on the same features; from scratch, those of three more trainings by lowkey.
"""

import csv
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import torch
from cleanlab.filter import find_label_issues
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_predict

import lowkey
from benchmarks.harness import print_table
from lowkey.data.decoding import to_pixels
from lowkey.data.loading import load_images
from lowkey.data.sources import open_source
from lowkey.data.view import View
from lowkey.devices import pick_dtype
from lowkey.runs.folder import Run
from lowkey.training.fitting import frozen_features

IMAGES, PLANTED = 10_000, 18
SEEDS = range(3)  # cleanlab and the review get the first
HEAD_TEST_IMAGES = {"cpu": 2000, "cuda": 10_000}
PLAIN = {"set": {"loss.resist_noise": False}}
RUNS = {
    "No flags": {},
    "8 epochs": {"epochs": 8},
    "24 epochs": {"epochs": 24},
    "24 epochs, not resisting": {"epochs": 24, **PLAIN},
}
# The data, its labels, the run, and what else to measure.
ROWS = [
    ("cifar10", "worst", "No flags", "peer review"),
    ("cifar10", "random1", "No flags", "peer"),
    ("cifar10", "clean", "No flags", ""),
    ("clothing", "symmetric:0.1", "No flags", "peer"),
    ("clothing", "symmetric:0.3", "No flags", "peer"),
    ("clothing", "pair:0.2", "No flags", "peer"),
    ("clothing", "clean", "No flags", ""),
    ("cifar10", "worst", "8 epochs", "peer review"),
    ("cifar10", "random1", "8 epochs", "peer"),
    ("cifar10", "pair:0.2", "8 epochs", "peer"),
    ("cifar10", "clean", "8 epochs", ""),
    ("cifar10", "worst", "24 epochs", ""),
    ("cifar10", "worst", "24 epochs, not resisting", ""),
    ("cifar100", "symmetric:0.35", "8 epochs", ""),
]
HEADER = ["Data", "Labels", "Run", "Wrong", "Estimated", "Accuracy", "ECE", "Suspects"]
HEADER += ["Precision", "Recall", "F1", "cleanlab's F1", "Accuracy after a review"]


@cache
def arrays(folder):
    """By split, the first images and their true labels."""
    source = open_source(folder)
    side = min(168, *source.image_size)
    splits = load_images(source, View(side, side, 3, 1.0, "squash")).splits
    rows = {split: torch.arange(min(IMAGES, len(images))) for split, images in splits.items()}
    return {s: (each.take(rows[s]), each.labels[rows[s]].numpy()) for s, each in splits.items()}


def given_labels(data, truth, name, seed):
    kind, _, rate = name.partition(":")
    if kind == "clean":
        return truth
    if not rate:
        with (data / "cifar10n.csv").open() as file:
            return np.array([int(row[kind]) for row in csv.DictReader(file)][: len(truth)])
    random, classes = np.random.default_rng(seed), truth.max() + 1
    shift = random.integers(1, classes if kind == "symmetric" else 2, len(truth))
    return (truth + (random.random(len(truth)) < float(rate)) * shift) % classes


def train(data, **flags):
    """The classifier, its summary, and by reason the suspects' rows among the training images."""
    with tempfile.TemporaryDirectory() as scratch:
        classifier = lowkey.train(data, out=Path(scratch, "run"), **flags)
        run = Run(classifier.path)
        listed = [row for row in run.suspects if row["path"].startswith("train[")]
        return classifier, run.summary, {int(row["path"][6:-1]): row["reason"] for row in listed}


def from_features(classifier, pixels, labels):
    images = load_images(open_source((pixels, labels)), classifier.view).splits["train"]
    features = frozen_features(classifier)(images, pick_dtype("auto", classifier.device))
    features = classifier.model.head.directions(features.to(classifier.device)).cpu().numpy()
    grid = {"C": [0.1, 0.3, 1, 3, 10]}
    search = GridSearchCV(LogisticRegression(max_iter=1000), grid, scoring="neg_log_loss", cv=3)
    best = search.fit(features, labels).best_estimator_
    return cross_val_predict(best, features, labels, cv=5, method="predict_proba")


def from_retraining(pixels, labels, flags):
    probabilities = np.zeros((len(labels), labels.max() + 1))
    for trained, held in StratifiedKFold(3, shuffle=True, random_state=0).split(labels, labels):
        fold, *_ = train({"train": (pixels[trained], labels[trained])}, **flags, **PLAIN)
        probabilities[held] = fold.predict(pixels[held])
    return probabilities


def quality(listed, wrong):
    """Precision, recall and F1."""
    hits, count = wrong[listed].sum(), len(listed)
    return [hits / count, hits / wrong.sum(), 2 * hits / (count + wrong.sum())]


def after_review(data, listed, truth, flags):
    """The test accuracy once every suspect has its true label."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "corrections.csv")
        rows = "".join(f"train[{row}],relabel,{truth[row]}\n" for row in listed)
        file.write_text("path,action,label\n" + rows)
        return train(data, corrections=file, **flags)[1]["test"]["accuracy"]


def measure(options, name, noise, run, extras, seed):
    splits, flags = arrays(options.data / name), {**RUNS[run], "device": options.device}
    (pixels, truth), flags["seed"] = splits["train"], seed
    labels = given_labels(options.data, truth, noise, seed)
    tested = None if "epochs" in flags else HEAD_TEST_IMAGES[options.device[:4]]
    data = {"train": (pixels, labels), "test": tuple(each[:tested] for each in splits["test"])}
    classifier, summary, suspects = train(data, **flags)

    wrong, listed, test = labels != truth, list(suspects), summary["test"]
    figures = [wrong.mean(), summary["noise_rate"], test["accuracy"], test["ece"], len(listed)]
    figures += quality(listed, wrong) if wrong.any() else [np.nan] * 3
    peer = np.nan
    if "peer" in extras:
        if summary["mode"] == "head":
            probabilities = from_features(classifier, pixels, labels)
        else:
            probabilities = from_retraining(pixels, labels, flags)
        peer = quality(find_label_issues(labels, probabilities, n_jobs=1).nonzero()[0], wrong)[2]
    reviewed = after_review(data, listed, truth, flags) if "review" in extras else np.nan
    return [*figures, peer, reviewed]


def table_row(options, row):
    seeds = [measure(options, *row[:3], "" if seed else row[3], seed) for seed in SEEDS]
    means = [*np.mean(seeds, 0)[:-2], *seeds[0][-2:]]
    formats = [".1%", ".1%", ".1%", ".3f", ",.0f", *[".1%"] * 5]
    return [
        *row[:3],
        *("" if np.isnan(m) else format(m, f) for m, f in zip(means, formats, strict=True)),
    ]


def off_topic(options):
    """Photos of animals, planted among the clothes."""
    pixels, labels = arrays(options.data / "clothing")["train"]
    files = sorted((options.data / "field/strangers").iterdir())[::3][:PLANTED]
    planted = np.stack([to_pixels(file, View(168, 168, 3, 1.0, "squash")) for file in files])
    pixels = torch.cat([torch.from_numpy(planted).permute(0, 3, 1, 2), pixels])
    data = {"train": (pixels, np.concatenate([labels[::40][:PLANTED], labels]))}
    suspects = train(data, device=options.device)[2]
    found = [row for row, reason in suspects.items() if reason == "off-topic"]
    hits = sum(row < PLANTED for row in found)
    print(f"Off-topic: {hits} of {PLANTED} planted images, and {len(found) - hits} others.\n")


def main(options):
    print_table(HEADER, [table_row(options, row) for row in ROWS])
    off_topic(options)
