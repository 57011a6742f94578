"""Regressions that are chosen from the real data by a general rule, and fitted to real and synthetic patients."""

from ehrsatz.evaluation.effects.estimation import Effect, estimate_effects
from ehrsatz.evaluation.effects.samples import Samples

__all__ = ["Effect", "Samples", "estimate_effects"]
