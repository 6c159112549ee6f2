"""Spreading a study's runs over this machine's GPUs or cores."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import torch

from lowkey import console
from lowkey.devices import pick_device
from lowkey.studies.plan import Job
from lowkey.studies.workers import Failure, Slot, Worker

Outcomes = Generator[tuple[Job, Failure | None], None, None]


def local_slots(device: str, jobs: int) -> list[Slot]:
    """`jobs` slots, or one a GPU for 0. The cores are divided among them."""
    devices = [str(pick_device(device))]
    if devices[0].startswith("cuda") and ":" not in device:
        devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    count = jobs or len(devices)
    threads = max(1, torch.get_num_threads() // count)
    return [Slot(devices[i % len(devices)], threads, count > len(devices)) for i in range(count)]


def train_here(jobs: Sequence[Job], slot: Slot, worker: Worker) -> Outcomes:
    for job in jobs:
        console.note(f"Training {job.label}")
        yield job, worker.attempt(job, slot)


def train_in_processes(jobs: Sequence[Job], slots: Sequence[Slot]) -> Outcomes:
    """A process a slot. One that dies, as when memory runs out, costs one run and is replaced."""
    context = multiprocessing.get_context("spawn")
    watched, go_on = context.Pipe(duplex=False)  # closing `go_on` stops every process
    waiting = deque(jobs)
    processes = {}
    busy: dict[Connection, tuple[Job, Slot]] = {}

    def assign(slot: Slot, pipe: Connection | None = None) -> None:
        if not waiting:
            return
        if pipe is None:
            pipe, far_end = context.Pipe()
            processes[pipe] = context.Process(target=_serve, args=(far_end, watched, slot))
            _start_deaf(processes[pipe])
            far_end.close()
        busy[pipe] = (waiting.popleft(), slot)
        with suppress(OSError):  # a dead process shows when its answer is awaited
            pipe.send(busy[pipe][0])

    try:
        for slot in slots:
            assign(slot)
        while busy:
            pipe = next(iter(busy.keys() & wait(list(busy))))
            job, slot = busy.pop(pipe)
            try:
                failure = pipe.recv()
            except (EOFError, OSError):
                processes[pipe].join()
                status = processes[pipe].exitcode
                failure = Failure(f"Its process died with status {status}. Out of memory?")
                assign(slot)
            else:
                if isinstance(failure, KeyboardInterrupt):
                    raise failure
                assign(slot, pipe)
            yield job, failure
    finally:
        for pipe in (go_on, watched, *processes):
            pipe.close()
        for process in processes.values():
            process.join()


def _start_deaf(process: BaseProcess) -> None:
    """So that Ctrl-C does not interrupt its imports. It inherits the ignoring of a signal."""
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        process.start()
    finally:
        signal.signal(signal.SIGINT, handler)


def _serve(pipe: Connection, watched: Connection, slot: Slot) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the study passes Ctrl-C on
    threading.Thread(target=_stop_with_parent, args=(watched,), daemon=True).start()
    console.stderr.quiet = True  # the progress of several runs would interleave
    worker = Worker()
    with suppress(EOFError, OSError):  # the study has closed the pipe
        try:
            while True:
                pipe.send(worker.attempt(pipe.recv(), slot))
        except KeyboardInterrupt:
            pipe.send(KeyboardInterrupt())


def _stop_with_parent(watched: Connection) -> None:
    """A run saves on SIGTERM, which Windows lets it handle only if it comes from `raise_signal`."""
    wait([watched])
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:  # no run has anything to save
        os.kill(os.getpid(), signal.SIGTERM)
    signal.raise_signal(signal.SIGTERM)
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)  # an orphan would go on holding its run's lock, against the study's resumption
