import pytest
import torch
import torch.nn.functional as F

from lowkey.audit.calibration import fit_calibration
from lowkey.audit.evening import evening_bias


def tilted(sizes, tilt):
    """Neighbouring classes swap 30% of their labels, and the model leans to class 0."""
    torch.manual_seed(0)
    truth, count = torch.arange(4).repeat_interleave(torch.tensor(sizes)), sum(sizes)
    labels = truth.where(torch.rand(count) > 0.3, truth ^ 1)
    logits = 4 * F.one_hot(truth) + torch.randn(count, 4) + torch.tensor([tilt, 0, 0, 0])
    return logits, labels, fit_calibration(logits, labels)


def test_a_lean_towards_one_of_even_classes_is_undone():
    bias = evening_bias(*tilted([500] * 4, 1.5))
    assert (bias - bias[1]).tolist() == pytest.approx([-1.5, 0, 0, 0], abs=0.5)


@pytest.mark.parametrize("sizes", [[3000, 2000, 2500, 2500], [1000, 1000, 100, 100]])
def test_classes_that_really_differ_in_size_are_left_so(sizes):
    logits, labels, calibration = tilted(sizes, 0)
    assert calibration.noise.confusions(1)
    assert evening_bias(logits, labels, calibration) is None
