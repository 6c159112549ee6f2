import doctest
import pickle
from statistics import mean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lowkey import depth
from lowkey.depth import parse_schedule

shares = st.floats(0, 1)
divisors = st.floats(1e-3, 2)
growing = st.one_of(
    st.builds("fixed:{}".format, shares),
    st.lists(shares, min_size=2, max_size=2).map(lambda ends: f"ramp:{max(ends)},{min(ends)}"),
    st.builds("linear:{}".format, divisors),
    st.builds("aggressive:{}".format, divisors),
)


@pytest.mark.parametrize("module", [depth.schedules, depth.controller])
def test_docstring_examples(module):
    result = doctest.testmod(module)
    assert result.attempted and not result.failed


@pytest.mark.parametrize(
    ("text", "start", "overall", "end"),
    [
        ("fixed", 0.7454, 0.7454, 0.7454),
        ("fixed-to-full", 0.7454, 0.8727, 1),
        ("half-to-fixed", 0.4907, 0.6181, 0.7454),
        ("half-to-full", 0.4907, 0.7454, 1),
        ("linear:0.5", 0.2407, 0.701, 1),
        ("linear:0.2", 0.0909, 0.585, 1),
        ("aggressive:0.5", 0.2407, 0.542, 1),
        ("aggressive:0.1", 0.0412, 0.182, 1),
    ],
)
def test_share_of_resnet110_run_over_500_epochs(text, start, overall, end):
    schedule = parse_schedule(text)
    run = [1 - mean(schedule(b / 54, epoch / 499) for b in range(1, 55)) for epoch in range(500)]
    assert (run[0], run[-1]) == pytest.approx((start, end), abs=5e-5)
    assert mean(run) == pytest.approx(overall, abs=5e-4)


@given(growing, shares, shares, shares, shares)
def test_rates_are_probabilities_that_rise_with_depth_and_fall_with_time(text, a, b, c, d):
    schedule = parse_schedule(text)
    (shallow, deep), (early, late) = sorted([a, b]), sorted([c, d])
    assert 0 <= schedule(shallow, early) <= schedule(deep, early) <= 1
    assert schedule(deep, late) <= schedule(deep, early) + 1e-12


@given(st.sampled_from(["linear:{}", "aggressive:{}"]), divisors, shares)
def test_growth_ends_at_full_depth(family, number, position):
    assert parse_schedule(family.format(number))(position, 1.0) == 0


@pytest.mark.parametrize("text", [" Half-To-Full ", "half_to_full", "ramp: 1, 0"])
def test_spellings(text):
    assert pickle.loads(pickle.dumps(parse_schedule(text)))(0.5, 0.5) == 0.25


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("half-to-ful", "Did you mean 'half-to-full'"),
        ("", "Choose from"),
        ("linear", "linear:WIDTH"),
        ("linear:0", "above 0"),
        ("fixed:1.5", "0 to 1"),
        ("fixed:nan", "0 to 1"),
        ("fixed:0,5", "fixed:RATE"),
        ("ramp:0.5", "ramp:START,END"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(ValueError, match=message):
        parse_schedule(text)
