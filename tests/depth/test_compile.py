import copy
import pickle
import shutil

import pytest
import torch
from torch import nn

from lowkey.depth import Residual, StochasticDepth

pytestmark = pytest.mark.slow
close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def residuals():
    """More kinds of block than Dynamo's limit, and one that cannot scale its weights."""
    blocks = [
        Residual(nn.Sequential(nn.Conv2d(3, width, 1), nn.ReLU(), nn.Conv2d(width, 3, 1)))
        for width in range(1, 10)
    ]
    return nn.Sequential(*blocks, Residual(nn.Sequential(nn.Conv2d(3, 3, 1), nn.Tanh()))), 10


def resnet():
    from torchvision.models.resnet import BasicBlock

    shortcut = nn.Sequential(nn.Conv2d(3, 4, 1, 2), nn.BatchNorm2d(4))
    return nn.Sequential(BasicBlock(3, 4, 2, shortcut), *(BasicBlock(4, 4) for _ in range(11))), 2


def without_adapters():
    from timm.models.metaformer import MetaFormerBlock
    from timm.models.regnet import Bottleneck

    blocks = (kind(3, *rest) for kind, *rest in [(MetaFormerBlock,), (Bottleneck, 3)] * 3)
    return nn.Sequential(*blocks), 2


def compare_with_eager(model, schedule, mode, steps, **options):
    model = model.double()
    twin = copy.deepcopy(model)
    depths = [StochasticDepth(each, schedule, seed=0, mode=mode) for each in (model, twin)]
    depths[0].compile(**options)
    x = torch.randn(8, 3, 4, 4, dtype=torch.float64, requires_grad=True)
    for step in range(steps):
        results = []
        for depth in depths:
            depth.step(step / (steps - 1))
            depth.model.zero_grad()
            out = depth.model(x)
            out.square().mean().backward()
            results.append([out, *(p.grad for p in depth.model.parameters())])
        close(*results)
    close(model.state_dict(), twin.state_dict())
    return depths[0], twin, x


@pytest.mark.parametrize(
    ("make", "schedule", "mode"),
    [
        (residuals, "fixed-to-full", "batch"),
        (resnet, "fixed-to-full", "batch"),
        (resnet, "half-to-fixed", "batch"),
        (resnet, "fixed-to-full", "sample"),
        (resnet, "linear:0.5", "sample"),
        (without_adapters, "fixed-to-full", "batch"),
        (without_adapters, "fixed-to-full", "sample"),
    ],
)
def test_each_kind_of_block_compiles_once(make, schedule, mode):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    model, kinds = make()
    depth, twin, x = compare_with_eager(model, schedule, mode, 20, backend=backend, fullgraph=True)
    assert len(graphs) == kinds
    close(model.eval()(x), twin.eval()(x))
    close(pickle.loads(pickle.dumps(model))(x), twin(x))
    depth.remove()
    close(model(x), twin(x))


@pytest.mark.parametrize("mode", ["batch", "sample"])
def test_the_default_backend(mode):
    if not any(map(shutil.which, ("g++", "clang++", "cl"))):
        pytest.skip("needs a C++ compiler")
    blocks = (Residual(nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))) for _ in range(3))
    compare_with_eager(nn.Sequential(*blocks), "fixed-to-full", mode, 5)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiling_the_whole_model_stops_with_advice(network, fullgraph):
    model, x = network(), torch.randn(4, 8)
    StochasticDepth(model, "fixed").step(0)
    compiled = torch.compile(model, backend="eager", fullgraph=fullgraph)
    close(compiled.eval()(x), model(x))  # in evaluation it is the plain model
    for _ in range(2):
        with pytest.raises(Exception, match=r"depth\.compile\(\)"):
            compiled.train()(x)


def test_a_compiled_optimizer_leaves_dead_blocks_alone(network):
    model = network(2)
    depth = StochasticDepth(model, "fixed", seed=0)
    optimizer = torch.optim.AdamW(model.parameters())
    update = torch.compile(optimizer.step, backend="eager")
    outcomes = set()
    for _ in range(8):
        depth.step(0)
        before = model[2].branch[0].weight.clone()
        optimizer.zero_grad(set_to_none=False)
        model(torch.randn(4, 8)).square().mean().backward()
        update()
        outcomes.add((depth.alive[1], torch.equal(before, model[2].branch[0].weight)))
    assert outcomes == {(True, False), (False, True)}


@pytest.mark.parametrize("schedule", ["fixed", "half-to-fixed"])
def test_export(network, schedule):
    model, x = network().eval(), torch.randn(4, 8)
    StochasticDepth(model, schedule).step(0.5)
    close(torch.export.export(model, (x,)).module()(x), model(x))
