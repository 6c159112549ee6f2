"""Runs that the first release wrote, one finished and one interrupted. Never regenerate them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import lowkey
from lowkey.report.page import write_report
from lowkey.runs.folder import Run


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "stored"))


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
