"""Compiling blocks one by one, inside their gates."""

import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lowkey.depth.attachment import gated_blocks
from lowkey.depth.gate import Gate


def compile_blocks(blocks: Iterable[tuple[nn.Module, Gate]], options: dict[str, Any]) -> None:
    """Blocks that are alike share their compiled code."""
    compiled: dict[object, Callable[..., Tensor]] = {}
    for block, gate in blocks:
        if len(gated_blocks(block)) > 1:
            continue  # the gates inside it must stay outside any graph
        kind = gate.plain_class, *(p.shape for p in block.parameters())
        if kind not in compiled:
            compiled[kind] = torch.compile(_own_copy(gate.plain_class, len(compiled)), **options)
        gate.compiled = compiled[kind]


def _own_copy(block_class: type[nn.Module], number: int) -> Callable[..., Tensor]:
    """The class's forward pass, as a function with a code object of its own.

    Dynamo compiles a code object at most eight times, and a network can have more kinds of block.
    """
    block_forward = block_class.forward

    def forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return block_forward(block, *args, **kwargs)

    code = forward.__code__.replace(co_name=f"{block_class.__name__}_{number}")
    return types.FunctionType(code, forward.__globals__, closure=forward.__closure__)
