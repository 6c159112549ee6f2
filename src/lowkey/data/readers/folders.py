"""Class folders, and telling them from splits and from folders that only enclose others."""

from pathlib import Path

from lowkey.data.listing import (
    SPLIT_WORDS,
    UNSPLIT,
    Listings,
    list_files,
    note_ignored,
    split_by_column,
    split_named,
)
from lowkey.data.readers.official import OFFICIAL_ENDINGS
from lowkey.data.walking import children, is_image_name, walk
from lowkey.errors import UsageError

TABLES = (".csv", ".tsv")


def read_class_folders(root: Path, folders: list[str], loose: list[str], quietly: bool) -> Listings:
    """The images at any depth under each of `folders`. The `loose` ones in `root` get no label."""
    files = [f"{name}/{file}" for name in folders for file in walk(root / name)]
    images = list(filter(is_image_name, files))
    if not images and not loose:
        return {}
    if not quietly:
        note_ignored("files that are not images", [f for f in files if not is_image_name(f)])
    labels = [name.partition("/")[0] for name in images]
    listing = list_files(root, images + loose, labels + [None] * len(loose))
    inner = [name.split("/")[1].lower() for name in images]
    if images and all(name in SPLIT_WORDS for name in inner):  # cat/train/, cat/test/
        return split_by_column(listing, inner + ["train"] * len(loose), str(root))
    return {UNSPLIT: listing}


def split_folders(folder: Path, folders: list[str]) -> dict[str, str]:
    """The folder of each split. Names alone cannot tell: `train` is also a vehicle."""
    named = {name: split for name in folders if (split := split_named(name))}
    nested = [name for name in named if is_wrapper(folder / name)]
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


def is_wrapper(folder: Path) -> bool:
    """Whether `folder` holds classes or tables, and is not itself a class of images."""
    folders, files = children(folder)
    if not any(map(is_image_name, files)):
        return True
    has_table = any(name.lower() in ("metadata.csv", "labels.csv") for name in files)
    return has_table or sum(holds_data(folder / name) for name in folders) > 1


def holds_data(folder: Path) -> bool:
    # Training inside the data's folder makes `runs` there, and its tables are not data.
    endings = () if folder.name == "runs" else (*TABLES, ".parquet", ".npz", *OFFICIAL_ENDINGS)
    return any(is_image_name(name) or f"/{name}".lower().endswith(endings) for name in walk(folder))
