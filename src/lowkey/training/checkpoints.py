"""Checkpoints, and stopping at one when asked to."""

import io
import signal
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lowkey.console import note
from lowkey.errors import UsageError
from lowkey.files import write_bytes
from lowkey.runs.folder import FORMAT

LATEST, PREVIOUS = "checkpoint.pt", "checkpoint-previous.pt"
_NEXT = ".checkpoint.partial"
# Settings that may differ when a run goes on: they say where things are, not what is trained.
_MOVABLE = (
    *("data.source", "data.path_column", "data.label_column", "model.weights", "model.init"),
    *("train.device", "train.precision", "train.step", "train.checkpoint_seconds"),
    *("train.tensorboard", "data.corrections"),
)


class Checkpoint(NamedTuple):
    learner: dict[str, Any]  # steps_taken, model, criterion, moments and depth
    tally: dict[str, Any]  # pending, sums, outputs and dynamics
    history: dict[str, Any]  # the fields of `loop.History`


def save_checkpoint(folder: Path, state: Checkpoint) -> None:
    buffer = io.BytesIO()  # torch's own writer would hide a full disk behind a RuntimeError
    torch.save({"format": FORMAT, **state._asdict()}, buffer)
    write_bytes(folder / _NEXT, buffer.getvalue())
    if (folder / LATEST).exists():
        (folder / LATEST).replace(folder / PREVIOUS)
    (folder / _NEXT).replace(folder / LATEST)


def load_checkpoint(folder: Path) -> Checkpoint | None:
    """The newest checkpoint that is whole, or None if the run has written none."""
    paths = [path for name in (LATEST, PREVIOUS) if (path := folder / name).exists()]
    for path in paths:
        content = io.BytesIO(path.read_bytes())  # so that no damage passes for an OSError
        try:
            with zipfile.ZipFile(content) as archive:  # torch.load does not verify the checksums
                if archive.testzip() is None:
                    content.seek(0)
                    state = _upgraded(torch.load(content, "cpu", weights_only=True))
                    if path != paths[0]:
                        note(f"{paths[0]} is damaged. Going on from the checkpoint before it.")
                        paths[0].unlink()
                    return state
        except Exception:  # zipfile, its codecs and pickle raise errors of many kinds
            continue
    if paths:
        raise UsageError(
            f"The checkpoints in {folder} are damaged. Restore a copy, or delete "
            f"{' and '.join(path.name for path in paths)} to train this run from its start."
        )
    return None


def _upgraded(stored: dict[str, Any]) -> Checkpoint:
    """Formats 1 and 2 have no number, keep the learner's parts in a list, and use private names."""
    if stored.pop("format", None) is None:
        model, criterion, *others = stored["learner"].pop("parts")
        stored["learner"] |= {
            "model": model,
            "criterion": criterion,
            "moments": [part["state"] for part in others if "param_groups" in part],
            "depth": next((part for part in others if "param_groups" not in part), None),
        }
        outputs = stored["tally"]["outputs"]
        stored["tally"]["outputs"] = {"sums": outputs["_sums"], "count": outputs["_count"]}
        stored["tally"]["dynamics"] = {}  # they kept only margins, so the record starts anew
    return Checkpoint(**stored)


def check_settings(folder: Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    for key, value in before.items():
        # A head chooses the strength again, and formats 1 and 2 stored its choice here.
        is_heads = key == "loss.output_decay" and now["model.mode"] == "finetune"
        if key not in _MOVABLE and not is_heads and now[key] != value:
            raise UsageError(
                f"The run in {folder} began with {key}={value}, and cannot go on with {now[key]}. "
                "Restore its config.toml, or give that to a new run as --recipe."
            )


@contextmanager
def stop_requests(received: list[int]) -> Iterator[None]:
    """Collect SIGINT and SIGTERM in `received`, since they would otherwise strike mid-step."""
    numbers = (signal.SIGINT, signal.SIGTERM)
    is_main = threading.current_thread() is threading.main_thread()  # no other may set handlers
    before = {n: signal.signal(n, lambda n, _: received.append(n)) for n in numbers if is_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
