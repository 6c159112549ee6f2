"""Training images whose labels are likely wrong, worst first."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lowkey.audit.calibration import MIN_NOISE_RATE, Calibration


@dataclass(frozen=True)
class Suspects:
    """Positions in the training set, the class each looks like, and scores from 0 to 1."""

    indices: Tensor
    suggested: Tensor
    scores: Tensor


def suspects_from_logits(logits: Tensor, labels: Tensor, calibration: Calibration) -> Suspects:
    """From out-of-fold logits. The score is the probability of any class but the label."""
    logits, labels, classes = logits.cpu(), labels.cpu(), logits.shape[1]
    log_odds, deficit = torch.zeros(2, len(labels))
    for rows in torch.arange(len(labels)).split(4096):
        against = _against(logits[rows] / calibration.temperature, labels[rows])
        log_odds[rows], deficit[rows] = against.logsumexp(1), against.amax(1)
    suggested = logits.argmax(1)

    # By Bayes's rule, at the fitted noise rate, the label is more likely wrong than right.
    rate = max(calibration.noise_rate, MIN_NOISE_RATE)
    listed = log_odds > math.log((classes - 1) * (1 - rate) / rate)
    if not calibration.noise_rate:
        # The fit can miss noise. So also list an image that looks more like another class than
        # that class's own images do on average (Northcutt et al., arXiv 1911.00068).
        log_in_label = F.logsigmoid(-log_odds)
        typical = labels.bincount(log_in_label.exp(), classes) / labels.bincount(minlength=classes)
        listed |= (deficit + log_in_label).exp() >= typical[suggested].clamp(min=0.5)
    return _ranked(log_odds, suggested, labels, listed)


class TrainingDynamics:
    """Each image's mean margin over training (Pleiss et al., arXiv 2001.10528).

    A network can memorise a wrong label, but only after the image's look-alikes have pulled it
    towards its true class for most of training.
    """

    def __init__(self, count: int, device: torch.device | str) -> None:
        self.visits = torch.zeros(count, device=device)
        self.deficits = torch.zeros(count, device=device)
        # A running majority vote names the usual rival without a count for every class.
        self.rivals = torch.zeros(count, dtype=torch.int64, device=device)
        self.votes = torch.zeros(count, device=device)

    @torch.no_grad()
    def update(self, indices: Tensor, logits: Tensor, labels: Tensor) -> None:
        """Record a batch, or a whole epoch, of distinct images."""
        indices = indices.to(self.visits.device, non_blocking=True)
        deficit, rival = _against(logits, labels).max(1)
        self.visits[indices] += 1
        self.deficits[indices] += deficit
        weight = self.visits[indices]  # later opinions are better informed
        votes = self.votes[indices] + torch.where(rival == self.rivals[indices], weight, -weight)
        self.rivals[indices] = torch.where(votes < 0, rival, self.rivals[indices])
        self.votes[indices] = votes.abs()

    def suspects(self, labels: Tensor, noise_rate: float = 0.0) -> Suspects:
        """As many images as the held-out `noise_rate` says are wrong.

        The margin's sign alone would not do: a weak model is behind on most right labels too.
        """
        limit = math.ceil(max(noise_rate, MIN_NOISE_RATE) * len(labels))
        deficits = (self.deficits / self.visits.clamp(min=1)).cpu()
        return _ranked(deficits, self.rivals.cpu(), labels.cpu(), deficits > 0, limit)

    def state_dict(self) -> dict[str, Tensor]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in vars(self).items():
            tensor.copy_(state[name])


def _ranked(
    log_odds: Tensor, suggested: Tensor, labels: Tensor, listed: Tensor, limit: int | None = None
) -> Suspects:
    has_peers = labels.bincount()[labels] > 1  # nothing can vouch for a class's only image
    indices = (listed & (suggested != labels) & has_peers).nonzero()[:, 0]
    indices = indices[log_odds[indices].argsort(descending=True, stable=True)][:limit]
    return Suspects(indices, suggested[indices], log_odds[indices].sigmoid())


def _against(logits: Tensor, labels: Tensor) -> Tensor:
    """By how much each other class beats the label; minus infinity for the label itself."""
    logits, column = logits.float(), labels[:, None]
    return (logits - logits.gather(1, column)).scatter_(1, column, -torch.inf)
