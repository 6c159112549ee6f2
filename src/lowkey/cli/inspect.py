"""`lowkey inspect`."""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer

from lowkey import console
from lowkey.cli.flags import AsJson, GroupColumn, LabelColumn, PathColumn

_LISTED = 20  # lines of a kind in the terminal; --json has them all


def inspect(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A folder, a file or a name.")],
    as_json: AsJson = False,
    path_column: PathColumn = "",
    label_column: LabelColumn = "",
    group_column: GroupColumn = "",
) -> None:
    """Show what training would see: classes, counts, splits, unreadable files, duplicates."""
    from lowkey.config.recipes import choose_config
    from lowkey.data.inspection import inspect_dataset
    from lowkey.data.sources import open_source
    from lowkey.training.inputs import Inputs

    source = open_source(
        data, path_column=path_column, label_column=label_column, group_column=group_column
    )
    # Training's own view, so that it finds the same duplicates, and the cache warm.
    dataset = Inputs(source).dataset(choose_config(source, None, {}))
    found = {
        "data": source.location,
        "labels": source.origin,
        "image_size": source.image_size,
        "channels": source.channels,
        "view": asdict(dataset.view),
        **inspect_dataset(dataset),
    }
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        _say_counts(found)
        _say_findings(found)


def _say_counts(found: dict[str, Any]) -> None:
    splits, view, (height, width) = found["splits"], found["view"], found["image_size"]
    total = sum(split["count"] for split in splits.values())
    console.say(found["data"])
    console.say(
        f"Images: {total:,}, {'grey' if found['channels'] == 1 else 'colour'}, typically "
        f"{width}×{height} px, trained on at {view['width']}×{view['height']} px. "
        f"Classes: {len(found['classes']):,}.\n"
    )
    rows = [
        [name, *(f"{split['per_class'][name]:,}" for split in splits.values())]
        for name in found["classes"]
    ]
    rows.append(["(total)", *(f"{split['count']:,}" for split in splits.values())])
    console.say_table(["Class", *(splits if found["is_split"] else ["Images"])], rows)
    console.say("")
    if "train" in splits and "val" not in splits:
        console.say("No val split: training validates on training images that it holds out.")
    if "test" not in splits:
        console.say("No test split: a run will have no test score.")


def _say_findings(found: dict[str, Any]) -> None:
    skipped = [f"{item['path']}: {item['reason']}" for item in found["skipped"]]
    _say_list("Unreadable or unlabelled, and skipped", skipped)
    across: list[str] = []
    within: list[str] = []
    for same in found["duplicates"]:
        line = " = ".join(image["path"] for image in same["images"][:_LISTED])
        line += " = ..." if len(same["images"]) > _LISTED else ""
        if same["labels_differ"]:
            labels = dict.fromkeys(image["label"] for image in same["images"])
            line += f" (labelled {' and '.join(labels)})"
        (across if same["across_splits"] else within).append(line)
    if len(found["splits"]) > 1:
        _say_list("Duplicates that leak between splits", across)
    _say_list("Duplicates within a split", within)
    related = [", ".join(names[:6]) + ", ..." * (len(names) > 6) for names in found["related"]]
    _say_list("Groups of related training images, which no holdout separates", related)
    if found["problem"]:
        console.say(f"Cannot be trained on. {found['problem']}")


def _say_list(title: str, lines: list[str]) -> None:
    console.say(f"{title}: {len(lines):,}" if lines else f"{title}: none")
    for line in lines[:_LISTED]:
        console.say("  " + line.replace("\n", "\\n"))
    if len(lines) > _LISTED:
        console.say(f"  and {len(lines) - _LISTED:,} more, which --json lists")
