"""Models of which only a part is trained."""

import copy

import pytest
import torch
from torch import nn

from lowkey.depth import Residual, StochasticDepth

close = torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("error")


def make_model():
    torch.manual_seed(0)
    branches = (nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)) for _ in range(4))
    return nn.Sequential(*map(Residual, branches))


def freeze_last_layers(model):
    for block in model:
        block.branch[2].requires_grad_(False)


def train(model, depth, steps, total=10):
    optimizer = torch.optim.SGD(model.parameters(), 0.01, weight_decay=0.1)
    for step in steps:
        depth.step(step / (total - 1))
        optimizer.zero_grad()
        model(torch.ones(2, 4)).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("mode", ["batch", "sample"])
def test_a_draw_may_skip_every_trainable_weight(mode):
    model = make_model().requires_grad_(False)
    weight = model[-1].requires_grad_(True).branch[2].weight
    depth = StochasticDepth(model, "fixed:0.7", seed=0, mode=mode)
    outcomes = set()
    for step in range(10):
        before = weight.clone()
        train(model, depth, [step])
        outcomes.add((depth.shares_run[-1] > 0, torch.equal(before, weight)))
    assert outcomes == {(True, False), (False, True)}


@pytest.mark.parametrize("schedule", ["half-to-fixed", "half-to-full", "fixed:0.9"])
@pytest.mark.parametrize("freeze_first", [True, False])
@pytest.mark.parametrize("steps", [3, 10])
def test_the_trained_weights_alone_hold_the_result(schedule, freeze_first, steps):
    model, x = make_model(), torch.randn(3, 4)
    if freeze_first:
        freeze_last_layers(model)
    depth = StochasticDepth(model, schedule, seed=0)
    freeze_last_layers(model)
    train(model, depth, range(steps))
    expected = model.eval()(x)
    depth.remove()
    reloaded = make_model()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    reloaded.load_state_dict(trained, strict=False)
    close(reloaded(x), expected)


@pytest.mark.parametrize(("schedule", "scale"), [("ramp:0.9,0", 4), ("fixed:0.9", 10)])
def test_a_frozen_block_is_scaled_in_training_and_only_lasting_rates_go_uncapped(schedule, scale):
    model, x = make_model()[:1], torch.randn(10, 4)
    freeze_last_layers(model)
    branch = model[0].branch(x)
    StochasticDepth(model, schedule, mode="sample").step(0)
    added = model(x) - x
    kept = added.any(1)
    assert kept.sum() == 1
    close(added[kept], scale * branch[kept])


def test_unfreezing_does_not_change_a_resumed_run():
    whole, resumed = make_model(), make_model()
    freeze_last_layers(whole)
    depths = [StochasticDepth(model, "half-to-fixed", seed=0) for model in (whole, resumed)]
    train(whole, depths[0], range(5))
    whole.requires_grad_(True)
    resumed.load_state_dict(copy.deepcopy(whole.state_dict()))
    depths[1].load_state_dict(depths[0].state_dict())
    for depth in depths:
        train(depth.model, depth, range(5, 10))
    close(whole.state_dict(), resumed.state_dict(), rtol=0, atol=0)


def test_a_scale_in_evaluation_is_refused_for_frozen_weights():
    freeze_last_layers(model := make_model())
    with pytest.raises(ValueError, match="frozen"):
        StochasticDepth(model, "fixed", scaling="eval")
    assert type(model[0]) is Residual
