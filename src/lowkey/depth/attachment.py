"""Putting gates on a model's blocks, and taking them off again.

A block's class is swapped for a subclass, as `torch.nn.utils.parametrize` does, so the names of
its weights, its hooks and `isinstance` all stay as they were.
"""

import copy
import functools
import inspect
import warnings
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from lowkey.depth import updates
from lowkey.depth.discovery import Survey, drop_path_attribute
from lowkey.depth.gate import SURVIVAL, Gate
from lowkey.depth.scaling import last_layers, scalar, scale_output

GATE = "lowkey_gate"
_DROP_PATH = "lowkey_drop_path"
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
        # One sample gives BatchNorm no statistics to speak of, and on a 1×1 map an error.
        normalises = any(isinstance(m, nn.modules.batchnorm._BatchNorm) for m in block.modules())
        gates[name] = Gate(adapter, type(block), per_sample, 2 if normalises else 1, tied)
    return gates


def attach(block: nn.Module, gate: Gate) -> None:
    vars(block)[GATE] = gate
    if not gate.scales_training:
        # A real buffer, so that checkpoints and EMA copies carry it, and a plain model refuses it.
        block.register_buffer(SURVIVAL, scalar(1.0, like=next(block.parameters(), torch.empty(0))))
    if gate.adapter.is_users:
        for path in last_layers(block, gate.adapter):
            gate.hooks.append(
                block.get_submodule(path).register_forward_pre_hook(gate.guard.check_layer)
            )
    block.__class__ = _gated_class(gate.plain_class)
    updates.watch(block, gate)


def switch_off_drop_path(model: nn.Module, found: Survey) -> int:
    """Zero the rate of masking layers, except in unknown blocks, and count them."""
    spared = {part for block in found.unknown.values() for part in block.modules()}
    count = 0
    for module in model.modules():
        name = drop_path_attribute(module)
        if name and getattr(module, name) and module not in spared:
            vars(module)[_DROP_PATH] = name, getattr(module, name)
            setattr(module, name, 0.0)
            count += 1
    return count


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
                    _keep_scale(block.get_submodule(path), survival)
            delattr(block, SURVIVAL)
        for hook in gate.hooks:
            hook.remove()
        block.__class__ = gate.plain_class
        del vars(block)[GATE]
        updates.forget(block)
    for module in model.modules():
        if _DROP_PATH in vars(module):
            setattr(module, *vars(module).pop(_DROP_PATH))
    if unfolded:
        warnings.warn(
            f"No weights can take the scale of {', '.join(unfolded)}, so it stays there as a "
            f"hook and a buffer, {_LASTING_SCALE!r}.",
            stacklevel=2,
        )


@torch.no_grad()
def plain_state_dict(model: nn.Module) -> dict[str, Any]:
    folded = {}
    for name, (block, gate) in gated_blocks(model).items():
        if not gate.scales_training:
            survival = block.get_buffer(SURVIVAL)
            weights = gate.weights_to_fold(block)
            if weights is None and survival != 1:
                raise ValueError(
                    f"The branch of {name} does not end in a linear layer of its own, so no plain "
                    "model can hold its scale. Use scaling='train', with rates below 1."
                )
            folded.update({id(w.tensor): w.scaled(survival) for w in weights or []})
    state = model.state_dict(keep_vars=True)
    for key, value in list(state.items()):
        if key.endswith(SURVIVAL):
            del state[key]
        elif isinstance(value, Tensor):
            state[key] = folded.get(id(value), value).detach().clone()
        else:
            state[key] = copy.deepcopy(value)
    return state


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
            if gate.scales_training and not self.training:
                return plain_class.forward(self, *args, **kwargs)
            torch._dynamo.graph_break(msg=_COMPILE_ADVICE)  # which fullgraph=True prints
            # Raised in traced code, the error would only make Dynamo fall back.
            torch.compiler.disable(_refuse_whole_model_compile)()
        return gate.forward(self, *(args or [kwargs.pop(input_name)]), **kwargs)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _new_gated, (plain_class,), self.__getstate__()

    def set_state(self: Any, state: dict[str, Any]) -> None:
        plain_class.__setstate__(self, state)
        updates.watch(self, self.lowkey_gate)

    def load(self: Any, state: dict[str, Any], prefix: str, *args: Any) -> None:
        # A plain model's weights mean unscaled branches.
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
    # Libraries find blocks by class name, to shard them for one.
    return type(plain_class.__name__, (plain_class,), members)
