"""A run's suspects as files: the list, and the pictures that `lowkey review` shows."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from lowkey.audit.suspects import Suspect
from lowkey.data.corrections import Corrections
from lowkey.data.images import ImageSet
from lowkey.errors import UsageError
from lowkey.files import replacing, write_csv, write_json
from lowkey.runs.exhibits import thumbnail
from lowkey.runs.folder import SUSPECTS, Run
from lowkey.runs.records import Review, ReviewedImage

FILE = "review.json"
MAX_BYTES = 100_000_000  # of the suspects' pictures, so that a browser still opens the page
EXAMPLES, EXAMPLE_SIDE = 4, 96


def save_suspects(
    folder: Path, suspects: Sequence[Suspect], images: Mapping[str, ImageSet], classes: list[str]
) -> None:
    rows = []
    for split, row, reason, suggested, score in suspects:
        name, label = images[split].names[row], classes[images[split].labels[row]]
        other = "" if suggested is None else classes[suggested]
        rows.append((name, label, other, round(score, 4), reason, split))
    with (
        replacing(folder / SUSPECTS) as scratch,
        # Without the byte-order mark, Excel misreads names that are not ASCII.
        scratch.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        write_csv(file, ["path", "label", "suggested", "score", "reason", "split"], rows)


def save_review(
    folder: Path,
    suspects: Sequence[Suspect],
    images: Mapping[str, ImageSet],
    trusted: Tensor,
    corrections: Corrections,
) -> None:
    """A class's examples are its first among the `trusted` rows of the training images."""
    shown, room = [], MAX_BYTES
    for split, row, reason, suggested, _ in suspects:
        name, jpeg = images[split].names[row], thumbnail(images[split], row)
        if (room := room - len(jpeg)) < 0:
            break
        shown.append(
            ReviewedImage(
                split=corrections.origin(split),
                path=corrections.short_names.get(name, name),
                reason=reason,
                label=int(images[split].labels[row]),
                suggested=suggested,
                jpeg=jpeg,
            )
        )
    train, examples = images["train"], [list[str]() for _ in corrections.dataset.classes]
    needed = {label for each in shown for label in (each["label"], each["suggested"])}
    for row, label in zip(trusted.tolist(), train.labels[trusted].tolist(), strict=True):
        if label in needed and len(examples[label]) < EXAMPLES:
            examples[label].append(thumbnail(train, row, EXAMPLE_SIDE))
    write_json(
        folder / FILE, Review(suspects=shown, examples=examples, corrections=corrections.rows)
    )


def load_review(run: Run) -> Review:
    classes = len(run.summary["classes"])
    if not (run.path / FILE).exists():
        raise UsageError(
            f"{run.path} has no {FILE}, which holds the pictures to review. "
            "Runs before lowkey 0.3 kept none: train it again."
        )
    review = run.record(FILE, Review)
    used = (max(each["label"], each["suggested"] or 0) for each in review["suspects"])
    if len(review["examples"]) != classes or max(used, default=0) >= classes:
        raise UsageError(f"{run.path / FILE} is damaged: its classes are not the run's.")
    return review
