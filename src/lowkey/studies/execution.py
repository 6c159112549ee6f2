"""Carrying a study out: train what is missing, then write the results and the page."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from lowkey import console
from lowkey.config.schema import Config
from lowkey.config.settings import apply_settings
from lowkey.errors import Interrupted, UsageError, resume_command
from lowkey.report.page import write_report
from lowkey.runs.folder import STUDY, Run, locked, new_folder
from lowkey.studies.cluster import train_on_cluster
from lowkey.studies.outputs import save_results, show_results
from lowkey.studies.plan import Job, Study, load_study
from lowkey.studies.processes import local_slots, train_here, train_in_processes
from lowkey.studies.results import collect
from lowkey.studies.workers import Outcomes, Worker
from lowkey.training.run import stored_config


def run_study(
    study: Study,
    out: Path | None = None,
    *,
    ray: str = "",
    worker: Worker | None = None,
) -> bool:
    """Start the study, or extend the one in `out`. Returns whether no run failed."""
    worker, out = worker or Worker(), out and out.expanduser()
    continuing = out is not None and (out / STUDY).exists()
    if out and continuing and (name := load_study(out).name) != study.name:
        raise UsageError(f"{out} holds another study, {name}. Choose another --out.")
    _check_held_out(study, worker)
    folder = out if out and continuing else new_folder(study.name, out)
    with locked(folder):
        _check_data_unchanged(study, folder, worker)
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
    return succeeded


def resume_study(path: Path) -> bool:
    """Train the unfinished and failed runs on this machine. Returns whether none failed."""
    return run_study(load_study(path), path)


def _check_held_out(study: Study, worker: Worker) -> None:
    """Refuse, before anything trains, data that leaves nothing to compare on."""
    for arm in study.arms:
        for settings in arm.candidates:
            config = apply_settings(Config(), settings)
            inputs = worker.inputs(config.data)
            if "test" in inputs.dataset(config).splits and len(arm.candidates) == 1:
                continue
            if config.model.mode == "head" or inputs.splits(config).val:
                continue
            advice = "set data.validation"
            if config.data.validation:
                advice = "raise data.validation, or add images"
            if len(arm.candidates) > 1:
                raise UsageError(f"{arm.label} is chosen on validation: {advice}.")
            raise UsageError(f"{arm.label} has no held-out images: {advice}, or add a test split.")


def _check_data_unchanged(study: Study, folder: Path, worker: Worker) -> None:
    """Runs on other images would not be paired with those in `folder`."""
    sources = {settings["data.source"] for arm in study.arms for settings in arm.candidates}
    for run in map(Run, folder.glob("runs/*/seed-*/")):
        if not run.started or (config := stored_config(run)).data.source not in sources:
            continue
        if run.fingerprint != worker.inputs(config.data).dataset(config).fingerprint:
            raise UsageError(
                f"{config.data.source} has changed since {run.path} began. "
                "Restore the data, or choose another --out."
            )


def _spread(jobs: Sequence[Job], study: Study, folder: Path, ray: str, worker: Worker) -> Outcomes:
    if not jobs:
        return
    device = jobs[0].config.train.device
    if ray:
        yield from train_on_cluster(jobs, folder, ray, device, study.jobs or 1)
    elif len(slots := local_slots(device, study.jobs, jobs)) > 1:
        worker.loaded.clear()  # the processes map the same cache; this one needs it no more
        yield from train_in_processes(jobs, slots)
    else:
        yield from train_here(jobs, slots[0], worker)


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
