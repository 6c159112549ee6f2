import json
import shutil

import pytest
from typer.testing import CliRunner

from lowkey.cli import app


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)])


@pytest.fixture
def data(write_images):
    root = write_images("train/cat/1.png", "train/cat/2.png", "train/dog/1.png", "test/dog/1.png")
    shutil.copy(root / "train/cat/1.png", root / "test/dog/leak.png")
    shutil.copy(root / "train/dog/1.png", root / "train/dog/copy.png")
    (root / "train/cat/[red]\x9b2J.jpg").write_text("not a picture")  # CSI: Windows bars ESC
    return root


def test_json(data):
    result = inspect(data, "--json")
    found = json.loads(result.stdout)
    assert (found["classes"], found["image_size"], found["problem"]) == (
        ["cat", "dog"],
        [8, 8],
        None,
    )
    assert found["splits"] == {
        "train": {"count": 4, "per_class": {"cat": 2, "dog": 2}},
        "test": {"count": 2, "per_class": {"cat": 0, "dog": 2}},
    }
    assert [item["path"] for item in found["skipped"]] == ["train/cat/[red]\x9b2J.jpg"]
    assert [
        (same["across_splits"], same["labels_differ"], [image["path"] for image in same["images"]])
        for same in found["duplicates"]
    ] == [
        (True, True, ["train/cat/1.png", "test/dog/leak.png"]),
        (False, False, ["train/dog/1.png", "train/dog/copy.png"]),
    ]
    assert found["labels"] == "from the names of the folders"
    assert "Labels: from the names of the folders." in result.stderr
    assert found["leaks"] == {"test": 1}
    assert "1 of the 2 test images are also in another split" in result.stderr


def test_text(data):
    text = inspect(data).stdout
    assert "between splits: 1\n  train/cat/1.png = test/dog/leak.png (labelled cat and dog)" in text
    assert r"[red]\x9b2J.jpg: not an image" in text and "\x9b" not in text


def test_data_that_cannot_be_trained_on_is_still_shown(write_images):
    result = inspect(write_images("cat/1.png"))
    assert result.exit_code == 0 and "at least two classes" in result.stdout


def test_column_flags(write_images):
    table = write_images("1.png", "2.png") / "list.csv"
    table.write_text("front,back,colour,shape\n1.png,2.png,red,round\n")
    refused = inspect(table)
    assert refused.exit_code == 2 and "--path-column" in refused.stderr
    settled = inspect(table, "--path-column", "back", "--label-column", "shape", "--json")
    assert json.loads(settled.stdout)["classes"] == ["round"]
