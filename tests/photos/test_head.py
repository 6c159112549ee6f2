from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from lowkey.audit.calibration import Calibration, fit_calibration
from lowkey.audit.lbfgs import minimise
from lowkey.audit.metrics import score
from lowkey.audit.noise import Noise
from lowkey.audit.suspects import judge_labels
from lowkey.decay import auto_beta, confidence_penalty, output_decay
from lowkey.models.pretrained import NormalizedHead
from lowkey.training import head as fitting
from lowkey.training import regression
from lowkey.training.plan import TUNED_FACTORS


def clusters(count, classes, spread=1.0, width=24):
    torch.manual_seed(0)
    labels = torch.arange(count) % classes
    return 10 + torch.randn(classes, width)[labels] + spread * torch.randn(count, width), labels


def fit(features, labels, groups=None, device="cpu", **options):
    head = NormalizedHead(features.shape[1], int(labels.max()) + 1).to(device)
    groups = torch.arange(len(labels)) if groups is None else groups
    options.setdefault("betas", [f * auto_beta(head.out_features) for f in TUNED_FACTORS["head"]])
    result = fitting.fit_head(SimpleNamespace(head=head), features, labels, groups, **options)
    calibration = fit_calibration(result.out_of_fold_logits[result.judged], labels[result.judged])
    return head.cpu(), SimpleNamespace(**vars(result), calibration=calibration)


@pytest.mark.parametrize(
    "options",
    [{}, {"level": 2.0}, {"penalty": "kl"}, {"label_smoothing": 0.2}, {"confidence_penalty": 0.3}],
)
def test_the_head_minimises_the_stated_loss_on_all_images(options, monkeypatch):
    monkeypatch.setattr(regression, "CHUNK_LOGITS", 200)
    features, labels = clusters(90, 3)
    head, _ = fit(features, labels, betas=[0.5], weight_decay=0.01, **options)

    inputs = F.pad(F.normalize(features - features.mean(0)), (0, 1), value=regression.BIAS_INPUT)
    weights = torch.zeros(25, 3, requires_grad=True)
    optimizer = torch.optim.SGD([weights], 2.0, 0.8, weight_decay=0.01)
    for _ in range(150):
        logits = inputs @ weights
        loss = F.cross_entropy(logits, labels, label_smoothing=options.get("label_smoothing", 0))
        loss += output_decay(
            logits, 0.5, options.get("level", 1e-3), penalty=options.get("penalty", "l2")
        )
        loss += confidence_penalty(logits, options.get("confidence_penalty", 0))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    torch.testing.assert_close(head(features), logits, atol=0.03, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("search_images", [2000, 200])
def test_wrong_labels_are_survived_counted_and_found(device, search_images, monkeypatch):
    monkeypatch.setattr(fitting, "SEARCH_IMAGES", search_images)
    features, truth = clusters(2600, 8, spread=1.5)
    wrong = torch.rand(600) < 0.3
    labels = (truth[:600] + wrong * torch.randint(1, 8, (600,))) % 8
    head, result = fit(features[:600], labels, device=device)

    scores = score(head(features[600:]).detach(), truth[600:], result.calibration.temperature)
    assert scores["accuracy"] > 0.85
    assert scores["ece"] < 0.06
    assert result.calibration.noise_rate == pytest.approx(float(wrong.float().mean()), abs=0.05)
    *_, listed = judge_labels(result.out_of_fold_logits.__getitem__, labels, 8, result.calibration)
    assert wrong[listed].sum() > 0.8 * max(listed.sum(), wrong.sum())


def test_leaving_out_confused_labels_helps_unless_a_person_has_vouched_for_them():
    features, truth = clusters(2800, 8, spread=1.1)
    labels = (truth[:800] + (torch.rand(800) < 0.3)) % 8
    options = [{}, {"resist_noise": True}, {"resist_noise": True, "reviewed": labels >= 0}]
    heads = [fit(features[:800], labels, **each)[0] for each in options]
    plain, resisting, vouched = (score(h(features[800:]), truth[800:])["accuracy"] for h in heads)
    assert resisting > max(plain, vouched) + 0.02


def test_a_folds_own_labels_have_no_say_in_which_labels_it_trains_on():
    features, labels = clusters(300, 3, spread=3)
    held_out = (torch.arange(300) // 3 % 5)[:, None] == torch.arange(5)
    loss = regression.Loss(0.0, "l2", 0.0, 0.0, weight_decay=1e-3)
    calibration = Calibration(1.0, Noise.uniform(0.3, 3))

    def doubted(labels):
        problem = regression.Problem(F.normalize(features - features.mean(0)), labels, 3)
        return fitting._doubted_in_folds(problem, held_out, held_out.any(1), loss, calibration)

    before, after = doubted(labels), doubted(labels.where(~held_out[:, 0], 0))
    assert before[:, 0].any() and torch.equal(before[:, 0], after[:, 0])
    assert not torch.equal(before[:, 1], after[:, 1])


def test_resisting_noise_changes_nothing_on_clean_labels():
    features, labels = clusters(600, 8, spread=2)
    plain, resisting = (fit(features, labels, resist_noise=each)[0] for each in (False, True))
    assert torch.equal(plain.weight, resisting.weight)


def test_allowing_for_wrong_labels_beats_plain_cross_entropy(monkeypatch):
    features, truth = clusters(2400, 8, spread=1.2)
    labels = (truth[:400] + (torch.rand(400) < 0.4) * torch.randint(1, 8, (400,))) % 8
    robust, _ = fit(features[:400], labels)
    monkeypatch.setattr(fitting, "ASSUMED_NOISE", 0.0)
    plain, _ = fit(features[:400], labels)
    right = [(head(features[400:]).argmax(1) == truth[400:]).sum() for head in (robust, plain)]
    assert right[0] > right[1] + 20


def test_the_search_leaves_a_start_that_is_too_strong():
    torch.manual_seed(0)
    features = torch.randn(600, 12) * torch.logspace(1, -1, 12)
    labels = (features[:, -1] + 0.02 * features[:, 0] > 0).long()  # it needs a faint direction
    tuned, fixed = (fit(features, labels, weight_decay=value)[1] for value in (None, 1e-3))
    accuracies = [score(r.out_of_fold_logits, labels)["accuracy"] for r in (tuned, fixed)]
    assert tuned.weight_decay < 1e-4
    assert accuracies[0] > accuracies[1] + 0.05


def test_duplicates_cannot_vouch_for_each_other():
    torch.manual_seed(0)
    groups = torch.arange(60).repeat(3)
    features, labels = torch.randn(60, 100)[groups], groups % 2
    _, together = fit(features, labels, groups)
    _, apart = fit(features, labels)
    assert score(together.out_of_fold_logits, labels)["accuracy"] < 0.7
    assert score(apart.out_of_fold_logits, labels)["accuracy"] > 0.9


@pytest.mark.parametrize("labels", [[0, 1], [0, 0, 0, 1, 1, 1], [0] * 20 + [1] * 20 + [2]])
def test_tiny_sets_and_lone_images_are_learned(labels):
    torch.manual_seed(0)
    labels = torch.tensor(labels)
    features = torch.randn(3, 24)[labels] + 0.3 * torch.randn(len(labels), 24)
    head, result = fit(features, labels)
    assert head(features).argmax(1).tolist() == labels.tolist()
    assert result.out_of_fold_logits.isfinite().all()
    assert result.calibration.noise_rate == 0


def test_identical_images_give_even_odds():
    head, _ = fit(torch.ones(40, 8), torch.arange(40) % 2, torch.zeros(40, dtype=torch.int64))
    assert head(torch.ones(1, 8)).softmax(1)[0].tolist() == pytest.approx([0.5, 0.5], abs=0.01)


@pytest.mark.parametrize(
    ("count", "settings"),
    [
        (60, {}),
        (300, {"WIDE": 12}),
        (300, {"LARGE": 0}),
    ],
    ids=["fewer images than features", "two folds at a time", "bfloat16"],
)
@pytest.mark.parametrize("assumed_noise", [0.0, 0.8])
def test_every_fold_reaches_the_minimum_of_its_own_images(
    count, settings, assumed_noise, monkeypatch
):
    for name, value in settings.items():
        monkeypatch.setattr(regression, name, value)
    features, labels = clusters(count, 6, spread=3, width=100)
    features[1] = features[0]
    directions = F.normalize(features - 10)
    problem = regression.Problem(directions, labels, 6, torch.bfloat16)
    trained_on = torch.rand(count, 3) < 0.7
    loss = regression.Loss(0.5, "l2", 0.0, 0.0, 0.3, 0.003, assumed_noise)
    solved = problem.solve(trained_on, loss, problem.zeros(3))

    inputs = F.pad(directions, (0, 1), value=regression.BIAS_INPUT)
    for fold, rows in enumerate(trained_on.T):
        weights = (problem.axes @ solved[:, fold]).requires_grad_()
        logits, kept = inputs[rows] @ weights, 1 - assumed_noise
        chances = kept * logits.softmax(1) + assumed_noise / 6
        value = F.nll_loss(chances.log(), labels[rows]) / kept + output_decay(logits, 0.3, 0.5)
        (pull,) = torch.autograd.grad(value, weights)
        assert (pull + 0.003 * weights).norm() < 0.02 * pull.norm()


def test_the_descent_recovers_from_steps_that_are_far_too_long_or_short():
    def evaluate(point):
        gaps = (point - torch.tensor([3.0, -2.0])) * torch.tensor([30.0, 0.3])
        lengths = (1 + gaps.square()).sqrt()
        return float(lengths.sum()), gaps / lengths * torch.tensor([30.0, 0.3])

    assert minimise(evaluate, torch.zeros(2), 1e-9).tolist() == pytest.approx([3, -2], abs=0.01)
