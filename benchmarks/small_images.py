"""Time to accuracy on 10,000 small images

The plain loop trains ResNet-20 on all of them for 20 one-cycle epochs. lowkey gets no flag, so it
holds a tenth out. Its time is the whole call, with calibration, the test split and the report.
"""

import tempfile
import time

import lowkey
from benchmarks.harness import in_process, print_table
from benchmarks.peers import Peer, read_arrays
from lowkey.console import stderr


def run_plain(train, test, device):
    peer = Peer("resnet20", train, device)
    seconds = sum(peer.train(20))
    return peer.accuracy(test), seconds


def run_lowkey(train, test, device, precision):
    stderr.quiet = True
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        data, settings = {"train": train, "test": test}, {"train.precision": precision}
        summary = lowkey.train(data, out=out, device=device, set=settings).summary
        return summary["test"]["accuracy"], time.perf_counter() - started


def main(options):
    rows = []
    for name, data in [("Fashion-MNIST", options.fashion), ("CIFAR-10", options.data / "cifar10")]:
        job = read_arrays(data, "train", 10_000), read_arrays(data, "test", 10_000), options.device
        results = {"plain ResNet-20": in_process(run_plain, *job)}
        results["lowkey"] = in_process(run_lowkey, *job, "auto")
        results["lowkey in float32"] = in_process(run_lowkey, *job, "float32")
        plain = results["plain ResNet-20"][1]
        rows += [
            [name, who, f"{accuracy:.1%}", f"{seconds:.0f} s", f"{plain / seconds:.1f}×"]
            for who, (accuracy, seconds) in results.items()
        ]
    print_table(["Data", "Contender", "Test accuracy", "Time", "Speed-up"], rows)
