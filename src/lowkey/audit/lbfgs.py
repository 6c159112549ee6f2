"""L-BFGS for a preconditioned function, whose first step can be a whole one.

torch's starts with a tiny step, costs several more evaluations, and imports its compiler.
"""

from collections import deque
from collections.abc import Callable

from torch import Tensor

MAX_EVALUATIONS = 125
HISTORY = 6
ROUNDING = 1e-3  # the share by which a value may rise, since it is less exact than the slopes


def minimise(
    evaluate: Callable[[Tensor], tuple[float, Tensor]], point: Tensor, tolerance: float
) -> Tensor:
    """Descend from `point`, a vector, until a step gains less than `tolerance` of the value.

    `evaluate` gives that value, which is positive, and the gradient. The curvature should be near
    1 along every axis.
    """
    history: deque[tuple[Tensor, Tensor, float]] = deque(maxlen=HISTORY)
    value, gradient = evaluate(point)
    step = -gradient
    for _ in range(MAX_EVALUATIONS):
        slope = float(gradient @ step)
        if -slope <= tolerance * value:
            return point + step
        new_value, new_gradient = evaluate(point + step)
        change = new_gradient - gradient
        curvature = float(change @ step)
        if not (new_value <= (1 + ROUNDING) * value and curvature < -2 * slope):
            step *= max(0.1, -slope / curvature) if curvature > -2 * slope else 0.3
            continue
        if curvature > 0:
            history.append((step, change, curvature))
        point, value, gradient = point + step, new_value, new_gradient
        # Where the function bends down, there is no minimum to aim at.
        step = _newton_step(gradient, history) if curvature > 0 else 2 * step
    return point


def _newton_step(gradient: Tensor, history: deque[tuple[Tensor, Tensor, float]]) -> Tensor:
    result, shares = -gradient, []
    for step, change, curvature in reversed(history):
        shares.append(float(step @ result) / curvature)
        result.sub_(change, alpha=shares[-1])
    _, change, curvature = history[-1]
    result *= curvature / float(change @ change)
    for step, change, curvature in history:
        result.add_(step, alpha=shares.pop() - float(change @ result) / curvature)
    return result
