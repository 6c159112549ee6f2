import pytest
import torch

from lowkey.augment.pipeline import normalize
from lowkey.data import packs
from lowkey.data.loading import load_images
from lowkey.data.sources import open_source
from lowkey.data.view import View
from lowkey.models.network import ModelSpec
from lowkey.models.pretrained import build_timm
from lowkey.runs.classifier import Classifier
from lowkey.training.features import FrozenFeatures

MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.2, 0.3)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWKEY_CACHE", str(tmp_path))
    monkeypatch.setattr(packs, "PACK_RECORDS", 4)
    model = build_timm(ModelSpec("timm/test_vit", 2, image_size=(32, 32)))
    model.seen = []
    model.backbone.patch_embed.register_forward_hook(lambda _, x, y: model.seen.extend(y))
    return model


def random_images(seed=0):
    torch.manual_seed(seed)
    pixels = torch.randint(256, (10, 3, 32, 32), dtype=torch.uint8)
    return load_images(open_source((pixels, torch.arange(10) % 2)), View(32, 32, 3)).splits["train"]


def extract(model, images, dtype=torch.float32, device="cpu"):
    view, device = images.store.view, torch.device(device)
    classifier = Classifier(model.to(device), model.spec, ["a", "b"], view, MEAN, STD, None, device)
    classifier.batch_size = 4  # on a GPU, finding it would take a pass
    return FrozenFeatures(classifier, ())(images, dtype)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_each_image_is_computed_once_whatever_the_subsets(model, device):
    images = random_images()
    part = extract(model, images.subset(torch.tensor([7, 2, 5])), device=device)
    whole = extract(model, images, device=device)
    assert len(model.seen) == 10
    assert torch.equal(whole[[7, 2, 5]], part)
    plain = model.cpu().backbone(normalize(images.take(torch.arange(10)), MEAN, STD))
    torch.testing.assert_close(whole, plain, atol=1e-2 if device == "cuda" else 1e-4, rtol=0)


def test_other_pixels_precision_or_weights_are_computed_afresh(model):
    exact = extract(model, random_images())
    extract(model, random_images(seed=1))
    rounded = extract(model, random_images(), torch.bfloat16)
    model.backbone.blocks[3].mlp.fc2.weight.data[0, 0] += 1
    extract(model, random_images())
    assert len(model.seen) == 40
    assert 0 < (rounded - exact).abs().max() < 0.1


def test_an_image_is_known_by_its_pixels_in_any_set(model):
    images = random_images()
    before, order = extract(model, images), torch.tensor([9, 3, 3, 0])
    pixels = torch.cat([images.take(order), random_images(seed=1).take(order[:1])])
    other = load_images(open_source((pixels, list("abcab"))), View(32, 32, 3)).splits["train"]
    assert torch.equal(extract(model, other)[:4], before[order])
    assert len(model.seen) == 11


def test_a_damaged_pack_is_computed_again(model, tmp_path):
    before = extract(model, random_images())
    pack = max(tmp_path.glob("features/*"), key=lambda path: path.stat().st_size)
    content = pack.read_bytes()
    pack.write_bytes(bytes([content[0] ^ 1]) + content[1:])
    for seen in (11, 15, 15):  # the damaged image, then its pack, then nothing
        torch.testing.assert_close(extract(model, random_images()), before)
        assert len(model.seen) == seen
