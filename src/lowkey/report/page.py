"""The report on runs and studies."""

from collections.abc import Sequence
from pathlib import Path

from lowkey.console import counted
from lowkey.errors import UsageError
from lowkey.report import arms, curves, findings, observation
from lowkey.report.blocks import Block, LeftOut, Page
from lowkey.report.canvas import house_style
from lowkey.report.confidence import confidence_blocks
from lowkey.report.internals import internal_blocks
from lowkey.report.mistakes import mistake_blocks
from lowkey.report.privacy import without_folders
from lowkey.report.reading import ShownRun, read_folders
from lowkey.report.rendering import write_page
from lowkey.runs.folder import Run


def write_report(
    paths: Sequence[Path],
    out: Path | None = None,
    *,
    figures: Path | None = None,
    format: str = "png",
) -> Path:
    """Write one offline page on finished runs and studies, and return its path.

    `out` is an HTML file or a folder, by default the first of `paths`. With `figures`, each figure
    is also saved in that folder, as `png`, `pdf` or `svg`.
    """
    folders = [Path(path).expanduser() for path in paths]
    saved = Path(figures).expanduser() if figures else None
    with house_style():
        page = build_page(folders)
        return write_page(page, Path(out or folders[0]).expanduser(), saved, format)


def build_page(paths: Sequence[Path]) -> Page:
    if observed := [path for path in paths if (path / observation.FILE).is_file()]:
        if len(paths) > 1:
            raise UsageError(f"{observed[0]} is from lowkey observe, and needs a page of its own.")
        results = Run(paths[0]).record(observation.FILE, observation.Observations)
        return observation.observation_page(without_folders(results))
    studies, shown_runs, hidden = read_folders(paths)
    sections: dict[str, list[Block]] = {}
    for number, study in enumerate(studies, 1):
        title, prefix = (
            (f"Arms: {study.label}", f"study-{number}-") if studies[1:] else ("Arms", "")
        )
        sections[title] = list(arms.study_blocks(study.results, prefix))
    if shown_runs:
        sections |= _run_sections(shown_runs, hidden)
    caveat = " ".join(dict.fromkeys(study.results["reduced"] or "" for study in studies)).strip()
    if studies:
        title = " · ".join(study.results["title"] or study.label for study in studies)
        count = sum(len(arm["runs"]) for study in studies for arm in study.results["arms"])
        found = [each for study in studies for each in arms.study_findings(study.results)]
        return Page(title, counted(count, "finished run"), found, sections, caveat)
    if len(shown_runs) > 1:
        names = ", ".join(shown_run.label for shown_run in shown_runs)
        return Page(
            f"{len(shown_runs)} runs", names, findings.comparison_findings(shown_runs), sections
        )
    summary = shown_runs[0].summary
    subtitle = f"{summary['model']} on {summary['data']}, {len(summary['classes']):,} classes"
    return Page(shown_runs[0].label, subtitle, findings.run_findings(shown_runs[0]), sections)


def _run_sections(shown_runs: Sequence[ShownRun], hidden: int) -> dict[str, list[Block]]:
    runs: list[Block] = [findings.run_table(shown_runs)]
    if hidden:
        reason = f"Figures overlay {len(shown_runs)} runs at most. Name others to lowkey report."
        runs.append(LeftOut(counted(hidden, "further run"), reason))
    sections = {
        "Runs": runs,
        "Mistakes": list(mistake_blocks(shown_runs)),
        "Confidence": list(confidence_blocks(shown_runs)),
        "Training": list(curves.error_blocks(shown_runs)),
        "Outputs": list(curves.output_blocks(shown_runs)),
        "Depth": list(curves.depth_blocks(shown_runs)),
        "Inside the network": list(internal_blocks(shown_runs)),
    }
    if len(shown_runs) > 1:  # what overlays the runs comes first
        sections["Mistakes"] = sections.pop("Mistakes")
    return sections
