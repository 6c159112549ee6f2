import json
from pathlib import Path

from typer.testing import CliRunner

from lowkey.cli import app


def test_predict_fails_if_it_can_read_nothing(tmp_path):
    (tmp_path / "1.jpg").write_text("no picture")
    run = Path(__file__).parent / "format-2" / "finished"
    result = CliRunner().invoke(app, ["predict", str(run), str(tmp_path), "--json"])
    assert result.exit_code == 2 and "No image could be read" in result.stderr
    assert json.loads(result.stdout)[0]["label"] is None
