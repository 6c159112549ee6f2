from contextlib import contextmanager
from functools import partial

import pytest
import torch

import lowkey


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "surroundings",
    [partial(torch.autocast, "cpu"), partial(default_dtype, torch.float64)],
    ids=["autocast", "float64"],
)
def test_the_callers_precision_changes_nothing(surroundings, shapes, tmp_path):
    def answers(name):
        flags = {"model": "resnet8", "epochs": 1, "batch_size": 32, "device": "cpu"}
        run = lowkey.load(lowkey.train(shapes, out=tmp_path / name, **flags).path, "cpu")
        images = shapes["test"][0]
        scores = run.evaluate(shapes)
        return run.predict(images).tolist(), run.unfamiliarity(images).tolist(), scores

    with surroundings():
        within = answers("within")
    assert within == answers("plain")
