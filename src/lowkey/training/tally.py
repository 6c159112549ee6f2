"""What is recorded about the training batches, a few steps at a time and on the device."""

from typing import Any

import torch
from torch import Tensor

from lowkey.audit.dynamics import TrainingDynamics
from lowkey.diagnostics.outputs import OutputStatistics

CHUNK_STEPS = 32


class Tally:
    """Sums over the current epoch, and each image's mean logits over the whole run."""

    def __init__(self, labels: Tensor, classes: int, device: torch.device) -> None:
        self.labels, self.device = labels.to(device), device
        self.dynamics = TrainingDynamics(len(labels), classes, device)
        self.pending: list[tuple[Tensor, ...]] = []  # each batch's indices, logits and loss
        self._start_epoch()

    def add(self, indices: Tensor, logits: Tensor, loss: Tensor) -> None:
        self.pending.append((indices, logits, loss.expand(len(indices))))
        if len(self.pending) == CHUNK_STEPS:
            self._flush()

    def end_epoch(self) -> dict[str, float]:
        self._flush()
        loss, accuracy = (self.sums / len(self.labels)).tolist()
        result = {"loss": loss, "accuracy": accuracy, **self.outputs.result()}
        self._start_epoch()
        return result

    def state_dict(self) -> dict[str, Any]:
        return {
            "pending": self.pending,
            "sums": self.sums,
            "outputs": self.outputs.state_dict(),
            "dynamics": self.dynamics.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.pending = [tuple(part.to(self.device) for part in batch) for batch in state["pending"]]
        self.sums.copy_(state["sums"])
        self.outputs.load_state_dict(state["outputs"])
        self.dynamics.load_state_dict(state["dynamics"])

    def _start_epoch(self) -> None:
        self.sums = torch.zeros(2, device=self.device)
        self.outputs = OutputStatistics(self.device)

    def _flush(self) -> None:
        if not self.pending:
            return
        indices, logits, losses = map(torch.cat, zip(*self.pending, strict=True))
        self.pending = []
        labels = self.labels[indices]
        self.sums += torch.stack([losses, logits.argmax(1) == labels]).sum(1)
        self.outputs.update(logits, labels)
        self.dynamics.update(indices, logits)
