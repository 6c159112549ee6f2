import pytest
import torch

from lowkey.data.corrections import read_corrections
from lowkey.data.loading import load_images
from lowkey.data.sources import open_source
from lowkey.data.splits import make_splits
from lowkey.data.view import View
from lowkey.errors import UsageError

CLEAN = """split,path,action,label
train,train/high/000.png,relabel,under
train,train/high/003.png,drop,
train,train/middle/001.png,keep,middle
test,test/under/002.png,relabel,high
"""
EXPECTED = {
    ("train", "train/high/000.png"): 2,
    ("train", "train/high/003.png"): -1,
    ("train", "train/middle/001.png"): 1,
    ("test", "test/under/002.png"): 0,
}


def loaded(data):
    return load_images(open_source(data), View(12, 12, 3))


@pytest.fixture(scope="module")
def dataset(shapes_folder):
    return loaded(shapes_folder)


@pytest.fixture
def read(dataset, tmp_path):
    def read(text, encoding="utf-8", dataset=dataset):
        (tmp_path / "corrections.csv").write_bytes(text.encode(encoding))
        return read_corrections(str(tmp_path / "corrections.csv"), dataset)

    return read


def labels_by_name(splits):
    sets = filter(None, vars(splits).values())
    return {n: int(label) for s in sets for n, label in zip(s.names, s.labels, strict=True)}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN.replace(",", ";").replace("\n", "\r\n"), "utf-16"),
        (
            CLEAN.replace("/", "\\").replace("relabel", "Relabel").replace(",under", ",UNDER"),
            "ascii",
        ),
        ("".join(line.partition(",")[2] for line in CLEAN.splitlines(True)), "ascii"),
        (CLEAN.replace("keep,middle", "keep,") + "train,deleted/since.png,drop,\n", "ascii"),
        (CLEAN + CLEAN, "ascii"),
    ],
)
def test_files_as_people_save_them_mean_the_same(read, text, encoding):
    assert read(text, encoding).labels == EXPECTED


@pytest.mark.parametrize("noise", ["off", "symmetric:0.5"])
def test_only_the_named_images_change_whatever_is_held_out_or_injected(read, dataset, noise):
    before = make_splits(dataset, validation=0.5, label_noise=noise)
    after = read(CLEAN).apply(before)
    expected = labels_by_name(before) | {name: label for (_, name), label in EXPECTED.items()}
    del expected["train/high/003.png"]
    assert labels_by_name(after) == expected
    assert set(after.val.names) <= set(before.val.names)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("drop", "delete"), "003.png is 'delete', not keep, relabel or drop"),
        (CLEAN.replace(",under\n", ",undr\n"), "Did you mean 'under'"),
        (CLEAN.replace(",under\n", ",\n"), "000.png: Unknown class ''"),
        (CLEAN.replace("000.png", "999.png"), "999.png is not in the data's train split"),
        (CLEAN + "train,train/high/000.png,drop,\n", "000.png that disagree"),
        ("path,label,suggested\ntrain/high/000.png,high,under\n", "no column 'action'"),
        ("path,action\nother/set.png,drop\n", "names no image of this data"),
        ("", "lists no images"),
    ],
)
def test_a_mistake_in_the_file_is_named(read, text, cause):
    with pytest.raises(UsageError, match=cause):
        read(text)


def test_a_class_cannot_be_emptied(read, dataset):
    names = [name for name in dataset.splits["train"].names if "high" in name]
    corrections = read("path,action\n" + "".join(f"{name},drop\n" for name in names))
    with pytest.raises(UsageError, match="no training image of 'high'"):
        corrections.apply(make_splits(dataset, validation=0))


def test_one_name_in_two_splits_needs_its_split(read, shapes_folder):
    both = loaded({"train": shapes_folder / "train", "test": shapes_folder / "test"})
    with pytest.raises(UsageError, match="in several splits"):
        read("path,action\nhigh/000.png,drop\n", dataset=both)
    found = read("split,path,action\ntest,high/000.png,drop\n", dataset=both)
    assert found.labels == {("test", "high/000.png"): -1}


def test_absolute_paths_go_by_their_shortest_distinct_end(read, shapes_folder, tmp_path):
    files = [shapes_folder / name for name in ("train/high/000.png", "test/high/000.png")]
    files.append(shapes_folder / "train/under/002.png")
    rows = "".join(f"{file},{label}\n" for file, label in zip(files, "aab", strict=True))
    (tmp_path / "labels.csv").write_text("path,label\n" + rows)
    text = f"path,action\ntest/high/000.png,drop\n{files[2]},keep\n"
    corrections = read(text, dataset=loaded(tmp_path / "labels.csv"))
    assert [row[1:3] for row in corrections.rows if row[2] == "keep"] == [("002.png", "keep")]
    assert ("test/high/000.png", "drop") in [row[1:3] for row in corrections.rows]


def test_a_label_whose_zeros_a_spreadsheet_dropped_is_found(read, shapes):
    images, labels = shapes["test"]
    data = loaded((images, [f"00{label}" for label in labels]))
    corrections = read("path,action,label\ndata[0],relabel,2\n", dataset=data)
    assert corrections.labels == {("train", "data[0]"): 2}
    assert torch.equal(corrections.reviewed("val", data.splits["train"]), torch.arange(30) == 0)
