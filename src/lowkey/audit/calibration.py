"""A temperature that stays right when some held-out labels are wrong.

A label is taken to be the true class with probability `1 - e`, and otherwise any other class.
The temperature and `e` are fitted together, and noise is believed only on clear evidence.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lowkey.seeding import stream

MAX_IMAGES = 20_000  # two numbers need no more
MAX_LOGITS = 4_000_000
FEW_IMAGES = 50  # with fewer, even a temperature needs evidence
LOG_TEMPERATURE_RANGE = 6.0
LOG_TEMPERATURE_PRIOR = 1.5  # its standard deviation; keeps a set without errors from giving 0
EVIDENCE = 3.0  # log-likelihood that a parameter must gain; chance does so in 1 set of 70
# A network's own errors have heavier tails than a softmax, which also looks like a little noise.
NOISE_EVIDENCE_SHARE = 0.0015  # of the log-likelihood of guessing
MIN_NOISE_RATE = 0.02
MIN_ERROR_SHARE = 1 / 6  # of a model's errors; a weak model's own tails mimic less noise than that
MAX_NOISE_SHARE = 0.85  # of the error rate of guessing; beyond it, the model is the likelier fault


@dataclass(frozen=True)
class Calibration:
    """Divide logits by `temperature`. `noise_rate` is the share of labels that look wrong."""

    temperature: float = 1.0
    noise_rate: float = 0.0


def fit_calibration(logits: Tensor, labels: Tensor, noise_rate: float = 0.0) -> Calibration:
    """Fit on held-out `logits`, (images, classes). Too few images leave them as they are.

    A `noise_rate` above 0, known from a larger set with the same labelling, is kept.
    """
    margins, labels = margins_of(logits, labels)
    count, classes = margins.shape
    if not count:
        return Calibration(1.0, noise_rate)
    plain, likelihood = _fit(margins, noise_rate)
    if not noise_rate and _names_most_classes(margins, labels):
        lowest = max(MIN_NOISE_RATE, MIN_ERROR_SHARE * float((margins.amax(1) > 0).float().mean()))
        highest = MAX_NOISE_SHARE * (1 - 1 / classes)
        joint, joint_likelihood = _fit(margins, None)
        needed = EVIDENCE * max(1, _unevenness(margins, labels, joint))
        needed += NOISE_EVIDENCE_SHARE * count * math.log(classes)
        if lowest <= joint.noise_rate <= highest and joint_likelihood - likelihood > needed:
            return joint
        if lowest <= (rate := _errors_far_from_any_boundary(margins)) <= highest:
            sure, sure_likelihood = _fit(margins, rate)
            if likelihood - sure_likelihood < needed:
                return sure
    unscaled = float(_log_likelihoods(margins, torch.ones(1), noise_rate)[0])
    is_sound = count >= FEW_IMAGES or likelihood - unscaled > EVIDENCE
    return plain if is_sound else Calibration(1.0, noise_rate)


def calibrated_likelihood(logits: Tensor, labels: Tensor) -> float:
    """The labels' mean log-likelihood at the best temperature and noise rate.

    It ranks models fairly whatever their confidence, and however many labels are wrong.
    """
    margins, _ = margins_of(logits, labels)
    return _fit(margins, None)[1] / len(margins)


def margins_of(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For a fixed sample of the images: each logit less that of the label, and the label."""
    count = min(MAX_IMAGES, max(1000, MAX_LOGITS // logits.shape[-1]))
    rows = torch.randperm(len(labels), generator=stream(0, "calibration"))[:count]
    logits, labels = logits.detach()[rows].float().cpu(), labels[rows].cpu()
    margins = logits - logits.gather(1, labels[:, None])
    finite = margins.isfinite().all(1)
    return margins[finite], labels[finite]


def log_likelihood(log_right: Tensor, classes: int, noise_rate: float | Tensor) -> Tensor:
    """Summed over the last dimension, of labels whose log-probabilities are `log_right`."""
    if not isinstance(noise_rate, Tensor) and not noise_rate:
        return log_right.sum(-1)
    right = log_right.exp()
    return (right + noise_rate * _shift(right, classes)).log().sum(-1)


def _names_most_classes(margins: Tensor, labels: Tensor) -> bool:
    """A model that always names the same few is in no position to judge the labels."""
    return 2 * len(margins.argmax(1).unique()) > len(labels.unique())


def _errors_far_from_any_boundary(margins: Tensor) -> float:
    """The error rate if far too few images lie near a boundary to account for it, and else 0.

    On well-separated classes all predictions are equally sure, and the likelihood cannot tell
    noise from doubt. But a model that errs by itself also makes many close calls.
    """
    first, second = margins.topk(2).values.T
    is_close = first - second <= (first - second).median() / 3
    is_error = first > 0
    # Where classes overlap, 18% of the calls are that close. Allow for chance in small sets.
    few = min(0.1 * len(margins), 0.18 * len(margins) - math.sqrt(len(margins)))
    if is_close.sum() > few or is_error.sum() < 2 * is_close.sum() + 10:
        return 0.0
    return float(is_error[~is_close].float().mean())


def _unevenness(margins: Tensor, labels: Tensor, fit: Calibration) -> float:
    """The reduced chi-squared of each label's count of errors under `fit`: near 1 for noise.

    Noise spreads over all classes. An undertrained model's failures gather in a few.
    """
    classes, rate = margins.shape[1], fit.noise_rate
    probabilities = (margins / fit.temperature).softmax(1)
    right = probabilities.gather(1, labels[:, None])[:, 0]
    wrong = rate * (1 - right) / (classes - 1)
    wrong /= wrong + (1 - rate) * right
    expected = rate * (1 - probabilities).sum(0) / (classes - 1)
    variance = expected * wrong.square().sum() / wrong.sum()
    return float(
        ((labels.bincount(wrong, classes) - expected) ** 2 / variance).sum() / (classes - 1)
    )


def _fit(margins: Tensor, noise_rate: float | None) -> tuple[Calibration, float]:
    """The most probable calibration and its log-likelihood, from ever finer grids."""
    centre, reach = 0.0, LOG_TEMPERATURE_RANGE
    for _ in range(4):
        grid = centre + reach * torch.linspace(-1, 1, 13)
        likelihoods, rates = _log_likelihoods(margins, grid.exp(), noise_rate)
        best = int((likelihoods - 0.5 * (grid / LOG_TEMPERATURE_PRIOR) ** 2).argmax())
        centre, reach = float(grid[best]), reach / 6
    return Calibration(math.exp(centre), float(rates[best])), float(likelihoods[best])


def _log_likelihoods(
    margins: Tensor, temperatures: Tensor, noise_rate: float | None
) -> tuple[Tensor, Tensor]:
    """For each temperature, the log-likelihood and the noise rate; None asks for the best rate."""
    classes = margins.shape[1]
    log_right = torch.stack([-(margins / t).logsumexp(1) for t in temperatures]).double()
    if noise_rate is None:
        rates = _noise_rates(log_right.exp(), classes)
        return log_likelihood(log_right, classes, rates), rates
    rates = log_right.new_full((len(log_right),), noise_rate)
    return log_likelihood(log_right, classes, noise_rate), rates


def _noise_rates(right: Tensor, classes: int) -> Tensor:
    """For each row, the `e` that maximises the concave `sum(log(right + e * shift))`."""
    shift, ceiling = _shift(right, classes), 1 - 1 / classes
    rates = right.new_full((len(right), 1), ceiling / 2)
    for halving in range(2, 14):
        slope = (shift / (right + rates * shift)).sum(1, keepdim=True)
        rates += slope.sign() * ceiling / 2**halving
    return rates


def _shift(right: Tensor, classes: int) -> Tensor:
    """What a label's probability would gain if every label were wrong."""
    return (1 - right) / (classes - 1) - right
