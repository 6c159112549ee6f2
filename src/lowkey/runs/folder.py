"""A run's folder. docs/run-format.md describes each file."""

import csv
import itertools
import json
import os
import tomllib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import filelock
import safetensors
import safetensors.torch
import tomli_w
from torch import Tensor

from lowkey.audit.curve import calibrated, stored_calibration
from lowkey.errors import UsageError, is_out_of_memory, resume_command
from lowkey.files import unescaped, write_bytes, write_text

T = TypeVar("T")

FORMAT = 2
CONFIG = "config.toml"  # written first
ORIGIN = "run.json"  # written once the data is loaded
METRICS = "metrics.jsonl"
WEIGHTS = "model.safetensors"
MODEL = "model.json"
SUSPECTS = "suspects.csv"
SUMMARY = "summary.json"  # written last
REPORT = "report.html"
STUDY = "study.json"  # marks the folder of a study
_LOCK = ".lock"
_DAMAGE = (
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError),
    safetensors.SafetensorError,
)


@dataclass(frozen=True)
class Predictions:
    logits: Tensor  # before the temperature
    labels: Tensor
    names: Sequence[str]

    def save(self, folder: Path, split: str) -> None:
        tensors = {"logits": self.logits.contiguous(), "labels": self.labels.contiguous()}
        names = {"names": json.dumps(list(self.names))}
        write_bytes(folder / _predictions_file(split), safetensors.torch.save(tensors, names))


class Run:
    """Reads a run's folder, finished or not."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser()
        for name in (SUMMARY, ORIGIN):
            if (self.path / name).exists():
                self.read(name, _check_format)

    @property
    def started(self) -> bool:
        return (self.path / ORIGIN).exists()

    @property
    def finished(self) -> bool:
        return (self.path / SUMMARY).exists()

    @property
    def origin(self) -> dict[str, Any]:
        return self.read(ORIGIN, read_json)

    @property
    def fingerprint(self) -> object:
        """Of the data that the run began with."""
        return self.read(ORIGIN, lambda path: read_json(path)["fingerprint"])

    @property
    def summary(self) -> dict[str, Any]:
        self.require_finished()
        return self.read(SUMMARY, read_json)

    @property
    def config(self) -> dict[str, Any]:
        return self.read(CONFIG, lambda path: tomllib.loads(path.read_text("utf-8-sig")))

    @property
    def metrics(self) -> list[dict[str, Any]]:
        if not (self.path / METRICS).exists():
            return []
        return self.read(METRICS, lambda path: [*map(json.loads, path.read_bytes().splitlines())])

    @property
    def suspects(self) -> list[dict[str, str]]:
        def rows(path: Path) -> list[dict[str, str]]:
            with path.open(encoding="utf-8-sig", newline="") as file:
                return [{k: unescaped(v) for k, v in row.items()} for row in csv.DictReader(file)]

        return self.read(SUSPECTS, rows)

    def require_finished(self) -> None:
        if not self.finished and (self.path / STUDY).exists():
            raise UsageError(f"{self.path} is a study. Name one of its runs/ARM/seed-N.")
        if not self.finished and (self.path / CONFIG).exists():
            command = resume_command(self.path)
            raise UsageError(f"{self.path} has not finished. To finish it: {command}")
        if not self.finished:
            raise UsageError(f"{self.path} is not the folder of a run: it has no {SUMMARY}.")

    def predictions(self, split: str) -> Predictions | None:
        name = _predictions_file(split)
        return self.read(name, _read_predictions) if (self.path / name).exists() else None

    def calibrated(self, logits: Tensor) -> Tensor:
        return calibrated(logits, *stored_calibration(self.summary))

    def read(self, name: str, parse: Callable[[Path], T]) -> T:
        """`parse` of one of the run's files, with a plain message if it is missing or damaged."""
        if not (self.path / name).is_file():
            raise UsageError(f"{self.path} is not the folder of a whole run: it has no {name}.")
        with naming_damage(self.path / name):
            return parse(self.path / name)


@contextmanager
def naming_damage(*paths: Path) -> Iterator[None]:
    """Around code that relies on what lowkey stored in these files or folders."""
    try:
        yield
    except _DAMAGE as error:
        if isinstance(error, UsageError) or is_out_of_memory(error):
            raise
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"{' or '.join(map(str, paths))} is damaged: {cause}") from error


def read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes()))


def write_config(folder: Path, config: dict[str, Any]) -> None:
    # TOML cannot spell a path that is not Unicode. Such data has to be named again to resume.
    write_bytes(folder / CONFIG, tomli_w.dumps(config).encode(errors="replace"))


def write_metrics(folder: Path, metrics: list[dict[str, Any]]) -> None:
    write_text(folder / METRICS, "".join(json.dumps(row) + "\n" for row in metrics))


def new_folder(name: str, out: os.PathLike[str] | str | None = None) -> Path:
    """Make `out`, or else the first free `runs/NAME-N`. A folder that holds anything is refused."""
    if out is None:
        for number in itertools.count(1):
            if not (folder := Path("runs") / f"{name}-{number}").exists():
                folder.parent.mkdir(exist_ok=True)
                try:
                    folder.mkdir()
                    return folder
                except FileExistsError:  # another process was quicker
                    continue
    assert out is not None
    folder = Path(out).expanduser()
    if folder.is_file() or any(not path.name.startswith(".") for path in folder.glob("*")):
        advice = "Choose another --out"
        if (folder / CONFIG).exists() and not (folder / SUMMARY).exists():
            advice += f", or finish the run there with: {resume_command(folder)}"
        else:
            advice += "."
        raise UsageError(f"{folder} exists already, and lowkey never overwrites. {advice}")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def discard_if_idle(folder: Path) -> None:
    """Undo `new_folder` for a run that was refused with nothing to resume, so it can be retried."""
    with suppress(UsageError, OSError):  # it is another process's, or holds the user's hidden files
        with locked(folder):
            inside = [p for top in folder.glob("[!.]*") for p in (top, *top.rglob("*"))]
            if any(path.is_file() and path.name not in (CONFIG, ORIGIN, _LOCK) for path in inside):
                return
            for path in sorted(inside, reverse=True):
                (path.rmdir if path.is_dir() else path.unlink)()
        (folder / _LOCK).unlink(missing_ok=True)
        folder.rmdir()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only writer of `folder`. The system frees the lock of a process that is killed."""
    lock = filelock.FileLock(folder / _LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UsageError(f"Another process is writing to {folder}.") from None
    try:
        for leftover in folder.glob(".*.partial"):
            leftover.unlink()
        yield
    finally:
        lock.release()


def _check_format(path: Path) -> None:
    if (version := read_json(path)["format"]) not in range(1, FORMAT + 1):
        raise UsageError(
            f"{path.parent} has run format {version}, and this lowkey reads up to {FORMAT}. "
            "A newer format needs a newer lowkey."
        )


def _predictions_file(split: str) -> str:
    return f"predictions-{split}.safetensors"


def _read_predictions(path: Path) -> Predictions:
    with safetensors.safe_open(path, "pt") as file:
        names = json.loads(file.metadata()["names"])
        return Predictions(file.get_tensor("logits"), file.get_tensor("labels"), names)
