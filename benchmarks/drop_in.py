"""Stochastic depth on timm's models: the time that skipping saves

A step is a forward and a backward pass at 224 px. All contenders share one model, and take turns
within each round, so that a drift in the machine's speed reaches them alike. The blocks' time is
the plain step less a step with every block dead.
"""

import statistics
import time
from contextlib import contextmanager

from benchmarks.harness import in_process, print_table, synchronize

MODELS = {"ResNet-50": "resnet50", "ViT-S": "vit_small_patch16_224", "ConvNeXt-T": "convnext_tiny"}
RATE = 0.5  # of the last block, in lowkey's `fixed` and in timm's drop_path_rate


def main(options):
    rows = [in_process(measure, name, options.device) for name in MODELS]
    header = ["Model", "Plain step", "Rate 0", "`batch`", "`sample`", "timm `drop_path_rate`"]
    print_table(header, rows)


def measure(name, device, batch_size=8, rounds=24):
    import timm
    import torch

    torch.manual_seed(0)
    model, masked = (
        timm.create_model(MODELS[name], drop_path_rate=rate).to(
            device, memory_format=torch.channels_last
        )
        for rate in (0.0, RATE)
    )
    batch_size *= 1 if device == "cpu" else 16
    images = torch.randn(batch_size, 3, 224, 224).to(device, memory_format=torch.channels_last)
    labels = torch.randint(1000, (batch_size,), device=device)

    def seconds(network):
        network.zero_grad()
        synchronize(device)
        start = time.perf_counter()
        torch.nn.functional.cross_entropy(network(images), labels).backward()
        synchronize(device)
        return time.perf_counter() - start

    def with_depth(schedule, seed, mode="batch"):
        with attached(model, schedule, seed, mode) as depth:
            return seconds(model), 1 - statistics.mean(depth.shares_run)

    contenders = {
        "plain": lambda seed: (seconds(model), 0),
        "rate 0": lambda seed: with_depth("fixed:0", seed),
        "all dead": lambda seed: with_depth(lambda position, progress: 1, seed),
        "batch": lambda seed: with_depth(f"fixed:{RATE}", seed),
        "sample": lambda seed: with_depth(f"fixed:{RATE}", seed, "sample"),
        "timm": lambda seed: (seconds(masked), RATE / 2),
    }
    results = []
    for seed in range(rounds + 2):
        order = list(contenders)[:: 1 if seed % 2 else -1]
        results.append({key: contenders[key](seed) for key in order})
    return [name, *summarize(results[2:])]  # the first rounds fill the kernel caches


@contextmanager
def attached(model, schedule, seed, mode):
    from lowkey.depth import StochasticDepth

    depth = StochasticDepth(model, schedule, seed=seed, mode=mode)
    depth.step(0)
    yield depth
    depth.remove()


def summarize(rounds):
    """Medians over rounds of ratios within a round."""

    def relative(result, key):
        return result[key][0] / result["plain"][0]

    blocks = 1 - statistics.median(relative(result, "all dead") for result in rounds)

    def saving(key):
        shares = [(1 - relative(r, key)) / (r[key][1] * blocks) for r in rounds if r[key][1]]
        speed = 1 / statistics.median(relative(result, key) for result in rounds)
        return f"{statistics.median(shares):.0%} ({speed:.2f}×)"

    return [
        f"{statistics.median(result['plain'][0] for result in rounds):.2f} s",
        f"{statistics.median(relative(result, 'rate 0') for result in rounds) - 1:+.1%}",
        *map(saving, ("batch", "sample", "timm")),
    ]
