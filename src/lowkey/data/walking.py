"""Listing folders without what operating systems and notebooks leave in them."""

import os
from collections.abc import Iterator
from pathlib import Path

from lowkey.errors import UsageError

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".heic", ".heif"),
    *(".jfif", ".jpe", ".avif", ".ppm", ".pgm"),
)
_JUNK = ("__macosx", "__pycache__", "thumbs.db", "desktop.ini", "icon\r", "@eadir", "$recycle.bin")


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def children(folder: Path) -> tuple[list[str], list[str]]:
    """The sorted names of the folders and of the files in `folder`."""
    folders: list[str] = []
    files: list[str] = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.name.startswith(".") and entry.name.lower() not in _JUNK:
                    (folders if _is_folder(entry) else files).append(entry.name)
    except OSError as error:
        raise UsageError(f"Cannot list {folder}: {error.strerror}.") from error
    return sorted(folders), sorted(files)


def walk(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[str]:
    """Every file under `folder`, as a relative path. Links are followed, but not in circles."""
    real = folder.resolve()
    if real not in ancestors:
        folders, files = children(folder)
        yield from files
        for name in folders:
            yield from (f"{name}/{file}" for file in walk(folder / name, (*ancestors, real)))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False
