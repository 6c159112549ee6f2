import tomllib
from dataclasses import asdict

import numpy as np
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from lowkey.config.recipes import KNOWN_CROPS, choose_config
from lowkey.config.schema import Config
from lowkey.config.settings import (
    apply_settings,
    flatten,
    from_sections,
    read_recipe,
    recipe_names,
    to_settings,
)
from lowkey.data.sources import open_source
from lowkey.errors import InapplicableError, UsageError
from lowkey.models.pretrained import pretrained_input
from lowkey.models.registry import check_model_name


def source(size):
    return open_source((np.zeros((4, size, size, 3), np.uint8), [0, 1, 0, 1]))


def test_flags_keys_and_text_give_the_same_settings():
    typed = {"train.epochs": 3, "optimizer.weight_decay": 5e-4, "augment.flip": "off"}
    spelled = {"epochs": "3", "set": ["optimizer.weight-decay = 5e-4"], "no-flip": True}
    assert to_settings(spelled) == to_settings({"set": typed}) == typed
    assert to_settings({"optimizer.milestones": "[0.3, 0.6]"})["optimizer.milestones"] == (0.3, 0.6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"train.epoch": 3}, "Did you mean 'train.epochs'"),
        ({"train.momentum": 0.5}, "optimizer.momentum"),
        ({"epochs": 0}, "whole number from 1"),
        ({"epochs": 2.5}, "whole number"),
        ({"epochs": True}, "whole number"),
        ({"output_decay": "nan"}, "a number from 0 up, or 'auto'"),
        ({"per_class": 10**30}, "from 0 to 1,000,000,000"),
        ({"optimizer.learning_rate": 1e300}, "from 0 to 1e"),
        ({"output_decay": -1}, "a number from 0 up"),
        ({"optimizer.name": "adam"}, "'adamw'"),
        ({"set": ["train.epochs"]}, "has no value"),
    ],
)
def test_a_bad_setting_is_named(flags, message):
    with pytest.raises(UsageError, match=message):
        to_settings(flags)


@given(
    st.sampled_from(list(flatten(Config()))),
    st.text(max_size=8) | st.integers() | st.floats() | st.booleans() | st.lists(st.floats(0, 1)),
)
def test_any_value_is_refused_or_survives_a_config_file(key, value):
    try:
        config = apply_settings(Config(), {key: value})
    except UsageError as error:
        assert key in str(error)
    else:
        stored = tomllib.loads(tomli_w.dumps(asdict(config)))
        assert apply_settings(Config(), from_sections(stored)) == config


def test_the_photo_recipes_crop_is_timms():
    name = read_recipe("photos")["model.name"]
    assert {name: pretrained_input(name)[1]} == KNOWN_CROPS


@pytest.mark.parametrize("name", recipe_names())
def test_every_recipe_plans(name):
    check_model_name(read_recipe(name)["model.name"])
    assert choose_config(source(32), name, {}).model.name == read_recipe(name)["model.name"]


@pytest.mark.parametrize(
    ("size", "flags", "expected"),
    [
        (64, {}, ("scratch", "muon", 0)),
        (65, {}, ("head", "sgd", 168)),
        (200, {"image_size": 48}, ("scratch", "muon", 48)),
        (200, {"finetune": True}, ("finetune", "adamw", 168)),
        (200, {"model": "resnet20"}, ("scratch", "sgd", 64)),
        (32, {"model": "timm/resnet18"}, ("head", "sgd", 224)),
    ],
)
def test_the_recipe_follows_the_images_and_the_model(size, flags, expected):
    config = choose_config(source(size), None, flags)
    assert (config.model.mode, config.optimizer.name, config.data.image_size) == expected


def test_a_small_set_gets_more_epochs_unless_they_are_given():
    data = open_source((np.zeros((6000, 4, 4), np.uint8), np.arange(6000) % 10))
    flags = [{}, {"per_class": 128}, {"per_class": 1}, {"per_class": 1, "epochs": 2}]
    assert [choose_config(data, None, each).train.epochs for each in flags] == [8, 30, 60, 2]


def test_flags_override_a_file_which_overrides_the_recipe(tmp_path):
    file = tmp_path / "mine.toml"
    file.write_text("[train]\r\nepochs = 3\r\nseed = 4\r\n", encoding="utf-8-sig")
    config = choose_config(source(32), file, {"seed": 5})
    assert (config.train.epochs, config.train.seed, config.optimizer.name) == (3, 5, "muon")


def test_a_files_setting_that_cannot_act_is_refused(tmp_path):
    file = tmp_path / "mine.toml"
    file.write_text("[train]\nepochs = 20\n")
    with pytest.raises(InapplicableError, match=r"train\.epochs=20 cannot act"):
        choose_config(source(100), file, {})

    head = choose_config(source(100), None, {})
    file.write_text(tomli_w.dumps(asdict(head)))
    assert choose_config(source(100), file, {}) == head
    file.write_text(tomli_w.dumps(asdict(apply_settings(head, {"augment.cutout": 4}))))
    with pytest.raises(InapplicableError, match=r"augment\.cutout=4 cannot act"):
        choose_config(source(100), file, {})


@pytest.mark.parametrize(
    ("size", "flags", "reason"),
    [
        (100, {"depth": "fixed"}, "frozen backbone"),
        (100, {"epochs": 3}, "frozen backbone"),
        (32, {"model": "vgg19-bn", "depth": "fixed"}, "no residual blocks"),
        (32, {"model": "resnet20", "finetune": True}, "no pretrained weights"),
        (32, {"optimizer.weight_decay": "tune"}, "Only a head"),
    ],
)
def test_a_flag_that_cannot_act_is_refused(size, flags, reason):
    with pytest.raises(InapplicableError, match=reason):
        choose_config(source(size), None, flags)
