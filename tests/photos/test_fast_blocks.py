import pickle
from dataclasses import replace

import pytest
import safetensors.torch
import timm
import torch

import lowkey
from lowkey.accelerate.transformer import has_plain_blocks, with_fast_blocks
from lowkey.models.network import ModelSpec
from lowkey.models.pretrained import TimmNetwork
from lowkey.runs.folder import Run
from lowkey.torch_private import cpu_has_bfloat16, has_packed_linear

pytestmark = pytest.mark.skipif(not has_packed_linear(), reason="needs oneDNN")
needs_bfloat16 = pytest.mark.skipif(not cpu_has_bfloat16(), reason="needs bfloat16 instructions")


def network(pooled_blocks=(), **options):
    torch.manual_seed(0)
    backbone = timm.create_model("test_vit", num_classes=0, img_size=48, **options)
    for weight in backbone.parameters():  # or biases, gains and scales would not count
        weight.data += 0.1 * torch.randn_like(weight)
    return TimmNetwork(backbone, 64, ModelSpec("", 5, pooled_blocks=pooled_blocks)).eval()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"init_values": None, "qkv_bias": False},
        {"init_values": 0.5, "reg_tokens": 2},
        {"global_pool": "avg"},
        {"pooled_blocks": (2, 4)},
        {"pooled_blocks": (2, 5)},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float32, 1e-5), pytest.param(torch.bfloat16, 0.02, marks=needs_bfloat16)],
)
@torch.no_grad()
def test_fast_blocks_give_timms_logits(options, dtype, tolerance):
    model, images = network(**options), torch.randn(5, 3, 48, 48)
    before = model(images)
    assert has_plain_blocks(model)
    fast = with_fast_blocks(model, dtype, model.pooled_blocks)
    assert fast(images).dist(before) < tolerance * before.norm()
    assert torch.equal(model(images), before)


@pytest.mark.parametrize(
    "options",
    [{"qk_norm": True}, {"act_layer": "quick_gelu"}, {"act_layer": "gelu_tanh"}],
    ids=str,
)
def test_other_blocks_are_left_alone(options):
    assert not has_plain_blocks(network(**options))


@pytest.mark.parametrize("precision", ["float32", pytest.param("bfloat16", marks=needs_bfloat16)])
def test_predict_repeats_the_runs_scores_and_is_near_the_plain_network(precision, shapes, tmp_path):
    safetensors.torch.save_file(network().backbone.state_dict(), tmp_path / "vit")
    settings = {"model.weights": tmp_path / "vit", "train.precision": precision}
    flags = {"model": "timm/test_vit", "image_size": 48, "device": "cpu", "set": settings}
    run = lowkey.train(shapes, out=tmp_path / "run", label_noise="symmetric:0.3", **flags)
    assert run.dtype == getattr(torch, precision)
    images = shapes["test"][0]
    scored = run.calibrated(Run(run.path).predictions("test").logits).softmax(1)
    torch.testing.assert_close(run.predict(images), scored, atol=1e-3, rtol=0)
    assert torch.equal(pickle.loads(pickle.dumps(run)).predict(images), run.predict(images))
    exact = replace(run, precision="float32").predict(images)
    torch.testing.assert_close(exact, scored, atol=0.03, rtol=0)


@needs_bfloat16
def test_a_network_of_ones_own_predicts_in_float32_and_says_so(shapes, tmp_path):
    flags = {"image_size": 48, "epochs": 1, "device": "cpu", "out": tmp_path / "run"}

    def build(classes):
        return TimmNetwork(network().backbone, 64, ModelSpec("", classes))

    run = lowkey.train(shapes, model=build, **flags)
    assert run.summary["precision"] == "bfloat16"
    assert Run(run.path).description["precision"] == "float32"
