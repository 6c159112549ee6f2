"""Several runs that take turns in one process, to fill a GPU that one small network cannot."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from lowkey.accelerate.lanes import SharedLane, Turns
from lowkey.devices import repeatable_kernels
from lowkey.models.registry import is_built_in
from lowkey.studies.plan import Job
from lowkey.studies.workers import Failure, Outcomes, Slot, Worker
from lowkey.training.checkpoints import stop_requests

MOST_LANES = 32  # torch has that many streams a GPU, and then hands out the same ones again


def can_take_turns(job: Job) -> bool:
    """Only lowkey's networks are known to lack dropout, whose seed a GPU's graphs all share."""
    return is_built_in(job.config.model.name)


def train_in_turns(jobs: Iterator[Job], slot: Slot, worker: Worker) -> Outcomes:
    """Up to `slot.lanes` runs at a time. One that is short of memory waits, and leaves fewer."""
    device, turns = torch.device(slot.device), Turns()
    stop_signals: list[int] = []
    waiting: deque[Job] = deque()
    running: dict[Future[Failure | None], tuple[Job, Any, bool]] = {}
    lanes = slot.lanes

    def attempt(job: Job, stream: Any, is_shared: bool) -> Failure | None:
        lane = SharedLane(f"{job.label}: ", turns, device, stop_signals, is_shared)
        with lane.entered(stream):
            return worker.attempt(job, slot, lane)

    # Each run saves and restores these settings too, but runs do not end in the order they began.
    with stop_requests(stop_signals), repeatable_kernels(device):
        streams = [torch.get_device_module(device).Stream() for _ in range(lanes)]
        try:
            while not stop_signals:
                if len(running) < lanes and (job := waiting.pop() if waiting else next(jobs, None)):
                    # A new thread each time, since cuDNN remembers a thread's choices of kernels.
                    thread, start = ThreadPoolExecutor(1), (job, streams.pop(), lanes > 1)
                    running[thread.submit(attempt, *start)] = start
                    thread.shutdown(wait=False)
                    continue
                if not running:
                    return
                # With a timeout, since Windows handles no signal during a wait.
                for done in wait(running, 0.5, FIRST_COMPLETED).done:
                    job, stream, was_shared = running.pop(done)
                    streams.append(stream)
                    if (failure := done.result()) and failure.out_of_memory and was_shared:
                        lanes = max(1, min(lanes - 1, len(running)))
                        waiting.append(job)
                    else:
                        yield job, failure
            raise KeyboardInterrupt
        finally:
            stop_signals.append(0)  # the others save their checkpoints
            wait(running)
