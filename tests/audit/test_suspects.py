from types import SimpleNamespace

import pytest
import torch

from lowkey.audit.calibration import Calibration
from lowkey.audit.dynamics import TrainingDynamics
from lowkey.audit.evidence import Scored
from lowkey.audit.noise import Noise
from lowkey.audit.suspects import Opinion, judge_labels, list_suspects, off_topic


class Images(SimpleNamespace):
    def __len__(self):
        return len(self.labels)


def judged(logits, labels, calibration=Calibration()):  # noqa: B008
    return judge_labels(logits.__getitem__, torch.tensor(labels), logits.shape[1], calibration)


def test_the_doubt_of_a_label_is_its_posterior_of_being_wrong():
    probabilities = [[0.9, 0.05, 0.05], [0.02, 0.08, 0.9], [0.98, 0.001, 0.019], [0.5, 0.4, 0.1]]
    calibration = Calibration(0.5, Noise.uniform(0.2, 3))
    opinion = judged(torch.tensor(probabilities).log() / 2, [0, 0, 1, 1], calibration)
    assert opinion.listed.tolist() == [False, True, True, False]
    assert opinion.predicted.tolist() == [0, 2, 0, 0]
    assert opinion.doubt[1] == pytest.approx(0.98 * 0.1 / (0.98 * 0.1 + 0.02 * 0.8))


def test_a_glaring_mistake_is_listed_in_a_clean_set_unless_it_is_alone_in_its_class():
    logits = torch.tensor([[6.0, 0, 0], [0, 6, 0], [0, 6, 0]])
    assert judged(logits, [0, 0, 2]).listed.tolist() == [False, True, False]


def test_an_image_typical_of_another_class_is_listed_when_no_noise_was_fitted():
    first = torch.tensor([0.8, 0.8, 0.7, 0.2, 0.2, 0.6, 0.85])
    opinion = judged(torch.stack([first, 1 - first], 1).log(), [0, 0, 0, 1, 1, 1, 1])
    assert opinion.listed.nonzero().tolist() == [[6]]


def test_off_topic_images_are_found_and_a_rare_class_is_not():
    torch.manual_seed(0)
    labels = torch.cat([torch.arange(300) % 3, torch.full((4,), 3)])
    features = torch.randn(4, 64)[labels] + 0.4 * torch.randn(304, 64)
    features[:6] = torch.randn(64) + 0.1 * torch.randn(6, 64)  # which resemble each other
    scored = Scored(Images(labels=labels, copies=torch.arange(304)), None, features)
    assert sorted(off_topic(scored, scored).tolist()) == list(range(6))


def test_each_image_is_listed_once_with_its_reason_and_a_reviewed_one_never():
    images = {
        "train": Images(
            copies=torch.tensor([1, 1, 1, 2, 3, 4, 5]), labels=torch.tensor([0, 0, 1, 2, 0, 0, 0])
        ),
        "val": Images(copies=torch.tensor([2]), labels=torch.tensor([1])),
    }
    doubt = torch.tensor([0, 0, 0.875, 0, 0.75, 0.75, 0.75])
    opinions = {
        "train": Opinion(doubt, torch.full((7,), 2), doubt > 0),
        "val": Opinion(torch.zeros(1), torch.ones(1), torch.tensor([False])),
    }
    reviewed = {"train": torch.arange(7) == 6, "val": torch.tensor([False])}
    assert list_suspects(images, opinions, {"train": torch.tensor([5])}, reviewed) == [
        ("train", 5, "off-topic", None, 1.0),
        ("train", 2, "conflicting-copy", 0, 0.875),
        ("train", 4, "wrong-label", 2, 0.75),
        ("train", 3, "conflicting-copy", 1, 0.5),
        ("val", 0, "conflicting-copy", 2, 0.5),
    ]


@pytest.mark.parametrize(("classes", "tolerance"), [(2, 1e-5), (17, 1e-5), (200, 0.1)])
def test_dynamics_are_the_mean_logits_with_later_epochs_weighing_more(classes, tolerance):
    torch.manual_seed(0)
    epochs = 0.05 * torch.randn(4, 20, classes)
    epochs[:, :, :2] += 3 + torch.randn(4, 20, 2)
    dynamics = TrainingDynamics(20, classes, "cpu")
    for logits in epochs:
        for batch in torch.randperm(20).split(8):
            dynamics.update(batch, logits[batch])
    mean = (epochs * torch.tensor([0.1, 0.2, 0.3, 0.4])[:, None, None]).sum(0)
    found = dynamics.logits(torch.arange(20)).log_softmax(1)
    torch.testing.assert_close(found, mean.log_softmax(1), atol=tolerance, rtol=0)
