"""A temperature that stays right when some labels are wrong.

It is fitted together with the confusion matrix of `noise.py`. Sharper probabilities need more
noise to explain the labels, so the fits form a path that starts at the plain temperature.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowkey.audit.noise import Noise, fit_noise
from lowkey.audit.softmax import softmax
from lowkey.seeding import stream

MAX_IMAGES = 20_000
MAX_LOGITS = 4_000_000
FEW_IMAGES = 50  # with fewer, even a temperature needs evidence
LOG_TEMPERATURE_RANGE = 6.0
LOG_TEMPERATURE_PRIOR = 1.5  # its standard deviation; keeps a set without errors from giving 0
EVIDENCE = 3.0  # log-likelihood that a parameter must gain; chance does so in 1 set of 70
MISFIT = 0.02  # log-likelihood an image that a matrix from other images may lose
# The log-likelihood an image that sharpening may give up, by whether the model was taught.
LEEWAY = {False: 0.025, True: 0.005}
SHARPENINGS = [2 ** (step / 4) for step in (*range(8), *range(8, 17, 2))]
# A network's own errors have heavier tails than a softmax, which also looks like a little noise.
TAIL_SHARE = 0.2  # of its errors
MIN_NOISE_RATE = 0.02
MAX_NOISE_SHARE = 0.85  # of the error rate of guessing; beyond it, the model is the likelier fault


@dataclass(frozen=True)
class Calibration:
    """Divide logits by `temperature`. `noise` is None where the labels show none."""

    temperature: float = 1.0
    noise: Noise | None = None

    @property
    def noise_rate(self) -> float:
        return self.noise.rate if self.noise else 0.0


class _Fit(NamedTuple):
    temperature: float
    noise: Noise | None
    likelihood: float


def fit_calibration(
    logits: Tensor,
    labels: Tensor,
    known: Noise | None = None,
    taught: bool = False,
    groups: Tensor | None = None,
) -> Calibration:
    """Fit on held-out `logits`, (images, classes). Too few images leave them as they are.

    Noise that is `known` from other images counts too, unless these speak against it.
    A model that was `taught` the labels' posterior has learned fewer of their mistakes.
    Images of one of the `groups` are related, and so weaker evidence of noise.
    """
    thinned = _thinned(logits, labels, groups)
    margins, labels = margins_of(logits, labels)
    apart = margins_of(*thinned) if thinned else (margins, labels)
    if not len(apart[1]):
        return Calibration(1.0, known)
    fits = [plain := _fit_temperature(margins, labels, None)]
    if noise := _evident_noise(*apart, plain.temperature, LEEWAY[taught]):
        fits.append(_fit_temperature(margins, labels, noise))
    if known:
        fit = _fit_temperature(margins, labels, known)
        if plain.likelihood - fit.likelihood < EVIDENCE + MISFIT * len(labels):
            fits.append(fit)
    # Every fit tends to miss some of the noise.
    fit = max(fits, key=lambda fit: fit.noise.rate if fit.noise else 0)
    unscaled = float(log_likelihood(labels, fit.noise)(margins))
    is_sound = len(labels) >= FEW_IMAGES or fit.likelihood - unscaled > EVIDENCE
    return Calibration(fit.temperature if is_sound else 1.0, fit.noise)


def calibration_under(noise: Noise, logits: Tensor, labels: Tensor) -> Calibration:
    """The best temperature, where the `noise` is beyond question."""
    return Calibration(_fit_temperature(*margins_of(logits, labels), noise).temperature, noise)


def calibrated_likelihood(logits: Tensor, labels: Tensor) -> float:
    """The labels' mean log-likelihood at the best temperature and rate of uniform noise.

    It ranks models fairly whatever their confidence, and however many labels are wrong.
    """
    margins, labels = margins_of(logits, labels)
    return _best_temperature(partial(_uniform_likelihoods, margins, labels))[1] / len(margins)


def margins_of(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For a fixed sample of the images: each logit less that of the label, and the label."""
    rows = sample_rows(*logits.shape)
    logits, labels = logits.detach()[rows].float().cpu(), labels[rows].cpu()
    margins = logits - logits.gather(1, labels[:, None])
    finite = margins.isfinite().all(1)
    return margins[finite], labels[finite]


def sample_rows(images: int, classes: int) -> Tensor:
    """As many images as a fit has use for."""
    count = min(MAX_IMAGES, max(1000, MAX_LOGITS // classes))
    return torch.randperm(images, generator=stream(0, "calibration"))[:count]


def sample_of(mask: Tensor, classes: int) -> Tensor:
    """The rows that a fit would take from those in `mask`, so that no others need be copied."""
    rows = mask.nonzero()[:, 0]
    return rows[sample_rows(len(rows), classes).sort().values]


def log_likelihood(labels: Tensor, noise: Noise | None) -> Callable[[Tensor], Tensor]:
    """That of the labels, as a function of the logits."""
    if noise is None:
        return lambda logits: softmax(logits, log=True).gather(1, labels[:, None]).double().sum()
    chances = noise.chances(labels)
    return lambda logits: (softmax(logits) * chances).sum(1).log().double().sum()


def _thinned(logits: Tensor, labels: Tensor, groups: Tensor | None) -> tuple[Tensor, Tensor] | None:
    """As many images of each group as count as independent, or None if all do.

    A model that misjudges six shots of one object has made one mistake, and not a pattern. Each
    group shrinks by the design effect of survey statistics: how much groups inflate the variance
    of the errors' mean size. That is 1 where labels go wrong image by image.
    """
    if groups is None or not len(groups):
        return None
    _, group_of, sizes = groups.unique(return_inverse=True, return_counts=True)
    own = logits.gather(1, labels[:, None].to(logits.device))[:, 0]
    errors = (logits.amax(1) - own).cpu().double().nan_to_num(0, 0, 0)
    errors -= errors.mean()
    effect = group_of.bincount(errors).square().sum() / errors.square().sum().clamp(min=1e-9)
    order = group_of.argsort(stable=True)
    rank = (torch.arange(len(order)) - (sizes.cumsum(0) - sizes)[group_of[order]])[order.argsort()]
    kept = rank < (sizes / effect.clamp(min=1)).round().clamp(min=1)[group_of]
    return None if kept.all() else (logits[kept], labels[kept])


def _evident_noise(
    margins: Tensor, labels: Tensor, temperature: float, leeway: float
) -> Noise | None:
    """The one test: the labels must be likelier with more noise than the model's faults explain."""
    logits = _in_the_labels_mix(margins / temperature, labels)
    plain, boundary = float(log_likelihood(labels, None)(logits)), _empty_boundary(margins)
    persistence = _persistence(margins / temperature)
    fit = partial(fit_noise, labels=labels, uniform=persistence <= 1)
    fits = []
    for scale in SHARPENINGS:
        fits.append(fit(softmax(logits * scale)))
        if fits[-1][1] < plain - EVIDENCE:
            break
    likelihoods = np.array([likelihood for _, likelihood in fits])
    peak = int(np.argmax(likelihoods + np.linspace(0, min(boundary, EVIDENCE), len(fits))))
    is_evident = likelihoods[peak] - plain + boundary > EVIDENCE
    floor = _own_faults(margins, labels, persistence)
    if not (is_evident and floor < fits[peak][0].rate < _most_noise(logits)):
        return None

    # A network learns mistakes that follow an image's looks as doubt, which hides them from the
    # likelihood. So sharpen on, while the matrix beats uniform noise and loses little of its gain.
    uniform = calibrated_likelihood(logits, labels) * len(labels)
    best = likelihoods[peak]
    least = max(uniform, plain + (best - plain) / 3, best - leeway * len(labels))
    falling = np.minimum.accumulate(likelihoods[peak:])
    scale = float(np.interp(-least, -falling, SHARPENINGS[peak : len(fits)]))
    return fit(softmax(logits * scale))[0]


def _in_the_labels_mix(logits: Tensor, labels: Tensor) -> Tensor:
    """With a bias for each class, so that another mix of classes is not taken for noise."""
    given = labels.bincount(minlength=logits.shape[1])
    for _ in range(3):
        logits = logits + ((given + 10) / (logits.softmax(1).sum(0) + 10)).log()
    return logits


def _persistence(margins: Tensor) -> float:
    """The error rate of the surest tenth of the answers, as a multiple of what is usual.

    A model's own errors thin out as it gets surer, and wrong labels do not. Up to 1, any pattern
    in the errors may be the model's own, so only uniform noise is considered.
    """
    is_error, guessing = (margins.amax(1) > 0).float(), 1 - 1 / margins.shape[1]
    surest = margins.log_softmax(1).amax(1).topk(math.ceil(len(margins) / 10)).indices
    usual = len(surest) * (MIN_NOISE_RATE + guessing * (is_error.mean() / guessing) ** 3)
    return float((is_error[surest].sum() - usual.sqrt()) / usual)  # less what chance may add


def _own_faults(margins: Tensor, labels: Tensor, persistence: float) -> float:
    """The noise rate that a model can mimic: by its tails, and by classes that it has not learned.

    Such a class is hardly ever named, or too seldom and then with half the usual success.
    """
    (count, classes), predicted = margins.shape, margins.argmax(1)
    error = float((predicted != labels).float().mean())
    named, given, right = (
        each.bincount(minlength=classes)
        for each in (predicted, labels, labels[predicted == labels])
    )
    usual = (1 - error) * named
    is_failing = (usual > 10) & (right < usual / 2) & (named < 0.75 * given)
    unlearned = float(given[is_failing | (given > 20 * (named + 1))].sum() / count)
    return max(MIN_NOISE_RATE, TAIL_SHARE * error / max(1, persistence) + unlearned)


def _empty_boundary(margins: Tensor) -> float:
    """The evidence for noise in having many errors, but few images near a boundary.

    On well-separated classes all predictions are equally sure, and the labels' likelihood cannot
    tell noise from doubt. But a model that errs by itself also makes many close calls.
    """
    first, second = margins.topk(2).values.T
    close = int((first - second <= (first - second).median() / 3).sum())
    # Where classes overlap, 18% of the calls are that close. Half of that leaves room for chance.
    errors = int((first > 0).sum())
    expected = min(0.09 * len(margins), errors / 3)
    if close >= expected or errors > _most_noise(margins) * len(margins):
        return 0.0
    return expected - close - close * math.log(expected / max(1, close))  # by Poisson's law


def _most_noise(logits: Tensor) -> float:
    return MAX_NOISE_SHARE * (1 - 1 / logits.shape[1])


def _fit_temperature(margins: Tensor, labels: Tensor, noise: Noise | None) -> _Fit:
    of_logits = log_likelihood(labels, noise)
    temperature, likelihood = _best_temperature(
        lambda grid: torch.stack([of_logits(margins / t) for t in grid])
    )
    return _Fit(temperature, noise, likelihood)


def _best_temperature(likelihoods_at: Callable[[Tensor], Tensor]) -> tuple[float, float]:
    """The most probable temperature and its log-likelihood, from ever finer grids."""
    centre, reach = 0.0, LOG_TEMPERATURE_RANGE
    for _ in range(4):
        grid = centre + reach * torch.linspace(-1, 1, 13)
        likelihoods = likelihoods_at(grid.exp())
        best = int((likelihoods - 0.5 * (grid / LOG_TEMPERATURE_PRIOR) ** 2).argmax())
        centre, reach = float(grid[best]), reach / 6
    return math.exp(centre), float(likelihoods[best])


def _uniform_likelihoods(margins: Tensor, labels: Tensor, temperatures: Tensor) -> Tensor:
    """For each temperature, the log-likelihood at the best rate, in which it is concave."""
    right = torch.stack(
        [softmax(margins / t).gather(1, labels[:, None])[:, 0] for t in temperatures]
    ).double()
    shift = (1 - right) / (margins.shape[1] - 1) - right  # the gain if every label were wrong
    ceiling = 1 - 1 / margins.shape[1]
    rates = right.new_full((len(right), 1), ceiling / 2)
    for halving in range(2, 14):
        slope = (shift / (right + rates * shift)).sum(1, keepdim=True)
        rates += slope.sign() * ceiling / 2**halving
    return (right + rates * shift).log().sum(1)
