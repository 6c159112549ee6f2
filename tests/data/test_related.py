"""Copies, shots of one object and a table's groups stay on one side of every split."""

import io
import json

import numpy as np
import pytest
import torch
from PIL import Image

from lowkey.config.recipes import choose_config
from lowkey.data import related
from lowkey.data.sources import open_source
from lowkey.data.splits import make_splits
from lowkey.errors import UsageError
from lowkey.training.inputs import Inputs


def scene(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((48, 48))


def copy_of(picture, side, quality):
    encoded = io.BytesIO()
    picture.resize((side, side)).save(encoded, "JPEG", quality=quality)
    return Image.open(encoded)


def dataset_of(data, recipe="small", **flags):
    source = open_source(data, **{key: v for key, v in flags.items() if key.endswith("column")})
    return Inputs(source).dataset(choose_config(source, recipe, {"image_size": 32, **flags}))


@pytest.fixture
def leaky():
    """Five of the twenty test images are smaller JPEG files of training images."""
    test = [copy_of(scene(n), 30, 70) for n in range(5)] + [scene(n) for n in range(100, 115)]
    return {"train": ([*map(scene, range(60))], [0, 1] * 30), "test": (test, [0, 1] * 10)}


def test_copies_share_a_group_and_nothing_else_does():
    pictures = [
        copy_of(scene(n), *how) for n in range(40) for how in ((48, 95), (36, 60), (90, 75))
    ]
    train = dataset_of((pictures, np.arange(120) // 3 % 2)).splits["train"]
    for numbers in (train.copies, train.groups):
        assert (numbers.view(40, 3) == numbers[::3, None]).all() and len(numbers.unique()) == 40


def test_darker_shots_are_related_but_no_copies():
    shots = [scene(n).point(lambda v, g=gain: v * g) for n in range(40) for gain in (1, 0.6)]
    train = dataset_of((shots, np.arange(80) // 2 % 2)).splits["train"]
    assert torch.equal(train.groups[::2], train.groups[1::2]) and len(train.copies.unique()) == 80


@pytest.mark.parametrize(("recipe", "scored"), [("small", 15), ("output-decay", 20)])
def test_leaked_copies_are_left_out_except_as_the_papers_score(leaky, recipe, scored):
    assert len(make_splits(dataset_of(leaky, recipe), validation=0).test) == scored


def test_the_summary_and_evaluate_count_leaks_alike(leaky, tmp_path):
    import lowkey

    run = lowkey.train(leaky, out=tmp_path / "run", model="quicknet8", epochs=1, image_size=32)
    for scores in (run.summary["test"], run.evaluate(leaky)):
        assert (scores["count"], scores["leaked"]) == (15, 5)
    assert "leak" in [warning["code"] for warning in run.summary["warnings"]]


def test_a_fixed_camera_makes_no_copies():
    noise = np.random.default_rng(0).normal(0, 3, (80, 48, 48, 3))
    frames = (np.asarray(scene(0)) + noise).clip(0, 255).astype(np.uint8)
    assert len(dataset_of((frames, [0, 1] * 40)).splits["train"].groups.unique()) == 80


def test_a_chain_never_swallows_a_class():
    chain = torch.stack([torch.arange(59), torch.arange(1, 60)])
    assert related.grown(torch.arange(60), chain, torch.arange(60) // 30).bincount().max() == 10


def test_trees_find_the_pairs_of_a_large_set():
    points = torch.randn(5000, 32, generator=torch.Generator().manual_seed(0))
    points[1:400:2] = points[:400:2] + 0.03 * points[1:400:2]
    pairs, _ = related.close_pairs(points, torch.arange(5000), related.CLOSE_THUMBNAILS)
    found = {tuple(sorted(pair)) for pair in pairs.T.tolist()}
    assert found == {(row, row + 1) for row in range(0, 400, 2)}


@pytest.fixture
def table(write_images):
    def write(header):
        root = write_images(*(f"img/{n}.png" for n in range(60)))
        rows = [f"img/{n}.png,{'ab'[n // 10 % 2]},p{n // 10}" for n in range(60)]
        (root / "labels.csv").write_text("\n".join([header, *rows]))
        return root

    return write


@pytest.mark.parametrize(("title", "flags"), [("Group", {}), ("who", {"group_column": "who"})])
def test_a_group_column_keeps_patients_on_one_side(table, title, flags):
    splits = make_splits(dataset_of(table(f"path,kind,{title}"), **flags), validation=0.1)
    train, val = ({row // 10 for row in s.rows.tolist()} for s in (splits.train, splits.val))
    assert not train & val and set(splits.val.labels.tolist()) == {0, 1}


def test_a_run_from_before_groups_keeps_its_holdout(table):
    dataset = dataset_of(table("path,label,group"), set={"data.groups": "identical"})
    assert len(make_splits(dataset, validation=0.1).val) == 6


def test_a_missing_group_column_is_refused(table, shapes):
    for data in (table("path,label,who"), shapes):
        with pytest.raises(UsageError, match="patient"):
            open_source(data, group_column="patient")


def test_inspect_lists_the_groups(table, command):
    found = json.loads(command("inspect", table("path,label,group"), "--json", status=0).stdout)
    assert sorted(map(len, found["related"])) == [10] * 6
