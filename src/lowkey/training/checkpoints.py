"""Checkpoints, and stopping at one when asked to."""

import io
import signal
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from lowkey.console import note
from lowkey.errors import UsageError
from lowkey.files import write_bytes

LATEST, PREVIOUS = "checkpoint.pt", "checkpoint-previous.pt"
_NEXT = ".checkpoint.partial"


def save_checkpoint(folder: Path, state: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch's own writer would hide a full disk behind a RuntimeError
    torch.save(state, buffer)
    write_bytes(folder / _NEXT, buffer.getvalue())
    if (folder / LATEST).exists():
        (folder / LATEST).replace(folder / PREVIOUS)
    (folder / _NEXT).replace(folder / LATEST)


def load_checkpoint(folder: Path) -> dict[str, Any] | None:
    """The newest checkpoint that is whole, or None if the run has written none."""
    paths = [path for name in (LATEST, PREVIOUS) if (path := folder / name).exists()]
    for path in paths:
        content = io.BytesIO(path.read_bytes())  # so that no damage passes for an OSError
        try:
            with zipfile.ZipFile(content) as archive:  # torch.load does not verify the checksums
                if archive.testzip() is None:
                    content.seek(0)
                    state: dict[str, Any] = torch.load(content, "cpu", weights_only=True)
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
