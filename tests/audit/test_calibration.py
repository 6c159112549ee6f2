from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from lowkey.audit.calibration import Calibration, calibrated_likelihood, fit_calibration
from lowkey.audit.metrics import score
from lowkey.audit.noise import Noise


def calibrated(count, classes, spread, seed=0):
    """Logits whose softmax is the true distribution of the labels."""
    torch.manual_seed(seed)
    logits = spread * torch.randn(count, classes)
    return logits, logits.softmax(1).multinomial(1)[:, 0]


def corrupt(labels, classes, rate):
    wrong = torch.rand(len(labels)) < rate
    return (labels + wrong * torch.randint(1, classes, labels.shape)) % classes


@pytest.mark.parametrize("temperature", [0.02, 0.4, 3.0])
@pytest.mark.parametrize(("classes", "spread"), [(2, 0.5), (2, 4), (10, 5), (100, 2)])
def test_clean_labels_give_the_true_temperature_and_no_noise(classes, spread, temperature):
    logits, labels = calibrated(2000, classes, spread)
    fit = fit_calibration(logits * temperature, labels)
    assert fit.noise_rate == 0
    assert fit.temperature == pytest.approx(temperature, rel=0.12)


@pytest.mark.parametrize(("classes", "spread", "rate"), [(2, 5, 0.2), (10, 6, 0.1), (50, 4, 0.4)])
def test_confidence_is_of_the_true_class_when_labels_are_wrong(classes, spread, rate):
    logits, labels = calibrated(3000, classes, spread)
    fit = fit_calibration(logits / 5, corrupt(labels, classes, rate))
    assert fit.noise_rate == pytest.approx(rate, abs=0.03)
    assert score(logits / 5, labels, fit.temperature)["ece"] < 0.04


@pytest.mark.parametrize("classes", [4, 10])
def test_classes_that_look_alike_are_not_taken_for_noise(classes):
    """An overfitted model is too sure of itself, and often wrong between twins."""
    torch.manual_seed(0)
    kind = torch.arange(2000) % classes
    logits = 2 * torch.randn(2000, classes) + 12 * F.one_hot(kind) + 11 * F.one_hot(kind ^ 1)
    labels = logits.softmax(1).multinomial(1)[:, 0]
    assert score(logits, labels)["accuracy"] < 0.85
    assert fit_calibration(4 * logits, labels).noise_rate == 0


@pytest.mark.parametrize(("classes", "count"), [(3, 1000), (100, 2000), (1000, 3000)])
def test_pair_noise_is_found_with_few_or_many_classes(classes, count):
    logits, truth = calibrated(count, classes, 12)
    fit = fit_calibration(logits / 3, (truth + (torch.rand(count) < 0.25)) % classes)
    assert fit.noise_rate == pytest.approx(0.25, abs=0.06)
    assert score(logits / 3, truth, fit.temperature)["ece"] < 0.06


def test_the_mistakes_that_stand_out_are_named():
    logits, truth = calibrated(4000, 6, 8)
    labels = corrupt(truth, 6, 0.1).where((truth != 4) | (torch.rand(4000) > 0.35), 1)
    assert fit_calibration(logits, labels).noise.confusions(5) == [
        (4, 1, pytest.approx(0.36, abs=0.1))
    ]
    assert fit_calibration(logits, corrupt(truth, 6, 0.3)).noise.confusions(5) == []


def test_noise_in_other_images_is_not_forced_on_clean_labels():
    logits, labels = calibrated(200, 10, 5)
    assert fit_calibration(logits, labels, Noise.uniform(0.4, 10)).noise is None


def test_another_mix_of_classes_is_not_taken_for_noise():
    logits, labels = calibrated(3000, 3, 3)
    assert fit_calibration(logits + torch.tensor([3.0, 0, 0]), labels).noise is None


@pytest.mark.parametrize("classes", [2, 10])
def test_noise_is_found_where_every_prediction_is_equally_sure(classes):
    torch.manual_seed(0)
    labels = torch.arange(300) % classes
    logits = F.one_hot(labels) + 0.05 * torch.randn(300, classes)
    fit = fit_calibration(logits, corrupt(labels, classes, 0.3))
    assert fit.noise_rate == pytest.approx(0.3, abs=0.06)
    assert score(logits, labels, fit.temperature)["ece"] < 0.08


def test_classes_that_a_model_has_not_learned_are_not_taken_for_noise():
    logits, labels = calibrated(2000, 10, 4)
    unlearned = labels < 2
    logits[unlearned] = 4 * torch.randn(int(unlearned.sum()), 10)
    assert fit_calibration(logits, labels).noise_rate == 0


def test_a_known_noise_rate_serves_a_set_too_small_to_show_it():
    logits, labels = calibrated(3000, 2, 5)
    few = logits[:100] / 5, corrupt(labels, 2, 0.3)[:100]
    known, unknown = fit_calibration(*few, Noise.uniform(0.3, 2)), fit_calibration(*few)
    assert (known.noise_rate, unknown.noise_rate) == (0.3, 0)
    errors = [score(logits / 5, labels, fit.temperature)["ece"] for fit in (known, unknown)]
    assert errors[0] < errors[1] / 2


def test_a_weak_models_own_errors_are_not_taken_for_noise():
    for seed in range(10):
        assert fit_calibration(*calibrated(200, 2, 0.6, seed)).noise_rate == 0


def test_tiny_sets_rarely_disturb_calibrated_logits():
    fits = [fit_calibration(*calibrated(5, 10, 4, seed)) for seed in range(60)]
    assert sum(fit != Calibration() for fit in fits) <= 2


def test_an_empty_set_changes_nothing():
    assert fit_calibration(torch.zeros(0, 3), torch.zeros(0, dtype=torch.int64)) == Calibration()


@pytest.mark.parametrize("count", [20, 200])
def test_a_set_without_errors_does_not_give_certainty(count):
    logits = torch.tensor([[1.0, 0.0]]).repeat(count, 1)
    fit = fit_calibration(logits, torch.zeros(count, dtype=torch.int64))
    doubt = (logits[0] / fit.temperature).softmax(0)[1]
    assert 0.1 / count < doubt < 2 / count


def test_rows_that_overflowed_are_left_out():
    logits, labels = calibrated(1000, 5, 3)
    logits[0, 0], logits[1, 2] = torch.nan, torch.inf
    assert fit_calibration(logits / 4, labels).temperature == pytest.approx(0.25, rel=0.1)


def test_the_likelihood_prefers_the_better_model_whatever_its_confidence():
    logits, labels = calibrated(1500, 10, 5)
    labels = corrupt(labels, 10, 0.3)
    sharp, timid = (calibrated_likelihood(logits * scale, labels) for scale in (3, 0.05))
    assert sharp == pytest.approx(timid, abs=1e-3)
    assert timid > calibrated_likelihood(logits + 2 * torch.randn_like(logits), labels) + 0.05


@pytest.mark.parametrize(("classes", "named"), [(2, 1), (10, 1), (10, 5), (10, 0)])
def test_a_model_that_is_sure_and_useless_does_not_blame_the_labels(classes, named):
    """It names only the first few classes or, with none named, guesses among all."""
    torch.manual_seed(0)
    labels = torch.arange(400) % classes
    predicted = labels % named if named else torch.randint(classes, (400,))
    logits = 12 * F.one_hot(predicted, classes) + 0.3 * torch.randn(400, classes)
    fit = fit_calibration(logits, labels)
    assert fit.noise_rate == 0
    assert score(logits, labels, fit.temperature)["ece"] < 0.08


def test_a_little_noise_is_not_read_from_a_model_that_mostly_errs():
    """Such a model is now and then sure and far off, just as if some labels were random."""
    logits, labels = calibrated(8000, 100, 1.8)
    logits[:800] = 1.8 * torch.randn(800, 100)
    assert score(logits, labels)["accuracy"] < 0.25
    assert fit_calibration(logits, labels).noise_rate == 0


def real(name):
    """Held-out logits in 8 bits, the labels as given, and the true ones.

    They are of quicknet on 9,000 CIFAR images or on cats and dogs, and of heads on DINOv2's
    features of the embedded Fashion-MNIST sample. The weak head saw 12 features. Noise is injected.
    """
    stored = safetensors.torch.load_file(Path(__file__).with_name("real-logits.safetensors"))
    return stored[f"{name} logits"] / 16, *stored[f"{name} labels"].long()


@pytest.mark.parametrize("name", ["cifar10", "cifar100", "cat-dog", "fashion-head", "weak-head"])
@pytest.mark.parametrize("count", [100, 300, 1000])
def test_real_runs_on_clean_labels_show_no_noise(name, count):
    logits, labels, _ = real(f"{name} clean")
    assert fit_calibration(logits[:count], labels[:count]).noise is None


@pytest.mark.parametrize(
    "name",
    ["cifar10 pair", "cifar100 symmetric", "fashion-head symmetric", "trouser-bag-head symmetric"],
)
def test_real_runs_on_wrong_labels_are_calibrated_to_the_true_ones(name):
    logits, labels, truth = real(name)
    fit = fit_calibration(logits, labels)
    assert fit.noise_rate == pytest.approx(float((labels != truth).float().mean()), abs=0.06)
    assert score(logits, truth, fit.temperature)["ece"] < 0.06


def test_a_real_runs_confused_pairs_are_named():
    confusions = fit_calibration(*real("cifar10 pair")[:2]).noise.confusions(10)
    assert len(confusions) >= 6
    assert all(label == (true + 1) % 10 for true, label, _ in confusions)
