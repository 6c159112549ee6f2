"""Zip and tar files. They are unpacked into the cache once, and read as folders."""

import lzma
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import filelock

from lowkey.console import note
from lowkey.data.eviction import explaining_disk_errors, keep, make_room
from lowkey.data.listing import digest, file_stamp, some
from lowkey.data.walking import MAX_DEPTH
from lowkey.errors import UsageError
from lowkey.files import cache_folder

ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
_ANY_SIZE = 2**30
_MAX_RATIO = 100  # of what is unpacked to the archive's size; images hardly compress
_BLOCK = 4096  # what the smallest file takes
_DAMAGE = (
    *(OSError, EOFError, ValueError, KeyError, RuntimeError),
    *(zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError),
)


def unpacked(folder: Path, names: Sequence[str]) -> Path:
    """A copy of these files of `folder`, in which each archive has become a folder."""
    key = digest(ascii([file_stamp(folder / name) for name in names]).encode())
    with explaining_disk_errors():
        entry = cache_folder() / "archives" / f"{key:016x}"
        keep(entry)
        entry.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(entry / ".lock"):
            if not (entry / "files").exists():
                note(f"Unpacking {some(list(filter(ARCHIVE.search, names)))} into the cache.")
                make_room(sum((folder / name).stat().st_size for name in names))
                _fill(entry, folder, names)
    return entry / "files"


def _fill(entry: Path, folder: Path, names: Sequence[str]) -> None:
    scratch = entry / "partial"
    shutil.rmtree(scratch, ignore_errors=True)  # what a killed process left
    try:
        for name in names:
            _unpack(folder / name, scratch / ARCHIVE.sub("", name))
        scratch.rename(entry / "files")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _unpack(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if not ARCHIVE.search(file.name):
        shutil.copyfile(file, target)
        return
    try:
        target.mkdir(exist_ok=True)
        room = max(_ANY_SIZE, _MAX_RATIO * file.stat().st_size)
        for name, size, content in _members(file):
            parts = [part for part in re.split(r"[\\/]", name) if part not in ("", ".")]
            path = target.joinpath(*parts)
            if ".." in parts or not path.is_relative_to(target):
                raise ValueError(f"its file {name!r} would land outside its folder")
            if len(parts) > MAX_DEPTH:
                raise ValueError(f"its folders are nested more than {MAX_DEPTH} deep")
            if (room := room - max(size, _BLOCK)) < 0:
                raise ValueError(f"it holds over 1 GB, and {_MAX_RATIO} times its own size")
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as copy:
                shutil.copyfileobj(content, copy)
    except _DAMAGE as error:
        raise UsageError(
            f"Cannot unpack {file}: {' '.join(str(error).split()).rstrip('.')}. "
            f"Unpack {file.name!r} yourself if you trust it, and pass the folder."
        ) from error


def _members(file: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    """Each file's name, size and content. A link in a tar file gives the file that it points to."""
    if file.suffix.lower() == ".zip":
        with zipfile.ZipFile(file, metadata_encoding="utf-8") as zipped:
            for info in zipped.infolist():
                if not info.filename.endswith(("/", "\\")):
                    with zipped.open(info) as content:
                        yield info.filename, info.file_size, content
    else:
        with tarfile.open(file) as tarred:
            for member in tarred:
                if reader := tarred.extractfile(member):
                    yield member.name, reader.raw.size, reader  # type: ignore[attr-defined]
            # tarfile takes a damaged or missing header for the end, which is all zeros.
            if set(tarred.fileobj.read(2**20)) != {0}:
                raise ValueError("it is damaged or cut short")
