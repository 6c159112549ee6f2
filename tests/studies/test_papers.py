from pathlib import Path

import pytest
import torch

from lowkey.config.schema import Config
from lowkey.config.settings import apply_settings
from lowkey.errors import UsageError
from lowkey.models.network import ModelSpec
from lowkey.models.registry import build_model
from lowkey.papers import catalogue, estimates
from lowkey.papers.datasets import locate
from lowkey.papers.experiments import plan_reproduction, select_rows
from lowkey.papers.reduction import Reduction
from lowkey.report.page import write_report
from lowkey.runs.folder import Run
from lowkey.studies import workers
from lowkey.training.estimate import Costs
from lowkey.training.learner import Learner
from lowkey.training.plan import settle
from lowkey.training.world import ALONE

RUNS = {
    **{"table1": 88, "table2": 40, "table3": 48, "table4": 64, "table5": 32, "growing": 54},
    **{"figures2-5": 2, "figure6": 2, "figure7": 2, "figure8": 144, "figure9": 40},
}


def planned(name, *only, reduce="1", changes=None):
    options = {"reduction": Reduction.parse(reduce), "seeds": None, "changes": changes or {}}
    return plan_reproduction(name, select_rows(name, only), None, **options)


def test_the_list_has_every_experiment(lowkey):
    assert set(catalogue.titles()) == {*RUNS, "figure1"}
    assert set(RUNS) <= set(lowkey("reproduce").stdout.split())
    assert "Did you mean 'table4'" in lowkey("reproduce", "tabel4", status=2).stderr


@pytest.mark.parametrize("name", RUNS)
def test_every_recipe_builds_its_runs(name):
    study = planned(name)
    assert len(study.schedule(Path())) == RUNS[name]
    assert study.reduced is None
    for row in select_rows(name):
        assert all(by_arm.keys() <= row.arms.keys() for by_arm in row.published.values())
    for baseline, *others in study.groups().values():
        plain = baseline.candidates[0]
        assert plain["loss.output_decay"] == plain["depth.schedule"] == "off"
        for arm in others:
            changed = {key for key, value in arm.candidates[0].items() if value != plain[key]}
            assert {key.split(".")[0] for key in changed} == {
                "depth" if name == "growing" else "loss"
            }


@pytest.mark.parametrize(
    ("name", "row", "published", "expected"),
    [
        (
            *("table1", "wrn28-10", {"error": 18.43, "spread": 0.06}),
            {"epochs": 200, "milestones": (60 / 200, 120 / 200, 160 / 200), "gamma": 0.2},
        ),
        (
            *("table2", "imagenet", {"error": 22.68, "spread": 0.01}),
            {"name": "timm/resnet50", "mode": "scratch", "crop": "resized", "batch_size": 256},
        ),
        ("table2", "svhn", {"error": 3.82, "spread": 0.02}, {"crop": "off", "flip": "off"}),
        (
            *("table3", "mixup", {"error": 16.53, "top5_error": 4.18}),
            {"mixup": 0.5, "learning_rate": 0.5, "output_decay": 1, "level": 1e-3},
        ),
        (
            *("table4", "cifar10-pair-0.45", {"accuracy": 85.16}),
            {"source": "cifar10", "label_noise": "pair:0.45", "validation": 0, "epochs": 300},
        ),
        ("growing", "cifar100", {"error": 59.55}, {"epochs": 500, "select": "best"}),
    ],
)
def test_rows_have_the_paper_s_settings_and_numbers(name, row, published, expected):
    arm = planned(name, row).arms[-1]
    assert arm.published == published
    found = {(key.split(".")[1], value) for key, value in arm.candidates[0].items()}
    assert set(expected.items()) <= found


def test_selecting_an_arm_keeps_its_baseline():
    assert [arm.label for arm in planned("growing", "cifar10", "linear:0.2").arms] == [
        *("cifar10: constant", "cifar10: linear:0.2"),
    ]
    with pytest.raises(UsageError, match="Did you mean 'svhn'"):
        planned("table2", "shvn")


def test_a_changed_setting_is_named_and_leaves_the_baseline_plain():
    study = planned("figure6", changes={"loss.output_decay": 0.1})
    assert [arm.candidates[0]["loss.output_decay"] for arm in study.arms] == ["off", 0.1]
    assert study.departures == ["loss.output_decay=0.1 in place of 1.0"]


def test_a_reduced_scale_only_ever_shrinks_and_says_how():
    study = planned("table1", "wrn28-10", "mobilenet", reduce="0.1, per-class=50 seeds=2")
    assert study.departures == [
        *("50 images a class", "30 of 300 epochs", "20 of 200 epochs", "2 of 4 seeds"),
    ]
    assert planned("table5", reduce="epochs=999,seeds=9").reduced is None
    few = planned("figure8", reduce="per-class=2")
    assert [arm.candidates[0]["data.per_class"] for arm in few.arms] == [1, 1, 2, 2]
    assert "rows" in few.reduced


@pytest.mark.parametrize("text", ["", "0", "2", "nan", "epochs=0", "epochs=x", "images=5", "0,1"])
def test_a_bad_scale_is_refused(text):
    with pytest.raises(UsageError, match="--reduce"):
        Reduction.parse(text)


def test_data_paths():
    assert locate(["cifar10"], ["a=b/c"]) == {"cifar10": "a=b/c"}
    assert locate(["cifar10", "svhn"], ["CIFAR-10=x"]) == {"cifar10": "x", "svhn": "svhn"}
    with pytest.raises(UsageError, match="--data svhn=PATH"):
        locate(["cifar10", "svhn"], ["x"])
    with pytest.raises(UsageError, match="do not use cifar100"):
        locate(["cifar10"], ["cifar100=x"])


def test_a_dry_run_opens_no_data_and_writes_nothing(lowkey, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(workers, "open_source", None)
    monkeypatch.setattr(estimates, "measure_costs", lambda *_: Costs(5, 1, 0.01))
    output = lowkey("reproduce", "table4", "--dry-run", "--reduce", "epochs=9,per-class=1").stdout
    assert "Reduced scale" in output
    # Each of 9 epochs scores 10,000 test images, and trains on 10 in half the runs and 100 in half.
    assert f"64 runs: about {64 * (5 + 9 * (55 + 100)) / 3600:.1f} hours" in output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("with_page", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_output_of_a_reduced_run_says_so(lowkey, data, tmp_path, read_results, with_page):
    out = tmp_path / "s"
    flags = ["--reduce", "epochs=2,seeds=1", "--set", "model.name=resnet11-bottleneck"]
    output = lowkey("reproduce", "figures2-5", "--data", data, "--out", out, *flags).stdout
    texts = [path.read_text("utf-8-sig") for path in out.glob("results.*")]
    assert len(texts) == 4
    if with_page:
        texts.append(write_report([out]).read_text("utf-8"))
    for text in [output, *texts]:
        assert "Reduced scale" in text
        assert "2 of 300 epochs" in text
        assert "60 training images of 3 classes" in text

    results = read_results(out)
    run = Run(out / results["arms"][1]["runs"][0])
    curve = [f"{100 * epoch['test']['accuracy']:.2f}" for epoch in run.metrics]
    accuracy, units = results["tables"][:2]
    assert accuracy["header"] == ["Arm", "Ours, last epoch", "Ours, best test epoch", "Published"]
    assert accuracy["rows"][1] == ["output-decay", curve[-1], max(curve, key=float), "76.09"]
    assert [row[-1] for row in units["rows"]] == ["7,344", "1,953"]
    assert float(units["rows"][1][1]) > 0
    assert results["winners"] == {}


def test_an_unpublished_number_shows_the_stated_ordering(lowkey, data, tmp_path, read_results):
    flags = ["--row=cifar10", "--row=aggressive:0.1", "--reduce=epochs=1,seeds=1"]
    out = tmp_path / "s"
    lowkey("reproduce", "growing", "--data", data, "--out", out, *flags, "--set=model=resnet8")
    results = read_results(out)
    table, plain = results["tables"][0], results["arms"][0]["metrics"]["accuracy"]["mean"]
    assert table["header"][2] == "Ours, best on validation"
    assert table["rows"][0][2:] == [f"{100 * (1 - plain):.2f}", "not published"]
    assert table["rows"][1][-1] == "21.87"
    assert any("fixed-to-full is narrowly better" in note for note in results["notes"])


def test_figure1_refuses_what_only_training_takes(lowkey):
    assert "trains nothing" in lowkey("reproduce", "figure1", "--seeds", 2, status=2).stderr
    assert "cannot download imagenet" in lowkey("reproduce", "figure1", status=2).stderr


@pytest.mark.slow
def test_every_network_and_loss_of_the_recipes_takes_a_step():
    cases = {}
    for name in RUNS:
        shapes = {row.name: row.data for row in select_rows(name)}
        for arm in planned(name).arms:
            config, data = apply_settings(Config(), arm.candidates[0]), shapes[arm.group]
            for part in (config.model, config.loss, config.depth):
                cases.setdefault(part, (config, data))
    assert len({config.model.name for config, _ in cases.values()}) == 14

    torch.manual_seed(0)
    for config, data in dict.fromkeys(cases.values()):
        size = data.side, data.side
        units = config.model.feature_units
        model = build_model(ModelSpec(config.model.name, data.classes, data.channels, size, units))
        learner = Learner(model, settle(apply_settings(config, {"device": "cpu"}), 10), 1, ALONE)
        before = model.get_classifier().weight.detach().clone()
        _, loss = learner.step(torch.randn(2, data.channels, *size), torch.tensor([0, 1]), None)
        assert loss.isfinite(), config
        assert not torch.equal(before, model.get_classifier().weight), config


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["figure1", "--row=resnet18"], ["table2", "--row=svhn"]])
def test_a_dry_run_times_the_real_networks(lowkey, arguments):
    last_line = lowkey("reproduce", *arguments, "--dry-run").stdout.splitlines()[-1]
    assert float(last_line.split("about ")[1].split()[0].replace(",", "")) > 0
