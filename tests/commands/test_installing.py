import importlib
import os
import shlex
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from lowkey.errors import UsageError, require_extra, resume_command

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("extra", "absent", "use"),
    [
        ("lightning", "lightning.pytorch", "lowkey.integrations.lightning"),
        ("transformers", "transformers", "lowkey.integrations.transformers"),
        ("onnx", "onnxscript", None),
        ("ray", "ray", None),
    ],
)
def test_a_missing_extra_names_a_command_that_needs_no_checkout(monkeypatch, extra, absent, use):
    monkeypatch.setitem(sys.modules, absent, None)
    monkeypatch.delitem(sys.modules, use, raising=False)
    with pytest.raises(ModuleNotFoundError, match=f"lowkey's {extra} extra") as caught:
        importlib.import_module(use) if use else require_extra(absent, extra)
    assert isinstance(caught.value, UsageError)  # so the command shows no traceback
    python, _, packages = (
        str(caught.value).partition("To add it: ")[2].partition(" -m pip install ")
    )
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert python.strip("'\"") == sys.executable
    # Names alone, since an editable install keeps the version bounds of the day it was made.
    named = {package.partition(">=")[0] for package in shlex.split(packages)}
    assert named == {line.partition(">=")[0] for line in project["optional-dependencies"][extra]}


@pytest.mark.parametrize("name", ["runs/sample-1", "my runs/cats & dogs", "it's (é), 猫;1"])
def test_this_systems_shell_passes_on_the_folder_to_resume(name):
    echo = f'"{sys.executable}" -c "import sys; print(ascii(sys.argv[1:]))"'
    command = resume_command(Path(name)).replace("lowkey", echo, 1)
    output = subprocess.check_output(command, shell=True, text=True)
    assert output.strip() == ascii(["resume", str(Path(name))])


def test_messages_keep_their_names_in_a_pipe_with_a_legacy_encoding():
    command = [sys.executable, "-m", "lowkey", "猫"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}  # as on Windows
    assert "猫".encode() in subprocess.run(command, env=environment, capture_output=True).stderr


@pytest.mark.slow
def test_the_wheel_trains_outside_the_checkout(tmp_path):
    """The sample, the recipes and the page's template must all be in it."""
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    script = "import lowkey; lowkey.train(epochs=1, per_class=20); print(lowkey.__file__)"
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    assert result.stdout.startswith(str(tmp_path / "site")), result.stderr
    assert (tmp_path / "runs" / "sample-1" / "report.html").exists()
    assert (tmp_path / "site" / "lowkey" / "py.typed").exists()
