import numpy as np
import pytest
import torch

import lowkey
from lowkey.config.settings import stored_config
from lowkey.errors import UsageError

STILL = {"optimizer.learning_rate": 0, "epochs": 1}


def part(split, classes, count=None, names=("b", "c", "a")):
    images, labels = (array[:count] for array in split)
    kept = np.isin(labels, classes)
    return images[kept], np.array(names)[labels[kept]]


def test_it_starts_from_the_weights_and_settings_of_the_run(train):
    first = train(model="quicknet8", **{"augment.cutout": 2})
    later = train(model=None, init=first.path, **STILL)
    assert stored_config(later).augment.cutout == 2
    for old, new in zip(
        *(lowkey.load(run.path).model.parameters() for run in (first, later)), strict=True
    ):
        assert torch.equal(old, new)


def test_classes_keep_their_rows_by_name_and_a_new_one_is_learned(train, shapes):
    first = train(data=part(shapes["train"], [0, 1]), epochs=6)
    more = {split: part(shapes[split], [0, 1, 2]) for split in shapes}
    still = lowkey.load(train(data=more, init=first.path, **STILL).path)
    assert still.classes == ["a", "b", "c"]
    old = lowkey.load(first.path).model.classifier
    assert torch.equal(still.model.classifier.weight[1:], old.weight)
    assert train(data=more, init=first.path, epochs=6).summary["test"]["accuracy"] > 0.9


def test_no_image_that_an_earlier_run_trained_on_is_held_out(train, shapes):
    """Also two runs on, and after a run that did not have those images."""
    everything = part(shapes["train"], [0, 1, 2])
    first = train(data=tuple(array[:90] for array in everything))
    second = train(data=tuple(array[90:] for array in everything), init=first.path)
    third = train(data=everything, init=second.path, seed=5, **{"data.validation": 0.3})
    held_out = [
        [int(name[5:-1]) for name in run.predictions("val").names] for run in (first, second, third)
    ]
    assert sorted(held_out[2]) == sorted([*held_out[0], *(90 + row for row in held_out[1])])


def test_a_test_split_that_the_earlier_run_trained_on_is_warned_of(train, shapes):
    first = train(**{"data.validation": 0})
    later = train(data={"train": shapes["test"], "test": shapes["train"]}, init=first.path)
    leaks = [each["message"] for each in later.summary["warnings"] if each["code"] == "leak"]
    assert len(leaks) == 1 and "150 of the test images" in leaks[0]


@pytest.mark.parametrize("flags", [{"model": "resnet14"}, {"image_size": 16}, {"finetune": True}])
def test_another_network_is_refused(train, flags):
    with pytest.raises(UsageError, match="--init keeps"):
        train(init=train().path, **flags)


def test_each_epoch_goes_to_tensorboard(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train(tensorboard=True, epochs=3)
    events = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in events] == [1, 2, 3]
    assert [e.value for e in events] == pytest.approx([row["train"]["loss"] for row in run.metrics])
