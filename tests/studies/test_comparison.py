import numpy as np
import pytest

from lowkey.config.settings import to_settings
from lowkey.data.sources import open_source
from lowkey.errors import UsageError
from lowkey.studies.comparison import plan_comparison
from lowkey.studies.plan import load_study
from lowkey.studies.variants import parse_variant

RESNET = {"model.name": "resnet8"}

METHODS = "loss.output_decay", "loss.label_smoothing", "depth.schedule"


def source(side=8):
    return open_source((np.zeros((4, side, side), np.uint8), [0, 1, 0, 1]))


def table(study, *keys):
    return {arm.label: tuple(arm.candidates[0][key] for key in keys) for arm in study.arms}


def test_default_arms_turn_on_one_method_each():
    study = plan_comparison(source(), None, RESNET)
    assert study.seeds == [0, 1, 2]
    assert set(table(study, "loss.resist_noise").values()) == {(False,)}
    assert table(study, *METHODS) == {
        "plain": ("off", 0, "off"),
        "Output Decay": ("auto", 0, "off"),
        "label smoothing": ("off", 0.1, "off"),
        "stochastic depth": ("off", 0, "fixed"),
    }


def test_a_method_s_flag_sets_its_own_arm_and_leaves_plain_plain():
    flags = {"output_decay": 2, "depth": "half-to-full", "loss.penalty": "l1", "seed": 7}
    study = plan_comparison(source(), None, RESNET | to_settings(flags), seeds=2)
    assert study.seeds == [7, 8]
    assert table(study, *METHODS, "loss.penalty") == {
        "plain": ("off", 0, "off", "l2"),
        "Output Decay": (2, 0, "off", "l1"),
        "label smoothing": ("off", 0.1, "off", "l2"),
        "stochastic depth": ("off", 0, "half-to-full", "l2"),
    }


def test_an_arm_that_cannot_act_is_left_out_with_the_reason():
    study = plan_comparison(source(), None, {"model.name": "vgg19-bn"})
    assert [arm.name for arm in study.arms] == ["plain", "Output Decay", "label smoothing"]
    assert any("stochastic depth: vgg19-bn has no residual" in note for note in study.notes)


@pytest.mark.slow
def test_a_frozen_backbone_tunes_output_decay_and_has_no_depth_arm():
    study = plan_comparison(source(100), None, {})
    assert list(table(study, "loss.output_decay").values()) == [("off",), ("tune",), ("off",)]
    assert any("frozen backbone" in note for note in study.notes)


def test_a_grid_has_off_once_and_names_what_it_sweeps():
    vary = ["output-decay=off", "loss.level=0,0.1", "--output_decay = 0.5, 1"]
    study = plan_comparison(source(), None, RESNET, vary=vary)
    assert list(table(study, "loss.output_decay", "loss.level").values()) == [
        *(("off", 1e-3), (0.5, 0), (0.5, 0.1), (1, 0), (1, 0.1)),
    ]
    assert study.arms[0].name == "output-decay=off"
    assert study.sweep == ["loss.output_decay", "loss.level"]


def test_a_lone_value_is_set_against_the_default():
    study = plan_comparison(source(), None, RESNET, vary=["depth=ramp:1,0"])
    assert table(study, "depth.schedule") == {"default": ("off",), "depth=ramp:1,0": ("ramp:1,0",)}


@pytest.mark.parametrize("recipe", [None, "resnet"])
def test_arms_that_get_different_recipes_say_so(recipe):
    study = plan_comparison(source(), recipe, {}, vary=["model=resnet8,quicknet"])
    assert any("optimizer.name" in note for note in study.notes) == (recipe is None)


def test_a_switch_can_be_varied():
    study = plan_comparison(source(), None, RESNET, vary=["no-flip=false,true"])
    assert list(table(study, "augment.flip").values()) == [("auto",), ("off",)]


@pytest.mark.parametrize(
    ("text", "name", "choices"),
    [
        ("plain", "plain", [{}]),
        ("plain:", "plain", [{}]),
        ("a b:epochs=2", "a b", [{"train.epochs": 2}]),
        ("a: --epochs = 2  no-flip", "a", [{"train.epochs": 2, "augment.flip": "off"}]),
        ("a: epochs=2, no-flip", "a", [{"train.epochs": 2, "augment.flip": "off"}]),
        ("a: epochs=2,seed_x=1", None, None),
        ("beta=1: output-decay=1", "beta=1", [{"loss.output_decay": 1}]),
        ("depth=ramp:1,0", "depth=ramp:1,0", [{"depth.schedule": "ramp:1,0"}]),
        ("w:0.5: depth=linear:0.5", "w:0.5", [{"depth.schedule": "linear:0.5"}]),
        ("a: depth=fixed,ramp:1,0", "a", [{"depth.schedule": s} for s in ("fixed", "ramp:1,0")]),
        ("a: optimizer.milestones=0.2,0.4", "a", [{"optimizer.milestones": (0.2, 0.4)}]),
        (r"a: model.weights='C:\my w#1'", "a", [{"model.weights": r"C:\my w#1"}]),
    ],
)
def test_ways_to_write_an_arm(text, name, choices):
    if name is None:
        with pytest.raises(UsageError, match="seed_x"):
            parse_variant(text)
    else:
        assert parse_variant(text) == (name, choices)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vary": ["seed=1,2"]}, "--seeds"),
        ({"vary": ["output-decay="]}, "needs a value"),
        ({"vary": ["output-decay"]}, "must be"),
        ({"vary": ["output-dekay=1"]}, "Did you mean"),
        (
            {"vary": [f"{flag}={n}" for flag in ("epochs", "per-class") for n in range(1, 200)]},
            "at most 10,000",
        ),
        ({"seeds": 10**12}, "at most 10,000"),
        ({"arms": ["a", "a: epochs=2"]}, "More than one arm"),
        ({"arms": ["plain", "finetune"]}, "would train the same thing"),
        ({"arms": ["a: epochs='2"]}, "closing quotation"),
        ({"arms": ["a: epochs=2 epochs=3"]}, "twice"),
        ({"arms": [": epochs=2"]}, "needs a name"),
        ({"arms": ["a: finetune"]}, "no pretrained weights"),
        ({"rows": ["a: per-class=1,2"]}, "a row for each"),
        ({"baseline": "plian"}, "Did you mean 'plain'"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(UsageError, match=message):
        plan_comparison(source(), None, RESNET, **arguments)


def test_runs_go_seed_by_seed_and_one_that_arms_share_is_trained_once(tmp_path):
    arms = ["../a: epochs=2", "b: epochs=2,3"]
    jobs = plan_comparison(source(), None, RESNET, arms=arms, seeds=2).schedule(tmp_path).values()
    assert [(job.config.train.seed, job.config.train.epochs) for job in jobs] == [
        *((0, 2), (0, 3), (1, 2), (1, 3)),
    ]
    assert {job.folder.parent.parent for job in jobs} == {tmp_path / "runs"}


def test_a_saved_plan_gives_the_same_runs_and_a_bad_one_is_refused(tmp_path):
    study = plan_comparison(source(), None, RESNET, rows=["clean", "noisy: label-noise=pair:0.2"])
    study.save(tmp_path)
    assert load_study(tmp_path).schedule(tmp_path) == study.schedule(tmp_path)

    path = tmp_path / "study.json"
    text = path.read_text()
    for damaged, message in [
        (text.replace('"format": 1', '"format": 2'), "study format 2"),
        (text[:100], "is damaged"),
        (text.replace('"seeds": [', '"seeds": ["../0",'), "is damaged"),
        ("[]", "is damaged"),
    ]:
        path.write_text(damaged)
        with pytest.raises(UsageError, match=message):
            load_study(tmp_path)
