"""Errors that are the user's to fix. The command prints them without a traceback."""

import difflib
import importlib
import shlex
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType


class UsageError(ValueError):
    """A mistake in the flags, the data or the surroundings. The message names the cause."""


class InapplicableError(UsageError):
    """A valid setting that cannot act on the chosen model."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped the run or study in a folder, and it can go on."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)

    def __str__(self) -> str:
        return f"Stopped. To go on: {resume_command(self.args[0])}"


def resume_command(folder: Path) -> str:
    return f"lowkey resume {shlex.quote(str(folder))}"


def unknown(kind: str, name: str, choices: Iterable[str]) -> UsageError:
    """The error for a name that is not among `choices`, with the nearest one that is."""
    valid = list(choices)
    nearest = difflib.get_close_matches(name, valid, n=1, cutoff=0.5)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(valid)}."
    return UsageError(f"Unknown {kind} {name!r}. {hint}")


def require_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the command that adds it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"This needs {module}, which is not installed. "
            f'In lowkey\'s folder, run: pip install ".[{extra}]"'
        ) from error
