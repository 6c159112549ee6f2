"""`lowkey report`."""

from pathlib import Path
from typing import Annotated

import typer

from lowkey import console
from lowkey.errors import UsageError


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run or study folders.")],
    out: Annotated[
        Path | None,
        typer.Option(help="An .html file, or a folder for report.html; the first RUN by default."),
    ] = None,
    figures: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also save each figure in this folder.")
    ] = None,
    format: Annotated[
        str | None,
        typer.Option("--format", help="Of the saved figures: png (default), pdf or svg."),
    ] = None,
) -> None:
    """Write one offline HTML page on runs or studies. Several runs are overlaid."""
    if format and figures is None:
        raise UsageError("--format is for saved figures. Add --figures DIR.")
    from lowkey.report.page import write_report

    page = write_report(runs, out, figures=figures, format=(format or "png").lower())
    console.say(str(page))
