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
    split_by_column,
    split_named,
)
from lowkey.data.readers.columns import Columns
from lowkey.data.readers.npz import read_npz
from lowkey.data.readers.official import OFFICIAL_ENDINGS, WORDNET_ID, read_official
from lowkey.data.readers.table import NotATableError, read_table
from lowkey.data.walking import children, is_image_name, walk
from lowkey.errors import UsageError

_TABLES = (".csv", ".tsv")
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
_MAX_DEPTH = 8  # of enclosing folders; more means links in a circle


def read_path(path: Path, columns: Columns) -> Listings:
    if not path.is_dir():
        return _read_file(path, columns)
    listings = _read_folder(path, columns, 0)
    if not listings:
        folders, files = children(path)
        if several := [name for name in folders if _holds_data(path / name)]:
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
    if suffix in (*_TABLES, ".txt"):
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
    folders = [name for name in folders if _holds_data(folder / name)]
    tables, complaints = _read_tables(folder, folders, files, columns)
    if tables and (columns != Columns() or any(split_named(path.stem) for path in tables)):
        return _merge_tables(tables)

    listings = _read_subfolders(folder, folders, files, columns, depth, quietly=bool(tables))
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
    folder: Path, folders: list[str], files: list[str], columns: Columns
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
    if ending(".npz") and not any(
        is_image_name(f) for name in folders for f in walk(folder / name)
    ):
        return {path: read_npz(path, columns) for path in ending(".npz")}, []
    tables, complaints = {}, []
    for path in ending(*_TABLES):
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
        unused = [p.name for p in ending(*_TABLES) if p not in tables]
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
    folder: Path, folders: list[str], files: list[str], columns: Columns, depth: int, quietly: bool
) -> Listings:
    """Splits, one enclosing folder, or classes. `quietly`, as a table may account for the rest."""
    loose = list(filter(is_image_name, files))
    if splits := _split_folders(folder, folders):
        unused = [name for name in folders if name not in splits.values()] + loose
        listings: Listings = {}
        for split, name in splits.items():
            found = _read_folder(folder / name, columns, depth + 1)
            _merge(
                listings, {s: part.under(name) for s, part in found.items()}, split, folder / name
            )
        note_ignored("what lies outside the splits", [] if quietly else unused)
        return listings
    if len(folders) == 1 and _is_wrapper(folder / folders[0]):
        inner = _read_folder(folder / folders[0], columns, depth + 1)
        note_ignored(f"images outside {folders[0]}", [] if quietly else loose)
        return {split: listing.under(folders[0]) for split, listing in inner.items()}

    found_files = [f"{name}/{file}" for name in folders for file in walk(folder / name)]
    images = list(filter(is_image_name, found_files))
    if not images and not loose:
        return {}
    others = [name for name in found_files if not is_image_name(name)]
    note_ignored("files that are not images", [] if quietly else others)
    labels = [name.partition("/")[0] for name in images]
    listing = list_files(folder, images + loose, labels + [None] * len(loose))
    if len(folders) > 1 and columns != Columns():
        raise UsageError(f"{folder} has class folders, and no table with the columns you name.")
    inner_names = [name.split("/")[1].lower() for name in images]
    if images and all(name in SPLIT_WORDS for name in inner_names):  # cat/train/, cat/test/
        return split_by_column(listing, inner_names + ["train"] * len(loose), str(folder))
    return {UNSPLIT: listing}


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
    has_table = any(name.lower() in ("metadata.csv", "labels.csv") for name in files)
    return has_table or sum(_holds_data(folder / name) for name in folders) > 1


def _holds_data(folder: Path) -> bool:
    # Training inside the data's folder makes `runs` there, and its tables are not data.
    endings = () if folder.name == "runs" else (*_TABLES, ".parquet", ".npz", *OFFICIAL_ENDINGS)
    return any(is_image_name(name) or f"/{name}".lower().endswith(endings) for name in walk(folder))


def _has_labels(listing: Listing | None) -> bool:
    return listing is not None and bool((listing.labels != UNLABELLED).any())


def _labelled_names(listings: Listings) -> set[tuple[Path, str]]:
    return {
        (Path(name), listing.classes[label])
        for listing in listings.values()
        for name, label in zip(listing.names, listing.labels.tolist(), strict=True)
        if label != UNLABELLED
    }
