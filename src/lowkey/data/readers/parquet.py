"""Parquet files, above all in the layout of the Hugging Face hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lowkey.data.listing import (
    UNLABELLED,
    Listing,
    Listings,
    Rows,
    Stamps,
    encode_labels,
    row_stamps,
    split_named,
    split_rows,
)
from lowkey.data.pictures import Picture, UnreadableImageError
from lowkey.data.readers.columns import PATH_NAMES, Columns, choose_column, matching
from lowkey.data.readers.table import Table, labels_and_splits, row_groups
from lowkey.data.walking import Folder
from lowkey.errors import UsageError

_BATCH_ROWS = 64
_TOP_ROWS = 1000
_BUFFER_BYTES = 2**20  # without a buffer, pyarrow reads a whole row group at once


def parquet_table(shards: list[Path], folder: Folder, top_only: bool = False) -> Table:
    """The columns of `shards` that could be paths, labels or splits, one file after another."""
    with _opened(shards[0]) as file:
        schema = file.schema_arrow
    cells: dict[str, list[Any]] = {field.name: [] for field in schema if _is_light(field.type)}
    for shard in shards:
        with _opened(shard) as file:
            for batch in islice(file.iter_batches(_TOP_ROWS, None, [*cells]), top_only or None):
                for name, values in cells.items():
                    values += batch.column(name).to_pylist()
    for name, values in cells.items():
        if not _is_plus_or_minus(values) or name in _declared_classes(schema):
            cells[name] = [None if v == UNLABELLED else v for v in values]  # a hidden label
    first = shards[0]
    return Table(cells, str(first), folder, split_named(first.stem), _declared_classes(schema))


def read_embedded(shards: list[Path], columns: Columns) -> Listings:
    """The rows of `shards`, or nothing if they hold only the paths of their images."""
    with _opened(shards[0]) as file:
        schema = file.schema_arrow
    encoded = [field.name for field in schema if _holds_bytes(field.type)]
    if not encoded:
        return {}
    image = choose_column("path", columns.path, schema.names, str(shards[0]), encoded)
    if image not in encoded:
        return {}
    counts = [_count_rows(shard) for shard in shards]
    starts = np.cumsum([0, *counts])

    def read(rows: Rows) -> Iterator[Picture | UnreadableImageError]:
        for shard, start, end in zip(shards, starts, starts[1:], strict=False):
            yield from _read_pictures(shard, image, rows[(start <= rows) & (rows < end)] - start)

    def stamps() -> Stamps:
        return np.concatenate(list(map(row_stamps, shards, [image] * len(shards), counts)))

    names = [f"{s.name}[{row}]" for s, n in zip(shards, counts, strict=True) for row in range(n)]
    table = parquet_table(shards, Folder(shards[0].parent))
    paths = set(matching(PATH_NAMES, schema.names)) - {columns.label, columns.group}
    table = replace(table, cells={n: cells for n, cells in table.cells.items() if n not in paths})
    labels, column, splits = labels_and_splits(table, image, names, columns)
    classes, positions = encode_labels(labels, table.declared.get(column))
    listing = Listing(names, classes, positions, read, stamps, origin=table.origin(column))
    return split_rows(replace(listing, groups=row_groups(table, image, columns)), splits)


def _is_plus_or_minus(values: list[Any]) -> bool:
    return 1 in values and all(value in (1, -1) for value in values)


def _holds_bytes(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _is_light(kind: Any) -> bool:
    """Not images, and not lists of floats, such as embeddings."""
    is_vector = pa.types.is_nested(kind) and any(
        pa.types.is_floating(kind.field(place).type) for place in range(kind.num_fields)
    )
    return not is_vector and not _holds_bytes(kind)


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
