"""The cells of a CSV or JSON Lines file, as a program, a spreadsheet or a person writes it."""

import csv
import io
import itertools
import json
import re
from pathlib import Path

from lowkey.data.listing import words_of
from lowkey.data.readers.columns import (
    LABEL_NAMES,
    PATH_NAMES,
    Cells,
    Columns,
    NotATableError,
    matching,
    simplified,
)
from lowkey.data.walking import is_image_name
from lowkey.errors import UsageError
from lowkey.files import unescaped

_DELIMITERS = ",;\t|"
_TOP_ROWS = 50  # in which the delimiter and the header are looked for
_TOP_BYTES = 2**18


def read_cells(path: Path, columns: Columns, top_only: bool = False) -> Cells:
    """`top_only` reads enough to tell what the file is about, whatever its encoding or size."""
    try:
        with path.open("rb") as file:
            content = file.read(_TOP_BYTES if top_only else -1)
        # UTF-8, or the UTF-16 that Excel and PowerShell write.
        text = content.decode(json.detect_encoding(content), "replace" if top_only else "strict")
    except UnicodeDecodeError as error:
        raise UsageError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    text = re.sub("\r\n?", "\n", text).replace("\n\ufeff", "\n")  # joined files keep their marks
    if top_only and len(content) == _TOP_BYTES:
        text = text.rpartition("\n")[0]
    if path.suffix.lower() == ".jsonl":
        return _json_cells(path, text, top_only)
    return _csv_cells(path, text, columns, top_only)


def _json_cells(path: Path, text: str, top_only: bool) -> Cells:
    rows = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            rows += [{**json.loads(line)}] if line.strip() else []
        except (ValueError, TypeError, RecursionError) as error:
            if not top_only:
                raise UsageError(f"{path}: line {number} is not one JSON object.") from error
    if not rows:
        raise NotATableError(f"{path} lists no images: each line should be one JSON object.")
    header = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in header}


def _csv_cells(path: Path, text: str, columns: Columns, top_only: bool) -> Cells:
    top = text[:_TOP_BYTES]
    delimiter = max(_DELIMITERS, key=lambda mark: _fit(top, mark, columns))
    try:
        header, body = _header_and_body(_rows(text, delimiter), columns)
    except csv.Error as error:
        raise UsageError(f"Cannot read {path}: {error}.") from error
    if not body:
        raise NotATableError(f"{path} lists no images.")
    if header and not top_only and (long := next((r for r in body if any(r[len(header) :])), None)):
        raise UsageError(
            f"{path}: the row {delimiter.join(long)!r} has more cells than the header. "
            f"Give each image one label, with quotation marks if it holds {delimiter!r}."
        )
    titles = header or [""] * max(map(len, body))
    titles = [title or f"column {number}" for number, title in enumerate(titles, 1)]
    titles = [f"{t} ({n})" if titles.count(t) > 1 else t for n, t in enumerate(titles, 1)]
    return {
        title: [unescaped(row[place]) if place < len(row) else "" for row in body]
        for place, title in enumerate(titles)
    }


def _header_and_body(rows: list[list[str]], columns: Columns) -> tuple[list[str], list[list[str]]]:
    first_image = next((i for i, row in enumerate(rows) if any(map(is_image_name, row))), None)
    above = rows[: _TOP_ROWS if first_image is None else first_image]
    # The header has several cells and the most known names, or else is just above the images.
    scores = [(sum(map(bool, row)) > 1, _known_names(row, columns)) for row in above]
    ranked = range(len(above)) if first_image is None else reversed(range(len(above)))
    top = max(ranked, key=scores.__getitem__, default=None)
    has_one_column = all(sum(map(bool, row)) == 1 for row in rows[:_TOP_ROWS])
    if top is None or not (scores[top][0] or (has_one_column and scores[top][1])):
        return [], rows[first_image or 0 :]
    return rows[top], [row for row in rows[top + 1 :] if row != rows[top]]


def _rows(text: str, delimiter: str, limit: int | None = None) -> list[list[str]]:
    """Without blank rows, and without the spaces around cells."""
    reader = csv.reader(io.StringIO(text + "\n"), delimiter=delimiter, skipinitialspace=True)
    rows = []
    for row in itertools.islice((row for row in reader if "".join(row).strip()), limit):
        for cell in row:
            holds_rows = "\n" in cell and delimiter in cell
            if holds_rows and any(map(is_image_name, re.split(f"[\n{delimiter}]", cell))):
                raise csv.Error(f"a quotation mark is left open at {cell.splitlines()[0]!r}")
        rows.append([cell.strip() for cell in row])
    return rows


def _fit(text: str, delimiter: str, columns: Columns) -> tuple[int, int, int]:
    try:
        rows = [row for row in _rows(text, delimiter, _TOP_ROWS) if len(row) > 1]
    except csv.Error:
        return 0, 0, 1  # chosen, and its error told, only if no delimiter makes any sense
    with_images = sum(any(map(is_image_name, row)) for row in rows)
    return with_images, max((_known_names(row, columns) for row in rows), default=0), len(rows)


def _known_names(row: list[str], columns: Columns) -> int:
    given = {simplified(name) for name in (columns.path, columns.label) if name}
    known = {*matching(PATH_NAMES, row), *matching(LABEL_NAMES, row)}
    known |= {cell for cell in row if "id" in words_of(cell) and not re.search(r"[\d.]", cell)}
    return len(known | {cell for cell in row if simplified(cell) in given})
