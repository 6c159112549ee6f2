"""Paired differences whose intervals cover both the seeds and the sampling of images.

The variance of a mean difference has two parts. What changes from seed to seed shows in the
spread of the seeds' differences. What all seeds share, because they are scored on the same
images, does not: it is the covariance between seeds, estimated image by image. Each part gets its
own quantile (Banerjee's interval), which keeps the coverage with as few as two seeds, where a
bootstrap or a pooled number of degrees of freedom loses it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

ALPHA = 0.05
SMALLEST_P = 1e-12


@dataclass(frozen=True)
class Measurement:
    """One run's figure. Where it is a mean over images, `terms` are what was averaged."""

    value: float
    images: NDArray[np.int64] | None = None  # the same image has the same number in every run
    terms: NDArray[np.float64] | None = None


@dataclass(frozen=True)
class Difference:
    """An arm minus its baseline, over at least two seeds."""

    mean: float
    seeds: int
    seed_variance: float
    image_variance: float

    def margin(self, alpha: float) -> float:
        """Half the width of the interval that misses with probability `alpha`."""
        student = special.stdtrit(self.seeds - 1, alpha / 2)
        normal = special.ndtri(alpha / 2)
        return math.sqrt(student**2 * self.seed_variance + normal**2 * self.image_variance)

    def p_value(self) -> float:
        """The `alpha` whose interval just reaches zero."""

        def excess(log_alpha: float) -> float:
            return self.margin(math.exp(log_alpha)) - abs(self.mean)

        if excess(0) >= 0:
            return 1.0
        if excess(math.log(SMALLEST_P)) <= 0:
            return SMALLEST_P
        return math.exp(optimize.brentq(excess, math.log(SMALLEST_P), 0))


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    p: float  # after Holm's correction
    significant: bool


def paired_difference(pairs: Sequence[tuple[Measurement, Measurement]]) -> Difference:
    """From one (arm, baseline) pair a seed."""
    differences = np.array([arm.value - baseline.value for arm, baseline in pairs])
    seed_variance = float(differences.var(ddof=1)) / len(pairs)
    return Difference(float(differences.mean()), len(pairs), seed_variance, _image_variance(pairs))


def _image_variance(pairs: Sequence[tuple[Measurement, Measurement]]) -> float:
    """The mean covariance of two seeds' differences, through the images that both scored."""
    scored = [run.images for pair in pairs for run in pair if run.images is not None]
    if not scored:
        return 0.0
    pulls = np.zeros((len(pairs), max(images.max() for images in scored) + 1))
    for pull, pair in zip(pulls, pairs, strict=True):
        for sign, run in zip((1, -1), pair, strict=True):
            assert run.terms is not None
            centred = (run.terms - run.terms.mean()) / len(run.terms)
            pull += sign * np.bincount(np.asarray(run.images), centred, len(pull))
    across_seeds = np.square(pulls.sum(axis=0)).sum() - np.square(pulls).sum()
    covariance = float(across_seeds) / (len(pairs) * (len(pairs) - 1))
    # Two more images, one won by each side, keep a handful of disagreements from looking certain.
    return max(covariance, 0.0) + 2 / min(map(len, scored)) ** 2


def holm_intervals(differences: Sequence[Difference]) -> list[Interval]:
    """An interval for each difference, which leaves out zero exactly when Holm's test rejects.

    Each has the level at which the procedure tested it. Those that the procedure never reached
    have the level at which it stopped.
    """
    p_values = [difference.p_value() for difference in differences]
    intervals = {}
    adjusted = 0.0
    undecided = len(differences)
    for rank, index in enumerate(sorted(range(len(differences)), key=p_values.__getitem__)):
        adjusted = max(adjusted, min(1.0, p_values[index] * (len(differences) - rank)))
        mean, margin = differences[index].mean, differences[index].margin(ALPHA / undecided)
        intervals[index] = Interval(mean - margin, mean + margin, adjusted, adjusted < ALPHA)
        undecided -= adjusted < ALPHA
    return [intervals[index] for index in range(len(differences))]
