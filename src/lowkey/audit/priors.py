"""Probabilities for another mix of classes than that of the training images."""

import math
from collections.abc import Sequence

from lowkey.data.listing import class_key, some
from lowkey.errors import UsageError, unknown

UNEVEN = 3  # the ratio of class sizes from which accuracy can hide a class that is missed


def is_uneven(counts: Sequence[int]) -> bool:
    return max(counts) >= UNEVEN * min(filter(None, counts))


def prior_shift(priors: str, classes: Sequence[str], shares: Sequence[float]) -> list[float]:
    """What to add to logits that assume `shares`, for `balanced` or `CLASS=SHARE,...`.

    >>> [round(shift, 2) for shift in prior_shift("a=50%", "abc", [0.1, 0.3, 0.6])]
    [1.61, -0.59, -0.59]
    """
    wanted = [1 / len(classes)] * len(classes)
    if priors != "balanced":
        named = _named_shares(priors, classes)
        rest = sum(share for index, share in enumerate(shares) if index not in named)
        left = 1 - sum(named.values())
        if rest and left <= 0:
            others = [name for index, name in enumerate(classes) if index not in named]
            raise UsageError(f"--priors leaves no share for {some(others)}.")
        wanted = [named.get(i) or left * share / rest for i, share in enumerate(shares)]
    # A class without training images stays as unlikely as it is.
    return [math.log(new / old) if old else 0.0 for new, old in zip(wanted, shares, strict=True)]


def _named_shares(text: str, classes: Sequence[str]) -> dict[int, float]:
    """A name may hold commas and equals signs, so an entry ends only at a number."""
    position = {class_key(name): index for index, name in enumerate(classes)}
    shares, entry = {}, ""
    for part in text.split(","):
        entry += part
        name, equals, number = entry.strip().rpartition("=")
        try:
            share = float(equals and number.removesuffix("%")) / (100 if "%" in number else 1)
        except ValueError:
            entry += ","
            continue
        if (index := position.get(class_key(name))) is None:
            raise unknown("class", name, classes)
        if index in shares or not 0 < share < math.inf:
            raise UsageError(f"--priors needs one share above 0 for {name!r}.")
        shares[index], entry = share, ""
    if entry.strip(", ") or not shares:
        raise UsageError(f"--priors takes data, balanced or CLASS=SHARE,..., not {text!r}.")
    return shares
