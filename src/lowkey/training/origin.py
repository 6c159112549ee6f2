"""Recording what a run starts from, and holding it to that when it goes on."""

import platform
from importlib.metadata import version
from typing import Any

import torch

from lowkey.errors import UsageError
from lowkey.files import write_json
from lowkey.runs.folder import FORMAT, ORIGIN, Run, write_config
from lowkey.runs.records import Origin
from lowkey.training.plan import Plan
from lowkey.training.world import World


def begin(plan: Plan, config: dict[str, Any], world: World) -> None:
    fingerprint = plan.dataset.fingerprint
    if world.any(world.by_leader(lambda: fingerprint) != fingerprint):
        raise UsageError("The machines' copies of the data differ in images, labels or classes.")
    world.by_leader(lambda: _record(plan, config, world.size))


def what_changed(run: Run, plan: Plan) -> str | None:
    """What differs from the start of `run` that its settings do not show, if anything."""
    origin = run.origin
    if origin["fingerprint"] != plan.dataset.fingerprint:
        return "The data"
    if origin.get("corrections", "") != plan.corrections.digest:
        return "The file of corrections"
    if origin.get("start", "") != plan.start:
        return "The network, or the run that --init names," if plan.earlier else "The network"
    return None


def _record(plan: Plan, config: dict[str, Any], processes: int) -> None:
    run = Run(plan.folder)
    if run.started:
        if changed := what_changed(run, plan):
            raise UsageError(
                f"{changed} has changed since the run in {plan.folder} began. "
                "Restore it, or train a new run."
            )
        return
    versions = {name: version(name) for name in ("lowkey", "torch", "timm", "pillow")}
    origin = Origin(
        format=FORMAT,
        fingerprint=plan.dataset.fingerprint,
        corrections=plan.corrections.digest,
        start=plan.start,
        versions={"python": platform.python_version(), **versions},
        device=str(plan.training.device),
        threads=torch.get_num_threads(),
        processes=processes,
    )
    write_config(plan.folder, config)
    write_json(plan.folder / ORIGIN, origin)
