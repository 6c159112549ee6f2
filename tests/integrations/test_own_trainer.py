"""Both methods, as `lowkey train` reaches them."""

import numpy as np
import pytest

import lowkey

pytestmark = pytest.mark.slow

IMAGES = np.random.default_rng(0).integers(256, size=(48, 32, 32, 3), dtype=np.uint8)
DATA = IMAGES, np.arange(48) % 3


def train(folder, settings, **flags):
    return lowkey.train(DATA, out=folder, epochs=2, batch_size=8, set=settings, **flags)


@pytest.mark.parametrize("mode", ["batch", "sample"])
def test_depth_acts_on_a_timm_model(tmp_path, mode):
    settings = {"model.mode": "scratch", "depth.mode": mode}
    classifier = train(tmp_path, settings, model="timm/test_resnet", depth="half-to-fixed")
    assert classifier.summary["depth"]["blocks"] == 4
    assert not any("lowkey" in key for key in classifier.model.state_dict())
    assert classifier.predict(list(IMAGES[:2])).isfinite().all()


def test_each_variant_of_output_decay_trains_different_weights(tmp_path):
    variants = [
        {},
        {"loss.confidence_penalty": 0.1},
        *({"loss.penalty": name} for name in ("kl", "l1")),
        *({"loss.schedule": name} for name in ("linear-up", "linear-down", "warm-up")),
        *({"loss.level": name} for name in ("batch-mean", "epoch-mean")),
    ]
    runs = [train(tmp_path / str(n), each, model="resnet8") for n, each in enumerate(variants)]
    assert len({(run.path / "model.safetensors").read_bytes() for run in runs}) == len(variants)
