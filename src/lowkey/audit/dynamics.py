"""What a network made of each training image while it trained."""

import torch
from torch import Tensor

from lowkey.audit.calibration import Calibration, calibration_under, fit_calibration, sample_rows
from lowkey.audit.noise import Noise

KEPT_CLASSES = 16


class TrainingDynamics:
    """Each image's mean logits over training, in which later epochs weigh more.

    A network can memorise a wrong label, but only after the image's look-alikes have pulled it
    towards its true class for most of training (Pleiss et al., arXiv 2001.10528). To bound the
    memory, only the leading classes are kept, each as its lead over the mean of the others.
    """

    def __init__(self, count: int, classes: int, device: torch.device | str) -> None:
        self.classes, kept = classes, min(classes - 1, KEPT_CLASSES)
        self.visits = torch.zeros(count, 1, device=device)
        self.leaders = torch.zeros(count, kept, dtype=torch.int64, device=device)
        self.leads = torch.zeros(count, kept, device=device)

    def logits(self, indices: Tensor) -> Tensor:
        indices = indices.to(self.leads.device)
        zeros = self.leads.new_zeros(len(indices), self.classes)
        return zeros.scatter_(1, self.leaders[indices], self.leads[indices])

    def calibration(
        self,
        labels: Tensor,
        held_out: Noise | None = None,
        most: int | None = None,
        groups: Tensor | None = None,
    ) -> Calibration:
        """Of the mean logits of at `most` so many images.

        Memorising hides some noise, so that of `held_out` images is taken if it is more.
        """
        rows = sample_rows(len(labels), self.classes)[:most]
        sample = self.logits(rows).cpu(), labels[rows]
        own = fit_calibration(*sample, groups=None if groups is None else groups[rows])
        if held_out and held_out.rate > own.noise_rate:
            return calibration_under(held_out, *sample)
        return own

    @torch.no_grad()
    def update(self, indices: Tensor, logits: Tensor) -> None:
        """Record a batch, or a whole epoch, of distinct images."""
        self.visits[indices] += 1
        mean = self.logits(indices).lerp_(logits.float(), 2 / (self.visits[indices] + 1))
        top, self.leaders[indices] = mean.topk(kept := self.leads.shape[1])
        self.leads[indices] = top - (mean.sum(1) - top.sum(1))[:, None] / (self.classes - kept)

    def state_dict(self) -> dict[str, Tensor]:
        return {"visits": self.visits, "leaders": self.leaders, "leads": self.leads}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in state.items():
            getattr(self, name).copy_(tensor)
