import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from lowkey.depth import Residual, StochasticDepth
from lowkey.depth.samples import draw_window

close = torch.testing.assert_close
uniform = st.floats(0, 1, exclude_max=True)


@given(st.integers(1, 40), st.floats(0, 1), uniform, uniform, st.sampled_from([1, 2]))
def test_a_window_splits_a_batch_and_puts_it_back(total, survival, first, second, fewest):
    window = draw_window(total, survival, (first, second), fewest)
    assert window.count == 0 or min(fewest, total) <= window.count <= total
    if window.count:
        rows = torch.arange(total)
        kept, skipped = window.split(rows)
        assert len(kept) == window.count
        assert torch.equal(window.merge(kept, skipped), rows)


@pytest.mark.parametrize(("size", "rate"), [(8, 0.3), (5, 0.9), (2, 0.5)])
@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
def test_each_sample_survives_at_the_rate_and_only_the_kept_are_computed(size, rate, norm):
    block = Residual(nn.Sequential(nn.Linear(1, 2), norm(2), nn.Linear(2, 1)))
    depth = StochasticDepth(block, f"fixed:{rate}", seed=0, mode="sample")
    x, seen, kept = torch.arange(float(size))[:, None], [], []
    block.branch.register_forward_pre_hook(lambda module, inputs: seen.extend(inputs[0][:, 0]))
    for _ in range(800):
        depth.step(0)
        seen.clear()
        with torch.no_grad():
            kept.append((block(x) != x)[:, 0])
        assert seen == x[kept[-1], 0].tolist()
        assert depth.shares_run == [len(seen) / size]
    close(torch.stack(kept).float().mean(0), torch.full([size], 1 - rate), atol=0.06, rtol=0)


def test_a_sample_meets_each_block_independently():
    model = nn.Sequential(*(Residual(nn.Linear(2, 2)) for _ in range(2)))
    for index, block in enumerate(model):  # each block marks its own feature
        block.branch.weight.data.zero_()
        block.branch.bias.data = torch.eye(2)[index]
    depth = StochasticDepth(model, lambda position, progress: 0.5, seed=0, mode="sample")
    marks = torch.stack([depth.step(0) or model(torch.zeros(8, 2))[0] for _ in range(1000)])
    assert marks.T.corrcoef()[0, 1].abs() < 0.1


def test_gradients_in_float64_and_a_shortcut_that_sees_the_whole_batch_once():
    def layer():
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))

    block = Residual(layer(), layer(), nn.ReLU(inplace=True)).double()
    depth = StochasticDepth(block, "fixed:0.4", seed=0, mode="sample")
    x = torch.randn(7, 3, dtype=torch.float64, requires_grad=True)
    for _ in range(6):
        depth.step(0)
        batches = int(block.shortcut[1].num_batches_tracked)
        out = block(x)
        assert block.shortcut[1].num_batches_tracked == batches + 1
        window = draw_window(7, 0.6, block.lowkey_gate.uniforms, 2)
        kept = (window.start + torch.arange(window.count)) % 7
        expected = block.shortcut(x).index_add(0, kept, block.branch(x[kept]) / 0.6).relu()
        close(out, expected, rtol=0, atol=1e-12)
        inputs = x, *block.parameters()
        gradients = (torch.autograd.grad(y.square().sum(), inputs) for y in (out, expected))
        close(*gradients, rtol=0, atol=1e-10)


def test_a_batch_of_one_image():
    block = Residual(nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)))
    depth = StochasticDepth(block, "fixed", seed=0, mode="sample")
    x = torch.randn(1, 2, 3, 3)
    assert {depth.step(0) or torch.equal(block(x), x) for _ in range(10)} == {True, False}


@pytest.mark.parametrize("projects", [False, True])
def test_channels_last_is_kept_in_both_passes(projects):
    block = Residual(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1) if projects else None, nn.ReLU())
    depth = StochasticDepth(block, "fixed:0.3", seed=0, mode="sample")
    x = torch.randn(5, 4, 3, 3).contiguous(memory_format=torch.channels_last).requires_grad_()
    for _ in range(20):
        depth.step(0)
        results = []
        for images in (x.contiguous(), x):
            out = block(images)
            results.append((out, *torch.autograd.grad(out, images, out.detach())))
        close(*results)
        assert all(each.is_contiguous(memory_format=torch.channels_last) for each in results[1])
