import itertools

import pytest

from lowkey.config.recipes import choose_config
from lowkey.data.sources import open_source
from lowkey.training.inputs import Inputs
from lowkey.training.run import train_run


@pytest.fixture
def train(shapes, tmp_path):
    """Trains a tiny network without the report, and returns the `Run`."""
    numbers = itertools.count()

    def run(out=None, data=shapes, **flags):
        source = open_source(data)
        config = choose_config(
            source, None, {"model": "resnet8", "epochs": 2, "batch_size": 32, **flags}
        )
        return train_run(config, out or tmp_path / f"run-{next(numbers)}", Inputs(source))

    return run
