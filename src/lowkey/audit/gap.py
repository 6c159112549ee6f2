"""Whether the validation and the test split tell the same story."""

import math
from collections.abc import Mapping
from typing import Any

SMALLEST_GAP = 0.03
SIGMAS = 2.0


def describe_gap(val: Mapping[str, Any] | None, test: Mapping[str, Any] | None) -> str:
    """A sentence on two of a summary's scores, or nothing where chance explains their gap."""
    if not val or not test:
        return ""
    variance = sum(
        each["accuracy"] * (1 - each["accuracy"]) / each.get("groups", each["count"])
        for each in (val, test)
    )
    gap = val["accuracy"] - test["accuracy"]
    if abs(gap) <= max(SMALLEST_GAP, SIGMAS * math.sqrt(variance)):
        return ""
    cause = "The test images differ from the training images, or those are related to each other"
    if gap < 0:
        cause = "The test images are easier, or their labels are cleaner"
    recalls = {name: own["recall"] for name, own in val.get("classes", {}).items()}
    at_test_mix = sum(
        (recalls.get(name) or 0) * own["count"] for name, own in test.get("classes", {}).items()
    )
    if recalls and abs(at_test_mix / test["count"] - test["accuracy"]) < abs(gap) / 2:
        cause = "Most of that is the test split's different mix of classes"
    return (
        f"Validation scores {val['accuracy']:.1%} and the test split {test['accuracy']:.1%}, "
        f"a gap of {100 * abs(gap):.1f} points. {cause}."
    )
