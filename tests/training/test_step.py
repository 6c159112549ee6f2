import copy

import pytest
import torch
import torch.nn.functional as F

from lowkey.accelerate.fusion import FusedBlock, fuse_blocks
from lowkey.augment.pipeline import Mixed
from lowkey.config.schema import Config, OptimizerConfig
from lowkey.config.settings import apply_settings
from lowkey.depth import Residual
from lowkey.models.network import ModelSpec
from lowkey.models.registry import build_model
from lowkey.training.learner import Learner
from lowkey.training.loop import steps_per_epoch
from lowkey.training.optimizers import orthogonalize, rate_factor
from lowkey.training.plan import settle
from lowkey.training.world import ALONE

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def network(name):
    torch.manual_seed(0)
    return build_model(ModelSpec(name, 5, 3, (8, 8)))


def learner_of(model, steps, device="cpu", **settings):
    config = apply_settings(Config(), {"epochs": 1, "device": device, **settings})
    return Learner(model, settle(config, 5), steps, ALONE)


@pytest.mark.parametrize("name", ["resnet14", "resnet20-bottleneck"])
def test_fused_blocks_give_the_plain_gradients_and_statistics(name):
    plain = network(name).double()
    fused = copy.deepcopy(plain)
    fuse_blocks(fused)
    assert sum(isinstance(module, FusedBlock) for module in fused.modules()) == 6
    images = torch.randn(6, 3, 8, 8, dtype=torch.float64)
    for model in (plain, fused):
        model(images).square().sum().backward()
    torch.testing.assert_close(fused.state_dict(), plain.state_dict())
    for ours, theirs in zip(fused.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", ["eager", "captured"])
@pytest.mark.parametrize("depth", ["off", "fixed"])
@pytest.mark.parametrize("name", ["resnet14", "resnet20-bottleneck"])
def test_the_tuned_step_learns_what_a_plain_loop_learns(name, depth, device, form, request):
    if device == "cpu" and form == "captured":
        request.getfixturevalue("recorded_graphs")
    plain = network(name).double()
    settings = {"depth": depth, "output_decay": 0.5, "optimizer.schedule": "step"}
    # At a rate of 0.1, the loss's last bit, which differs between devices, grows a millionfold.
    settings |= {"train.step": form, "optimizer.learning_rate": 0.01}
    learner = learner_of(copy.deepcopy(plain), 4, device, **settings)
    optimizer = torch.optim.SGD(plain.parameters(), 0.01, 0.9, 0, 5e-4, nesterov=True)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 3])
    blocks = [module for module in plain.modules() if isinstance(module, Residual)]
    deaths = 0
    for _ in range(4):
        images, labels = torch.randn(8, 3, 8, 8, dtype=torch.float64), torch.randint(5, (8,))
        learner.step(images.to(device), labels.to(device), None)

        x = images
        for layer in plain.body:
            if layer not in blocks or depth == "off":
                x = layer(x)
            elif learner.depth.alive[position := blocks.index(layer)]:
                x = F.relu(layer.shortcut(x) + layer.branch(x) / (1 - (position + 1) / 12))
            else:
                x, deaths = F.relu(layer.shortcut(x)), deaths + 1
        logits = plain.forward_head(x).float()
        optimizer.zero_grad()
        (F.cross_entropy(logits, labels) + 0.25 * (logits - 1e-3).square().mean()).backward()
        optimizer.step()
        schedule.step()
    assert learner.fastest.form == form
    assert (deaths > 0) == (depth != "off")
    torch.testing.assert_close(learner.plain_weights(), plain.state_dict(), atol=1e-6, rtol=1e-6)


def test_float32_statistics_hold_at_full_size():
    plain = network("resnet11-bottleneck").body[3]
    fused = copy.deepcopy(plain)
    fused.__class__ = FusedBlock
    images = torch.randn(128, 32, 32, 16).permute(0, 3, 1, 2).relu()
    with torch.no_grad():
        exact = plain.double()(images.double()).float()
        torch.testing.assert_close(fused(images), exact, atol=2e-3, rtol=0)


@pytest.mark.parametrize("optimizer", ["sgd", "muon", "adamw"])
def test_a_dead_block_is_never_called_and_never_moves(optimizer):
    model = network("resnet20")
    learner = learner_of(model, 6, depth="half-to-fixed", **{"optimizer.name": optimizer})
    blocks = [module for module in model.modules() if isinstance(module, Residual)]
    called = set()
    for block in blocks:
        block.branch[0].register_forward_hook(lambda *_, block=block: called.add(block))
    for _ in range(5):
        before = [copy.deepcopy(block.branch.state_dict()) for block in blocks]
        called.clear()
        learner.step(torch.randn(4, 3, 8, 8), torch.randint(5, (4,)), None)
        assert not all(learner.depth.alive)
        for block, old, alive in zip(blocks, before, learner.depth.alive, strict=True):
            same = all(torch.equal(old[key], new) for key, new in block.branch.state_dict().items())
            assert (block in called) == alive != same


def test_mixup_weighs_both_labels():
    learner = learner_of(network("resnet8"), 1, output_decay="off")
    labels, mixed = torch.tensor([0, 3]), Mixed(torch.tensor([1, 0]), torch.tensor([0.9, 0.4]))
    logits, loss = learner.step(torch.randn(2, 3, 8, 8), labels, mixed)
    log_p = logits.log_softmax(1)
    expected = -(0.9 * log_p[0, 0] + 0.1 * log_p[0, 3] + 0.4 * log_p[1, 3] + 0.6 * log_p[1, 0]) / 2
    torch.testing.assert_close(loss, expected)


def test_learning_rates():
    cycle = [rate_factor(OptimizerConfig(warmup=0.25), step, 8) for step in range(8)]
    assert cycle == pytest.approx([1 / 2, 1, 6 / 7, 5 / 7, 4 / 7, 3 / 7, 2 / 7, 1 / 7])
    steps = [rate_factor(OptimizerConfig(schedule="step"), s, 300) for s in (149, 150, 224, 225)]
    assert steps == pytest.approx([1, 0.1, 0.1, 0.01])


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_muon_keeps_singular_vectors_and_evens_singular_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = left.T @ orthogonalize(100 * matrix) @ right.T
    torch.testing.assert_close(core, core.diag().diag(), atol=1e-4, rtol=0)
    assert core.diag().min() > 0.6 and core.diag().max() < 1.25


@pytest.mark.parametrize(("images", "size", "steps"), [(129, 128, 2), (5, 128, 1), (3, 2, 1)])
def test_no_batch_has_one_image(images, size, steps):
    assert steps_per_epoch(images, size) == steps
