"""Class folders, and telling them from splits and from folders that only enclose others."""

from lowkey.console import warn
from lowkey.data.listing import (
    SPLIT_WORDS,
    UNSPLIT,
    Listings,
    list_files,
    split_named,
    split_rows,
    words_of,
)
from lowkey.data.readers.label_files import is_label_file
from lowkey.data.readers.official import OFFICIAL_ENDINGS
from lowkey.data.walking import Folder, is_image_name
from lowkey.errors import UsageError

# `train` is also a vehicle, `dev` a name, and `valid` the opposite of `invalid`.
_NO_CLASSES = {"test", "testing", "val", "valid", "validation", "unlabeled", "unlabelled"}
_FILLERS = {"set", "data", "images", "imgs", "seg"}


def read_class_folders(folder: Folder, names: list[str]) -> Listings:
    """The images at any depth in each of these subfolders. Those beside them get no label."""
    spare = [name for name in names if _is_no_class(name, names)]
    if len(names) - len(spare) > 1:
        for name in spare:
            warn(
                "left-out",
                f"The folder {name!r} is not taken for a class. If it is one, rename it.",
            )
        names = [name for name in names if name not in spare]
    copies = _nested_copies(folder, names)
    images = [image for name in names for image in folder.folders[name].images(f"{name}/")]
    images = [image for image in images if not image.startswith(copies)]
    loose = list(filter(is_image_name, folder.files))
    if not images and not loose:
        return {}
    labels = [name.partition("/")[0] for name in images] + [None] * len(loose)
    listing = list_files(folder.path, images + loose, labels, "the names of the folders")
    inner = [SPLIT_WORDS.get(name.split("/", 2)[1].lower(), "") for name in images]
    if images and all(inner):  # cat/train/, cat/test/
        return split_rows(listing, inner + [UNSPLIT] * len(loose))
    return {UNSPLIT: listing}


def split_folders(folder: Folder, names: list[str]) -> dict[str, str]:
    """The folder of each split. Names alone cannot tell: `train` is also a vehicle."""
    named = {name: split for name in names if (split := split_named(name))}
    nested = [name for name in named if is_wrapper(folder.folders[name])]
    is_split = (
        any(name.lower() in SPLIT_WORDS for name in nested)
        or len({named[name] for name in nested}) > 1
        or (len(named) == len(names) and len(set(named.values())) > 1)
    )
    splits: dict[str, str] = {}
    for name, split in named.items() if is_split else ():
        if split in splits:
            raise UsageError(
                f"{folder.path} has two folders for the {split} split, {splits[split]!r} and "
                f"{name!r}. Merge them, or move one away."
            )
        splits[split] = name
    return splits


def enclosing_folder(folder: Folder, names: list[str]) -> str | None:
    """The one subfolder that holds the data, where the others could not be classes beside it."""
    with_images = [name for name in names if any(folder.folders[name].images())]
    if len(with_images) > 1:
        return None
    wrappers = [name for name in with_images if is_wrapper(folder.folders[name])]
    choices = wrappers or [name for name in names if name not in with_images]
    return choices[0] if len(choices) == 1 else None


def is_wrapper(folder: Folder) -> bool:
    """Whether `folder` holds classes or tables, and is not itself a class of images."""
    if not any(map(is_image_name, folder.files)) or any(map(_is_table, folder.files)):
        return True
    return sum(map(holds_data, folder.folders.values())) > 1


def holds_data(folder: Folder) -> bool:
    return any(is_image_name(n) or is_packed(n) or _is_table(n) for n in folder.walk())


def is_packed(name: str) -> bool:
    """Whether a file of this name may hold many images."""
    return f"/{name}".lower().endswith((".parquet", ".npz", *OFFICIAL_ENDINGS))


def _is_table(name: str) -> bool:
    return is_label_file(name) and not name.endswith(".txt")  # most of those only list classes


def _is_no_class(name: str, names: list[str]) -> bool:
    words = [word for word in words_of(name) if word not in _FILLERS]
    is_one_of_a_pair = words == ["valid"] and any("valid" in n.lower() for n in names if n != name)
    return len(words) == 1 and words[0] in _NO_CLASSES and not is_one_of_a_pair


def _nested_copies(folder: Folder, names: list[str]) -> tuple[str, ...]:
    """Folders such as `pets/cat/` and `pets/dog/`, where `cat/` and `dog/` are classes."""
    classes = {name: folder.folders[name] for name in names}

    def repeats(name: str, inner: Folder) -> bool:
        # Classes that are numbers may have numbered folders within, and those are no copies.
        own = classes[name]
        return any(map(is_image_name, own.files)) or next(inner.walk(), "") == next(own.walk(), 0)

    copies = []
    for top in names:
        for start, within in classes[top].below(f"{top}/"):
            again = [n for n, inner in within.folders.items() if n in classes and repeats(n, inner)]
            if len(again) > 1:
                copies += [f"{start}{name}/" for name in again]
    return tuple(copies)
