import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOWKEY_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def shapes():
    """Noisy 12 px pictures of three classes: bright at the top, the middle or the bottom."""
    generator = np.random.default_rng(0)

    def draw(count):
        labels = np.arange(count) % 3
        images = generator.integers(0, 140, (count, 12, 12, 3), dtype=np.uint8)
        for image, label in zip(images, labels, strict=True):
            image[4 * label : 4 * label + 4, :, label] += 100
        return images, labels

    return {"train": draw(150), "test": draw(30)}


@pytest.fixture(scope="session")
def shapes_folder(shapes, tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "shapes"
    for split, (images, labels) in shapes.items():
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            folder = root / split / ["high", "middle", "under"][label]
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{number:03}.png")
    return root
