"""A study's overhead: what `lowkey compare` takes beyond its runs.

The default study, four arms by three seeds, of very short runs on the embedded sample. Its peer is
a shell loop of `lowkey train`, of which one command is timed.
"""

import contextlib
import io
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks.harness import in_process, print_table

FLAGS = ["--model", "resnet8", "--epochs", "1", "--per-class", "50"]
RUNS = 12


def study_seconds(arguments):
    """The whole command, its imports included, and the part of that inside each step."""
    started = time.perf_counter()
    from lowkey import console
    from lowkey.cli import app
    from lowkey.studies import execution, workers

    spent = {}

    def timed(module, name):
        function, spent[name] = getattr(module, name), 0.0

        def wrapper(*args):
            start = time.perf_counter()
            result = function(*args)
            spent[name] += time.perf_counter() - start
            return result

        return mock.patch.object(module, name, wrapper)

    console.stderr.quiet = True
    with (
        timed(workers, "train_run"),
        timed(execution, "collect"),
        timed(execution, "write_report"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        app(arguments, standalone_mode=False)
    total = time.perf_counter() - started
    return [total, *spent.values(), total - sum(spent.values())]


def main(options):
    flags = [*FLAGS, "--device", options.device]
    with tempfile.TemporaryDirectory() as scratch:
        compare = ["compare", *flags, "--out", str(Path(scratch, "study"))]
        rows = [
            [title, *(f"{seconds:.2f}" for seconds in in_process(study_seconds, compare))]
            for title in (f"lowkey compare, {RUNS} runs", "The same again, nothing to train")
        ]
        train = [sys.executable, "-m", "lowkey", "train", *flags, "--out", Path(scratch, "run")]
        start = time.perf_counter()
        subprocess.run(train, check=True, capture_output=True)
        rows.append(["lowkey train, one run", f"{time.perf_counter() - start:.2f}", *[""] * 4])
    print_table(["Seconds", "In all", "Runs", "Statistics", "Page", "Start-up and the rest"], rows)
