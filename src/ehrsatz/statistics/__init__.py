"""Every quantity that is taken from the data outside gradient steps. `min_patients` is applied here."""

from ehrsatz.statistics.estimation import Statistics, compute_statistics

__all__ = ["Statistics", "compute_statistics"]
