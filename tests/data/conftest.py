import zlib

import numpy as np
import pytest
from PIL import Image

from lowkey.data.exposure import by_type
from lowkey.data.loading import load_images
from lowkey.data.sources import open_source
from lowkey.data.view import View


@pytest.fixture
def write_images(tmp_path):
    """Write an 8×8 image for each name under `tmp_path`, each with its own pixels."""

    def write(*names):
        for name in names:
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            random = np.random.default_rng(zlib.crc32(name.encode()))
            Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).save(path, "PNG")
        return tmp_path

    return write


@pytest.fixture
def load():
    def load(data, view=None, **columns):
        source = open_source(data, **columns)
        view = view or View(*source.image_size, source.channels)
        return load_images(source, by_type(view, source.leading))

    return load


@pytest.fixture
def labels_of(load):
    """What some data loads as: {split: {name: class}}."""

    def labels_of(data, **columns):
        dataset = load(data, **columns)
        return {
            split: {
                name: dataset.classes[label]
                for name, label in zip(images.names, images.labels, strict=True)
            }
            for split, images in dataset.splits.items()
        }

    return labels_of


@pytest.fixture
def pixels_of():
    """All of an image set as an (N, H, W, C) array."""
    return lambda images: next(images.batches(len(images))).permute(0, 2, 3, 1).numpy()
