from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import huggingface_hub
import pytest
import safetensors.torch
import timm
import torch

from lowkey.accelerate.inference import fast_linear_layers
from lowkey.errors import InapplicableError, UsageError
from lowkey.models.network import ModelSpec
from lowkey.models.pretrained import build_timm, load_pretrained, note_licence, pretrained_input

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


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [(401, "GatedRepo", "gated: accept"), (404, "EntryNotFound", "404: choose another model")],
)
def test_a_refusal_by_the_hub_is_not_a_missing_network(status, code, advice, tmp_path, monkeypatch):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        url = f"http://127.0.0.1:{hub.server_port}/model.safetensors"
        monkeypatch.setattr(huggingface_hub, "hf_hub_url", lambda *_: url)
        Thread(target=hub.handle_request, daemon=True).start()
        with pytest.raises(UsageError, match=advice) as caught:
            load_pretrained(build_timm(VIT), VIT)
    assert "network" not in str(caught.value)


def test_a_restrictive_licence_is_shown(capsys, hub_cache):
    note_licence(VIT.name)
    assert not capsys.readouterr().err
    spec = ModelSpec("timm/convnextv2_atto.fcmae", 2)
    with pytest.raises(UsageError):
        load_pretrained(build_timm(spec), spec)
    assert "'cc-by-nc-4.0', which forbids commercial use" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *(("swinv2_tiny_window8_256", 256), ("maxvit_tiny_tf_384", 384), ("halonet26t", 256)),
        *(("vit_base_patch14_dinov2", 224), ("efficientnet_b4", 224), ("test_vit", 160)),
    ],
)
def test_only_networks_that_can_take_it_are_capped_at_224_px(name, size):
    assert pretrained_input(f"timm/{name}").size == size


@pytest.mark.parametrize("name", ["vit_tiny_patch16_384", "eva02_tiny_patch14_336"])
def test_larger_weights_are_fitted_to_the_capped_size(name, tmp_path):
    safetensors.torch.save_file(timm.create_model(name).state_dict(), tmp_path / "weights")
    spec = ModelSpec(f"timm/{name}", 2, image_size=(224, 224))
    load_pretrained(model := build_timm(spec), spec, str(tmp_path / "weights"))
    assert model(torch.ones(1, 3, 224, 224)).isfinite().all()


def test_resnet50_starts_with_every_scale_at_one():
    modules = build_timm(ModelSpec("timm/resnet50", 2)).modules()
    scales = [norm.weight for norm in modules if isinstance(norm, torch.nn.BatchNorm2d)]
    assert len(scales) == 53 and torch.cat(scales).eq(1).all()
