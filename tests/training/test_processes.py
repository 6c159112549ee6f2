"""Real kills, and real pairs of processes."""

import os
import random
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from lowkey.runs.folder import Run

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("LOWKEY_KILLS", "5"))
EVERYTHING = [
    *("--model", "resnet14", "--batch-size", "16", "--depth", "half-to-full"),
    *("--label-noise", "symmetric:0.2", "--set", "augment.mixup=0.5"),
]


def start(*arguments, processes=1, program=("-m", "lowkey")):
    launcher = []
    if processes > 1:
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return subprocess.Popen(
        [sys.executable, *launcher, *map(str, [*program, *arguments])],
        env={**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    return output


def wait_for_line(process, text):
    lines = []
    for line in process.stdout:
        if text in line:
            return
        lines.append(line)
    pytest.fail("".join(lines))


def weights(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def test_kills_at_random_moments_change_nothing(shapes_folder, tmp_path):
    flags = [shapes_folder, *EVERYTHING, "--epochs", 4 * KILLS]
    whole = start("train", *flags, "--out", tmp_path / "whole")
    # With a checkpoint at every step, most kills land in the middle of one.
    always = ["--set", "train.checkpoint_seconds=0"]
    process = start("train", *flags, *always, "--out", tmp_path / "killed")
    moments = random.Random(0)
    for _ in range(KILLS):
        wait_for_line(process, "Epoch")
        time.sleep(moments.uniform(0, 0.15))
        process.kill()
        process.communicate()
        assert not Run(tmp_path / "killed").finished
        process = start("resume", tmp_path / "killed")
    finish(process), finish(whole)
    torch.testing.assert_close(
        weights(tmp_path / "killed"), weights(tmp_path / "whole"), rtol=0, atol=0
    )
    assert not list((tmp_path / "killed").glob(".*.partial"))


def test_two_processes_learn_what_one_does(shapes_folder, tmp_path):
    """A transformer, since each process has BatchNorm statistics of its own."""
    backbone = timm.create_model("test_vit", img_size=32, num_classes=0)
    safetensors.torch.save_file(backbone.state_dict(), tmp_path / "vit.safetensors")
    settings = [f"model.weights={tmp_path / 'vit.safetensors'}", "train.precision=float32"]
    settings += ["augment.crop=off", "optimizer.name=sgd", "optimizer.learning_rate=0.01"]
    settings += ["train.track_test=true", "loss.level=batch-mean"]
    flags = [shapes_folder, "--model", "timm/test_vit", "--finetune", "--image-size", 32]
    flags += ["--no-flip", "--depth", "fixed", "--epochs", 2, "--batch-size", 27]
    flags += [part for setting in settings for part in ("--set", setting)]
    finish(start("train", *flags, "--out", tmp_path / "one"))
    output = finish(start("train", *flags, "--out", tmp_path / "two", processes=2))
    assert output.count("Run: ") == output.count("Epoch 2/2") == 1
    assert "Warning" not in output

    one, two = weights(tmp_path / "one"), weights(tmp_path / "two")
    assert not torch.allclose(one["backbone.norm.bias"], backbone.norm.bias, atol=1e-4)
    torch.testing.assert_close(two, one, atol=1e-5, rtol=1e-4)
    for alone, shared in zip(*(Run(tmp_path / n).metrics for n in ("one", "two")), strict=True):
        assert shared["test"]["count"] == 30 and shared["depth"] == alone["depth"]
        for split in ("train", "val", "test"):
            assert shared[split] == pytest.approx(alone[split], abs=1e-4)


def test_two_processes_resist_wrong_labels_together(tmp_path):
    images, labels = np.random.default_rng(0).integers(0, 140, (900, 6, 6, 3)), np.arange(900) % 3
    images[np.arange(900), :, :, labels] += 100
    np.savez(tmp_path / "data.npz", x=images.astype(np.uint8), y=labels)
    flags = [tmp_path / "data.npz", "--model", "quicknet8", "--epochs", 6]
    flags += ["--label-noise", "symmetric:0.3", "--set", "augment.mixup=0.1"]
    output = finish(start("train", *flags, "--out", tmp_path / "run", processes=2))
    assert output.count("trusts them less") == 1
    assert Run(tmp_path / "run").metrics[-1]["resisted_noise"] == pytest.approx(0.3, abs=0.1)


SCRIPT = """
import os, sys, numpy as np, lowkey

rank, out = int(os.environ["RANK"]), sys.argv[1]
images, labels = np.random.default_rng(0).integers(0, 255, (20, 8, 8), np.uint8), np.arange(20) % 2
for shift, folder in [(0, "a"), (0, "a"), (rank, "b")]:
    data = images + shift, labels
    try:
        classifier = lowkey.train(data, out=f"{out}/{folder}", model="quicknet8", epochs=1)
        print(f"trained on {classifier.summary['train_images']}", flush=True)
    except lowkey.UsageError as error:
        print(error, flush=True)
"""


def test_from_python_every_process_gets_the_classifier_or_the_refusal(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    output = finish(start(tmp_path, processes=2, program=[tmp_path / "script.py"]))
    for outcome in ("trained on 18", "never overwrites", "copies of the data differ"):
        assert output.count(outcome) == 2, output


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("processes", [1, 2])
def test_sigterm_saves_and_the_run_resumes(shapes_folder, tmp_path, processes):
    flags = [shapes_folder, *EVERYTHING, "--epochs", 12]
    finish(start("train", *flags, "--out", tmp_path / "whole", processes=processes))
    process = start("train", *flags, "--out", tmp_path / "cut", processes=processes)
    wait_for_line(process, "Epoch")
    process.send_signal(signal.SIGTERM)
    assert f"lowkey resume {tmp_path / 'cut'}" in process.communicate(timeout=60)[0]
    assert "Resuming at step" in finish(start("resume", tmp_path / "cut", processes=processes))
    torch.testing.assert_close(
        weights(tmp_path / "cut"), weights(tmp_path / "whole"), rtol=0, atol=0
    )


THREADS_AT_EXIT = """
import atexit, pathlib, sys
import lowkey

def report():
    names = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    print(f"gloo threads: {sum('gloo' in name for name in names)}.")

atexit.register(report)
lowkey.train(sys.argv[1], out=sys.argv[2], model="resnet8", depth="fixed", epochs=1)
report()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names from /proc")
def test_no_thread_of_the_group_lives_into_shutdown(shapes_folder, tmp_path):
    (script := tmp_path / "script.py").write_text(THREADS_AT_EXIT)
    output = finish(start(shapes_folder, tmp_path / "run", processes=2, program=[script]))
    assert output.count("gloo threads: ") == 4 and output.count("gloo threads: 0.") == 2, output
