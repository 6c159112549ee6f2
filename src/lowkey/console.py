"""The terminal. Results go to standard output, progress and warnings to standard error."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypedDict

from rich import box, progress
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Column, Table

# Markup is off because names of files and classes pass through.
stdout = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)
_GAP = "   "


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a terminal shows and never obeys them."""
    if text.isprintable():
        return text
    return "".join(
        ascii(char)[1:-1] if char != "\n" and unicodedata.category(char) in ("Cc", "Cs") else char
        for char in text
    )


def counted(count: float, noun: str, plural: str = "") -> str:
    return f"{count:,.0f} {noun if count == 1 else plural or noun + 's'}"


def say(text: str) -> None:
    """Print a result."""
    stdout.print(printable(text))


def note(text: str) -> None:
    """Print progress, or advice that only matters now."""
    stderr.print(printable(text))


class Notice(TypedDict):
    code: str
    message: str


_recorders: ContextVar[tuple[list[Notice], ...]] = ContextVar("recorders", default=())


def warn(code: str, message: str, label: str = "") -> None:
    """Print a warning about a result, which a run also keeps for its summary and its page."""
    note(label + message)
    for heard in _recorders.get():
        heard.append(Notice(code=code, message=message))


@contextmanager
def recording_warnings() -> Iterator[list[Notice]]:
    """The list of this thread's warnings, for as long as the context lasts."""
    heard: list[Notice] = []
    token = _recorders.set((*_recorders.get(), heard))
    try:
        yield heard
    finally:
        _recorders.reset(token)


@contextmanager
def silence() -> Iterator[None]:
    """For a trial, whose progress and warnings are not the run's."""
    was_quiet, stderr.quiet, token = stderr.quiet, True, _recorders.set(())
    try:
        yield
    finally:
        stderr.quiet = was_quiet
        _recorders.reset(token)


def say_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    cells = [[printable(cell).replace("\n", "\\n") for cell in row] for row in [header, *rows]]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    width = sum(widths) + len(_GAP) * (len(widths) - 1)
    # Only a terminal has a width. In a file or a pipe, a folded name could not be searched for.
    if stdout.is_terminal and width > stdout.width:
        columns = (Column(title, overflow="fold") for title in cells[0])
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in cells[1:]:
            table.add_row(*row)
        stdout.print(table)
    else:  # rich takes as long for a row as a network does for a small image
        titles, *lines = (_GAP.join(map(set_cell_size, row, widths)).rstrip() for row in cells)
        print(titles, "─" * width, *lines, sep="\n", flush=True)


@contextmanager
def progress_bar(title: str, total: int, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar, which only a terminal shows."""
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=stderr,
        transient=True,
        refresh_per_second=2,
        disable=stderr.quiet or not (shown and stderr.is_terminal),
    ) as bar:
        task = bar.add_task(printable(title), total=total)
        yield lambda count: bar.advance(task, count)
