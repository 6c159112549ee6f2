"""Accuracy and calibration, from logits of shape (images, classes) and integer labels."""

import math
from collections.abc import Callable, Iterator
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

ECE_BINS = 15
_CHUNK_LOGITS = 2**19  # keeps the float64 copies within the processor's cache


class Outcomes(NamedTuple):
    """How each image fared. Every field is a CPU tensor with an entry an image."""

    predicted: Tensor
    confidence: Tensor
    correct: Tensor
    in_top5: Tensor
    nll: Tensor
    brier: Tensor

    def score(self) -> dict[str, float]:
        return {
            "accuracy": self.correct.double().mean().item(),
            "top5_accuracy": self.in_top5.double().mean().item(),
            "ece": reliability(self.confidence, self.correct, ECE_BINS).ece,
            "nll": self.nll.mean().item(),
            "brier": self.brier.mean().item(),
            "count": len(self.correct),
        }


class Reliability(NamedTuple):
    """An entry a bin. The means of an empty bin are NaN."""

    counts: Tensor
    confidence: Tensor
    accuracy: Tensor

    @property
    def ece(self) -> float:
        """The gap between confidence and accuracy, averaged over images."""
        gaps = (self.confidence - self.accuracy).abs()
        return ((gaps * self.counts)[self.counts > 0].sum() / self.counts.sum()).item()


class Coverage(NamedTuple):
    """An entry for each distinct confidence, highest first."""

    threshold: Tensor
    kept: Tensor  # the share of images whose confidence is at least the threshold
    accuracy: Tensor  # on those images


class ClassScores(NamedTuple):
    """An entry a class. A score with nothing to divide by is NaN."""

    images: Tensor
    precision: Tensor
    recall: Tensor
    f1: Tensor


def score(logits: Tensor, labels: Tensor, temperature: float = 1.0) -> dict[str, float]:
    """`accuracy`, `top5_accuracy`, `ece`, `nll`, `brier` and `count` of `softmax(logits / T)`.

    ECE is top-label, over 15 equal bins. The Brier score sums over classes, so it runs to 2.

    >>> scores = score(torch.tensor([[0.8, 0.2], [0.6, 0.4]]).log(), torch.tensor([0, 0]))
    >>> scores["accuracy"], round(scores["ece"], 3), round(scores["brier"], 3)
    (1.0, 0.3, 0.2)
    """
    return outcomes(logits, labels, temperature).score()


def outcomes(
    logits: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    *,
    calibrate: Callable[[Tensor], Tensor] = lambda logits: logits,
) -> Outcomes:
    """What `score` averages, image by image.

    `calibrate` is applied to a few rows at a time, so that no copy of all the logits is made.
    """
    logits, labels = torch.as_tensor(logits).detach().cpu(), torch.as_tensor(labels).cpu()
    if logits.ndim != 2 or labels.shape != logits.shape[:1] or not logits.numel():
        raise ValueError(
            "Expected logits of shape (images, classes) and a label for each of one or more "
            f"images; got shapes {tuple(logits.shape)} and {tuple(labels.shape)}."
        )
    if labels.is_floating_point() or labels.min() < 0 or labels.max() >= logits.shape[1]:
        raise ValueError(f"Labels must be integers from 0 to {logits.shape[1] - 1}.")
    if not 0 < temperature < math.inf:
        raise ValueError(f"The temperature must be positive and finite, not {temperature}.")
    # Filled in place: small results kept between large scratch tensors would fragment the heap.
    kinds = torch.int64, torch.float64, torch.bool, torch.bool, torch.float64, torch.float64
    whole, end = Outcomes(*(torch.empty(len(labels), dtype=kind) for kind in kinds)), 0
    for chunk, given in in_chunks(logits, labels.long()):
        part = _outcomes(calibrate(chunk.double() / temperature), given)
        for field, values in zip(whole, part, strict=True):
            field[end : end + len(given)] = values
        end += len(given)
    return whole


def in_chunks(logits: Tensor, labels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    rows = max(1, _CHUNK_LOGITS // logits.shape[1])
    return zip(logits.split(rows), labels.split(rows), strict=True)


def _outcomes(logits: Tensor, labels: Tensor) -> Outcomes:
    log_probabilities = logits.log_softmax(1)
    top, predicted = log_probabilities.max(1)
    true = log_probabilities.gather(1, labels[:, None])
    # Of classes that tie, the first wins, as for the prediction.
    earlier = torch.arange(logits.shape[1]) < labels[:, None]
    ahead = ((log_probabilities > true) | ((log_probabilities == true) & earlier)).sum(1)
    correct, in_top5 = predicted == labels, (ahead < 5) & ~top.isnan()
    errors = log_probabilities.exp().scatter_(1, labels[:, None], true.expm1())
    return Outcomes(predicted, top.exp(), correct, in_top5, -true[:, 0], errors.square_().sum(1))


def reliability(confidence: Tensor, correct: Tensor, bins: int = 25) -> Reliability:
    """The data of a reliability diagram. Bins are `(low, high]`, and the first also holds 0."""
    confidence, correct = (torch.as_tensor(each).cpu().double() for each in (confidence, correct))
    index = torch.bucketize(confidence, torch.arange(1, bins).to(confidence) / bins)
    counts = index.bincount(minlength=bins)
    return Reliability(
        counts, index.bincount(confidence, bins) / counts, index.bincount(correct, bins) / counts
    )


def coverage(confidence: Tensor, correct: Tensor) -> Coverage:
    """Accuracy against the share of images kept, for every threshold that can be told apart."""
    ordered, order = torch.as_tensor(confidence).cpu().sort(descending=True)
    threshold, ties = ordered.unique_consecutive(return_counts=True)
    kept = ties.cumsum(0)
    right = torch.as_tensor(correct).cpu()[order].double().cumsum(0)[kept - 1]
    return Coverage(threshold, kept.double() / len(ordered), right / kept)


def confusion_matrix(predicted: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Counts of images, with a row for each label and a column for each prediction."""
    cells = torch.as_tensor(labels).cpu().long() * classes + torch.as_tensor(predicted).cpu()
    return cells.bincount(minlength=classes**2).view(classes, classes)


def class_scores(predicted: Tensor, labels: Tensor, classes: int) -> ClassScores:
    """Precision, recall and F1 of each class."""
    predicted, labels = torch.as_tensor(predicted).cpu(), torch.as_tensor(labels).cpu()
    images, guesses = labels.bincount(minlength=classes), predicted.bincount(minlength=classes)
    right = labels[predicted == labels].bincount(minlength=classes).double()
    return ClassScores(images, right / guesses, right / images, 2 * right / (images + guesses))


def confidence_for(confidence: Tensor, correct: Tensor, accuracy: float) -> float | None:
    """The lowest whole percentage of confidence from which answers reach `accuracy`, if any.

    They must do so by a standard error, or the best of many thresholds would disappoint.
    """
    for percent in range(100):
        kept = correct[confidence >= percent / 100].double()
        if len(kept) and accuracy_interval(float(kept.mean()), len(kept), 0.68)[0] >= accuracy:
            return percent / 100
    return None


def accuracy_interval(accuracy: float, count: float, level: float = 0.95) -> tuple[float, float]:
    """Wilson's interval for an accuracy measured on `count` independent images."""
    weight = NormalDist().inv_cdf((1 + level) / 2) ** 2 / count
    centre = accuracy + weight / 2
    reach = math.sqrt(weight * accuracy * (1 - accuracy) + weight**2 / 4)
    return max(0.0, (centre - reach) / (1 + weight)), min(1.0, (centre + reach) / (1 + weight))
