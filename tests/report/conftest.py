import json
import shutil

import numpy as np
import pytest
import torch

import lowkey
from lowkey.diagnostics import score
from lowkey.runs.folder import Predictions

NAMES = ["<script>alert(1)</script>", "$5 to $\\bad{", "_猫 & قطة", 'W"' + "W" * 200]


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """Two real runs on classes with awkward names: `plain`, and `grown` with every option on."""
    folder, random = tmp_path_factory.mktemp("runs"), np.random.default_rng(0)

    def split(count):
        labels = np.arange(count) % len(NAMES)
        images = random.integers(0, 200, (count, 12, 12, 3)) + 5 * labels[:, None, None, None]
        return images.astype(np.uint8), [NAMES[label] for label in labels]

    data = {"train": split(96), "val": split(24), "test": split(40)}
    shared = {"model": "resnet8", "epochs": 3, "batch_size": 32, "device": "cpu"}
    lowkey.train(data, out=folder / "plain", output_decay="off", **shared)
    options = {"model.feature_units": 2, "train.track_test": True, "train.select": "best"}
    lowkey.train(data, out=folder / "grown", depth="half-to-full", set=options, **shared)
    return folder


@pytest.fixture
def run_with(runs, tmp_path):
    """Make a copy of the plain run that holds these predictions, and these changes of summary."""

    def make(logits=None, labels=None, split="test", name="copy", **changes):
        folder = shutil.copytree(runs / "plain", tmp_path / name)
        for stale in [*folder.glob("predictions-*"), folder / "evidence.json"]:
            stale.unlink()
        summary = json.loads((folder / "summary.json").read_text())
        summary |= {"val": None, "test": None, "temperature": 1.0, "noise_rate": 0.0}
        if logits is not None:
            Predictions(logits, labels, list(map(str, range(len(labels))))).save(folder, split)
            summary["classes"] = [f"kind {index}" for index in range(logits.shape[1])]
            summary[split] = score(logits, labels) | {"uncalibrated_ece": 0.0}
        (folder / "summary.json").write_text(json.dumps(summary | changes))
        return folder

    return make


@pytest.fixture
def calibrated():
    """Make logits, and labels drawn from their own softmax."""

    def make(images, classes, scale=3.0):
        random = torch.Generator().manual_seed(0)
        logits = scale * torch.randn(images, classes, generator=random)
        return logits, logits.softmax(1).multinomial(1, generator=random)[:, 0]

    return make


@pytest.fixture
def study_of(runs, tmp_path):
    """Make a study's folder from (group, name, settings, accuracy) for each arm."""

    def make(arms, sweep=(), reduced=None):
        folder = tmp_path / "study"
        shutil.copytree(runs / "plain", folder / "run")
        baselines, entries = {}, []
        for group, name, settings, mean in arms:
            baseline, base = baselines.setdefault(group, (name, mean))
            gain = {
                "difference": mean - base,
                "low": mean - base - 0.02,
                "high": mean - base + 0.02,
            }
            accuracy = {"mean": mean, "min": mean - 0.01, "max": mean + 0.03}
            accuracy |= dict.fromkeys(["std", "p", "significant"])
            accuracy |= dict.fromkeys(gain) if name == baseline else gain
            entry = {"name": name, "group": group, "baseline": baseline, "settings": settings}
            entry |= {"select": "last", "split": "test", "published": None}
            entry |= {"seeds": [0], "paired_seeds": [0]}
            entries.append(
                {**entry, "runs": [] if entries else ["run"], "metrics": {"accuracy": accuracy}}
            )
        results = {"title": "A study", "reduced": reduced, "sweep": sweep, "arms": entries}
        results |= {"verdicts": ["It <b>won</b>."], "notes": [], "tables": [], "winners": {}}
        results |= {"format": 1, "name": "study", "baseline": "", "split": "test", "seeds": [0]}
        (folder / "study.json").write_text("{}")
        (folder / "results.json").write_text(json.dumps(results))
        return folder

    return make


@pytest.fixture
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    browsers = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    if not (chromium := next(filter(None, browsers), None)):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def tab(browser):
    """A page, and the list of its requests, messages, errors and dialogs."""
    page, events = browser.new_context().new_page(), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(error.message))
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
    return page, events
