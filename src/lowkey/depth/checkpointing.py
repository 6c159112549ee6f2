"""Errors for the two ways in which activation checkpointing could recompute something else."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from lowkey.torch_private import is_data_parallel_replica, running_autograd_node


@dataclass
class RecomputeGuard:
    drawn_at: int | None = None  # how many autograd nodes existed at the latest draw
    node: int | None = None  # the node that last recomputed the block; None in a forward pass

    def __getstate__(self) -> dict[str, Any]:
        return {"drawn_at": None, "node": None}  # node numbers mean nothing in another process

    def enter(self, block: nn.Module) -> bool:
        """Whether a backward pass is recomputing the block."""
        self.node = running_autograd_node()
        if self.node is None:
            return False
        # DataParallel's threads each number their nodes from 0, so those cannot be compared.
        if self.node < (self.drawn_at or 0) and not is_data_parallel_replica(block):
            raise RuntimeError(
                "depth.step() was called between a forward pass and its backward pass, so "
                "activation checkpointing would recompute other blocks. Call it after backward."
            )
        return True

    def check_layer(self, layer: nn.Module, inputs: Any) -> None:
        """A hook for a layer of a branch. The branch is scaled only while its whole block runs."""
        if not torch.compiler.is_compiling() and running_autograd_node() not in (None, self.node):
            raise RuntimeError(
                "A block checkpoints part of its own forward pass, which would be recomputed "
                "without its scale. Checkpoint the whole block instead: checkpoint(block, x)."
            )
