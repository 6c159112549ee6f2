"""The residual block that lowkey's networks share, and that users can build their own from."""

from collections.abc import Callable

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

    def bypass(self, x: Tensor) -> Tensor:
        """The block's output without its branch."""
        return out_of_place(self.activation, self.shortcut(x))


def out_of_place(activation: Callable[[Tensor], Tensor] | None, x: Tensor) -> Tensor:
    """`activation(x)` as a new tensor, as a live block gives: what follows may work in place."""
    if type(activation) is nn.ReLU:
        return x.relu()
    return x.clone() if activation is None else activation(x.clone())
