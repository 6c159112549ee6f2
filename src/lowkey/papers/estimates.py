"""`--dry-run`: a reproduction's runs, and what they would cost on this machine."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from lowkey import console
from lowkey.config.schema import Config
from lowkey.devices import pick_device, synchronize
from lowkey.models.network import ModelSpec
from lowkey.papers.datasets import PaperData
from lowkey.studies.plan import Study, identify
from lowkey.training.estimate import Costs, measure_costs


def show_dry_run(study: Study, shapes: Mapping[str, PaperData]) -> None:
    """`shapes` has each row's data set. Every distinct network is timed for a few steps."""
    schedule = study.schedule(Path())
    measured: dict[object, Costs] = {}
    costs: dict[str, float] = {}
    rows = []
    with console.progress_bar("Timing", len(study.arms)) as advance:
        for arm in study.arms:
            key, shape = identify(arm.candidates[0]), shapes[arm.group]
            config = schedule[key, study.seeds[0]].config
            images, held_out = _split(config, shape)
            kind = (config.model, config.depth, config.train.batch_size, shape)
            if kind not in measured:
                name, units, size = config.model.name, config.model.feature_units, (shape.side,) * 2
                spec = ModelSpec(name, shape.classes, shape.channels, size, units)
                measured[kind] = measure_costs(config, spec, images)
            scored = held_out + shape.test_images * config.train.track_test
            costs[key] = measured[kind].of_run(config.train.epochs, images, scored)
            counts = (f"{count:,}" for count in (config.train.epochs, images, len(study.seeds)))
            rows.append([arm.label, config.model.name, *counts, _duration(costs[key])])
            advance(1)
    console.say("\n".join(filter(None, [study.title, study.reduced, *study.notes[1:]])) + "\n")
    console.say_table(["Arm", "Model", "Epochs", "Images", "Seeds", "A run takes"], rows)
    total = _duration(sum(costs.values()) * len(study.seeds))
    console.say(f"\n{len(schedule)} runs: about {total} here, one run at a time.")


def show_figure1_dry_run(models: Sequence[str], per_class: int, device: str) -> None:
    """Time each network on random weights and 224 px images. Nothing is downloaded."""
    import timm
    import torchvision

    from lowkey.papers import imagenet, observe

    images = min(observe.PAPER_IMAGES, per_class * imagenet.CLASSES or observe.PAPER_IMAGES)
    target, costs = pick_device(device), {}
    batch = torch.zeros(4 if target.type == "cpu" else 64, 3, 224, 224, device=target)
    for name in map(imagenet.full_name, models or observe.PAPER_MODELS):
        library, architecture = name.partition(".")[0].split("/")
        build = timm.create_model if library == "timm" else torchvision.models.get_model
        model = build(architecture).to(target).eval()
        with torch.inference_mode():
            for _ in range(2):  # the first pass warms up
                started = time.perf_counter()
                model(batch)
                synchronize(target)
        costs[name] = (time.perf_counter() - started) / len(batch) * images
    console.say_table(["Model", "Takes"], [[name, _duration(cost)] for name, cost in costs.items()])
    reduced = "" if images == observe.PAPER_IMAGES else " (reduced)"
    console.say(f"\n{images:,} images{reduced}: about {_duration(sum(costs.values()))} here.")


def _split(config: Config, shape: PaperData) -> tuple[int, int]:
    """The images trained on, and those held out for validation."""
    asked = config.data.validation
    held_out = round(asked if asked >= 1 else asked * shape.images)
    rest = shape.images - held_out
    return min(rest, config.data.per_class * shape.classes or rest), held_out


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.0f} seconds"
