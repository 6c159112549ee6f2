"""Runs and a study as earlier releases wrote them. Never regenerate them."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch
from safetensors.torch import load_file

import lowkey
from lowkey.report.page import write_report
from lowkey.runs.folder import Run


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "stored"))


@pytest.fixture
def curved(tmp_path):
    return Path(shutil.copytree(Path(__file__).with_name("format-2"), tmp_path / "curved"))


def test_a_finished_run_predicts_and_reports(stored):
    classifier = lowkey.load(stored / "finished", "cpu")
    logits = Run(stored / "finished").predictions("test").logits
    with np.load(stored / "data.npz") as data:
        probabilities = classifier.predict(list(data["x_test"]))
    expected = (logits / classifier.summary["temperature"]).softmax(1)
    torch.testing.assert_close(probabilities, expected, atol=1e-4, rtol=0)
    assert "quicknet2" in write_report([stored / "finished"]).read_text("utf-8")


def test_an_interrupted_run_ends_as_the_finished_one_did(stored, capsys):
    resumed = lowkey.resume(stored / "interrupted", stored / "data.npz", device="cpu")
    assert "Resuming at step 4 of 6" in capsys.readouterr().err
    finished = lowkey.load(stored / "finished", "cpu")
    weights = resumed.model.state_dict(), finished.model.state_dict()
    torch.testing.assert_close(*weights, atol=1e-3, rtol=0)


def test_a_run_with_a_curve_predicts_and_reports(curved):
    classifier = lowkey.load(curved / "finished", "cpu")
    with np.load(curved / "data.npz") as data:
        probabilities = classifier.predict(data["x_test"])
        np.testing.assert_allclose(probabilities, data["probabilities"], atol=1e-4)
    page = write_report([curved / "finished"]).read_text("utf-8")
    assert f"→ {classifier.summary['test']['nll']:.3f}" in page


@pytest.mark.slow
def test_a_study_reports_and_is_extended_without_training_again(stored, command):
    study = stored / "study"
    assert "output-decay=auto" in write_report([study]).read_text("utf-8")
    before = json.loads((study / "results.json").read_bytes())["arms"]
    assert "2 runs, 0 of them still to train" in command("resume", study).stderr
    after = json.loads((study / "results.json").read_bytes())["arms"]
    for old, new in zip(before, after, strict=True):
        for name in ("accuracy", "ece", "uncalibrated_ece", "val_accuracy", "seconds"):
            assert new["metrics"][name] == pytest.approx(old["metrics"][name])

    flags = "--model quicknet2 --image-size 8 --epochs 2 --per-class 4 --set data.validation=20"
    flags += " --vary output-decay=off,auto --device cpu --seeds 2"
    # The recipe has changed since, and other settings would make other runs.
    flags += " --set data.crop_mode=center --set data.levels=by-type --set data.groups=identical"
    flags += " --set loss.resist_noise=false --set augment.flip=alternate"  # the changelog's step
    result = command("compare", *flags.split(), "--out", study)
    assert result.exit_code == 0 and "4 runs, 2 of them still to train" in result.stderr


@pytest.fixture
def interrupted(tmp_path):
    return Path(shutil.copytree(Path(__file__).with_name("format-2-interrupted"), tmp_path / "cut"))


def test_a_checkpoint_of_format_2_ends_as_an_unbroken_run_did(interrupted, capsys):
    """It has two optimizers, stochastic depth, and Output Decay with a history."""
    resumed = lowkey.resume(interrupted / "interrupted", interrupted / "data.npz", device="cpu")
    assert "Resuming at step 4 of 6" in capsys.readouterr().err
    unbroken = load_file(interrupted / "unbroken.safetensors")
    torch.testing.assert_close(resumed.model.state_dict(), unbroken, atol=1e-3, rtol=0)


def test_an_interrupted_study_goes_on_from_its_checkpoint(interrupted, command):
    result = command("resume", interrupted / "study", status=0)
    assert "1 of them still to train" in result.stderr and "Resuming at step 2" in result.stderr
    (arm,) = json.loads((interrupted / "study/results.json").read_bytes())["arms"]
    assert arm["seeds"] == [0, 1]


def test_runs_of_format_3_predict_review_and_resume(tmp_path, capsys, command):
    stored = Path(shutil.copytree(Path(__file__).with_name("format-3"), tmp_path / "stored"))
    finished = lowkey.load(stored / "finished", "cpu")
    with np.load(stored / "data.npz") as data, np.load(stored / "answers.npz") as answers:
        for name in ("predict", "unfamiliarity"):
            np.testing.assert_allclose(
                getattr(finished, name)(data["x_test"]), answers[name], atol=1e-3
            )
    resumed = lowkey.resume(stored / "interrupted", stored / "data.npz", device="cpu")
    assert "Resuming at step 4 of 6" in capsys.readouterr().err
    weights = resumed.model.state_dict(), finished.model.state_dict()
    torch.testing.assert_close(*weights, atol=1e-3, rtol=0)
    for name in ("report", "review"):
        command(name, stored / "finished", status=0)
        assert (stored / "finished" / f"{name}.html").exists()


def test_an_old_run_can_be_gone_on_from(stored, tmp_path):
    with np.load(stored / "data.npz") as arrays:
        data = {"train": (arrays["x_train"], arrays["y_train"])}
    later = lowkey.train(data, init=stored / "finished", out=tmp_path / "later")
    held_out = [
        set(Run(path).predictions("val").names) for path in (later.path, stored / "finished")
    ]
    assert held_out[0] and held_out[0] <= held_out[1]


def test_a_bug_of_lowkeys_is_not_blamed_on_the_run(stored, command, monkeypatch):
    monkeypatch.setattr("lowkey.report.findings.run_table", lambda runs: {}["bug"])
    with pytest.raises(KeyError, match="bug"):
        command("report", stored / "finished")


def edit(path, changes):
    """Change a file's keys as a person might. None takes the key out."""
    loads, dumps = json.loads, json.dumps
    if path.suffix == ".toml":
        loads, dumps = tomllib.loads, tomli_w.dumps
    content = loads(path.read_text("utf-8")) | changes
    path.write_text(dumps({k: v for k, v in content.items() if k not in changes or v is not None}))


@pytest.mark.parametrize(
    ("file", "changes", "arguments", "cause"),
    [
        ("finished/summary.json", {"classes": None}, "report finished", "`classes`"),
        ("finished/summary.json", {"test": 3}, "resume finished", "finished"),
        ("finished/summary.json", {"format": None}, "predict finished .", "`format`"),
        ("finished/config.toml", {"data": 3}, "report finished", "config.toml"),
        ("finished/evidence.json", {"features": {}}, "report finished", "`points`"),
        ("finished/model.json", {"temperature": -1}, "predict finished .", "temperature"),
        ("finished/model.json", {"classes": ["one"]}, "predict finished .", "2 names"),
        ("finished/model.json", {"classes": [0, 1]}, "predict finished .", "classes"),
        ("finished/model.json", {"std": [0]}, "predict finished .", "std"),
        ("finished/model.json", {"mean": [0, 0]}, "predict finished .", "model.json"),
        (
            "interrupted/run.json",
            {"fingerprint": None},
            "resume interrupted --data data.npz",
            "`fingerprint`",
        ),
        ("study/results.json", {"arms": None}, "report study", "`arms`"),
    ],
)
def test_an_edited_file_is_named(stored, monkeypatch, file, changes, arguments, cause, command):
    monkeypatch.chdir(stored)
    edit(stored / file, changes)
    result = command(*arguments.split())
    assert result.exit_code == 2 and "is damaged" in result.stderr and cause in result.stderr
    assert (stored / file).exists()
