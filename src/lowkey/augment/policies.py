"""The CIFAR-10 policies of AutoAugment (arXiv 1805.09501) and Fast AutoAugment (arXiv 1905.00397).

A policy is a list of sub-policies. Each image draws one, and takes each of its two steps with that
step's probability.
"""

import csv
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files

import torch
from torch import Generator, Tensor

from lowkey.augment import operations
from lowkey.augment.geometry import holes
from lowkey.devices import send

_OPERATIONS: dict[str, operations.Operation] = {
    "ShearX": operations.shear_x,
    "ShearY": operations.shear_y,
    "TranslateX": operations.translate_x,
    "TranslateY": operations.translate_y,
    "Rotate": operations.rotate,
    "Brightness": operations.brightness,
    "Color": operations.color,
    "Contrast": operations.contrast,
    "Sharpness": operations.sharpness,
    "Posterize": operations.posterize,
    "Solarize": operations.solarize,
    "AutoContrast": operations.autocontrast,
    "Equalize": operations.equalize,
    "Invert": operations.invert,
}
_NAMES = [*_OPERATIONS, "Cutout"]
_CUTOUT_COLOR = (125, 123, 114)


@dataclass(frozen=True)
class Step:
    operation: str
    probability: float
    amounts: tuple[float, float]  # a coin picks one: most often, the two directions


def apply_policy(batch: Tensor, name: str, generator: Generator) -> Tensor:
    """A new uint8 batch, with each operation applied at once to all the images that drew it."""
    count, _, height, width = batch.shape
    table = _table(name, height, width)
    drawn = table[torch.randint(len(table), (count,), generator=generator)]
    available: list[Callable[[Tensor, Tensor], Tensor]] = [
        *_OPERATIONS.values(),
        partial(_grey_cutout, generator=generator),
    ]
    batch = batch.clone(memory_format=torch.contiguous_format)
    for step in drawn.unbind(1):
        operation, probability, one_way, other_way = step.unbind(1)
        chance, coin = torch.rand(2, count, generator=generator)
        choices = torch.where(chance < probability, operation, -1)
        operations.apply_each(
            batch, available, choices, torch.where(coin < 0.5, one_way, other_way)
        )
    return batch


def autoaugment(height: int, width: int) -> list[list[Step]]:
    """torchvision's numbers. A level runs from no change, at 0, to the most, at 9."""
    from torchvision.transforms import AutoAugment, AutoAugmentPolicy

    def amounts(operation: str, level: float) -> tuple[float, float]:
        match operation:
            case "ShearX" | "ShearY":
                return _both_ways(0.3 * level)
            case "TranslateX" | "TranslateY":
                side = width if operation == "TranslateX" else height
                return _both_ways(int(150 / 331 * side * level))
            case "Rotate":
                return _both_ways(30 * level)
            case "Posterize":
                return (8 - round(4 * level),) * 2
            case "Solarize":
                return (255 * (1 - level),) * 2
        return _both_ways(0.9 * level, around=1)

    return [
        [Step(name, chance, amounts(name, (level or 0) / 9)) for name, chance, level in steps]
        for steps in AutoAugment(AutoAugmentPolicy.CIFAR10).policies
    ]


def fast_autoaugment(height: int, width: int) -> list[list[Step]]:
    """Its authors' numbers. A level spans the whole range, so that 0.5 is mostly no change."""

    def amounts(operation: str, level: float) -> tuple[float, float]:
        signed = 2 * level - 1
        match operation:
            case "ShearX" | "ShearY":
                return _both_ways(0.3 * signed)
            case "TranslateX" | "TranslateY":
                return _both_ways(0.45 * signed * (width if operation == "TranslateX" else height))
            case "Rotate":
                return _both_ways(30 * signed)
            case "Posterize":
                return (int(4 + 4 * level),) * 2
            case "Solarize":
                return (256 * level,) * 2
            case "Cutout":  # Pillow's rectangles include both of their ends
                return (int(0.2 * level * width) + 1,) * 2
        return (1 + 0.9 * signed,) * 2

    text = files("lowkey.augment").joinpath("fast_autoaugment.csv").read_text(encoding="utf-8")
    return [
        [
            Step(name, float(chance), amounts(name, float(level)))
            for name, chance, level in (row[:3], row[3:])
        ]
        for row in csv.reader(line for line in text.splitlines() if not line.startswith("#"))
    ]


@cache
def _table(name: str, height: int, width: int) -> Tensor:
    """(sub-policies, 2 steps, 4): the operation's number, its probability and its two amounts."""
    policy = {"autoaugment": autoaugment, "fast-autoaugment": fast_autoaugment}[name](height, width)
    return torch.tensor(
        [
            [(_NAMES.index(step.operation), step.probability, *step.amounts) for step in steps]
            for steps in policy
        ]
    )


def _both_ways(amount: float, around: float = 0) -> tuple[float, float]:
    return around - amount, around + amount


def _grey_cutout(batch: Tensor, sides: Tensor, generator: Generator) -> Tensor:
    rows, columns = holes(batch, sides.long()[:, None], generator)
    color = send(torch.tensor(_CUTOUT_COLOR[: batch.shape[1]], dtype=torch.uint8), batch.device)
    return torch.where(rows[:, None, :, None] & columns[:, None, None], color[:, None, None], batch)
