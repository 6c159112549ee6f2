"""Training that resists wrong labels, and training with a reviewer's corrections."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lowkey.audit.calibration import Calibration
from lowkey.audit.dynamics import TrainingDynamics
from lowkey.audit.noise import Noise
from lowkey.config.settings import read_recipe
from lowkey.errors import Interrupted, UsageError
from lowkey.training.learner import Learner
from lowkey.training.teacher import Teacher

NOISY = {"model": "quicknet8", "label_noise": "symmetric:0.3", "epochs": 6, "no_flip": True}
PLAIN = {"loss.resist_noise": False}


@pytest.fixture
def train(train):
    """On enough images to show their noise before they are memorised, in 5 steps an epoch."""
    images, labels = np.random.default_rng(0).integers(0, 140, (900, 6, 6, 3)), np.arange(900) % 3
    images[np.arange(900), :, :, labels] += 60
    images = images.astype(np.uint8)
    data = {"train": (images[:600], labels[:600]), "test": (images[600:], labels[600:])}
    return partial(train, data=data, batch_size=108)


def weights(run):
    return (run.path / "model.safetensors").read_bytes()


def test_clean_labels_train_to_the_very_same_weights(train):
    clean = NOISY | {"label_noise": "off"}
    assert weights(train(**clean)) == weights(train(**clean, **PLAIN))


def test_wrong_labels_are_not_memorised(train):
    long = NOISY | {"epochs": 40, "augment.padding": 1}
    resisting, plain = train(**long), train(**long, **PLAIN)
    fitted = [run.metrics[-1]["train"]["accuracy"] for run in (resisting, plain)]
    assert fitted[0] < 0.75 < 0.8 < fitted[1]
    assert resisting.summary["test"]["accuracy"] > plain.summary["test"]["accuracy"]


def test_the_papers_recipes_do_not_resist():
    assert all("loss.resist_noise" not in read_recipe(r) for r in ("output-decay", "growing"))


@pytest.mark.parametrize("step", [15, 23])  # as the teacher starts, and within one of its epochs
def test_a_run_that_resists_resumes_exactly(train, interrupt_at, tmp_path, step):
    whole = train(**NOISY)
    assert ["resisted_noise" in row for row in whole.metrics] == [False] * 3 + [True] * 3
    interrupt_at(step)
    with pytest.raises(Interrupted):
        train(tmp_path / "cut", **NOISY)
    resumed = train(tmp_path / "cut", **NOISY)
    assert weights(resumed) == weights(whole) and resumed.suspects == whole.suspects


@pytest.mark.parametrize("mixup", [0, 0.1])
def test_a_captured_run_changes_its_targets_as_an_eager_one_does(train, graph_device, mixup):
    flags = NOISY | {"device": graph_device, "augment.mixup": mixup, "train.precision": "float32"}
    captured, eager = (train(**flags, **{"train.step": form}) for form in ("captured", "eager"))
    last = captured.metrics[-1]
    assert last["resisted_noise"] and last["step"]["form"] == "captured"
    assert last["train"] == pytest.approx(eager.metrics[-1]["train"], abs=0.02)


@pytest.mark.parametrize("sizes", [(300, 300, 300), (800, 80, 20)])
def test_the_targets_keep_the_true_sizes_of_classes_however_the_predictions_drift(sizes):
    torch.manual_seed(0)
    truth, rows = torch.arange(3).repeat_interleave(torch.tensor(sizes)), torch.arange(900)
    labels = (truth + (torch.rand(900) < 0.3) * torch.randint(1, 3, (900,))) % 3
    logits, dynamics = 6 * F.one_hot(truth) + torch.randn(900, 3), TrainingDynamics(900, 3, "cpu")
    dynamics.update(rows, logits)
    teacher = Teacher.start(Calibration(1.0, Noise.uniform(0.3, 3)), dynamics, labels)
    dynamics.update(rows, logits - torch.tensor([0, 9.0, 0]))
    for _ in range(2):
        teacher = teacher.balanced(dynamics, labels)
    totals = teacher.targets(dynamics.logits(rows), labels).sum(0)
    assert totals.tolist() == pytest.approx(sizes, rel=0.05, abs=8)


def test_predictions_that_are_mostly_wrong_teach_nothing():
    labels, dynamics = torch.arange(900) % 3, TrainingDynamics(900, 3, "cpu")
    dynamics.update(torch.arange(900), F.one_hot((labels + (torch.arange(900) > 250)) % 3))
    assert Teacher.start(Calibration(1.0, Noise.uniform(0.3, 3)), dynamics, labels) is None


def test_a_reviewed_label_is_learned_as_given_and_not_listed_again(train, tmp_path, monkeypatch):
    first, file = train(**NOISY), tmp_path / "corrections.csv"
    kept = [row["path"] for row in first.suspects if row["split"] == "train"][:5]
    file.write_text("path,action\n" + "".join(f"{path},keep\n" for path in kept))
    step, certain = Learner.step, []

    def counting(self, images, labels, mixed):
        certain.append(int(((labels == 0).sum(1) == 2).sum()) if labels.ndim == 2 else 0)
        return step(self, images, labels, mixed)

    monkeypatch.setattr(Learner, "step", counting)
    second = train(**NOISY, corrections=file)
    assert sum(certain[-5:]) == 5  # in the last epoch
    assert second.suspects and not set(kept) & {row["path"] for row in second.suspects}


def test_a_run_goes_on_only_with_the_corrections_that_it_began_with(train, interrupt_at, tmp_path):
    file = tmp_path / "corrections.csv"
    file.write_text("path,action\ntrain[0],drop\n")
    interrupt_at(3)
    with pytest.raises(Interrupted):
        train(tmp_path / "cut", corrections=file)
    file.write_text("path,action\ntrain[1],drop\n")
    with pytest.raises(UsageError, match="file of corrections has changed"):
        train(tmp_path / "cut", corrections=file)
