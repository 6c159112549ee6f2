import itertools

import pytest

from lowkey.data.sources import open_source
from lowkey.training.planning import plan
from lowkey.training.run import train_run
from lowkey.training.workbench import Workbench


@pytest.fixture
def train(shapes, tmp_path):
    """Trains a tiny network without the report, and returns the `Run`."""
    numbers = itertools.count()

    def run(out=None, data=shapes, **flags):
        source = open_source(data)
        config = plan(source, None, {"model": "resnet8", "epochs": 2, "batch_size": 32, **flags})
        return train_run(config, out or tmp_path / f"run-{next(numbers)}", Workbench(source))

    return run
