"""What the commands do, as functions."""

import os
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lowkey import console
from lowkey.config.recipes import choose_config, describe, recipe_name
from lowkey.config.schema import Config
from lowkey.config.settings import apply_settings, read_recipe, stored_config, to_settings
from lowkey.data.sources import Source, open_source
from lowkey.devices import own_precision, pick_device
from lowkey.errors import Interrupted, UsageError, resume_command
from lowkey.models.custom import Factory, factory_for, is_custom, name_factories
from lowkey.report.page import write_report
from lowkey.runs.classifier import Classifier, load
from lowkey.runs.folder import (
    REPORT,
    Run,
    check_unused,
    discard_if_idle,
    locked,
    new_folder,
    write_config,
)
from lowkey.runs.records import Epoch
from lowkey.training.choice import choose_recipe
from lowkey.training.context import Context
from lowkey.training.inputs import Inputs
from lowkey.training.run import train_run
from lowkey.training.world import join_world

PathLike = str | os.PathLike[str]


@own_precision()
def train(
    data: object = None,
    *,
    out: PathLike | None = None,
    recipe: PathLike | None = None,
    model: str | Factory | None = None,
    on_epoch: Callable[[Epoch], object] | None = None,
    **flags: Any,
) -> Classifier:
    """Train a classifier as `lowkey train` does, with its flags as keywords.

    `data` is a path, a data set's name, `(images, labels)`, a torch `Dataset`, or a dict of those
    by split; by default the embedded sample. `model` is a name, or a function that builds your own
    network for a number of classes. `on_epoch` gets each epoch's line of `metrics.jsonl`. `set`
    takes `{"section.key": value}`.
    """
    with join_world() as world:
        context = Context(world, on_epoch=on_epoch)
        folder, config = start_run(data, out, recipe, {"model": model, **flags}, context)
    return load(folder, config.train.device, model if is_custom(config.model.name) else None)


@own_precision()
def resume(
    path: PathLike,
    data: object = None,
    device: str | None = None,
    *,
    model: str | Factory | None = None,
    on_epoch: Callable[[Epoch], object] | None = None,
) -> Classifier:
    """Finish an interrupted run. It needs `data` only if that has moved or was in memory."""
    with join_world() as world:
        resume_run(Path(path).expanduser(), data, device, model, Context(world, on_epoch=on_epoch))
    return load(Path(path), device or "auto", model)


def start_run(
    data: object,
    out: PathLike | None,
    recipe: PathLike | None,
    flags: dict[str, Any],
    context: Context,
) -> tuple[Path, Config]:
    name, factories = name_factories(flags.get("model"))
    settings, world = to_settings(flags | {"model": name}), context.world
    given = (read_recipe(recipe) if recipe else {}) | settings
    source = _open(data, apply_settings(Config(), given))
    config, reason = choose_config(source, recipe, settings), ""
    pick_device(config.train.device)
    if out:  # before any trial takes time
        world.by_leader(lambda: check_unused(Path(out).expanduser()))
    if not recipe:
        with console.recording_warnings() as heard:
            recipe, reason = world.by_leader(lambda: choose_recipe(source, settings))
        source = replace(source, warnings=[*source.warnings, *heard]) if heard else source
        config = choose_config(source, recipe, settings)

    def claim_folder() -> Path:
        folder = new_folder(source.name, out)
        with locked(folder):
            write_config(folder, asdict(config))  # decoding may be long, and is resumable too
        return folder

    folder = world.by_leader(claim_folder)
    chosen = f"Recipe {recipe_name(source, recipe, given)}"
    if reason:
        console.note(reason)
    console.note(f"{'Going on' if config.model.init else chosen}: {describe(config)}.")
    try:
        _finish(config, folder, Inputs(source, factories, reason), context)
    except UsageError:
        if world.leads:
            discard_if_idle(folder)
        raise
    return folder, config


def resume_run(
    folder: Path, data: object, device: str | None, model: str | Factory | None, context: Context
) -> None:
    world = context.world
    if world.by_leader(lambda: Run(folder).finished):
        console.note(f"{folder} has finished already.")
        world.by_leader(lambda: (folder / REPORT).exists() or write_report([folder]))
        return
    config = apply_settings(world.by_leader(lambda: stored_config(Run(folder))), {"device": device})
    place = config.data.source
    if data is None and not place:
        raise UsageError("This run's data was in memory. Use lowkey.resume(path, data) in Python.")
    if data is None and Path(place).is_absolute() and not Path(place).exists():
        raise UsageError(
            f"The run's data is no longer at {place}. "
            f"Say where it is: {resume_command(folder)} --data DATA"
        )
    inputs = Inputs(_open(data, config), factory_for(config.model.name, model))
    _finish(config, folder, inputs, context)


def _open(data: object, config: Config) -> Source:
    return open_source(
        (config.data.source or None) if data is None else data, **config.data.columns
    )


def _finish(config: Config, folder: Path, inputs: Inputs, context: Context) -> None:
    try:
        train_run(config, folder, inputs, context)
        context.world.by_leader(lambda: write_report([folder]))
    except KeyboardInterrupt:
        raise Interrupted(folder) from None
    except OSError as error:
        error.add_note(f"Once that is mended, go on with: {resume_command(folder)}")
        raise
