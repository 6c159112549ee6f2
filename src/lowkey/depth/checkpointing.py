"""Stopping the two ways in which activation checkpointing could recompute something else."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn


def node_count() -> int:
    """Autograd numbers its nodes in the order in which this thread makes them."""
    return int(torch._C._autograd._get_sequence_nr())


def _running_node() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


@dataclass
class RecomputeGuard:
    drawn_at: int = 0  # the count of nodes at the latest draw
    node: int | None = None  # for which the block last ran; None in an ordinary forward pass

    def __getstate__(self) -> dict[str, Any]:
        return {"drawn_at": 0, "node": None}  # counts mean nothing in another process

    def enter(self, block: nn.Module) -> bool:
        """Whether a backward pass is recomputing the block."""
        self.node = _running_node()
        if self.node is None:
            return False
        # Each of DataParallel's threads counts from 0.
        if self.node < self.drawn_at and not hasattr(block, "_is_replica"):
            raise RuntimeError(
                "depth.step() was called between a forward pass and its backward pass, so "
                "activation checkpointing would recompute other blocks. Call it after backward."
            )
        return True

    def check_layer(self, layer: nn.Module, inputs: Any) -> None:
        """A hook for a branch's last layer, which has its scale only while the block runs."""
        if not torch.compiler.is_compiling() and _running_node() not in (None, self.node):
            raise RuntimeError(
                "A block checkpoints part of its own forward pass, which would be recomputed "
                "without its scale. Checkpoint the whole block instead: checkpoint(block, x)."
            )
