"""Working out how a file or a folder holds its images."""

import re
from contextlib import suppress
from pathlib import Path

from lowkey.console import note, warn
from lowkey.data.listing import UNSPLIT, Listings, note_ignored, some, split_named
from lowkey.data.readers.agreement import check_other_tables, has_classes, real_paths, reconcile
from lowkey.data.readers.archives import ARCHIVE, unpacked
from lowkey.data.readers.columns import Columns
from lowkey.data.readers.folders import (
    enclosing_folder,
    holds_data,
    is_packed,
    read_class_folders,
    split_folders,
)
from lowkey.data.readers.imagenet import is_imagenet
from lowkey.data.readers.label_files import (
    TABLES,
    is_label_file,
    open_table,
    read_inner_label_files,
    read_label_files,
)
from lowkey.data.readers.npz import read_npz
from lowkey.data.readers.official import read_official
from lowkey.data.readers.table import read_table
from lowkey.data.walking import Folder, is_image_name
from lowkey.errors import UsageError

_UNREAD_ARCHIVES = (".gz", ".7z", ".rar")
_MAY_HOLD_LABELS = (*TABLES, ".json", ".xlsx", ".xls", ".ods", ".mat")
_NESTED_ARCHIVES = 2


def read_path(path: Path, columns: Columns, archives: int = 0) -> Listings:
    """`archives` counts those that `path` was unpacked from."""
    folder = Folder(path if path.is_dir() else path.parent)
    if archives < _NESTED_ARCHIVES and (names := _to_unpack(path, folder)):
        copy = unpacked(folder.path, names) / ("" if path.is_dir() else ARCHIVE.sub("", path.name))
        try:
            return read_path(copy, columns, archives + 1)
        except UsageError as error:
            message = str(error).replace(str(copy), str(path))
            raise UsageError(f"{message} To change or pass a part of it, unpack it.") from error
    if not path.is_dir():
        return _read_file(folder, path, columns)
    reader = _Reader(columns)
    listings = reader.read(folder)
    if not any(listing.has_labels for listing in listings.values()):
        raise _without_labels(folder, bool(listings))
    if columns != Columns() and not reader.used:
        raise UsageError(f"{path} has class folders, and no table with the columns you name.")
    _name_the_rest(folder, listings, reader.used)
    has_test = "test" in listings and listings["test"].has_labels
    if (
        "val" in listings
        and not has_test
        and all(is_imagenet(p.classes) for p in listings.values())
    ):
        note("The classes are ImageNet's, so `val` is the test split, as is usual for it.")
        listings["test"] = listings.pop("val")
    return listings


def _to_unpack(path: Path, folder: Folder) -> list[str]:
    """An archive; or, of a folder without images, its archives and its label files."""
    if not path.is_dir():
        return [path.name] if ARCHIVE.search(path.name) else []
    if any(is_image_name(name) or is_packed(name) for name in folder.walk()):
        return []
    archives = list(filter(ARCHIVE.search, folder.walk()))
    if len(archives) > 1 and not all(split_named(Path(name).name) for name in archives):
        raise UsageError(f"{path} holds {some(archives)}. Pass one of them, or unpack them all.")
    return archives and [*archives, *filter(is_label_file, folder.walk())]


def _read_file(folder: Folder, path: Path, columns: Columns) -> Listings:
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return read_npz(path, columns)
    if suffix == ".parquet" and (embedded := _read_shards([path], columns)):
        return embedded
    if suffix in TABLES:
        return read_table(open_table(folder, path.name, columns), columns)[0]
    if suffix in _UNREAD_ARCHIVES:
        raise UsageError(f"{path} is an archive. Unpack it first, and pass the folder.")
    if suffix in _MAY_HOLD_LABELS:
        raise UsageError(f"lowkey does not read {suffix} files. Save {path} as CSV, and pass that.")
    raise UsageError(f"{path} is not a folder, an archive, or a CSV, JSONL, Parquet or NPZ file.")


def _read_shards(shards: list[Path], columns: Columns) -> Listings:
    from lowkey.data.readers.parquet import read_embedded  # pyarrow is slow to import

    return read_embedded(shards, columns)


class _Reader:
    """Reads folders, and remembers the files and the whole folders that it made use of."""

    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self.used: set[Path] = set()

    def read(self, folder: Folder) -> Listings:
        if official := read_official(folder):
            self.used.add(folder.path)
            return official
        if snapshot := _hub_snapshot(folder):
            self.used |= {inner.path for inner in folder.folders.values()} - {snapshot.path.parent}
            start = f"snapshots/{snapshot.path.name}"
            return {split: part.under(start) for split, part in self.read(snapshot).items()}
        if packed := self._read_packed(folder):
            return packed
        names = [name for name, inner in folder.folders.items() if holds_data(inner)]
        by_folders: Listings = {}
        refusal = None
        try:
            by_folders = self._read_subfolders(folder, names)
        except UsageError as error:  # the folders need not make sense without a table
            refusal = error
        files, complaints = read_label_files(folder, self.columns, has_classes(by_folders))
        if not files and not refusal and len(names) > 1 and set(by_folders) <= {UNSPLIT}:
            files = read_inner_label_files(folder, self.columns)
        if files:
            self.used |= {file.path for file in files}
            return reconcile(folder, files, by_folders, self.columns)
        if not has_classes(by_folders) and (causes := [*complaints, *filter(None, [refusal])]):
            raise causes[0]
        check_other_tables(folder, by_folders)
        for complaint in complaints:
            warn("unused-table", str(complaint))
        return by_folders

    def _read_packed(self, folder: Folder) -> Listings:
        """Files that hold the images themselves. Beside images, most are by-products."""
        listings: Listings = {}
        paths = [folder.path / name for name in folder.files if is_packed(name)]
        # A picture beside them may be a preview, unless a table lists it.
        images = (
            folder.images()
            if any(map(is_label_file, folder.files))
            else (n for n in folder.images() if "/" in n)
        )
        is_alone = bool(paths) and not any(images)
        shards: dict[str, list[Path]] = {}
        for path in paths:
            if path.suffix.lower() == ".parquet" and (is_alone or is_label_file(path.name)):
                shards.setdefault(split_named(path.stem) or UNSPLIT, []).append(path)
        for split, group in shards.items():
            if (split != UNSPLIT or len(shards) == 1) and (
                found := _read_shards(group, self.columns)
            ):
                _merge(listings, found, split, group[0])
                self.used.update(group)
        arrays = [path for path in paths if path.suffix.lower() == ".npz" and is_alone]
        if not listings:
            if len(arrays) > 1 and not all(split_named(path.stem) for path in arrays):
                raise UsageError(f"{folder.path} holds {some([p.name for p in arrays])}. Pass one.")
            for path in arrays:
                _merge(
                    listings, read_npz(path, self.columns), split_named(path.stem) or UNSPLIT, path
                )
                self.used.add(path)
        return listings

    def _read_subfolders(self, folder: Folder, names: list[str]) -> Listings:
        """Splits, one enclosing folder, or classes."""
        parts = split_folders(folder, names)
        if not parts and (only := enclosing_folder(folder, names)):
            parts, names = {UNSPLIT: only}, [only]
        if not parts:
            return read_class_folders(folder, names)
        listings: Listings = {}
        others = [name for name in names if name not in parts.values()]
        held = {name for part in parts.values() for name in folder.folders[part].folders}
        if "train" not in parts and held and held <= set(others):  # cat/, dog/, test/cat/
            _merge(listings, read_class_folders(folder, others), "train", folder.path)
        elif len(parts) == 1 and others:
            raise UsageError(
                f"Is {folder.path / next(iter(parts.values()))} a split, or a class like "
                f"{some(others)}? If a class, rename it. If a split, call the other splits train, "
                "val and test, and move the rest away."
            )
        for split, name in parts.items():
            found = {s: part.under(name) for s, part in self.read(folder.folders[name]).items()}
            _merge(listings, found, split, folder.path / name)
        return listings


def _hub_snapshot(folder: Folder) -> Folder | None:
    """The current revision, of a data set in Hugging Face's cache."""
    with suppress(OSError, KeyError, ValueError):
        return folder.folders["snapshots"].folders[(folder.path / "refs/main").read_text().strip()]
    return None


def _merge(listings: Listings, found: Listings, split: str, origin: Path) -> None:
    """Add what a file or folder named for `split` holds, which may be splits of its own."""
    for inner, listing in found.items():
        name = split if inner == UNSPLIT else inner
        if name in listings:
            raise UsageError(f"{origin} gives a second {name} split. Merge them, or remove one.")
        listings[name] = listing


def _without_labels(folder: Folder, has_images: bool) -> UsageError:
    path = folder.path
    if not has_images and (several := [n for n, f in folder.folders.items() if holds_data(f)]):
        return UsageError(f"There are no class folders in {path}. Try one of {some(several)}.")
    advice = "Put each class in a folder of its own, or list paths and labels in labels.csv."
    if not has_images and (packed := [n for n in folder.files if n.endswith(_UNREAD_ARCHIVES)]):
        advice = f"Unpack {some(packed)} first."
    elif tables := list(filter(_may_hold_labels, folder.walk())):
        advice = (
            f"If {some(tables)} has them, pass that file as a CSV, "
            "or call it labels.csv, or train.csv, val.csv or test.csv for a split."
        )
    if has_images:
        return UsageError(f"The images in {path} have no labels. {advice}")
    return UsageError(f"There are no images in {path}. {advice}")


def _may_hold_labels(name: str) -> bool:
    return name.lower().endswith(_MAY_HOLD_LABELS) and not re.search("(?i)readme|licen[cs]e", name)


def _name_the_rest(folder: Folder, listings: Listings, used: set[Path]) -> None:
    """Whatever is neither an image of the data nor a source of its labels is named, once."""
    if folder.path in used:
        return
    starts = tuple(path.relative_to(folder.path).as_posix() + "/" for path in used)
    listed = {name for listing in listings.values() for name in listing.names}
    rest = [n for n in folder.walk() if n not in listed and not f"{n}/".startswith(starts)]
    if any(map(is_image_name, rest)):  # a table may spell their paths in another way
        real = real_paths(folder.path)
        listed = set(map(real, listed))
        rest = [name for name in rest if real(name) not in listed]
    if tables := list(filter(_may_hold_labels, rest)):
        tables.sort(key=lambda name: name.count("/"))
        warn("unused-table", f"Took no labels from {some(tables)}.")
    # A folder of which nothing is used is named in place of its files.
    unused = set(rest)
    whole = {start for start, inner in folder.below() if unused.issuperset(inner.walk(start))}
    names = [_outermost(name, whole) for name in rest if not _may_hold_labels(name)]
    left = [*folder.passed_over(), *dict.fromkeys(names)]
    note_ignored("what is hidden, repeated, unlisted or no image", left)


def _outermost(name: str, folders: set[str]) -> str:
    ends = (place for place, char in enumerate(name) if char == "/")
    return next((name[:end] for end in ends if name[: end + 1] in folders), name)
