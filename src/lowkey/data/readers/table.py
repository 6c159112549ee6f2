"""A table of paths and labels, whether a file or a data frame holds it."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lowkey.data.listing import (
    SPLIT_WORDS,
    SPLITS,
    UNSPLIT,
    Listing,
    Listings,
    class_key,
    list_files,
    lookalikes,
    note_ignored,
    some,
    split_rows,
)
from lowkey.data.readers import labels as reading
from lowkey.data.readers.columns import (
    LABEL_NAMES,
    Cells,
    Columns,
    NotATableError,
    choose_column,
    group_column,
    image_columns,
    label_columns,
    lists_images,
    matching,
    row_splits,
    simplified,
    split_columns,
)
from lowkey.data.readers.locating import locate
from lowkey.data.walking import Folder, is_image_name
from lowkey.errors import UsageError


@dataclass(frozen=True)
class Table:
    """Cells, and what is known of them before they are read."""

    cells: Cells
    where: str  # its name in messages
    folder: Folder  # that its paths start from
    split: str | None = None  # that its name speaks of
    declared: Mapping[str, list[str]] = field(default_factory=dict)  # names for integer labels

    def origin(self, column: str) -> str:
        return f"the {f'column {column!r}' if column else 'marks'} of {Path(self.where).name}"


def find_images(table: Table, columns: Columns) -> tuple[str, list[str]]:
    """The column of paths, and each row's file. Rows such as a closing total have an empty one."""
    cells, where = table.cells, table.where
    guesses = image_columns(cells)
    if not columns.path and not guesses:
        raise NotATableError(
            f"{where}: none of the columns {some(list(cells), 20)} holds paths of images. "
            "If one does, name it with --path-column."
        )
    image = choose_column("path", columns.path, list(cells), where, guesses)
    paths = list(map(_text, cells[image]))
    groups: dict[str, list[int]] = {}  # each split's images may have a folder of their own
    splitting = split_columns(beside(cells, image), columns.label)
    for row, split in enumerate(row_splits(cells, splitting, len(paths))):
        groups.setdefault(split if split in SPLITS else table.split or "train", []).append(row)
    found: dict[int, str | None] = {}
    for split, rows in groups.items():
        found |= zip(
            rows, locate(table.folder, [paths[r] for r in rows], split, where), strict=True
        )
    if not any(found.values()):
        raise NotATableError(
            f"{where}: cannot find its images, such as {some([*filter(None, paths)][:1])}. "
            f"Paths should be absolute, or start from {table.folder.path}."
        )
    return image, [
        found[r] or (path if is_image_name(path) else "") for r, path in enumerate(paths)
    ]


def read_table(table: Table, columns: Columns) -> tuple[Listings, str]:
    """The listings, and the column of the labels, if it is one."""
    image, files = find_images(table, columns)
    rows = [row for row, file in enumerate(files) if file]
    strays = [_text(table.cells[image][row]) for row, file in enumerate(files) if not file]
    note_ignored(f"rows of {Path(table.where).name} that name no image found here", strays)
    names = [files[row] for row in rows]
    cells = {title: [values[row] for row in rows] for title, values in table.cells.items()}
    table = replace(table, cells=cells)
    labels, column, splits = labels_and_splits(table, image, names, columns)
    listing = list_files(
        table.folder.path, names, labels, table.origin(column), table.declared.get(column)
    )
    listing = replace(listing, groups=row_groups(table, image, columns))
    if alike := lookalikes(listing.classes):
        raise UsageError(
            f"{table.where}: the labels {some(alike, 6)} may or may not mean the same class. "
            "Spell each class one way, and different classes differently."
        )
    check_listed_once(listing, table.where)
    if set(splits) == {UNSPLIT} and not table.split:
        splits = _splits_in_paths(listing) or splits
    return split_rows(listing, splits), column


def labels_and_splits(
    table: Table, image: str, names: Sequence[str], columns: Columns
) -> tuple[list[Any], str, list[str]]:
    """Each row's label, their column if it is one, and each row's split."""
    cells, where, given = table.cells, table.where, columns.label
    rest = beside(cells, image)
    group = _group_column(table, image, columns)
    rest = {title: values for title, values in rest.items() if title != group}
    splitting = split_columns(rest, given)
    splits = row_splits(cells, splitting, len(names))
    if "" in splits:
        row, title = splits.index(""), splitting[0]
        raise UsageError(
            f"{where}: the {title} of {names[row]} is {cells[title][row]!r}. A split column holds "
            "train, val and test, and is_valid true and false. Remove it if it is neither."
        )
    if not given and len(table.declared) == 1 and not matching(LABEL_NAMES, list(table.declared)):
        given = next(iter(table.declared))
    chosen = label_columns(cells, given, where, [*cells.keys() - rest.keys(), *splitting])
    if len(chosen) == 1:
        return reading.from_cells(cells[chosen[0]], chosen[0], names, where), chosen[0], splits
    labels = reading.from_marks({title: cells[title] for title in chosen}, names, where)
    if Path(where).stem == "_classes":  # how Roboflow lists the images that nobody has labelled
        labels = [None if label == "Unlabeled" else label for label in labels]
    elif chosen and None in labels:
        raise UsageError(
            f"{where} has a column for each class, and marks none for {names[labels.index(None)]}. "
            f"Add a column for such images, or remove their rows.{reading.ONE_COLUMN}"
        )
    return labels, "", splits


def row_groups(table: Table, image: str, columns: Columns) -> list[str] | None:
    title = _group_column(table, image, columns)
    return [_text(cell).strip() for cell in table.cells[title]] if title else None


def _group_column(table: Table, image: str, columns: Columns) -> str:
    if columns.group and table.split in ("val", "test"):  # only training images are split further
        return next((t for t in table.cells if simplified(t) == simplified(columns.group)), "")
    header = table.cells if columns.group else beside(table.cells, image)
    return group_column(list(header), columns, table.where)


def beside(cells: Cells, image: str) -> Cells:
    """The columns but for paths, ids, empty ones, and the row numbers that pandas writes."""

    def is_untitled(title: str) -> bool:
        return bool(re.fullmatch(r"column \d+|Unnamed: \d+|__index_level_\d+__", title))

    def is_idle(title: str, values: Sequence[Any]) -> bool:
        return (
            simplified(title) == "id"
            or lists_images(values)
            or (is_untitled(title) and not is_untitled(image))
            or not (any(map(_text, values)) or matching(LABEL_NAMES, [title]))
        )

    return {t: values for t, values in cells.items() if t != image and not is_idle(t, values)}


def check_listed_once(listing: Listing, where: str) -> None:
    """A file may be repeated, but only with the same label."""
    first: dict[str, str] = {}
    for name, label in listing.labelled():
        other = first.setdefault(os.path.normpath(name), label)
        if other != label and class_key(other) != class_key(label):
            raise reading.several_labels(where, f"{name} is listed as {other!r} and as {label!r}")


def _splits_in_paths(listing: Listing) -> list[str] | None:
    """A table that names no splits takes them from folders such as `train/` and `val/`."""
    classes = {name.lower() for name in listing.classes}
    starts = {name[: name.rfind("/") + 1].lower() for name in listing.names}
    for depth, level in enumerate(zip(*(start.split("/")[:-1] for start in starts), strict=False)):
        words = set(level)
        if len(words) > 1 and words <= SPLIT_WORDS.keys() - classes:
            return [SPLIT_WORDS[name.lower().split("/")[depth]] for name in listing.names]
    return None


def _text(cell: Any) -> str:
    if isinstance(cell, dict):  # how the hub stores an image
        cell = cell.get("path")
    if isinstance(cell, float) and cell.is_integer():  # what a missing value makes of ids
        cell = int(cell)
    return "" if cell is None else str(cell)
