"""Writing files so that a crash loses nothing and a spreadsheet runs nothing."""

import csv
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

import platformdirs

_CONTROL = "\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff"  # and bytes that are not Unicode
_NEEDS_ESCAPE = re.compile(rf"^[\s=+\-@']|[{_CONTROL}]")
_NUMBER = re.compile(r"[-+][0-9]+(\.[0-9]+)?")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` once it is wholly written."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(scratch)):  # a full disk names no file
            error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def write_csv(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a table that neither a spreadsheet nor a terminal obeys. `unescaped` undoes that."""
    writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([_escaped(cell) for cell in row] for row in [header, *rows])


def _escaped(cell: object) -> object:
    """An apostrophe marks a cell as text, in which a backslash starts an escape."""
    if not isinstance(cell, str) or not _NEEDS_ESCAPE.search(cell) or _NUMBER.fullmatch(cell):
        return cell
    return "'" + re.sub(rf"[\\{_CONTROL}]", lambda found: ascii(found[0])[1:-1], cell)


def unescaped(cell: str) -> str:
    """The text that `write_csv` was given. Other people's apostrophes stay."""
    if not cell.startswith("'"):
        return cell
    escape = r"\\([\\tr]|x[0-9a-f]{2}|ud[89a-f][0-9a-f]{2})"
    text = re.sub(escape, lambda found: found[0].encode().decode("unicode_escape"), cell[1:])
    return text if _NEEDS_ESCAPE.search(text) else cell


def cache_folder() -> Path:
    """Where downloads, decoded images and features are kept. All of it can be made again."""
    folder = Path(os.environ.get("LOWKEY_CACHE") or platformdirs.user_cache_dir("lowkey"))
    folder.mkdir(parents=True, exist_ok=True)
    return folder
