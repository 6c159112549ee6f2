"""What a study trains: arms by seeds, and the folder in which each run lives."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from lowkey.config.schema import Config
from lowkey.config.settings import Settings, apply_settings, flatten
from lowkey.errors import UsageError
from lowkey.files import write_json
from lowkey.runs.folder import STUDY, Run
from lowkey.runs.records import Versioned, read_record

FORMAT = 1
MAX_RUNS = 10_000
BFLOAT16 = "bfloat16 in place of float32, where the hardware has it"  # as a departure

# A finished run stays the same run when only these change.
INCIDENTAL = ("train.seed", "train.device", "train.checkpoint_seconds", "train.tensorboard")


@dataclass(frozen=True)
class Arm:
    name: str
    group: str  # the table's row; the first arm of a group is its baseline
    candidates: list[Settings]  # whole configs; of several, validation picks one
    published: dict[str, float] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.group}: {self.name}" if self.group else self.name


class Job(NamedTuple):
    label: str
    config: Config
    folder: Path


@dataclass(frozen=True)
class Study:
    name: str
    title: str
    seeds: list[int]
    arms: list[Arm]
    sweep: list[str] = field(default_factory=list)  # the keys to plot along an x axis
    notes: list[str] = field(default_factory=list)
    paper_unit: str = ""  # "error" or "accuracy", in a reproduction
    departures: list[str] = field(default_factory=list)  # from the paper
    jobs: int = 0  # runs at a time; 0 for as many as fill the GPUs

    @property
    def reduced(self) -> str | None:
        """The sentence that every output of a reduced reproduction carries."""
        if not self.departures:
            return None
        if self.departures == [BFLOAT16]:
            return f"One departure from the paper: {BFLOAT16}."
        return f"Reduced scale, not the paper's experiment: {'; '.join(self.departures)}."

    def groups(self) -> dict[str, list[Arm]]:
        groups: dict[str, list[Arm]] = {}
        for arm in self.arms:
            groups.setdefault(arm.group, []).append(arm)
        return groups

    def schedule(self, folder: Path) -> dict[tuple[str, int], Job]:
        """Each distinct run once, by `identify` and seed, in the order of training.

        One data set at a time, then seed by seed: a study cut short still has its pairs, and a
        machine that slows down slows every arm.
        """
        homes = {path.name.rpartition("-")[2]: path for path in sorted(folder.glob("runs/*-*"))}
        by_source: dict[str, dict[str, tuple[str, Config]]] = {}
        for arm in self.arms:
            for settings in arm.candidates:
                key, config = identify(settings), apply_settings(Config(), settings)
                label = f"{arm.label} {describe(settings, differing(arm.candidates))}".strip()
                homes.setdefault(key, folder / "runs" / f"{_slug(arm.label)}-{key}")
                by_source.setdefault(config.data.source, {}).setdefault(key, (label, config))
        return {
            (key, seed): Job(
                f"{label}, seed {seed}",
                apply_settings(config, {"train.seed": seed}),
                homes[key] / f"seed-{seed:d}",
            )
            for configs in by_source.values()
            for seed in self.seeds
            for key, (label, config) in configs.items()
        }

    def save(self, folder: Path) -> None:
        write_json(folder / STUDY, {"format": FORMAT, **asdict(self)})


def load_study(folder: Path) -> Study:
    def parse(path: Path) -> Study:
        stored = read_record(path, Versioned)
        if stored["format"] > FORMAT:
            raise UsageError(
                f"{folder} has study format {stored['format']}, "
                f"and this lowkey reads up to {FORMAT}."
            )
        return msgspec.convert(stored, Study)

    return Run(folder).read(STUDY, parse)


def identify(settings: Settings) -> str:
    """A short name for what a config trains, whichever arm, seed or device asks for it."""
    defaults = flatten(Config())
    # Leaving out defaults keeps the name when a later release adds a setting.
    essential = {
        key: value
        for key, value in flatten(apply_settings(Config(), settings)).items()
        if key not in INCIDENTAL and value != defaults[key]
    }
    text = json.dumps(essential, sort_keys=True)
    return hashlib.blake2b(text.encode(), digest_size=5).hexdigest()


def differing(configs: list[Settings]) -> list[str]:
    """The keys on which `configs` disagree."""
    return [key for key, value in configs[0].items() if any(c[key] != value for c in configs)]


def describe(settings: Settings, keys: list[str]) -> str:
    return " ".join(f"{key}={settings[key]}" for key in keys)


def check_size(runs: int) -> None:
    if runs > MAX_RUNS:
        raise UsageError(f"That is {runs:,} runs, and a study takes at most {MAX_RUNS:,}.")


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:40] or "arm"
