"""The sentences that a report opens with must be true."""

import pytest
import torch

from lowkey.report.confidence import thresholds
from lowkey.report.findings import comparison_findings, run_findings
from lowkey.report.reading import read_folders
from lowkey.runs.folder import Predictions


def opening(*folders):
    shown_runs = read_folders(folders)[1]
    found = comparison_findings(shown_runs) if shown_runs[1:] else run_findings(shown_runs[0])
    return [" ".join([each.figure, each.unit, *each.sentences]) for each in found]


def test_a_small_test_set_gets_its_interval_and_no_verdict_on_confidence(run_with):
    logits = torch.tensor([[4.0, 0.0]] * 10)
    quality, trust, advice, *_ = opening(run_with(logits, torch.tensor([0] * 7 + [1] * 3)))
    assert "right on 7 of 10 test images" in quality and "39.7% to 89.2%" in quality
    assert "commonest class would score 70.0%" in quality and "do not show" in quality
    assert "too few" in trust
    assert "take “kind 1” for “kind 0”: 3 of 3" in advice


@pytest.mark.parametrize(
    ("images", "factor", "temperature", "verdict"),
    [
        (5000, 1, 1, "Yes"),
        (5000, 2, 1, "it is too sure."),
        (5000, 0.5, 1, "it is too unsure."),
        (5000, 2, 2, "Yes"),
        (100, 1, 1, "too few"),
    ],
)
def test_the_verdict_on_confidence(run_with, calibrated, images, factor, temperature, verdict):
    logits, labels = calibrated(images, 10)
    assert verdict in opening(run_with(factor * logits, labels, temperature=temperature))[1]


def test_wrong_validation_labels_are_not_blamed_on_the_model(run_with, calibrated):
    logits, labels = calibrated(2000, 10)
    labels[:600] = (labels[:600] + 1) % 10
    quality, trust, *_ = opening(run_with(logits, labels, "val", noise_rate=0.3))
    assert "agrees with the label" in quality and "30% of these labels" in quality
    assert "accuracy" not in quality and "cannot tell" in trust


@pytest.mark.parametrize(("split", "doubted"), [("val", True), ("test", False)])
def test_injected_noise_casts_doubt_on_validation_alone(run_with, calibrated, split, doubted):
    folder = run_with(*calibrated(5000, 10), split, noise_rate=0.3)
    config = folder / "config.toml"
    config.write_text(config.read_text().replace('label_noise = "off"', 'label_noise = "pair:0.3"'))
    quality, trust, *_ = opening(folder)
    assert ("agrees with" in quality, "cannot tell" in trust) == (doubted, doubted)


def test_without_held_out_images_nothing_is_claimed(run_with):
    quality, trust, *_ = opening(run_with())
    assert "Not known" in quality and "Not known" in trust and "%" not in quality + trust


def test_runs_are_ranked_only_on_the_same_images(run_with, calibrated):
    logits, labels = calibrated(200, 3)
    weak, strong = run_with(-logits, labels, name="weak"), run_with(logits, labels, name="strong")
    assert "200 test images, strong scores" in opening(weak, strong)[0]
    other = run_with(logits[:100], labels[:100], name="other")
    assert "do not rank" in opening(weak, other)[0]


def test_a_large_calibration_error_is_a_no(run_with, calibrated):
    logits, labels = calibrated(2000, 10)
    assert "No: it is too sure." in opening(run_with(9 * logits, labels))[1]


def test_uneven_classes_lead_with_balanced_accuracy(run_with):
    labels = torch.tensor([0] * 190 + [1] * 10)
    quality = opening(run_with(torch.tensor([[4.0, 0.0]] * 195 + [[0.0, 4.0]] * 5), labels))[0]
    assert quality.startswith("75.0% balanced") and "5 of 10 images of “kind 1”" in quality


def test_a_gap_and_every_warning_are_named(run_with, calibrated):
    logits, labels = calibrated(500, 3)
    val = dict.fromkeys(["top5_accuracy", "ece", "nll", "brier", "uncalibrated_ece"], 0.0)
    warnings = [{"code": "skipped", "message": "Skipped 1 of the images"}]
    folder = run_with(logits, labels, val=val | {"accuracy": 0.97, "count": 400}, warnings=warnings)
    quality, *_, warned = opening(folder)
    assert "Validation scores 97.0%" in quality and "Skipped 1 of the images" in warned


def test_abstaining_reaches_the_accuracy_that_it_promises(run_with, calibrated):
    logits, labels = calibrated(8000, 10)
    folder = run_with(logits[:4000], labels[:4000])
    Predictions(logits[4000:], labels[4000:], [""] * 4000).save(folder, "val")
    [shown] = read_folders([folder])[1]
    found = thresholds(shown, shown.held_out)
    assert len(found) >= 3 and all(0 <= t.accuracy - t.wanted < 0.03 for t in found)
    assert "lowkey predict RUN IMAGES --min-confidence 0." in opening(folder)[2]
