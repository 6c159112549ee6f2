"""The analyses of the report, for any model or its logits."""

from lowkey.audit.metrics import (
    accuracy_interval,
    class_scores,
    confusion_matrix,
    coverage,
    outcomes,
    reliability,
    score,
)
from lowkey.diagnostics.calibrator import fit_calibrator
from lowkey.diagnostics.features import classifier_features, feature_plane
from lowkey.diagnostics.layers import active_units, weight_histograms
from lowkey.diagnostics.outputs import OutputStatistics, output_statistics

__all__ = [
    "OutputStatistics",
    "accuracy_interval",
    "active_units",
    "class_scores",
    "classifier_features",
    "confusion_matrix",
    "coverage",
    "feature_plane",
    "fit_calibrator",
    "outcomes",
    "output_statistics",
    "reliability",
    "score",
    "weight_histograms",
]
