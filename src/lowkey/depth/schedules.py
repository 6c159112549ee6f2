"""Death rates as pure functions of a block's position and of the training's progress.

Block `l` of `L` has position `l / L`, for `l` from 1. Progress runs from 0 to 1.
"""

import difflib
import math
from collections.abc import Callable
from functools import partial

Schedule = Callable[[float, float], float]

NAMED = {
    "fixed": "fixed:0.5",
    "fixed-to-full": "ramp:0.5,0",
    "half-to-fixed": "ramp:1,0.5",
    "half-to-full": "ramp:1,0",
}


def _fixed(last: float, position: float, progress: float) -> float:
    return position * last


def _ramp(start: float, end: float, position: float, progress: float) -> float:
    return position * min(1.0, (1 - progress) * start + progress * end)


def _linear(width: float, position: float, progress: float) -> float:
    return min(1.0, max(0.0, (position - progress) / width))


def _aggressive(share: float, position: float, progress: float) -> float:
    return min(1.0, (1 - progress) * position / share)


# Each family's function, how it is written, and whether its numbers are rates or divisors.
_FAMILIES: dict[str, tuple[Callable[..., float], str, bool]] = {
    "fixed": (_fixed, "fixed:RATE", True),
    "ramp": (_ramp, "ramp:START,END", True),
    "linear": (_linear, "linear:WIDTH", False),
    "aggressive": (_aggressive, "aggressive:SHARE", False),
}


def own(position: float, progress: float) -> float:
    """Stands for the model's own drop-path rates, which `StochasticDepth` reads from it."""
    raise ValueError("The schedule 'own' has no rates without a model.")


def parse_schedule(text: str) -> Schedule:
    """The function `(position, progress) -> death rate` that a name or `family:numbers` means.

    With position `x` and progress `k`, `fixed:D` is `x D`, `ramp:A,B` is `x ((1-k) A + k B)`,
    `linear:W` is `clip((x-k) / W, 0, 1)` and `aggressive:S` is `min(1, (1-k) x / S)`.
    `own` takes each block's rate from the model's drop-path.

    >>> parse_schedule("half-to-full")(1.0, 0.25)
    0.75
    """
    name = text.strip().lower().replace("_to_", "-to-")
    if name == "own":
        return own
    family, _, arguments = NAMED.get(name, name).partition(":")
    if family not in _FAMILIES:
        choices = ["own", *NAMED, *(usage for _, usage, _ in _FAMILIES.values())]
        nearest = difflib.get_close_matches(name, choices, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise ValueError(f"Unknown schedule {text!r}.{hint} Choose from: {', '.join(choices)}.")
    function, usage, are_rates = _FAMILIES[family]
    try:
        numbers = [float(argument) for argument in arguments.split(",")]
    except ValueError:
        numbers = []
    in_range = all(0 <= n <= 1 if are_rates else 0 < n < math.inf for n in numbers)
    if len(numbers) != usage.count(",") + 1 or not in_range:
        limits = "rates from 0 to 1" if are_rates else "a number above 0"
        raise ValueError(f"The schedule {text!r} must be written {usage}, with {limits}.")
    return partial(function, *numbers)
