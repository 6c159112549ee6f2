import numpy as np
import pytest
import torch

import lowkey
from lowkey.audit.calibration import Calibration, fit_calibration
from lowkey.audit.curve import Curve, calibrated, fit_curve
from lowkey.audit.metrics import score
from lowkey.diagnostics import fit_calibrator


def draw(count, classes, exponent, seed=0):
    """Logits that a curve of that exponent calibrates, and labels from the calibrated ones."""
    torch.manual_seed(seed)
    logits = torch.randn(count, classes) ** 3
    centred = logits - logits.mean(1, keepdim=True)
    truth = 2 * centred.sign() * centred.abs() ** exponent
    return logits, truth.softmax(1).multinomial(1)[:, 0]


@pytest.mark.parametrize("noise_rate", [0.0, 0.3])
def test_it_calibrates_what_no_temperature_can(noise_rate):
    logits, labels = draw(12_000, 20, 0.5)
    given = (labels + (torch.rand(12_000) < noise_rate) * torch.randint(1, 20, (12_000,))) % 20
    fit = fit_calibration(logits[:4000], given[:4000])
    curve = fit_curve(logits[:4000], given[:4000], fit)
    assert curve.exponent == pytest.approx(0.5, abs=0.05)
    alone, bent = (
        score(calibrated(logits[4000:], fit.temperature, each), labels[4000:])
        for each in (None, curve)
    )
    assert bent["ece"] < 0.025 < 0.04 < alone["ece"]
    assert (bent["accuracy"], bent["top5_accuracy"]) == (alone["accuracy"], alone["top5_accuracy"])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_loop_of_ones_own_can_calibrate_while_it_evaluates(mode):
    with mode():
        logits, labels = draw(8000, 20, 0.5)
        calibrate = fit_calibrator(logits[:3000], labels[:3000])
        assert score(calibrate(logits[3000:]), labels[3000:])["ece"] < 0.025


def test_logits_that_a_temperature_calibrates_seldom_get_one():
    sets = [draw(300, 5, 1.0, seed) for seed in range(40)]
    assert sum(fit_curve(*each, fit_calibration(*each)) is not None for each in sets) <= 2


@pytest.mark.parametrize(
    ("logits", "labels"),
    [
        draw(40, 20, 0.3),
        (torch.zeros(200, 3), torch.arange(200) % 3),
        (8 * torch.eye(2).repeat(100, 1), torch.arange(200) % 2),
    ],
    ids=["few images", "constant logits", "no errors"],
)
def test_sets_that_show_no_shape_get_none(logits, labels):
    assert fit_curve(logits, labels, fit_calibration(logits, labels)) is None


def test_a_shift_of_all_logits_changes_nothing():
    logits, labels = draw(500, 10, 0.5)
    curves = [fit_curve(logits + shift, labels, Calibration()) for shift in (0, 30)]
    assert vars(curves[0]) == pytest.approx(vars(curves[1]), abs=1e-3)
    bent = [calibrated(logits.double() + shift, 2.0, Curve(1.5, 0.5)) for shift in (0, 30)]
    torch.testing.assert_close(*bent)


@pytest.mark.slow
def test_a_run_applies_its_curve_everywhere(tmp_path):
    import onnxruntime

    from lowkey.runs.export import export_model

    random = np.random.default_rng(0)
    patterns = random.integers(0, 256, (6, 8, 8, 1))

    def images(count):
        labels = np.arange(count) % 6
        noise = random.choice([20, 60, 400], (count, 1, 1, 1)) * random.normal(
            size=(count, 8, 8, 1)
        )
        return (patterns[labels] + noise).clip(0, 255).astype(np.uint8), labels

    data = {"train": images(600), "val": images(6000), "test": images(300)}
    flags = {
        "model": "quicknet2",
        "epochs": 8,
        "batch_size": 32,
        "output_decay": 1,
        "no_flip": True,
    }
    classifier = lowkey.train(
        data, out=tmp_path, device="cpu", set={"augment.crop": "off"}, **flags
    )
    assert classifier.summary["curve"] == vars(classifier.curve)

    pixels, labels = data["test"]
    probabilities = classifier.predict(pixels)
    expected = score(probabilities.log(), torch.tensor(labels))["nll"]
    assert classifier.summary["test"]["nll"] == pytest.approx(expected, abs=1e-5)
    assert classifier.evaluate(data)["nll"] == pytest.approx(expected, abs=1e-5)
    export_model(classifier, "onnx", tmp_path / "model.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        ["probabilities"], {"pixels": pixels}
    )
    np.testing.assert_allclose(exported, probabilities, atol=1e-4)
