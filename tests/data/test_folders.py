import os
import shutil
import unicodedata

import pytest
from PIL import Image

from lowkey.data.finding import image_files
from lowkey.data.loading import load_images
from lowkey.data.sources import open_source
from lowkey.data.splits import make_splits
from lowkey.data.view import View
from lowkey.errors import UsageError

LAYOUTS = {
    "no splits": {"train": {"cat/1.png": "cat", "dog/deep/2.PNG": "dog"}},
    "splits in any case": {
        "train": {"TRAIN/a/1.png": "a", "TRAIN/b/1.png": "b"},
        "val": {"Valid/b/1.png": "b"},
        "test": {"Test/b/1.png": "b"},
    },
    "a class called train": {"train": {"bus/1.png": "bus", "train/1.png": "train"}},
    "classes that mention splits": {
        "train": {
            "bus/1.png": "bus",
            "steam train/1.png": "steam train",
            "test tube/1.png": "test tube",
        }
    },
    "enclosing folders": {
        "train": {"zip/pets/train/a/1.png": "a", "zip/pets/train/b/1.png": "b"},
        "val": {"zip/pets/validation/a/1.png": "a"},
    },
    "decorated and doubled splits": {
        "train": {"seg_train/seg_train/a/1.png": "a", "seg_train/seg_train/b/1.png": "b"},
        "test": {"seg_test/seg_test/a/1.png": "a"},
    },
    "splits inside classes": {
        "train": {"cat/train/1.png": "cat", "dog/train/1.png": "dog"},
        "test": {"dog/test/1.png": "dog"},
    },
    "valid and invalid": {"train": {f"{c}/1.png": c for c in ("valid", "invalid", "unsure")}},
    "test and control": {"train": {"test/1.png": "test", "control/1.png": "control"}},
    "a dev split": {
        "train": {"train/a/1.png": "a", "train/b/1.png": "b"},
        "val": {"dev/a/1.png": "a"},
    },
    "a sorted test folder beside the classes": {
        "train": {"a/1.png": "a", "b/1.png": "b"},
        "test": {"test/b/1.png": "b"},
    },
    "a name that starts with a point": {
        "train": {".22 cal/1.png": ".22 cal", "9 mm/1.png": "9 mm"}
    },
    "numbered folders in numbered classes": {
        "train": {f"{c}/{track}/1.png": c for c in "012" for track in "012"}
    },
    "one split of one class": {"test": {"test/a/1.png": "a"}},
    "any script": {"train": {"très bon/é 1.png": "très bon", "猫/写真.png": "猫"}},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(write_images, labels_of, layout):
    expected = LAYOUTS[layout]
    root = write_images(*(name for split in expected.values() for name in split))
    write_images("__MACOSX/a/._1.png", ".ipynb_checkpoints/1.png", ".hidden.png")
    for folder in [root, *filter(lambda path: path.is_dir(), root.rglob("*"))]:
        (folder / "Thumbs.db").touch()
        (folder / "._1.png").touch()
    (root / "empty").mkdir()
    (root / "runs" / "pets-1").mkdir(parents=True)
    (root / "runs" / "pets-1" / "suspects.csv").touch()
    assert labels_of(root) == expected
    assert len(open_source(root).classes) == len({c for s in expected.values() for c in s.values()})


def test_what_is_left_out_is_said(write_images, load, capsys):
    root = write_images("train/a/1.png", "train/b/1.png", "train/2.png", "test/1.png", "old/1.png")
    (root / "train" / "a" / "raw.cr2").touch()
    dataset = load(root)
    assert list(dataset.splits) == ["train"]
    assert dataset.skipped == [("train/2.png", "no label")]
    said = capsys.readouterr().err
    assert "'old'" in said and "raw.cr2" in said and "Left out the test split" in said


@pytest.mark.parametrize(
    ("others", "named"),
    [
        (["test/1.png"], "test"),
        (["Test_Images/1.png", "val/1.png"], "Test_Images"),
        (["pets/a/1.png", "pets/b/1.png"], "pets"),
        (["old/pets/a/7.png", "old/pets/b/8.png"], "old"),
        (["a/copy/a/1.png", "a/copy/b/1.png"], "a/copy"),
        ([".NET/1.png"], ".NET"),
    ],
)
def test_what_is_no_class_is_named(write_images, labels_of, capsys, others, named):
    root = write_images("a/1.png", "b/1.png", *others)
    assert labels_of(root) == {"train": {"a/1.png": "a", "b/1.png": "b"}}
    assert repr(named) in capsys.readouterr().err


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_links_are_followed_unless_they_lead_back(write_images, labels_of, capsys):
    root = write_images("data/a/1.png", "elsewhere/1.png")
    links = {"b": "../elsewhere", "all": ".", "up": "..", "a/back": "..", "b/home": root / "data"}
    for link, target in links.items():
        (root / "data" / link).symlink_to(target)
    assert labels_of(root / "data") == {"train": {"a/1.png": "a", "b/1.png": "b"}}
    assert "'all', 'up', 'a/back', 'b/home'" in capsys.readouterr().err


@pytest.mark.skipif(os.name != "posix", reason="needs long paths")
def test_folders_nested_too_deep_are_refused(write_images):
    root = write_images("a/1.png", "b/" * 100 + "1.png")
    assert open_source(root).classes == ["a", "b"]
    write_images("b/" * 101 + "1.png")
    with pytest.raises(UsageError, match="more than 100 deep"):
        open_source(root)


def test_images_to_classify_are_known_by_name_or_content(write_images, capsys):
    root = write_images("1.png", "deep/scan", "deep/2.dat")
    for name in ("broken.jpg", "raw.cr2"):
        (root / name).write_text("no picture")
    found = [path.name for path in image_files([root])]
    assert found == ["1.png", "broken.jpg", "2.dat", "scan"]
    assert "raw.cr2" in capsys.readouterr().err


def test_classes_match_by_name_across_splits_and_unicode_forms(write_images, load):
    decomposed = unicodedata.normalize("NFD", "café")
    root = write_images("train/a/1.png", "train/café/1.png", f"test/{decomposed}/1.png")
    dataset = load(root)
    assert dataset.classes == ["a", "café"]
    assert dataset.splits["test"].labels.tolist() == [1]
    renumbered = dataset.with_classes(["z", decomposed, "y", "a"])
    assert renumbered.splits["train"].labels.tolist() == [3, 1]
    with pytest.raises(UsageError, match="does not know: 'a'"):
        dataset.with_classes(["café", "b"])
    only_test = load_images(open_source(root), View(8, 8, 3), splits=["test"])
    assert only_test.with_classes(["café", "b"]).splits["test"].labels.tolist() == [0]


def test_numbers_sort_by_value(write_images):
    assert open_source(write_images("10/a.png", "2/a.png", "007/a.png")).classes == [
        "2",
        "007",
        "10",
    ]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "no images"),
        (["1.png", "2.png"], "no labels"),
        (["train/1.png", "test/1.png"], "no labels"),
        (["cat/1.png", "cat/2.png"], "at least two classes.*'cat'"),
        (["test/a/1.png", "test/b/1.png"], "no training split"),
        (["train/a/1.png", "train/b/1.png", "test/c/1.png"], "test split has classes.*'c'"),
        (["train/a/1.png", "val/a/1.png", "valid/a/1.png"], "'val' and 'valid'"),
        (["train/day/1.png", "bus/day/1.png"], "a split, or a class like 'bus'"),
        (["photos.zip"], "Unpack 'photos.zip'"),
        (["photos.rar"], "Unpack 'photos.rar'"),
    ],
)
def test_folders_that_cannot_be_trained_on_say_why(write_images, load, names, message):
    with pytest.raises(UsageError, match=message):
        make_splits(load(write_images(*names)), validation=0.1)


def test_unreadable_files_are_skipped_without_shifting_labels(write_images, load, pixels_of):
    root = write_images("a/1.png", "a/2.png", "b/1.png", "b/2.png")
    (root / "a" / "1.png").write_bytes((root / "a" / "1.png").read_bytes()[:-60])
    (root / "b" / "0.jpg").touch()
    for _ in ("cold", "warm"):
        dataset = load(root)
        assert [name for name, _ in dataset.skipped] == ["a/1.png", "b/0.jpg"]
        images = dataset.splits["train"]
        assert images.labels.tolist() == [0, 1, 1]
        assert (pixels_of(images)[1] == Image.open(root / "b" / "1.png")).all()


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
def test_a_broken_link_is_skipped_by_name(write_images, load):
    root = write_images("a/1.png", "b/1.png")
    (root / "b" / "0.jpg").symlink_to(root / "gone.jpg")
    for _ in ("cold", "warm"):
        assert [name for name, _ in load(root).skipped] == ["b/0.jpg"]


def test_a_folder_of_only_unreadable_files(tmp_path, load):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "1.jpg").write_text("<html>")
    for view in (None, View(8, 8, 3)):
        with pytest.raises(UsageError, match=r"a/1\.jpg: not an image"):
            load(tmp_path, view)


def test_one_colour_image_among_grey_ones_keeps_colour(tmp_path):
    (tmp_path / "a").mkdir()
    for number in range(100):
        Image.new("L", (6, 4), number).save(tmp_path / "a" / f"{number:02}.png")
    source = open_source(tmp_path)
    assert (source.channels, source.image_size) == (1, (4, 6))
    Image.new("RGB", (6, 4), "red").save(tmp_path / "a" / "98.png")
    assert open_source(tmp_path).channels == 3


def test_the_fingerprint_follows_the_content_and_not_the_place(write_images, load):
    root = write_images("one/a/1.png", "one/a/2.png", "one/b/1.png", "new.png")
    first = load(root / "one").fingerprint
    copy = shutil.copytree(root / "one", root / "two")
    seen = [load(copy).fingerprint]
    assert seen == [first]
    for old, new in [("a/2.png", "b/0.png"), ("b", "c"), ("../new.png", "a/1.png")]:
        (copy / old).replace(copy / new)
        seen.append(load(copy).fingerprint)
    assert len(set(seen)) == 4


def test_a_folder_wins_over_a_data_set_of_the_same_name(write_images, monkeypatch):
    monkeypatch.chdir(write_images("sample/a/1.png", "sample/b/1.png"))
    assert open_source("sample").classes == ["a", "b"]
    assert len(open_source(open_source().location).classes) == 10
    with pytest.raises(UsageError, match=r"cifar1 does not exist.*cifar10"):
        open_source("cifar1")
