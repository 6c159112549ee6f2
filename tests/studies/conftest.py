import json
from functools import partial

import numpy as np
import pytest

from lowkey.studies import execution


def write_images(path, *, splits=("train", "test"), count=60, seed=0):
    """Three classes of 8 px images, told apart by their brightness."""
    rng, arrays = np.random.default_rng(seed), {}
    for split in splits:
        labels = np.arange(count) % 3
        pixels = rng.normal(70 + 50 * labels[:, None, None], 40, (count, 8, 8))
        arrays |= {f"x_{split}": pixels.clip(0, 255).astype(np.uint8), f"y_{split}": labels}
    np.savez(path, **arrays)
    return path


@pytest.fixture(scope="session")
def make_data():
    return write_images


@pytest.fixture
def data(tmp_path):
    return write_images(tmp_path / "shades.npz")


@pytest.fixture
def tiny():
    return ["--model", "resnet8", "--epochs", "1", "--batch-size", "32", "--device", "cpu"]


@pytest.fixture
def lowkey(command, monkeypatch):
    """The command, in this process. The page takes seconds, so slow tests see to it."""
    monkeypatch.setattr(execution, "write_report", lambda paths: paths[0] / "report.html")
    return partial(command, status=0)


@pytest.fixture
def read_results():
    return lambda folder: json.loads((folder / "results.json").read_bytes())
