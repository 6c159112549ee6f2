"""A linear classifier on frozen features, with its regularisation chosen out of fold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from lowkey import decay
from lowkey.audit.calibration import calibrated_likelihood, fit_calibration
from lowkey.audit.evening import evening_bias, is_clearly_worse
from lowkey.audit.suspects import judge_labels
from lowkey.data.splits import stratified_folds

FOLDS = 5
SEARCH_IMAGES = 2000  # the search uses only as many folds as hold out this many
MIN_SEARCH_IMAGES = 30  # with fewer, a choice would be chance
WEIGHT_DECAYS = tuple(10 ** (half / 2) for half in range(-14, -1))
MIN_GAIN = 1e-3  # in mean log-likelihood, for the search to take a step
ASSUMED_NOISE = 0.8  # far above any real noise rate, because a regularised head is under-confident
MOST_LEFT_OUT = 0.7  # of the images with one label, so that no class is lost
BIAS_INPUT = 0.3  # the bias is the weight of this constant feature, and decays like the others
CHUNK_LOGITS = 2**21


@dataclass(frozen=True)
class HeadFit:
    beta: float
    weight_decay: float
    out_of_fold_logits: Tensor
    judged: Tensor  # a mask of the images whose fold had seen their class


def fit_head(
    model: Any,
    features: Tensor,
    labels: Tensor,
    groups: Tensor,
    *,
    betas: Sequence[float],
    weight_decay: float | None = None,
    level: float | Literal["batch-mean", "epoch-mean"] = 1e-3,
    penalty: Literal["l2", "l1", "kl"] = "l2",
    label_smoothing: float = 0.0,
    confidence_penalty: float = 0.0,
    resist_noise: bool = False,
    reviewed: Tensor | None = None,
    seed: int = 0,
) -> HeadFit:
    """Choose among the `betas`, and a weight decay if none is given, then fit on all images.

    The weight decay is that of a classifier on features of unit length. With `resist_noise`,
    doubtful labels of classes that get confused are left out, unless a person has `reviewed` them.
    """
    head = model.head
    device, classes = head.weight.device, head.out_features
    features = features.to(device)
    head.centre.copy_(features.mean(0))
    level = "batch-mean" if level == "epoch-mean" else level  # the batch is the whole set
    loss = _Loss(level, penalty, label_smoothing, confidence_penalty)
    problem = _Problem(head.directions(features), labels.to(device), classes)

    fold_of = stratified_folds(labels, groups, FOLDS, seed)
    held_out = fold_of[:, None] == fold_of.unique()
    # An image says nothing about a fit that saw none of its class.
    seen = torch.zeros(classes, held_out.shape[1]).index_add_(0, labels, (~held_out).float()) > 0
    judged = held_out & seen[labels]

    best = _search(problem, held_out, judged, loss, betas, weight_decay)
    if best.is_noisy and weight_decay is None and not label_smoothing:
        loss = replace(loss, assumed_noise=ASSUMED_NOISE)
        robust = _search(problem, held_out, judged, loss, betas, weight_decay)
        best = max(best, robust, key=lambda trial: trial.likelihood)

    loss, weights = best.loss, best.weights
    logits = torch.zeros(len(labels), classes)
    if judged.any():
        # Folds outside the search start from zero: a fit that saw their images would leak them.
        rest = problem.zeros(held_out.shape[1] - weights.shape[1])
        weights = problem.solve(~held_out, loss, torch.cat([weights, rest], 1))
        logits = problem.logits(weights, held_out)

    rows, used = judged.any(1), torch.ones(len(labels), 1, dtype=torch.bool)
    bias = None
    if resist_noise and (doubted := _doubted(logits, labels, rows)) is not None:
        kept = ~doubted[:, None] if reviewed is None else (~doubted | reviewed)[:, None]
        # The strong decay that withstood the wrong labels is not needed without them.
        eased = weight_decay if weight_decay is not None else _usual_decay(problem)
        plainer = replace(loss, assumed_noise=0.0, weight_decay=min(loss.weight_decay, eased))
        refitted = problem.solve(~held_out & kept, plainer, weights)
        again = problem.logits(refitted, held_out)
        if not is_clearly_worse(again[rows], logits[rows], labels[rows]):
            loss, weights, logits, used = plainer, refitted, again, kept
        bias = evening_bias(logits[rows], labels[rows], fit_calibration(logits[rows], labels[rows]))

    final = problem.solve(used, loss, weights.mean(1, keepdim=True))
    final = problem.axes @ final[:, 0]
    with torch.no_grad():
        head.weight.copy_(final[:-1].T / head.length)
        head.bias.copy_(final[-1] * BIAS_INPUT)
        if bias is not None:
            head.bias += bias.to(device)
            logits += bias
    return HeadFit(loss.beta, loss.weight_decay, logits, rows)


@dataclass(frozen=True)
class _Loss:
    level: float | Literal["batch-mean"]
    penalty: Literal["l2", "l1", "kl"]
    label_smoothing: float
    confidence_penalty: float
    beta: float = 0.0
    weight_decay: float = 0.0
    assumed_noise: float = 0.0

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        """All but the weight decay."""
        if self.assumed_noise:
            # As if that share of the labels were random: one that looks absurd stops pulling.
            right = (-F.cross_entropy(logits, labels, reduction="none")).exp()
            kept = 1 - self.assumed_noise
            loss = -(kept * right + self.assumed_noise / logits.shape[1]).log().mean() / kept
        else:
            loss = F.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)
        if self.beta:
            loss = loss + decay.output_decay(logits, self.beta, self.level, penalty=self.penalty)
        if self.confidence_penalty:
            loss = loss + decay.confidence_penalty(logits, self.confidence_penalty)
        return loss


@dataclass(frozen=True)
class _Trial:
    loss: _Loss
    weights: Tensor  # on the folds that the search uses
    likelihood: float = -torch.inf
    is_noisy: bool = False


class _Problem:
    """Fits several folds at once. Weights are (features, folds, classes), along `axes`."""

    def __init__(self, directions: Tensor, labels: Tensor, classes: int) -> None:
        inputs = F.pad(directions, (0, 1), value=BIAS_INPUT)
        variances, axes = torch.linalg.eigh((inputs.T @ inputs / len(inputs)).cpu().double())
        self.variances: Tensor = variances.clamp(min=0).to(inputs)
        self.axes: Tensor = axes.to(inputs)
        self.inputs: Tensor = inputs @ self.axes
        self.labels, self.classes = labels, classes

    def zeros(self, folds: int) -> Tensor:
        return self.inputs.new_zeros(len(self.axes), folds, self.classes)

    def logits(self, weights: Tensor, held_out: Tensor) -> Tensor:
        """Each image's logits from the fold that held it out."""
        logits = torch.zeros(len(held_out), self.classes)
        for fold, rows in enumerate(held_out.T):
            logits[rows] = (self.inputs[rows] @ weights[:, fold]).cpu()
        return logits

    def solve(self, trained_on: Tensor, loss: _Loss, start: Tensor) -> Tensor:
        """Minimise the loss by L-BFGS. `trained_on` is a mask, (images, folds)."""
        folds, total = trained_on.shape[1], int(trained_on.sum())
        shares = (trained_on.sum(0) / total).to(start)[:, None]
        # Dividing by the root of the rough curvature along each axis saves most of the steps.
        curvature = (0.5 + loss.beta) / self.classes * self.variances + loss.weight_decay + 1e-8
        scale = (curvature[:, None, None] / folds).rsqrt()
        point = (start / scale).contiguous().requires_grad_()

        size = max(1, CHUNK_LOGITS // (folds * self.classes))
        pairs = [mask.flatten().nonzero()[:, 0].to(start.device) for mask in trained_on.split(size)]
        chunks = list(zip(self.inputs.split(size), self.labels.split(size), pairs, strict=True))

        def objective() -> Tensor:
            weights = (point.detach() * scale).requires_grad_()
            value: Tensor = 0.5 * loss.weight_decay * (shares * weights.square()).sum()
            value.backward()
            value = value.detach()
            for inputs, labels, used in chunks:
                if len(used):
                    logits = (inputs @ weights.flatten(1)).view(-1, self.classes)
                    part = loss(logits.index_select(0, used), labels[used // folds])
                    part = part * len(used) / total
                    part.backward()
                    value += part.detach()
            assert weights.grad is not None
            point.grad = weights.grad * scale
            return value

        torch.optim.LBFGS(
            [point],
            max_iter=100,
            tolerance_grad=0,
            tolerance_change=1e-5,
            history_size=6,
            line_search_fn="strong_wolfe",
        ).step(objective)
        return point.detach() * scale


def _search(
    problem: _Problem,
    held_out: Tensor,
    judged: Tensor,
    loss: _Loss,
    betas: Sequence[float],
    weight_decay: float | None,
) -> _Trial:
    """Climb the grid of both strengths, while a step raises the out-of-fold likelihood."""
    auto = decay.auto_beta(problem.classes)
    strengths = WEIGHT_DECAYS if weight_decay is None else (weight_decay,)
    here = (_nearest(betas, auto), _nearest(strengths, _usual_decay(problem)))

    folds = 1 + int((judged.sum(0).cumsum(0)[:-1] < SEARCH_IMAGES).sum())
    held_out, rows = held_out[:, :folds], judged[:, :folds].any(1)
    labels = problem.labels.cpu()[rows]
    start = replace(loss, beta=betas[here[0]], weight_decay=strengths[here[1]])
    best = _Trial(start, problem.zeros(folds))
    if len(labels) < MIN_SEARCH_IMAGES:
        return best

    tried, steps = set(), [(0, 0)]
    while steps:
        step = steps.pop(0)
        row, column = there = here[0] + step[0], here[1] + step[1]
        if there in tried or not (0 <= row < len(betas) and 0 <= column < len(strengths)):
            continue
        tried.add(there)
        loss = replace(loss, beta=betas[row], weight_decay=strengths[column])
        weights = problem.solve(~held_out, loss, best.weights)
        likelihood = calibrated_likelihood(problem.logits(weights, held_out)[rows], labels)
        if likelihood > best.likelihood + MIN_GAIN:
            here, best = there, _Trial(loss, weights, likelihood)
            steps = [step, (0, 1), (0, -1), (1, 0), (-1, 0)]
    calibration = fit_calibration(problem.logits(best.weights, held_out)[rows], labels)
    return replace(best, is_noisy=calibration.noise_rate > 0)


def _usual_decay(problem: _Problem) -> float:
    return min(1 / len(problem.labels), 0.01 / problem.classes)


def _doubted(logits: Tensor, labels: Tensor, judged: Tensor) -> Tensor | None:
    """A mask of the labels to leave out, if some classes are confused with others.

    Every label loses at least the same share. Otherwise a class that is given too often would
    keep its wrong labels, which the head has learned to agree with.
    """
    calibration = fit_calibration(logits[judged], labels[judged])
    if not (calibration.noise and calibration.noise.confusions(1)):
        return None
    doubt, _, doubted = judge_labels(logits.__getitem__, labels, logits.shape[1], calibration)
    share = float(doubted.float().mean())
    for label in labels.unique():
        rows = (labels == label).nonzero()[:, 0]
        rows = rows[doubt[rows].argsort(descending=True, stable=True)]
        doubted[rows[: int(share * len(rows))]] = True
        doubted[rows[math.floor(MOST_LEFT_OUT * len(rows)) :]] = False
    return doubted & judged


def _nearest(grid: Sequence[float], value: float) -> int:
    return min(range(len(grid)), key=lambda index: abs(grid[index] - value))
