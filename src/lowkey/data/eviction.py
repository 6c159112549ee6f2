"""Keeping the cache within its limit, without taking anything from a running job.

An entry is a file or folder at `KIND/NAME` in the cache, and its modification time is its last use.
"""

import errno
import functools
import math
import os
import re
import shutil
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import filelock

from lowkey.console import note
from lowkey.errors import UsageError
from lowkey.files import cache_folder

DEFAULT_LIMIT_GB = 50
SCRATCH = "scratch"  # the kind of entry that only the job that made it can use

_PACK = r"[0-9a-f]{16}-[0-9a-f]{32}\.pack"
# Only these names are ever removed: LOWKEY_CACHE may be a folder that has an `images` of its own.
_NAMES = {
    **dict.fromkeys(("images", "stamps", "grey", "archives"), _PACK + "|[0-9a-f]{16}"),
    **dict.fromkeys(("features", SCRATCH), _PACK + "|[0-9a-f]{32}"),
    "downloads": "cifar10|cifar100|fashion-mnist|svhn",
}


class Entry(NamedTuple):
    last_used: float
    path: Path
    size: int
    in_use: bool


class Lease:
    """Keeps entries from eviction until it is garbage, or its process ends in any way.

    It is a list of names on disk, which counts for as long as a lock beside it is held.
    """

    def __init__(self) -> None:
        self._held: list[Path] = []

    def hold(self, paths: Iterable[Path]) -> None:
        """Entries need not exist yet. One that exists after this call stays."""
        paths = list(paths)
        with _evicting(), self._list.open("a", encoding="utf-8") as file:
            file.writelines(f"{path.parent.name}/{path.name}\n" for path in paths)
        self._held += paths
        _touch(paths)

    @functools.cached_property
    def _list(self) -> Path:
        """Made at its first use, since small arrays load without a writable cache."""
        path = cache_folder() / "locks" / f"{uuid.uuid4().hex}.lease"
        lock = filelock.FileLock(f"{path}.lock", thread_local=False)
        lock.acquire()
        weakref.finalize(self, _end_lease, lock, path, self._held)
        return path


@functools.cache
def keep(entry: Path) -> Lease:
    """Hold an entry until this process ends. It is for data that is read from the cache."""
    lease = Lease()
    lease.hold([entry])
    return lease


def size_limit() -> int:
    """In bytes."""
    text = os.environ.get("LOWKEY_CACHE_LIMIT") or str(DEFAULT_LIMIT_GB)
    with suppress(ValueError):
        if 0 <= (limit := 1e9 * float(text.strip().upper().removesuffix("GB"))) < math.inf:
            return round(limit)
    raise UsageError(f"LOWKEY_CACHE_LIMIT should be a number of gigabytes, not {text!r}.")


def size_text(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def entries() -> list[Entry]:
    """The least recently used comes first."""
    with _evicting():
        held = _held_names()
    found = []
    for kind, pattern in _NAMES.items():
        for path in (cache_folder() / kind).glob("*"):
            if re.fullmatch(pattern, path.name):
                with suppress(FileNotFoundError):  # another process has just removed it
                    in_use = f"{kind}/{path.name}" in held
                    found.append(Entry(path.lstat().st_mtime, path, _size(path), in_use))
    return sorted(found)


def make_room(needed: int) -> None:
    """Evict until `needed` more bytes fit in the limit and on the disk. One job may need more."""
    if not needed:
        return
    limit, found = size_limit(), entries()
    free = shutil.disk_usage(cache_folder()).free
    idle = [entry for entry in found if not entry.in_use]
    if needed > (most := free + sum(entry.size for entry in idle)):
        raise OSError(
            errno.ENOSPC, f"Not enough space for {size_text(needed)}, only for {size_text(most)}"
        )
    if needed > limit:
        note(
            f"This needs {size_text(needed)} of cache, more than its limit of {size_text(limit)}. "
            "To keep it all once other data is loaded, set LOWKEY_CACHE_LIMIT to more gigabytes."
        )
    excess = needed + max(sum(entry.size for entry in found) - limit, -free)
    for entry in sorted(idle, key=lambda entry: entry.path.parent.name != SCRATCH):
        if (excess > 0 or entry.path.parent.name == SCRATCH) and evict(entry.path):
            excess -= entry.size


def evict(path: Path) -> bool:
    """Remove an entry unless a job holds it, and say whether it went."""
    doomed = cache_folder() / SCRATCH / uuid.uuid4().hex
    with _evicting():
        if f"{path.parent.name}/{path.name}" in _held_names():
            return False
        try:
            # Moved in one step, so that nobody finds half of a folder and takes it for the whole.
            doomed.parent.mkdir(exist_ok=True)
            path.rename(doomed)
        except OSError:
            return False
    if doomed.is_dir() and not doomed.is_symlink():
        shutil.rmtree(doomed, ignore_errors=True)
    else:
        doomed.unlink(missing_ok=True)
    return True


@contextmanager
def explaining_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise UsageError(
            f"Cannot use the cache{where}: {error.strerror or error}. "
            "Make room, or set LOWKEY_CACHE to a writable folder on a disk that has some."
        ) from error


def _evicting() -> filelock.BaseFileLock:
    """Held for a moment, so that no lease begins between the check of an entry and its removal."""
    return filelock.FileLock(cache_folder() / "locks" / "eviction")


def _held_names() -> set[str]:
    names: set[str] = set()
    for path in (cache_folder() / "locks").glob("*.lease"):
        lock = filelock.FileLock(f"{path}.lock")
        try:
            lock.acquire(timeout=0)
        except (filelock.Timeout, PermissionError):  # the second is another user's lock
            with suppress(FileNotFoundError):
                names.update(path.read_text(encoding="utf-8").splitlines())
        else:
            _end_lease(lock, path, [])  # its process was killed
    return names


def _end_lease(lock: filelock.BaseFileLock, path: Path, held: list[Path]) -> None:
    _touch(held)
    lock.release()
    for file in (path, Path(lock.lock_file)):
        with suppress(OSError):
            file.unlink()


def _touch(paths: list[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            os.utime(path)


def _size(path: Path) -> int:
    if path.is_symlink() or not path.is_dir():
        return path.lstat().st_size
    files = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    return sum(file.lstat().st_size for file in files)
