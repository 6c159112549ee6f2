"""A curve that follows the temperature, where a temperature alone cannot calibrate.

Output Decay flattens the logits of unlikely classes more than the leading ones. No common factor
undoes that, but a power does. It keeps the order of the classes.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowkey.audit.calibration import (
    EVIDENCE,
    FEW_IMAGES,
    Calibration,
    log_likelihood,
    margins_of,
)
from lowkey.audit.lbfgs import minimise

LOG_PRIOR = 0.5  # the standard deviation of the logarithms of the gain and the exponent


@dataclass(frozen=True)
class Curve:
    gain: float
    exponent: float


def calibrated(logits: Tensor, temperature: float, curve: Curve | None) -> Tensor:
    """The logits whose softmax `predict` returns.

    >>> calibrated(torch.tensor([[10.0, 2.0, -6.0]]), 2.0, Curve(gain=3.0, exponent=0.5))
    tensor([[ 6.,  0., -6.]])
    """
    logits = logits / temperature
    return logits if curve is None else _bend(logits, curve.gain, curve.exponent)


def stored_calibration(saved: Mapping[str, Any]) -> tuple[float, Curve | None]:
    """The temperature and the curve in a run's file. Format 1 has no curve."""
    curve = saved.get("curve")
    return saved["temperature"], Curve(curve["gain"], curve["exponent"]) if curve else None


@torch.inference_mode(False)  # which also turns gradients on
def fit_curve(logits: Tensor, labels: Tensor, calibration: Calibration) -> Curve | None:
    """The most probable curve for held-out `logits`, if it clearly beats the temperature alone."""
    margins, labels = margins_of(logits, labels)
    if len(labels) < FEW_IMAGES:
        return None
    margins = margins / calibration.temperature
    of_logits = log_likelihood(labels, calibration.noise)

    def cost(point: Tensor) -> tuple[float, Tensor]:
        """Of an image, which keeps the curvature near 1."""
        logarithms = point.detach().requires_grad_()
        likelihood = of_logits(_bend(margins, *logarithms.exp()))
        value = (0.5 * (logarithms / LOG_PRIOR).square().sum() - likelihood) / len(labels)
        return float(value.detach()), torch.autograd.grad(value, logarithms)[0]

    best = minimise(cost, torch.zeros(2), 1e-6)
    gain = (cost(torch.zeros(2))[0] - cost(best)[0]) * len(labels)
    return Curve(*best.exp().tolist()) if gain > EVIDENCE else None


def _bend(logits: Tensor, gain: float | Tensor, exponent: float | Tensor) -> Tensor:
    centred = logits - logits.mean(1, keepdim=True)
    return gain * centred.sign() * centred.abs() ** exponent
