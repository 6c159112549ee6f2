"""Training one run of a study, wherever it was sent."""

import gc
import json
import platform
import traceback
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch

from lowkey.accelerate.lanes import Lane
from lowkey.config.schema import Config, DataConfig
from lowkey.config.settings import Settings, apply_settings
from lowkey.data.sources import Source, open_source
from lowkey.errors import InapplicableError, OutOfMemoryError, UsageError
from lowkey.files import write_json, write_text
from lowkey.studies.plan import Job
from lowkey.training.inputs import Inputs
from lowkey.training.run import train_run


class Slot(NamedTuple):
    """The share of a machine that one process trains on."""

    device: str
    threads: int
    shared: bool  # other runs use the same processor meanwhile
    lanes: int = 1  # the most runs that take turns in the process


class Failure(NamedTuple):
    reason: str
    inapplicable: bool = False  # the arm cannot act, which only building its model showed
    out_of_memory: bool = False


Outcomes = Generator[tuple[Job, Failure | None], None, None]


@dataclass
class Worker:
    """Keeps the data that it has loaded from one run to the next."""

    loaded: dict[tuple[str, str, str], Inputs] = field(default_factory=dict)

    def open(self, data: str | None, settings: Settings) -> Source:
        """Open `data` for planning, and keep it for the runs."""
        if data is None:
            data = settings.get("data.source") or "sample"
        return self.inputs(apply_settings(Config(), settings | {"data.source": data}).data).source

    def inputs(self, data: DataConfig) -> Inputs:
        columns = data.path_column, data.label_column
        if inputs := self.loaded.get((data.source, *columns)):
            return inputs
        source = open_source(data.source, path_column=columns[0], label_column=columns[1])
        return self.loaded.setdefault((source.location, *columns), Inputs(source))

    def attempt(self, job: Job, slot: Slot, lane: Lane | None = None) -> Failure | None:
        """Start or resume a run. Only an interruption is raised."""
        log = job.folder.with_suffix(".error.txt")
        try:
            torch.set_num_threads(slot.threads)
            _record_placement(job.folder, slot)
            config = apply_settings(job.config, {"train.device": slot.device})
            train_run(config, job.folder, self.inputs(config.data), lane=lane)
        except (UsageError, OSError) as error:
            inapplicable = isinstance(error, InapplicableError)
            return Failure(str(error), inapplicable, isinstance(error, OutOfMemoryError))
        except Exception as error:
            write_text(log, traceback.format_exc())
            return Failure(f"{type(error).__name__}: {error} (the traceback is in {log.name})")
        finally:
            gc.collect(1)  # the run's cycles, which may hold its model; the command collects seldom
        log.unlink(missing_ok=True)
        return None


def placements(run: Path) -> list[dict[str, object]]:
    """Where a run trained, which decides whether its time can be compared: an entry a start."""
    path = run.with_suffix(".placements.json")
    entries = json.loads(path.read_bytes()) if path.exists() else []
    return [{key: entry[key] for key in ("hardware", "shared")} for entry in entries]


def _record_placement(run: Path, slot: Slot) -> None:
    on_gpu = slot.device.startswith("cuda")
    processor = torch.cuda.get_device_name(slot.device) if on_gpu else slot.device
    hardware = f"{platform.node()}, {processor}, {slot.threads} threads"
    # A run that left nothing starts again, so its earlier starts took none of its time.
    earlier = placements(run) if any(run.glob("[!.]*")) else []
    run.parent.mkdir(parents=True, exist_ok=True)
    entry = {"hardware": hardware, "shared": slot.shared}
    write_json(run.with_suffix(".placements.json"), [*earlier, entry])
