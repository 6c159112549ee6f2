"""Running a branch on part of a batch.

The kept samples are neighbours: a window at a random place, which wraps round the batch's end.
Each sample still survives each block independently, at the right rate. But slices need no index
tensor on the device and fewer copies, and the count takes two values, so kernels stay cached.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lowkey.torch_private import mark_batch_dynamic


@dataclass(frozen=True)
class Window:
    total: int
    start: int
    count: int

    @property
    def overhang(self) -> int:
        """How many of the kept samples wrap round to the batch's beginning, if positive."""
        return self.start + self.count - self.total

    def split(self, x: Tensor, dynamic: bool = False) -> tuple[Tensor, list[Tensor]]:
        """The kept samples, and the runs of skipped ones. `dynamic` is for compiled blocks."""
        if self.overhang > 0:
            skipped = self.total - self.count
            head, middle, tail = _rows(x, self.overhang, skipped, self.total - self.start)
            kept, rest = torch.cat([head, tail]), [middle]
        else:
            head, kept, tail = _rows(x, self.start, self.count, -self.overhang)
            # Dynamo would compile again for each offset of a view, so it gets a copy.
            kept, rest = kept.clone() if dynamic else kept, [head, tail]
        if dynamic:
            mark_batch_dynamic(kept)
        return kept, rest

    def merge(self, kept: Tensor, skipped: list[Tensor]) -> Tensor:
        """`split`'s inverse."""
        if self.overhang > 0:
            head, tail = kept.split([self.overhang, self.count - self.overhang])
            parts = [head, skipped[0], tail]
        else:
            parts = [skipped[0], kept, skipped[1]]
        return torch.cat([part for part in parts if len(part)])

    def skipped(self, x: Tensor) -> Tensor:
        """The skipped samples, in order. A sample may have several rows, as windows do."""
        return torch.cat(self._for_rows(len(x) // self.total).split(x)[1])

    def interleave(self, kept: Tensor, skipped: Tensor) -> Tensor:
        """The whole batch, from the kept samples and those that `skipped` gives."""
        rows = self._for_rows(len(kept) // self.count)
        sizes = [len(skipped)] if self.overhang > 0 else [rows.start, -rows.overhang]
        return rows.merge(kept, list(_rows(skipped, *sizes)))

    def _for_rows(self, each: int) -> "Window":
        return Window(self.total * each, self.start * each, self.count * each)


def _rows(x: Tensor, *sizes: int) -> Sequence[Tensor]:
    """`x.split(sizes)`, with a gradient that stays channels-last.

    For an unused part, autograd makes zeros in the default layout. One such part would convert
    the whole gradient to that layout, at the cost of several copies.
    """
    if x.ndim == 4 and x.stride(1) == 1:
        return [part.movedim(3, 1) for part in x.movedim(1, 3).split(sizes)]
    parts: Sequence[Tensor] = x.split(sizes)
    return parts


def draw_window(total: int, survival: float, uniforms: tuple[float, float], fewest: int) -> Window:
    """Keep `total * survival` samples on average, and either none or at least `fewest`."""
    expected = total * survival
    fewest = min(fewest, total)
    if expected < fewest:
        count = fewest if uniforms[0] * fewest < expected else 0
    else:
        count = min(total, int(expected + uniforms[0]))
    return Window(total, int(uniforms[1] * total) if count < total else 0, count)


class Computed(nn.Module):
    """Stands in for a layer whose output is already there."""

    def __init__(self, output: Tensor) -> None:
        super().__init__()
        self.output = output

    def forward(self, x: Tensor) -> Tensor:
        return self.output
