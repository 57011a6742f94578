"""Preparation of a study cohort from a raw extract. The result is still real patient data."""

from ehrsatz.preparation.codes import reduce_codes, to_matrix
from ehrsatz.preparation.orderings import propose_orderings
from ehrsatz.preparation.selection import Selection, select
from ehrsatz.preparation.statistics import compute_code_statistics

__all__ = ["Selection", "compute_code_statistics", "propose_orderings", "reduce_codes", "select", "to_matrix"]
