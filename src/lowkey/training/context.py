"""Who else takes part in a run."""

from collections.abc import Callable
from dataclasses import dataclass, field

from lowkey.accelerate.lanes import Lane
from lowkey.runs.records import Epoch
from lowkey.training.world import ALONE, World


@dataclass(frozen=True)
class Context:
    world: World = ALONE  # the processes that share the run
    lane: Lane = field(default_factory=Lane)  # how it shares the device with other runs
    on_epoch: Callable[[Epoch], object] | None = None  # the user's callback
