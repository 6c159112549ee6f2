"""From evidence to the calibration, the label noise, the suspects and the warnings of a run."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lowkey.audit.calibration import FEW_IMAGES, Calibration
from lowkey.audit.curve import Curve, fit_curve
from lowkey.audit.evidence import Evidence
from lowkey.audit.familiarity import Familiar, fit_familiar
from lowkey.audit.suspects import Suspect, judge_labels, list_suspects, off_topic
from lowkey.console import Notice

NAMED_CONFUSIONS = 10
GLARING = 0.9


@dataclass(frozen=True)
class Verdict:
    calibration: Calibration
    curve: Curve | None
    noise_rate: float
    confusions: list[tuple[str, str, float]]  # a true class, a label, and the share given it
    suspects: list[Suspect]
    trusted: Tensor  # the rows of the training images that are no suspects, surest first
    warnings: list[Notice]
    familiar: Familiar | None


def audit(evidence: Evidence) -> Verdict:
    of_train, calibration = _calibrations(evidence)
    curve = None
    if evidence.val and evidence.mode == "scratch":  # on pretrained features a curve gains nothing
        curve = fit_curve(*evidence.val.fair(), calibration)
    noisier = max(of_train, calibration, key=lambda each: each.noise_rate)
    found = noisier.noise.confusions(NAMED_CONFUSIONS) if noisier.noise else []
    confusions = [(evidence.classes[true], evidence.classes[given], s) for true, given, s in found]
    return Verdict(
        calibration,
        curve,
        noisier.noise_rate,
        confusions,
        *_suspects(evidence, of_train, calibration),
        warnings=[*_noise_warning(noisier, confusions), *_warnings(calibration, curve, evidence)],
        familiar=fit_familiar(evidence.known, evidence.val) if evidence.known else None,
    )


def _calibrations(evidence: Evidence) -> tuple[Calibration, Calibration]:
    """That of the logits by which the training labels are judged, and that of the model."""
    val, folds, dynamics = evidence.val, evidence.out_of_fold, evidence.dynamics
    if folds:
        of_folds = folds.calibration()
        if val is None:
            return of_folds, of_folds
        # A few images move a head's temperature only on clear evidence.
        start = of_folds.temperature if len(val.images) < FEW_IMAGES else 1.0
        return of_folds, val.calibration(of_folds.noise, start=start)
    assert dynamics
    groups = evidence.train.groups
    if val is None:
        return dynamics.calibration(evidence.train.labels, groups=groups), Calibration()
    of_val = val.calibration()
    of_train = dynamics.calibration(evidence.train.labels, of_val.noise, groups=groups)
    if evidence.taught and of_val.noise:
        return of_train, val.calibration(taught=True)
    if of_train.noise_rate > of_val.noise_rate:  # the training labels are more, and may show more
        return of_train, val.calibration(of_train.noise)
    return of_train, of_val


def _suspects(
    evidence: Evidence, of_train: Calibration, of_model: Calibration
) -> tuple[list[Suspect], Tensor]:
    """The suspects of every split, and the training images that can be trusted."""
    folds, known, classes = evidence.out_of_fold, evidence.known, len(evidence.classes)
    logits_of = (
        folds.logits.__getitem__ if folds else evidence.dynamics and evidence.dynamics.logits
    )
    assert logits_of
    opinions = {"train": judge_labels(logits_of, evidence.train.labels, classes, of_train)}
    strays = {"train": off_topic(folds, folds)} if folds else {}
    for split, scored in evidence.held_out.items():
        # Test labels are often made with more care, so they must show noise of their own.
        calibration = scored.calibration() if split == "test" else of_model
        opinion = judge_labels(
            scored.logits.__getitem__, scored.images.labels, classes, calibration
        )
        if split == "test" and not calibration.noise:
            opinion.listed.logical_and_(opinion.doubt > GLARING)
        opinions[split] = opinion
        if known and evidence.mode != "scratch":
            strays[split] = off_topic(scored, known)
    suspects = list_suspects(evidence.images, opinions, strays, evidence.reviewed)
    order = opinions["train"].doubt.argsort(stable=True)
    listed = torch.tensor(
        [each.row for each in suspects if each.split == "train"], dtype=torch.long
    )
    return suspects, order[~torch.isin(order, listed)]


def _noise_warning(fit: Calibration, confusions: list[tuple[str, str, float]]) -> list[Notice]:
    message = f"About {fit.noise_rate:.0%} of the labels look wrong."
    if named := [f"{s:.0%} of “{true}” as “{given}”" for true, given, s in confusions[:3]]:
        message += f" The commonest mistakes are to label {', '.join(named)}."
    return [Notice(code="label-noise", message=message)] if fit.noise else []


def _warnings(calibration: Calibration, curve: Curve | None, evidence: Evidence) -> list[Notice]:
    warnings = []
    if calibration.temperature == 1 and curve is None:
        advice = f"That takes {FEW_IMAGES} validation images: add more."
        is_supplied = evidence.val and evidence.val.images.store is not evidence.train.store
        if not is_supplied and len(evidence.train) >= 2 * FEW_IMAGES:
            advice = f"--set data.validation={FEW_IMAGES} holds out enough."
        message = (
            f"The confidences are not calibrated, since too few images were held out. {advice}"
        )
        warnings.append(Notice(code="uncalibrated", message=message))
    return warnings
