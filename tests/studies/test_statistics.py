import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from lowkey.studies.statistics import Difference, Measurement, holm_intervals, paired_difference

TRIALS = 600
SLACK = 2 * (0.05 * 0.95 / TRIALS) ** 0.5  # two standard errors of a simulated rate


def measured(correct, images=None):
    images = np.arange(len(correct)) if images is None else images
    return Measurement(correct.mean(), images, correct.astype(float))


def simulate(rng, gains, *, seed_noise, taste, run_noise=0.5, images=400, seeds=3):
    """Arms of known accuracy. `taste` is how much an arm likes an image, whatever the seed."""
    difficulty = rng.normal(size=images)
    scale = np.sqrt(1 + seed_noise**2 + taste**2 + run_noise**2)
    arms = []
    for gain in gains:
        margin = gain + difficulty + taste * rng.normal(size=images)
        margin = margin + seed_noise * rng.normal(size=(seeds, 1))
        arms.append([measured(run > 0) for run in rng.normal(margin, run_noise)])
    return arms, special.ndtr(np.array(gains) / scale)


def against_first(arms):
    return [paired_difference(list(zip(arm, arms[0], strict=True))) for arm in arms[1:]]


@pytest.mark.parametrize(
    "world",
    [
        {"seed_noise": 0.3, "taste": 0.0},
        {"seed_noise": 0.0, "taste": 1.0, "run_noise": 0.1},
        {"seed_noise": 0.1, "taste": 0.7},
        {"seed_noise": 0.1, "taste": 0.7, "seeds": 2},
        {"seed_noise": 0.0, "taste": 0.05, "run_noise": 0.0, "images": 100},
    ],
    ids=["seeds", "images", "both", "two seeds", "few disagreements"],
)
def test_interval_covers_the_true_difference(world):
    rng = np.random.default_rng(0)
    covered = 0
    for _ in range(TRIALS):
        arms, truth = simulate(rng, [0.8, 0.9], **world)
        (difference,) = against_first(arms)
        covered += abs(difference.mean - (truth[1] - truth[0])) <= difference.margin(0.05)
    assert covered / TRIALS >= 0.95 - SLACK


def test_seeds_alone_would_miss_what_the_images_add():
    rng = np.random.default_rng(1)
    alone = ours = 0
    for _ in range(200):
        arms, _ = simulate(rng, [0.8, 0.8], seed_noise=0.0, taste=1.0, run_noise=0.1)
        (difference,) = against_first(arms)
        alone += abs(difference.mean) > 4.303 * difference.seed_variance**0.5
        ours += difference.p_value() < 0.05
    assert alone > 60
    assert ours < 16


def test_many_equal_arms_rarely_give_any_finding_and_a_real_gain_is_found():
    rng = np.random.default_rng(2)
    false_alarms = found = 0
    for _ in range(TRIALS):
        arms, _ = simulate(rng, [0.8] * 4 + [2.8], seed_noise=0.1, taste=0.3, images=200)
        *equal, better = holm_intervals(against_first(arms))
        false_alarms += any(interval.significant for interval in equal)
        found += better.significant
    assert false_alarms / TRIALS <= 0.05 + SLACK
    assert found / TRIALS > 0.6


def test_without_images_it_is_the_paired_t_test():
    arm, baseline = [10.2, 11.9, 10.8, 12.0], [9.1, 9.9, 10.1, 10.2]
    pairs = [(Measurement(a), Measurement(b)) for a, b in zip(arm, baseline, strict=True)]
    (interval,) = holm_intervals([paired_difference(pairs)])
    reference = stats.ttest_rel(arm, baseline)
    assert interval.p == pytest.approx(reference.pvalue)
    assert (interval.low, interval.high) == pytest.approx(reference.confidence_interval())


@pytest.mark.parametrize("wins", range(9))
def test_identical_seeds_agree_with_the_exact_sign_test(wins):
    pair = (measured(np.arange(300) < 200 + wins), measured(np.arange(300) < 200))
    (interval,) = holm_intervals([paired_difference([pair] * 3)])
    assert interval.significant == (2 * 0.5**wins < 0.05)
    assert interval.high > interval.low


def test_seeds_share_only_the_images_that_both_scored():
    arm, baseline = np.arange(100) % 2 == 0, np.arange(100) % 3 == 0

    def variance(stride):
        images = [np.arange(100) + seed * stride for seed in range(3)]
        pairs = [(measured(arm, each), measured(baseline, each)) for each in images]
        return paired_difference(pairs).image_variance - 2 / 100**2

    assert variance(0) == pytest.approx((arm.astype(float) - baseline).var() / 100)
    assert variance(100) == pytest.approx(0)


def test_holm_by_hand():
    p_values = [0.04, 0.01, 0.03, 0.005]
    differences = [Difference(stats.norm.isf(p / 2), 3, 0.0, 1.0) for p in p_values]
    intervals = holm_intervals(differences)
    assert [interval.p for interval in intervals] == pytest.approx([0.06, 0.03, 0.06, 0.02])
    assert [interval.significant for interval in intervals] == [False, True, False, True]


variances = st.floats(1e-3, 2)


@given(st.lists(st.builds(Difference, st.floats(-20, 20), st.integers(2, 9), variances, variances)))
def test_intervals_agree_with_verdicts_and_are_never_narrower_than_uncorrected(differences):
    for difference, interval in zip(differences, holm_intervals(differences), strict=True):
        assert interval.significant == (not interval.low <= 0 <= interval.high)
        assert interval.high - interval.low >= 2 * difference.margin(0.05) - 1e-9
