import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow
SETTINGS = ["default", "find-unused", "bucket-view", "static", "reentrant", "non-reentrant"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    script = Path(__file__).with_name("two_ranks.py")
    processes = [subprocess.Popen([sys.executable, script, rank, folder]) for rank in "01"]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in "01"]


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("mode", ["batch", "sample"])
def test_ranks_skip_alike_and_learn_the_same_under_every_setting(ranks, setting, mode):
    first, second = (rank[setting, mode] for rank in ranks)
    assert first["alive"] == second["alive"] and not first["alive"][0][-1]
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    if mode == "batch":
        assert first["moved"] == first["alive"]
    else:  # the smaller batch at times keeps no sample where the larger keeps some
        small, large = (torch.tensor(rank["shares"]) for rank in (first, second))
        assert ((small == 0) & (large > 0)).any()
        assert ((large == 0) & torch.tensor(first["alive"])).any()  # and at times neither keeps any
        assert first["moved"] == (large > 0).tolist()
    if mode == "batch" and setting != "static":
        torch.testing.assert_close(first["weights"], ranks[0]["find-unused", mode]["weights"])


def test_different_seeds_stop_at_the_first_step(ranks):
    assert all("same seed" in rank["seeds"] for rank in ranks)
