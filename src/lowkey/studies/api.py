"""`lowkey.compare`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lowkey.config.settings import read_recipe, to_settings
from lowkey.devices import own_precision
from lowkey.errors import UsageError
from lowkey.models.custom import Factory, name_factories
from lowkey.studies.comparison import plan_comparison
from lowkey.studies.execution import FinishedStudy, run_study
from lowkey.studies.variants import grid, parse_variant
from lowkey.studies.workers import Worker


@own_precision()
def compare(
    data: object = None,
    *,
    out: str | os.PathLike[str] | None = None,
    recipe: str | os.PathLike[str] | None = None,
    model: str | Factory | None = None,
    seeds: int = 3,
    vary: str | Sequence[str] = (),
    arm: str | Sequence[str] = (),
    row: str | Sequence[str] = (),
    baseline: str = "",
    jobs: int | None = None,
    ray: str = "",
    **flags: Any,
) -> FinishedStudy:
    """Train arms over seeds and compare them, as `lowkey compare` does, with its flags as keywords.

    `data` and `model` are as for `lowkey.train`. Calling it again with the same `out` finishes or
    extends the study. The result has the folder as `path`, and its `results`.
    """
    if seeds < 1 or (jobs is not None and jobs < 1):
        raise UsageError("seeds and jobs must be 1 or more.")
    vary, arm, row = ([texts] if isinstance(texts, str) else texts for texts in (vary, arm, row))
    name, factories = name_factories(model)
    # Only what the user typed here is imported, and never what a recipe or a stored study names.
    for variant in [*grid(vary), *map(parse_variant, [*arm, *row])]:
        for choice in variant.choices:
            factories |= name_factories(choice.get("model.name"))[1]

    worker, shared = Worker(factories), to_settings({"model": name, **flags})
    recipe = None if recipe is None else os.fspath(recipe)
    source = worker.open(data, (read_recipe(recipe) if recipe else {}) | shared)
    study = plan_comparison(
        source, recipe, shared, seeds=seeds, arms=arm, vary=vary, rows=row, baseline=baseline
    )
    folder = None if out is None else Path(out)
    return run_study(replace(study, jobs=jobs or 0), folder, ray=ray, worker=worker)
