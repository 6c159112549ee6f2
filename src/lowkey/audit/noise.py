"""The model of wrong labels: a confusion matrix between true classes and labels.

The chance of a label is the sum, over true classes, of the network's probability for the class
and the matrix's for the label. Each row of the matrix is pulled towards uniform noise, as firmly
as the labels bear out, so that it holds with half an image a cell as well as with hundreds.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

PULLS = (2.0, 8.0, 32.0, 128.0, 1e6)  # images a class that vote for uniform noise
ROUNDS = 12
MIN_RATE = 1e-4  # leaves every label possible


@dataclass(frozen=True)
class Noise:
    """Only labels that occur have a row of `counts`, since a whole matrix may not fit in memory."""

    rate: float  # the share of labels that are wrong
    pull: float
    rows: Tensor  # each label's row of `counts`; the last row, of zeros, for one that never occurs
    counts: Tensor  # the expected images of each true class, (rows, classes)

    @staticmethod
    def uniform(rate: float, classes: int) -> "Noise":
        return Noise(rate, 1.0, torch.zeros(classes, dtype=torch.int64), torch.zeros(1, classes))

    def to(self, device: torch.device) -> "Noise":
        return Noise(self.rate, self.pull, self.rows.to(device), self.counts.to(device))

    @cached_property
    def _totals(self) -> Tensor:
        return self.counts.sum(0)

    def chances(self, labels: Tensor) -> Tensor:
        """Of each image's label under each true class, (images, classes)."""
        votes = self.pull * _uniform(labels, len(self.rows), self.rate)
        return (self.counts[self.rows[labels]] + votes) / (self._totals + self.pull)

    def posterior(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The probability of each true class, given calibrated `logits` and the label too."""
        return (logits + self.chances(labels).log()).softmax(1)

    def confusions(self, most: int) -> list[tuple[int, int, float]]:
        """The commonest mistakes that stand out from uniform noise.

        Each is a true class, a label, and the share of the class that gets the label.
        """
        labels, totals = (self.rows < len(self.counts) - 1).nonzero()[:, 0], self._totals
        chances, usual = self.chances(labels), _uniform(labels, len(self.rows), self.rate)
        # Over twice the uniform count, and three standard deviations above it.
        margin = (usual * totals).maximum(3 * (usual * totals).clamp(min=1).sqrt())
        excess = (chances - usual) * totals - margin
        best = excess.scatter_(1, labels[:, None], 0).flatten().topk(min(most, excess.numel()))
        cells = [divmod(cell, len(totals)) for cell in best.indices[best.values > 0].tolist()]
        return [(true, int(labels[row]), float(chances[row, true])) for row, true in cells]


def fit_noise(probabilities: Tensor, labels: Tensor, uniform: bool) -> tuple[Noise, float]:
    """The matrix by expectation–maximisation, and the labels' log-likelihood under it.

    Each image is judged by the counts of the others. So the likelihood is cross-validated, and a
    matrix gains nothing from cells that explain one image each.
    """
    (count, classes), (present, row_of) = probabilities.shape, labels.unique(return_inverse=True)
    posterior = F.normalize(probabilities * _uniform(labels, classes, 0.3), p=1)
    pull = PULLS[-1]
    for number in range(ROUNDS):
        counts = posterior.new_zeros(len(present) + 1, classes).index_add_(0, row_of, posterior)
        rate = max(MIN_RATE, 1 - float(posterior.gather(1, labels[:, None]).sum()) / count)
        alike, totals = counts.index_select(0, row_of).sub_(posterior), counts.sum(0)
        usual = rate / (classes - 1)
        trials = []
        for each in PULLS if number % 4 == 1 and not uniform else (pull,):
            own = alike.new_full((count, 1), each * (1 - rate - usual))
            joint = (alike + each * usual).scatter_add_(1, labels[:, None], own)
            chances = joint.div_(totals + each - posterior).mul_(probabilities).sum(1, keepdim=True)
            trials.append((float(chances.log().sum()), each, joint, chances))
        likelihood, pull, joint, chances = max(trials, key=lambda trial: trial[:2])
        posterior = joint.div_(chances)
    rows = torch.full((classes,), len(present)).index_put_((present,), torch.arange(len(present)))
    return Noise(rate, pull, rows, counts), likelihood


def _uniform(labels: Tensor, classes: int, rate: float) -> Tensor:
    chances = torch.full((len(labels), classes), rate / (classes - 1), device=labels.device)
    return chances.scatter_(1, labels[:, None], 1 - rate)
