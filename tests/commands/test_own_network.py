import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import lowkey
from lowkey import api
from lowkey.accelerate.memory import WIDEST_VALUES, images_that_fit
from lowkey.runs.folder import Run
from lowkey.studies import execution

QUICK = {"epochs": 6, "batch_size": 32, "device": "cpu"}
MODULE = """
from torch import nn
def build(classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 12 * 12, classes))
"""


class Net(nn.Module):
    """As people write one, with biases and a `view` that needs the plain layout."""

    def __init__(self, classes, width=6, channels=3):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(channels, width, 3, 2), nn.BatchNorm2d(width), nn.ReLU()
        )
        self.block = lowkey.Residual(nn.Conv2d(width, width, 1))
        self.out = nn.LazyLinear(classes)

    def forward(self, x):
        return self.out(self.block(self.stem(x)).view(len(x), -1))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for module in (api, execution):
        monkeypatch.setattr(module, "write_report", lambda paths: paths[0] / "report.html")


def test_it_trains_with_both_methods_and_opens_only_with_its_factory(shapes, command):
    run = lowkey.train(shapes, model=Net, depth="half-to-fixed", output_decay=0.1, **QUICK)
    assert run.summary["test"]["accuracy"] > 0.9 and run.summary["depth"]["blocks"] == 1
    with pytest.raises(lowkey.UsageError, match="imports no code"):
        lowkey.load(run.path)
    with pytest.raises(lowkey.UsageError, match="not the network of this run"):
        lowkey.load(run.path, model=lambda classes: Net(classes, 7))

    plain = Net(3).eval()
    plain.load_state_dict(load_file(run.path / "model.safetensors"))
    images = torch.from_numpy(shapes["test"][0]).permute(0, 3, 1, 2)
    expected = run.calibrated(plain(run.normalize(images).contiguous())).softmax(1)
    torch.testing.assert_close(lowkey.load(run.path, model=Net).predict(images), expected)
    command("report", run.path, status=0)
    assert run.summary["model"] in (run.path / "report.html").read_text("utf-8")


def test_it_resumes_exactly_and_only_as_the_same_network(shapes):
    def fail(row):
        if row["epoch"] == 2:
            raise ConnectionResetError("the tracker is down")

    whole, rows = lowkey.train(shapes, model=Net, **QUICK), []
    with pytest.raises(ConnectionResetError):
        lowkey.train(shapes, model=Net, out="cut", on_epoch=fail, **QUICK)
    with pytest.raises(lowkey.UsageError, match="network has changed"):
        lowkey.resume("cut", shapes, model=lambda classes: Net(classes, 7))
    resumed = lowkey.resume("cut", shapes, model=lambda n: Net(n), on_epoch=rows.append)
    assert rows == Run("cut").metrics[2:]
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)


class Odd(nn.Module):
    """What works in a plain loop, and is easily broken by a shortcut."""

    def __init__(self, classes):
        super().__init__()
        self.out, self.unused = nn.Linear(8, classes), nn.Linear(8, classes)
        self.stem = nn.Sequential(nn.utils.spectral_norm(nn.Conv2d(3, 8, 3)), nn.BatchNorm2d(8))
        self.register_buffer("mask", torch.full((2,), -torch.inf))
        self.mix = nn.Conv2d(8, 8, 3, padding=1)
        self.optional = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        y = self.stem[0](x)
        y = self.mix(y + self.stem[1](y)) / self.mix.weight.view(8, -1).norm()
        self.features = y = y.relu().mean((2, 3))
        for layer in self.optional:
            y = y + layer(y) if not self.training or torch.rand(()) < 0.5 else y
        return self.out(y.squeeze())


def test_predictions_are_the_networks_own_whatever_it_does(shapes):
    images, labels = shapes["train"]
    first = lowkey.train((images[labels < 2], labels[labels < 2]), model=Odd, **QUICK)
    run = lowkey.train(shapes, model=Odd, init=first.path, **QUICK)
    assert torch.equal(run.model.unused.weight[:2], first.model.unused.weight)
    logits = run.model(run.normalize(torch.from_numpy(images[:4]).permute(0, 3, 1, 2)))
    torch.testing.assert_close(run.predict(images[:4]), run.calibrated(logits).softmax(1))
    torch.testing.assert_close(run.predict(images[0]), run.predict(images[:4])[:1])
    assert images_that_fit(run.model, torch.zeros(1, 3, 12, 12)) == WIDEST_VALUES // 800


@pytest.mark.slow
def test_a_script_without_a_guard_can_spread_a_study(shapes_folder, tmp_path):
    call = f"{str(shapes_folder)!r}, model='resnet8', epochs=1, arm='a', seeds=2, jobs=2"
    (tmp_path / "script.py").write_text(f"import lowkey\nassert lowkey.compare({call}).succeeded")
    subprocess.run([sys.executable, "script.py"], check=True)


def test_the_first_convolution_decides_between_grey_and_colour(shapes):
    assert lowkey.train(shapes, model=lambda n: Net(n, channels=1), **QUICK).view.channels == 1


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (nn.Linear(1, 1), "function that builds"),
        (lambda classes: None, "not a torch.nn.Module"),
        (lambda classes: Net(classes + 1), r"shape \(images, 3\)"),
        (lambda classes: nn.Sequential(nn.Flatten(), nn.Linear(5, classes)), "--image-size"),
        ("no_such_module:build", "Cannot import"),
    ],
)
def test_a_factory_that_cannot_work_is_refused(shapes, tmp_path, model, cause):
    with pytest.raises(lowkey.UsageError, match=cause):
        lowkey.train(shapes, model=model, out="run", **QUICK)
    assert not (tmp_path / "run").exists()


def test_the_commands_import_only_what_the_user_names(shapes_folder, tmp_path, command):
    (tmp_path / "my_nets.py").write_text(MODULE)
    named = ["--model", "my_nets:build"]
    command("train", shapes_folder, *named, "--epochs", 2, "--out", "run", status=0)
    del sys.modules["my_nets"]
    uses = [["predict", "run", shapes_folder], ["evaluate", "run", shapes_folder]]
    uses += [["export", "run", "--format", "safetensors"]]
    uses += [["train", shapes_folder, "--recipe", "run/config.toml"]]
    uses += [["train", shapes_folder, "--init", "run"]]
    for arguments in uses:
        assert "--model" in command(*arguments, status=2).stderr
    assert "my_nets" not in sys.modules
    for arguments in uses:
        command(*arguments, *named, status=0)
    del sys.modules["my_nets"]


@pytest.mark.slow
def test_it_exports_to_onnx(shapes, tmp_path):
    import onnxruntime

    from lowkey.runs.export import export_model

    run, images = lowkey.train(shapes, model=Net, **QUICK), shapes["test"][0]
    export_model(run, "onnx", tmp_path / "net.onnx")
    answers = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"pixels": images})
    np.testing.assert_allclose(answers[0], run.predict(images), atol=1e-4)


def test_a_study_in_python_on_data_in_memory(shapes, tmp_path, command):
    shared = Net(3)  # every run must start from it, and none from another run's weights
    shared(torch.zeros(2, 3, 12, 12))
    flags = {"vary": "output-decay=off,1e-30", "out": "study", **QUICK, "epochs": 1}
    study = lowkey.compare(shapes, model=lambda classes: shared, seeds=1, jobs=2, **flags)
    assert study.succeeded and study.results == json.loads(
        (study.path / "results.json").read_bytes()
    )
    first, second = (
        load_file(study.path / arm["runs"][0] / "model.safetensors")
        for arm in study.results["arms"]
    )
    torch.testing.assert_close(first, second)

    assert "in memory" in command("resume", "study", status=2).stderr
    with pytest.raises(lowkey.UsageError, match="network has changed"):
        lowkey.compare(shapes, model=lambda classes: Net(classes, 7), seeds=2, **flags)
    longer = lowkey.compare(shapes, model=lambda classes: shared, seeds=2, **flags)
    assert [arm["seeds"] for arm in longer.results["arms"]] == [[0, 1]] * 2
