"""Spreading a study's runs over a Ray cluster whose machines share the study's folder."""

import platform
import signal
import uuid
from collections.abc import Sequence
from pathlib import Path

from lowkey import console
from lowkey.errors import UsageError, require_extra
from lowkey.models.custom import Factory
from lowkey.studies.plan import Job
from lowkey.studies.workers import Failure, Outcomes, Slot, Worker

SAVING_SECONDS = 30

_worker = Worker()  # without GPUs Ray reuses its processes, so each loads the data once


def train_on_cluster(
    jobs: Sequence[Job],
    folder: Path,
    address: str,
    device: str,
    at_once: int,
    factories: dict[str, Factory],
) -> Outcomes:
    """`at_once` runs on each GPU, or on each machine of a cluster without GPUs."""
    ray = require_extra("ray", "ray")
    if address == "local":
        raise UsageError("--ray joins a running cluster. On this machine alone, use --jobs.")
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, log_to_driver=False, logging_level="error")
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise UsageError(f"Cannot join the Ray cluster at {address}: {error}") from error
    signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own would exit without a word
    # Only a machine that shares the folder can see this file.
    token = folder.resolve() / f".ray-{uuid.uuid4().hex}"
    pending = {}
    try:
        token.touch()
        slot, demand = divide([n["Resources"] for n in ray.nodes() if n["Alive"]], device, at_once)
        # A process keeps the first GPU that it used, whichever Ray gives its next run.
        calls = 1 if demand["num_gpus"] else 0
        task = ray.remote(max_calls=calls, max_retries=0, **demand)(attempt)
        pending = {
            task.remote(job._replace(folder=job.folder.resolve()), slot, token, factories): job
            for job in jobs
        }
        while pending:
            (done,), _ = ray.wait(list(pending))
            try:
                failure = ray.get(done)
            except ray.exceptions.RayError as error:
                failure = Failure(f"Ray lost it: {error}")
            yield pending.pop(done), failure
    finally:
        for reference in reversed(pending):  # the queue first, so that nothing new starts
            ray.cancel(reference)  # a run that is training saves first
        ray.wait(list(pending), num_returns=len(pending), timeout=SAVING_SECONDS)
        token.unlink(missing_ok=True)
        ray.shutdown()


def divide(
    machines: Sequence[dict[str, float]], device: str, at_once: int
) -> tuple[Slot, dict[str, float]]:
    """A run's slot and what it asks of Ray, such that the smallest machine can take it."""
    on_gpu = device != "cpu" and any(machine.get("GPU") for machine in machines)
    if device not in ("auto", "cpu") and not (device == "cuda" and on_gpu):
        raise UsageError(f"Ray cannot give a run the device {device!r} on this cluster.")
    cores = [
        machine["CPU"] / (machine["GPU"] if on_gpu else 1)
        for machine in machines
        if machine.get("CPU") and (machine.get("GPU") or not on_gpu)
    ]
    if not cores:
        raise UsageError("No machine of the Ray cluster has cores to train on.")
    threads = max(1, int(min(cores) / at_once))
    shared = at_once > 1 or (not on_gpu and max(cores) >= 2 * threads)
    demand = {"num_cpus": threads, "num_gpus": 1 / at_once if on_gpu else 0}
    return Slot("cuda" if on_gpu else "cpu", threads, shared), demand


def attempt(job: Job, slot: Slot, token: Path, factories: dict[str, Factory]) -> Failure | None:
    if not token.exists():
        return Failure(
            f"The machine {platform.node()} does not share {token.parent}. "
            "Give --out a folder that every machine of the cluster sees at the same path."
        )
    console.stderr.quiet = True
    _worker.factories.update(factories)
    return _worker.attempt(job, slot)
