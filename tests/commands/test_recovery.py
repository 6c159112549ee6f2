"""After a failure, the command that lowkey names, or the same one mended, works."""

import errno
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch

from lowkey import api
from lowkey.training import inputs
from lowkey.training import run as training
from lowkey.training.learner import Learner


def raising(error):
    def stand_in(*_, **__):
        raise error

    return stand_in


@pytest.fixture
def train(shapes_folder, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(api, "write_report", lambda paths: (paths[0] / "report.html").touch())

    def run(*flags, data=shapes_folder, out="run"):
        return command("train", data, "--model", "quicknet8", "--epochs", 1, "--out", out, *flags)

    return run


@pytest.mark.parametrize(
    "moment", [(inputs, "load_images"), (training, "write_results"), (api, "write_report")]
)
def test_ctrl_c_outside_the_epochs_can_be_resumed(train, tmp_path, monkeypatch, moment, command):
    with monkeypatch.context() as patch:
        patch.setattr(*moment, raising(KeyboardInterrupt))
        result = train()
    assert result.exit_code == 130 and "lowkey resume run" in result.stderr
    assert command("resume", "run").exit_code == 0 and (tmp_path / "run/report.html").exists()
    train(out="whole")
    cut, whole = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("run", "whole"))
    assert cut == whole


def test_the_advice_on_memory_can_be_followed_with_the_same_out(train, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", raising(MemoryError))
        assert "--batch-size" in train().stderr
    assert train("--batch-size", 64).exit_code == 0


def test_a_full_disk_names_the_file_and_the_way_on(train, monkeypatch, command):
    sync, calls = os.fsync, []

    def fill_up(descriptor):
        if calls:
            raise OSError(28, "No space left on device")
        sync(descriptor)

    step = Learner.step
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", lambda *batch: calls.append(1) or step(*batch))
        patch.setattr(os, "fsync", fill_up)
        result = train()
    assert result.exit_code == 2 and "metrics.jsonl: No space left on device." in result.stderr
    assert "lowkey resume run" in result.stderr and command("resume", "run").exit_code == 0


@pytest.mark.parametrize(
    "name",
    [
        "first",
        pytest.param(
            "caf\udce9", marks=pytest.mark.skipif(sys.platform != "linux", reason="not Unicode")
        ),
    ],
)
def test_moved_data_is_asked_for(train, shapes_folder, monkeypatch, name, command):
    shutil.copytree(shapes_folder, name)
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", raising(KeyboardInterrupt))
        train(data=name)
    shutil.move(name, "second")
    assert "lowkey resume run --data DATA" in command("resume", "run").stderr
    summary = json.loads(command("resume", "run", "--data", "second", "--json").stdout)
    assert summary["test"]["count"] == 30


def test_a_depth_that_cannot_act_is_refused_before_the_head_is_fitted(
    shapes_folder, tmp_path, monkeypatch, command
):
    backbone = timm.create_model("test_resnet", num_classes=0)
    safetensors.torch.save_file(backbone.state_dict(), tmp_path / "weights.safetensors")
    monkeypatch.setattr(training, "fit_frozen", raising(AssertionError))
    flags = ["--model", "timm/test_resnet", "--finetune", "--image-size", 32, "--depth", "linear:1"]
    flags += [
        "--set",
        "depth.scaling=train",
        "--set",
        f"model.weights={tmp_path}/weights.safetensors",
    ]
    result = command("train", shapes_folder, *flags, "--out", tmp_path / "run")
    assert result.exit_code == 2 and "survival rate" in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("where", ["lowkey.runs.classifier.build_model", "torch.nn.Conv2d.forward"])
def test_prediction_out_of_memory_is_no_damage(train, shapes_folder, monkeypatch, where, command):
    train()
    monkeypatch.setattr(where, lambda *_: torch.empty(2**60, dtype=torch.uint8))
    for verb in ("predict", "evaluate"):
        result = command(verb, "run", shapes_folder)
        assert result.exit_code == 2 and "Out of memory" in result.stderr


@pytest.fixture
def cut(train, monkeypatch):
    """The folder of a run that has its last checkpoint, and no results."""
    with monkeypatch.context() as patch:
        patch.setattr(training, "write_results", raising(KeyboardInterrupt))
        train()
    return Path("run")


def test_a_folder_that_cannot_be_written_keeps_its_state(cut, monkeypatch, command):
    """Simulated, since permissions do not bind an administrator."""
    before = {path: path.read_bytes() for path in cut.iterdir()}

    def refuse(path, *_):
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", refuse)
        result = command("resume", cut)
    assert result.exit_code == 2 and "model.safetensors: Read-only file system" in result.stderr
    assert {path: path.read_bytes() for path in cut.iterdir()} == before
    assert command("resume", cut).exit_code == 0


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made by a pickle",)


def test_a_checkpoint_runs_no_code(cut, command):
    torch.save({"learner": MakesAFolder()}, cut / "checkpoint.pt")
    result = command("resume", cut)
    assert result.exit_code == 2 and "damaged" in result.stderr
    assert not Path("made by a pickle").exists()
