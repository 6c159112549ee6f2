"""Run and study folders, read into what the figures draw."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from lowkey.audit.metrics import Outcomes, outcomes
from lowkey.config.settings import stored_config
from lowkey.diagnostics.outputs import output_statistics
from lowkey.errors import UsageError, quoted, resume_command
from lowkey.report.canvas import COLOURS, Legend, series
from lowkey.report.privacy import from_home, without_folders
from lowkey.runs import review
from lowkey.runs.exhibits import load_exhibits
from lowkey.runs.folder import STUDY, Run
from lowkey.runs.records import StudyResults

MAX_OVERLAID = len(COLOURS)
NO_HELD_OUT = "No images were held out."
SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}


@dataclass(frozen=True)
class HeldOut:
    """The test split, or else the validation split."""

    split: str
    names: list[str]
    labels: Tensor
    raw: Outcomes
    scaled: Outcomes  # calibrated, as `predict` answers
    mean_abs_output: float

    @property
    def name(self) -> str:
        return SPLIT_NAMES[self.split]

    def confusions(self) -> list[tuple[tuple[int, int], int]]:
        """Each mistaken (label, prediction) with its count, commonest first."""
        pairs = zip(self.labels.tolist(), self.scaled.predicted.tolist(), strict=True)
        return Counter(pair for pair in pairs if pair[0] != pair[1]).most_common()


class ShownRun:
    """A finished run, with its name and its colour on the page."""

    def __init__(self, path: Path, label: str, index: int, alone: bool) -> None:
        self.run = Run(path)
        self.label, self.index, self.alone = label, index, alone
        self.style = series(index)
        self.summary, self.config = self.run.summary, stored_config(self.run)
        self.epochs: Sequence[Mapping[str, Any]] = self.run.metrics
        self.classes: list[str] = self.summary["classes"]
        self.exhibits: Mapping[str, Any] = load_exhibits(path)

    @cached_property
    def held_out(self) -> HeldOut | None:
        return self._scored("test") or self.validation

    @cached_property
    def validation(self) -> HeldOut | None:
        return self._scored("val")

    def _scored(self, split: str) -> HeldOut | None:
        found = self.run.predictions(split)
        if found is None or not len(found.labels):
            return None
        logits, labels = found.logits, found.labels
        size = output_statistics(logits, labels)["mean_abs_output"]
        scaled = outcomes(logits, labels, calibrate=self.run.calibrated)
        return HeldOut(split, list(found.names), labels, outcomes(logits, labels), scaled, size)

    @property
    def can_review(self) -> bool:
        return (self.run.path / review.FILE).exists()

    def command(self, template: str) -> str:
        """A command, with {run}, {data} and {columns} filled in. It gives no folder away."""

        def shown(place: str, otherwise: str) -> str:
            path, here = Path(place), Path.cwd()
            if path.is_absolute():
                place = str(path.relative_to(here)) if path.is_relative_to(here) else ""
            return quoted(f"./{place}" if place.startswith("-") else place) if place else otherwise

        run, data = str(self.run.path.resolve()), self.config.data.source
        named = self.config.data.columns.items()
        columns = "".join(f" --{key.replace('_', '-')}={quoted(v)}" for key, v in named if v)
        filled = template.format(run=shown(run, "RUN"), data=shown(data, "DATA"), columns=columns)
        return f"lowkey {filled}"

    def titled(self, title: str) -> str:
        return title if self.alone else f"{title}: {self.label}"

    def named(self, name: str) -> str:
        return name if self.alone else f"{name}-{self.index + 1}"


@dataclass(frozen=True)
class Study:
    label: str
    results: dict[str, Any]


def read_folders(paths: Sequence[Path]) -> tuple[list[Study], list[ShownRun], int]:
    """The studies, the runs to overlay, and how many more runs there was no colour for.

    The first run of each arm stands for the arm.
    """
    if not paths:
        raise UsageError("Name at least one run or study folder.")
    paths = list({path.resolve(): path for path in paths}.values())
    studies: list[Study] = []
    runs: dict[Path, str] = {}
    for path, label in zip(paths, _distinct_names(paths), strict=True):
        if not path.is_dir():
            raise UsageError(f"{path} is not a folder. Name the folder of a run or a study.")
        if not (path / STUDY).exists():
            runs[path] = label
            continue
        if not (path / "results.json").exists():
            raise UsageError(f"{path} has not finished. To finish it: {resume_command(path)}")
        studies.append(
            Study(label, without_folders(Run(path).record("results.json", StudyResults)))
        )
        prefix = f"{label}: " if len(paths) > 1 else ""
        arms = [arm for arm in studies[-1].results["arms"] if arm["runs"]]
        for arm in arms:  # groups may share a baseline's runs
            runs.setdefault(path / arm["runs"][0], prefix + arm_label(arm))
    shown_runs = [
        ShownRun(*run, index, len(runs) == 1)
        for index, run in enumerate([*runs.items()][:MAX_OVERLAID])
    ]
    return studies, shown_runs, len(runs) - len(shown_runs)


def arm_label(arm: dict[str, Any]) -> str:
    name, group = str(arm["name"]), str(arm.get("group", ""))
    return name if group in name else f"{group}, {name}"


def _distinct_names(paths: Sequence[Path]) -> list[str]:
    """The folders' names, with as many parents as it takes to tell them apart."""
    parts = [Path(from_home(str(path.resolve()))).parts for path in paths]
    depth = 1
    while len({each[-depth:] for each in parts}) < len(parts):
        depth += 1
    return ["/".join(each[-depth:]) for each in parts]


def legend_of(shown_runs: Sequence[ShownRun]) -> Legend:
    return [(shown_run.label, shown_run.style) for shown_run in shown_runs if not shown_run.alone]


def scored(shown_runs: Sequence[ShownRun]) -> list[tuple[ShownRun, HeldOut]]:
    return [(shown_run, shown_run.held_out) for shown_run in shown_runs if shown_run.held_out]
