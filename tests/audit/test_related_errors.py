import pytest
import torch

from lowkey.audit.calibration import fit_calibration

SHOTS = 8


def objects(count, seed):
    """Calibrated logits of distinct objects, and their right labels."""
    draws = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(count, 5, generator=draws)
    return logits, torch.multinomial(logits.softmax(1), 1, generator=draws)[:, 0], draws


def shot(logits, labels, draws):
    groups = torch.arange(len(labels)).repeat_interleave(SHOTS)
    jitter = 0.2 * torch.randn(len(groups), 5, generator=draws)
    return logits[groups] + jitter, labels[groups], groups


def test_many_shots_of_one_mistake_are_no_pattern():
    sets = [shot(*objects(80, seed)) for seed in range(12)]
    alone = sum(fit_calibration(x, y).noise_rate > 0 for x, y, _ in sets)
    related = sum(fit_calibration(x, y, groups=groups).noise_rate > 0 for x, y, groups in sets)
    assert alone >= 3 and related == 0


def test_labels_that_go_wrong_one_by_one_still_show_within_groups():
    logits, _, draws = objects(80, 0)
    logits, labels, groups = shot(4 * logits, logits.argmax(1), draws)
    labels = labels.where(torch.rand(len(labels), generator=draws) > 0.25, (labels + 1) % 5)
    assert fit_calibration(logits, labels, groups=groups).noise_rate == pytest.approx(
        0.25, abs=0.06
    )
