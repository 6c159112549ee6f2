"""Working out how a file or a folder holds its images."""

from pathlib import Path

from lowkey.console import note
from lowkey.data.listing import (
    UNLABELLED,
    UNSPLIT,
    Listing,
    Listings,
    note_ignored,
    some,
    split_named,
)
from lowkey.data.readers.columns import Columns
from lowkey.data.readers.folders import (
    TABLES,
    holds_data,
    is_wrapper,
    read_class_folders,
    split_folders,
)
from lowkey.data.readers.npz import read_npz
from lowkey.data.readers.official import WORDNET_ID, read_official
from lowkey.data.readers.table import NotATableError, read_table
from lowkey.data.walking import children, is_image_name, walk
from lowkey.errors import UsageError

_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
_MAX_DEPTH = 8  # of enclosing folders; more means links in a circle


def read_path(path: Path, columns: Columns) -> Listings:
    if not path.is_dir():
        return _read_file(path, columns)
    listings = _read_folder(path, columns, 0)
    if not listings:
        folders, files = children(path)
        if several := [name for name in folders if holds_data(path / name)]:
            raise UsageError(f"There are no class folders in {path}. Try one of {some(several)}.")
        archives = [name for name in files if name.lower().endswith(_ARCHIVES)]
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


def _read_file(path: Path, columns: Columns) -> Listings:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _read_parquet([path], columns)
    if suffix == ".npz":
        return read_npz(path, columns)
    if suffix in (*TABLES, ".txt"):
        return read_table(path, columns)
    if suffix in _ARCHIVES:
        raise UsageError(f"{path} is an archive. Unpack it first, and pass the folder.")
    raise UsageError(f"{path} is not a folder, nor a CSV, Parquet or NPZ file.")


def _read_parquet(shards: list[Path], columns: Columns) -> Listings:
    from lowkey.data.readers.parquet import read_parquet  # pyarrow is slow to import

    return read_parquet(shards, columns)


def _read_folder(folder: Path, columns: Columns, depth: int) -> Listings:
    if depth > _MAX_DEPTH:
        raise UsageError(f"{folder} lies more than {_MAX_DEPTH} enclosing folders deep.")
    folders, files = children(folder)
    if official := read_official(folder, files):
        return official
    folders = [name for name in folders if holds_data(folder / name)]
    tables, complaints = _read_tables(folder, files, columns)
    if tables and (columns != Columns() or any(split_named(path.stem) for path in tables)):
        return _merge_tables(tables)

    loose = list(filter(is_image_name, files))
    listings = _read_subfolders(folder, folders, loose, columns, depth, has_table=bool(tables))
    if not any(len(listing.classes) > 1 for listing in listings.values()):
        if complaints and not tables:
            raise complaints[0]
        return _merge_tables(tables) or listings
    for complaint in complaints:
        note(f"Using the class folders. {complaint}")
    if tables and _labelled_names(_merge_tables(tables)) != _labelled_names(listings):
        raise UsageError(
            f"{folder} has class folders, and {next(iter(tables)).name} labels images "
            "differently. Pass that file to use it, or move it away to use the folders."
        )
    return _merge_tables(tables) if tables and UNSPLIT in listings else listings


def _read_tables(
    folder: Path, files: list[str], columns: Columns
) -> tuple[dict[Path, Listings], list[NotATableError]]:
    """What the Parquet, CSV or NPZ files in `folder` hold, and why other tables are of no use."""

    def ending(*suffixes: str) -> list[Path]:
        return [folder / name for name in files if name.lower().endswith(suffixes)]

    if shards := ending(".parquet"):
        by_split: dict[str | None, list[Path]] = {}
        for shard in shards:
            by_split.setdefault(split_named(shard.stem), []).append(shard)
        if len(by_split) > 1:
            note_ignored("files that name no split", [p.name for p in by_split.pop(None, [])])
        return {paths[0]: _read_parquet(paths, columns) for paths in by_split.values()}, []
    # Beside images, arrays are a by-product, such as features.
    if ending(".npz") and not any("/" in f and is_image_name(f) for f in walk(folder)):
        return {path: read_npz(path, columns) for path in ending(".npz")}, []
    tables, complaints = {}, []
    for path in ending(*TABLES):
        if "submission" in path.name.lower():  # Kaggle's template, with made-up labels
            continue
        try:
            listings = read_table(path, columns)
        except NotATableError as error:
            complaints.append(error)
        else:
            if any(map(_has_labels, listings.values())):
                tables[path] = listings
            else:
                complaints.append(NotATableError(f"{path} has no labels."))
    if tables:
        unused = [p.name for p in ending(*TABLES) if p not in tables]
        note_ignored("tables that label no image found here", unused)
    return tables, complaints


def _merge_tables(tables: dict[Path, Listings]) -> Listings:
    """Files called `train.csv` or `test-00000-of-00002.parquet` are those splits."""
    unnamed = [path for path in tables if not split_named(path.stem)]
    if len(tables) > 1 and unnamed:
        raise UsageError(
            f"{unnamed[0].parent} holds {some([path.name for path in tables])}. Pass the one that "
            "you mean, or name each for its split, as in train, val and test."
        )
    listings: Listings = {}
    for path, found in tables.items():
        _merge(listings, found, split_named(path.stem) or UNSPLIT, path)
    return listings


def _read_subfolders(
    folder: Path,
    folders: list[str],
    loose: list[str],
    columns: Columns,
    depth: int,
    has_table: bool,
) -> Listings:
    """Splits, one enclosing folder, or classes. A table may account for what those leave out."""
    parts = split_folders(folder, folders)
    if not parts and len(folders) == 1 and is_wrapper(folder / folders[0]):
        parts = {UNSPLIT: folders[0]}
    if not parts:
        if len(folders) > 1 and columns != Columns():
            raise UsageError(f"{folder} has class folders, and no table with the columns you name.")
        return read_class_folders(folder, folders, loose, quietly=has_table)
    others = [name for name in folders if name not in parts.values()]
    if not has_table:
        if len(parts) == 1 and others:
            (name,) = parts.values()
            raise UsageError(
                f"Is {folder / name} a split, or a class like {some(others)}? If a split, pass it, "
                "or call the other splits train, val and test. If a class, rename it."
            )
        note_ignored(f"what lies beside {some(list(parts.values()))}", others + loose)
    listings: Listings = {}
    for split, name in parts.items():
        found = _read_folder(folder / name, columns, depth + 1)
        _merge(listings, {s: part.under(name) for s, part in found.items()}, split, folder / name)
    return listings


def _merge(listings: Listings, found: Listings, split: str, origin: Path) -> None:
    """Add what a file or folder named for `split` holds, which may be splits of its own."""
    for inner, listing in found.items():
        name = split if inner == UNSPLIT else inner
        if name in listings:
            raise UsageError(f"{origin} gives a second {name} split. Merge them, or remove one.")
        listings[name] = listing


def _has_labels(listing: Listing | None) -> bool:
    return listing is not None and bool((listing.labels != UNLABELLED).any())


def _labelled_names(listings: Listings) -> set[tuple[Path, str]]:
    return {
        (Path(name), listing.classes[label])
        for listing in listings.values()
        for name, label in zip(listing.names, listing.labels.tolist(), strict=True)
        if label != UNLABELLED
    }
