"""With no flags: a head on pretrained features, or a small network from scratch?"""

import math
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from lowkey import console
from lowkey.config.recipes import choose_config, recipe_name
from lowkey.config.settings import Settings, read_recipe
from lowkey.data.listing import UNLABELLED
from lowkey.data.readers.official import SAMPLE
from lowkey.data.sources import Source
from lowkey.errors import InapplicableError, UsageError
from lowkey.runs.records import Summary
from lowkey.seeding import stream
from lowkey.training.inputs import Inputs
from lowkey.training.run import train_run

TRIAL_IMAGES = 1500
FEWEST_IMAGES = 30  # with fewer, a trial would be chance
HELD_OUT = 1 / 3
SOLVED = 0.02  # a Brier score that leaves pretrained weights nothing to gain
# Errors fall as a power of the number of images, and from scratch its exponent is this much larger.
SCRATCH_GAINS = 0.15


def choose_recipe(source: Source, settings: Settings) -> tuple[str | None, str]:
    """`small` or `photos`, and why. No name where the flags or the images' size decide."""
    is_sample = source.location in ("sample", str(SAMPLE))  # which never needs a download
    if (
        is_sample
        or "train" not in source.splits
        or any(key.startswith("model.") for key in settings)
    ):
        return None, ""
    is_small = recipe_name(source, None, settings) == "small"
    if is_small and "data.image_size" in settings:
        return None, ""
    try:
        choose_config(source, "photos", settings)
    except InapplicableError:  # such as --epochs
        return None, ""

    from lowkey.models.pretrained import has_weights

    if not has_weights(read_recipe("photos")["model.name"]):
        message = (
            "Pretrained weights could not be downloaded, so this run starts from scratch. They "
            "usually score far better: with a network, run the same command again."
        )
        console.warn("no-weights", message)
        return "small", ""
    return _race(source, settings) if is_small else (None, "")


def _race(source: Source, settings: Settings) -> tuple[str | None, str]:
    """Try both on some training images, and allow for what the rest will add."""
    listing, per_class = source.leading, settings.get("data.per_class") or math.inf
    labelled = np.flatnonzero(listing.labels != UNLABELLED)
    sizes = np.bincount(listing.labels[labelled])
    total = int(np.minimum(sizes, per_class).sum())
    if total < FEWEST_IMAGES:
        return None, ""
    order = labelled[torch.randperm(len(labelled), generator=stream(0, "trial")).numpy()]
    rows = np.sort(order[: min(TRIAL_IMAGES, total)])
    sample = replace(source, splits={"train": listing.select(rows)}, warnings=[])
    trial = settings | {"data.validation": HELD_OUT, "data.per_class": 0, "data.corrections": ""}

    console.note(f"Trying a pretrained head and a network from scratch on {len(rows):,} images.")
    scratch = _trial(sample, "small", trial)
    if not (scratch and scratch["val"]):
        return None, ""
    tried = f"In a trial on {len(rows):,} images, a network from scratch scored "
    tried += f"{scratch['val']['accuracy']:.1%}"
    if scratch["val"]["brier"] < SOLVED:
        return "small", f"{tried}, which leaves pretrained weights nothing to gain."
    head = _trial(sample, "photos", trial)
    if not (head and head["val"]):
        return None, ""
    tried += f" and a pretrained head {head['val']['accuracy']:.1%}"
    # More images do not shrink the errors that wrong labels cause, and a Brier score against such
    # labels punishes the confidence that is right for the true ones.
    noise = max(head["noise_rate"], scratch["noise_rate"])
    of_head, of_scratch = (
        max(0, 1 - val["accuracy"] - noise) if noise else val["brier"]
        for val in (head["val"], scratch["val"])
    )
    if of_head < of_scratch * (total / len(rows)) ** -SCRATCH_GAINS:
        return "photos", f"{tried}, so the head was chosen."
    why = f", as it gains more from all {total:,} images" * (of_head < of_scratch)
    return "small", f"{tried}. The first was chosen{why}."


def _trial(sample: Source, recipe: str, settings: Settings) -> Summary | None:
    """None for a trial that fails. If the fault is the data's, the run itself will name it."""
    with tempfile.TemporaryDirectory() as folder, console.silence():
        try:
            config = choose_config(sample, recipe, settings)
            return train_run(config, Path(folder), Inputs(sample)).summary
        except UsageError:
            return None
        except KeyboardInterrupt:  # there is no run to resume yet
            raise KeyboardInterrupt from None
