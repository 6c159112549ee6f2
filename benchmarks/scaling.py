"""Ten times the images, or the classes: the time and memory of each command, and of the head

Images are random 32 px PNG files, a fifth of them a test split. The head gets random features.
"""

import contextlib
import io
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import in_process, peak_memory_mb, print_table

SIZES = [(2500, 100), (25_000, 100), (25_000, 1000)]  # images and classes
HEAD_SIZES = [(2000, 10), (20_000, 10), (20_000, 100)]
FEATURES = 384


def write_folder(root, images, classes):
    random = np.random.default_rng(0)
    for number in range(images):
        folder = root / ("train" if number // classes % 5 else "test") / str(number % classes)
        folder.mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 256, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png", compress_level=0)
    return root


def cost_since(started):
    return f"{time.perf_counter() - started:.1f} s, {peak_memory_mb():,.0f} MB"


def command_cost(*arguments):
    """Without importing torch, which would hide how the rest grows."""
    import torch  # noqa: F401

    from lowkey.cli import app

    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        app(list(map(str, arguments)), standalone_mode=False)
    return cost_since(started)


def head_cost(images, classes, device):
    import torch

    from lowkey.models.pretrained import NormalizedHead
    from lowkey.training.head import fit_head

    torch.manual_seed(0)
    labels = torch.arange(images) % classes
    features = torch.randn(classes, FEATURES)[labels] + 5 * torch.randn(images, FEATURES)
    model = torch.nn.ModuleDict({"head": NormalizedHead(FEATURES, classes)}).to(device)
    started = time.perf_counter()
    fit_head(model, features, labels, torch.arange(images))
    return cost_since(started)


def main(options):
    rows, on = [], ("--device", options.device)
    for images, classes in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["LOWKEY_CACHE"] = str(Path(scratch, "cache"))
            data, run = write_folder(Path(scratch, "data"), images, classes), Path(scratch, "run")
            commands = [
                ("inspect", data),
                ("train", data, "--epochs", 1, "--out", run, *on),
                ("evaluate", run, data, *on),
                ("predict", run, data, *on),
                ("report", run),
            ]
            costs = [in_process(command_cost, *command) for command in commands]
            rows.append([f"{images:,}", f"{classes:,}", *costs])
    del os.environ["LOWKEY_CACHE"]
    print_table(["Images", "Classes", *(command[0] for command in commands)], rows)
    rows = [
        [f"{images:,}", classes, in_process(head_cost, images, classes, options.device)]
        for images, classes in HEAD_SIZES
    ]
    print_table(["Images", "Classes", "Tuning and fitting the head"], rows)
