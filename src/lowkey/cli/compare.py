"""`lowkey compare`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from lowkey.cli.flags import Recipe, with_train_flags

Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The study's folder. An earlier study there is extended."),
]
Jobs = Annotated[
    int | None,
    typer.Option(min=1, max=256, help="Runs at a time; by default enough to fill each GPU."),
]
Ray = Annotated[
    str, typer.Option(metavar="ADDRESS", help="Train on this Ray cluster, which must share --out.")
]


@with_train_flags
def compare(
    flags: dict[str, Any],
    data: Annotated[str | None, typer.Argument(help="By default, the embedded sample.")] = None,
    seeds: Annotated[int, typer.Option(min=1, help="How many seeds, counting from --seed.")] = 3,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="FLAG=A", help="A value to try. Repeat it, or write A,B, for a grid."),
    ] = None,
    arm: Annotated[
        list[str] | None,
        typer.Option(
            metavar='"NAME: FLAG=A ..."',
            help="An arm of your own; repeat it. With FLAG=A,B, validation picks the value.",
        ),
    ] = None,
    row: Annotated[
        list[str] | None,
        typer.Option(
            metavar='"NAME: FLAG=A ..."', help="A condition under which all arms run; repeat it."
        ),
    ] = None,
    baseline: Annotated[
        str, typer.Option(metavar="ARM", help="What the others are set against; the first arm.")
    ] = "",
    recipe: Recipe = None,
    out: Out = None,
    jobs: Jobs = None,
    ray: Ray = "",
) -> None:
    """Does it help on my data? Train arms over seeds, and compare them with paired intervals.

    By default: plain training, Output Decay, label smoothing and stochastic depth.
    """
    from lowkey.studies import api

    study = api.compare(
        data,
        out=out,
        recipe=recipe,
        seeds=seeds,
        jobs=jobs,
        ray=ray,
        vary=vary or (),
        arm=arm or (),
        row=row or (),
        baseline=baseline,
        **flags,
    )
    if not study.succeeded:
        raise typer.Exit(1)
