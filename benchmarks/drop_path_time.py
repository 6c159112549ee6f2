"""Fine-tuning with drop-path at a last-block rate of 0.4: time alone, as a share of masking's

Two epochs of one seed of the `drop_path` benchmark.
"""

from benchmarks.drop_path import MODELS, fine_tune
from benchmarks.harness import in_process, print_table

ARMS = [(0.4, "masking"), (0.4, "batch"), (0.4, "sample")]


def main(options):
    rows = []
    for model in MODELS:
        run = in_process(fine_tune, model, ARMS, 0, 2, options.data, options.device)
        masking, *others = (run[arm]["seconds"] for arm in ARMS)
        rows.append([model, f"{masking:.1f} s", *(f"{each / masking:.1%}" for each in others)])
    print_table(["Model", "timm's masking", "`batch`", "`sample`"], rows)
