"""Stochastic depth on every architecture of timm that has drop-path: which blocks it skips

An architecture is a module of `timm.models`, tried on its smallest model at a rate of 0.4. The
schedule is `own`. Each mode's output in training must equal that of timm's own forward pass with
the same samples masked. BatchNorm and dropout are in eval mode for that comparison.
"""

import copy
import inspect
import itertools
import warnings
from contextlib import suppress
from functools import partial

from benchmarks.harness import print_table

RATE, BATCH_SIZE = 0.4, 4
SIZES = 64, 84, 96  # multiples of the usual patches
MODES = "batch", "sample"


def main(options):
    import timm

    rows = []
    for architecture in timm.list_modules():
        if name := smallest_with_drop_path(architecture):
            rows.append([architecture, name, *(try_mode(name, mode) for mode in MODES)])
    header = ["Mode", "Architectures", "All blocks skipped", "Some", "None"]
    print_table(header, [count(mode, [row[2 + i] for row in rows]) for i, mode in enumerate(MODES)])
    cells = [[*row[:2], *(f"{done} of {total}" for done, total in row[2:])] for row in rows]
    print_table(["Architecture", "Model", *MODES], cells)


def count(mode, results):
    whole = sum(done == total for done, total in results)
    none = sum(done == 0 for done, _ in results)
    return [f"`{mode}`", len(results), whole, len(results) - whole - none, none]


def smallest_with_drop_path(architecture):
    import timm

    if "drop_path" not in inspect.getsource(getattr(timm.models, architecture)):
        return None
    sizes = {}
    for name in timm.list_models(module=architecture, exclude_filters="test_*"):
        with suppress(TypeError):  # it takes no drop_path_rate
            model = timm.create_model(name, drop_path_rate=RATE, device="meta")
            if drop_path_layers(model):
                sizes[name] = sum(parameter.numel() for parameter in model.parameters())
    return min(sizes, key=sizes.get, default=None)


def drop_path_layers(model):
    from timm.layers import DropPath

    return [m for m in model.modules() if isinstance(m, DropPath) and m.drop_prob]


def try_mode(name, mode):
    """How many of the drop-path layers that the model uses are really skipped, and of how many."""
    import torch

    from lowkey.depth import NoBlocksError, StochasticDepth

    torch.manual_seed(0)
    model, images = small_model(name)
    for parameter in model.parameters():  # a branch that starts at zero would hide a wrong skip
        parameter.data += 0.01 * torch.randn_like(parameter)
    masked, used = copy.deepcopy(model).eval(), set()
    for layer in drop_path_layers(masked):
        layer.register_forward_pre_hook(lambda layer, inputs: used.add(layer))
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        masked(images)
        try:
            depth = StochasticDepth(model, "own", seed=0, mode=mode)
        except NoBlocksError:
            return 0, len(used)
        depth.step(0)
        model.eval()
        for block in depth.names:
            model.get_submodule(block).training = True  # the gate alone, and not its layers
        logits = model(images)
        skipped = mask_alike(masked, depth) & used
        expected = masked(images)
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3 * expected.abs().max().item())
    return len(skipped), len(used)


def small_model(name):
    """The model and a batch for it: of small images if it takes them, or else of its own size."""
    import timm
    import torch

    create = partial(timm.create_model, name, drop_path_rate=RATE, num_classes=10)
    for size, is_fixed in itertools.product(SIZES, (True, False)):
        with suppress(Exception), torch.no_grad():
            model = create(img_size=size) if is_fixed else create()
            images = torch.randn(BATCH_SIZE, 3, size, size)
            copy.deepcopy(model).eval()(images)
            return model, images
    model = create()
    return model, torch.randn(BATCH_SIZE, *model.pretrained_cfg["input_size"])


def mask_alike(masked, depth):
    """Make a plain copy's drop-path layers mask what `depth` skips, and return those layers."""
    layers = set()
    for name in depth.names:
        gate = depth.model.get_submodule(name).lowkey_gate
        for layer in drop_path_layers(masked.get_submodule(name)):
            layer.register_forward_hook(partial(mask, gate))
            layers.add(layer)
    return layers


def mask(gate, layer, inputs, out):
    import torch

    from lowkey.depth.samples import draw_window

    kept = gate.alive
    if gate.per_sample:
        window = draw_window(len(out), 1 - gate.rate, gate.uniforms, gate.fewest_samples)
        kept = (torch.arange(len(out)) < window.count).roll(window.start)
    return (out.movedim(0, -1) * kept / (1 - gate.rate)).movedim(-1, 0)
