"""The plan of `lowkey compare`."""

from collections import Counter
from collections.abc import Sequence

from lowkey.config.recipes import choose_config
from lowkey.config.settings import Settings, flatten
from lowkey.data.sources import Source
from lowkey.errors import InapplicableError, UsageError, unknown
from lowkey.studies.plan import Arm, Study, check_size, describe, differing, identify
from lowkey.studies.variants import Variant, grid, parse_variant, without_idle_details

PLAIN = {
    "loss.output_decay": "off",
    "loss.label_smoothing": 0.0,
    "loss.resist_noise": False,
    "depth.schedule": "off",
}


def plan_comparison(
    source: Source,
    recipe: str | None,
    shared: Settings,
    *,
    seeds: int = 3,
    arms: Sequence[str] = (),
    vary: Sequence[str] = (),
    rows: Sequence[str] = (),
    baseline: str = "",
) -> Study:
    """Each arm is what `lowkey train` would do with the shared settings, its row's and its own."""
    variants = [*map(parse_variant, arms), *(grid(vary) if vary else [])]
    if len(variants) == 1 and len(variants[0].choices) == 1 and vary:
        variants.insert(0, Variant("default", [{}]))
    groups = [_single(parse_variant(row)) for row in rows] or [("", {})]
    _refuse_repeats("row", [name for name, _ in groups])
    _refuse_repeats("arm", [variant.name for variant in variants])
    check_size(seeds * len(groups) * (sum(len(variant.choices) for variant in variants) or 4))

    planned: list[Arm] = []
    notes: list[str] = []
    for group, changes in groups:
        common = shared | changes
        ordered = _baseline_first(variants or _methods(source, recipe, common), baseline)
        planned += _plan_group(source, recipe, common, group, ordered, notes)

    first = planned[0].candidates[0]
    configs = [candidate for arm in planned for candidate in arm.candidates]
    same = [key for key in ("model.name", *PLAIN) if key not in differing(configs)]
    if same:
        notes.insert(0, f"Every arm has {describe(first, same)}.")
    swept = {key for point in grid(vary) for key in point.choices[0]}
    return Study(
        name=f"compare-{source.name}",
        title=f"Comparison on {source.name}",
        seeds=[first["train.seed"] + offset for offset in range(seeds)],
        arms=planned,
        sweep=[key for key in first if key in swept and _count_numbers(configs, key) > 1],
        notes=list(dict.fromkeys(notes)),
    )


def _methods(source: Source, recipe: str | None, shared: Settings) -> list[Variant]:
    """Plain training, and each method alone: as the flags or the recipe set it, if they do."""
    others = {k: v for k, v in without_idle_details(shared | PLAIN).items() if k not in PLAIN}
    given = flatten(choose_config(source, recipe, others)) | shared

    def alone(name: str, key: str, usual: object) -> Variant:
        return Variant(name, [PLAIN | {key: usual if given[key] == PLAIN[key] else given[key]}])

    return [
        Variant("plain", [PLAIN]),
        alone("Output Decay", "loss.output_decay", "auto"),
        alone("label smoothing", "loss.label_smoothing", 0.1),
        alone("stochastic depth", "depth.schedule", "fixed"),
    ]


def _plan_group(
    source: Source,
    recipe: str | None,
    shared: Settings,
    group: str,
    variants: list[Variant],
    notes: list[str],
) -> list[Arm]:
    """The arms that can act. Why the others cannot is added to `notes`."""
    arms: dict[tuple[str, ...], Arm] = {}
    reasons = []
    for name, choices in variants:
        try:
            candidates = [
                flatten(
                    choose_config(source, recipe, without_idle_details(shared | choice) | choice)
                )
                for choice in choices
            ]
        except InapplicableError as reason:
            reasons.append(reason)
            notes.append(f"Left out {Arm(name, group, []).label}: {reason}")
            continue
        arm = Arm(name, group, candidates)
        twin = arms.setdefault(tuple(map(identify, candidates)), arm)
        if twin is not arm:
            raise UsageError(
                f"The arms {twin.name!r} and {name!r} would train the same thing. An arm has the "
                "recipe's settings unless it changes them, as in 'plain: output-decay=off'."
            )
    if not arms:
        raise reasons[0]
    asked = {*shared, *(key for _, choices in variants for choice in choices for key in choice)}
    configs = [candidate for arm in arms.values() for candidate in arm.candidates]
    if unasked := [key for key in differing(configs) if key not in asked]:
        notes.append(
            f"The arms also differ in {', '.join(unasked)}: each has the recipe that suits its "
            "model and image size. --recipe gives them all the same one."
        )
    return list(arms.values())


def _baseline_first(variants: list[Variant], baseline: str) -> list[Variant]:
    names = [variant.name for variant in variants]
    if baseline and baseline not in names:
        raise unknown("baseline", baseline, names)
    return sorted(variants, key=lambda variant: variant.name != baseline)


def _single(row: Variant) -> tuple[str, Settings]:
    if len(row.choices) > 1:
        raise UsageError(f"The row {row.name!r} gives a flag several values. Write a row for each.")
    return row.name, row.choices[0]


def _refuse_repeats(kind: str, names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise UsageError(f"More than one {kind} is named {name!r}.")


def _count_numbers(configs: list[Settings], key: str) -> int:
    return len({config[key] for config in configs if isinstance(config[key], int | float)})
