"""Parquet files, above all in the layout of the Hugging Face hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lowkey.data.listing import (
    UNLABELLED,
    UNSPLIT,
    Listing,
    Listings,
    Rows,
    Stamps,
    encode_labels,
    file_stamp,
    row_stamps,
    split_by_column,
)
from lowkey.data.pictures import Picture, UnreadableImageError
from lowkey.data.readers.columns import (
    LABEL_NAMES,
    PATH_NAMES,
    Columns,
    choose_column,
    choose_label,
    matching,
    split_column,
)
from lowkey.errors import UsageError

_BATCH_ROWS = 64
_BUFFER_BYTES = 2**20  # without a buffer, pyarrow reads a whole row group at once


def read_parquet(shards: list[Path], columns: Columns) -> Listings:
    """The rows of `shards`, one file after another."""
    where = str(shards[0])
    with _opened(shards[0]) as file:
        schema = file.schema_arrow
    encoded = [field.name for field in schema if _holds_bytes(field.type)]
    image = choose_column(
        "path", columns.path, schema.names, where, encoded, matching(PATH_NAMES, schema.names)
    )
    texts = [field.name for field in schema if _holds_text(field.type)]
    marks = {name: _read_column(shards, name) for name in texts if name not in (image, *encoded)}
    split = split_column(marks, columns.label)
    counts = [_count_rows(shard) for shard in shards]
    declared = _declared_classes(schema)
    others = [image, *encoded, *matching(PATH_NAMES, schema.names), *([split] if split else [])]
    given = columns.label
    if not given and len(declared) == 1 and not matching(LABEL_NAMES, list(declared)):
        given = next(iter(declared))
    if given or set(schema.names) - set(others):
        label = choose_label(given, schema.names, where, others)
        values, classes = _read_column(shards, label), declared.get(label)
    else:
        values, classes = [None] * sum(counts), None
    if classes is None and not _is_plus_or_minus(values):  # the hub's mark of a hidden label
        values = [None if value == UNLABELLED else value for value in values]
    starts = np.cumsum([0, *counts])

    def read(rows: Rows) -> Iterator[Picture | UnreadableImageError]:
        for shard, start, end in zip(shards, starts, starts[1:], strict=False):
            yield from _read_pictures(shard, image, rows[(start <= rows) & (rows < end)] - start)

    def stamps() -> Stamps:
        parts = [
            row_stamps(shard, image, count) for shard, count in zip(shards, counts, strict=True)
        ]
        stamped = np.concatenate(parts)
        if image not in encoded:  # the pictures are files of their own, which can change too
            paths = read(np.arange(len(stamped)))
            stamped ^= np.array([file_stamp(p) if isinstance(p, Path) else 0 for p in paths], "u8")
        return stamped

    names = [f"{s.name}[{row}]" for s, n in zip(shards, counts, strict=True) for row in range(n)]
    listing = Listing(names, *encode_labels(values, classes), read=read, stamps=stamps)
    return split_by_column(listing, marks[split], where) if split else {UNSPLIT: listing}


def _is_plus_or_minus(values: list[Any]) -> bool:
    return 1 in values and all(value in (1, -1) for value in values)


def _holds_bytes(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _holds_text(kind: Any) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _declared_classes(schema: Any) -> dict[str, list[str]]:
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
    except (TypeError, KeyError, ValueError):
        return {}
    return {
        name: feature["names"]
        for name, feature in features.items()
        if isinstance(feature, dict) and "names" in feature
    }


def _count_rows(shard: Path) -> int:
    with _opened(shard) as file:
        return int(file.metadata.num_rows)


def _read_column(shards: list[Path], name: str) -> list[Any]:
    values = []
    for shard in shards:
        with _opened(shard) as file:
            values += file.read([name]).column(name).to_pylist()
    return values


def _read_pictures(
    shard: Path, column: str, rows: Rows
) -> Iterator[Picture | UnreadableImageError]:
    if not len(rows):
        return
    with _opened(shard) as file:
        end = 0
        for group in range(file.num_row_groups):
            start, end = end, end + file.metadata.row_group(group).num_rows
            wanted = rows[(start <= rows) & (rows < end)] - start
            batches = file.iter_batches(_BATCH_ROWS, [group], [column], use_threads=False)
            cells: Any = []
            first = 0
            for row in wanted.tolist():
                while row >= first + len(cells):
                    first, cells = first + len(cells), next(batches).column(0)
                yield _picture(cells[row - first].as_py(), shard.parent)


def _picture(cell: Any, folder: Path) -> Picture | UnreadableImageError:
    if isinstance(cell, dict):
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, str):
        return folder / cell
    return cell if isinstance(cell, bytes) else UnreadableImageError("the row holds no image")


@contextmanager
def _opened(shard: Path) -> Iterator[Any]:
    try:
        with pq.ParquetFile(shard, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except (pa.ArrowException, OSError, KeyError) as error:
        raise UsageError(f"Cannot read {shard}: {error}") from error
