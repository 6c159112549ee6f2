"""What a run settles by itself: the recipe, the view, mirroring and the head's features."""

import numpy as np
import pytest
import torch

import lowkey
from lowkey.audit.probe import mirroring_is_safe
from lowkey.config.settings import to_settings
from lowkey.data.loading import load_images
from lowkey.data.sources import open_source
from lowkey.data.view import View
from lowkey.errors import UsageError
from lowkey.models import pretrained
from lowkey.training import choice
from lowkey.training.fitting import trial_likelihood


def image_set(images, labels):
    return load_images(open_source((images, labels)), View(*images.shape[1:3], 1)).splits["train"]


def wedges(count):
    """They point right, from anywhere in a noisy picture."""
    random = np.random.default_rng(0)
    images = random.integers(0, 80, (count, 32, 32), np.uint8)
    for image, (y, x) in zip(images, random.integers(0, 20, (count, 2)), strict=True):
        for step in range(6):
            image[y + step : y + 12 - step, x + 2 * step : x + 2 * step + 2] = 240
    return images


@pytest.mark.parametrize("classes_mirror", [True, False])
def test_mirroring_is_unsafe_where_it_swaps_classes(classes_mirror):
    images, labels = wedges(200), np.arange(200) % 2
    turned = labels == 1 if classes_mirror else np.arange(200) % 4 < 2
    images[turned] = images[turned][..., ::-1]
    if not classes_mirror:
        images[labels == 1] = images[labels == 1].transpose(0, 2, 1)
    assert mirroring_is_safe(image_set(images, labels)) != classes_mirror


def test_more_features_are_taken_only_if_they_help():
    labels, random = torch.arange(200) % 2, torch.Generator().manual_seed(0)
    noise = torch.randn(200, 40, generator=random)
    useful, images = noise[:, :8] + labels[:, None], image_set(wedges(200), labels)
    blind, noisy = noise[:, 8:12], torch.cat([useful, 3 * noise[:, 8:]], 1)
    assert trial_likelihood(images, torch.cat([blind, useful], 1)) > trial_likelihood(images, blind)
    assert trial_likelihood(images, noisy) < trial_likelihood(images, useful)


@pytest.mark.parametrize(("given", "size"), [("8x24", "8x24"), ((8, 24), "8x24"), ("9×9", 9)])
def test_a_height_and_a_width(given, size):
    assert to_settings({"image_size": given}) == {"data.image_size": size}


@pytest.mark.parametrize("given", ["8x", "0x8", "8x8x3", "8x4096", "big", 1.5])
def test_a_bad_size_is_refused(given):
    with pytest.raises(UsageError, match="112x336"):
        to_settings({"image_size": given})


def test_the_whole_picture_is_seen_in_the_size_asked_for(train):
    view = train(image_size="8x16", epochs=1).description["view"]
    assert view == View(8, 16, 3, 1.0, "squash")


@pytest.mark.parametrize(
    ("images", "scratch", "head", "noise", "recipe"),
    [
        (500, 0.3, 0.1, 0, "photos"),
        (500, 0.2, 0.3, 0, "small"),
        (500, 0.22, 0.2, 0, "photos"),
        (20_000, 0.22, 0.2, 0, "small"),
        (20_000, 0.65, 0.45, 0.3, "photos"),
        (500, 0.001, None, 0, "small"),
    ],
)
def test_the_trial_chooses_the_recipe(monkeypatch, images, scratch, head, noise, recipe):
    briers = {"small": scratch, "photos": head}
    monkeypatch.setattr(pretrained, "has_weights", lambda name: True)

    def trial(_, name, __):
        return {"val": {"brier": briers[name], "accuracy": 1 - briers[name]}, "noise_rate": noise}

    monkeypatch.setattr(choice, "_trial", trial)
    source = open_source((np.zeros((images, 8, 8), np.uint8), np.arange(images) % 2))
    chosen, why = choice.choose_recipe(source, {})
    assert chosen == recipe and "In a trial" in why
    for flags in ({"epochs": 3}, {"model": "quicknet"}):
        assert choice.choose_recipe(source, to_settings(flags)) == (None, "")


def test_a_real_trial_leaves_no_trace_but_its_reason(monkeypatch, shapes, tmp_path):
    monkeypatch.setattr(pretrained, "has_weights", lambda name: True)
    summary = lowkey.train(shapes, out=tmp_path / "run").summary
    assert summary["mode"] == "scratch" and "nothing to gain" in summary["choice"]


def test_without_a_network_photos_are_trained_from_scratch(tmp_path):
    images = np.random.default_rng(0).integers(0, 255, (4, 80, 80), np.uint8)
    summary = lowkey.train((images, [0, 1] * 2), out=tmp_path / "run").summary
    assert summary["mode"] == "scratch"
    assert "no-weights" in [warning["code"] for warning in summary["warnings"]]
