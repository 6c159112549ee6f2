"""From evidence to the calibration, the label noise, the suspects and the warnings of a run."""

from dataclasses import dataclass, replace

from lowkey.audit.calibration import FEW_IMAGES, Calibration, fit_calibration
from lowkey.audit.curve import Curve, fit_curve
from lowkey.audit.evidence import Evidence
from lowkey.audit.familiarity import Familiar, fit_familiar
from lowkey.audit.suspects import Suspects, suspects_from_logits
from lowkey.console import Notice


@dataclass(frozen=True)
class Verdict:
    calibration: Calibration
    curve: Curve | None
    suspects: Suspects
    warnings: list[Notice]
    familiar: Familiar | None


def audit(evidence: Evidence) -> Verdict:
    val, folds, labels = evidence.val, evidence.out_of_fold, evidence.train.labels
    # A head has judged every training label, which says more than a small validation set.
    of_folds = fit_calibration(*folds.fair()) if folds else Calibration()
    calibration, curve = of_folds, None
    if val and folds and len(val.images) < FEW_IMAGES:
        # So few images move the head's temperature only on clear evidence.
        logits, given = val.fair()
        further = fit_calibration(logits / of_folds.temperature, given, of_folds.noise_rate)
        calibration = replace(of_folds, temperature=of_folds.temperature * further.temperature)
    elif val:
        calibration = fit_calibration(*val.fair(), of_folds.noise_rate)
        if evidence.mode == "scratch":  # on pretrained features a curve gains nothing
            curve = fit_curve(*val.fair(), calibration)

    if folds:
        suspects = suspects_from_logits(folds.logits, labels, of_folds)
    else:
        assert evidence.dynamics is not None
        suspects = evidence.dynamics.suspects(labels, calibration.noise_rate)
    familiar = fit_familiar(evidence.known, val) if evidence.known else None
    return Verdict(calibration, curve, suspects, _warnings(calibration, curve, evidence), familiar)


def _warnings(calibration: Calibration, curve: Curve | None, evidence: Evidence) -> list[Notice]:
    warnings = []
    if calibration.noise_rate:
        message = f"About {calibration.noise_rate:.0%} of the labels look wrong."
        warnings.append(Notice(code="label-noise", message=message))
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
