"""A run's metrics as TensorBoard's event files."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lowkey.runs.records import Epoch

FOLDER = "tensorboard"


def log_epoch(run: Path, row: Epoch) -> None:
    from torch.utils.tensorboard import SummaryWriter

    # A killed run repeats its epochs since the checkpoint. Purging hides their first entries.
    with SummaryWriter(str(run / FOLDER), purge_step=row["epoch"]) as writer:
        for tag, value in _numbers(row, ""):
            writer.add_scalar(tag, value, row["epoch"])


def _numbers(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, float]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}/")
        elif isinstance(value, int | float) and key != "epoch":
            yield prefix + key, value
