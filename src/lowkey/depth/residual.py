"""The residual block that lowkey's networks share, and that users can build their own from."""

import torch
from torch import Tensor, nn


class Residual(nn.Module):
    """`activation(shortcut(x) + branch(x))`, which `StochasticDepth` knows how to skip."""

    def __init__(
        self,
        branch: nn.Module,
        shortcut: nn.Module | None = None,
        activation: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.branch = branch
        self.shortcut = nn.Identity() if shortcut is None else shortcut
        self.activation = nn.Identity() if activation is None else activation

    def forward(self, x: Tensor) -> Tensor:
        return self.combine(x, 1.0)

    def combine(self, x: Tensor, scale: float) -> Tensor:
        """The block's output with its branch multiplied by `scale`."""
        out: Tensor = self.activation(torch.add(self.shortcut(x), self.branch(x), alpha=scale))
        return out
