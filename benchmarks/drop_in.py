"""Stochastic depth on timm's models: the time saved, as a share of the skipped blocks' time

A step is a forward and a backward pass at 224 px. The contenders take turns within each round,
so that a drift in the machine's speed reaches them alike. The blocks' time is the plain step less
a step with every block dead, divided among the blocks by what each takes when timed alone.
"""

from contextlib import contextmanager
from statistics import median
from time import perf_counter

from benchmarks.harness import in_process, print_table, synchronize

# timm's name and the batch size on a CPU, at which a step takes about as long for each.
MODELS = {
    "ResNet-50": ("resnet50", 16),
    "ViT-S": ("vit_small_patch16_224", 8),
    "ConvNeXt-T": ("convnext_tiny", 8),
}
RATE = 0.5  # of the last block, in lowkey's `fixed` and in timm's drop_path_rate
WARM_UP = 2  # rounds that fill the kernel caches


def main(options):
    header = ["Model", "Plain step", "Rate 0", "`batch`", "`sample`", "timm's `drop_path_rate`"]
    print_table(header, [in_process(measure, name, options.device) for name in MODELS])


def measure(name, device, rounds=12):
    from lowkey.devices import keeping_freed_memory

    with keeping_freed_memory():  # for all contenders: page faults would drown a difference of 2%
        return [name, *summarize(race(name, device, WARM_UP + rounds)[WARM_UP:])]


def race(name, device, rounds):
    """For each round and contender, a step's seconds and the share of the blocks' time skipped."""
    import timm
    import torch

    torch.manual_seed(0)
    architecture, batch_size = MODELS[name]
    layout = {"device": device, "memory_format": torch.channels_last}
    model = timm.create_model(architecture).to(**layout)
    masked = timm.create_model(architecture, drop_path_rate=RATE).to(**layout)
    images = torch.randn(batch_size if device == "cpu" else 128, 3, 224, 224).to(**layout)
    times = block_times(model, images)

    def skipped(shares_run):
        return sum((1 - run) * time for run, time in zip(shares_run, times, strict=True)) / sum(
            times
        )

    def with_depth(schedule, seed, mode="batch"):
        with attached(model, schedule, seed, mode) as depth:
            return step_seconds(model, images), skipped(depth.shares_run)

    timm_survival = (1 - torch.linspace(0, RATE, len(times))).tolist()
    contenders = {
        "rate 0": lambda seed: with_depth("fixed:0", seed),
        "plain": lambda seed: (step_seconds(model, images), 0),
        "batch": lambda seed: with_depth(f"fixed:{RATE}", seed),
        "sample": lambda seed: with_depth(f"fixed:{RATE}", seed, "sample"),
        "all dead": lambda seed: with_depth(always_dead, seed),
        "timm": lambda seed: (step_seconds(masked, images), skipped(timm_survival)),
    }
    return [
        {key: contenders[key](seed) for key in list(contenders)[:: 1 if seed % 2 else -1]}
        for seed in range(rounds)
    ]


def always_dead(position, progress):
    return 1


def step_seconds(module, x):
    module.zero_grad()
    synchronize(x.device)
    start = perf_counter()
    out = module(x)
    out.backward(out.detach())
    synchronize(x.device)
    return perf_counter() - start


@contextmanager
def attached(model, schedule, seed=0, mode="batch"):
    from lowkey.depth import StochasticDepth

    depth = StochasticDepth(model, schedule, seed=seed, mode=mode)
    depth.step(0)
    yield depth
    depth.remove()


def block_times(model, images):
    """What each block takes alone, beyond what it takes when dead."""
    inputs = {}

    def record(block, args):
        inputs[block] = args[0].detach().requires_grad_()

    def each_block():
        return [min(step_seconds(block, x) for _ in range(3)) for block, x in inputs.items()]

    with attached(model, always_dead) as depth:
        hooks = [model.get_submodule(n).register_forward_pre_hook(record) for n in depth.names]
        model(images)
        for hook in hooks:
            hook.remove()
        dead = each_block()
    return [alive - bypass for alive, bypass in zip(each_block(), dead, strict=True)]


def summarize(rounds):
    """Medians, over rounds, of ratios within a round."""

    def relative(result, key):
        return result[key][0] / result["plain"][0]

    blocks = 1 - median(relative(result, "all dead") for result in rounds)

    def saving(key):
        shares = [(1 - relative(r, key)) / (r[key][1] * blocks) for r in rounds if r[key][1]]
        return f"{median(shares):.0%} ({1 / median(relative(r, key) for r in rounds):.2f}×)"

    return [
        f"{median(result['plain'][0] for result in rounds):.2f} s",
        f"{median(relative(result, 'rate 0') for result in rounds) - 1:+.1%}",
        *map(saving, ("batch", "sample", "timm")),
    ]
