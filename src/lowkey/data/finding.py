"""The images that a user means by some files and folders."""

import os
from collections.abc import Iterable
from pathlib import Path

from lowkey.data.listing import note_ignored
from lowkey.data.pictures import UnreadableImageError, opened
from lowkey.data.walking import Folder, is_image_name
from lowkey.errors import UsageError


def image_files(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The named files, and whatever in the named folders has an image's name or content."""
    files: list[Path] = []
    others: list[Path] = []
    for path in map(Path, paths):
        if path.is_dir():
            folder = Folder(path)
            for name in folder.walk():
                (files if is_image_name(name) or _opens(path / name) else others).append(
                    path / name
                )
            others += [path / name for name in folder.passed_over()]
        elif path.exists() or path.is_symlink():
            files.append(path)
        else:
            raise UsageError(f"{path} does not exist.")
    note_ignored("what is hidden, or no image in a supported format", list(map(str, others)))
    return files


def _opens(path: Path) -> bool:
    try:
        with opened(path):
            return True
    except UnreadableImageError:
        return False
