"""The photo recipes from end to end, on a tiny backbone."""

import pytest
import torch

import lowkey
from lowkey.runs.folder import Run


@pytest.fixture
def train(tmp_path, vit_weights):
    torch.manual_seed(0)
    labels = torch.arange(210) % 3
    images = torch.randint(200, (210, 3, 32, 32))
    images[torch.arange(210), labels] += 50
    data = {
        "train": (images[:180].byte(), labels[:180]),
        "test": (images[180:].byte(), labels[180:]),
    }

    def run(name, settings=(), **flags):
        settings = {"model.weights": vit_weights, "train.precision": "float32", **dict(settings)}
        flags |= {"model": "timm/test_vit", "image_size": 32, "device": "cpu"}
        return lowkey.train(data, out=tmp_path / name, set=settings, **flags)

    return run


def test_confidence_is_of_the_true_class_under_noise(train):
    summary = train("noisy", label_noise="symmetric:0.3").summary
    assert summary["noise_rate"] == pytest.approx(0.3, abs=0.1)
    assert summary["test"]["accuracy"] > 0.95
    assert summary["test"]["ece"] < 0.08


def test_fine_tuning_starts_from_the_fitted_head(train):
    head = train("head", {"data.validation": 0.1}, output_decay="auto")
    still = train("still", {"optimizer.learning_rate": 0}, finetune=True, epochs=1)
    moved = train("moved", finetune=True, epochs=1, depth="fixed:0.1")
    before, same, after = (Run(run.path).predictions("test").logits for run in (head, still, moved))
    torch.testing.assert_close(same, before, atol=1e-4, rtol=0)
    assert not torch.equal(*(run.model.backbone.pos_embed for run in (head, moved)))
    assert torch.equal(after.argmax(1), before.argmax(1))


def test_a_supplied_val_split_calibrates_the_head(tmp_path, vit_weights):
    def split(count, strength):
        labels = torch.arange(count) % 3
        images = torch.randint(200, (count, 3, 32, 32))
        images[torch.arange(count), labels] += strength
        return images.byte(), labels

    torch.manual_seed(0)
    data = {"train": split(150, 50), "val": split(150, 4), "test": split(300, 4)}
    flags = {"model": "timm/test_vit", "image_size": 32, "set": {"model.weights": vit_weights}}
    with_val = lowkey.train(data, out=tmp_path / "with", **flags).summary
    without = lowkey.train(data | {"val": None}, out=tmp_path / "without", **flags).summary
    assert with_val["test"]["ece"] < min(0.1, without["test"]["ece"])


def test_fine_tuning_a_small_set_is_calibrated(train):
    summary = train("few", finetune=True, epochs=1).summary
    assert summary["val"]["count"] < 50 and summary["temperature"] != 1
