"""A temperature that stays right when some held-out labels are wrong.

A label is taken to be the true class with probability `1 - e`, and otherwise any other class.
The temperature and `e` are fitted together. Each is believed only on clear evidence.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lowkey.seeding import stream

MAX_IMAGES = 20_000  # two numbers need no more
MAX_LOGITS = 4_000_000
LOG_TEMPERATURE_RANGE = 6.0
LOG_TEMPERATURE_PRIOR = 1.5  # its standard deviation; keeps a set without errors from giving 0
EVIDENCE = 3.0  # log-likelihood that a parameter must gain; chance does so in 1 set of 70
# A network's own errors have heavier tails than a softmax, which also looks like a little noise.
NOISE_EVIDENCE_PER_IMAGE = 0.001
MIN_NOISE_RATE = 0.02


@dataclass(frozen=True)
class Calibration:
    """Divide logits by `temperature`. `noise_rate` is the share of labels that look wrong."""

    temperature: float = 1.0
    noise_rate: float = 0.0


def fit_calibration(logits: Tensor, labels: Tensor) -> Calibration:
    """Fit on held-out `logits`, (images, classes). Too few images leave them as they are."""
    margins = _margins(logits, labels)
    if not len(margins):
        return Calibration()
    unscaled = float(-margins.logsumexp(1).sum())
    plain, plain_likelihood = _fit(margins, noisy=False)
    joint, joint_likelihood = _fit(margins, noisy=True)
    needed = EVIDENCE + NOISE_EVIDENCE_PER_IMAGE * len(margins)
    if joint.noise_rate >= MIN_NOISE_RATE and joint_likelihood - plain_likelihood > needed:
        return joint
    return plain if plain_likelihood - unscaled > EVIDENCE else Calibration()


def calibrated_likelihood(logits: Tensor, labels: Tensor) -> float:
    """The labels' mean log-likelihood at the best temperature and noise rate.

    It ranks models fairly whatever their confidence, and however many labels are wrong.
    """
    margins = _margins(logits, labels)
    return _fit(margins, noisy=True)[1] / len(margins)


def _margins(logits: Tensor, labels: Tensor) -> Tensor:
    """Each logit less that of the label, for a fixed sample of the images."""
    count = min(MAX_IMAGES, max(1000, MAX_LOGITS // logits.shape[-1]))
    rows = torch.randperm(len(labels), generator=stream(0, "calibration"))[:count]
    sample = logits.detach()[rows].float().cpu()
    margins = sample - sample.gather(1, labels[rows].cpu()[:, None])
    return margins[margins.isfinite().all(1)]


def _fit(margins: Tensor, *, noisy: bool) -> tuple[Calibration, float]:
    """The most probable calibration and its log-likelihood, from ever finer grids."""
    classes = margins.shape[1]
    centre, reach = 0.0, LOG_TEMPERATURE_RANGE
    for _ in range(4):
        grid = centre + reach * torch.linspace(-1, 1, 13)
        log_right = torch.stack([-(margins / t).logsumexp(1) for t in grid.exp()]).double()
        rates = torch.zeros(len(grid), 1)
        if noisy:
            right = log_right.exp()
            shift = (1 - right) / (classes - 1) - right
            rates = _noise_rates(right, shift, ceiling=1 - 1 / classes)
            log_right = (right + rates * shift).log()
        likelihoods = log_right.sum(1)
        best = int((likelihoods - 0.5 * (grid / LOG_TEMPERATURE_PRIOR) ** 2).argmax())
        centre, reach = float(grid[best]), reach / 6
    return Calibration(float(grid[best].exp()), float(rates[best])), float(likelihoods[best])


def _noise_rates(right: Tensor, shift: Tensor, ceiling: float) -> Tensor:
    """For each row, the `e` that maximises the concave `sum(log(right + e * shift))`."""
    rates = torch.full((len(right), 1), ceiling / 2, dtype=right.dtype)
    for halving in range(2, 14):
        slope = (shift / (right + rates * shift)).sum(1, keepdim=True)
        rates += slope.sign() * ceiling / 2**halving
    return rates
