"""The examples, and the Python in the README and in the manual of one's own loop, as written."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowkey

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]


def run_python(*arguments, cwd):
    result = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, capture_output=True, encoding="utf-8", timeout=600
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_learns(script, tmp_path):
    last_line = run_python(script, cwd=tmp_path).splitlines()[-1]
    assert float(last_line.removeprefix("accuracy ")) >= 0.9


@pytest.mark.parametrize("page", ["README.md", "docs/own-loop.md"])
@pytest.mark.filterwarnings("ignore:The model's own drop-path")
def test_snippets_run_and_train(page, tmp_path, monkeypatch):
    from timm import create_model

    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model = create_model("resnet18", num_classes=10, drop_path_rate=0.1)
    before = model.fc.weight.clone()
    names = {
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.01),
        "loader": [(torch.randn(4, 3, 32, 32), torch.arange(4))] * 2,
        "epochs": 2,
        **{"torch": torch, "nn": nn, "F": F, "lowkey": lowkey},
    }
    text = (ROOT / page).read_text(encoding="utf-8")
    for snippet in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        if not re.search(r"lowkey\.(train|load)\b", snippet):  # these need a user's own images
            exec(snippet, names)
    after = model.fc.weight.cpu()  # a Trainer moves its model to a GPU, where there is one
    assert after.isfinite().all() and not torch.equal(after, before)


def test_importing_loads_no_framework_and_changes_no_global_state(tmp_path):
    code = """
import os, random, sys, warnings
import torch
from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks

def state():
    return (
        dict(os.environ), random.getstate(), torch.get_rng_state().tolist(), list(warnings.filters),
        torch.get_num_threads(), torch.get_default_dtype(), len(hooks),
    )

before = state()
from lowkey import OutputDecay, Residual, StochasticDepth, output_decay
assert state() == before
StochasticDepth(Residual(torch.nn.ReLU())).remove()
assert state() == before
print(*{name.partition(".")[0] for name in sys.modules})
"""
    loaded = set(run_python("-c", code, cwd=tmp_path).split())
    assert "lowkey" in loaded
    assert not loaded & {"lightning", "transformers", "timm", "torchvision"}
