"""Blocks that have no adapter, against their own forward pass with the same samples masked."""

import copy
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lowkey.depth import Residual, StochasticDepth
from lowkey.depth.samples import draw_window

close = torch.testing.assert_close
pytestmark = [
    pytest.mark.filterwarnings("error"),
    pytest.mark.filterwarnings("ignore:The model's own drop-path"),
]
MODES = ["batch", "sample"]


class DropPath(nn.Module):
    """Masks by `factors`, which a test sets."""

    def __init__(self, drop_prob):
        super().__init__()
        self.drop_prob, self.factors = drop_prob, None

    def forward(self, x):
        return x if self.factors is None else (x.movedim(0, -1) * self.factors).movedim(-1, 0)


class Plain(nn.Module):
    """Takes (batch, 6, 4). Subclasses use the layers that they need."""

    def __init__(self, rate=0.4):
        super().__init__()
        self.inner, self.outer = nn.Linear(4, 4), nn.Linear(4, 4)
        self.drop_path = DropPath(rate) if rate else nn.Identity()

    def branch(self, x):
        return self.drop_path(self.outer(self.inner(x).tanh()))

    def forward(self, x, *extras):
        return x + self.branch(x)


class Rotary(Plain):
    def forward(self, x, rope, mask):
        return x + self.branch(x * rope[0] + mask["bias"])


class PreActivated(Plain):
    """The shortcut and the branch share a norm, as in ResNetV2."""

    def __init__(self, rate=0.4):
        super().__init__(rate)
        self.norm, self.project = nn.BatchNorm1d(6), nn.Linear(4, 4)

    def forward(self, x, *extras):
        x = self.norm(x).relu_()
        out = self.branch(x)
        out += self.project(x)
        return out


class HalfDropped(Plain):
    """Only its first branch has drop-path, and it works in windows, as Hugging Face's Swin does."""

    def __init__(self, rate=0.4):
        super().__init__(rate)
        self.mlp = nn.Linear(4, 4)

    def forward(self, x, *extras):
        size = len(x)
        windows = self.outer(self.inner(x.reshape(-1, 2, self.inner.in_features)))
        x = x + self.drop_path(windows.view(size, 6, 4))
        return x + self.mlp(x), None


class StartsAsIdentity(Plain):
    """Its shortcut has weights, and its branch adds nothing, until they are trained."""

    def __init__(self, rate=0.4):
        super().__init__(rate)
        self.keep, self.gamma = nn.Parameter(torch.ones(4)), nn.Parameter(torch.zeros(4))

    def forward(self, x, *extras):
        return x * self.keep + self.drop_path(self.gamma * self.outer(self.inner(x)).tanh())


class PostNorm(Plain):
    def __init__(self, rate=0.4):
        super().__init__(rate)
        self.norm = nn.LayerNorm(4)

    def forward(self, x, *extras):
        return self.norm(x + self.branch(x))


class NoneAtRateZero(Plain):
    def __init__(self, rate=0.4):
        super().__init__(rate)
        del self.drop_path
        self.drop_path = DropPath(rate) if rate else None

    def forward(self, x, *extras):
        out = self.outer(self.inner(x))
        return (x + (out if self.drop_path is None else self.drop_path(out))).relu()


BLOCKS = [Plain, Rotary, PreActivated, HalfDropped, StartsAsIdentity, PostNorm, NoneAtRateZero]


def arguments(size):
    """At size 6, the embedding that all samples share is as long as the batch."""
    x, rope, bias = (torch.randn(shape).double() for shape in ((size, 6, 4), (6, 4), (size, 6, 1)))
    return x.requires_grad_(), (rope,), {"bias": bias}


def first(out):
    return out[0] if isinstance(out, tuple) else out


def shift_weights(*models):
    for parameters in zip(*(model.parameters() for model in models), strict=True):
        change = 0.3 * torch.randn_like(parameters[0])
        for parameter in parameters:
            parameter.data += change


def factors(block, size):
    gate = block.lowkey_gate
    kept = torch.full([size], gate.alive)
    if gate.per_sample:
        window = draw_window(size, 1 - gate.rate, gate.uniforms, gate.fewest_samples)
        kept = (torch.arange(size) < window.count).roll(window.start)
    return kept.double() / (1 - gate.rate)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", BLOCKS)
def test_skipping_gives_the_outputs_gradients_and_statistics_of_masking(kind, mode):
    block = kind().double()
    masked = copy.deepcopy(block)
    depth = StochasticDepth(block, "own", seed=0, mode=mode)
    seen, shares = [], set()
    block.inner.register_forward_hook(lambda layer, inputs, out: seen.append(out.numel() // 24))
    for step, size in enumerate([6, 6, 5, 5, 6, 2, 1, 6] * 2):
        depth.step(0)
        seen.clear()
        inputs, results = arguments(size), []
        masked.drop_path.factors = factors(block, size)
        for each in (block, masked):
            out = first(each(*inputs))
            tensors = inputs[0], *each.parameters()
            gradients = torch.autograd.grad(out.square().sum(), tensors, materialize_grads=True)
            results.append((out, gradients, list(each.buffers())))
        close(*results, rtol=0, atol=1e-9)
        if step > 7:  # the trial passes are over
            assert sum(seen) == masked.drop_path.factors.count_nonzero()
        shares.add(depth.shares_run[0])
        shift_weights(block, masked)
    assert depth.death_rates == [0.4] and len(shares) > 1


@pytest.mark.parametrize("kind", BLOCKS)
@pytest.mark.parametrize("rate", [0, 0.4])
def test_the_scale_folds_into_the_plain_block(kind, rate):
    block, inputs = kind(rate).double().eval(), arguments(3)
    plain, reference = copy.deepcopy(block), kind().double().eval()
    depth = StochasticDepth(block, "fixed:0.9")
    depth.step(0)
    block(*inputs)
    shift_weights(block, plain)
    reference.load_state_dict(plain.state_dict())
    reference.drop_path.factors = 0.1
    expected = reference(*inputs)
    close(block(*inputs), expected)
    plain.load_state_dict(depth.plain_state_dict())
    close(plain(*inputs), expected)
    close(pickle.loads(pickle.dumps(block))(*inputs), expected)
    depth.remove()
    close(block(*inputs), expected)
    assert list(block.state_dict()) == list(plain.state_dict())


@pytest.mark.parametrize("kind", [Plain, NoneAtRateZero])
def test_a_scale_is_kept_if_the_block_is_removed_before_it_has_run(kind):
    block, x = kind(0).eval(), torch.randn(3, 6, 4)
    depth = StochasticDepth(block, "fixed:0.9")
    depth.step(0)
    expected = copy.deepcopy(block)(x)
    with pytest.raises(ValueError, match="pass it a batch"):
        depth.plain_state_dict()
    with pytest.warns(UserWarning, match="stays there as a hook"):
        depth.remove()
    close(block(x), expected)


def test_a_dead_branch_is_not_updated_but_its_trunk_is():
    block = PreActivated()
    depth = StochasticDepth(block, "fixed:1")
    optimizer = torch.optim.SGD(block.parameters(), 0.1, weight_decay=0.1)
    before = copy.deepcopy(block)
    for parameter in block.parameters():
        parameter.grad = torch.zeros_like(parameter)
    depth.step(0)
    block(torch.randn(3, 6, 4)).sum().backward()
    optimizer.step()
    pairs = zip(block.named_parameters(), before.parameters(), strict=True)
    moved = {name.partition(".")[0] for (name, new), old in pairs if not torch.equal(new, old)}
    assert moved == {"norm", "project"}


class NoShortcut(Plain):
    def forward(self, x):
        return self.branch(x)


class LeaksItsBranch(Plain):
    def forward(self, x):
        out = self.outer(self.inner(x))
        return x * out.sigmoid() + self.drop_path(out)


class ChangesItsInput(Plain):
    def __init__(self):
        super().__init__()
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        x = x * 1
        return x + self.branch(self.act(x))


class MixesSamples(Plain):
    def forward(self, x):
        return x + self.branch(x.cumsum(0))


class NormAfterwards(PreActivated):
    def forward(self, x):
        return self.norm(x + self.branch(x))


class SavesMemory(Plain):
    def forward(self, x):
        return checkpoint(lambda x: (x + self.branch(x)).tanh(), x, use_reentrant=False)


class DropsInTrainingOnly(Plain):
    def forward(self, x):
        return x + (self.branch(x) if self.training else self.outer(self.inner(x).tanh()))


class DropsTwice(Plain):
    def forward(self, x):
        return x + self.drop_path(self.outer(x + self.drop_path(self.inner(x))))


class Stack(Plain):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))

    def forward(self, x):
        for layer in self.layers:
            x = x + self.drop_path(layer(x))
        return x


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (NoShortcut, "no shortcut"),
        (LeaksItsBranch, "even when masked"),
        (ChangesItsInput, "not its output when masked"),
        (MixesSamples, "part of the batch"),
        (NormAfterwards, "BatchNorm"),
        (SavesMemory, "checkpoints"),
        (DropsInTrainingOnly, "other branches"),
        (DropsTwice, "inside a branch"),
        (Stack, "stack"),
    ],
)
@pytest.mark.parametrize("schedule", ["own", "fixed:0.9"])
def test_a_block_that_cannot_be_skipped_is_named_and_left_as_it_was(kind, reason, schedule):
    model, x = nn.Sequential(Plain(), kind()), torch.randn(5, 6, 4)
    plain = copy.deepcopy(model[1])
    depth = StochasticDepth(model, schedule, mode="sample")
    depth.step(0)
    with pytest.warns(UserWarning, match=rf"{kind.__name__} \(1\) cannot be skipped.*{reason}"):
        model(x).sum().backward()
    depth.step(0)
    assert depth.names == ["0"] and model[1].drop_path.drop_prob == 0.4
    close(model[1](x), plain(x))
    depth.remove()
    close(dict(model[1].named_parameters()), dict(plain.named_parameters()))


def test_a_model_whose_blocks_all_prove_not_to_be_residual_is_reported():
    depth = StochasticDepth(block := NoShortcut(0), "fixed")
    depth.step(0)
    block(torch.randn(3, 6, 4))
    with pytest.warns(RuntimeWarning, match="No block"):
        depth.step(0)


def test_a_wrong_input_is_the_users_error_and_does_not_condemn_the_block():
    depth = StochasticDepth(block := Plain(), "own")
    depth.step(0)
    with pytest.raises(RuntimeError, match="shapes"):
        block(torch.randn(3, 6, 5))
    block(torch.randn(3, 6, 4))
    assert depth.death_rates == [0.4]


def test_trial_passes_leave_no_trace():
    class Caching(PreActivated):
        def __init__(self):
            super().__init__()
            self.cache, self.dropout = {}, nn.Dropout(0.5)

        def branch(self, x):
            if not self.training:
                self.cache["bias"] = self.outer.bias
            return super().branch(self.dropout(x))

    block, x, results = Caching(), torch.randn(5, 6, 4), []
    plain = copy.deepcopy(block)
    StochasticDepth(block, "fixed:0").step(0)
    for each in (block, plain):
        torch.manual_seed(1)
        with torch.autocast("cpu"):
            out = each(x)
        out.sum().backward()
        results.append((out, each.state_dict(), [p.grad for p in each.parameters()]))
    close(*results)
    assert not block.cache


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", [Plain, PostNorm, PreActivated])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_checkpointing_and_autocast_from_the_first_pass(kind, mode, reentrant, device):
    model = nn.Sequential(kind(), kind()).to(device)
    x = torch.randn(5, 6, 4, requires_grad=True, device=device)
    depth = StochasticDepth(model, "own", seed=0, mode=mode)
    for _ in range(4):
        depth.step(0)
        gradients = []
        for forward in (partial(checkpoint, model, use_reentrant=reentrant), model):
            model.zero_grad()
            with torch.autocast(device):
                out = forward(x)
            out.square().sum().backward()
            gradients.append([p.grad for p in model.parameters()])
        close(*gradients)
    assert len(depth.names) == 2


def test_a_first_pass_in_inference_mode():
    depth = StochasticDepth(block := PostNorm().eval(), "half-to-fixed")
    with torch.inference_mode():
        block(torch.randn(3, 6, 4))
    depth.step(0.5)
    block.train()(torch.randn(3, 6, 4)).sum().backward()
    assert "outer.weight" in depth.plain_state_dict()


def test_own_takes_each_blocks_rate_and_gives_it_back():
    known = Residual(nn.Sequential(nn.Linear(4, 4), DropPath(0.8)))
    model = nn.Sequential(Plain(0), Plain(0.1), known, DropPath(0.3))
    depth = StochasticDepth(model, "own")
    depth.step(1)
    assert (depth.death_rates, depth.scaling) == ([0, 0.1, 0.8], "train")
    layers = model[1].drop_path, known.branch[1], model[3]
    assert [layer.drop_prob for layer in layers] == [0, 0, 0.3]  # the last is in no block
    depth.remove()
    assert [layer.drop_prob for layer in layers] == [0.1, 0.8, 0.3]


def test_own_leaves_a_block_that_has_no_one_rate():
    two_rates, unscaled = Plain(), Plain()
    two_rates.drop_path2, unscaled.drop_path.scale_by_keep = DropPath(0.1), False
    with pytest.warns(UserWarning, match=r"Plain \(1, 2\)"):
        assert StochasticDepth(nn.Sequential(Plain(), two_rates, unscaled), "own").names == ["0"]
    assert two_rates.drop_path.drop_prob == unscaled.drop_path.drop_prob == 0.4


@pytest.mark.parametrize(("inner_rate", "names"), [(0, [""]), (0.2, ["inner"])])
def test_of_nested_blocks_the_inner_one_is_skipped_if_it_has_drop_path(inner_rate, names):
    outer = Plain()
    outer.inner = Plain(inner_rate)
    with pytest.warns(UserWarning, match="Plain") if inner_rate else nullcontext():
        assert StochasticDepth(outer, "own").names == names
    assert outer.drop_path.drop_prob == (0.4 if inner_rate else 0)


def test_own_needs_drop_path():
    with pytest.raises(ValueError, match="drop_path_rate"):
        StochasticDepth(Plain(0), "own")


def test_a_state_from_before_such_blocks_were_found_resumes_without_them():
    model = nn.Sequential(Plain(), Residual(nn.Linear(4, 4)))
    depth = StochasticDepth(model, "fixed")
    stored = {"seed": 0, "steps": 3, "progress": 0.5, "scaling": "train", "mode": "batch"}
    depth.load_state_dict({**stored, "order": [0]})
    assert (depth.names, depth.death_rates) == (["1"], [0.5])
    assert type(model[0]) is Plain and model[0].drop_path.drop_prob == 0.4
