import pytest
import torch
import torch.nn.functional as F

from lowkey.audit.calibration import Calibration, calibrated_likelihood, fit_calibration
from lowkey.audit.metrics import score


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
    """An overfitted model is sure of itself, but often wrong between twins."""
    torch.manual_seed(0)
    predicted = torch.arange(2000) % classes
    logits = 2 * torch.randn(2000, classes)
    logits += 14 * F.one_hot(predicted) + 6 * F.one_hot(predicted ^ 1)
    labels = predicted ^ (torch.rand(2000) < 0.2)
    assert fit_calibration(logits, labels).noise_rate == 0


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
    known, unknown = fit_calibration(*few, noise_rate=0.3), fit_calibration(*few)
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
