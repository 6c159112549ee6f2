"""From a `Page` to one HTML file, and to a file for each figure."""

import base64
import io
import itertools
import re
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path

import jinja2

from lowkey import console
from lowkey.errors import UsageError, unknown
from lowkey.files import replacing, write_text
from lowkey.report.blocks import Block, Chart, LeftOut, Page
from lowkey.report.canvas import MISSING_GLYPH
from lowkey.runs.folder import REPORT

FORMATS = ("png", "pdf", "svg")
# By these, lowkey knows the files that it may replace.
_PAGE_MARK = '<p class="soft">lowkey {}</p>'
_FIGURE_MARK = "Drawn by lowkey report"


def write_page(page: Page, out: Path, figures: Path | None = None, format: str = "png") -> Path:
    """Write to `out`, an HTML file or a folder for `report.html`. Call it within `house_style`."""
    if format not in FORMATS:
        raise unknown("figure format", format, FORMATS)
    out = html_path(out, REPORT)
    charts = [block for block in _blocks(page) if isinstance(block, Chart)]
    saved = {figures / f"{chart.name}.{format}": chart for chart in charts} if figures else {}
    with writing(out, "report"):
        for path in saved:
            _check_ours(path, _FIGURE_MARK, "--figures")
        write_text(out, _html(page))
        _save_figures(saved, page.caveat, format)
    return out


def html_path(out: Path, name: str) -> Path:
    """`out` if it names an HTML file, and else `name` in that folder."""
    return out / name if out.is_dir() or out.suffix.lower() not in (".html", ".htm") else out


@contextmanager
def writing(out: Path, command: str) -> Iterator[None]:
    """Make way for the page of `command`, which replaces no file but its own."""
    try:
        _check_ours(out, _PAGE_MARK.format(command), "--out", command)
        out.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UsageError(f"Could not write the {command}: {error}") from error


def packaged(name: str) -> str:
    return resources.files("lowkey.report").joinpath(name).read_text(encoding="utf-8")


def render(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["svg"] = _svg
    return environment.from_string(packaged(template)).render(values)


def _check_ours(path: Path, mark: str, flag: str, command: str = "report") -> None:
    if path.exists() and path.stat().st_size and mark.encode() not in path.read_bytes():
        raise UsageError(
            f"{path} exists already, and is not from lowkey's {command}. "
            f"Choose another {flag}, or move that file away."
        )


def _html(page: Page) -> str:
    sections = {title: groups for title, b in page.sections.items() if (groups := _grouped(b))}
    left_out = [block for block in _blocks(page) if isinstance(block, LeftOut)]
    return render("page.html", page=page, sections=sections, left_out=left_out)


def _blocks(page: Page) -> list[Block]:
    return [block for blocks in page.sections.values() for block in blocks]


def _grouped(blocks: list[Block]) -> list[tuple[str, list[Block]]]:
    """Neighbours of one kind go together, so that charts share a grid."""
    shown = (block for block in blocks if not isinstance(block, LeftOut))
    return [(kind.__name__, list(group)) for kind, group in itertools.groupby(shown, type)]


def _svg(chart: Chart) -> str:
    buffer = io.StringIO()
    chart.figure.savefig(buffer, format="svg", metadata={"Date": None})
    return base64.b64encode(buffer.getvalue().encode()).decode()


def _save_figures(charts: dict[Path, Chart], caveat: str, format: str) -> None:
    with warnings.catch_warnings(record=True, action="always") as raised:
        for path, chart in charts.items():
            _save_figure(chart, caveat, path)
    if format != "svg" and any(re.match(MISSING_GLYPH, str(w.message)) for w in raised or ()):
        console.note("matplotlib has no font for some names. The page and --format svg show them.")


def _save_figure(chart: Chart, caveat: str, path: Path) -> None:
    """Away from the page, a figure carries its own title and caption."""
    figure = chart.figure
    title = textwrap.fill(console.printable(chart.title), 44)
    figure.text(0.02, 1.02, title, weight="bold", va="bottom")
    caption = textwrap.fill(console.printable(f"{chart.caption} {caveat}"), 72)
    figure.text(0.02, -0.02, caption, size=7.5, va="top")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        mark = {"Creator": _FIGURE_MARK}
        figure.savefig(scratch, format=path.suffix[1:], dpi=300, bbox_inches="tight", metadata=mark)
