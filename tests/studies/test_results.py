"""Results from runs whose predictions the test chooses."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt

from lowkey.audit.metrics import outcomes, score
from lowkey.config.schema import Config
from lowkey.config.settings import flatten
from lowkey.runs.folder import Predictions
from lowkey.studies.measures import ece_terms
from lowkey.studies.outputs import to_csv, to_latex, to_markdown
from lowkey.studies.plan import Arm, Study
from lowkey.studies.results import collect
from lowkey.studies.statistics import Measurement, paired_difference

IMAGES = 200
STORED = json.loads(
    (Path(__file__).parents[1] / "commands/format-1/finished/summary.json").read_bytes()
) | {"best_test_epoch": None}


def arm(name, *epochs, group=""):
    """The number of epochs stands for any config."""
    return Arm(name, group, [flatten(Config()) | {"train.epochs": each} for each in epochs])


def finish(folder, test, val=100, val_label=0, seconds=1.0, hardware="here", shared=False):
    """A run that gets the first `test` and `val` of 200 images right."""
    folder.mkdir(parents=True)
    summary = STORED | {"temperature": 2.0, "train_seconds": seconds}
    for split, right, label in (("test", test, 0), ("val", val, val_label)):
        summary[split] = None if right is None else STORED["test"] | {"accuracy": right / IMAGES}
        if right is not None:
            logits = torch.eye(2)[(label + (torch.arange(IMAGES) >= right)) % 2]
            names = list(map(str, range(IMAGES)))
            Predictions(logits, torch.full((IMAGES,), label), names).save(folder, split)
    (folder / "summary.json").write_text(json.dumps(summary))
    places = [{"hardware": hardware, "shared": shared}]
    folder.with_suffix(".placements.json").write_text(json.dumps(places))


@pytest.fixture
def results_of(tmp_path):
    def call(arms, runs, **options):
        """`runs` has, for each number of epochs, `finish`'s arguments for each seed, or None."""
        study = Study("s", "Title", [0, 1, 2], arms, **options)
        for job in study.schedule(tmp_path).values():
            if run := runs[job.config.train.epochs][job.config.train.seed]:
                finish(job.folder, **run)
        return collect(study, tmp_path)

    return call


def same(**run):
    return [run] * 3


def test_the_winner_and_a_tuned_value_are_chosen_on_validation_never_on_test(results_of):
    runs = {1: same(test=190, val=100), 2: same(test=180, val=90), 3: same(test=110, val=120)}
    results = results_of([arm("plain", 1), arm("tuned", 2, 3)], runs)
    assert results["arms"][1]["settings"] == {"train.epochs": 3}
    assert results["winners"] == {"": "tuned"}
    assert results["verdicts"][0].startswith("tuned is 40.00 points less accurate than plain")
    assert results["tables"][0]["rows"][1][-1] == "worse"


@pytest.mark.parametrize(
    ("base", "other", "reason"),
    [
        ({"val": None}, {"val": None}, "no validation"),
        ({}, {"val_label": 1}, "different images"),
        ({}, {}, "a and b tie"),
    ],
)
def test_no_winner_unless_a_common_validation_shows_one(results_of, base, other, reason):
    runs = {1: same(test=100, **base), 2: same(test=150, **other)}
    results = results_of([arm("a", 1), arm("b", 2)], runs)
    assert results["winners"] == {}
    assert reason in results["verdicts"][-1]


def test_pairs_are_the_seeds_that_both_arms_finished(results_of):
    runs = {
        1: [{"test": 100}, {"test": 140}, {"test": 20}],
        2: [{"test": 104}, {"test": 142}, None],
    }
    results = results_of([arm("a", 1), arm("b", 2)], runs)
    cell = results["arms"][1]["metrics"]["accuracy"]
    assert cell["difference"] == pytest.approx(3 / IMAGES)
    assert not cell["significant"]
    margin = 100 * (cell["high"] - cell["difference"])
    assert f"within noise: it would take {margin:.2f} to show" in results["verdicts"][0]
    assert "b finished 2 of 3 seeds, of which 2 are paired." in results["notes"]


def test_each_row_has_its_own_baseline_and_holm_counts_them_all(results_of):
    arms = [arm(name, 1 + i, group=f"row{i // 2}") for i, name in enumerate("abab")]
    runs = {1: same(test=100), 2: same(test=106), 3: same(test=20), 4: same(test=20)}
    cells = [each["metrics"]["accuracy"] for each in results_of(arms, runs)["arms"]]
    assert [cell["difference"] for cell in cells] == [None, pytest.approx(0.03), None, 0]
    assert 0.05 < cells[1]["p"] < 0.1  # alone, six images to none would be a finding
    assert cells[1]["low"] < 0


@pytest.mark.parametrize(
    ("place", "reason"),
    [({}, None), ({"shared": True}, "shared a processor"), ({"hardware": "there"}, "machines")],
)
def test_times_are_compared_only_under_equal_conditions(results_of, place, reason):
    runs = {1: same(test=9, seconds=5), 2: same(test=9, seconds=3, **place)}
    results = results_of([arm("a", 1), arm("b", 2)], runs)
    assert results["tables"][-1]["rows"][1][-1] == ("not comparable" if reason else "faster")
    assert results["arms"][1]["metrics"]["seconds"]["difference"] == (None if reason else -2)
    if reason:
        assert any(reason in note for note in results["notes"])


def test_a_study_without_a_finished_run_still_has_results(results_of):
    results = results_of([arm("a", 1), arm("b", 2, 3)], dict.fromkeys((1, 2, 3), [None] * 3))
    assert [row[-1] for row in results["tables"][0]["rows"]] == ["no result"] * 2
    assert len(to_csv(results).splitlines()) == 3


def test_names_stay_text_in_every_format(results_of):
    names = ["=1+1", "<b>x</b> | *y* [z](u)\n&amp;", r"[1] \input{x} 5% a_b --c", "1. # a"]
    arms = [arm(name, number) for number, name in enumerate(names, 1)]
    results = results_of(arms, dict.fromkeys(range(1, 5), same(test=100)))

    cells = {row["arm"] for row in csv.DictReader(io.StringIO(to_csv(results)))}
    assert cells == {"'=1+1", *names[1:]}

    tokens = MarkdownIt().enable("table").parse(to_markdown(results))
    inline = [token.children for token in tokens if token.children]
    assert {child.type for children in inline for child in children} == {"text"}
    assert {name.replace("\n", " ") for name in names} <= {each[0].content for each in inline}
    assert not any("list" in token.type for token in tokens)

    assert r"{[}1{]} \textbackslash{}input\{x\} 5\% a\_b -{}-c & " in to_latex(results)


def test_ece_terms_average_to_the_ece_at_the_edges_too():
    logits = torch.randn(500, 4, generator=torch.Generator().manual_seed(0)) * 3
    logits[:20] = torch.tensor([900.0, 0, 0, 0])
    labels = torch.arange(500) % 4
    assert ece_terms(outcomes(logits, labels)).mean() == pytest.approx(score(logits, labels)["ece"])


@pytest.mark.parametrize("overconfidence", [1.0, 2.0])
def test_equally_calibrated_arms_rarely_differ_in_ece(overconfidence):
    rng, findings = np.random.default_rng(0), 0
    for _ in range(200):
        labels, arms = torch.from_numpy(rng.integers(0, 2, 300)), []
        for _ in range(2):
            evidence = rng.normal(2.0 * labels.numpy() - 1)  # twice this is the true log-odds
            runs = []
            for _ in range(3):
                odds = torch.from_numpy(rng.normal(2 * overconfidence * evidence, 0.02))
                terms = ece_terms(outcomes(torch.stack([0 * odds, odds], 1), labels)).numpy()
                runs.append(Measurement(terms.mean(), np.arange(300), terms))
            arms.append(runs)
        findings += paired_difference(list(zip(*arms, strict=True))).p_value() < 0.05
    assert findings <= 16  # 5% of 200, and two standard errors
