"""The finished run that `--init` goes on from."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from lowkey.console import warn
from lowkey.data.images import ImageSet
from lowkey.data.listing import class_key
from lowkey.data.loading import Dataset
from lowkey.errors import InapplicableError
from lowkey.models.custom import Factory
from lowkey.models.registry import build_model
from lowkey.runs.classifier import Classifier, load
from lowkey.runs.folder import WEIGHTS, Run


@dataclass(frozen=True)
class Earlier:
    run: Run
    classifier: Classifier
    factory: Factory | None

    @property
    def digest(self) -> str:
        return hashlib.sha256((self.run.path / WEIGHTS).read_bytes()).hexdigest()

    @property
    def trained_backbone(self) -> bool:
        return self.run.summary["mode"] != "head"

    def has_trained_on(self, images: ImageSet) -> Tensor:
        """A mask of the images that have left a trace in its weights, and so cannot validate."""
        if not self.trained_backbone:  # a head is fitted anew
            return torch.zeros(len(images), dtype=torch.bool)
        if (digests := self.run.trained_digests) is not None:
            return torch.from_numpy(np.isin(images.digests, digests))
        # Formats 1 and 2 name only the images that the run held out.
        val = self.run.predictions("val")
        held_out = set(val.names if val else ())
        return torch.tensor([name not in held_out for name in images.names])

    def warn_of_leaks(self, dataset: Dataset) -> None:
        if self.run.trained_digests is None:  # which images it saw is not known
            return
        for split, images in dataset.splits.items():
            if split != "train" and (count := int(self.has_trained_on(images).sum())):
                message = f"The earlier run trained on {count:,} of the {split} images"
                warn("leak", f"{message}, which flatters their score.")

    def hand_over(self, model: nn.Module, classes: list[str]) -> None:
        """Copy its weights into `model`. Classes are matched by name, and new ones start afresh."""
        state, old = self.classifier.model.state_dict(), self.classifier.classes
        if classes != old:
            # An axis counts the classes if it grows in a network that has one more.
            with torch.random.fork_rng([]):
                wider = build_model(
                    replace(self.classifier.spec, classes=len(old) + 1), self.factory
                ).state_dict()
            row_of = {class_key(name): row for row, name in enumerate(old)}
            rows = [row_of.get(class_key(name)) for name in classes]
            for key, fresh in model.state_dict().items():
                if wider[key].shape == state[key].shape:
                    continue
                if wider[key].shape != (len(old) + 1, *state[key].shape[1:]):
                    raise InapplicableError(
                        f"--init cannot change the classes, since {key} has no row for each."
                    )
                kept = [fresh[i] if row is None else state[key][row] for i, row in enumerate(rows)]
                state[key] = torch.stack(kept)
        model.load_state_dict(state)


def open_earlier(path: str, factory: Factory | None) -> Earlier:
    return Earlier(Run(path), load(path, "cpu", model=factory), factory)
