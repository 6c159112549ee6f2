"""A whole round: train, review, and train again with the corrections."""

import json
import shutil

import numpy as np
import pytest

import lowkey
from lowkey.errors import UsageError
from lowkey.report.review import write_review
from lowkey.runs import review
from lowkey.runs.folder import Run

NAMES = ["</script><img src=x onerror=alert(1)>", '=HYPERLINK("猫"), ' + "W" * 120, "plain"]
FLAGS = {"model": "quicknet8", "epochs": 2, "device": "cpu", "no_flip": True}


@pytest.fixture(scope="module")
def data():
    """Three plain classes with 30% of the labels wrong, and the true labels."""
    random, truth = np.random.default_rng(0), np.arange(3700) % 3
    images = random.integers(0, 140, (len(truth), 8, 8, 3), dtype=np.uint8)
    images[np.arange(len(truth)), :, :, truth] += 100
    labels = (truth + (random.random(len(truth)) < 0.3) * random.integers(1, 3, len(truth))) % 3
    return (images, [NAMES[label] for label in labels]), [NAMES[label] for label in truth]


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    return Run(lowkey.train(data[0], out=tmp_path_factory.mktemp("round") / "first", **FLAGS).path)


def saved(page, path):
    with page.expect_download() as download:
        page.keyboard.press("s")
    download.value.save_as(path)
    return path


def test_wrong_labels_are_listed_in_training_and_held_out_images(run, data):
    (_, labels), truth = data
    wrong = {f"data[{row}]": true for row, true in enumerate(truth) if true != labels[row]}
    hits = [row for row in run.suspects if wrong.get(row["path"]) == row["suggested"]]
    assert len(hits) > 0.95 * max(len(wrong), len(run.suspects))
    assert {row["split"] for row in hits} == {"train", "val"}
    assert run.summary["noise_rate"] == pytest.approx(0.3, abs=0.04)


def test_the_command_writes_a_page_that_gives_no_folder_away(run, command, tmp_path):
    result = command("review", run.path, "--out", tmp_path, status=0)
    assert result.stdout.strip() == str(tmp_path / "review.html")
    html = (tmp_path / "review.html").read_text()
    assert str(run.path.parent) not in html and NAMES[0] not in html
    command("review", run.path, "--out", tmp_path, status=0)
    refusal = command("review", run.path, "--out", run.path / "report.html", status=2)
    assert "is not from lowkey's review" in refusal.stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "train it again"), ("{", "is damaged"), ({"examples": []}, "is damaged")],
)
def test_a_run_without_its_pictures_is_refused(run, tmp_path, content, cause):
    file = shutil.copytree(run.path, tmp_path / "run") / review.FILE
    stored = json.loads(file.read_text())
    file.unlink()
    if content:
        file.write_text(content if isinstance(content, str) else json.dumps(stored | content))
    with pytest.raises(UsageError, match=cause):
        write_review(tmp_path / "run")


def test_a_full_page_says_what_it_leaves_out(data, tmp_path, monkeypatch):
    monkeypatch.setattr(review, "MAX_BYTES", 10_000)
    images, labels = data[0]
    small = Run(lowkey.train((images[:900], labels[:900]), out=tmp_path, **FLAGS).path)
    left_out = len(small.suspects) - len(review.load_review(small)["suspects"])
    assert f"leaves {left_out} suspects for the next round" in write_review(tmp_path).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 360])
def test_a_round_in_chromium(run, data, tab, tmp_path, width):
    (page, events), address = tab, write_review(run.path, tmp_path).as_uri()
    suspects = run.suspects
    page.set_viewport_size({"width": width, "height": 700})
    page.goto(address)
    cards = page.locator("article")
    assert cards.count() == 1000 < len(suspects)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert cards.first.locator(".label b").text_content() == suspects[0]["label"]
    assert cards.first.locator(".suggested img").count() == 4

    for key in "kdku":  # the last undoes the third decision
        page.keyboard.press(key)
    (third,) = set(NAMES) - {suspects[2]["label"], suspects[2]["suggested"]}
    cards.nth(2).get_by_role("button", name="Other class").click()
    page.locator("select").select_option(label=third)
    page.keyboard.press("Enter")
    cards.nth(3).get_by_role("button", name="Take suggestion").click()
    page.reload()
    assert page.locator("#count").text_content() == f"4 of {len(suspects):,} decided"
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.evaluate(
        "n => { while (n--) document.dispatchEvent(new KeyboardEvent('keydown', {key: 'r'})) }",
        len(suspects) - 4,
    )
    file = saved(page, tmp_path / "corrections.csv")
    assert set(events) == {address} and cards.count() == len(suspects)
    assert ',"=' not in file.read_text("utf-8-sig")

    second = Run(lowkey.train(data[0], out=tmp_path / "second", corrections=file, **FLAGS).path)
    expected = {row["path"]: row["suggested"] for row in suspects}
    expected |= {suspects[0]["path"]: suspects[0]["label"], suspects[1]["path"]: ""}
    expected |= {suspects[2]["path"]: third}
    assert {row[1]: row[3] for row in review.load_review(second)["corrections"]} == expected
    assert not expected.keys() & {row["path"] for row in second.suspects}
    assert second.summary["noise_rate"] == 0 and second.summary["val"]["accuracy"] > 0.97

    page.goto(write_review(second.path).as_uri())  # whose file must hold the first round too
    assert page.locator("#count").text_content().startswith("0 of")
    again = saved(page, tmp_path / "again.csv")
    assert sorted(again.read_bytes().splitlines()) == sorted(file.read_bytes().splitlines())


@pytest.mark.slow
def test_the_page_says_so_where_it_cannot_remember(run, tab, tmp_path):
    page, _ = tab
    page.add_init_script("Storage.prototype.setItem = () => { throw new Error('full') }")
    page.goto(write_review(run.path, tmp_path).as_uri())
    page.keyboard.press("d")
    assert page.get_by_text("Save before you leave").is_visible()
    assert b'"drop"' in saved(page, tmp_path / "corrections.csv").read_bytes()
