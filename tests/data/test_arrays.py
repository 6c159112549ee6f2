import io
import json
import os
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

from lowkey.data.view import View
from lowkey.errors import UsageError

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 8, 10, 3), np.uint8)
LABELS = np.array([10, 2, 2, 10, 0, 2])
POSITIONS = [2, 1, 1, 2, 0, 1]
TENSOR = torch.from_numpy(IMAGES).permute(0, 3, 1, 2)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(map(Image.fromarray, IMAGES), LABELS, strict=True)


FORMS = {
    "arrays": lambda: (IMAGES, LABELS),
    "channels first": lambda: (IMAGES.transpose(0, 3, 1, 2), LABELS[:, None]),
    "floats to 1": lambda: (TENSOR / 255, torch.tensor(LABELS).float()),
    "floats to 255": lambda: [IMAGES.astype(np.float32), LABELS.astype(str)],
    "uint16 to 255": lambda: (IMAGES.astype(np.uint16), LABELS),
    "lists": lambda: (list(map(Image.fromarray, IMAGES)), LABELS.tolist()),
    "dataset": lambda: TensorDataset(TENSOR / 255, torch.tensor(LABELS)),
    "iterable dataset": Stream,
    "dicts": lambda: [{"image": x, "label": y} for x, y in zip(IMAGES, LABELS, strict=True)],
    "splits": lambda: {"Train": (IMAGES, LABELS), "validation": (IMAGES[:1] // 2, [2])},
}


@pytest.mark.parametrize("form", FORMS)
def test_data_in_memory(load, pixels_of, form):
    dataset = load(FORMS[form]())
    assert dataset.classes == ["0", "2", "10"]
    assert dataset.splits["train"].labels.tolist() == POSITIONS
    assert (pixels_of(dataset.splits["train"]) == IMAGES).all()


def test_one_hot_labels(load):
    assert load((IMAGES, np.eye(3)[POSITIONS])).splits["train"].labels.tolist() == POSITIONS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((IMAGES, LABELS[:5]), "6 images and 5 labels"),
        ((IMAGES, LABELS / 4), "not a class"),
        ((IMAGES, np.ones((6, 3))), "one label"),
        ((IMAGES.reshape(6, -1), LABELS), "shape"),
        ((IMAGES / 127.5 - 1, LABELS), "normalised"),
        ((IMAGES[:0], LABELS[:0]), "no labelled images"),
        (TensorDataset(TENSOR / 127.5 - 1, torch.tensor(LABELS)), "normalised"),
        (TensorDataset(TENSOR), r"\(image, label\)"),
        (IMAGES, r"\(image, label\)"),
        ({"trian": (IMAGES, LABELS)}, "Did you mean 'train'"),
        (3, "not data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_in_memory(load, data, message):
    with pytest.raises(UsageError, match=message):
        load(data)


def test_an_image_folder_keeps_its_class_names_and_skips_damaged_files(write_images, load):
    from torchvision.datasets import ImageFolder

    root = write_images("cat/1.png", "cat/2.png", "dog/1.png")
    (root / "cat" / "2.png").write_text("damaged")
    for data in (ImageFolder(root), Subset(ImageFolder(root), [0, 1, 2])):
        dataset = load(data)
        assert (dataset.classes, len(dataset.skipped)) == (["cat", "dog"], 1)
        assert dataset.splits["train"].labels.tolist() == [0, 1]
    assert load(ImageFolder(root, target_transform=lambda y: 1 - y)).classes == ["0", "1"]


@pytest.mark.parametrize(
    "keys", [("x", "y"), ("images", "labels"), ("arr_0", "arr_1"), ("X_train", "Y_train")]
)
def test_npz(tmp_path, load, pixels_of, keys):
    np.savez(tmp_path / "set.npz", **dict(zip(keys, (IMAGES, LABELS), strict=True)))
    for data in (tmp_path / "set.npz", tmp_path):
        images = load(data).splits["train"]
        assert images.labels.tolist() == POSITIONS
        assert (pixels_of(images) == IMAGES).all()


def test_npz_with_splits_and_names(tmp_path, labels_of):
    arrays = {"train_images": IMAGES[:2], "train_labels": [[1], [0]], "classes": ["z", "a"]}
    np.savez(tmp_path / "m.npz", **arrays, val_images=IMAGES[2:3], val_labels=[[1]])
    assert labels_of(tmp_path / "m.npz") == {
        "train": {"m.npz:train_images[0]": "a", "m.npz:train_images[1]": "z"},
        "val": {"m.npz:val_images[0]": "a"},
    }


def test_two_arrays_of_one_npz_do_not_share_cached_pixels(tmp_path, load, pixels_of):
    np.savez(tmp_path / "set.npz", day=IMAGES, night=IMAGES * 0, y=LABELS)
    for column, is_black in (("day", False), ("night", True)):
        images = load(tmp_path / "set.npz", View(4, 4, 3), path_column=column).splits["train"]
        assert (pixels_of(images) == 0).all() == is_black


def test_npz_never_unpickles(tmp_path, load):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    np.savez(tmp_path / "objects.npz", x=IMAGES[:1], y=np.array([Trap()]))
    (tmp_path / "pickle.npz").write_bytes(pickle.dumps(Trap()))
    for name, message in (("objects.npz", "pickle can run code"), ("pickle.npz", "not a zip")):
        with pytest.raises(UsageError, match=message):
            load(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def write_parquet(path, images, names=None, **columns):
    cells = []
    for image in images:
        Image.fromarray(image).save(buffer := io.BytesIO(), "PNG")
        cells.append({"bytes": buffer.getvalue(), "path": None})
    features = {column: {"names": names, "_type": "ClassLabel"} for column in columns}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"img": cells, **columns}, metadata=metadata), path, row_group_size=2)


def test_parquet_in_the_layout_of_the_hub(tmp_path, load, pixels_of):
    shards = {
        "train-00000-of-00002": (IMAGES[:5], [1, 0, 0, -1, 1]),
        "train-00001-of-00002": (IMAGES[5:], [0]),
        "validation-00000-of-00001": (IMAGES[:1] // 2, [1]),
        "test-00000-of-00001": (IMAGES[:2], [-1, -1]),
    }
    for name, (images, labels) in shards.items():
        columns = {"coarse_label": [0] * len(labels), "fine_label": labels}
        write_parquet(tmp_path / "data" / f"{name}.parquet", images, ["z", "a"], **columns)
    dataset = load(tmp_path)
    assert (dataset.classes, list(dataset.splits)) == (["z", "a"], ["train", "val"])
    assert dataset.splits["train"].labels.tolist() == [1, 0, 0, 1, 0]
    assert (pixels_of(dataset.splits["train"]) == IMAGES[[0, 1, 2, 4, 5]]).all()
    assert dataset.skipped == [("data/train-00000-of-00002.parquet[3]", "no label")]
    assert load(tmp_path, label_column="coarse_label").splits["train"].labels.tolist() == [0] * 6


def test_parquet_without_metadata(tmp_path, load, pixels_of):
    path = tmp_path / "all.parquet"
    write_parquet(path, IMAGES, kind=[7, 3, -1, 3, 7, 3], split=["train", "test"] * 3)
    dataset = load(path)
    assert dataset.classes == ["3", "7"]
    assert (pixels_of(dataset.splits["test"]) == IMAGES[1::2]).all()
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(UsageError, match=r"Cannot read .*all\.parquet"):
        load(path)


def test_parquet_of_paths_notices_a_changed_image(write_images, load):
    root = write_images("img/1.png", "img/2.png", "other.png")
    table = pa.table({"path": ["img/1.png", "img/2.png"], "label": ["a", "b"]})
    pq.write_table(table, root / "list.parquet")
    before = load(root / "list.parquet").fingerprint
    (root / "other.png").replace(root / "img" / "2.png")
    assert load(root / "list.parquet").fingerprint != before


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_parquet_in_the_hubs_cache(tmp_path, load):
    names = ["tench, Tinca tinca", "crane", "crane"]
    for revision, labels in (("old", [0, 0]), ("new", [2, 1])):
        (data := tmp_path / "snapshots" / revision / "data").mkdir(parents=True)
        for split in ("train", "validation"):
            write_parquet(
                blob := tmp_path / "blobs" / (revision + split), IMAGES[:2], names, y=labels
            )
            (data / f"{split}-00000-of-00001.parquet").symlink_to(blob)
    (tmp_path / "refs").mkdir()
    (tmp_path / "refs" / "main").write_text("new")
    for path in (data / "train-00000-of-00001.parquet", data, tmp_path):
        assert load(path).splits["train"].labels.tolist() == [2, 1]
    assert list(load(tmp_path).splits) == ["train", "test"]  # as is usual for ImageNet


def test_several_labels_in_parquet_are_refused(tmp_path, load):
    write_parquet(tmp_path / "all.parquet", IMAGES[:2], tags=[[3], [3, 4]])
    with pytest.raises(UsageError, match="one label an image"):
        load(tmp_path)


class Named(Dataset):
    def __init__(self, labels, **names):
        self.items = list(zip(IMAGES, labels, strict=False))
        vars(self).update(names)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, row):
        return self.items[row]


class Wrapper(Dataset):
    def __init__(self, inner, change=int):
        self.inner, self.change = inner, change

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, row):
        image, label = self.inner[row]
        return image, self.change(label)


AB, BC = Named([0, 1], classes=["a", "b"]), Named([0, 1], classes=["b", "c"])


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (Named([0, 1], classes=["a", "b"], class_to_idx={"a": 1, "b": 0}), "ba"),
        (Named([7, 1], class_to_idx={"a": 7, "b": 1}), "ab"),
        (Named([0, 1], classes=["x", "y"], class_to_idx={"a": 0, "b": 1}), "xy"),
        (ConcatDataset([AB, BC]), "abbc"),
        (Wrapper(Subset(ConcatDataset([AB, Wrapper(BC)]), [3, 0])), "ca"),
        (Wrapper(AB, lambda label: 1 - label), "10"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_names_of_a_data_sets_classes(labels_of, data, expected):
    assert "".join(labels_of(data)["train"].values()) == expected


@pytest.mark.parametrize("dtype", ["float64", "Int64", "string", "category"])
def test_a_data_frame_with_missing_values(write_images, load, labels_of, monkeypatch, dtype):
    pandas = pytest.importorskip("pandas")
    monkeypatch.chdir(write_images("1.png", "2.png", "3.png"))
    labels = pandas.Series([7, None, 3, 7], dtype="Int64").astype(dtype)
    frame = pandas.DataFrame({"image": ["1.png", "2.png", "3.png", None], "kind": labels})
    for data in (frame, frame.set_index("image"), (frame.image[:3], frame.kind[:3])):
        assert labels_of(data) == {"train": {"1.png": "7", "3.png": "3"}}
        assert load(data).skipped == [("2.png", "no label")]
    frame = frame.assign(image=list(IMAGES[:4]), split=["train", "train", "test", "train"])
    expected = {"train": {"data[0]": "7", "data[3]": "7"}, "test": {"data[2]": "3"}}
    assert labels_of(frame) == expected
