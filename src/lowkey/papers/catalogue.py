"""The files in `recipes/papers`. Listing them needs no torch."""

import tomllib
from pathlib import Path
from typing import Any

FIGURE1 = "figure1"

_FOLDER = Path(__file__).parents[1] / "recipes" / "papers"


def read(name: str) -> dict[str, Any]:
    return tomllib.loads((_FOLDER / f"{name}.toml").read_text("utf-8"))


def titles() -> dict[str, str]:
    names = sorted(path.stem for path in _FOLDER.glob("*.toml"))
    return {name: read(name)["title"] for name in names if name != "datasets"}
