"""Rare classes, other priors, abstaining and unfamiliar images."""

import csv
import io
import json

import numpy as np
import pytest
import torch
from PIL import Image

import lowkey
from lowkey.audit.priors import prior_shift
from lowkey.errors import UsageError


def stripes(labels, seed):
    random = np.random.default_rng(seed)
    phases = random.uniform(0, 6, (len(labels), 1, 1))
    waves = 128 + 40 * np.sin(np.mgrid[:16, :16][labels] + phases)
    return (waves + random.normal(0, 8, waves.shape)).astype(np.uint8)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    labels = {"train": np.arange(300) % 10 // 9, "test": np.arange(100) % 2}
    data = {split: (stripes(y, len(y)), np.array(["ok", "bad"])[y]) for split, y in labels.items()}
    out = tmp_path_factory.mktemp("answers") / "run"
    return lowkey.train(data, out=out, model="quicknet8", epochs=8, batch_size=32)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    Image.fromarray(stripes(np.array([0]), 7)[0]).save(folder / "known.png")
    diagonal = 128 + 120 * np.sin(2 * np.mgrid[:16, :16].sum(0))
    Image.fromarray(diagonal.astype(np.uint8)).save(folder / "strange.png")
    (folder / "torn.png").write_text("no")
    return folder


def test_scores_see_each_class(run):
    test = run.summary["test"]
    assert [each["count"] for each in test["classes"].values()] == [50, 50]
    recalls = [each["recall"] for each in test["classes"].values()]
    assert test["balanced_accuracy"] == pytest.approx(np.mean(recalls))
    assert test["unfamiliar"] <= 10


def test_balanced_priors_divide_by_the_training_shares(run, files):
    plain, balanced = (c.predict(files / "strange.png") for c in (run, run.with_priors("balanced")))
    expected = plain / torch.tensor(run.summary["class_counts"])
    torch.testing.assert_close(balanced, expected / expected.sum())


def test_shares_may_name_awkward_classes():
    shift = prior_shift("a,b=3, c=d=1", ["a,b", "c=d"], [0.5, 0.5])
    assert shift[0] - shift[1] == pytest.approx(np.log(3))


@pytest.mark.parametrize(
    "priors", ["", "even", "bad=0", "bad=1", "bda=0.5", "bad=nan", "ok=1,ok=2"]
)
def test_bad_priors_are_refused(run, priors):
    with pytest.raises(UsageError, match=r"--priors|Did you mean 'bad'"):
        run.with_priors(priors)


def test_predict_flags_the_stranger_and_ranks_classes(run, files, command):
    known, strange, torn = json.loads(
        command("predict", run.path, files, "--json", "--top", 5).stdout
    )
    assert (known["unfamiliar"], strange["unfamiliar"], torn["top"]) == (False, True, [])
    assert [each["label"] for each in known["top"]] == ["ok", "bad"]
    rows = list(
        csv.reader(io.StringIO(command("predict", run.path, files, "--csv", "--top", 2).stdout))
    )
    assert rows[1][-2] == "bad" and len(set(map(len, rows))) == 1


def test_predict_abstains(run, files, command):
    least = float(run.predict(files / "strange.png").max())
    for threshold, has_label in ((least - 1e-6, True), (least + 1e-6, False)):
        arguments = files / "strange.png", "--json", "--min-confidence", threshold
        [row] = json.loads(command("predict", run.path, *arguments, status=0).stdout)
        assert (row["label"] is not None) == has_label
    command("predict", run.path, files, "--min-confidence", 90, status=2)
