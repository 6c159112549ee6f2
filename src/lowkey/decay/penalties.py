"""The penalties, as functions of the logits."""

import math
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from lowkey.decay.strength import auto_beta, check_strength

Beta = float | Literal["auto"]
Penalty = Literal["l2", "l1", "kl"]
DEFAULT_LEVEL = 1e-3


def output_decay(
    logits: Tensor,
    beta: Beta = "auto",
    level: float | Literal["batch-mean"] = DEFAULT_LEVEL,
    *,
    penalty: Penalty = "l2",
    dim: int | None = None,
    binary: bool = False,
    mask: Tensor | None = None,
) -> Tensor:
    """`beta * 0.5 * mean((logits - level) ** 2)`, to add to a mean-reduced loss.

    The mean runs over samples and classes, in float32 or better.

    Args:
        beta: The strength. "auto" is `min(1, classes / 100)`, or 0.01 for binary logits.
        level: What logits are pulled towards; "batch-mean" is their own detached mean.
        penalty: "l1" takes the absolute error instead of the squared one. "kl" averages the
            terms of KL(uniform || softmax), with no level and no factor 0.5.
        dim: The class dimension, needed where logits have more than two.
        binary: Each logit feeds a sigmoid of its own. A lone logit a sample always does.
        mask: True at the positions to penalise; shaped as the logits, with or without `dim`.

    >>> output_decay(torch.tensor([[3.0, -1.0]]), beta=1.0, level=0.0)
    tensor(2.5000)
    """
    check_options(beta, level, penalty)
    dim = softmax_dim(logits, dim, binary)
    logits, mask = prepare(logits, mask, dim)
    centre = masked_mean(logits.detach(), mask) if level == "batch-mean" else level
    return masked_mean(penalty_terms(logits, centre, penalty, dim), mask) * strength(
        beta, logits, dim
    )


def confidence_penalty(logits: Tensor, weight: float = 0.1, *, dim: int | None = None) -> Tensor:
    """`weight * KL(softmax || uniform)`, averaged over samples (Pereyra et al., 2017).

    That is `-weight * entropy` plus a constant, which makes it 0 for a uniform prediction.

    >>> confidence_penalty(torch.tensor([[100.0, 0.0]]), weight=1.0)
    tensor(0.6931)
    """
    check_strength("weight", weight)
    dim = softmax_dim(logits, dim, binary=False)
    if dim is None:
        raise ValueError("The confidence penalty needs logits of at least two classes.")
    log_p = prepare(logits, None, dim)[0].log_softmax(dim)
    return weight * ((log_p.exp() * log_p).sum(dim).mean() + math.log(logits.shape[dim]))


def check_options(beta: Beta, level: float | str, penalty: str) -> None:
    if beta != "auto":
        check_strength("beta, unless 'auto',", beta)
    if level != "batch-mean" and (isinstance(level, str) or not math.isfinite(level)):
        raise ValueError(
            f"level must be a finite number, 'batch-mean' or, in OutputDecay, 'epoch-mean', "
            f"not {level!r}."
        )
    if penalty not in get_args(Penalty):
        raise ValueError(f"penalty must be one of {get_args(Penalty)}, not {penalty!r}.")


def softmax_dim(logits: Tensor, dim: int | None, binary: bool) -> int | None:
    """The dimension that a softmax runs over, or None where each logit stands alone."""
    if binary or (dim is None and logits.ndim < 2):
        return None
    if dim is None and logits.ndim > 2:
        raise ValueError(
            f"Logits of shape {tuple(logits.shape)} need dim=, the class dimension: "
            "1 for (batch, classes, height, width), -1 for (batch, tokens, classes)."
        )
    dim = -1 if dim is None else dim
    if not -logits.ndim <= dim < logits.ndim:
        raise ValueError(f"Logits of shape {tuple(logits.shape)} have no dimension {dim}.")
    return dim % logits.ndim if logits.shape[dim] > 1 else None


def strength(beta: Beta, logits: Tensor, dim: int | None) -> float:
    return auto_beta(1 if dim is None else logits.shape[dim]) if beta == "auto" else beta


def prepare(logits: Tensor, mask: Tensor | None, dim: int | None) -> tuple[Tensor, Tensor | None]:
    """The logits in float32 or better, and the mask in their shape."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if mask is None:
        return logits, None
    if mask.numel() == logits.numel():
        mask = mask.reshape(logits.shape)
    elif dim is not None and mask.shape == logits.shape[:dim] + logits.shape[dim + 1 :]:
        mask = mask.unsqueeze(dim)
    elif mask.ndim != logits.ndim:
        raise ValueError(
            f"A mask of shape {tuple(mask.shape)} does not fit logits of {tuple(logits.shape)}."
        )
    mask = mask.bool().expand_as(logits)
    # Padding may hold anything, and an infinity would reach the gradient through a zero weight.
    return logits.where(mask, 0), mask


def penalty_terms(logits: Tensor, level: float | Tensor, penalty: str, dim: int | None) -> Tensor:
    """Each logit's share of the penalty, before `beta`."""
    if penalty == "l2":
        return 0.5 * (logits - level).square()
    if penalty == "l1":
        return 0.5 * (logits - level).abs()
    if dim is None:  # a sigmoid is a softmax over two classes
        return -(F.logsigmoid(logits) + F.logsigmoid(-logits) + 2 * math.log(2)) / 4
    classes = logits.shape[dim]
    return -(logits.log_softmax(dim) + math.log(classes)) / classes


def masked_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return values.mean()
    return values.where(mask, 0).sum() / mask.sum().clamp(min=1)
