"""What a user can do on a GPU, on its stand-in. `test_second_device.py` starts these.

To run some alone, name this file to pytest, and no other.
"""

import json
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from PIL import Image
from torch import nn
from torch.optim import SGD, AdamW

import lowkey
from lowkey import diagnostics
from lowkey.data import loading
from lowkey.errors import Interrupted
from lowkey.papers.observe import observe
from lowkey.runs.export import export_model
from lowkey.runs.folder import Run
from lowkey.studies.workers import Slot

from .second_device import DEVICE, refusals

NOISY = {"model": "quicknet8", "label_noise": "symmetric:0.3", "epochs": 5, "batch_size": 180}
GROWING = {"depth": "half-to-full"}
TIMM = {"model.mode": "scratch", "image_size": 32, "epochs": 1}

# A block whose trial passes fail is only warned of.
pytestmark = pytest.mark.filterwarnings("error:.*cannot be skipped exactly")


@pytest.fixture(autouse=True)
def nothing_refused():
    refusals.clear()
    yield
    assert not refusals


def tinted(count, side):
    """Noisy pictures of three classes, each brighter in its own channel."""
    images = np.random.default_rng(count).integers(0, 140, (count, side, side, 3), dtype=np.uint8)
    labels = np.arange(count) % 3
    images[np.arange(count), :, :, labels] += 60
    return images, labels


FEW = {"train": tinted(61, 8), "test": tinted(12, 8)}
MANY = {"train": tinted(600, 6), "test": tinted(30, 6)}  # enough to show their noise
PHOTOS = {"train": tinted(210, 32), "test": tinted(12, 32)}


@pytest.fixture
def train(tmp_path, monkeypatch):
    """The device is left to lowkey, as it would be by a user."""
    monkeypatch.setattr("lowkey.api.write_report", lambda folders: None)  # which takes the longest

    def run(name="run", data=FEW, **flags):
        usual = {"model": "resnet8", "epochs": 2, "batch_size": 32, "train.precision": "float32"}
        classifier = lowkey.train(data, out=tmp_path / name, **usual | flags)
        assert classifier.device.type == flags.get("device", DEVICE.type)
        return classifier

    return run


@pytest.fixture
def train_vit(train, vit_weights):
    flags = {"model": "timm/test_vit", "image_size": 32, "model.weights": vit_weights}
    return partial(train, data=PHOTOS, epochs=None, batch_size=None, **flags)


def assert_same_weights(this, that, tolerance=0.0):
    both = (safetensors.torch.load_file(run.path / "model.safetensors") for run in (this, that))
    torch.testing.assert_close(*both, atol=tolerance, rtol=tolerance)


def was_taught(classifier):
    return "resisted_noise" in Run(classifier.path).metrics[-1]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda here, there: there + here,
        lambda here, there: torch.cat([there, here]),
        lambda here, there: torch.stack([there[0], here[0]]),
        lambda here, there: here.sum().add_(there[0]),
        lambda here, there: here[there],
        lambda here, there: there.index_select(0, here),
        lambda here, there: there.__setitem__(here, here),
        lambda here, there: there.numpy(),
        lambda here, there: np.asarray(there),
        lambda here, there: torch.rand(2, device=DEVICE, generator=torch.Generator()),
        lambda here, there: nn.Conv2d(1, 1, 1).to(DEVICE)(torch.ones(1, 1, 2, 2)),
    ],
)
def test_the_stand_in_refuses_what_cuda_refuses(mistake):
    with pytest.raises((RuntimeError, TypeError), match=r"CPU|cpu"):
        mistake(torch.arange(2), torch.arange(2, device=DEVICE))
    refusals.clear()


def test_the_stand_in_allows_what_cuda_allows():
    here, there = torch.tensor([1, 0]), torch.tensor([3, 5], device=DEVICE)
    assert (there[here] * here.sum()).tolist() == here.clone().copy_(there.flip(0)).tolist()


@pytest.mark.parametrize(
    "flags",
    [
        {"train.select": "best", "train.track_test": True, "tensorboard": True},
        {"model": "quicknet8", "augment.cutout": 3, "augment.mixup": 0.5},
        {"optimizer.name": "adamw", "loss.level": "epoch-mean", "data.validation": 0},
        {"output_decay": "tune", "loss.penalty": "kl", "loss.confidence_penalty": 0.1},
        {"augment.policy": "autoaugment", "augment.quarter_turns": True},
        {"augment.policy": "fast-autoaugment", "augment.vertical_flip": True},
        {"augment.crop": "resized", "augment.color_jitter": 0.4, "augment.lighting": 0.1},
        {"depth": "fixed", "depth.scaling": "train"},
        {"depth": "fixed", "depth.scaling": "eval", "train.select": "best"},
        {"depth": "fixed", "depth.mode": "sample", "depth.scaling": "train"},
        GROWING | {"depth.mode": "sample", "depth.scaling": "eval"},
        TIMM | GROWING | {"model": "timm/test_resnet"},
        TIMM | GROWING | {"model": "timm/test_byobnet"},
        TIMM | {"model": "timm/test_nfnet", "depth": "fixed", "depth.mode": "sample"},
    ],
    ids=lambda flags: ",".join(map(str, flags.values())),
)
def test_training_from_scratch_gives_the_cpus_weights(train, flags):
    assert_same_weights(train(**flags), train("cpu", device="cpu", **flags), 1e-3)


@pytest.mark.parametrize("crop", ["padded", "resized"])
def test_images_stream_from_the_cache(train, shapes_folder, monkeypatch, crop):
    flags = {"data": shapes_folder, "epochs": 1, "augment.crop": crop}
    held = train("held", **flags)
    monkeypatch.setattr(loading, "_MEMORY_BYTES", 0)
    assert_same_weights(train(**flags), held)


@pytest.mark.parametrize(("first", "then"), [("auto", "auto"), ("auto", "cpu"), ("cpu", "auto")])
def test_a_taught_run_resumes_on_either_device(train, interrupt_at, tmp_path, first, then):
    first, then = (DEVICE.type if name == "auto" else name for name in (first, then))
    flags = NOISY | GROWING | {"data": MANY, "model": "resnet8", "loss.resist_noise": True}
    flags |= {"loss.level": "epoch-mean", "device": first, "batch_size": 108}
    whole = train("whole", **flags)
    interrupt_at(22)
    with pytest.raises(Interrupted):
        train("cut", **flags)
    resumed = lowkey.resume(tmp_path / "cut", MANY, then)
    assert "resisted_noise" in Run(resumed.path).metrics[-2]
    assert_same_weights(resumed, whole, 0 if first == then else 1e-2)


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_moments_come_back_to_the_device(train, interrupt_at, tmp_path, optimizer):
    flags = {"optimizer.name": optimizer}
    interrupt_at(3)
    with pytest.raises(Interrupted):
        train("cut", **flags)
    assert_same_weights(lowkey.resume(tmp_path / "cut", FEW), train(**flags))


def test_a_run_goes_on_from_another_with_corrections(train, tmp_path):
    first, file = train(data=MANY, **NOISY), tmp_path / "corrections.csv"
    kept = Run(first.path).suspects[0]["path"]
    file.write_text(f"path,action\n{kept},keep\n")
    second = train("second", MANY, init=first.path, corrections=file, **NOISY)
    assert was_taught(first) and was_taught(second)
    assert kept not in {row["path"] for row in Run(second.path).suspects}


def fused(init):
    return lambda *arguments, **options: init(*arguments, **options | {"fused": True})


@pytest.mark.parametrize(
    "flags", [GROWING | {"optimizer.name": "sgd"}, {"depth": "fixed:0.1", "augment.mixup": 0.1}]
)
def test_a_taught_run_is_captured(train, recorded_graphs, monkeypatch, flags):
    # As on CUDA, since only a fused optimizer leaves a learning rate on the device.
    monkeypatch.setattr(SGD, "__init__", fused(SGD.__init__))
    monkeypatch.setattr(AdamW, "__init__", fused(AdamW.__init__))
    flags = NOISY | flags | {"model": "resnet8", "loss.resist_noise": True, "batch_size": 108}
    classifier = train(data=MANY, **flags)
    assert was_taught(classifier) and classifier.summary["step"]["form"] == "captured"


def own_network(classes):
    branch = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4))
    tail = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(4, classes)
    return nn.Sequential(nn.Conv2d(3, 4, 3), lowkey.Residual(branch), *tail)


def test_a_network_of_ones_own(train):
    flags = GROWING | {"model": own_network}
    assert_same_weights(train(**flags), train("cpu", device="cpu", **flags), 1e-3)


@pytest.mark.parametrize("noise", ["off", "symmetric:0.3"])
def test_a_frozen_head(train_vit, noise):
    classifier = train_vit(label_noise=noise)
    assert classifier.summary["test"]["accuracy"] > 0.9
    assert bool(classifier.summary["noise_rate"]) == (noise != "off")
    assert train_vit("next", init=classifier.path).summary["test"]["accuracy"] > 0.9


@pytest.mark.parametrize("mode", ["batch", "sample"])
def test_fine_tuning_with_depth(train_vit, mode):
    flags = {"finetune": True, "epochs": 1, "batch_size": 64, "depth.mode": mode}
    assert train_vit(depth="fixed:0.1", **flags).summary["test"]["accuracy"] > 0.9


@pytest.mark.parametrize("kind", ["scratch", "head"])
def test_a_classifier_answers_as_on_the_cpu(train, train_vit, tmp_path, kind):
    there = train(data=MANY, **NOISY) if kind == "scratch" else train_vit()
    here, (images, labels) = lowkey.load(there.path, "cpu"), tinted(12, there.view.height)
    close = partial(torch.testing.assert_close, atol=1e-3, rtol=1e-3)
    on_device = torch.tensor(images, device=DEVICE), torch.tensor(labels, device=DEVICE)
    for given in (images, on_device[0]):
        close(there.predict(given), here.predict(images))
        close(there.unfamiliarity(given), here.unfamiliarity(images))
    close(*(each.with_priors("balanced").predict(images) for each in (there, here)))
    for data in ((images, labels), on_device):
        close(there.evaluate(data)["nll"], here.evaluate((images, labels))["nll"])
    for name, classifier in {"there": there, "here": here}.items():
        export_model(classifier, "safetensors", tmp_path / name)
    close(*(safetensors.torch.load_file(tmp_path / name) for name in ("there", "here")))


def test_the_commands_and_the_report(command, shapes_folder, tmp_path):
    run, flags = tmp_path / "run", ["--model", "resnet8", "--epochs", 1, "--depth", "fixed"]
    command("train", shapes_folder, "--out", run, *flags, status=0)
    image = next(shapes_folder.rglob("*.png"))
    assert "confidence" in command("predict", run, image, "--json", status=0).stdout
    command("evaluate", run, shapes_folder, status=0)
    command("export", run, "--format", "safetensors", status=0)


def test_a_study_whose_runs_take_turns(tmp_path, monkeypatch):
    slot = Slot(DEVICE.type, torch.get_num_threads(), True, 3)
    monkeypatch.setattr("lowkey.studies.execution.local_slots", lambda *_: [slot])
    flags = {"model": "resnet8", "epochs": 1, "seeds": 2, "vary": "depth=off,fixed"}
    assert lowkey.compare(FEW, out=tmp_path / "study", **flags).succeeded


def test_a_dry_run(command, monkeypatch):
    monkeypatch.setattr("lowkey.training.estimate.GPU_STEPS", 1)
    small = "--set", "model.name=resnet8", "--set", "train.batch_size=2"
    assert "about" in command("reproduce", "growing", "--dry-run", *small, status=0).stdout


def test_observing(command, tmp_path, monkeypatch):
    model = nn.Sequential(nn.AdaptiveMaxPool2d(3), nn.Flatten(), nn.Linear(27, 1000))
    model[2].bias.data[1] = 50
    monkeypatch.setattr(torchvision.models, "get_model", lambda *_, **__: model)
    for name in ("n01443537", "n03594734"):
        (tmp_path / "data" / name).mkdir(parents=True)
        Image.fromarray(tinted(1, 30)[0][0]).save(tmp_path / "data" / name / "0.png")
    folder = observe(["resnet18"], tmp_path / "data", tmp_path / "out")
    assert json.loads(next(folder.glob("*.json")).read_text())["models"][0]["accuracy"] == 0.5
    command("reproduce", "figure1", "--row=resnet18", "--dry-run", status=0)


@pytest.mark.parametrize("labels_on", ["cpu", DEVICE])
def test_diagnostics_take_tensors_from_the_device(labels_on):
    torch.manual_seed(0)
    model, images = own_network(3).eval(), torch.randn(90, 3, 5, 5)
    model[1].activation = nn.ReLU()

    def analyses(images, labels):
        logits = model.to(images.device)(images)
        features, predicted = diagnostics.classifier_features(model, logits), logits.argmax(1)
        confidence, correct = logits.softmax(1).amax(1), (predicted.cpu() == labels.cpu())
        return (
            diagnostics.fit_calibrator(logits, labels)(logits),
            diagnostics.score(logits, labels),
            diagnostics.output_statistics(logits, labels),
            diagnostics.confusion_matrix(predicted, labels, 3),
            diagnostics.class_scores(predicted, labels, 3),
            diagnostics.reliability(confidence, correct.to(labels.device)),
            diagnostics.coverage(confidence, correct.to(labels.device)),
            diagnostics.feature_plane(features.to(images.device), labels),
            diagnostics.active_units(model, images),
            diagnostics.weight_histograms(model)["classifier"].counts,
        )

    labels = torch.arange(90) % 3
    here, there = analyses(images, labels), analyses(images.to(DEVICE), labels.to(labels_on))
    torch.testing.assert_close(there, here, check_device=False, equal_nan=True)
