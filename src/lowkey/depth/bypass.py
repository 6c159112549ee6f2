"""Running a block's own forward pass without its branch, for blocks found by their drop-path.

Stand-ins take the place of the branch's layers and return zeros of the right shapes, so the
block's own reshaping and unpacking go on working.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowkey.depth import trials
from lowkey.depth.calls import Call, map_leaves, map_tensors, tensors_in
from lowkey.depth.scaling import Swap, swap_layer, swapped

Outputs = dict[str, list[Any]]  # for each layer, what it returns on each of its calls


@dataclass(frozen=True)
class Bypass:
    """A block's parts by name, as `probing` finds them."""

    places: Sequence[str]  # of its drop-path layers
    branch: Sequence[str]  # layers that a masked block does not need
    trunk: Sequence[str]  # layers and weights that it does need
    norms: Sequence[str]  # layers of the trunk that must see the whole batch
    is_identity: bool  # a masked block returns its input

    def needs(self, parameter: str) -> bool:
        return is_within(parameter, self.trunk)

    def measure(self, twin: nn.Module, call: Call, per_sample: Container[int]) -> Outputs:
        """The branch's outputs as `Blank`s. Two batch sizes show how each shape grows."""
        small: Outputs = {}
        large: Outputs = {}
        for size, outputs in ((2, small), (3, large)):
            swaps = masking(twin, self.places) + recording(twin, self.branch, outputs)
            with torch.no_grad(), swapped(swaps):
                trials.run(twin, trials.resize(call, per_sample, size))
        torch.clear_autocast_cache()  # weights that were cast here would get no gradient
        larger = iter(tensors_in(large))
        blanks: Outputs = map_tensors(lambda tensor: Blank.between(tensor, next(larger)), small)
        return blanks

    def run(
        self, block: nn.Module, forward: Callable[..., Any], call: Call, blanks: Outputs
    ) -> Any:
        def fill(leaf: Any) -> Any:
            return leaf.zeros(len(call.x), call.x.device) if isinstance(leaf, Blank) else leaf

        with swapped(masking(block, self.places) + replaying(block, blanks, fill)):
            return forward(*call.args, **call.kwargs)


@dataclass(frozen=True)
class Blank:
    """The form of a tensor, for any batch size: its shape is `base + batch size * growth`."""

    base: tuple[int, ...]
    growth: tuple[int, ...]
    dim_order: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def between(cls, of_two: Tensor, of_three: Tensor) -> "Blank":
        growth = tuple(b - a for a, b in zip(of_two.shape, of_three.shape, strict=True))
        base = tuple(a - 2 * step for a, step in zip(of_two.shape, growth, strict=True))
        return cls(base, growth, tuple(of_two.dim_order()), of_two.dtype)

    def zeros(self, size: int, device: torch.device) -> Tensor:
        shape = [a + size * step for a, step in zip(self.base, self.growth, strict=True)]
        return torch.empty_permuted(shape, self.dim_order, dtype=self.dtype, device=device).zero_()


class StandIn(nn.Module):
    """Calls a function in a layer's place. The block can still read the layer's attributes."""

    def __init__(self, layer: nn.Module | None, function: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(stands_for=layer, function=function)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stands_for, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def masking(
    block: nn.Module, places: Sequence[str], mask: Callable[[Tensor], Tensor] = torch.zeros_like
) -> list[Swap]:
    return [swap_layer(block, place, StandIn(None, mask)) for place in places]


def recording(block: nn.Module, paths: Sequence[str], outputs: Outputs) -> list[Swap]:
    """Swaps under which these layers run, and add what they return to `outputs`."""

    def record(path: str, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        outputs.setdefault(path, []).append(out := layer(*args, **kwargs))
        return map_tensors(torch.clone, out)  # the block may go on to change it in place

    layers = {path: block.get_submodule(path) for path in paths}
    return [swap_layer(block, p, StandIn(m, partial(record, p, m))) for p, m in layers.items()]


def replaying(
    block: nn.Module, outputs: Mapping[str, list[Any]], change: Callable[[Any], Any]
) -> list[Swap]:
    """Swaps under which these layers do not run, but return their recorded outputs, changed."""

    def replay(path: str) -> StandIn:
        rest = iter(outputs[path])
        return StandIn(block.get_submodule(path), lambda *_, **__: map_leaves(change, next(rest)))

    return [swap_layer(block, path, replay(path)) for path in outputs]


def is_within(path: str, parents: Sequence[str]) -> bool:
    return any(f"{path}.".startswith(f"{parent}.") for parent in parents)
