"""`lowkey review`."""

from pathlib import Path
from typing import Annotated

import typer

from lowkey import console


def review(
    run: Annotated[Path, typer.Argument(help="The folder of a finished run.")],
    out: Annotated[
        Path | None,
        typer.Option(help="An .html file, or a folder for review.html; RUN by default."),
    ] = None,
) -> None:
    """Write an offline page on which to keep, relabel or drop each suspect image."""
    from lowkey.report.review import write_review

    console.say(str(write_review(run, out)))
    console.note("Open it in a browser. Then train again with --corrections and the file it saves.")
