import pytest
import torch

from lowkey.accelerate.memory import WIDEST_VALUES, halving, images_that_fit
from lowkey.models.network import ModelSpec
from lowkey.models.registry import build_model


@pytest.mark.parametrize(("name", "widest"), [("resnet20", 16), ("resnext29-8x64", 1024)])
def test_a_wider_network_scores_fewer_images_at_a_time(name, widest):
    model = build_model(ModelSpec(name, 10))
    assert images_that_fit(model, torch.zeros(1, 3, 32, 32)) == WIDEST_VALUES // (widest * 32 * 32)


@pytest.mark.parametrize("room", [0, 3])
def test_a_batch_is_halved_until_it_fits(room):
    def forward(batch):
        if len(batch) > room:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return 2 * batch

    if room:
        assert halving(forward, torch.arange(11)).tolist() == list(range(0, 22, 2))
    else:
        with pytest.raises(torch.OutOfMemoryError):
            halving(forward, torch.arange(11))
