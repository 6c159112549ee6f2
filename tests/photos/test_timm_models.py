"""What timm's networks need that lowkey's own do not."""

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

import lowkey
from lowkey.config.recipes import choose_config, view_of
from lowkey.config.settings import stored_config
from lowkey.data.sources import open_source
from lowkey.data.view import View
from lowkey.runs.folder import Run


@pytest.mark.parametrize(
    ("name", "view"),
    [
        ("resnet50.tv_in1k", View(224, 224, 3, 0.875, "center", "bilinear")),
        ("maxvit_tiny_tf_384", View(384, 384, 3, 1.0, "squash")),
        ("deepseek_vit_412m", View(224, 224, 3, 1.0, "border", border="#808080")),
        ("vit_small_patch14_dinov2.lvd142m", View(168, 168, 3)),
    ],
)
def test_pretrained_weights_see_the_whole_picture_or_else_their_own_crop(name, view):
    source = open_source((np.zeros((2, 99, 99, 3), np.uint8), [0, 1]))
    whole = View(*view.shape, 1.0, "squash", view.interpolation)
    assert view_of(choose_config(source, None, {"model": f"timm/{name}"}), source) == whole
    chosen = {"model": f"timm/{name}", "data.crop_mode": view.crop_mode}
    assert view_of(choose_config(source, None, chosen), source) == view


def test_a_run_from_before_these_settings_keeps_its_view(tmp_path, shapes):
    (tmp_path / "config.toml").write_text(
        '[data]\nimage_size = 224\n[model]\nname = "timm/resnet50.tv_in1k"\nmode = "finetune"'
    )
    config = stored_config(Run(tmp_path))
    assert view_of(config, open_source(shapes)) == View(224, 224, 3, 0.875)


def test_a_network_that_shares_weights_is_saved_and_loaded(tmp_path, shapes):
    state = timm.create_model("coat_lite_tiny").state_dict()
    file = tmp_path / "weights"
    safetensors.torch.save_file({name: tensor.clone() for name, tensor in state.items()}, file)
    flags = {"model": "timm/coat_lite_tiny", "image_size": 32, "set": {"model.weights": file}}
    loaded = lowkey.train(shapes, out=tmp_path / "run", device="cpu", **flags).model.backbone
    assert torch.equal(loaded.cpe1.proj.weight, state["cpe1.proj.weight"])
