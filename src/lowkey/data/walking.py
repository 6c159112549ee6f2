"""Listing folders without what operating systems and notebooks leave in them."""

import os
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from lowkey.errors import UsageError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".heic", ".heif"),
    *(".jfif", ".jpe", ".avif", ".ppm", ".pgm"),
)
MAX_DEPTH = 100
_JUNK = {
    *("__macosx", "thumbs.db", "desktop.ini", "icon\r", "@eadir", "$recycle.bin", "lost+found"),
    *("__pycache__", ".ipynb_checkpoints", ".git", ".cache", ".venv", "system volume information"),
}
_NUMBER = re.compile(r"\.\d")  # `.22 caliber` is not meant to be hidden


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


class Folder:
    """A folder's sorted `files` and `folders`. Each folder is listed once, when first needed."""

    def __init__(self, path: Path, depth: int = 0) -> None:
        self.path, self._depth = path, depth

    @property
    def files(self) -> list[str]:
        return self._entries[0]

    @property
    def folders(self) -> "dict[str, Folder]":
        return self._entries[1]

    def below(self, prefix: str = "") -> "Iterator[tuple[str, Folder]]":
        """This folder and all within it, each with the start of its files' relative paths."""
        yield prefix, self
        for name, folder in self.folders.items():
            yield from folder.below(f"{prefix}{name}/")

    def walk(self, prefix: str = "") -> Iterator[str]:
        """Every file, as a relative path."""
        return (start + name for start, folder in self.below(prefix) for name in folder.files)

    def images(self, prefix: str = "") -> Iterator[str]:
        return filter(is_image_name, self.walk(prefix))

    def passed_over(self) -> list[str]:
        """The hidden folders within, and the links back to a parent."""
        return [start + name for start, folder in self.below() for name in folder._entries[2]]

    @cached_property
    def _entries(self) -> "tuple[list[str], dict[str, Folder], list[str]]":
        if self._depth > MAX_DEPTH:
            top = self.path.parents[MAX_DEPTH - 1]
            raise UsageError(f"The folders in {top} are nested more than {MAX_DEPTH} deep.")
        try:
            with os.scandir(self.path) as listed:
                entries = sorted(listed, key=lambda entry: entry.name)
        except OSError as error:
            raise UsageError(f"Cannot list {self.path}: {error.strerror}.") from error
        files, folders, passed_over = [], {}, []
        for entry in entries:
            name = entry.name
            if name.lower() in _JUNK:
                continue
            if not _is_folder(entry):
                files += [] if name.startswith(".") else [name]
            elif (name.startswith(".") and not _NUMBER.match(name)) or self._leads_back(entry):
                passed_over.append(name)
            else:
                folders[name] = Folder(self.path / name, self._depth + 1)
        return files, folders, passed_over

    def _leads_back(self, entry: os.DirEntry[str]) -> bool:
        if not entry.is_symlink():
            return False
        target, here = Path(entry.path).resolve(), self.path.absolute()
        way = [here, *here.parents][: self._depth + 1]
        return any(folder.resolve().is_relative_to(target) for folder in way)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False
