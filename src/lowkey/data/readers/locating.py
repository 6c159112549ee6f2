"""The files that the cells of a table name."""

import functools
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from lowkey.data.listing import some, split_named
from lowkey.data.walking import Folder, is_image_name
from lowkey.errors import UsageError

_SEARCH_DEPTH = 4
_IMAGE_FOLDER = re.compile(r"(^|/)(jpeg)?(images?|imgs?)/$", re.IGNORECASE)


def locate(folder: Folder, cells: Sequence[str], split: str, where: str) -> list[str | None]:
    """Each cell's file, relative to `folder`, or None. An extension may be left out.

    Paths start from `folder`, or else from folders in it, or else from its parent.
    """
    for start in ("", None, "../"):
        found = _search(folder, cells, split) if start is None else _from(folder, start, cells)
        for cell, files in zip(cells, found, strict=True):
            if len(files) > 1:
                raise UsageError(
                    f"{where}: {cell!r} may be any of {some(files)}. "
                    f"Write each path in full, as in {files[0]}."
                )
        if any(found):
            break
    return [files[0] if files else None for files in found]


def _from(folder: Folder, start: str, cells: Sequence[str]) -> list[list[str]]:
    @functools.cache
    def listed(parent: str) -> dict[str, list[str]]:
        for spelling in (parent, _composed(parent), unicodedata.normalize("NFD", parent)):
            with suppress(UsageError, ValueError):
                return _by_name(spelling, Folder(folder.path / spelling).files)
        return {}

    def files(cell: str) -> list[str]:
        name = start + cell.replace("\\", "/")
        for spelling in dict.fromkeys((start + cell, name)) if is_image_name(cell) else ():
            if os.path.isfile(os.path.join(folder.path, spelling)):  # noqa: PTH113, PTH118
                return [spelling]
        parent, slash, last = name.rpartition("/")
        return listed(parent + slash).get(_composed(last), [])

    return [files(cell) if cell else [] for cell in cells]


def _search(folder: Folder, cells: Sequence[str], split: str) -> list[list[str]]:
    """Of rival folders, that of the `split` wins, and then one called `images`."""
    ends = [_composed(cell.replace("\\", "/")).removeprefix("./") for cell in cells]
    wanted = set(map(posixpath.basename, ends))
    index: dict[str, list[str]] = defaultdict(list)
    for start, files in _listable(folder, "", _SEARCH_DEPTH + max(e.count("/") for e in ends)):
        for name, paths in _by_name(start, files).items():
            if name in wanted:
                index[name] += paths
    found = []  # for each cell, the folder that it would start from, and the file
    for end in ends:
        parent = end[: end.rfind("/") + 1]
        homes = [(_composed(p[: p.rfind("/") + 1]), p) for p in index[end.removeprefix(parent)]]
        found.append(
            [(h.removesuffix(parent), p) for h, p in homes if f"/{h}".endswith(f"/{parent}")]
        )
    rules: list[Callable[[str], object]] = [lambda h: split_named(h) == split, _IMAGE_FOLDER.search]
    for wins in map(functools.cache, rules):
        # A folder that loses once is out, so that a missing image is not taken from it.
        ties = (rivals for rivals in found if any(wins(home) for home, _ in rivals))
        losers = {home for rivals in ties for home, _ in rivals if not wins(home)}
        found = [[rival for rival in rivals if rival[0] not in losers] for rivals in found]
    return [[path for _, path in rivals] for rivals in found]


def _listable(folder: Folder, start: str, depth: int) -> Iterator[tuple[str, list[str]]]:
    with suppress(UsageError):  # a table may lie beside other people's folders
        yield start, folder.files
        for name, inner in folder.folders.items() if depth else ():
            yield from _listable(inner, f"{start}{name}/", depth - 1)


def _by_name(start: str, files: list[str]) -> dict[str, list[str]]:
    """The paths of the files by their names, and of images also without the extension."""
    index = defaultdict(list)
    for file in files:
        name, path = _composed(file), start + file
        index[name].append(path)
        if is_image_name(name):
            index[name.rpartition(".")[0]].append(path)
    return index


def _composed(name: str) -> str:
    """macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name)
