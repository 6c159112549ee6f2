"""Real processes, real signals and a real Ray instance."""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress

import pytest

from lowkey.config.schema import Config
from lowkey.config.settings import apply_settings
from lowkey.runs.folder import Run
from lowkey.studies.plan import Job
from lowkey.studies.processes import train_in_processes
from lowkey.studies.workers import Slot

pytestmark = pytest.mark.slow
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

KILLS = int(os.environ.get("LOWKEY_KILLS", "2"))
STUDY = [
    *("--model", "resnet8", "--epochs", "8", "--batch-size", "8", "--device", "cpu"),
    *("--seeds", "2", "--label-noise", "pair:0.1", "--set", "augment.mixup=0.5"),
    *("--set", "train.checkpoint_seconds=0.1", "--arm", "plain", "--arm", "deep: depth=fixed"),
]
RAY_HEAD = """
import sys, ray
from ray._private.node import Node
Node.start_api_server = lambda *_, **__: None  # even with no dashboard, it probes cloud metadata
context = ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False,
                   object_store_memory=80 * 2**20, _temp_dir=sys.argv[1])
print(context.address_info["address"], flush=True)
sys.stdin.read()
"""


@pytest.fixture
def start(monkeypatch):
    """Start the command in a process group of its own, as a terminal does."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    processes = []

    def call(*arguments):
        command = [sys.executable, "-m", "lowkey", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(subprocess.Popen(command, start_new_session=True, **pipes))
        return processes[-1]

    yield call
    for process in processes:
        if not process.stdout.closed:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(process, status=0):
    """Its output. That ends only when every worker, which shares the pipe, has ended too."""
    output = process.communicate(timeout=300)[0]
    assert process.returncode == status, output
    assert "Traceback" not in output
    return output


def wait_for_training(process, folder):
    since = time.time()
    while process.poll() is None:
        with suppress(FileNotFoundError):
            if any(p.stat().st_mtime > since for p in folder.glob("runs/*/*/checkpoint.pt")):
                return
        time.sleep(0.02)


def weights(folder):
    files = folder.glob("runs/*/*/model.safetensors")
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, make_data):
    """The data, and the weights of the study trained in one process."""
    folder = tmp_path_factory.mktemp("undisturbed")
    data = make_data(folder / "shades.npz")
    command = [sys.executable, "-m", "lowkey", "compare", data, *STUDY, "--out", folder / "s"]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert len(weights(folder / "s")) == 4
    assert "Test accuracy" in (folder / "s/report.html").read_text("utf-8")
    return data, weights(folder / "s")


@needs_posix
def test_a_killed_study_resumes_to_the_same_weights(undisturbed, start, tmp_path):
    (data, expected), rng = undisturbed, random.Random(0)
    folder, kills = tmp_path / "0", 0
    while True:
        is_new = not folder.exists()
        process = start(*(["compare", data, *STUDY, "--out"] if is_new else ["resume"]), folder)
        if kills < KILLS:
            wait_for_training(process, folder)
            time.sleep(rng.uniform(0, 0.7))
            process.kill()
        output = process.communicate()[0]
        if process.returncode == -signal.SIGKILL:
            kills += 1
            continue
        assert process.returncode == 0, output
        assert weights(folder) == expected
        if kills == KILLS:
            break
        folder = tmp_path / f"after-{kills}"


@needs_posix
def test_parallel_workers_stop_with_their_study_and_end_the_same(
    undisturbed, start, lowkey, tmp_path
):
    (data, expected), folder = undisturbed, tmp_path / "s"
    process = start("compare", data, *STUDY, "--out", folder, "--jobs", 2)
    wait_for_training(process, folder)
    os.killpg(process.pid, signal.SIGSTOP)  # so that it still holds the folder
    assert "Another process" in lowkey("resume", folder, status=2).stderr
    os.killpg(process.pid, signal.SIGCONT)
    os.killpg(process.pid, signal.SIGINT)
    assert finish(process, 130).strip().endswith(f"lowkey resume {folder}")

    for number, status in ((signal.SIGTERM, 130), (signal.SIGKILL, -signal.SIGKILL)):
        process = start("resume", folder)
        wait_for_training(process, folder)
        process.send_signal(number)  # to the study alone, not to its workers
        finish(process, status)
    assert len(weights(folder)) < 4

    assert "runs shared a processor" in finish(start("resume", folder))
    assert weights(folder) == expected


class Fatal:
    """Ends the process that receives it."""

    def __reduce__(self):
        return os._exit, (9,)


def test_a_worker_that_dies_costs_one_run(data, tmp_path):
    settings = {"data.source": data, "model": "resnet8", "epochs": 1}
    jobs = [
        Job("fatal", Fatal(), tmp_path / "a"),
        Job("sound", apply_settings(Config(), settings), tmp_path / "b"),
    ]
    (_, first), (_, second) = train_in_processes(jobs, [Slot("cpu", 1, False)], {})
    assert "died with status 9" in first.reason
    assert second is None
    assert Run(tmp_path / "b").finished


def test_a_worker_saves_when_its_study_stops(data, tmp_path):
    def job(name, epochs):
        settings = {"data.source": data, "model": "resnet8", "epochs": epochs}
        return Job(name, apply_settings(Config(), settings), tmp_path / name)

    outcomes = train_in_processes(
        [job("short", 1), job("long", 10**4)], [Slot("cpu", 1, True)] * 2, {}
    )
    checkpoint = tmp_path / "long" / "checkpoint.pt"
    with closing(outcomes):
        finished, failure = next(outcomes)
        assert finished.label == "short" and failure is None
        deadline = time.monotonic() + 120
        while not checkpoint.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        checkpoint.unlink()
    assert checkpoint.exists() and not Run(tmp_path / "long").finished


@pytest.fixture
def ray_address(monkeypatch, tmp_path):
    """A Ray instance on the loopback interface, which contacts nothing else."""
    pytest.importorskip("ray")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system: loopback only
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # a known cloud is not probed for
    with tempfile.TemporaryDirectory() as short:  # the paths of Ray's sockets must be short
        command = [sys.executable, "-c", RAY_HEAD, short]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as head:
            address = head.stdout.readline().decode().strip()
            assert address.startswith("127.0.0.1:")
            yield address
            head.communicate()


@needs_posix
def test_ray_stops_on_request_and_trains_the_same_weights(
    undisturbed, ray_address, start, tmp_path
):
    (data, expected), folder = undisturbed, tmp_path / "s"
    command = ["compare", data, *STUDY, "--out", folder, "--ray", ray_address, "--jobs", 2]
    process = start(*command)
    wait_for_training(process, folder)
    process.terminate()
    assert "lowkey resume" in finish(process, 130)
    assert len(weights(folder)) < 4

    finish(start(*command))
    assert weights(folder) == expected
    assert not list(folder.glob(".ray-*"))
    assert json.loads((folder / "results.json").read_bytes())["arms"][1]["seeds"] == [0, 1]
