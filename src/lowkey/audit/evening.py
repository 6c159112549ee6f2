"""Undoing the tilt that confused labels give to classes of one size."""

import torch
from torch import Tensor

from lowkey.audit.calibration import Calibration


def evening_bias(logits: Tensor, labels: Tensor, calibration: Calibration) -> Tensor | None:
    """The bias that has held-out `logits` name all classes equally often, if the labels allow it.

    People give some labels more readily than others, and a model exaggerates that. So classes are
    taken to be even where noise can explain their sizes, and where that costs no clear agreement.
    """
    noise, sizes = calibration.noise, labels.bincount(minlength=logits.shape[1]).log()
    if not (noise and noise.confusions(1) and (sizes - sizes.mean()).abs().max() < noise.rate):
        return None
    # A bias scales a column of the probabilities, so no round needs another softmax.
    probabilities, scales = (logits / calibration.temperature).softmax(1), torch.ones(len(sizes))
    for _ in range(50):
        named = scales * (probabilities @ scales).reciprocal().matmul(probabilities)
        scales *= named.log().mean().exp() / named
    bias = calibration.temperature * scales.log()
    return None if is_clearly_worse(logits + bias, logits, labels) else bias


def is_clearly_worse(logits: Tensor, than: Tensor, labels: Tensor) -> bool:
    """By agreement with the labels, since their likelihood favours a model of their mistakes."""
    changes = (logits.argmax(1) == labels).int() - (than.argmax(1) == labels).int()
    return bool(changes.sum() < -2 * changes.abs().sum().sqrt())
