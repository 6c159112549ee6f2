import copy
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from lowkey.depth import (
    NoBlocksError,
    Residual,
    StochasticDepth,
    register_adapter,
    remove_stochastic_depth,
)

close = torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("error")


def draws(depth, steps, progress=0.0):
    return [depth.step(progress) or depth.alive for _ in range(steps)]


def test_blocks_survive_independently_at_their_rates(network):
    depth = StochasticDepth(network(4), "fixed:0.8", seed=0)
    alive = torch.tensor(draws(depth, 4000)).float()
    assert depth.death_rates == pytest.approx([0.2, 0.4, 0.6, 0.8])
    close(alive.mean(0), torch.tensor([0.8, 0.6, 0.4, 0.2]), atol=0.03, rtol=0)
    close(alive.T.corrcoef(), torch.eye(4), atol=0.06, rtol=0)


def test_draws_follow_the_seed_and_leave_torchs_generator_alone(network):
    def run(torch_seed, seed=None):
        model = network()
        torch.manual_seed(torch_seed)
        before = torch.get_rng_state()
        result = draws(StochasticDepth(model, "fixed", seed=seed), 20)
        assert torch.equal(before, torch.get_rng_state())
        return result

    assert run(1) == run(1) != run(2)
    assert run(1, seed=5) == run(2, seed=5) != run(2, seed=6)


def test_a_state_resumes_the_draws(network):
    depth, resumed = (StochasticDepth(network(), "half-to-full", seed=seed) for seed in (0, 1))
    draws(depth, 7, progress=0.3)
    resumed.load_state_dict(json.loads(json.dumps(depth.state_dict())))
    assert (resumed.alive, resumed.death_rates) == (depth.alive, depth.death_rates)
    assert draws(resumed, 20, 0.4) == draws(depth, 20, 0.4)
    with pytest.raises(ValueError, match="state is for"):
        StochasticDepth(network(3), "half-to-full").load_state_dict(depth.state_dict())


@pytest.mark.parametrize("scaling", ["train", "eval"])
def test_outputs_and_float64_gradients_are_those_of_masking(network, scaling):
    model = network().double()
    reference = copy.deepcopy(model)
    depth = StochasticDepth(model, "fixed:0.6", seed=3, scaling=scaling)
    depth.step(0)
    assert any(depth.alive) and not all(depth.alive)
    x = torch.randn(5, 8, dtype=torch.float64)

    def masked(factors):
        h = reference[0](x)
        for block, factor in zip(reference[1:-1], factors, strict=True):
            h = (block.shortcut(h) + factor * block.branch(h)).relu()
        return reference[-1](h)

    survival = [1 - rate for rate in depth.death_rates]
    kept = survival if scaling == "train" else [1] * 6
    out, expected = model(x), masked([a / p for a, p in zip(depth.alive, kept, strict=True)])
    close(out, expected, rtol=1e-12, atol=1e-12)
    out.square().sum().backward()
    expected.square().sum().backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        gradient = torch.zeros_like(ours) if ours.grad is None else ours.grad
        close(gradient, theirs.grad, rtol=1e-10, atol=1e-10)

    reference.load_state_dict(model.state_dict(), strict=False)
    reference.eval()
    close(model.eval()(x), masked(survival if scaling == "eval" else [1] * 6), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("schedule", "scaling"),
    [("fixed", "train"), ("fixed-to-full", "train"), ("fixed:0.9", "eval"), ("linear:0.5", "eval")],
)
def test_default_scaling(network, schedule, scaling):
    assert StochasticDepth(network(), schedule).scaling == scaling


@pytest.mark.parametrize("activation", [None, nn.ReLU(inplace=True), nn.SiLU(inplace=True)])
def test_a_dead_block_never_hands_its_input_to_in_place_code(activation):
    block = Residual(nn.Linear(4, 4), activation=activation)
    StochasticDepth(block, "fixed:1").step(0)
    x = -torch.ones(2, 4)
    block(x).zero_()
    assert x.eq(-1).all()


def test_a_subclass_of_residual_may_bring_its_own_arithmetic():
    class Reporting(Residual):
        def combine(self, x, scale):
            return x + scale

        def bypass(self, x):
            return x - 1

    block = Reporting(nn.Linear(1, 1))
    depth = StochasticDepth(block, "fixed", seed=0)
    assert {depth.step(0) or block(torch.zeros(1)).item() for _ in range(10)} == {2, -1}


def test_scaled_weights_never_load_as_another_function(network):
    model, x = network(), torch.randn(4, 8)
    depth = StochasticDepth(model, "half-to-fixed")
    depth.step(0.5)
    expected = model.eval()(x)
    with pytest.raises(RuntimeError, match=r"Unexpected key.*lowkey_survival"):
        network().load_state_dict(model.state_dict())

    attached, plain = network().eval(), network().eval()
    StochasticDepth(attached, "half-to-fixed")
    attached.load_state_dict(model.state_dict())
    plain.load_state_dict(depth.plain_state_dict())
    assert torch.equal(attached(x), expected) and torch.equal(plain(x), expected)
    attached.load_state_dict({"1.branch.0.bias": model[1].branch[0].bias}, strict=False)
    assert torch.equal(attached(x), expected)
    attached.load_state_dict(plain.state_dict())
    assert torch.equal(attached(x), expected) and torch.equal(model(x), expected)

    depth.remove()
    depth.remove()
    assert torch.equal(model(x), expected) and type(model[1]) is Residual
    assert list(model.state_dict()) == list(plain.state_dict())
    with pytest.raises(RuntimeError, match="removed"):
        depth.step(1)


SHARED = nn.Linear(4, 4)


@pytest.mark.parametrize(
    "branch",
    [
        lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh()),
        lambda: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4, elementwise_affine=False)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        lambda: nn.Sequential(SHARED),
    ],
)
def test_a_scale_that_no_weight_can_take_is_kept(branch):
    model = nn.Sequential(Residual(branch()), Residual(branch())).eval()
    keys, x = set(model.state_dict()), torch.randn(3, 4)
    first, second = (block.branch for block in model)
    h = x + 0.75 * first(x)
    expected = h + 0.5 * second(h)
    depth = StochasticDepth(model, "fixed", scaling="eval")
    depth.step(0)
    close(model(x), expected)
    with pytest.raises(ValueError, match="scaling='train'"):
        depth.plain_state_dict()
    with pytest.warns(UserWarning, match="No weights can take the scale of 0, 1"):
        depth.remove()
    close(model(x), expected)
    assert set(model.state_dict()) > keys


def test_a_layer_used_twice_in_a_branch_is_scaled_once():
    layer, x = nn.Linear(4, 4), torch.randn(3, 4)
    block = Residual(nn.Sequential(layer, nn.Tanh(), layer)).eval()
    expected = x + 0.5 * block.branch(x)
    StochasticDepth(block, "fixed", scaling="eval").step(0)
    close(block(x), expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_independent(network, clone):
    model, x = network().eval(), torch.randn(4, 8)
    depth = StochasticDepth(model, lambda position, progress: position * (1 - progress))
    depth.step(0.5)
    expected, twin = model(x), clone(model)
    depth.step(1)
    assert torch.equal(twin(x), expected) and not torch.equal(model(x), expected)
    remove_stochastic_depth(twin)
    assert torch.equal(twin(x), expected) and type(twin[1]) is Residual and depth.attached


def test_a_controller_is_pickled_with_its_model(network):
    depth = StochasticDepth(network(), "fixed", seed=0)
    twin = pickle.loads(pickle.dumps(depth))
    x = torch.randn(4, 8)
    assert draws(twin, 5) == draws(depth, 5)
    assert torch.equal(twin.model(x), depth.model(x))


def test_an_averaged_copy_follows_the_scale(network):
    model, x = network().eval(), torch.randn(4, 8)
    depth = StochasticDepth(model, "half-to-full")
    average = torch.optim.swa_utils.AveragedModel(model)
    for progress in (0, 0.4, 1):
        depth.step(progress)
        average.update_parameters(model)
        close(average(x), model(x))


def test_threads_can_share_a_model_in_evaluation(network):
    model, x = network().eval().requires_grad_(False), torch.randn(4, 8)
    StochasticDepth(model, "half-to-full").step(0.2)
    expected = model(x)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(out, expected) for out in pool.map(model, [x] * 200))


def test_positions_follow_the_forward_pass_rather_than_the_definition():
    class Backwards(nn.Module):
        def __init__(self):
            super().__init__()
            self.last, self.first = Residual(nn.Linear(4, 4)), Residual(nn.Linear(4, 4))

        def forward(self, x):
            return self.last(self.first(x))

    depth, resumed = StochasticDepth(Backwards()), StochasticDepth(Backwards())
    depth.step(0)
    depth.model(torch.randn(2, 4))
    depth.step(0)
    resumed.load_state_dict(depth.state_dict())
    assert depth.names == resumed.names == ["first", "last"]
    assert depth.death_rates == [0.25, 0.5]


class Homemade(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, shift=0):
        return x + self.outer(self.inner(x + shift).tanh())


def test_without_a_known_block_the_error_says_what_to_do():
    with pytest.raises(NoBlocksError, match=r"Residual.*drop-path.*register_adapter"):
        StochasticDepth(nn.Sequential(Homemade()))


def test_unknown_blocks_are_named():
    class Doubled(Residual):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(Residual(nn.Linear(4, 4)), Doubled(nn.Linear(4, 4)))
    with pytest.warns(UserWarning, match=r"Doubled \(1\)"):
        assert StochasticDepth(model).names == ["0"]


@pytest.mark.parametrize("mode", ["batch", "sample"])
def test_a_registered_adapter(mode):
    class Mine(Homemade):
        pass

    register_adapter(Mine, ends="outer")
    block, x, shift = Mine(), torch.randn(6, 4), torch.randn(6, 4)
    branch = block(x, shift) - x
    depth = StochasticDepth(block, "fixed", seed=0, mode=mode)
    kept = []
    for _ in range(8):
        depth.step(0)
        out = block(x=x, shift=shift)
        kept.append((out != x).any(1, keepdim=True))
        close(out, x + 2 * branch * kept[-1])
    assert 0 < torch.cat(kept).float().mean() < 1


@pytest.mark.parametrize("parts", [{"ends": "outr"}, {"ends": "outer", "shortcut": "skip"}])
def test_an_adapter_with_a_wrong_name_is_refused(parts):
    class Mine(Homemade):
        pass

    register_adapter(Mine, **parts)
    with pytest.raises(ValueError, match=r"outr|skip"):
        StochasticDepth(Mine())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": 0.2}, "fixed:0.2"),
        ({"schedule": lambda position, progress: 2 * progress}, "death rate of 1.02"),
        ({"schedule": "half-to-full", "scaling": "train"}, "scaling='eval'"),
        ({"scaling": "none"}, "scaling"),
        ({"mode": "row"}, "mode"),
    ],
)
def test_a_refused_model_is_left_as_it_was(network, options, message):
    model = network()
    with pytest.raises(ValueError, match=message):
        StochasticDepth(model, **options)
    assert type(model[1]) is Residual
    StochasticDepth(model)
    with pytest.raises(ValueError, match="already"):
        StochasticDepth(model)


@pytest.mark.parametrize(
    ("progress", "message"), [(0.0, "backwards"), (3, "0 to 1"), (float("nan"), "0 to 1")]
)
def test_bad_progress(network, progress, message):
    depth = StochasticDepth(network())
    depth.step(0.5)
    with pytest.raises(ValueError, match=message):
        depth.step(progress)


@pytest.mark.parametrize("mode", ["batch", "sample"])
@pytest.mark.parametrize(
    "mistake", [{}, {"ends": "first"}, {"shortcut": None}, {"activation": None}]
)
def test_a_wrong_description_of_a_block_stops_the_first_pass(mistake, mode):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.skip = nn.Linear(8, 8), nn.Linear(8, 8)
            self.norm, self.act = nn.BatchNorm1d(8), nn.ReLU(inplace=True)
            nn.init.ones_(self.norm.bias)

        def forward(self, x):
            return self.act(self.skip(x) + self.norm(self.first(x)))

    register_adapter(Block, **{"ends": "norm", "shortcut": "skip", "activation": "act", **mistake})
    block, x = Block(), torch.randn(4, 8)
    plain = copy.deepcopy(block)
    StochasticDepth(block, "fixed:0", mode=mode).step(0)
    if mistake:
        with pytest.raises(ValueError, match="as it was registered"):
            block(x)
    else:  # the check leaves no trace
        with torch.autocast("cpu"):
            outputs = block(x), plain(x)
        sum(outputs).sum().backward()
        close(*outputs)
        close(block.state_dict(), plain.state_dict())
        close(block.first.weight.grad, plain.first.weight.grad)
