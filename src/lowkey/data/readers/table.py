"""A CSV file of paths and labels, as a program, a spreadsheet or a person writes it."""

import csv
import io
import itertools
import re
import unicodedata
from pathlib import Path

from lowkey.data.listing import (
    UNSPLIT,
    Listings,
    list_files,
    lookalikes,
    note_ignored,
    some,
    split_by_column,
    split_named,
)
from lowkey.data.readers.columns import (
    LABEL_NAMES,
    PATH_NAMES,
    Columns,
    choose_column,
    choose_label,
    matching,
    simplified,
    split_column,
)
from lowkey.data.walking import children, is_image_name
from lowkey.errors import UsageError

_DELIMITERS = ",;\t|"
_TOP_ROWS = 50  # in which the delimiter and the header are looked for
_IMPLIED_SUFFIXES = ("", ".jpg", ".jpeg", ".png", ".tif", ".JPG", ".JPEG", ".PNG")


class NotATableError(UsageError):
    """The file lists no images, so it says nothing about the folder that it lies in."""


def read_table(path: Path, columns: Columns) -> Listings:
    where = str(path)
    header, rows = _header_and_rows(path, columns)
    cells = {
        name: [row[i] if i < len(row) else "" for row in rows] for i, name in enumerate(header)
    }
    header = [name for name in header if any(cells[name]) or not _is_untitled(name)]
    with_images = [name for name in header if any(map(is_image_name, cells[name][:_TOP_ROWS]))]
    named = matching(PATH_NAMES, header)
    ids = [name for name in header if simplified(name) == "id"]
    guesses = [name for name in named if name in with_images], with_images, named, ids
    if not columns.path and not any(guesses):
        raise NotATableError(
            f"{where}: none of the columns {some(header, 20)} holds paths of images. "
            "If one does, name it with --path-column."
        )
    image = choose_column("path", columns.path, header, where, *guesses)
    names = _locate(path, [cell.replace("\\", "/") for cell in cells[image]])

    split = split_column({name: cells[name] for name in header}, columns.label)
    others = [image, *ids, *with_images, *([split] if split else [])]
    if not _is_untitled(image):  # such as the row numbers that pandas writes
        others += filter(_is_untitled, header)
    labels = [""] * len(rows)
    if columns.label or set(header) - set(others):
        labels = cells[choose_label(columns.label, header, where, others)]

    kept = [row for row, name in enumerate(names) if name]
    stray = [" ".join(rows[row]).strip() for row, name in enumerate(names) if not name]
    note_ignored(f"rows of {path.name} that name no image found here", stray)
    listing = list_files(path.parent, [names[row] for row in kept], [labels[row] for row in kept])
    if alike := lookalikes(listing.classes):
        raise UsageError(
            f"{where}: the labels {some(alike, 6)} may or may not mean the same class. "
            "Spell each class one way, and different classes differently."
        )
    if split:
        return split_by_column(listing, [cells[split][row] for row in kept], where)
    return {UNSPLIT: listing}


def _header_and_rows(path: Path, columns: Columns) -> tuple[list[str], list[list[str]]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    delimiter = max(_DELIMITERS, key=lambda mark: _fit(text, mark, columns))
    try:
        rows = _rows(text, delimiter)
    except csv.Error as error:
        raise UsageError(f"Cannot read {path}: {error}.") from error
    first_image = next((i for i, row in enumerate(rows) if any(map(is_image_name, row))), None)
    above = rows[: _TOP_ROWS if first_image is None else first_image]
    # The header has several cells and the most known names, or else is just above the images.
    scores = [(sum(map(bool, row)) > 1, _known_names(row, columns)) for row in above]
    ranked = range(len(above)) if first_image is None else reversed(range(len(above)))
    top = max(ranked, key=scores.__getitem__, default=None)
    has_one_column = all(sum(map(bool, row)) == 1 for row in rows[:_TOP_ROWS])
    if top is None or not (scores[top][0] or (has_one_column and scores[top][1])):
        header, body = [], rows[first_image or 0 :]
    else:
        header = rows[top]
        body = [row for row in rows[top + 1 :] if row != header]
    if not body:
        raise NotATableError(f"{path} lists no images.")
    width = max(map(len, [header, *body]))
    titles = [*header, *[""] * (width - len(header))]
    titles = [title or f"column {number}" for number, title in enumerate(titles, 1)]
    if header and (long := next((row for row in body if any(row[len(header) :])), None)):
        raise (NotATableError if first_image is None else UsageError)(
            f"{path}: the row {delimiter.join(long)!r} has more cells than the header. "
            f"Put quotation marks around a value that holds {delimiter!r}."
        )
    return [f"{t} ({n})" if titles.count(t) > 1 else t for n, t in enumerate(titles, 1)], body


def _is_untitled(name: str) -> bool:
    return bool(re.fullmatch(r"column \d+", name))


def _rows(text: str, delimiter: str, limit: int | None = None) -> list[list[str]]:
    """Without blank rows, and without the spaces around cells."""
    reader = csv.reader(io.StringIO(text + "\n"), delimiter=delimiter, skipinitialspace=True)
    rows = []
    for row in itertools.islice((row for row in reader if "".join(row).strip()), limit):
        for cell in row:
            if "\n" in cell and any(map(is_image_name, re.split(f"[\n{delimiter}]", cell))):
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
    return len(known | {cell for cell in row if simplified(cell) in given})


def _locate(table: Path, cells: list[str]) -> list[str]:
    """Each cell's file, relative to the table's folder; empty for rows such as a closing total."""
    prefix, suffix = _prefix_and_suffix(table, [cell for cell in cells if cell])
    names = []
    for cell in cells:
        name = cell if Path(cell).is_absolute() else prefix + cell
        name += "" if is_image_name(cell) else suffix
        found = _existing(table.parent, name) if cell else None
        names.append(found or (name if is_image_name(cell) else ""))
    return names


def _prefix_and_suffix(table: Path, cells: list[str]) -> tuple[str, str]:
    """Tables often give bare names or ids, of files in a folder beside them."""
    folder, probes = table.parent, cells[:: max(1, len(cells) // 20)]

    def holds_any(prefix: str, suffix: str) -> bool:
        return any(_existing(folder, prefix + cell + suffix) for cell in probes)

    if holds_any("", ""):
        return "", ""
    beside = [f"{name}/" for name in children(folder)[0]]
    nested = [prefix + inner for prefix in beside for inner in (prefix, "images/")]
    for suffix, prefixes in itertools.product(_IMPLIED_SUFFIXES, ([""], beside + nested, ["../"])):
        found = [p for p in dict.fromkeys(prefixes) if holds_any(p, suffix)]
        if len(found) > 1:
            split = split_named(table.stem) or "train"
            found = [prefix for prefix in found if split_named(prefix) == split] or found
        if len(found) > 1:
            raise UsageError(
                f"{table}: its files are in several folders, {some(found)}. "
                f"Write each path from the table's own folder, as in {found[0]}{probes[0]}."
            )
        if found:
            return found[0], suffix
    raise (UsageError if split_named(table.stem) else NotATableError)(  # never drop a split
        f"{table}: cannot find its images, such as {some(probes[:1])}. "
        f"Paths should be absolute, or start from {folder}."
    )


def _existing(folder: Path, name: str) -> str | None:
    """`name`, with its accents composed or not as the file system has them."""
    forms = unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)
    for spelling in dict.fromkeys((name, *forms)):
        try:
            if (folder / spelling).is_file():
                return spelling
        except OSError:  # too long for a name, or out of reach
            return None
    return None
