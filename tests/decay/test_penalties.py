import doctest
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from lowkey import decay
from lowkey.decay import auto_beta, beta_for_cap, confidence_cap, confidence_penalty, output_decay


def random_logits(*shape):
    return 3 * torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("module", [decay.penalties, decay.strength, decay.criterion])
def test_docstring_examples(module):
    result = doctest.testmod(module)
    assert result.attempted and not result.failed


def test_values_by_hand():
    logits = torch.tensor([[1.0, -2.0], [0.0, 5.0]])
    assert output_decay(logits, 2.0, 1.0) == pytest.approx((0 + 9 + 1 + 16) / 4)
    assert output_decay(logits, 2.0, 1.0, penalty="l1") == pytest.approx((0 + 3 + 1 + 4) / 4)
    assert output_decay(logits, 2.0, "batch-mean") == pytest.approx((0 + 9 + 1 + 16) / 4)


def test_gradient_is_the_papers():
    logits = random_logits(6, 10).requires_grad_()
    output_decay(logits).backward()
    torch.testing.assert_close(logits.grad, 0.1 * (logits - 1e-3) / 60, rtol=1e-12, atol=0)


@pytest.mark.parametrize("penalty", ["l2", "l1", "kl"])
@pytest.mark.parametrize("binary", [False, True])
def test_gradients_in_float64(penalty, binary):
    logits = random_logits(3, 4).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda z: output_decay(z, 0.7, penalty=penalty, binary=binary), logits
    )


def test_the_batch_mean_is_detached():
    logits = torch.tensor([[0.0, 0.0, 0.0, 4.0]], requires_grad=True)
    output_decay(logits, 8.0, "batch-mean", penalty="l1").backward()
    assert logits.grad.tolist() == [[-1, -1, -1, 1]]


def test_kl_runs_from_uniform_and_the_confidence_penalty_the_other_way():
    logits = random_logits(5, 7)
    log_p, log_u = logits.log_softmax(1), torch.full_like(logits, -math.log(7))
    from_uniform = F.kl_div(log_p, log_u, reduction="none", log_target=True).mean()
    to_uniform = F.kl_div(log_u, log_p, reduction="batchmean", log_target=True)
    torch.testing.assert_close(output_decay(logits, 1.0, penalty="kl"), from_uniform)
    torch.testing.assert_close(confidence_penalty(logits, 0.3), 0.3 * to_uniform)


def test_binary_kl_is_that_of_two_classes():
    logits = random_logits(5, 1)
    pairs = torch.cat([logits, torch.zeros_like(logits)], 1)
    torch.testing.assert_close(*(output_decay(z, 1.0, penalty="kl") for z in (logits, pairs)))


@pytest.mark.parametrize(
    ("shape", "options", "beta"),
    [
        ((4, 10), {}, 0.1),
        ((4, 100), {}, 1),
        ((4, 1000), {}, 1),
        ((4, 1), {}, 0.01),
        ((40,), {}, 0.01),
        ((4, 80), {"binary": True}, 0.01),
        ((2, 20, 3, 3), {"dim": 1}, 0.2),
        ((2, 3, 50), {"dim": -1}, 0.5),
    ],
)
def test_auto_beta(shape, options, beta):
    assert output_decay(torch.full(shape, 2.0), level=0, **options) == pytest.approx(2 * beta)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_does_not_overflow(dtype):
    logits = torch.full((4, 10), 1024.0, dtype=dtype, requires_grad=True)
    with torch.autocast("cpu", dtype):
        value = output_decay(logits, 1.0, 0.0)
    value.backward()
    assert value.dtype == torch.float32 and value == 2**19
    assert logits.grad.isfinite().all()


def test_masked_positions_may_hold_anything():
    logits = torch.tensor([[1.0, 3.0], [math.inf, math.nan]], requires_grad=True)
    value = output_decay(logits, 1.0, 0.0, mask=torch.tensor([True, False]))
    value.backward()
    assert value == 2.5 and logits.grad.tolist() == [[0.5, 1.5], [0, 0]]


@pytest.mark.parametrize(
    ("classes", "beta", "cap"),
    [
        (2, 1, 0.739),
        (10, 1, 0.718),
        (100, 1, 0.929),
        (1000, 1, 0.989),
        (2, 0.02, 0.980),
        (10, 0.1, 0.953),
        (10, 0, 1),
    ],
)
def test_confidence_caps(classes, beta, cap):
    assert confidence_cap(beta, classes) == pytest.approx(cap, abs=5e-4)


def test_the_cap_is_where_training_ends():
    logits = torch.zeros(1, 10, dtype=torch.float64, requires_grad=True)
    for _ in range(300):
        loss = F.cross_entropy(logits, torch.tensor([3])) + output_decay(logits, 1.0)
        logits = logits - 2 * torch.autograd.grad(loss, logits)[0]
    assert logits.softmax(1)[0, 3].item() == pytest.approx(confidence_cap(1.0, 10), abs=1e-6)


@given(st.floats(1e-3, 100), st.integers(2, 20_000))
def test_beta_for_cap_is_the_inverse(beta, classes):
    assert beta_for_cap(confidence_cap(beta, classes), classes) == pytest.approx(beta, rel=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: output_decay(torch.zeros(2, 3, 4)), "dim="),
        (lambda: output_decay(torch.zeros(2, 3), dim=2), "no dimension"),
        (lambda: output_decay(torch.zeros(2, 3), -1.0), "beta"),
        (lambda: output_decay(torch.zeros(2, 3), math.nan), "beta"),
        (lambda: output_decay(torch.zeros(2, 3), "tune"), "beta"),
        (lambda: output_decay(torch.zeros(2, 3), level="epoch-mean"), "OutputDecay"),
        (lambda: output_decay(torch.zeros(2, 3), penalty="l3"), "penalty"),
        (lambda: output_decay(torch.zeros(2, 3), mask=torch.ones(3)), "mask"),
        (lambda: confidence_penalty(torch.zeros(2, 1)), "two classes"),
        (lambda: confidence_cap(1.0, 1), "two classes"),
        (lambda: beta_for_cap(0.1, 10), "above 1/10"),
        (lambda: auto_beta(0), "one class"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
