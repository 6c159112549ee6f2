"""What every reader returns: one split's names and labels, and a way to its pictures."""

import hashlib
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lowkey.console import note
from lowkey.data.pictures import Picture, Pixels, UnreadableImageError
from lowkey.errors import UsageError

Rows: TypeAlias = NDArray[np.int64]
Stamps: TypeAlias = NDArray[np.uint64]

UNLABELLED = -1
UNSPLIT = "all"
SPLITS = ("train", "val", "test")
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class Listing:
    names: Sequence[str]
    classes: list[str]
    labels: Rows  # positions in `classes`, or UNLABELLED
    read: Callable[[Rows], Iterator[Picture | UnreadableImageError]]  # takes ascending rows
    stamps: Callable[[], Stamps] | None = None  # a number a row that changes with its file
    array: Pixels | None = None  # the pictures as (N, H, W, C), if they are held that way

    def select(self, rows: Rows) -> "Listing":
        stamps = self.stamps
        return Listing(
            [self.names[row] for row in rows.tolist()],
            self.classes,
            self.labels[rows],
            lambda wanted: self.read(rows[wanted]),
            (lambda: stamps()[rows]) if stamps else None,
            None if self.array is None else self.array[rows],
        )

    def under(self, folder: str) -> "Listing":
        return replace(self, names=[f"{folder}/{name}" for name in self.names])


# Keyed by members of SPLITS, or by UNSPLIT alone.
Listings: TypeAlias = dict[str, Listing]


def list_files(root: Path, names: list[str], labels: Sequence[object]) -> Listing:
    return Listing(
        names,
        *encode_labels(labels),
        read=lambda rows: (root / names[row] for row in rows.tolist()),
        stamps=lambda: np.array([file_stamp(root / name) for name in names], np.uint64),
    )


def digest(content: Any) -> int:
    """64 bits that stand for a buffer's bytes. SHA-1 is the quickest in the standard library."""
    return int.from_bytes(hashlib.sha1(content, usedforsecurity=False).digest()[:8])


def file_stamp(path: Path) -> int:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return digest(ascii(path).encode())
    # The change time gives away a replacement that kept the size and the modification time.
    facts = str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return digest(ascii(facts).encode())


def row_stamps(path: Path, part: str, count: int) -> Stamps:
    """For the rows of one `part` of a file, such as a column."""
    first = digest(ascii((file_stamp(path), part)).encode())
    return np.arange(count, dtype=np.uint64) + np.uint64(first)


def split_named(name: str) -> str | None:
    """The split that a name such as `Valid`, `seg_train` or `test-00001-of-00002` speaks of."""
    words = re.findall("[a-z]+", name.lower())
    splits = {SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def split_by_column(listing: Listing, values: Sequence[object], where: str) -> Listings:
    splits = np.array([SPLIT_WORDS.get(str(value).strip().lower(), "") for value in values])
    if not all(splits):
        row = int(np.argmax(splits == ""))
        raise UsageError(
            f"{where}: the split of {listing.names[row]} is {values[row]!r}. "
            "A split column may hold train, val and test; rename it if it means something else."
        )
    return {s: listing.select(np.flatnonzero(splits == s)) for s in SPLITS if s in splits}


def class_name(text: str) -> str:
    """One spelling for names that look the same: macOS stores accents apart from their letters."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def lookalikes(classes: Iterable[str]) -> list[str]:
    """Names that differ only in case or width. Single letters may: `A` and `a` are two shapes."""
    spellings: dict[str, list[str]] = {}
    for name in classes:
        key = unicodedata.normalize("NFKC", name)
        spellings.setdefault(key.casefold() if len(key) > 1 else key, []).append(name)
    return [name for names in spellings.values() if len(names) > 1 for name in names]


def sort_classes(names: Iterable[str]) -> list[str]:
    ordered = sorted(set(names))
    is_numeric = all(re.fullmatch(r"[-+]?[0-9]{1,18}", name) for name in ordered)
    return sorted(ordered, key=int) if is_numeric else ordered


def encode_labels(
    values: Sequence[object], declared: Sequence[str] | None = None
) -> tuple[list[str], Rows]:
    """The classes and each value's position among them. Integers index `declared`, if given."""
    declared = _distinct(declared) if declared else None
    try:
        name_of = {value: _label_name(value, declared) for value in set(values)}
    except TypeError:
        raise UsageError("Each image needs one label, a name or an integer, not a list.") from None
    found = [name for name in name_of.values() if name]
    classes = list(dict.fromkeys([*(declared or []), *sort_classes(found)]))
    position = {name: index for index, name in enumerate(classes)}
    code = {value: position.get(name, UNLABELLED) for value, name in name_of.items()}
    return classes, np.array([code[value] for value in values], np.int64)


def note_ignored(what: str, names: Sequence[str]) -> None:
    if names:
        note(f"Left out {what}: {some(names)}.")


def some(names: Sequence[str], count: int = 5) -> str:
    """The first few of `names`, for a message."""
    more = f" and {len(names) - count:,} more" if len(names) > count else ""
    return ", ".join(map(repr, names[:count])) + more


def _distinct(declared: Sequence[str]) -> list[str]:
    """Declared names, kept apart where two classes share one, as ImageNet's two cranes do."""
    names: dict[str, None] = {}
    for index, text in enumerate(declared):
        name = class_name(str(text)) or str(index)
        names[f"{name} ({index})" if name in names else name] = None
    return list(names)


def _label_name(value: object, declared: Sequence[str] | None) -> str:
    if value is None or value != value:
        return ""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        return class_name(value)
    if not isinstance(value, int | float) or value % 1 != 0:
        raise UsageError(f"The label {value!r} is not a class: labels are names or integers.")
    if declared is None:
        return str(value if isinstance(value, bool) else int(value))
    if not UNLABELLED <= value < len(declared):
        raise UsageError(f"The label {value} is outside the {len(declared)} named classes.")
    return "" if value == UNLABELLED else declared[int(value)]
