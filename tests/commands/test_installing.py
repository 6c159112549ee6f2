import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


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
