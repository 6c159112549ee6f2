from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from lowkey.data.loading import load_images
from lowkey.data.sources import open_source
from lowkey.data.splits import make_splits, parse_noise, stratified_folds
from lowkey.data.view import View
from lowkey.errors import UsageError


def arrays(labels, pictures=None):
    """One-pixel images that spell a number each: equal numbers are duplicates."""
    numbers = np.array(range(len(labels)) if pictures is None else pictures, "<u4")
    return numbers.view(np.uint8).reshape(-1, 1, 1, 4)[..., :3], labels


def dataset_of(data):
    return load_images(open_source(data), View(1, 1, 3))


def rows(images):
    return set(images.rows.tolist()) if images else set()


seeds = st.integers(0, 2**32)
shares = st.floats(0.01, 0.99)
class_sizes = st.lists(st.integers(1, 40), min_size=2, max_size=6)
messy = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 25)), min_size=2, max_size=60)


@given(messy, shares, seeds)
def test_a_holdout_keeps_duplicates_together_and_every_class_in_training(items, share, seed):
    labels, pictures = zip(*items, strict=True)
    assume(len(set(labels)) > 1)
    dataset = dataset_of(arrays(labels, pictures))
    splits = make_splits(dataset, validation=share, seed=seed)
    train, val = rows(splits.train), rows(splits.val)
    assert sorted([*train, *val]) == list(range(len(items)))
    assert not {pictures[row] for row in train} & {pictures[row] for row in val}
    assert {labels[row] for row in train} == set(labels)
    assert splits.test is None
    assert rows(make_splits(dataset, validation=share, seed=seed).val) == val


@given(class_sizes, st.floats(0.01, 0.5), seeds)
def test_a_holdout_is_stratified(sizes, share, seed):
    labels = np.repeat(range(len(sizes)), sizes)
    val = make_splits(dataset_of(arrays(labels)), validation=share, seed=seed).val
    held, wanted = Counter(labels[sorted(rows(val))]), round(share * len(labels))
    for label, size in enumerate(sizes):
        assert abs(held[label] - wanted * size / len(labels)) <= 1
    assert held.total() == wanted or (min(sizes) < 3 and held.total() < wanted)


@settings(max_examples=40)
@given(class_sizes, st.integers(1, 20), st.sampled_from(["symmetric:0.4", "pair:1"]), seeds)
def test_noise_and_the_choice_of_images_do_not_disturb_each_other(sizes, count, noise, seed):
    dataset = dataset_of(arrays(np.repeat(range(len(sizes)), sizes)))

    def split(**options):
        return make_splits(dataset, seed=seed, **{"validation": 0.2, "per_class": count} | options)

    clean, noisy = split(), split(label_noise=noise)
    assert (rows(clean.train), rows(clean.val)) == (rows(noisy.train), rows(noisy.val))
    assert torch.equal(noisy.train.true_labels, clean.train.labels)
    whole = split(label_noise=noise, validation=0, per_class=0).train
    for part in filter(None, (noisy.train, noisy.val)):
        assert torch.equal(part.labels, whole.labels[part.rows])
    available = split(per_class=0).train.labels.bincount()
    assert torch.equal(clean.train.labels.bincount(), available.clamp(max=count))
    assert rows(clean.train) <= rows(split(per_class=count + 3).train)


@given(messy, st.integers(2, 6), seeds)
def test_folds_keep_duplicates_together(items, count, seed):
    labels, groups = torch.tensor(items).T
    folds = stratified_folds(labels, groups, count, seed)
    assert len(set(zip(groups.tolist(), folds.tolist(), strict=True))) == len(groups.unique())
    assert len(folds.unique()) == min(count, len(groups.unique())) and folds.max() < count
    assert torch.equal(stratified_folds(labels, 99 - groups, count, seed), folds)


@given(class_sizes, st.integers(2, 6), seeds)
def test_folds_are_even(sizes, count, seed):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    folds = stratified_folds(labels, torch.arange(len(labels)), count, seed)
    for part in (folds, *(folds[labels == label] for label in range(len(sizes)))):
        counts = part.bincount(minlength=count)
        assert counts.max() - counts.min() <= 1


@pytest.mark.parametrize(
    ("noise", "first_row"),
    [("symmetric:0.3", [0.7, 0.1, 0.1, 0.1]), ("pair:0.45", [0.55, 0.45, 0, 0])],
)
def test_noise_follows_its_matrix_and_spares_the_test_split(noise, first_row):
    labels = np.arange(16_000) % 4
    data = {split: arrays(labels) for split in ("train", "val", "test")}
    splits = make_splits(dataset_of(data), validation=0.1, label_noise=noise)
    expected = np.array([np.roll(first_row, shift) for shift in range(4)])
    for images in (splits.train, splits.val):
        found = (4 * images.true_labels + images.labels).bincount(minlength=16).view(4, 4) / 4000
        assert np.abs(found.numpy() - expected).max() < 0.025
        assert not found[expected == 0].any()
    assert not torch.equal(splits.train.labels, splits.val.labels)
    assert splits.test.labels.tolist() == labels.tolist()


def test_validation_as_a_count_and_seeds():
    dataset = dataset_of(arrays(np.arange(100) % 3))
    first, second = (make_splits(dataset, validation=20, seed=seed).val for seed in (0, 1))
    assert len(first) == len(second) == 20 and rows(first) != rows(second)
    assert make_splits(dataset, validation=0).val is None
    with pytest.raises(UsageError, match="100 of the 100"):
        make_splits(dataset, validation=100)


@pytest.mark.parametrize("text", ["0.2", "symmetric", "pair:20", "pair:-1", "pair:nan", "flip:0.1"])
def test_bad_noise_is_refused(text):
    with pytest.raises(UsageError, match="symmetric:RATE"):
        parse_noise(text)
