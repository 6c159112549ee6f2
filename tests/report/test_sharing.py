"""What a page replaces, and what it gives away."""

import json
import shutil

import pytest

from lowkey.errors import UsageError
from lowkey.report.page import write_report
from lowkey.report.privacy import shown_name, without_folders


def test_only_lowkeys_own_files_are_replaced(study_of, tmp_path):
    study = study_of([("", "plain", {}, 0.5)])
    results = json.loads((study / "results.json").read_text())
    results["arms"][0]["runs"] = []  # one figure is enough
    (study / "results.json").write_text(json.dumps(results))
    page, figures = tmp_path / "index.html", tmp_path / "figures"
    for format in ("png", "pdf", "svg") * 2:
        write_report([study], page, figures=figures, format=format)
    for mine in (figures / "arms.png", page):
        mine.write_text("My notes on a lowkey report")
        with pytest.raises(UsageError, match=rf"{mine.name} exists already"):
            write_report([study], page, figures=figures)
        assert mine.read_text() == "My notes on a lowkey report"


def test_a_page_of_several_runs_has_no_paths_and_at_most_24_pictures(runs, tmp_path):
    copies = [shutil.copytree(runs / "plain", tmp_path / name) for name in "abc"]
    for copy in copies:
        evidence = json.loads((copy / "evidence.json").read_text())
        exhibit = evidence["mistakes"][0] | {"name": "/home/alice/pets/1.png"}
        evidence["mistakes"] = evidence["suspects"] = [exhibit] * 12
        (copy / "evidence.json").write_text(json.dumps(evidence))
    html = write_report(copies).read_text("utf-8")
    assert html.count("data:image/jpeg") == html.count(">1.png<") == 24
    assert "pets/" not in html


def test_a_study_names_no_folders(study_of):
    names = [f"weights=/scratch/alice smith/{run}/model.safetensors" for run in "ab"]
    html = write_report([study_of([("", name, {}, 0.5) for name in names])]).read_text("utf-8")
    assert "alice smith" not in html and "weights=a/model.safetensors" in html


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (r"Cannot read 'C:\Users\Al B\w.bin', see timm/x", "Cannot read 'w.bin', see timm/x"),
        ("/mnt/al/a.toml against /home/al/b.toml", "a.toml against b.toml"),
        ("3 / 4 of runs/a/seed-0, in images/s", "3 / 4 of runs/a/seed-0, in images/s"),
    ],
)
def test_paths_in_sentences(text, shown):
    assert without_folders({"notes": [text]}) == {"notes": [shown]}


def test_names_of_images():
    names = ["train/cat/1.png", "data[3]", r"D:\al\1.png", "../../al/1.png", r"\\nas\al\1.png"]
    assert list(map(shown_name, names)) == [*names[:2], "1.png", "1.png", "1.png"]
