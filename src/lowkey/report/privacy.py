"""A page gets shared, so it does not say where the user's files lie."""

import os
import re
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

# The folders of an absolute path in a sentence. A folder's name may hold single spaces.
_FOLDERS = re.compile(
    r"""(?<![^\s='"(\[])(?:~|[A-Za-z]:|\\)?[\\/](?:[^\s\\/,]+(?: [^\s\\/,=:]+)*[\\/])*(?=\S)"""
)


def shown_name(image: str) -> str:
    """A path within the data stays. Of any other, the file's name is enough beside its label."""
    path = PureWindowsPath(image)  # which reads the paths of every system
    return path.name if path.anchor or ".." in path.parts else image


def without_folders(stored: Any) -> Any:
    """Stored results, whose absolute paths keep only the folders that tell them apart."""
    found: set[tuple[str, ...]] = set()

    def shorten(folders: re.Match[str]) -> str:
        parts = PureWindowsPath(folders[0]).parts
        found.add(parts)
        top = 1 if parts[0] == "~" else 2  # the home folder, or one in the root
        kin = [other for other in found if other[:top] == parts[:top]]
        while parts[top:] and all(o[top:][:1] == parts[top:][:1] for o in kin):
            top += 1
        return "".join(f"{part}/" for part in parts[top:])

    def edit(text: str) -> str:
        return _FOLDERS.sub(shorten, from_home(text))

    _edited(stored, edit)  # a first pass finds every path
    return _edited(stored, edit)


def from_home(text: str) -> str:
    return text.replace(f"{Path('~').expanduser()}{os.sep}", f"~{os.sep}")


def _edited(value: Any, edit: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {edit(key): _edited(inner, edit) for key, inner in value.items()}
    if isinstance(value, list):
        return [_edited(inner, edit) for inner in value]
    return edit(value) if isinstance(value, str) else value
