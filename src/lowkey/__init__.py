"""Accurate, calibrated image classifiers, fast: Output Decay and growing ResNets for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lowkey.api import resume, train
    from lowkey.decay import (
        OutputDecay,
        auto_beta,
        beta_for_cap,
        confidence_cap,
        confidence_penalty,
        output_decay,
    )
    from lowkey.depth import (
        Residual,
        StochasticDepth,
        parse_schedule,
        register_adapter,
        remove_stochastic_depth,
    )
    from lowkey.errors import UsageError
    from lowkey.runs.classifier import Classifier, load
    from lowkey.studies.api import compare

__all__ = [
    "Classifier",
    "OutputDecay",
    "Residual",
    "StochasticDepth",
    "UsageError",
    "auto_beta",
    "beta_for_cap",
    "compare",
    "confidence_cap",
    "confidence_penalty",
    "load",
    "output_decay",
    "parse_schedule",
    "register_adapter",
    "remove_stochastic_depth",
    "resume",
    "train",
]

_HOMES = ("errors", "decay", "depth", "runs.classifier", "api", "studies.api")  # lightest first

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Import a public name on first use, so that the command starts without torch."""
        for home in _HOMES if name in __all__ else ():
            module = importlib.import_module(f"lowkey.{home}")
            if hasattr(module, name):
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'lowkey' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
