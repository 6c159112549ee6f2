"""What a fitted model hands to the audit, whichever way it was fitted."""

from dataclasses import dataclass, replace

from torch import Tensor

from lowkey.audit.calibration import Calibration, fit_calibration, sample_of
from lowkey.audit.dynamics import TrainingDynamics
from lowkey.audit.noise import Noise
from lowkey.data.images import ImageSet


@dataclass(frozen=True)
class Scored:
    """Images with their labels and groups, as a model that did not train on them sees them."""

    images: ImageSet
    logits: Tensor  # before calibration
    features: Tensor | None  # what the classifier reads, if the network ends in a linear one
    judged: Tensor | None = None  # a mask, where some images' logits say nothing of their labels

    def fair(self) -> tuple[Tensor, Tensor]:
        """The logits and labels of the judged images, or of as many as a calibration takes."""
        return self.logits[self._fair_rows], self.images.labels[self._fair_rows]

    def calibration(
        self, known: Noise | None = None, taught: bool = False, start: float = 1.0
    ) -> Calibration:
        """As `fit_calibration` gives it. Too few images keep the temperature `start`."""
        (logits, labels), groups = self.fair(), self.images.groups[self._fair_rows]
        fit = fit_calibration(
            logits if start == 1 else logits / start, labels, known, taught, groups
        )
        return replace(fit, temperature=start * fit.temperature)

    @property
    def _fair_rows(self) -> Tensor | slice:
        return slice(None) if self.judged is None else sample_of(self.judged, self.logits.shape[1])


@dataclass(frozen=True)
class Evidence:
    train: ImageSet
    val: Scored | None
    test: Scored | None  # only ever scored: it steers nothing
    out_of_fold: Scored | None  # the training images, where a head was fitted
    dynamics: TrainingDynamics | None  # where epochs were trained
    mode: str
    classes: list[str]
    reviewed: dict[str, Tensor]  # by split, a mask of the images that a person has vouched for
    known: Scored | None = None  # a sample of the training images, as the final model sees them
    taught: bool = False  # whether the network learned from the labels' posterior

    @property
    def held_out(self) -> dict[str, Scored]:
        return {split: each for split, each in (("val", self.val), ("test", self.test)) if each}

    @property
    def images(self) -> dict[str, ImageSet]:
        return {"train": self.train} | {split: each.images for split, each in self.held_out.items()}

    @property
    def validation(self) -> Scored | None:
        """What the summary calls `val`. Out-of-fold logits describe only a model that is a head."""
        return self.val or (self.out_of_fold if self.mode == "head" else None)
