"""Putting gates on a model's blocks, and taking them off again.

A block's class is swapped for a subclass, as `torch.nn.utils.parametrize` does, so the names of
its weights, its hooks and `isinstance` all stay as they were.
"""

import functools
import inspect
import warnings
from collections import Counter
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from lowkey.depth import drop_path, updates
from lowkey.depth.calls import Call
from lowkey.depth.discovery import Survey
from lowkey.depth.gate import SURVIVAL, Gate
from lowkey.depth.probed_gate import ProbedGate
from lowkey.depth.scaling import last_layers, scalar, scale_output
from lowkey.torch_private import break_graph, is_batch_norm

GATE = "lowkey_gate"
_LASTING_SCALE = "lowkey_scale"
_COMPILE_ADVICE = (
    "torch.compile(model) would compile again for every choice of blocks. Call depth.compile() "
    "instead, which compiles block by block, or depth.remove() first."
)


def gated_blocks(model: nn.Module) -> dict[str, tuple[nn.Module, Gate]]:
    return {name: (m, vars(m)[GATE]) for name, m in model.named_modules() if GATE in vars(m)}


def make_gates(model: nn.Module, found: Survey, per_sample: bool) -> dict[str, Gate]:
    """A gate for each block. The model is not changed yet."""
    uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    repeats = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    gates = {}
    for name, (block, adapter) in found.blocks.items():
        tied = frozenset(key for key, p in block.named_parameters() if uses[p] > repeats[block])
        # BatchNorm's statistics of one sample are useless, and on a 1×1 map they are an error.
        fewest = 2 if any(map(is_batch_norm, block.modules())) else 1
        kind = ProbedGate if adapter.origin == "drop-path" else Gate
        gates[name] = kind(name, adapter, type(block), per_sample, fewest, tied)
    return gates


def attach(block: nn.Module, gate: Gate) -> None:
    vars(block)[GATE] = gate
    if not gate.scales_training:
        # As a buffer it reaches checkpoints and EMA copies, and a plain model refuses to load it.
        block.register_buffer(SURVIVAL, scalar(1.0, like=next(block.parameters(), torch.empty(0))))
    if gate.adapter.origin != "built-in":  # it may checkpoint a part of its own forward pass
        for path in last_layers(block, gate.adapter):
            if (layer := attrgetter(path)(block)) is not None:
                gate.hooks.append(layer.register_forward_pre_hook(gate.guard.check_layer))
    block.__class__ = _gated_class(gate.plain_class)
    updates.watch(block, gate)


@torch.no_grad()
def remove_stochastic_depth(model: nn.Module) -> None:
    """Make a model, or a copy of one, plain again. It computes what it did in eval mode."""
    unfolded = []
    for name, (block, gate) in gated_blocks(model).items():
        if not gate.scales_training:
            survival = block.get_buffer(SURVIVAL)
            if (weights := gate.weights_to_fold(block)) is not None:
                for weight in weights:
                    weight.tensor.copy_(weight.scaled(survival))
            elif survival != 1:
                unfolded.append(name)
                for path in last_layers(block, gate.adapter):
                    if attrgetter(path)(block) is None:
                        parent, _, key = path.rpartition(".")
                        setattr(block.get_submodule(parent), key, nn.Identity())
                    _keep_scale(block.get_submodule(path), survival)
            delattr(block, SURVIVAL)
        for hook in gate.hooks:
            hook.remove()
        block.__class__ = gate.plain_class
        del vars(block)[GATE]
        updates.forget(block)
    drop_path.switch_on(model)
    if unfolded:
        warnings.warn(
            f"No weights can take the scale of {', '.join(unfolded)}, so it stays there as a "
            f"hook and a buffer, {_LASTING_SCALE!r}.",
            stacklevel=2,
        )


def _keep_scale(layer: nn.Module, scale: Tensor) -> None:
    if hasattr(layer, _LASTING_SCALE):
        layer.get_buffer(_LASTING_SCALE).mul_(scale)
    else:
        layer.register_buffer(_LASTING_SCALE, scale.clone())
        layer.register_forward_hook(_apply_lasting_scale)


def _apply_lasting_scale(layer: nn.Module, inputs: Any, output: Any) -> Any:
    return scale_output(output, layer.get_buffer(_LASTING_SCALE))


def _refuse_whole_model_compile() -> None:
    raise RuntimeError(_COMPILE_ADVICE)


def _new_gated(plain_class: Any) -> nn.Module:
    return object.__new__(_gated_class(plain_class))


@functools.cache
def _gated_class(plain_class: Any) -> type[nn.Module]:
    input_name = [*inspect.signature(plain_class.forward).parameters, ""][1]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        gate = self.lowkey_gate
        if torch.compiler.is_dynamo_compiling():
            if not gate.is_active or (gate.scales_training and not self.training):
                return plain_class.forward(self, *args, **kwargs)
            break_graph(_COMPILE_ADVICE)
            # If traced code raised the error, Dynamo would only fall back to eager mode.
            torch.compiler.disable(_refuse_whole_model_compile)()
        return gate.forward(self, Call(args or (kwargs.pop(input_name),), kwargs))

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _new_gated, (plain_class,), self.__getstate__()

    def set_state(self: Any, state: dict[str, Any]) -> None:
        plain_class.__setstate__(self, state)
        updates.watch(self, self.lowkey_gate)

    def load(self: Any, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # Weights without a survival rate come from a plain model, whose branches are unscaled.
        is_whole = all(prefix + name in state for name, _ in self.named_parameters())
        if is_whole and not self.lowkey_gate.scales_training:
            state.setdefault(prefix + SURVIVAL, torch.ones(()))
        plain_class._load_from_state_dict(self, state, prefix, *args)

    members = {
        "forward": forward,
        "__reduce_ex__": reduce,
        "__setstate__": set_state,
        "_load_from_state_dict": load,
        "__module__": __name__,
    }
    # The name stays, because libraries find blocks by it, for example to shard them.
    return type(plain_class.__name__, (plain_class,), members)
