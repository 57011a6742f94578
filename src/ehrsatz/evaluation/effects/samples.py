"""The three samples of patients, and the minimum counts that a coefficient needs in them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ehrsatz.arrays import Array

SELECTION, REAL, SYNTHETIC = range(3)
MIN_CELL_PATIENTS = 10  # below this, a log odds ratio is too biased to compare
MIN_SELECTION_CELL_PATIENTS = 3


@dataclass(frozen=True)
class Samples:
    """Indices into `CombinedCohorts`. The arrays of this package have one row for each of `patient_indices`.

    Regressions are chosen by their effects in `selection`. If it is independent of `real` and `synthetic`, the choice
    biases neither estimate.
    """

    selection: Array
    real: Array
    synthetic: Array
    min_patients: int

    @cached_property
    def patient_indices(self) -> Array:
        return np.concatenate([self.selection, self.real, self.synthetic])

    @cached_property
    def labels(self) -> Array:
        """`SELECTION`, `REAL` or `SYNTHETIC`, for each of `patient_indices`."""
        return np.repeat([SELECTION, REAL, SYNTHETIC], [len(self.selection), len(self.real), len(self.synthetic)])

    @property
    def min_real_count(self) -> float:
        """The minimum cell in `real`. It grows if `synthetic` is smaller, so that the cell is expected there too."""
        return max(self.min_patients, MIN_CELL_PATIENTS * max(1, len(self.real) / max(len(self.synthetic), 1)))

    @property
    def min_selection_count(self) -> float:
        """The minimum cell in `selection`. It is stricter in proportion, so that `min_real_count` rarely selects."""
        return max(MIN_SELECTION_CELL_PATIENTS, 1.5 * self.min_real_count * len(self.selection) / len(self.real))
