"""`lowkey reproduce`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from lowkey import console
from lowkey.cli.compare import Jobs, Out, Ray
from lowkey.cli.flags import Device
from lowkey.errors import UsageError, unknown
from lowkey.papers.catalogue import FIGURE1, titles


def reproduce(
    name: Annotated[
        str | None, typer.Argument(help="An experiment. Without one, the list.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the runs and their time here. Needs no data.")
    ] = False,
    row: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this row or arm; repeat it.")
    ] = None,
    data: Annotated[
        list[str] | None, typer.Option(metavar="[NAME=]PATH", help="Your copy of a data set.")
    ] = None,
    reduce: Annotated[
        str,
        typer.Option(
            metavar="SCALE",
            help="A share of the epochs, as in 0.1, or limits: epochs=30,per-class=100,seeds=2.",
        ),
    ] = "1",
    seeds: Annotated[int | None, typer.Option(min=1, help="By default, the paper's.")] = None,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="SECTION.KEY=VALUE", help="Depart from the paper."),
    ] = None,
    device: Device = "auto",
    out: Out = None,
    jobs: Jobs = None,
    ray: Ray = "",
) -> None:
    """Run a table or figure of the papers as a study, with the published numbers beside ours."""
    if name is None:
        console.say_table(["Name", "Experiment"], titles().items())
        return
    if name not in titles():
        raise unknown("experiment", name, titles())

    from lowkey.config.settings import to_settings
    from lowkey.papers.datasets import locate
    from lowkey.papers.estimates import show_dry_run
    from lowkey.papers.experiments import plan_reproduction, select_rows
    from lowkey.papers.reduction import Reduction
    from lowkey.studies.execution import run_study
    from lowkey.studies.workers import Worker

    reduction = Reduction.parse(reduce)
    if name == FIGURE1:
        if seeds or changes or jobs or ray or replace(reduction, per_class=0) != Reduction():
            raise UsageError(
                "figure1 trains nothing. It takes --data, --row MODEL, --reduce per-class=N, "
                "--device and --out."
            )
        path = locate(["imagenet"], data or ())["imagenet"]
        _figure1(path, row or [], reduction.per_class, device, out, dry_run)
        return

    rows, worker = select_rows(name, row or ()), Worker()
    needed = {each.data.name: each.data for each in rows}
    places = locate(list(needed), data or ())
    settings = to_settings({"device": device, "set": changes})
    if "data.source" in settings:
        raise UsageError("Give your copy of a data set with --data.")
    study = plan_reproduction(
        name,
        rows,
        None if dry_run else {key: worker.open(place, settings) for key, place in places.items()},
        reduction=reduction,
        seeds=seeds,
        changes=settings,
    )
    if dry_run:
        show_dry_run(study, {each.name: each.data for each in rows})
    elif not run_study(replace(study, jobs=jobs or 0), out, ray=ray, worker=worker).succeeded:
        raise typer.Exit(1)


def _figure1(
    data: str, models: list[str], per_class: int, device: str, out: Path | None, dry_run: bool
) -> None:
    from lowkey.papers.estimates import show_figure1_dry_run
    from lowkey.papers.observe import reproduce_figure1

    if dry_run:
        show_figure1_dry_run(models, per_class, device)
    else:
        page = reproduce_figure1(data, out, models=models, device=device, per_class=per_class)
        console.say(f"Report: {page}")
