"""Carrying a study out: train what is missing, then write the results and the page."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lowkey import console
from lowkey.config.schema import Config
from lowkey.config.settings import apply_settings, stored_config
from lowkey.devices import pick_device
from lowkey.errors import Interrupted, UsageError, resume_command
from lowkey.models.custom import is_custom, name_factories
from lowkey.report.page import write_report
from lowkey.runs.folder import STUDY, Run, locked, new_folder
from lowkey.studies.cluster import train_on_cluster
from lowkey.studies.outputs import save_results, show_results
from lowkey.studies.plan import Job, Study, load_study
from lowkey.studies.processes import local_slots, train_here, train_in_processes
from lowkey.studies.results import collect
from lowkey.studies.workers import Outcomes, Worker
from lowkey.training.origin import what_changed
from lowkey.training.plan import Plan, resolve


@dataclass(frozen=True)
class FinishedStudy:
    path: Path
    results: dict[str, Any] = field(repr=False)  # what results.json holds
    succeeded: bool  # whether no run failed


def run_study(
    study: Study,
    out: Path | None = None,
    *,
    ray: str = "",
    worker: Worker | None = None,
) -> FinishedStudy:
    """Start the study, or extend the one in `out`."""
    worker, out = worker or Worker(), out and out.expanduser()
    continuing = out is not None and (out / STUDY).exists()
    if out and continuing and (name := load_study(out).name) != study.name:
        raise UsageError(f"{out} holds another study, {name}. Choose another --out.")
    if not ray:  # a cluster's machines may have a device that this one lacks
        pick_device(study.arms[0].candidates[0]["train.device"])
    _check_held_out(study, worker)
    folder = out if out and continuing else new_folder(study.name, out)
    with locked(folder):
        _check_unchanged(study, folder, worker)
        study.save(folder)
        jobs = list(study.schedule(folder).values())
        missing = [job for job in jobs if not Run(job.folder).finished]
        console.note(f"{folder}: {len(jobs)} runs, {len(missing)} of them still to train.")
        try:
            problems, succeeded = _train(missing, _spread(missing, study, folder, ray, worker))
            results = collect(study, folder, problems)
            save_results(results, folder)
            show_results(results)
            page = write_report([folder])
        except KeyboardInterrupt:  # what resumes is the study, not its current run
            raise Interrupted(folder) from None
    succeeded &= any(arm["runs"] for arm in results["arms"])
    console.say(f"\nTables: {folder / 'results'}.csv, .md, .tex and .json\nReport: {page}")
    if not succeeded:
        console.note(f"Some runs failed. To try them again: {resume_command(folder)}")
    return FinishedStudy(folder, results, succeeded)


def resume_study(path: Path, models: Sequence[str] = ()) -> bool:
    """Train the unfinished and failed runs on this machine. Returns whether none failed."""
    factories = {name: f for model in models for name, f in name_factories(model)[1].items()}
    return run_study(load_study(path), path, worker=Worker(factories)).succeeded


def _check_held_out(study: Study, worker: Worker) -> None:
    """Refuse, before anything trains, data that leaves nothing to compare on."""
    for arm in study.arms:
        for settings in arm.candidates:
            config = apply_settings(Config(), settings)
            inputs = worker.inputs(config.data)
            if "test" in inputs.dataset(config).splits and len(arm.candidates) == 1:
                continue
            if config.model.mode == "head" or _plan(config, worker).splits.val:
                continue
            advice = "set data.validation"
            if config.data.validation:
                advice = "raise data.validation, or add images"
            if len(arm.candidates) > 1:
                raise UsageError(f"{arm.label} is chosen on validation: {advice}.")
            raise UsageError(f"{arm.label} has no held-out images: {advice}, or add a test split.")


def _check_unchanged(study: Study, folder: Path, worker: Worker) -> None:
    """Runs on other images, or of another network, would not be paired with those in `folder`."""
    candidates = [settings for arm in study.arms for settings in arm.candidates]
    sources = {settings["data.source"] for settings in candidates}
    names = {settings["model.name"] for settings in candidates}
    checked = set()
    for run in map(Run, folder.glob("runs/*/seed-*/")):
        if not run.started or (config := stored_config(run)).data.source not in sources:
            continue
        origin = run.path.parent, run.origin["fingerprint"], run.origin.get("start")
        if origin in checked or (is_custom(config.model.name) and config.model.name not in names):
            continue
        checked.add(origin)
        if changed := what_changed(run, _plan(config, worker)):
            raise UsageError(
                f"{changed} has changed since {run.path} began. "
                "Restore it, or choose another --out."
            )


def _plan(config: Config, worker: Worker) -> Plan:
    """For a look at its data. The run's own device may be on another machine."""
    here = apply_settings(config, {"train.device": "cpu", "train.precision": "float32"})
    return resolve(here, worker.inputs(config.data), Path())


def _spread(jobs: Sequence[Job], study: Study, folder: Path, ray: str, worker: Worker) -> Outcomes:
    if not jobs:
        return
    device = jobs[0].config.train.device
    if ray:
        if not jobs[0].config.data.source:
            raise UsageError("A cluster cannot read data in memory. Save it to a shared folder.")
        yield from train_on_cluster(jobs, folder, ray, device, study.jobs or 1, worker.factories)
    elif len(slots := local_slots(device, study.jobs, jobs)) > 1 and _can_travel(jobs, worker):
        worker.loaded.clear()  # the processes map the same cache; this one needs it no more
        yield from train_in_processes(jobs, slots, worker.factories)
    else:
        yield from train_here(jobs, slots[0], worker)


def _can_travel(jobs: Sequence[Job], worker: Worker) -> bool:
    """Whether another process can open the data and import the factories."""
    homes = [name.partition(":") for name in worker.factories]
    is_local = any(module == "__main__" or "<" in function for module, _, function in homes)
    if is_local or not jobs[0].config.data.source:
        console.note("One process trains all the runs, since no other can reach the data or model.")
        return False
    return True


def _train(jobs: Sequence[Job], outcomes: Outcomes) -> tuple[list[str], bool]:
    """A sentence for each run that did not finish, and whether none of those is a failure."""
    problems, succeeded = [], True
    with closing(outcomes):
        for number, (job, failure) in enumerate(outcomes, 1):
            status = f"Finished {job.label}"
            if failure:
                status = f"{'Left out' if failure.inapplicable else 'Failed:'} {job.label}"
                status += f": {failure.reason}"
                problems.append(status)
                succeeded &= failure.inapplicable
            console.note(f"[{number}/{len(jobs)}] {status}")
    return problems, succeeded
