"""Where the labels show noise, a network learns from their posterior in their place.

The posterior joins an image's label with the network's own mean prediction for it, from before it
could memorise the label. Alone, that would feed on itself until a weak class vanishes into its
look-alike. So a bias holds each class to its share of the images.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lowkey.audit.calibration import Calibration, sample_rows
from lowkey.audit.dynamics import TrainingDynamics
from lowkey.audit.evening import evening_bias
from lowkey.audit.noise import Noise

CHECKS = (1 / 3, 1 / 2, 2 / 3)  # shares of training at which the labels are tested
FEWEST_EPOCHS = 3  # before that, the mean predictions say too little
SMALL_SET, EARLY_CHECKS = 3000, (3, 5)  # such a set is memorised within a few epochs
CHECKED_IMAGES = 5000
BALANCING_ROUNDS = 15  # an epoch
CHUNK_LOGITS = 2**22


def is_check_due(finished: int, epochs: int, images: int) -> bool:
    due = {max(FEWEST_EPOCHS, round(share * epochs)) for share in CHECKS}
    return finished in due or (images < SMALL_SET and finished in EARLY_CHECKS)


@dataclass(frozen=True)
class Teacher:
    temperature: float
    noise: Noise
    sizes: Tensor  # the images of each true class
    bias: Tensor

    @staticmethod
    def start(
        calibration: Calibration, dynamics: TrainingDynamics, labels: Tensor
    ) -> "Teacher | None":
        """`calibration` is that of the `dynamics`.

        None without noise, or while most predictions are wrong: they would spoil right labels.
        """
        rows = sample_rows(len(labels), dynamics.classes).to(labels.device)
        logits, given, noise = dynamics.logits(rows).cpu(), labels[rows].cpu(), calibration.noise
        if noise is None or (logits.argmax(1) == given).float().mean() < (1 - noise.rate) / 2:
            return None
        zeros = torch.zeros(dynamics.classes, device=labels.device)
        teacher = Teacher(calibration.temperature, noise.to(labels.device), zeros, zeros)
        sizes = teacher._totals(dynamics, labels) + 1
        if evening_bias(logits, given, calibration) is not None:
            sizes = sizes.mean().expand_as(sizes).clone()
        return replace(teacher, sizes=sizes)

    def targets(self, logits: Tensor, labels: Tensor) -> Tensor:
        """From images' mean `logits`: the probability of each class."""
        return self.noise.posterior(logits / self.temperature + self.bias, labels)

    def balanced(self, dynamics: TrainingDynamics, labels: Tensor) -> "Teacher":
        """With the bias under which the targets add up to the classes' sizes."""
        teacher = self
        for _ in range(BALANCING_ROUNDS):
            change = (self.sizes / (teacher._totals(dynamics, labels) + 1)).log()
            teacher = replace(teacher, bias=teacher.bias + change - change.mean())
        return teacher

    def state_dict(self) -> dict[str, Any]:
        noise = vars(self.noise.to(torch.device("cpu")))
        return vars(self) | {"noise": noise, "sizes": self.sizes.cpu(), "bias": self.bias.cpu()}

    @staticmethod
    def from_state(state: dict[str, Any], device: torch.device) -> "Teacher":
        noise, sizes, bias = Noise(**state["noise"]), state["sizes"], state["bias"]
        return Teacher(state["temperature"], noise.to(device), sizes.to(device), bias.to(device))

    def _totals(self, dynamics: TrainingDynamics, labels: Tensor) -> Tensor:
        rows = torch.arange(len(labels), device=labels.device)
        chunks = rows.split(max(1, CHUNK_LOGITS // dynamics.classes))
        sums = [self.targets(dynamics.logits(chunk), labels[chunk]).sum(0) for chunk in chunks]
        return torch.stack(sums).sum(0)
