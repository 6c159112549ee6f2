"""Scheduled stochastic depth in which a dead block costs nothing."""

from lowkey.depth.adapters import register_adapter
from lowkey.depth.attachment import remove_stochastic_depth
from lowkey.depth.controller import StochasticDepth
from lowkey.depth.discovery import NoBlocksError
from lowkey.depth.residual import Residual
from lowkey.depth.schedules import Schedule, parse_schedule

__all__ = [
    "NoBlocksError",
    "Residual",
    "Schedule",
    "StochasticDepth",
    "parse_schedule",
    "register_adapter",
    "remove_stochastic_depth",
]
