"""The page's opening: how good the model is, whether to trust it, and what to look at next."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lowkey.audit.gap import describe_gap
from lowkey.audit.metrics import (
    ECE_BINS,
    Outcomes,
    accuracy_interval,
    class_scores,
    reliability,
)
from lowkey.audit.priors import is_uneven
from lowkey.console import counted
from lowkey.report.blocks import Finding, Table
from lowkey.report.confidence import thresholds
from lowkey.report.privacy import without_folders
from lowkey.report.reading import HeldOut, ShownRun, scored

SURE = 0.9
CLOSE_ENOUGH = 0.03  # an ECE below this matters to few uses
FAR_OFF = 0.1
FEW_IMAGES = 30
GOOD, TRUST, NEXT = "How good is it?", "Can its confidence be trusted?", "What to look at next"


def run_findings(shown_run: ShownRun) -> list[Finding]:
    held_out = shown_run.held_out
    evaluate = "Score it on images from where it will be used: "
    evaluate += shown_run.command("evaluate {run} NEW_DATA")
    if held_out is None:
        found = [
            Finding(GOOD, ["Not known: no images were held out from training."]),
            Finding(TRUST, ["Not known. No temperature could be fitted without held-out images."]),
            Finding(NEXT, [evaluate, *_data_advice(shown_run)]),
        ]
    else:
        advice = [
            *_worst_confusion(shown_run, held_out),
            *_use_advice(shown_run, held_out),
            *_data_advice(shown_run),
        ]
        found = [
            _quality(shown_run, held_out),
            _trust(shown_run, held_out),
            Finding(NEXT, [*advice, evaluate]),
        ]
    # The gap is beside the score already.
    warnings = [w["message"] for w in shown_run.summary.get("warnings", []) if w["code"] != "gap"]
    return found + [Finding("Warnings", without_folders(warnings))] * bool(warnings)


def _is_uneven(shown_run: ShownRun, held_out: HeldOut) -> bool:
    counts = held_out.labels.bincount().tolist()
    return is_uneven(shown_run.summary.get("class_counts", counts)) or is_uneven(counts)


def _stored_scores(shown_run: ShownRun, held_out: HeldOut) -> Mapping[str, Any]:
    return shown_run.summary["test" if held_out.split == "test" else "val"] or {}


def _label_doubt(shown_run: ShownRun, held_out: HeldOut) -> str:
    """Why the held-out labels may be wrong, or nothing if there is no sign of that."""
    rate = shown_run.summary["noise_rate"]
    if shown_run.config.data.label_noise != "off":
        return "Noise was injected into these labels" if held_out.split == "val" else ""
    if not rate:
        return ""
    if held_out.split == "val":
        return f"About {rate:.0%} of these labels look wrong"
    return f"About {rate:.0%} of the validation labels look wrong, and the test labels may be alike"


def _quality(shown_run: ShownRun, held_out: HeldOut) -> Finding:
    count, right = len(held_out.labels), int(held_out.scaled.correct.sum())
    stored = _stored_scores(shown_run, held_out)
    # Related images are right or wrong together, and so say less than their number.
    low, high = accuracy_interval(right / count, stored.get("groups", count))
    doubt = _label_doubt(shown_run, held_out)
    verb = "agrees with the label on" if doubt else "is right on"
    commonest = int(held_out.labels.bincount().max()) / count
    sentences = [
        f"It {verb} {right:,} of {counted(count, held_out.name + ' image')}. "
        f"On more images like them, expect {low:.1%} to {high:.1%} (95% interval).",
        f"Always naming the commonest class would score {commonest:.1%}.",
    ]
    if low <= commonest:
        sentences.append("These images do not show that it does better than that.")
    if doubt:
        sentences.append(f"{doubt}. Wrong labels make a good model look worse than it is.")
    if gap := describe_gap(shown_run.summary["val"], shown_run.summary["test"]):
        is_injected = shown_run.config.data.label_noise != "off"
        sentences += [] if is_injected else [gap]
    if held_out.split == "val":
        sentences.append("There was no test split.")
        if shown_run.summary["mode"] == "head" or shown_run.config.train.select == "best":
            sentences.append("These images also helped to choose the model, which flatters it.")
    unit = "agreement with the labels" if doubt else f"{held_out.name} accuracy"
    if choice := shown_run.summary.get("choice"):
        sentences.append(choice)
    if not _is_uneven(shown_run, held_out):
        return Finding(GOOD, sentences, f"{right / count:.1%}", unit)
    each = class_scores(held_out.scaled.predicted, held_out.labels, len(shown_run.classes))
    weakest = int(each.recall.nan_to_num(2).argmin())
    images, recall = int(each.images[weakest]), float(each.recall[weakest])
    lead = (
        "The classes are uneven, so this figure counts each alike. It finds "
        f"{recall * images:,.0f} of {counted(images, 'image')} of “{shown_run.classes[weakest]}”"
    )
    if recall:
        lead += (
            f", and is right {each.precision[weakest]:.0%} of the times that it names that class."
        )
    lead = lead.removesuffix(".") + "."
    return Finding(GOOD, [lead, *sentences], f"{each.recall.nanmean():.1%}", f"balanced {unit}")


def _trust(shown_run: ShownRun, held_out: HeldOut) -> Finding:
    result = held_out.scaled
    ece, chance = result.score()["ece"], _chance_ece(result)
    confidence, accuracy = float(result.confidence.mean()), float(result.correct.double().mean())
    doubt = _label_doubt(shown_run, held_out)
    if doubt and (held_out.split == "val" or ece > CLOSE_ENOUGH):
        verdict = "These labels cannot tell: against wrong ones, a sound model looks too sure."
    elif len(result.correct) < FEW_IMAGES or (ece <= chance and chance > 2 * CLOSE_ENOUGH):
        verdict = "These images are too few to tell closely."
    elif ece <= CLOSE_ENOUGH:
        verdict = "Yes, on images like these."
    elif ece <= chance:
        verdict = "As far as these images show."
    else:
        fault = "sure" if confidence > accuracy else "unsure"
        if abs(confidence - accuracy) < ece / 2:
            fault = "sure of some images and too unsure of others"
        verdict = f"{'No' if ece > FAR_OFF else 'Only roughly'}: it is too {fault}."
    sentences = [
        verdict,
        f"Its mean confidence is {confidence:.1%}, for a score of {accuracy:.1%}.",
    ]
    if CLOSE_ENOUGH < ece <= chance:
        sentences.append(f"Chance alone can leave a gap of {100 * chance:.1f} points here.")
    if len(sure := result.correct[result.confidence >= SURE]):
        sentences.append(
            f"It is at least {SURE:.0%} sure of {counted(len(sure), 'image')}, "
            f"and matches the label on {int(sure.sum()):,} of them."
        )
    if held_out.split == "val" and shown_run.summary["temperature"] != 1:
        sentences.append("These same images helped to set its temperature.")
    if strange := _stored_scores(shown_run, held_out).get("unfamiliar"):
        sentences.append(f"It flags {counted(strange, 'image')} as unlike its training images.")
    return Finding(TRUST, sentences, f"{100 * ece:.1f} points", "calibration error (ECE)")


def _chance_ece(result: Outcomes) -> float:
    """An ECE that a perfectly calibrated model seldom exceeds on this many images.

    Each bin's gap is then near normal, so the ECE is a sum of half-normals: this is its mean plus
    two standard deviations.
    """
    bins = reliability(result.confidence, result.correct, ECE_BINS)
    variances = (bins.counts * bins.confidence * (1 - bins.confidence)).nan_to_num()
    mean = math.sqrt(2 / math.pi) * float(variances.sqrt().sum())
    return (mean + 2 * math.sqrt((1 - 2 / math.pi) * float(variances.sum()))) / len(result.correct)


def _worst_confusion(shown_run: ShownRun, held_out: HeldOut) -> list[str]:
    classes, confusions = shown_run.classes, held_out.confusions()
    totals = held_out.labels.bincount(minlength=len(classes))
    sentences = []
    for (label, predicted), count in confusions[:1]:
        if count > 1:
            sentences.append(
                f"Its commonest mistake is to take “{classes[label]}” for “{classes[predicted]}”: "
                f"{count:,} of {int(totals[label]):,} images."
            )
        sentences.append("The pictures below show the mistakes that it is surest of.")
    if unseen := int((totals == 0).sum()):
        sentences.append(f"No {held_out.name} image checks {counted(unseen, 'class', 'classes')}.")
    return sentences


def _use_advice(shown_run: ShownRun, held_out: HeldOut) -> list[str]:
    sentences, stored = [], _stored_scores(shown_run, held_out)
    would = stored.get("with_balanced_priors")
    if would and _is_uneven(shown_run, held_out):
        sentence = (
            f"With every class taken as equally likely, balanced accuracy is "
            f"{would['balanced_accuracy']:.1%} and accuracy {would['accuracy']:.1%}"
        )
        command = shown_run.command("predict {run} IMAGES --priors balanced")
        helps = would["balanced_accuracy"] > stored["balanced_accuracy"]
        sentences.append(f"{sentence}: {command}" if helps else f"{sentence}, which is no better.")
    if found := thresholds(shown_run, held_out):
        best = min(found, key=lambda threshold: abs(threshold.wanted - 0.95))
        sentences.append(
            f"Answering only where it is {best.confidence:.0%} sure keeps {best.kept:.0%} of the "
            f"images, and scores {best.accuracy:.1%} on them: "
            + shown_run.command(f"predict {{run}} IMAGES --min-confidence {best.confidence:g}")
        )
    return sentences


def _data_advice(shown_run: ShownRun) -> list[str]:
    sentences = []
    if count := shown_run.summary["suspect_count"]:
        where = shown_run.command("review {run}") if shown_run.can_review else "suspects.csv."
        sentences.append(f"Check {counted(count, 'suspect image')}: {where}")
    if count := len(shown_run.summary["skipped"]):
        command = shown_run.command("inspect {data}{columns}")
        sentences.append(f"{counted(count, 'file')} could not be used. To see why: {command}")
    return sentences


def comparison_findings(shown_runs: Sequence[ShownRun]) -> list[Finding]:
    runs = scored(shown_runs)
    advice = Finding(
        NEXT,
        [
            "The figures below overlay the runs.",
            "One run of each cannot tell a method from a lucky seed: lowkey compare can.",
        ],
    )
    if len(runs) < 2 or not all(_same_images(runs[0], run) for run in runs):
        reason = "The runs were not scored on the same images, so their scores do not rank them."
        return [Finding("Which is best?", [reason]), advice]
    scores = [(shown_run.label, held_out.scaled.score()) for shown_run, held_out in runs]
    (first, best), (second, runner_up) = sorted(scores, key=lambda s: -s[1]["accuracy"])[:2]
    (closest, low), *_, (farthest, high) = sorted(scores, key=lambda s: s[1]["ece"])
    bounds = accuracy_interval(best["accuracy"], best["count"])
    quality = [
        f"On {counted(best['count'], runs[0][1].name + ' image')}, {first} scores "
        f"{best['accuracy']:.1%} (95% interval {bounds[0]:.1%} to {bounds[1]:.1%}), "
        f"and {second} {runner_up['accuracy']:.1%}."
    ]
    trust = [
        f"Confidence misses accuracy by {100 * low['ece']:.1f} points on average for {closest}, "
        f"and by {100 * high['ece']:.1f} for {farthest}."
    ]
    if doubt := next(filter(None, (_label_doubt(*run) for run in runs)), ""):
        quality.append(f"{doubt}, which lowers the scores.")
        trust.append("Against wrong labels, a sound model looks too sure.")
    return [
        Finding("Which is best?", quality, f"{best['accuracy']:.1%}", "highest accuracy"),
        Finding(TRUST, trust, f"{100 * low['ece']:.1f} points", "lowest calibration error (ECE)"),
        advice,
    ]


def _same_images(one: tuple[ShownRun, HeldOut], other: tuple[ShownRun, HeldOut]) -> bool:
    return (
        one[0].classes == other[0].classes
        and one[1].names == other[1].names
        and torch.equal(one[1].labels, other[1].labels)
    )


def run_table(shown_runs: Sequence[ShownRun]) -> Table:
    header = ["Run", "Accuracy", "Scored on", "Mean |output|", "Model", "Output Decay β", "Depth"]
    header += ["Selected epoch", "Training"]
    rows = []
    for shown_run in shown_runs:
        summary, held_out = shown_run.summary, shown_run.held_out
        scores = ["–", "nothing", "–"]
        if held_out:
            scores = [
                f"{held_out.scaled.correct.double().mean():.2%}",
                f"{len(held_out.labels):,} {held_out.name}",
                f"{held_out.mean_abs_output:.3g}",
            ]
        rows.append(
            [
                shown_run.label,
                *scores,
                summary["model"].removeprefix("timm/"),
                f"{summary['output_decay']:.3g}" if summary["output_decay"] else "off",
                summary["depth"]["schedule"] if summary["depth"] else "constant",
                f"{summary['selected_epoch']} of {len(shown_run.epochs)}"
                if shown_run.epochs
                else "–",
                f"{summary['train_seconds']:,.1f} s",
            ]
        )
    return Table("", header, rows)
