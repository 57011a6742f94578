"""The data model: a `Schema`, inferred or declared, and a `Cohort` of tables that conform to it."""

from ehrsatz.cohort.cohort import Cohort
from ehrsatz.cohort.column import Column
from ehrsatz.cohort.limits import MIN_COHORT_SIZE
from ehrsatz.cohort.linking import PATIENT
from ehrsatz.cohort.schema import Schema, Table
from ehrsatz.cohort.storage import Storage

__all__ = ["MIN_COHORT_SIZE", "PATIENT", "Cohort", "Column", "Schema", "Storage", "Table"]
