"""Ten times the images, or the classes: the time and memory of each command, and of the head

Images are random 32 px PNG files, a fifth of them a test split. The head gets random clusters
of features, and its accuracy is on new ones. Its peer is a grid search of `LogisticRegression`.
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
HEAD_SIZES = [  # images, classes and features
    (770, 10, 384),
    (770, 10, 2688),
    (20_000, 10, 384),
    (20_000, 100, 384),
    (10_000, 1000, 384),
    (50_000, 5000, 384),
]
PEER_LOGITS = 10**7  # beyond that, scikit-learn takes many minutes
NEW_IMAGES = 5000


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


def clusters(images, classes, width):
    """The features and labels of that many images, and of new ones."""
    import torch

    torch.manual_seed(0)
    centres, spread = torch.randn(classes, width), 5 * (width / 384) ** 0.5
    for count in (images, NEW_IMAGES):
        labels = torch.arange(count) % classes
        yield centres[labels] + spread * torch.randn(count, width), labels


def head_cost(images, classes, width, device):
    import torch

    from lowkey.decay import auto_beta
    from lowkey.devices import pick_dtype
    from lowkey.models.pretrained import NormalizedHead
    from lowkey.training.head import fit_head
    from lowkey.training.plan import TUNED_FACTORS

    train, (features, labels) = clusters(images, classes, width)
    model = torch.nn.ModuleDict({"head": NormalizedHead(width, classes)}).to(device)
    betas = [factor * auto_beta(classes) for factor in TUNED_FACTORS["head"]]
    started, dtype = time.perf_counter(), pick_dtype("auto", torch.device(device))
    fit_head(model, *train, torch.arange(images), betas=betas, resist_noise=True, dtype=dtype)
    cost, predicted = cost_since(started), model.head(features.to(device)).argmax(1).cpu()
    return f"{cost}, {(predicted == labels).float().mean():.1%}"


def peer_cost(images, classes, width):
    """Five folds of three strengths, on the same centred features of unit length."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import Normalizer, StandardScaler

    train, new = ([each.numpy() for each in split] for split in clusters(images, classes, width))
    search = GridSearchCV(LogisticRegression(), {"C": [0.3, 3, 30]}, scoring="neg_log_loss")
    model = make_pipeline(StandardScaler(with_std=False), Normalizer(), search)
    started = time.perf_counter()
    model.fit(*train)
    return f"{cost_since(started)}, {(model.predict(new[0]) == new[1]).mean():.1%}"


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
        [
            *(f"{count:,}" for count in size),
            in_process(head_cost, *size, options.device),
            in_process(peer_cost, *size) if size[0] * size[1] <= PEER_LOGITS else "",
        ]
        for size in HEAD_SIZES
    ]
    print_table(["Images", "Classes", "Features", "lowkey's tuned head", "scikit-learn"], rows)
