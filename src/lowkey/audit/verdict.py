"""From evidence to the calibration, the label noise, the suspects and the warnings of a run."""

from dataclasses import dataclass

from lowkey.audit.calibration import FEW_IMAGES, Calibration, fit_calibration
from lowkey.audit.curve import Curve, fit_curve
from lowkey.audit.evidence import Evidence
from lowkey.audit.suspects import Suspects, suspects_from_logits
from lowkey.console import Notice


@dataclass(frozen=True)
class Verdict:
    calibration: Calibration
    curve: Curve | None
    suspects: Suspects
    warnings: list[Notice]


def audit(evidence: Evidence) -> Verdict:
    val, folds, labels = evidence.val, evidence.out_of_fold, evidence.train.labels
    # A head has judged every training label, which says more than a small validation set.
    of_folds = fit_calibration(*folds.fair()) if folds else Calibration()
    calibration, curve = Calibration(), None
    if evidence.mode == "head" and (val is None or len(val.images) < FEW_IMAGES):
        calibration = of_folds
    elif val:
        calibration = fit_calibration(*val.fair(), of_folds.noise_rate)
        if evidence.mode == "scratch":  # on pretrained features a curve gains nothing
            curve = fit_curve(*val.fair(), calibration)

    if folds:
        suspects = suspects_from_logits(folds.logits, labels, of_folds)
    else:
        assert evidence.dynamics is not None
        suspects = evidence.dynamics.suspects(labels, calibration.noise_rate)
    return Verdict(calibration, curve, suspects, _warnings(calibration, curve))


def _warnings(calibration: Calibration, curve: Curve | None) -> list[Notice]:
    warnings = []
    if calibration.noise_rate:
        message = f"About {calibration.noise_rate:.0%} of the labels look wrong."
        warnings.append(Notice(code="label-noise", message=message))
    if calibration.temperature == 1 and curve is None:
        message = (
            "The confidences are not calibrated, since too few images were held out. "
            f"--set data.validation={FEW_IMAGES} holds out enough."
        )
        warnings.append(Notice(code="uncalibrated", message=message))
    return warnings
