import csv
import statistics

import pytest
import torch
from safetensors.torch import load_file

from lowkey.config.schema import Config, ModelConfig
from lowkey.errors import InapplicableError
from lowkey.runs.folder import Run, locked
from lowkey.studies import workers
from lowkey.studies.cluster import attempt, divide
from lowkey.studies.plan import Job
from lowkey.studies.processes import LANES, local_slots
from lowkey.studies.workers import Slot
from lowkey.training import inputs

TWO_ARMS = ["--arm", "plain: output-decay=off", "--arm", "decay: output-decay=1"]


@pytest.fixture
def compare(lowkey, data, tiny, tmp_path, read_results):
    def call(*arguments, status=0):
        result = lowkey("compare", data, *tiny, "--out", tmp_path / "s", *arguments, status=status)
        return result.output, read_results(tmp_path / "s") if status < 2 else None

    return call


@pytest.fixture
def trained(monkeypatch):
    """The configs of the runs that were started. `trained.trouble` may raise for one."""

    class Log(list):
        def trouble(self, config):
            pass

    log, train_run = Log(), workers.train_run

    def spy(config, folder, inputs, context):
        log.append(config)
        log.trouble(config)
        return train_run(config, folder, inputs, context)

    monkeypatch.setattr(workers, "train_run", spy)
    return log


def test_the_default_study_loads_once_and_reports_what_its_runs_say(compare, tmp_path, monkeypatch):
    loads, load = [], inputs.load_images
    monkeypatch.setattr(inputs, "load_images", lambda *a, **k: loads.append(a) or load(*a, **k))
    output, results = compare("--seeds", 2)

    assert len(loads) == 1
    assert len(results["arms"]) == 4
    means = {}
    for arm in results["arms"]:
        summaries = [Run(tmp_path / "s" / path).summary for path in arm["runs"]]
        for metric in ("accuracy", "ece", "uncalibrated_ece"):
            means[arm["name"], metric] = statistics.mean(s["test"][metric] for s in summaries)
            cell = arm["metrics"][metric]
            assert cell["mean"] == pytest.approx(means[arm["name"], metric])
            if arm["name"] != "plain":
                gain = means[arm["name"], metric] - means["plain", metric]
                assert cell["low"] < cell["difference"] == pytest.approx(gain)
                assert cell["high"] > cell["difference"]
    assert results["arms"][1]["metrics"]["seconds"]["low"] is not None
    assert "Holm's correction for 3 comparisons" in output
    with (tmp_path / "s/results.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["metric"] == "accuracy"]
    assert [float(row["mean"]) for row in rows] == pytest.approx(
        [means[row["arm"], "accuracy"] for row in rows]
    )


def test_a_method_too_weak_to_act_changes_no_weight(compare, tmp_path):
    """So turning one on disturbs no other random stream."""
    arms = ["off", "decay: output-decay=1e-30", "depth: depth=fixed:0"]
    flags = ["--output-decay", "off", "--label-noise", "pair:0.2", "--set", "augment.mixup=0.5"]
    _, results = compare("--seeds", 1, *flags, *(f"--arm={arm}" for arm in arms))
    first, *others = (
        load_file(tmp_path / "s" / arm["runs"][0] / "model.safetensors") for arm in results["arms"]
    )
    for weights in others:
        torch.testing.assert_close(weights, first)


def test_a_study_grows_without_repeating_a_run(compare, trained):
    output, _ = compare("--seeds", 1, *TWO_ARMS)
    assert "One seed gives no interval" in output
    renamed = ["--arm", "strong: output-decay=1", "--arm", "off: output-decay=off"]
    _, results = compare("--seeds", 2, *renamed, "--baseline", "off")
    assert [config.train.seed for config in trained] == [0, 0, 1, 1]
    assert [(arm["name"], arm["seeds"]) for arm in results["arms"]] == [
        *(("off", [0, 1]), ("strong", [0, 1])),
    ]


def test_a_failed_run_loses_no_other_and_is_tried_again(compare, trained, lowkey, tmp_path):
    def trouble(config):
        if config.train.seed == 0 and config.loss.output_decay == 1:
            raise RuntimeError("a broken kernel")

    trained.trouble = trouble
    output, results = compare("--seeds", 2, *TWO_ARMS, status=1)
    assert [arm["seeds"] for arm in results["arms"]] == [[0, 1], [1]]
    assert any("decay, seed 0: RuntimeError: a broken kernel" in note for note in results["notes"])
    assert "lowkey resume" in output
    (log,) = tmp_path.glob("s/runs/*/*.error.txt")

    del trained.trouble
    assert "broken" not in lowkey("resume", tmp_path / "s").output
    assert len(trained) == 5
    assert not log.exists()


def test_an_arm_that_only_its_model_refuses_is_no_failure(compare, trained):
    def trouble(config):
        if config.loss.output_decay == 1:
            raise InapplicableError("it has no blocks")

    trained.trouble = trouble
    output, results = compare("--seeds", 1, *TWO_ARMS)
    assert "Left out decay, seed 0: it has no blocks" in results["notes"]
    assert "no result" in output
    compare("--seeds", 1, "--arm", "alone: output-decay=1", status=1)


def test_an_interruption_names_the_study_to_resume(compare, trained, tmp_path):
    def trouble(config):
        raise KeyboardInterrupt

    trained.trouble = trouble
    output, _ = compare(status=130)
    assert output.strip().endswith(f"lowkey resume {tmp_path / 's'}")


def test_a_study_is_guarded_against_other_writers_data_and_studies(
    compare, lowkey, data, make_data, tmp_path
):
    arguments = ["--seeds", 1, "--arm", "only"]
    compare(*arguments)
    before = {path: path.read_bytes() for path in (tmp_path / "s").glob("*.*")}

    with locked(tmp_path / "s"):
        assert "Another process" in compare("--seeds", 2, status=2)[0]
    other = make_data(tmp_path / "other.npz")
    assert "another study" in lowkey("compare", other, "--out", tmp_path / "s", status=2).output
    assert "never overwrites" in lowkey("compare", data, "--out", tmp_path, status=2).output
    make_data(data, seed=1)
    assert "has changed" in compare(*arguments, status=2)[0]
    assert "has changed" in compare("--seeds", 1, "--arm", "new: epochs=2", status=2)[0]
    assert "has changed" in lowkey("resume", tmp_path / "s", status=2).output
    assert {path: path.read_bytes() for path in before} == before


def test_without_a_test_split_validation_is_used_and_named(compare, data, make_data):
    make_data(data, splits=["train"])
    assert "no held-out images" in compare("--set", "data.validation=0", status=2)[0]
    output, results = compare("--seeds", 2, *TWO_ARMS)
    assert results["split"] == "val"
    assert "Validation accuracy" in output
    assert "There is no test split" in output


def test_a_tuned_arm_needs_validation(compare):
    output, _ = compare("--set", "data.validation=0", "--arm", "t: epochs=1,2", status=2)
    assert "chosen on validation" in output


def test_local_slots(monkeypatch):
    small, timms = (
        [Job("", Config(model=ModelConfig(n)), None)] * 9 for n in ("resnet8", "timm/x")
    )
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    assert local_slots("cpu", 0, small) == [Slot("cpu", 8, False)]
    assert local_slots("cpu", 3, small) == [Slot("cpu", 2, True)] * 3

    monkeypatch.setattr("lowkey.studies.processes.pick_device", torch.device)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert local_slots("cuda", 0, timms) == [Slot("cuda:0", 4, False), Slot("cuda:1", 4, False)]
    assert [slot.shared for slot in local_slots("cuda", 4, timms)] == [True] * 4
    assert local_slots("cuda:1", 0, small) == [Slot("cuda:1", 8, True, LANES)]
    assert local_slots("cuda:1", 1, small) == [Slot("cuda:1", 8, False)]
    assert local_slots("cuda", 0, small[:3]) == [
        Slot("cuda:0", 4, True, 2),
        Slot("cuda:1", 4, False),
    ]
    assert local_slots("cuda", 0, small[:1]) == [Slot("cuda:0", 8, False)]


def test_cluster_slots_fit_the_smallest_machine():
    machines = [{"memory": 1}, {"CPU": 16, "GPU": 4}, {"CPU": 8}]
    assert divide(machines, "auto", 1) == (Slot("cuda", 4, False), {"num_cpus": 4, "num_gpus": 1})
    assert divide(machines, "auto", 2) == (Slot("cuda", 2, True), {"num_cpus": 2, "num_gpus": 0.5})
    assert divide(machines, "cpu", 1) == (Slot("cpu", 8, True), {"num_cpus": 8, "num_gpus": 0})
    assert divide([{"CPU": 8}] * 3, "auto", 1)[0] == Slot("cpu", 8, False)


def test_a_machine_that_does_not_share_the_folder_trains_nothing(tmp_path):
    assert "does not share" in attempt(None, Slot("cpu", 1, False), tmp_path / "token", {}).reason
