"""Keeping optimizers off dead blocks, with no help from the training loop.

Optimizers leave a parameter alone only where its gradient is None. `zero_grad(set_to_none=False)`
and DDP leave zeros, on which weight decay and momentum would act. So one hook, which torch calls
before any optimizer's step, clears them. It is there only while some model has gates.
"""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from lowkey.depth.gate import Gate

Branch = tuple[Gate, list[nn.Parameter]]

_gates: weakref.WeakKeyDictionary[nn.Module, Gate] = weakref.WeakKeyDictionary()
_branches: weakref.WeakKeyDictionary[Optimizer, tuple[object, list[Branch]]] = (
    weakref.WeakKeyDictionary()
)
_hooks: list[RemovableHandle] = []


def watch(block: nn.Module, gate: Gate) -> None:
    if block not in _gates:
        _gates[block] = gate
        _branches.clear()
        if not _hooks:
            _hooks.append(register_optimizer_step_pre_hook(_before_step))


def forget(block: nn.Module) -> None:
    _gates.pop(block, None)
    _branches.clear()
    if not _gates and _hooks:
        _hooks.pop().remove()


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if not _branches_of(optimizer):
        return None
    # With a closure, as Lightning passes, the forward and backward passes are still to come.
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _then_prepare(kwargs["closure"], optimizer)}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _then_prepare(args[1], optimizer), *args[2:]), kwargs
    _prepare(optimizer)
    return None


def _then_prepare(closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
    calls = 0

    def wrapped() -> Any:
        nonlocal calls
        loss = closure()
        _prepare(optimizer, is_update=not calls)  # L-BFGS calls it many times for one update
        calls += 1
        return loss

    return wrapped


def _prepare(optimizer: Optimizer, is_update: bool = True) -> None:
    branches = [branch for branch in _branches_of(optimizer) if branch[0].is_active]
    if branches and all(gate.uniforms and gate.usage.modes == {False} for gate, _ in branches):
        warnings.warn(
            "Stochastic depth has no effect on blocks in eval mode. Call model.train().",
            RuntimeWarning,
            stacklevel=1,
        )
    for gate, parameters in branches:
        if is_update:
            gate.usage.note_update()
        if gate.usage.is_dead(parameters):
            for parameter in parameters:
                parameter.grad = None
    if isinstance(optimizer, torch.optim.SGD):
        _start_late_momentum(optimizer)


def _start_late_momentum(optimizer: torch.optim.SGD) -> None:
    """Fused SGD fails on a mix of parameters with and without momentum, so give them all some."""
    for group in optimizer.param_groups:
        if not (group.get("fused") and group["momentum"]):
            continue
        stepping = [p for p in group["params"] if p.grad is not None]
        for parameter in stepping:
            state = optimizer.state[parameter]
            if state.get("momentum_buffer") is None:
                state["momentum_buffer"] = _first_momentum(parameter, group)


def _first_momentum(parameter: nn.Parameter, group: dict[str, Any]) -> torch.Tensor:
    """The buffer that one update turns into the gradient itself, as SGD's first step does."""
    if not group["dampening"] or parameter.grad is None:
        return torch.zeros_like(parameter)
    gradient = -parameter.grad if group["maximize"] else parameter.grad
    gradient = gradient + group["weight_decay"] * parameter.detach()
    buffer: torch.Tensor = gradient * (group["dampening"] / group["momentum"])
    return buffer


def _branches_of(optimizer: Optimizer) -> list[Branch]:
    """The gates whose blocks this optimizer trains, each with its branch's parameters."""
    size = sum(len(group["params"]) for group in optimizer.param_groups)
    key, found = _branches.get(optimizer, (None, []))
    # A gate may learn which parameters are its branch's only in its first pass.
    if key != (size, sum(gate.is_checked for gate, _ in found)):
        trained = {p for group in optimizer.param_groups for p in group["params"]}
        found = []
        for block, gate in list(_gates.items()):
            named = gate.branch_parameters(block).items()
            if not trained.isdisjoint(block.parameters()):
                found.append((gate, [p for n, p in named if p in trained and n not in gate.tied]))
        _branches[optimizer] = (size, sum(gate.is_checked for gate, _ in found)), found
    return found
