"""The standard data sets, by name and in the layouts that their makers publish."""

import gzip
import lzma
import math
import re
import struct
import sys
import zlib
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from lowkey.data.eviction import keep
from lowkey.data.listing import Listings, digest
from lowkey.data.pictures import Pixels
from lowkey.data.readers.imagenet import read_imagenet
from lowkey.data.readers.matlab import matlab_arrays
from lowkey.data.readers.memory import list_array
from lowkey.data.walking import Folder
from lowkey.errors import UsageError
from lowkey.files import cache_folder

NAMES = ("sample", "cifar10", "cifar100", "fashion-mnist", "svhn", "tiny-imagenet", "imagenet")
FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
OFFICIAL_ENDINGS = ("-ubyte", "-ubyte.gz", "_32x32.mat", "/batches.meta", "/meta")
SAMPLE = Path(__file__).parents[1] / "sample"

# IDX files name no classes, so Fashion-MNIST and the sample are known by their labels.
_FASHION_LABEL_DIGESTS = (
    0x79FC95EE46AA87CD,
    0xA6250FB978FF4543,
    0xF0E4BDF1E0E849EC,
    0x65CDFDC03D86FDE9,
)
_IDX_IMAGES = re.compile(r"(.*)(train|t10k|test)-images[-.]idx3-ubyte(\.gz|\.xz)?")
_CIFAR_FOLDERS = {"cifar-10-batches-py": "CIFAR10", "cifar-100-python": "CIFAR100"}


def canonical_name(text: str) -> str | None:
    bare = re.sub("[-_ ]", "", text.lower())
    return next((name for name in NAMES if name.replace("-", "") == bare), None)


def read_named(name: str) -> Listings:
    if name == "sample":
        return _read_idx(SAMPLE)
    if name in ("tiny-imagenet", "imagenet"):
        raise UsageError(f"lowkey cannot download {name}. Unpack your copy and pass its folder.")
    try:
        root = cache_folder() / "downloads" / name
        keep(root)
        root.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(root / ".lock"):
            return _download(name, root)
    except (OSError, RuntimeError, EOFError) as error:
        raise UsageError(
            f"Cannot download {name}: {str(error).strip()}\n"
            "Check the connection and the free space, or pass the folder of a copy."
        ) from error


def read_official(root: Folder) -> Listings | None:
    """The data set in `root`, if it has one of the official layouts."""
    folder, files = root.path, root.files
    if folder.name in _CIFAR_FOLDERS:
        return _read_cifar(folder)
    if {"batches.meta", "test_batch"} <= set(files) or {"meta", "train", "test"} <= set(files):
        raise UsageError(
            f"{folder} holds pickles, which can run code. Only CIFAR's own are read, after their "
            f"checksum, from a folder with its official name: {' or '.join(_CIFAR_FOLDERS)}."
        )
    if any(map(_IDX_IMAGES.fullmatch, files)):
        return _read_idx(folder)
    if {"train_32x32.mat", "test_32x32.mat"} & set(files):
        return _read_svhn(folder)
    return read_imagenet(root)


def _download(name: str, root: Path) -> Listings:
    from torchvision import datasets

    with redirect_stdout(sys.stderr):
        if name == "svhn":
            for split in ("train", "test"):
                url, file, checksum = datasets.SVHN.split_list[split]
                datasets.utils.download_url(url, root, file, checksum)
            return _read_svhn(root)
        if name == "fashion-mnist":
            raw = Path(datasets.FashionMNIST(root, train=False, download=True).raw_folder)
            return _read_idx(raw)
        return _read_cifar(root / getattr(datasets, name.upper()).base_folder, download=True)


def _read_cifar(folder: Path, download: bool = False) -> Listings:
    """Through torchvision, which unpickles a file only once it matches the official checksum."""
    from torchvision import datasets

    reader = getattr(datasets, _CIFAR_FOLDERS[folder.name])
    listings: Listings = {}
    for split, files in (("train", reader.train_list), ("test", reader.test_list)):
        try:
            data = reader(folder.parent, train=split == "train", download=download and not listings)
        except RuntimeError as error:
            if download:
                raise
            raise UsageError(
                f"The files in {folder} are incomplete or differ from the official ones. They are "
                "pickles, which can run code, so they are not read. Download them again."
            ) from error
        file = folder / files[0][0]
        listings[split] = list_array(
            data.data, data.targets, split, classes=data.classes, file=file
        )
    return listings


def _read_idx(folder: Path) -> Listings:
    files = Folder(folder).files
    found = [match for match in map(_IDX_IMAGES.fullmatch, files) if match]
    if len(prefixes := {match[1] for match in found}) > 1:
        raise UsageError(f"{folder} holds several data sets: {', '.join(sorted(prefixes))}.")
    arrays: dict[str, tuple[Path, Pixels]] = {}
    for match in found:  # sorted, so an unpacked file comes before its archive
        stem = re.escape(match[1] + match[2]) + r"-labels[-.]idx1-ubyte(\.gz|\.xz)?"
        label_file = next((name for name in files if re.fullmatch(stem, name)), None)
        if label_file is None:
            raise UsageError(f"{folder / match[0]} has no file of labels beside it.")
        split = "train" if match[2] == "train" else "test"
        arrays.setdefault(split, (folder / match[0], _idx_array(folder / label_file)))
    is_fashion = any(digest(labels) in _FASHION_LABEL_DIGESTS for _, labels in arrays.values())
    classes = FASHION_CLASSES if is_fashion else None
    return {
        split: list_array(_idx_array(file), labels, split, classes=classes, file=file)
        for split, (file, labels) in arrays.items()
    }


def _idx_array(path: Path) -> Pixels:
    opener: Any = {".gz": gzip.open, ".xz": lzma.open}.get(path.suffix, open)
    try:
        with opener(path, "rb") as file:
            magic, dimensions = struct.unpack(">3sB", file.read(4))
            if magic != b"\0\0\x08":
                raise ValueError("it is not an IDX file of unsigned bytes")
            shape = struct.unpack(f">{dimensions}I", file.read(4 * dimensions))
            array = np.empty(math.prod(shape), np.uint8)
            if file.readinto(array.data) != array.size or file.read(1):
                raise ValueError("its size differs from what its header says")
    except (
        OSError,
        EOFError,
        ValueError,
        MemoryError,
        struct.error,
        zlib.error,
        lzma.LZMAError,
    ) as error:
        raise UsageError(f"Cannot read {path}: {error}.") from error
    return array.reshape(shape)


def _read_svhn(folder: Path) -> Listings:
    listings = {}
    for split in ("train", "test"):
        if (file := folder / f"{split}_32x32.mat").exists():
            images, labels = matlab_arrays(file, str(file), "X", "y")
            if images.ndim != 4:
                raise UsageError(f"{file}: X should be (H, W, C, N), and is {images.shape}.")
            digits = labels.ravel() % 10  # the digit 0 is stored as 10
            listings[split] = list_array(images.transpose(3, 0, 1, 2), digits, split, file=file)
    return listings
