import huggingface_hub
import pytest
import safetensors.torch
import timm
import torch

from lowkey.errors import InapplicableError, UsageError
from lowkey.models.inference import fast_linear_layers
from lowkey.models.network import ModelSpec
from lowkey.models.pretrained import build_timm, load_pretrained

VIT = ModelSpec("timm/test_vit", 3, image_size=(32, 32), normalized_head=True)


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """An empty model cache, and a network that is down."""

    def refuse(*args, **kwargs):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", refuse)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "size", "classes"),
    [("test_vit", 160, 1000), ("test_resnet", 32, 7), ("test_convnext", 32, 0)],
)
def test_a_weights_file_gives_timms_features(name, size, classes, tmp_path):
    original = timm.create_model(name, num_classes=classes).eval()
    safetensors.torch.save_file(original.state_dict(), tmp_path / "weights")
    spec = ModelSpec(f"timm/{name}", 3, image_size=(size, size))
    model = build_timm(spec).eval()
    load_pretrained(model, spec, str(tmp_path / "weights"))
    images = torch.randn(2, 3, size, size)
    features = [net.forward_head(net.forward_features(images), True) for net in (model, original)]
    torch.testing.assert_close(*features)
    assert model(images).shape == (2, 3)


def test_cached_weights_load_without_the_network(hub_cache, vit_weights):
    repository = hub_cache / "models--timm--test_vit.r160_in1k"
    (repository / "snapshots/abc").mkdir(parents=True)
    (repository / "snapshots/abc/model.safetensors").write_bytes(vit_weights.read_bytes())
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")
    model = build_timm(VIT)
    load_pretrained(model, VIT)
    expected = safetensors.torch.load_file(vit_weights)["blocks.0.mlp.fc1.weight"]
    assert torch.equal(model.backbone.blocks[0].mlp.fc1.weight, expected)


def test_without_network_or_cache_the_ways_on_are_named(hub_cache):
    with pytest.raises(UsageError, match=r"network.*model\.weights=FILE.*--recipe small"):
        load_pretrained(build_timm(VIT), VIT)


@pytest.mark.parametrize("kept", ["patch_embed", "head", "nothing"])
def test_a_file_that_lacks_weights_never_leaves_them_random(kept, vit_weights, tmp_path):
    state = safetensors.torch.load_file(vit_weights)
    part = {key: value for key, value in state.items() if key.startswith(kept)}
    safetensors.torch.save_file(part, tmp_path / "part")
    with pytest.raises(UsageError, match="does not hold weights"):
        load_pretrained(build_timm(VIT), VIT, str(tmp_path / "part"))


def test_pickled_and_missing_files_are_refused(tmp_path):
    model = build_timm(VIT)
    torch.save(model.backbone.state_dict(), tmp_path / "weights.pth")
    for name in ("weights.pth", "absent.safetensors"):
        with pytest.raises(UsageError, match="as a safetensors file"):
            load_pretrained(model, VIT, str(tmp_path / name))


@pytest.mark.parametrize("name", ["hf-hub:timm/test_vit", "local-dir:.", "test_vit.no_such_tag"])
def test_only_names_in_timms_registry_are_built(name, monkeypatch):
    monkeypatch.delattr(timm, "create_model")
    with pytest.raises(UsageError, match="Unknown model"):
        build_timm(ModelSpec(f"timm/{name}", 2))


def test_a_size_that_the_network_cannot_take_names_one_that_it_can():
    with pytest.raises(UsageError, match="--image-size 160"):
        build_timm(ModelSpec("timm/test_vit", 2, image_size=(8, 8)))


def test_feature_units_need_training_from_scratch():
    model = build_timm(ModelSpec("timm/test_resnet", 5, channels=1, feature_units=2))
    assert model.forward_head(model.forward_features(torch.ones(3, 1, 32, 32)), True).shape == (
        3,
        2,
    )
    with pytest.raises(InapplicableError, match="feature_units"):
        build_timm(ModelSpec("timm/test_resnet", 5, feature_units=2, normalized_head=True))


@pytest.mark.parametrize("gradients", [False, True])
def test_fast_linear_layers_change_no_result(gradients):
    model, images = build_timm(VIT).eval(), torch.randn(3, 3, 32, 32)
    with torch.set_grad_enabled(gradients), fast_linear_layers(torch.device("cpu")):
        fast = model(images)
    torch.testing.assert_close(fast, model(images))
