"""Which file of a folder holds the labels."""

import json

import pytest

from lowkey.data.readers import text
from lowkey.data.sources import open_source
from lowkey.errors import UsageError

SORTED = {"a/1.png": "a", "a/2.png": "a", "b/1.png": "b"}
BATCHES = {"one/1.png": "x", "one/2.png": "y", "two/1.png": "x", "two/2.png": "y"}


def write(path, labels, header="path,label"):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join([header, *(f"{name},{label}" for name, label in labels.items())]))


@pytest.mark.parametrize("name", ["test_predictions.csv", "test.csv", "test_labels.csv"])
def test_a_models_answers_are_never_picked_up(write_images, labels_of, capsys, name):
    train = {f"train/{image}": label for image, label in SORTED.items()}
    root = write_images(*train, "test/1.png")
    write(root / name, {"test/1.png": "a,0.9,"}, "path,label,confidence,error")
    assert labels_of(root) == {"train": train}
    assert name in capsys.readouterr().err
    assert labels_of(root / name) == {"train": {"test/1.png": "a"}}


@pytest.mark.parametrize("name", ["labels.csv", "train.csv", "metadata.csv", "old list.csv"])
def test_a_table_against_the_folders_is_refused_and_both_ways_out_work(
    write_images, labels_of, name
):
    root = write_images(*SORTED)
    write(root / name, stale := SORTED | {"a/2.png": "b"})
    with pytest.raises(UsageError, match=f"{name} labels images differently.*--label-column"):
        labels_of(root)
    assert labels_of(root, label_column="label") == {"train": stale}
    (root / name).unlink()
    assert labels_of(root) == {"train": SORTED}


def test_a_table_that_misses_sorted_images_is_refused(write_images, labels_of):
    root = write_images(*SORTED, "b/new.png")
    write(root / "train.csv", SORTED)
    with pytest.raises(UsageError, match=r"train\.csv leaves some of their images out.*new\.png"):
        labels_of(root)


def test_a_split_that_only_the_folders_have_is_kept(write_images, labels_of):
    train = {f"train/{image}": label for image, label in SORTED.items()}
    root = write_images(*train, "test/b/1.png")
    write(root / "train.csv", train)
    assert labels_of(root) == {"train": train, "test": {"test/b/1.png": "b"}}


@pytest.mark.parametrize("name", ["notes.csv", "metadata.csv", "train.txt", "features.parquet"])
def test_an_unrelated_file_is_named_and_not_read_through(
    write_images, labels_of, capsys, monkeypatch, name
):
    root = write_images(*SORTED)
    (root / name).write_bytes(("id,place\n" + "7,Orléans\n" * 100_000).encode("cp1252"))
    lengths, rows = [], text._rows
    monkeypatch.setattr(text, "_rows", lambda t, *rest: lengths.append(len(t)) or rows(t, *rest))
    assert labels_of(root) == {"train": SORTED}
    assert name in capsys.readouterr().err and max(lengths, default=0) < 300_000


def test_a_table_with_another_name_has_to_be_passed(write_images, labels_of):
    root = write_images("img/1.png", "2.png")
    write(root / "guesses.csv", labels := {"img/1.png": "x", "2.png": "y"})
    (root / "img" / "1.png").rename(root / "1.png")
    with pytest.raises(UsageError, match=r"'guesses\.csv'.*pass that file"):
        labels_of(root)
    (root / "1.png").rename(root / "img" / "1.png")
    with pytest.raises(UsageError, match=r"guesses\.csv labels images differently"):
        labels_of(root)
    assert labels_of(root / "guesses.csv") == {"train": labels}


def test_metadata_outranks_folders_that_are_no_classes(write_images, labels_of):
    root = write_images(*BATCHES)
    rows = [json.dumps({"file_name": n, "label": c, "size": [8, 8]}) for n, c in BATCHES.items()]
    (root / "metadata.jsonl").write_text("\n".join(rows))
    assert labels_of(root) == {"train": BATCHES}
    assert open_source(root).origin == "from the column 'label' of metadata.jsonl"
    (root / "metadata.jsonl").write_text("\n".join(rows)[:-5])
    with pytest.raises(UsageError, match="line 4"):
        labels_of(root)


def test_metadata_that_may_be_about_anything_is_not_taken_for_labels(write_images, labels_of):
    root = write_images(*BATCHES)
    write(root / "metadata.csv", BATCHES, "file_name,camera")
    with pytest.raises(UsageError, match="'camera' with --label-column"):
        labels_of(root)
    assert labels_of(root, label_column="camera") == {"train": BATCHES}


def test_each_batch_may_have_its_own_table(write_images, labels_of):
    root = write_images(*BATCHES)
    for batch in ("one", "two"):
        write(root / batch / "metadata.csv", {"1.png": "x", "2.png": "y"})
    assert labels_of(root) == {"train": BATCHES}


def test_a_table_in_a_folder_of_its_own(write_images, labels_of):
    root = write_images(*BATCHES)
    write(root / "annotations" / "labels.csv", BATCHES)
    assert list(labels_of(root)["train"].values()) == list(BATCHES.values())


def test_roboflows_export(write_images, labels_of):
    marks = {"1.jpg": " 1, 0, 0, 0", "2.jpg": " 0, 0, 1, 0", "3.jpg": " 0, 0, 0, 1"}
    root = write_images(*(f"{split}/{name}" for split in ("train", "valid") for name in marks))
    for split in ("train", "valid"):
        write(root / split / "_classes.csv", marks, "filename, miss, near, target, Unlabeled")
    assert labels_of(root) == {
        split: {f"{folder}/1.jpg": "miss", f"{folder}/2.jpg": "target"}
        for split, folder in (("train", "train"), ("val", "valid"))
    }


def test_imagenette(write_images, labels_of):
    train, val = {"train/a/1.png": "a", "train/b/1.png": "b"}, {"val/a/1.png": "a"}
    root = write_images(*train, *val)
    rows = {"train/a/1.png": "a,b,False", "train/b/1.png": "b,b,False", "val/a/1.png": "a,a,True"}
    write(root / "noisy_imagenette.csv", rows, "path,noisy_labels_0,noisy_labels_50,is_valid")
    assert labels_of(root) == {"train": train, "val": val}
    noisy = labels_of(root, label_column="noisy_labels_50")
    assert noisy == {"train": dict.fromkeys(train, "b"), "val": val}


def test_a_competitions_test_table_lends_no_other_column_as_labels(write_images, labels_of):
    root = write_images("train/1.png", "test/2.png")
    write(root / "train.csv", {"1": "f,x"}, "id,sex,target")
    write(root / "test.csv", {"2": "m"}, "id,sex")
    assert labels_of(root) == {"train": {"train/1.png": "x"}}


@pytest.mark.parametrize(
    ("name", "header", "more"),
    [("list.csv", "path,breed", ""), ("HAM_metadata.csv", "image_id,dx,age", ",40")],
)
def test_batches_do_not_become_classes_beside_a_table_with_another_name(
    write_images, labels_of, name, header, more
):
    root = write_images(*BATCHES)
    write(root / name, {image: label + more for image, label in BATCHES.items()}, header)
    column = header.split(",")[1]
    with pytest.raises(UsageError, match=f"{name} labels images differently.*{column!r}"):
        labels_of(root)
    assert labels_of(root, label_column=column) == {"train": BATCHES}


@pytest.mark.parametrize("name", ["metadata.csv", "notes.csv"])
def test_captions_are_no_labels(write_images, labels_of, name):
    root = write_images(*SORTED)
    write(root / name, {image: f"a photo in {image[:3]}" for image in SORTED}, "file_name,text")
    assert labels_of(root) == {"train": SORTED}


@pytest.mark.parametrize("test", ["id_code,age\nc,0\nd,1", "id_code\nc\nd", "id\nc\nd"])
def test_a_test_table_without_the_label_column_is_unlabelled(write_images, test):
    root = write_images("train/a.png", "train/b.png", "test/c.png", "test/d.png")
    (root / "train.csv").write_text(f"{test.split()[0].split(',')[0]},diagnosis\na,0\nb,1")
    (root / "test.csv").write_text(test)
    assert list(open_source(root).splits) == ["train"]


@pytest.mark.parametrize(
    ("column", "marks", "held_out"),
    [("is_train", "1110", 1), ("valid", "0001", 1), ("valid", "1110", 0)],
)
def test_a_flag_for_the_holdout(write_images, column, marks, held_out):
    root = write_images(*(f"{name}.png" for name in "abcd"))
    rows = [f"{name}.png,{'xy'[n % 2]},{marks[n]}" for n, name in enumerate("abcd")]
    (root / "labels.csv").write_text("\n".join([f"path,label,{column}", *rows]))
    assert len(open_source(root).splits["train"].labels) == 4 - held_out


@pytest.mark.parametrize(("labels", "classes"), [("0.0 1.0 NaN", 2), ("EU AS NA", 3)])
def test_a_missing_number_is_no_class(write_images, labels, classes):
    root = write_images("a.png", "b.png", "c.png")
    rows = [f"{name}.png,{label}" for name, label in zip("abc", labels.split(), strict=True)]
    (root / "labels.csv").write_text("\n".join(["path,label", *rows]))
    assert len(open_source(root).classes) == classes
