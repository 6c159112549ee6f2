"""The arguments and results of a block, which may be tensors inside tuples, lists and dicts."""

import itertools
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Call:
    """A block's arguments. The first, `x`, has the samples along its first dimension."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def x(self) -> Tensor:
        x: Tensor = self.args[0]
        return x

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    def map(self, change: Callable[[Tensor], Tensor], only: Container[int] | None = None) -> "Call":
        """The same call with its tensors changed: all, or those at these places in `tensors`."""
        places = itertools.count()

        def visit(tensor: Tensor) -> Tensor:
            return change(tensor) if only is None or next(places) in only else tensor

        return Call(*map_tensors(visit, (self.args, self.kwargs)))

    def with_x(self, x: Tensor) -> "Call":
        return Call((x, *self.args[1:]), self.kwargs)

    def signature(self) -> Hashable:
        """All that decides the shapes and types inside a block, apart from the batch size."""

        def describe(leaf: Any) -> object:
            if isinstance(leaf, Tensor):
                is_batch = leaf.shape[:1] == self.x.shape[:1]
                return is_batch, leaf.shape[is_batch:], leaf.dtype
            return leaf if isinstance(leaf, int | str | torch.Size) else type(leaf)

        described = map(describe, leaves((self.args, self.kwargs)))
        return torch.is_autocast_enabled(self.x.device.type), *self.kwargs, *described


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map_leaves(change, item) for item in value)
    if type(value) is dict:
        return {key: map_leaves(change, item) for key, item in value.items()}
    return change(value)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]
