"""Which files of a folder hold its labels."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lowkey.data.listing import (
    SPLIT_WORDS,
    UNSPLIT,
    Listing,
    Listings,
    list_files,
    some,
    split_named,
    words_of,
)
from lowkey.data.readers.columns import LABEL_NAMES, Columns, NotATableError, matching, simplified
from lowkey.data.readers.table import Table, find_images, read_table
from lowkey.data.readers.text import read_cells
from lowkey.data.walking import Folder
from lowkey.errors import UsageError

TABLES = (".csv", ".tsv", ".txt", ".jsonl", ".parquet")
_SPLIT, _LABELS = f"({'|'.join(SPLIT_WORDS)})", "(labels?|metadata|annotations)"
_USUAL_NAME = re.compile(f"{_SPLIT}(set|data)?|{_SPLIT}?{_LABELS}|{_LABELS}{_SPLIT}")
_SHARD = re.compile(r"-\d+-of-\d+.*")
_PREDICT_COLUMNS = {"path", "label", "confidence", "error"}
_ANSWERS = re.compile(r"preds?|predict\w*|\w*submission")


class LabelFile(NamedTuple):
    path: Path
    listings: Listings  # named from the folder that is being read
    column: str  # of the labels; empty if each class has its own


def is_label_file(name: str) -> bool:
    """Whether the name is one of those that are picked up by themselves."""
    if not name.lower().endswith(TABLES):
        return False
    stem = _SHARD.sub("", Path(name).stem)
    return stem == "_classes" or bool(_USUAL_NAME.fullmatch(simplified(stem)))


def open_table(folder: Folder, name: str, columns: Columns, top_only: bool = False) -> Table:
    path = folder.path / name
    if path.suffix.lower() == ".parquet":
        from lowkey.data.readers.parquet import parquet_table  # pyarrow is slow to import

        return parquet_table([path], folder, top_only)
    return Table(read_cells(path, columns, top_only), str(path), folder, split_named(path.stem))


def tops(folder: Folder, names: list[str], columns: Columns) -> Iterator[Table]:
    """The first rows of those files that are tables, and not a model's answers."""
    for name in names:
        if name.lower().endswith(TABLES) and not any(map(_ANSWERS.fullmatch, words_of(name))):
            try:
                yield _top(folder, name, columns)
            except UsageError:
                continue


def read_label_files(
    folder: Folder, columns: Columns, has_class_folders: bool
) -> tuple[list[LabelFile], list[UsageError]]:
    """Those with a usual name, and why any is of no use. Column flags ask for other tables too."""
    found: list[LabelFile] = []
    complaints: dict[str, UsageError] = {}
    headers: set[str] = set()
    for name in sorted(filter(is_label_file, folder.files), key=lambda n: split_named(n) == "test"):
        try:
            top = _top(folder, name, columns)
            # Metadata may be captions or sizes, and a competition's test table has no labels.
            is_vague = has_class_folders and Path(name).stem == "metadata"
            is_alike = set(top.cells) < headers or (
                bool(headers & set(top.cells) and found[0].column)
                and not _names_labels(top, replace(columns, path=""))
            )
            is_blind = top.split == "test" and is_alike
            if (is_vague and not _names_labels(top, columns)) or (
                is_blind and found[0].column not in top.cells
            ):
                continue
            find_images(top, columns)
        except NotATableError as error:
            complaints[name] = error
        else:
            found += _read(top, columns)
            headers |= set(top.cells) if found else set()
    for name, complaint in complaints.items():  # never go on without one of the splits
        if split_named(name) and found and found[0].path.suffix == Path(name).suffix:
            raise UsageError(f"{complaint} Move it away to do without that split.")
    if not found and columns != Columns():
        found = _read_plain(folder, [n for n in folder.files if not is_label_file(n)], columns)
    # Most text files of these names only list classes.
    return found, [error for name, error in complaints.items() if not name.endswith(".txt")]


def read_inner_label_files(folder: Folder, columns: Columns) -> list[LabelFile]:
    """Those that lie in the subfolders, as where each batch of images has its own."""
    return [
        file._replace(listings={split: part.under(start) for split, part in file.listings.items()})
        for start, inner in folder.folders.items()
        for file in _read_plain(inner, list(filter(is_label_file, inner.files)), columns)
    ]


def merge_label_files(folder: Folder, files: list[LabelFile]) -> Listings:
    """Files called `train.csv` or `test-00000-of-00002.parquet` are those splits."""
    parts: dict[str, list[Listing]] = {}
    for file in files:
        for inner, listing in file.listings.items():
            split = (split_named(file.path.stem) or UNSPLIT) if inner == UNSPLIT else inner
            parts.setdefault(split, []).append(listing)
    # Only shards, and files in different folders, may add to one split.
    wholes = {(f.path.parent, split_named(f.path.stem), _SHARD.sub("", f.path.name)) for f in files}
    is_mixed = len({split_named(file.path.stem) is None for file in files}) > 1
    if len({whole[:2] for whole in wholes}) < len(wholes) or is_mixed:
        names = [file.path.relative_to(folder.path).as_posix() for file in files]
        raise UsageError(
            f"{folder.path} holds {some(names)}. Pass the one that you mean, "
            "or keep one for each split, named as in train.csv, val.csv and test.csv."
        )
    if len(parts) > 1 and UNSPLIT in parts:
        parts.setdefault("train", []).extend(parts.pop(UNSPLIT))
    return {split: _joined(folder.path, listings) for split, listings in parts.items()}


def _top(folder: Folder, name: str, columns: Columns) -> Table:
    top = open_table(folder, name, columns, top_only=True)
    if top.cells.keys() >= _PREDICT_COLUMNS:
        raise NotATableError(f"{top.where} holds a model's predictions, not labels.")
    return top


def _names_labels(top: Table, columns: Columns) -> bool:
    """Whether the user's flags, or else a column's name, say that this table holds labels."""
    given = {simplified(name) for name in (columns.path, columns.label) if name}
    if given:
        return given <= set(map(simplified, top.cells))
    return bool(matching(LABEL_NAMES, list(top.cells)))


def _read_plain(folder: Folder, names: list[str], columns: Columns) -> list[LabelFile]:
    found = []
    for top in tops(folder, names, columns):
        if _names_labels(top, columns):
            with suppress(NotATableError):
                found += _read(top, columns)
    return found


def _read(top: Table, columns: Columns) -> list[LabelFile]:
    """The whole of a table, unless it turns out to label nothing."""
    path = Path(top.where)
    file = LabelFile(path, *read_table(open_table(top.folder, path.name, columns), columns))
    return [file] if any(listing.has_labels for listing in file.listings.values()) else []


def _joined(root: Path, listings: list[Listing]) -> Listing:
    if len(listings) == 1:
        return listings[0]
    first = listings[0]
    names = [name for listing in listings for name in listing.names]
    labels = [dict(part.labelled()) for part in listings]
    values = [
        known.get(name) for part, known in zip(listings, labels, strict=True) for name in part.names
    ]
    classes = first.classes if all(part.classes == first.classes for part in listings) else None
    return list_files(root, names, values, f"{first.origin} and those like it", classes)
