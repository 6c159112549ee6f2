"""Output Decay: a penalty that keeps a classifier's logits small."""

from lowkey.decay.criterion import OutputDecay
from lowkey.decay.penalties import confidence_penalty, output_decay
from lowkey.decay.strength import auto_beta, beta_for_cap, confidence_cap

__all__ = [
    "OutputDecay",
    "auto_beta",
    "beta_for_cap",
    "confidence_cap",
    "confidence_penalty",
    "output_decay",
]
