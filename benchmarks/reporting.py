"""The report: its time and size, and what recording for it costs during training.

The pages are those of real, short runs on random pixels, with 10,000 test images. Recording is the
time inside the functions that gather scores, output statistics, label margins and evidence; the
forward passes over held-out images, which any trainer makes, are not part of it.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks.harness import in_process, print_table, synchronize

TEST_IMAGES = 10_000


def train_on_noise(folder, classes, device):
    import numpy as np

    import lowkey

    random = np.random.default_rng(0)
    data = {
        split: (random.integers(0, 256, (count, 16, 16, 3), np.uint8), np.arange(count) % classes)
        for split, count in (("train", 2000), ("val", 1000), ("test", TEST_IMAGES))
    }
    lowkey.train(data, out=folder, model="resnet8", epochs=3, depth="fixed", device=device)


def report_seconds(folder):
    """As at the end of `lowkey train`: torch is loaded already, matplotlib is not."""
    import torch  # noqa: F401

    start = time.perf_counter()
    from lowkey.report.page import write_report

    write_report([folder])
    return time.perf_counter() - start


def command_seconds(folder):
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "lowkey", "report", folder], check=True, capture_output=True
    )
    return time.perf_counter() - start


def recording_seconds(data, scratch, device):
    os.environ["LOWKEY_CACHE"] = str(scratch / "cache")  # no features from an earlier run
    import lowkey
    from lowkey.audit import dynamics, metrics
    from lowkey.diagnostics import outputs
    from lowkey.training import results

    spent = []

    def time_calls(owner, name):
        function = getattr(owner, name)

        def timed(*args, **kwargs):
            synchronize(device)
            start = time.perf_counter()
            result = function(*args, **kwargs)
            synchronize(device)
            spent.append(time.perf_counter() - start)
            return result

        mock.patch.object(owner, name, timed).start()

    time_calls(metrics, "outcomes")
    time_calls(metrics.Outcomes, "score")
    time_calls(outputs.OutputStatistics, "update")
    time_calls(dynamics.TrainingDynamics, "update")
    time_calls(results, "save_exhibits")
    classifier = lowkey.train(data, out=scratch / "run", device=device)
    return sum(spent), classifier.summary["train_seconds"]


def main(options):
    with tempfile.TemporaryDirectory() as scratch:
        rows = []
        for classes in (10, 1000):
            folder = Path(scratch, f"classes-{classes}")
            in_process(train_on_noise, folder, classes, options.device)
            times = in_process(report_seconds, folder), command_seconds(folder)
            size = (folder / "report.html").stat().st_size / 1e6
            rows.append([f"{classes:,}", *(f"{each:.1f} s" for each in times), f"{size:.2f} MB"])
        print_table(["Classes", "At the end of training", "`lowkey report`", "Page"], rows)

        rows = []
        for name, data in (("sample", None), ("clothing", options.data / "clothing")):
            recording, training = in_process(
                recording_seconds, data, Path(scratch, name), options.device
            )
            rows.append(
                [name, f"{training:.1f} s", f"{recording:.3f} s", f"{recording / training:.2%}"]
            )
        print_table(["Default run on", "Training", "Recording", "Share"], rows)
