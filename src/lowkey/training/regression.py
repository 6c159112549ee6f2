"""The head's loss, and its minimum on several folds."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lowkey import decay
from lowkey.audit.lbfgs import minimise
from lowkey.audit.softmax import softmax

BIAS_INPUT = 0.3  # the bias is the weight of this constant feature, and decays like the others
# Of the loss, by whether the problem is large. Few images leave flat directions, which settle late.
TOLERANCE = {False: 1e-5, True: 1e-4}
CHUNK_LOGITS = 2**21
WIDE = 256  # logits an image. Folds share a product up to that, since a narrow one is slow.
LARGE = 10**8  # images times weights, from which a CPU multiplies in the run's precision


@dataclass(frozen=True)
class Loss:
    level: float | Literal["batch-mean"]
    penalty: Literal["l2", "l1", "kl"]
    label_smoothing: float
    confidence_penalty: float
    beta: float = 0.0
    weight_decay: float = 0.0
    assumed_noise: float = 0.0

    def evaluate(self, logits: Tensor, labels: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        """All but the weight decay, and its gradient, for `logits` of (images, folds, classes).

        `shares`, (images, folds, 1), weighs the terms. The usual ones do without autograd,
        which would take several times the passes over the logits.
        """
        classes = logits.shape[2]
        own = labels[:, None, None].expand_as(shares)
        gradient = softmax(logits)
        right = gradient.gather(2, own).clamp_(min=1e-30)
        # As if a share of the labels were random: one that looks absurd stops pulling.
        kept = 1 - self.assumed_noise
        chance = kept * right + self.assumed_noise / classes
        best = kept + self.assumed_noise / classes
        value, pull = (shares * (best / chance).log()).sum() / kept, shares * right / chance
        gradient.mul_(pull).scatter_add_(2, own, -pull)

        is_square = self.penalty == "l2" and self.level != "batch-mean"
        beta = 0.0 if is_square else self.beta
        if beta or self.label_smoothing or self.confidence_penalty:
            images, folds, _ = shares.nonzero().T
            used = logits[images, folds].requires_grad_()
            with torch.enable_grad():
                rest = shares.sum() * self._other_terms(used, labels[images], beta)
            gradient[images, folds] += torch.autograd.grad(rest, used)[0]
            value += rest.detach()
        if is_square and self.beta:
            assert self.level != "batch-mean"
            gaps, strength = logits - self.level, shares * self.beta / classes
            gradient.addcmul_(gaps, strength)
            value += 0.5 * (strength * gaps.norm(dim=2, keepdim=True).square()).sum()
        return value, gradient

    def _other_terms(self, logits: Tensor, labels: Tensor, beta: float) -> Tensor:
        terms = self.label_smoothing * (logits.gather(1, labels[:, None]).mean() - logits.mean())
        if beta:
            terms = terms + decay.output_decay(logits, beta, self.level, penalty=self.penalty)
        if self.confidence_penalty:
            terms = terms + decay.confidence_penalty(logits, self.confidence_penalty)
        return terms


class Problem:
    """Fits several folds at once. Weights are (features, folds, classes), along `axes`."""

    def __init__(
        self, directions: Tensor, labels: Tensor, classes: int, dtype: torch.dtype = torch.float32
    ) -> None:
        inputs = F.pad(directions, (0, 1), value=BIAS_INPUT)
        self.variances, self.axes = _principal_axes(inputs)
        self.inputs: Tensor = inputs @ self.axes
        self.labels, self.classes = labels, classes
        is_large = self.inputs.numel() * classes >= LARGE
        self.rounded = self.inputs.to(dtype) if is_large and inputs.is_cpu else self.inputs
        self.tolerance = TOLERANCE[is_large]

    def zeros(self, folds: int) -> Tensor:
        return self.inputs.new_zeros(len(self.variances), folds, self.classes)

    def logits(self, weights: Tensor, held_out: Tensor, rows: Tensor | None = None) -> Tensor:
        """The logits of all images, or of some `rows`, each from the fold that held it out."""
        inputs, held_out = (
            (self.inputs, held_out) if rows is None else (self.inputs[rows], held_out[rows])
        )
        logits = torch.zeros(len(held_out), self.classes)
        for fold, mask in enumerate(held_out.T):
            of_fold = weights[:, fold].contiguous()
            for part in mask.nonzero()[:, 0].split(max(1, CHUNK_LOGITS // self.classes)):
                logits[part] = (inputs[part] @ of_fold).cpu()
        return logits

    def solve(self, trained_on: Tensor, loss: Loss, start: Tensor) -> Tensor:
        """The weights with the least loss. `trained_on` is a mask, (images, folds)."""
        together = max(1, WIDE // self.classes)
        parts = zip(trained_on.split(together, 1), start.split(together, 1), strict=True)
        return torch.cat([self._solve(mask, loss, weights) for mask, weights in parts], 1)

    def _solve(self, trained_on: Tensor, loss: Loss, start: Tensor) -> Tensor:
        folds, rows = trained_on.shape[1], trained_on.any(1)
        shares = (trained_on[rows] / trained_on.sum()).to(start)[:, :, None]
        strength = loss.weight_decay * shares.sum(0)
        # Dividing by the root of the rough curvature along each axis saves most of the steps.
        curvature = (0.5 + loss.beta) / self.classes * self.variances + loss.weight_decay + 1e-8
        scale = (curvature[:, None, None] / folds).rsqrt()

        size = max(1, CHUNK_LOGITS // (folds * self.classes))
        columns = self.rounded[rows], self.labels[rows], shares
        chunks = list(zip(*(each.split(size) for each in columns), strict=True))

        def evaluate(point: Tensor) -> tuple[float, Tensor]:
            weights = point.view(start.shape) * scale
            gradient = strength * weights
            value = 0.5 * (gradient * weights).sum()
            rounded = weights.flatten(1).to(self.rounded.dtype)
            for inputs, labels, shares in chunks:
                logits = (inputs @ rounded).float().view(-1, folds, self.classes)
                part, slopes = loss.evaluate(logits, labels, shares)
                gradient += (inputs.T @ slopes.flatten(1).to(inputs)).view(start.shape)
                value += part
            return float(value), (gradient * scale).flatten()

        return (
            minimise(evaluate, (start / scale).flatten(), self.tolerance).view(start.shape) * scale
        )


def _principal_axes(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The mean square along each axis, and the axes as columns.

    The best weights are a mix of the images, so they need no more axes than there are images.
    """
    is_wide = len(inputs) < inputs.shape[1]
    gram = inputs @ inputs.T if is_wide else inputs.T @ inputs
    variances, axes = (each.to(inputs) for each in torch.linalg.eigh(gram.cpu() / len(inputs)))
    if is_wide:
        is_real = variances > 1e-6 * variances[-1]  # the rest is rounding
        variances, axes = variances[is_real], F.normalize(inputs.T @ axes[:, is_real], dim=0)
    return variances.clamp(min=0), axes
