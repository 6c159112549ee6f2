"""What the commands do, as functions."""

import os
from pathlib import Path
from typing import Any

from lowkey import console
from lowkey.data.sources import Source, open_source
from lowkey.errors import UsageError
from lowkey.report.page import write_report
from lowkey.runs.classifier import Classifier, load
from lowkey.runs.folder import Run, discard_if_empty, new_folder
from lowkey.training.config import Config
from lowkey.training.planning import describe, plan, recipe_name
from lowkey.training.run import stored_config, train_run
from lowkey.training.settings import apply_settings, read_recipe, to_settings
from lowkey.training.workbench import Workbench
from lowkey.training.world import World, join_world

PathLike = str | os.PathLike[str]


def train(
    data: object = None,
    *,
    out: PathLike | None = None,
    recipe: PathLike | None = None,
    **flags: Any,
) -> Classifier:
    """Train a classifier as `lowkey train` does, with its flags as keywords.

    `data` is a path, a data set's name, `(images, labels)`, a torch `Dataset`, or a dict of those
    by split; by default the embedded sample. `set` takes `{"section.key": value}`.
    """
    folder = start_run(data, out, recipe, flags)
    if folder is None:
        raise UsageError("Under torchrun, use the command: torchrun -m lowkey train ...")
    return load(folder, flags.get("device") or "auto")


def resume(path: PathLike, data: object = None, device: str | None = None) -> Classifier:
    """Finish an interrupted run. It needs `data` only if that has moved or was in memory."""
    resume_run(Path(path), data, device)
    return load(Path(path), device or "auto")


def start_run(
    data: object, out: PathLike | None, recipe: PathLike | None, flags: dict[str, Any]
) -> Path | None:
    """The finished run's folder, or None in a process that does not lead."""
    settings = to_settings(flags)
    given = (read_recipe(recipe) if recipe else {}) | settings
    with join_world() as world:
        source = _open(data, apply_settings(Config(), given))
        config = plan(source, recipe, settings)
        target = None if out is None else Path(out)
        folder = world.leaders(new_folder(source.name, target) if world.leads else Path())
        console.note(f"Recipe {recipe_name(source, recipe, given)}: {describe(config)}.")
        try:
            return _finish(config, folder, source, world)
        finally:
            if world.leads:
                discard_if_empty(folder)


def resume_run(folder: Path, data: object, device: str | None) -> Path | None:
    run = Run(folder)
    config = apply_settings(stored_config(run), {"device": device})
    if run.finished:
        console.note(f"{folder} has finished already.")
        if not (run.path / "report.html").exists():
            write_report([run.path])
        return run.path
    if data is None and not config.data.source:
        raise UsageError("This run's data was in memory. Use lowkey.resume(path, data) in Python.")
    with join_world() as world:
        return _finish(config, run.path, _open(data, config), world)


def _open(data: object, config: Config) -> Source:
    return open_source(
        (config.data.source or None) if data is None else data,
        path_column=config.data.path_column,
        label_column=config.data.label_column,
    )


def _finish(config: Config, folder: Path, source: Source, world: World) -> Path | None:
    train_run(config, folder, Workbench(source), world)
    if not world.leads:
        return None
    write_report([folder])
    return folder
