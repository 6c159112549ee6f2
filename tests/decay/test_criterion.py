import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lowkey.decay import OutputDecay, output_decay

close = torch.testing.assert_close
REDUCTIONS = ["mean", "sum", "none"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def added(criterion, logits, target, **options):
    """What the wrapper adds to the criterion, at beta 2 and level 0: the squared logits."""
    return OutputDecay(criterion, 2.0, 0.0, **options)(logits, target) - criterion(logits, target)


def reduced(values, reduction):
    return values if reduction == "none" else getattr(values, reduction)()


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("space", [(), (3, 2)])
def test_cross_entropy(reduction, soft, space):
    logits = torch.randn(6, 5, *space)
    target = torch.randn_like(logits).softmax(1) if soft else torch.randint(5, (6, *space))
    criterion = nn.CrossEntropyLoss(torch.rand(5), reduction=reduction, label_smoothing=0.1)
    close(added(criterion, logits, target), reduced(logits.square().mean(1), reduction))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("ignored", [-100, 255, 0])
@pytest.mark.parametrize("make", [nn.CrossEntropyLoss, partial(partial, F.cross_entropy)])
def test_ignored_positions_are_not_penalised(reduction, ignored, make):
    logits = torch.randn(2, 5, 3, 3, requires_grad=True)
    target = torch.randint(1, 5, (2, 3, 3))
    target[0, 1] = ignored
    counted = target != ignored
    value = added(make(ignore_index=ignored, reduction=reduction), logits, target)
    squares = logits.square().mean(1)
    expected = squares * counted if reduction == "none" else reduced(squares[counted], reduction)
    close(value, expected)
    value.sum().backward()
    assert not logits.grad[0, :, 1].any()


def test_a_batch_that_is_all_ignored_adds_nothing():
    criterion = nn.CrossEntropyLoss(reduction="sum")
    assert added(criterion, torch.randn(2, 3), torch.tensor([-100, -100])) == 0


def test_byte_labels_are_never_taken_for_ignored():
    logits = torch.randn(1, 200)
    target = torch.tensor([156], dtype=torch.uint8)
    close(added(nn.CrossEntropyLoss(), logits, target), logits.square().mean())


@pytest.mark.parametrize("soft", [False, True])
def test_token_logits(soft):
    logits = torch.randn(2, 20, 20)  # square, so that a wrong dimension would fit too
    target = torch.randn_like(logits).softmax(-1) if soft else torch.randint(20, (2, 20))
    flat = F.cross_entropy(logits.flatten(0, 1), target.flatten(0, 1))
    loss = OutputDecay(nn.CrossEntropyLoss(), dim=-1)(logits, target)
    close(loss, flat + output_decay(logits, 0.2, dim=-1))


def test_one_sample_without_a_batch():
    logits, target = torch.randn(10), torch.tensor(3)
    loss = OutputDecay(F.cross_entropy)(logits, target)
    close(loss, F.cross_entropy(logits, target) + output_decay(logits[None]))


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", [(6,), (6, 1), (6, 40), (2, 3, 4, 4)])
def test_binary_cross_entropy(reduction, shape):
    logits, target = torch.randn(shape), torch.rand(shape)
    criterion = nn.BCEWithLogitsLoss(reduction=reduction)
    loss = OutputDecay(criterion, level=0.0)(logits, target)
    close(loss, criterion(logits, target) + 0.01 * 0.5 * reduced(logits.square(), reduction))


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_multi_label_loss_with_a_value_for_each_sample(reduction):
    logits, target = torch.randn(6, 4), torch.rand(6, 4).round()
    value = added(nn.MultiLabelSoftMarginLoss(reduction=reduction), logits, target)
    close(value, reduced(logits.square().mean(1), reduction))


def test_a_criterion_of_ones_own():
    def mixed(logits, targets, share):
        return torch.lerp(*(F.cross_entropy(logits, target) for target in targets), share)

    logits, targets = torch.randn(4, 3), tuple(torch.randint(3, (2, 4)))
    loss = OutputDecay(mixed)(logits, targets, share=0.3)
    close(loss, mixed(logits, targets, 0.3) + output_decay(logits))


@pytest.mark.parametrize("penalty", ["l2", "kl"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("criterion", "binary"),
    [
        (lambda z, y: F.binary_cross_entropy_with_logits(z, F.one_hot(y, 200).to(z)), True),
        (lambda z, y: F.binary_cross_entropy_with_logits(z, torch.full_like(z, 0.5)), True),
        (lambda z, y: F.cross_entropy(z, y, label_smoothing=0.1), False),
        (lambda z, y: F.cross_entropy(z, y) + 1e-4 * z.logsumexp(1).square().mean(), False),
    ],
)
def test_sigmoids_are_told_from_a_softmax_in_any_criterion(criterion, binary, dtype, penalty):
    logits, target = torch.randn(4, 200, dtype=dtype), torch.randint(200, (4,))
    loss = OutputDecay(criterion, penalty=penalty)(logits, target)
    close(loss, criterion(logits, target) + output_decay(logits, penalty=penalty, binary=binary))


def test_options_stand_in_for_what_a_criterion_hides():
    def hidden(logits, target):
        return F.cross_entropy(logits, target, reduction="sum", ignore_index=0)

    logits, target = torch.randn(3, 4), torch.tensor([0, 1, 2])
    value = added(hidden, logits, target, reduction="sum", ignore_index=0)
    close(value, logits[1:].square().mean(1).sum())


def test_keywords_of_the_call_count_too():
    logits, target = torch.randn(3, 4), torch.tensor([0, 1, 2])
    options = {"reduction": "sum", "ignore_index": 0}
    loss = OutputDecay(F.cross_entropy, 2.0, 0.0)(logits, target, **options)
    close(loss, F.cross_entropy(logits, target, **options) + logits[1:].square().mean(1).sum())


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_half_precision(reduction):
    logits = torch.full((4, 10), 1024.0, dtype=torch.float16)
    loss = OutputDecay(nn.CrossEntropyLoss(reduction=reduction))(logits, torch.zeros(4).long())
    assert loss.dtype == torch.float32 and loss.isfinite().all()


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("constant", [1, 1, 1, 1, 1]),
        ("linear-up", [0, 0.125, 0.25, 0.625, 1]),
        ("linear-down", [1, 0.875, 0.75, 0.375, 0]),
        ("warm-up", [0, 0.5, 1, 0.5, 0]),
    ],
)
def test_schedules_of_beta(schedule, factors):
    criterion = OutputDecay(lambda z, y: torch.zeros(()), 2.0, 0.0, schedule=schedule)
    for progress, factor in zip([0, 0.125, 0.25, 0.625, 1], factors, strict=True):
        criterion.step(progress)
        assert criterion(torch.ones(2, 3), None) == pytest.approx(factor)


def test_a_schedule_needs_steps_that_go_forward():
    criterion = OutputDecay(nn.CrossEntropyLoss(), schedule="linear-up")
    with pytest.raises(RuntimeError, match=r"step\(progress\)"):
        criterion(torch.ones(1, 3), torch.tensor([0]))
    criterion.step(0.5)
    with pytest.raises(ValueError, match="went back"):
        criterion.step(0.0)
    with pytest.raises(ValueError, match="0 to 1"):
        criterion.step(2)


def test_the_epoch_mean_is_of_the_last_epochs_training_and_resumes():
    def make():
        return OutputDecay(lambda z, y: torch.zeros(()), 2.0, "epoch-mean", schedule="linear-up")

    criterion = make()
    criterion.step(1.0)
    criterion(torch.full((1, 2), 8.0), None)
    criterion(torch.full((1, 2), torch.inf), None)
    criterion.eval()(torch.full((5, 2), 100.0), None)
    resumed = make().half()
    resumed.load_state_dict(copy.deepcopy(criterion.state_dict()))
    for each in (criterion.train(), resumed):
        assert each(torch.zeros(3, 2), None) == pytest.approx(1e-6)
        each.end_epoch()
        assert each(torch.zeros(3, 2), None) == 4  # the level is 2


def test_plain_output_decay_adds_no_key_to_a_checkpoint():
    assert not OutputDecay(nn.CrossEntropyLoss()).state_dict()


@pytest.mark.parametrize("criterion", [nn.NLLLoss(), nn.BCELoss(), F.kl_div])
def test_criteria_that_take_no_logits_are_refused(criterion):
    with pytest.raises(ValueError, match="acts on logits"):
        OutputDecay(criterion)
