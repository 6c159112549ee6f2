"""The plan of `lowkey reproduce`: the papers' experiments, as `recipes/papers` gives them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lowkey.config.recipes import choose_config
from lowkey.config.settings import Settings, flatten
from lowkey.data.sources import Source
from lowkey.errors import UsageError, unknown
from lowkey.papers import catalogue
from lowkey.papers.datasets import PaperData
from lowkey.papers.reduction import Reduction, describe_departures
from lowkey.studies.plan import Arm, Study, check_size
from lowkey.studies.variants import grid, without_idle_details, words


class Row(NamedTuple):
    name: str
    data: PaperData
    arms: dict[str, Settings]  # the first is the baseline
    published: Mapping[str, Mapping[str, float]]  # by quantity, then by arm


def select_rows(experiment_name: str, only: Sequence[str] = ()) -> list[Row]:
    """The rows and arms that `only` names, or all. A row always keeps its baseline."""
    experiment = catalogue.read(experiment_name)
    rows = [_row(experiment, *named) for named in experiment.get("rows", {"": {}}).items()]
    row_names = [row.name for row in rows if row.name]
    arm_names = list(dict.fromkeys(arm for row in rows for arm in row.arms))
    for name in only:
        if name not in row_names + arm_names:
            raise unknown("row", name, row_names + arm_names)
    wanted_rows = set(only) & set(row_names) or {row.name for row in rows}
    wanted_arms = set(only) & set(arm_names) or set(arm_names)
    selected = []
    for row in rows:
        if row.name in wanted_rows and wanted_arms & row.arms.keys():
            kept = {next(iter(row.arms)), *wanted_arms}
            selected.append(row._replace(arms={k: v for k, v in row.arms.items() if k in kept}))
    if not selected:
        raise UsageError(f"No run matches all of: {', '.join(only)}.")
    return selected


def plan_reproduction(
    name: str,
    rows: Sequence[Row],
    sources: Mapping[str, Source] | None,
    *,
    reduction: Reduction,
    seeds: int | None,
    changes: Settings,
) -> Study:
    """`sources` are by data set, and None in a dry run. `changes` are the user's own settings."""
    experiment = catalogue.read(name)
    seeds = reduction.seed_count(seeds or experiment["seeds"])
    check_size(seeds * sum(len(row.arms) for row in rows))
    arms, notes, pairs = [], [], []
    departures: list[str] = []
    for row in rows:
        source = sources[row.data.name] if sources else row.data.outline()
        departures += row.data.departures(source) if sources else []
        if source.location != row.data.name:
            notes.append(f"{row.data.name} is read from a local copy, not from its download.")
        for arm, settings in row.arms.items():
            # `--set loss.output_decay=2` is for the arms that have the method, not for plain.
            own = {k: v for k, v in changes.items() if not _is_control(row, settings, k)}
            published_as = without_idle_details(settings) | {"train.precision": "float32"}
            paper = flatten(choose_config(source, experiment["recipe"], published_as))
            if reduction.excludes(paper):
                departures.append(f"no rows of over {reduction.per_class} images a class")
                break
            ours = without_idle_details(settings | reduction.settings(paper) | own)
            config = flatten(choose_config(source, experiment["recipe"], ours))
            published = {key: by_arm[arm] for key, by_arm in row.published.items() if arm in by_arm}
            arms.append(Arm(arm, row.name, [config], published))
            pairs.append((config, paper))
    if not arms:
        raise UsageError("Every selected row has more images a class than --reduce allows.")
    departures += describe_departures(pairs, seeds, experiment["seeds"])
    first_seed = arms[0].candidates[0]["train.seed"]
    return Study(
        name=name,
        title=experiment["title"],
        seeds=list(range(first_seed, first_seed + seeds)),
        arms=arms,
        sweep=experiment.get("sweep", []),
        notes=[f"The paper states: {experiment['states']}", *dict.fromkeys(notes)],
        paper_unit=experiment["unit"],
        departures=list(dict.fromkeys(departures)),
    )


def _is_control(row: Row, settings: Settings, key: str) -> bool:
    return settings.get(key) == "off" and any(arm.get(key) != "off" for arm in row.arms.values())


def _row(experiment: Mapping[str, Any], name: str, row: Mapping[str, Any]) -> Row:
    data_name = row.get("data") or experiment["data"]
    data = PaperData(data_name, **catalogue.read("datasets")[data_name])
    shared: Settings = {}
    for text in (data.settings, experiment.get("settings", ""), row.get("settings", "")):
        shared |= _settings(text)
    arms = {arm: shared | _settings(text) for arm, text in experiment["arms"].items()}
    if "vary" in row:
        arms |= {point.name: shared | point.choices[0] for point in grid([row["vary"]])}
    return Row(name, data, arms, row.get("published") or experiment.get("published", {}))


def _settings(text: str) -> Settings:
    (point,) = grid(words(text))
    return point.choices[0]
