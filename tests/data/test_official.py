import gzip
import hashlib
import pickle
import shutil
import struct
import tarfile
from urllib.error import URLError

import numpy as np
import pytest
from scipy.io import savemat
from torchvision import datasets

from lowkey.data.readers.official import SAMPLE
from lowkey.data.sources import open_source
from lowkey.errors import UsageError

COLOUR = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
GREY = COLOUR[:, :28, :28, 0]


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """The folder of downloads, on a machine without a network."""

    def offline(*args, **kwargs):
        raise URLError("no network")

    monkeypatch.setattr("urllib.request.urlopen", offline)
    monkeypatch.setenv("LOWKEY_CACHE", str(tmp_path))
    return tmp_path / "downloads"


def test_the_sample(load):
    dataset = load(None)
    assert (dataset.classes[0], dataset.classes[9]) == ("T-shirt/top", "Ankle boot")
    assert dataset.splits["train"].labels.bincount().tolist() == [950] * 10
    assert dataset.splits["test"].labels.bincount().tolist() == [100] * 10
    assert dataset.splits["train"].labels[:5].tolist() == [9, 0, 0, 3, 0]  # as in the official file
    assert dataset.splits["train"].mean_std()[0] == pytest.approx([0.286], abs=0.003)
    assert (dataset.view.shape, dataset.leaks()) == ((28, 28, 1), {"test": 0})
    assert sum(file.stat().st_size for file in SAMPLE.iterdir()) <= 4_000_000
    assert "Zalando" in (SAMPLE / "LICENSE").read_text()


def write_idx(folder, suffix=""):
    folder.mkdir(parents=True, exist_ok=True)
    for prefix, rows in (("train", [0, 1]), ("t10k", [2])):
        for kind, array in (("images-idx3", GREY[rows]), ("labels-idx1", np.uint8(rows) % 2)):
            header = struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape)
            with (gzip.open if suffix else open)(
                folder / f"{prefix}-{kind}-ubyte{suffix}", "wb"
            ) as f:
                f.write(header + array.tobytes())


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx(tmp_path, load, pixels_of, suffix):
    write_idx(tmp_path / "MNIST" / "raw", suffix)
    dataset = load(tmp_path)
    assert (dataset.classes, dataset.splits["train"].labels.tolist()) == (["0", "1"], [0, 1])
    assert (pixels_of(dataset.splits["test"])[..., 0] == GREY[2:]).all()
    file = tmp_path / "MNIST" / "raw" / f"train-images-idx3-ubyte{suffix}"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UsageError, match=r"Cannot read .*train-images"):
        load(tmp_path)


def test_fashion_mnist_by_name(downloads, load):
    write_idx(downloads / "fashion-mnist" / "FashionMNIST" / "raw")
    assert len(load("Fashion_MNIST").splits["train"]) == 2
    assert open_source("FashionMNIST").location == "fashion-mnist"


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "fashion-mnist", "svhn", "imagenet"])
def test_a_download_that_fails_says_what_to_do(downloads, name):
    with pytest.raises(UsageError, match=rf"(?s)annot download {name}.*folder"):
        open_source(name)


@pytest.mark.parametrize(("name", "key"), [("CIFAR10", "labels"), ("CIFAR100", "fine_labels")])
def test_cifar_is_read_only_after_its_checksum(downloads, monkeypatch, load, pixels_of, name, key):
    reader = getattr(datasets, name)
    folder = downloads / name.lower() / reader.base_folder
    folder.mkdir(parents=True)

    def write(file, content):
        (folder / file).write_bytes(pickle.dumps(content))
        return [file, hashlib.md5((folder / file).read_bytes()).hexdigest()]

    planes = COLOUR.transpose(0, 3, 1, 2).reshape(3, -1)
    train = write(reader.train_list[0][0], {"data": planes[:2], key: [1, 0]})
    test = write(reader.test_list[0][0], {"data": planes[2:], key: [1]})
    meta = write(reader.meta["filename"], {reader.meta["key"]: ["ship", "bird"]})
    with monkeypatch.context() as patch:
        patch.setattr(pickle, "load", lambda *args, **kwargs: pytest.fail("unpickled"))
        with pytest.raises(UsageError, match="differ from the official"):
            load(folder)
        with pytest.raises(UsageError, match="holds pickles"):
            load(shutil.copytree(folder, downloads / "renamed"))

    monkeypatch.setattr(reader, "train_list", [train])
    monkeypatch.setattr(reader, "test_list", [test])
    monkeypatch.setitem(reader.meta, "md5", meta[1])
    for data in (folder, folder.parent, name):
        dataset = load(data)
        assert (dataset.classes, dataset.splits["test"].labels.tolist()) == (["ship", "bird"], [1])
        assert (pixels_of(dataset.splits["train"]) == COLOUR[:2]).all()


def test_svhn(downloads, monkeypatch, load, pixels_of):
    (folder := downloads / "svhn").mkdir(parents=True)
    for split, rows, digits in (("train", [0, 1], [[10], [9]]), ("test", [2], [[9]])):
        file = folder / f"{split}_32x32.mat"
        savemat(file, {"X": COLOUR[rows].transpose(1, 2, 3, 0), "y": np.uint8(digits)})
        entry = ["", file.name, hashlib.md5(file.read_bytes()).hexdigest()]
        monkeypatch.setitem(datasets.SVHN.split_list, split, entry)
    for data in (folder, "svhn"):
        dataset = load(data)
        assert (dataset.classes, dataset.splits["train"].labels.tolist()) == (["0", "9"], [0, 1])
        assert (pixels_of(dataset.splits["test"]) == COLOUR[2:]).all()


A, B = "n01443537", "n02124075"


def test_tiny_imagenet(write_images, labels_of):
    train = {f"train/{c}/images/{c}_0.JPEG": c for c in (A, B)}
    test = {"val/images/val_0.JPEG": B, "val/images/val_1.JPEG": A}
    root = write_images(*train, *test, "test/images/test_0.JPEG")
    (root / "train" / A / f"{A}_boxes.txt").touch()
    lines = f"val_0.JPEG\t{B}\t0\t32\t44\t62\nval_1.JPEG\t{A}\t52\t55\t57\t59\n"
    (root / "val" / "val_annotations.txt").write_text(lines)
    assert labels_of(root) == {"train": train, "test": test}


def test_imagenet_with_its_development_kit(write_images, labels_of):
    train = {f"train/{c}/{c}_1.JPEG": c for c in (A, B)}
    test = {"val/ILSVRC2012_val_00000001.JPEG": B, "val/ILSVRC2012_val_00000002.JPEG": A}
    root = write_images(*train, *test)
    with pytest.raises(UsageError, match="ILSVRC2012_devkit_t12"):
        labels_of(root)
    kit = root / "ILSVRC2012_devkit_t12"
    (kit / "data").mkdir(parents=True)
    synsets = np.array([[(1, B)], [(2, A)]], [("ILSVRC2012_ID", "O"), ("WNID", "O")])
    savemat(kit / "data" / "meta.mat", {"synsets": synsets})
    (kit / "data" / "ILSVRC2012_validation_ground_truth.txt").write_text("1\n2\n")
    assert labels_of(root) == {"train": train, "test": test}
    with tarfile.open(f"{kit}.tar.gz", "w:gz") as archive:
        archive.add(kit, kit.name)
    shutil.rmtree(kit)
    assert labels_of(root) == {"train": train, "test": test}


def test_imagenet_with_val_in_class_folders(write_images, labels_of):
    train, test = {f"train/{A}/1.JPEG": A, f"train/{B}/1.JPEG": B}, {f"val/{B}/1.JPEG": B}
    assert labels_of(write_images(*train, *test, "test/1.JPEG")) == {"train": train, "test": test}


@pytest.mark.parametrize("place", ["val/{}", "val/{}/images", "val/images/{}"])
def test_tiny_imagenet_with_val_sorted_into_folders(write_images, labels_of, place):
    train = {f"train/{c}/images/{c}_0.JPEG": c for c in (A, B)}
    test = {f"{place.format(B)}/val_0.JPEG": B}
    root = write_images(*train, *test)
    (root / "val" / "val_annotations.txt").write_text(f"val_0.JPEG\t{B}\t0\t32\t44\t62\n")
    assert labels_of(root) == {"train": train, "test": test}
    (root / "val" / "val_annotations.txt").write_text(f"val_0.JPEG\t{A}\t0\t32\t44\t62\n")
    with pytest.raises(UsageError, match="against its folder"):
        labels_of(root)


@pytest.mark.parametrize("given", ["", "ILSVRC/", "ILSVRC/Data/CLS-LOC/"])
def test_kaggles_imagenet(write_images, labels_of, given):
    start = "ILSVRC/Data/CLS-LOC/"
    train = {f"{start}train/{c}/{c}_1.JPEG": c for c in (A, B)}
    test = {f"{start}val/ILSVRC2012_val_00000001.JPEG": B}
    root = write_images(*train, *test, f"{start}test/ILSVRC2012_test_00000001.JPEG")
    rows = f"ImageId,PredictionString\nILSVRC2012_val_00000001,{B} 1 2 3 4 {B} 5 6 7 8 \n"
    (root / "LOC_val_solution.csv").write_text(rows)
    assert labels_of(root / given) == {
        split: {name.removeprefix(given): label for name, label in images.items()}
        for split, images in (("train", train), ("test", test))
    }


def test_the_hubs_imagenet_in_archives(write_images, labels_of):
    train = {f"train_images_{n}/{c}_7_{c}.JPEG": c for n, c in enumerate((A, B))}
    test = {f"val_images/ILSVRC2012_val_00000001_{B}.JPEG": B}
    root = write_images(*train, *test, "test_images/ILSVRC2012_test_00000001.JPEG")
    assert labels_of(root) == {"train": train, "test": test}
    for folder in list(root.iterdir()):
        shutil.make_archive(folder, "gztar", folder)
        shutil.rmtree(folder)
    assert labels_of(root) == {"train": train, "test": test}
