"""Decoded images on disk, so that each file is decoded once and any number can be streamed.

A split has one file of pixels, which only grows, and an index that says whose pixels lie in which
slot. Writers take a lock; a reader needs none, because no slot is ever rewritten.
"""

import errno
import itertools
import math
import shutil
import tempfile
import threading
import uuid
import weakref
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np
import PIL
from numpy.typing import NDArray

from lowkey.console import note, progress_bar
from lowkey.data.decoding import Decoded, decode_all
from lowkey.data.listing import Listing, Rows, Stamps, digest
from lowkey.data.pictures import Pixels
from lowkey.data.view import View
from lowkey.errors import UsageError
from lowkey.files import cache_folder, replacing

_VERSION = 1  # raise it whenever decoding gives other pixels
_SLOT = np.dtype([("stamp", "<u8"), ("digest", "<u8"), ("aspect", "<f4")])
_SAVE_EVERY = 8192  # images that an interruption can cost


@dataclass(frozen=True)
class Job:
    """The pictures of a listing, as one view sees them."""

    listing: Listing
    view: View
    squeeze: bool = False

    @property
    def image_bytes(self) -> int:
        return math.prod(self.view.shape)

    def folder(self, identity: str) -> Path:
        how = _VERSION, PIL.__version__, self.view.shape, float(self.view.crop), self.squeeze
        return cache_folder() / "images" / f"{digest(ascii((identity, how)).encode()):016x}"

    def decode(self, rows: Rows) -> Iterator[Decoded | str]:
        return decode_all(self.listing.read(rows), self.view, squeeze=self.squeeze)


class CachedImages:
    """The readable pictures of a job, on disk. `rows` are their rows in the listing."""

    def __init__(self, job: Job, identity: str) -> None:
        self._job = job
        self.failures: dict[int, str] = {}
        self._index_path: Path | None = None
        with _explaining_disk_errors():
            if job.listing.stamps is None:  # nothing would tell whether such pictures changed
                stamps = np.arange(len(job.listing.labels), dtype=np.uint64)
                self._file: IO[bytes] = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
                index = self._extend(self._file, np.empty(0, _SLOT), stamps, lambda _: None)
            else:
                stamps = job.listing.stamps()
                self._index_path = job.folder(identity) / "index.npz"
                index = self._open_shared(self._index_path, stamps)
        weakref.finalize(self, self._file.close)
        slots = _find(stamps, index)
        self.rows = np.flatnonzero(slots >= 0)
        self._slots = slots[self.rows]
        self.digests: Stamps = index["digest"][self._slots]
        self.aspects: NDArray[np.float32] = index["aspect"][self._slots]
        self._checked = np.zeros(len(self.rows), bool)
        self._reading = threading.Lock()

    def read(self, positions: Rows) -> Pixels:
        """Plain reads, where a memory map would count the whole file as the process's memory."""
        images = np.empty((len(positions), *self._job.view.shape), np.uint8)
        slots = self._slots[positions]
        starts = np.flatnonzero(np.diff(slots, prepend=-2) != 1).tolist()
        with self._reading, _explaining_disk_errors():
            for start, end in zip(starts, [*starts[1:], len(slots)], strict=False):
                self._file.seek(int(slots[start]) * self._job.image_bytes)
                run = images[start:end]
                if self._file.readinto(run.data) != run.nbytes:  # type: ignore[attr-defined]
                    self._checked[positions[start:end]] = False
        unchecked = np.flatnonzero(~self._checked[positions])
        found = np.array([digest(images[i]) for i in unchecked.tolist()], np.uint64)
        intact = found == self.digests[positions[unchecked]]
        self._checked[positions[unchecked[intact]]] = True
        if not intact.all():
            damaged = unchecked[~intact]
            images[damaged] = self._decode_again(positions[damaged])
        return images

    def _decode_again(self, positions: Rows) -> Pixels:
        if self._index_path and self._index_path.exists():
            note("The image cache is damaged. Reading from the data; the next run rebuilds it.")
            with suppress(OSError):
                self._index_path.unlink()
        self._index_path = None
        unique, order = np.unique(positions, return_inverse=True)
        images = []
        for position, result in zip(unique, self._job.decode(self.rows[unique]), strict=True):
            if isinstance(result, str) or digest(result[0]) != int(self.digests[position]):
                name = self._job.listing.names[self.rows[position]]
                raise UsageError(f"The image cache is damaged, and {name} has changed since.")
            images.append(result[0])
        return np.stack(images)[order]

    def _open_shared(self, index_path: Path, stamps: Stamps) -> NDArray[Any]:
        folder = index_path.parent
        folder.mkdir(parents=True, exist_ok=True)
        with _locked(folder):
            path, index = _usable_index(index_path, stamps, self._job.image_bytes)
            for leftover in {*folder.glob("*.pixels"), *folder.glob(".*.partial")} - {path}:
                with suppress(OSError):  # Windows keeps a file that another run is reading
                    leftover.unlink()

            def save(grown: NDArray[Any]) -> None:
                with replacing(index_path) as scratch, scratch.open("wb") as file:
                    np.savez(file, name=path.stem, index=grown)

            with path.open("ab") as pixels:
                index = self._extend(pixels, index, stamps, save)
            self._file = path.open("rb")
        return index

    def _extend(
        self,
        pixels: IO[bytes],
        index: NDArray[Any],
        stamps: Stamps,
        save: Callable[[NDArray[Any]], None],
    ) -> NDArray[Any]:
        """Append the pictures that `index` lacks. Unreadable ones are tried again every time."""
        missing = np.flatnonzero(_find(stamps, index) < 0)
        if not len(missing):
            return index
        pixels.truncate(len(index) * self._job.image_bytes)  # what an interrupted writer left
        needed = len(missing) * self._job.image_bytes
        if needed > shutil.disk_usage(cache_folder()).free:
            raise OSError(errno.ENOSPC, f"Not enough space for {needed / 1e6:,.0f} MB of images")
        with progress_bar("Decoding", len(missing)) as advance:
            results = zip(missing.tolist(), self._job.decode(missing), strict=True)
            for _ in range(0, len(missing), _SAVE_EVERY):
                added = []
                for row, result in itertools.islice(results, _SAVE_EVERY):
                    if isinstance(result, str):
                        self.failures[row] = result
                    else:
                        pixels.write(result[0].data)
                        added.append((stamps[row], digest(result[0]), result[1]))
                    advance(1)
                if added:
                    pixels.flush()
                    index = np.concatenate([index, np.array(added, _SLOT)])
                    save(index)
        return index


def _usable_index(index_path: Path, stamps: Stamps, image_bytes: int) -> tuple[Path, NDArray[Any]]:
    """The pixel file and its index; new ones if they are absent, damaged or mostly out of date."""
    with suppress(OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile):
        with index_path.open("rb") as file, np.load(file, allow_pickle=False) as saved:
            path = index_path.with_name(f"{saved['name']}.pixels")
            index = saved["index"]
        is_whole = index.dtype == _SLOT and path.stat().st_size >= len(index) * image_bytes
        if is_whole and 2 * np.count_nonzero(_find(stamps, index) >= 0) >= len(index):
            return path, index
    return index_path.with_name(f"{uuid.uuid4().hex}.pixels"), np.empty(0, _SLOT)


def _find(stamps: Stamps, index: NDArray[Any]) -> Rows:
    """The slot of each stamp, or -1."""
    if not len(index):
        return np.full(len(stamps), -1)
    order = np.argsort(index["stamp"], kind="stable")
    slots = order[np.searchsorted(index["stamp"][order], stamps).clip(max=len(index) - 1)]
    return np.where(index["stamp"][slots] == stamps, slots, -1)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = filelock.FileLock(folder / "lock")
    try:
        lock.acquire(timeout=2)
    except filelock.Timeout:
        note("Waiting for another process, which is decoding the same images.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _explaining_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise UsageError(
            f"Cannot use the image cache{where}: {error.strerror or error}. "
            "Make room, or set LOWKEY_CACHE to a writable folder on a disk that has some."
        ) from error
