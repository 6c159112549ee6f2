"""How large a model's outputs are: sections 2 and 4 of the Output Decay paper."""

from typing import Any

import torch
from torch import Tensor

from lowkey.audit.metrics import in_chunks

_NAMES = ("mean_output", "mean_abs_output", "true_output", "other_output", "output_std")


class OutputStatistics:
    """Means over images, gathered a batch at a time without waiting for the device.

    `mean_output` and `mean_abs_output` average over all classes. `true_output` is the labelled
    class's logit and `other_output` the mean of the rest, both signed. `output_std` is the
    standard deviation of one image's logits.
    """

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self._sums = torch.zeros(len(_NAMES), device=device)
        self._count = 0

    def update(self, logits: Tensor, labels: Tensor) -> None:
        logits = logits.detach().float()
        classes = logits.shape[1]
        total = logits.sum(1)
        true = logits.gather(1, labels.to(logits.device, torch.int64)[:, None])[:, 0]
        mean = total / classes
        other = (total - true) / max(1, classes - 1)
        std = torch.linalg.vector_norm(logits - mean[:, None], dim=1) / classes**0.5
        columns = torch.stack([mean, logits.abs().mean(1), true, other, std])
        self._sums += columns.sum(1).to(self._sums.device)
        self._count += len(logits)

    def state_dict(self) -> dict[str, Any]:
        return {"sums": self._sums, "count": self._count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums.copy_(state["sums"])
        self._count = state["count"]

    def result(self) -> dict[str, float]:
        if not self._count:
            raise ValueError("No logits have been recorded.")
        return dict(zip(_NAMES, (self._sums / self._count).tolist(), strict=True))


def output_statistics(logits: Tensor, labels: Tensor) -> dict[str, float]:
    """`OutputStatistics` of logits that are all at hand.

    >>> output_statistics(torch.tensor([[3.0, -1.0]]), torch.tensor([0]))["mean_abs_output"]
    2.0
    """
    logits = torch.as_tensor(logits)
    statistics = OutputStatistics(logits.device)
    for chunk, given in in_chunks(logits, torch.as_tensor(labels)):
        statistics.update(chunk, given)
    return statistics.result()
