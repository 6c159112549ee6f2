import numpy as np
import pytest
import torch
from scipy.special import expit, softmax

from lowkey.diagnostics import fit_calibrator

RANDOM = np.random.default_rng(0)
LOGITS = 6 * RANDOM.normal(size=(3000, 4))
LABELS = (LOGITS + RANDOM.gumbel(size=LOGITS.shape)).argmax(1)


def test_arrays_give_arrays_and_tensors_give_tensors():
    calibrate = fit_calibrator(3 * LOGITS[::-1], LABELS[::-1].astype(np.uint8))
    np.testing.assert_allclose(softmax(calibrate(3 * LOGITS), 1), softmax(LOGITS, 1), atol=0.04)
    one = calibrate(torch.tensor(3 * LOGITS[0]))
    np.testing.assert_allclose(one.numpy(), calibrate(3 * LOGITS)[0])
    assert (calibrate.noise_rate, calibrate.confusions()) == (0, [])


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_a_single_logit_is_calibrated_for_a_sigmoid_despite_wrong_labels(shape):
    logit, draws = LOGITS[:, 0].reshape(shape), np.random.default_rng(1).random((2, 3000))
    labels = (draws[0] < expit(LOGITS[:, 0])) ^ (draws[1] < 0.2)
    calibrate = fit_calibrator(logit / 4, labels.reshape(shape).astype(np.float32))
    np.testing.assert_allclose(expit(calibrate(logit / 4)), expit(logit), atol=0.07)
    assert calibrate.noise_rate == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize(
    ("logits", "labels", "cause"),
    [
        (softmax(LOGITS, 1), LABELS, "These are probabilities"),
        (torch.tensor(LOGITS).softmax(1).bfloat16(), LABELS, "These are probabilities"),
        (expit(LOGITS[:, 0]), LABELS % 2, "These are probabilities"),
        (LOGITS, LABELS + 1, "integers from 0 to 3"),
        (LOGITS, LABELS / 2, "integers from 0 to 3"),
        (LOGITS, LABELS[1:], "a label for each"),
        (LOGITS * np.inf, LABELS, "NaN or infinite"),
    ],
)
def test_what_is_not_logits_and_labels_is_refused(logits, labels, cause):
    with pytest.raises(ValueError, match=cause):
        fit_calibrator(logits, labels)
