"""`lowkey report`."""

from pathlib import Path
from typing import Annotated

import typer

from lowkey import console
from lowkey.errors import UsageError

Figures = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Also save each figure in this folder.")
]
Format = Annotated[
    str | None,
    typer.Option("--format", metavar="png|pdf|svg", help="Of the saved figures; png by default."),
]


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run or study folders.")],
    out: Annotated[
        Path | None,
        typer.Option(help="An .html file, or a folder for report.html; the first RUN by default."),
    ] = None,
    figures: Figures = None,
    format: Format = None,
) -> None:
    """Write one offline HTML page on runs or studies. Several runs are overlaid."""
    format = figure_format(figures, format)
    from lowkey.report.page import write_report

    console.say(str(write_report(runs, out, figures=figures, format=format)))


def figure_format(figures: Path | None, format: str | None) -> str:
    if format and figures is None:
        raise UsageError("--format is for saved figures. Add --figures DIR.")
    return (format or "png").lower()
