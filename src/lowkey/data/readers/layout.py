"""Working out how a file or a folder holds its images, and reading class folders."""

from pathlib import Path

from lowkey.console import note
from lowkey.data.listing import (
    SPLIT_WORDS,
    UNLABELLED,
    UNSPLIT,
    Listing,
    Listings,
    list_files,
    note_ignored,
    some,
    split_named,
)
from lowkey.data.readers.columns import Columns
from lowkey.data.readers.memory import read_npz
from lowkey.data.readers.official import WORDNET_ID, read_official
from lowkey.data.readers.table import NotATableError, read_table
from lowkey.data.walking import children, is_image_name, walk
from lowkey.errors import UsageError

_TABLES = (".csv", ".tsv")
_CONTAINERS = (".parquet", ".npz")
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
_MAX_DEPTH = 8  # of enclosing folders; more means links in a circle


def read_path(path: Path, columns: Columns) -> Listings:
    if not path.is_dir():
        return _read_files([path], columns)
    listings = _read_folder(path, columns, 0)
    if not listings:
        archives = [name for name in children(path)[1] if name.lower().endswith(_ARCHIVES)]
        hint = f"Unpack {some(archives)} first." if archives else "Give each class its own folder."
        raise UsageError(f"There are no images in {path}. {hint}")
    if not any(map(_has_labels, listings.values())):
        raise UsageError(
            f"The images in {path} have no labels. "
            "Put each class in a folder of its own, or list paths and labels in a CSV file."
        )
    is_imagenet = all(WORDNET_ID.fullmatch(c) for part in listings.values() for c in part.classes)
    if is_imagenet and "val" in listings and not _has_labels(listings.get("test")):
        note("The classes are ImageNet's, so `val` is the test split, as is usual for it.")
        listings["test"] = listings.pop("val")
    return listings


def _read_files(paths: list[Path], columns: Columns) -> Listings:
    """One file, or the shards of one Parquet table."""
    path, suffix = paths[0], paths[0].suffix.lower()
    if suffix == ".parquet":
        from lowkey.data.readers.parquet import read_parquet  # pyarrow is slow to import

        return read_parquet(paths, columns)
    if len(paths) > 1:
        names = some([path.name for path in paths])
        raise UsageError(f"{path.parent} holds {names}. Pass the one that you mean.")
    if suffix == ".npz":
        return read_npz(path, columns)
    if suffix in (*_TABLES, ".txt"):
        return read_table(path, columns)
    hint = (
        "Unpack it first" if suffix in _ARCHIVES else "Pass a folder, or a CSV, Parquet or NPZ file"
    )
    raise UsageError(f"Cannot read labelled images from {path}. {hint}.")


def _read_folder(folder: Path, columns: Columns, depth: int) -> Listings:
    if depth > _MAX_DEPTH:
        raise UsageError(f"{folder} lies more than {_MAX_DEPTH} enclosing folders deep.")
    folders, files = children(folder)
    if official := read_official(folder, folders, files):
        return official
    folders = [name for name in folders if _holds_data(folder / name)]
    tables = [folder / name for name in files if name.lower().endswith(_TABLES)]
    for suffix in _CONTAINERS:
        paths = [folder / name for name in files if name.lower().endswith(suffix)]
        # Beside class folders, such a file is more likely a by-product than the data.
        if paths and (len(folders) < 2 or columns != Columns() or _any_named_for_a_split(paths)):
            return _read_by_name(paths, columns)
    usable, complaint = _usable_tables(tables, columns)
    if usable and (columns != Columns() or _any_named_for_a_split(list(usable))):
        return _read_by_name(list(usable), columns, usable)

    loose = any(map(is_image_name, files))
    if splits := _split_folders(folder, folders):
        listings = _read_split_folders(folder, splits, columns, depth)
        if not usable:
            others = [name for name in folders if name not in splits.values()]
            note_ignored("folders that are not splits", others)
            note_ignored("images outside the splits", list(filter(is_image_name, files)))
    elif len(folders) == 1 and _is_wrapper(folder / folders[0]) and not (usable or loose):
        inner = _read_folder(folder / folders[0], columns, depth + 1)
        listings = {split: listing.under(folders[0]) for split, listing in inner.items()}
    else:
        listings = _read_class_folders(folder, folders, files)

    has_classes = any(len(listing.classes) > 1 for listing in listings.values())
    if usable:
        from_table = _read_by_name(list(usable), columns, usable)
        if not has_classes:
            return from_table
        if _labelled_names(from_table) != _labelled_names(listings):
            raise UsageError(
                f"{folder} has class folders, and {next(iter(usable)).name} labels its images "
                "differently. Pass that file to use it, or move it away to use the folders."
            )
        return from_table if UNSPLIT in listings else listings
    if complaint and not has_classes:
        raise complaint
    return listings


def _usable_tables(
    tables: list[Path], columns: Columns
) -> tuple[dict[Path, Listings], UsageError | None]:
    """The tables that label images, and why the most promising of the others does not."""
    usable, complaints = {}, []
    for table in tables:
        if "submission" in table.name.lower():  # Kaggle's template, with made-up labels
            continue
        try:
            listings = read_table(table, columns)
        except UsageError as error:
            if split_named(table.stem) and not isinstance(error, NotATableError):
                raise
            complaints.append(error)
        else:
            if any(map(_has_labels, listings.values())):
                usable[table] = listings
    complaints.sort(key=lambda error: isinstance(error, NotATableError))
    return usable, next(iter(complaints), None)


def _read_by_name(
    paths: list[Path], columns: Columns, known: dict[Path, Listings] | None = None
) -> Listings:
    """Files called `train.csv` or `test-00000-of-00002.parquet` are those splits."""
    by_split: dict[str, list[Path]] = {}
    for path in paths:
        by_split.setdefault(split_named(path.stem) or UNSPLIT, []).append(path)
    if len(by_split) > 1:
        note_ignored("files that name no split", [p.name for p in by_split.pop(UNSPLIT, [])])
    listings: Listings = {}
    for split, files in by_split.items():
        found = known[files[0]] if known and len(files) == 1 else _read_files(files, columns)
        _merge(listings, found, split, files[0])
    return listings


def _read_split_folders(
    folder: Path, splits: dict[str, str], columns: Columns, depth: int
) -> Listings:
    listings: Listings = {}
    for split, name in splits.items():
        found = _read_folder(folder / name, columns, depth + 1)
        _merge(
            listings, {s: listing.under(name) for s, listing in found.items()}, split, folder / name
        )
    return listings


def _merge(listings: Listings, found: Listings, split: str, origin: Path) -> None:
    """Add what a file or folder named for `split` holds, which may be splits of its own."""
    for inner, listing in found.items():
        name = split if inner == UNSPLIT else inner
        if name in listings:
            raise UsageError(f"{origin} gives a second {name} split. Merge them, or remove one.")
        listings[name] = listing


def _split_folders(folder: Path, folders: list[str]) -> dict[str, str]:
    """The folder of each split. Names alone cannot tell: `train` is also a vehicle."""
    named = {name: split for name in folders if (split := split_named(name))}
    nested = [name for name in named if _is_wrapper(folder / name)]
    is_split = (
        any(name.lower() in SPLIT_WORDS for name in nested)
        or len({named[name] for name in nested}) > 1
        or (len(named) == len(folders) and len(set(named.values())) > 1)
    )
    splits: dict[str, str] = {}
    for name, split in named.items() if is_split else ():
        if split in splits:
            raise UsageError(
                f"{folder} has two folders for the {split} split, {splits[split]!r} and {name!r}. "
                "Merge them, or move one away."
            )
        splits[split] = name
    return splits


def _is_wrapper(folder: Path) -> bool:
    """Whether `folder` holds classes or tables, and is not itself a class of images."""
    folders, files = children(folder)
    if not any(map(is_image_name, files)):
        return True
    labelled = [name for name in files if name.lower() in ("metadata.csv", "labels.csv")]
    return bool(labelled) or sum(_holds_data(folder / name) for name in folders) > 1


def _holds_data(folder: Path) -> bool:
    kinds = (*_TABLES, *_CONTAINERS, "-ubyte", "-ubyte.gz", "_32x32.mat", "batches.meta", "/meta")
    return any(is_image_name(name) or f"/{name.lower()}".endswith(kinds) for name in walk(folder))


def _read_class_folders(folder: Path, folders: list[str], files: list[str]) -> Listings:
    found = [f"{name}/{file}" for name in folders for file in walk(folder / name)]
    names = [name for name in (*found, *files) if is_image_name(name)]
    if not names:
        return {}
    note_ignored("files that are not images", [name for name in found if not is_image_name(name)])
    labels = [name.partition("/")[0] if "/" in name else None for name in names]
    return {UNSPLIT: list_files(folder, names, labels)}


def _any_named_for_a_split(paths: list[Path]) -> bool:
    return any(split_named(path.stem) for path in paths)


def _has_labels(listing: Listing | None) -> bool:
    return listing is not None and bool((listing.labels != UNLABELLED).any())


def _labelled_names(listings: Listings) -> set[tuple[Path, str]]:
    return {
        (Path(name), listing.classes[label])
        for listing in listings.values()
        for name, label in zip(listing.names, listing.labels.tolist(), strict=True)
        if label != UNLABELLED
    }
