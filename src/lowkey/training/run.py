"""One run, from its config to its finished folder."""

import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import torch

from lowkey.accelerate.lanes import Lane
from lowkey.audit.calibration import calibrated_likelihood
from lowkey.config.schema import Config
from lowkey.config.settings import apply_settings, from_sections
from lowkey.console import note
from lowkey.decay import auto_beta
from lowkey.devices import keeping_freed_memory, pick_device, repeatable_kernels
from lowkey.errors import Interrupted, OutOfMemoryError, UsageError, is_out_of_memory
from lowkey.files import write_bytes, write_json
from lowkey.runs.folder import CONFIG, FORMAT, ORIGIN, SUMMARY, Run, locked, write_config
from lowkey.training.checkpoints import PREVIOUS
from lowkey.training.fitting import fit_epochs, fit_frozen
from lowkey.training.inputs import Inputs, is_tuned_by_trials, needs_float32, new_classifier
from lowkey.training.learner import check_depth
from lowkey.training.loop import Loop
from lowkey.training.results import write_results
from lowkey.training.world import ALONE, World

TUNED_FACTORS = (0.0, 1.0, 3.0)  # of Output Decay's "auto", each a whole training


def train_run(
    config: Config, folder: Path, inputs: Inputs, world: World = ALONE, lane: Lane | None = None
) -> Run:
    """Start the run in `folder`, or go on with it. A finished one is left as it is."""
    lane = lane or Lane()
    with ExitStack() as stack:

        def claim() -> bool:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder))
            return not Run(folder).finished

        if world.by_leader(claim):
            stack.enter_context(torch.inference_mode(False))  # which also turns gradients on
            stack.enter_context(_explained_failures(folder))
            stack.enter_context(repeatable_kernels(pick_device(config.train.device)))
            stack.enter_context(keeping_freed_memory())
            if is_tuned_by_trials(config):
                _tune(config, folder, inputs, world, lane)
            else:
                _train(config, folder, inputs, world, lane)
    return Run(folder)


def stored_config(run: Run) -> Config:
    return apply_settings(Config(), from_sections(run.config))


def _train(config: Config, folder: Path, inputs: Inputs, world: World, lane: Lane) -> None:
    dataset, splits = inputs.dataset(config), inputs.splits(config)
    classifier = new_classifier(config, dataset, splits.train, folder)
    check_depth(classifier.model, config)
    _begin(config, folder, dataset.fingerprint, world)
    fit = None if config.model.mode == "scratch" else fit_frozen(classifier, splits, config)
    if config.model.mode != "head":
        settled = apply_settings(config, {"loss.output_decay": fit.beta} if fit else {})
        if needs_float32(classifier):
            settled = apply_settings(settled, {"train.precision": "float32"})
        world.meet()  # a machine may still be computing features
        fit = fit_epochs(Loop(classifier, splits, settled, folder, world, lane), fit)
    if fit and world.leads:
        write_results(fit, config, inputs.source.name, dataset, splits)
        (folder / PREVIOUS).unlink(missing_ok=True)


def _tune(config: Config, folder: Path, inputs: Inputs, world: World, lane: Lane) -> None:
    """Train with each strength in a folder of its own, and adopt the best on validation."""
    inputs.splits(config)
    dataset = inputs.dataset(config)
    _begin(config, folder, dataset.fingerprint, world)
    runs = []
    for factor in TUNED_FACTORS:
        beta = factor * auto_beta(len(dataset.classes))
        note(f"Trying output decay {beta:g}.")
        trial = apply_settings(config, {"loss.output_decay": beta})
        runs.append(train_run(trial, folder / "tuning" / f"beta-{beta:g}", inputs, world, lane))
    if world.leads:
        best = max(runs, key=_validation_likelihood)
        for path in sorted(best.path.glob("[!.]*"), key=lambda path: path.name == SUMMARY):
            if path.name not in (CONFIG, ORIGIN) and path.suffix != ".pt":
                write_bytes(folder / path.name, path.read_bytes())


def _validation_likelihood(run: Run) -> float:
    val = run.predictions("val")
    assert val is not None
    return calibrated_likelihood(run.calibrated(val.logits), val.labels)


def _begin(config: Config, folder: Path, fingerprint: str, world: World) -> None:
    """Record what the run starts from or, if it has started, check that the data is the same."""
    if world.any(world.by_leader(lambda: fingerprint) != fingerprint):
        raise UsageError("The machines' copies of the data differ in images, labels or classes.")
    world.by_leader(lambda: _record_origin(config, folder, fingerprint, world.size))


def _record_origin(config: Config, folder: Path, fingerprint: str, processes: int) -> None:
    run = Run(folder)
    if run.started:
        if run.fingerprint != fingerprint:
            raise UsageError(
                f"The data has changed since the run in {folder} began: its images, labels or "
                "classes differ. Restore the data, or train a new run."
            )
        return
    versions = {name: version(name) for name in ("lowkey", "torch", "timm", "pillow")}
    origin = {
        "format": FORMAT,
        "fingerprint": fingerprint,
        "versions": {"python": platform.python_version(), **versions},
        "device": str(pick_device(config.train.device)),
        "threads": torch.get_num_threads(),
        "processes": processes,
    }
    write_config(folder, asdict(config))
    write_json(folder / ORIGIN, origin)


@contextmanager
def _explained_failures(folder: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if Run(folder).started:
            raise Interrupted(folder) from None
        raise
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise OutOfMemoryError(
                "Out of memory. Try a smaller --batch-size, --image-size or --model."
            ) from error
        raise
