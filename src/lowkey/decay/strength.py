"""How strong `beta` should be, and the ceiling that it puts on confidence."""

import math


def auto_beta(classes: int) -> float:
    """`min(1, classes / 100)`: the paper's strength from 100 classes up, and gentler below.

    >>> auto_beta(10), auto_beta(1000)
    (0.1, 1.0)
    """
    if classes < 1:
        raise ValueError(f"There must be at least one class, not {classes}.")
    return min(1.0, classes / 100)


def beta_for_cap(cap: float, classes: int) -> float:
    """The `beta` at which softmax confidence levels off at `cap`; `confidence_cap`'s inverse.

    >>> round(beta_for_cap(0.953, 10), 2)
    0.1
    """
    _check_classes(classes)
    if not 1 / classes < cap <= 1:
        raise ValueError(f"The cap must be above 1/{classes} and at most 1, not {cap}.")
    if cap == 1:
        return 0.0
    margin = math.log(cap * (classes - 1) / (1 - cap))
    return (1 - cap) * classes**2 / ((classes - 1) * margin)


def confidence_cap(beta: float, classes: int) -> float:
    """The confidence `p` at which cross-entropy and the squared penalty balance.

    It solves `ln(p (N-1) / (1-p)) = (1-p) N^2 / (beta (N-1))` for `N` classes.

    >>> round(confidence_cap(1.0, 10), 3)
    0.718
    """
    _check_classes(classes)
    check_strength("beta", beta)
    low, high = 1 / classes, 1.0
    while high - low > 1e-14:
        middle = (low + high) / 2
        low, high = (middle, high) if beta_for_cap(middle, classes) > beta else (low, middle)
    return high


def check_strength(name: str, value: float) -> None:
    if isinstance(value, str) or not 0 <= value < math.inf:
        raise ValueError(f"{name} must be a finite number, 0 or more, not {value!r}.")


def _check_classes(classes: int) -> None:
    if classes < 2:
        raise ValueError(f"A softmax needs at least two classes, not {classes}.")
