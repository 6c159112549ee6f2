import pytest
import torch

from lowkey.audit.calibration import Calibration
from lowkey.audit.suspects import TrainingDynamics, suspects_from_logits


def test_suspects_come_worst_first_with_the_class_that_they_look_like():
    probabilities = [[0.9, 0.05, 0.05], [0.02, 0.08, 0.9], [0.98, 0.001, 0.019], [0.5, 0.4, 0.1]]
    logits = torch.tensor(probabilities).log() / 2
    found = suspects_from_logits(logits, torch.tensor([0, 0, 1, 1]), Calibration(0.5, 0.3))
    assert found.indices.tolist() == [2, 1]
    assert found.suggested.tolist() == [0, 2]
    assert found.scores[1] == pytest.approx(0.98)


def test_a_glaring_mistake_is_listed_in_a_clean_set_unless_it_is_alone_in_its_class():
    logits = torch.tensor([[6.0, 0, 0], [0, 6, 0], [0, 6, 0]])
    found = suspects_from_logits(logits, torch.tensor([0, 0, 2]), Calibration())
    assert found.indices.tolist() == [1]


def test_an_image_typical_of_another_class_is_listed_when_no_noise_was_fitted():
    first = torch.tensor([0.8, 0.8, 0.7, 0.2, 0.2, 0.6, 0.85])
    logits = torch.stack([first, 1 - first], 1).log()
    found = suspects_from_logits(logits, torch.tensor([0, 0, 0, 1, 1, 1, 1]), Calibration())
    assert found.indices.tolist() == [6]


def train(dynamics, epochs):
    """Images 0 and 1 are of class 2, labelled 0, and memorised at the end. Image 2 is just hard."""
    labels = torch.zeros(20, dtype=torch.int64)
    for epoch in epochs:
        logits = torch.tensor([2.0, 0, 0]).repeat(20, 1)
        if epoch < 5:
            logits[:3] = torch.tensor([[0, 0, 2.0], [0, 0, 3.0], [0, 0.5, 0]])
        if epoch == 5:
            logits[:2, 1] = 1
        for batch in torch.randperm(20).split(8):
            dynamics.update(batch, logits[batch], labels[batch])
    return dynamics.suspects(labels, noise_rate=0.1)


def test_dynamics_remember_labels_that_were_memorised_late():
    found = train(TrainingDynamics(20, "cpu"), range(6))
    assert found.indices.tolist() == [1, 0]
    assert found.suggested.tolist() == [2, 2]


def test_dynamics_resume_exactly():
    first, second = TrainingDynamics(20, "cpu"), TrainingDynamics(20, "cpu")
    train(first, range(3))
    second.load_state_dict(first.state_dict())
    resumed, whole = train(second, range(3, 6)), train(TrainingDynamics(20, "cpu"), range(6))
    assert torch.equal(resumed.scores, whole.scores)
    assert torch.equal(resumed.suggested, whole.suggested)
