"""What the two methods save and cost in the trainer's step, batch 128, float32"""

import statistics
import time

import torch

import lowkey
from benchmarks.harness import in_process, print_table, seconds_of, synchronize
from lowkey.config.schema import Config
from lowkey.config.settings import apply_settings
from lowkey.devices import keeping_freed_memory
from lowkey.models.network import ModelSpec
from lowkey.models.registry import build_model
from lowkey.training.learner import Learner
from lowkey.training.plan import settle
from lowkey.training.world import ALONE

STEPS = 20


def make_learner(name, device, batch=128, **settings):
    config = apply_settings(
        Config(), {"optimizer.learning_rate": 0.01, "device": device, **settings}
    )
    learner = Learner(build_model(ModelSpec(name, 100)), settle(config, 100), 1000, ALONE)
    images = torch.randn(batch, 32, 32, 3, device=device).permute(0, 3, 1, 2)
    labels = torch.randint(100, (batch,), device=device)
    return learner, lambda: learner.step(images, labels, None)


def watch_blocks(model, device):
    """Returns a function that gives each block's time, forward and backward, in the last step."""
    blocks = [module for module in model.modules() if isinstance(module, lowkey.Residual)]
    forward, backward = {}, {}

    def stamp(clock, boundary):
        synchronize(device)
        clock[boundary] = time.perf_counter()

    def cross(boundary, tensor):
        stamp(forward, boundary)
        tensor.register_hook(lambda _: stamp(backward, boundary))

    blocks[0].register_forward_pre_hook(lambda _, inputs: cross(0, inputs[0]))
    for number, block in enumerate(blocks, 1):
        block.register_forward_hook(lambda _, __, out, number=number: cross(number, out))
    return lambda: [
        forward[n + 1] - forward[n] + backward[n] - backward[n + 1] for n in range(len(blocks))
    ]


@keeping_freed_memory()
def skipping(name, device):
    """Whole and stochastic steps take turns, so that both meet the same machine."""
    whole, whole_step = make_learner(name, device)
    gated, gated_step = make_learner(name, device, depth="fixed")
    block_seconds = watch_blocks(whole.model, device)
    rounds = []
    for _ in range(3 + STEPS):
        full, short = (seconds_of(step, device, 1, warm=False) for step in (whole_step, gated_step))
        pairs = zip(block_seconds(), gated.depth.alive, strict=True)
        rounds.append((full, full - short, sum(time for time, alive in pairs if not alive)))
    rounds = rounds[3:]
    share = statistics.median(saved / own for _, saved, own in rounds)
    times = [f"{statistics.median(column) * 1e3:,.0f} ms" for column in zip(*rounds, strict=True)]
    return [name, *times, f"{share:.0%}"]


@keeping_freed_memory()
def decay(name, device):
    """The loss alone is timed, since the difference between whole steps is below their noise."""
    logits = torch.randn(128, 100, device=device, requires_grad=True)
    labels = torch.randint(100, (128,), device=device)

    def loss_seconds(criterion):
        return seconds_of(lambda: criterion(logits, labels).backward(), device, 500)

    learner, step = make_learner(name, device)
    cost = loss_seconds(learner.criterion) - loss_seconds(torch.nn.CrossEntropyLoss())
    whole = seconds_of(step, device, 10)
    return [name, f"{whole * 1e3:,.0f} ms", f"{cost * 1e3:.2f} ms", f"{cost / whole:.2%}"]


def main(options):
    names = ["resnet110", "resnet110-bottleneck"]
    print_table(
        ["Depth fixed", "Whole step", "Saved", "The skipped blocks' own time", "Share saved"],
        [in_process(skipping, name, options.device) for name in names],
    )
    print_table(
        ["100 classes", "Step", "Output Decay", "Share"],
        [in_process(decay, name, options.device) for name in ("quicknet", "resnet20")],
    )
