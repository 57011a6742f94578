"""A cohort's constraints without a model, and the rows of any cohort that violate them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from ehrsatz.cohort import PATIENT, Cohort
from ehrsatz.constraints import IntervalRelation
from ehrsatz.constraints.time_axis import infer_time_axis
from ehrsatz.encoding import preprocessing
from ehrsatz.encoding.preprocessing import Preprocessing
from ehrsatz.encoding.suppression import SuppressedTable
from ehrsatz.rules import compile_rules
from ehrsatz.rules.merging import merge_intervals
from ehrsatz.statistics.binning import fit_row_count_bins
from ehrsatz.statistics.constraint_discovery import discover_constraints
from ehrsatz.statistics.era_tables import complete_code_maps, separate_era_tables
from ehrsatz.statistics.lookup_counts import LookupCounts
from ehrsatz.statistics.preprocessing_parameters import estimate_time_restart


class ViolationCount(NamedTuple):
    row_count: int  # of the rows to which the constraint applies
    violation_count: int
    patients: pl.Series  # the distinct `PATIENT` indices of the violations


class ConstraintChecker:
    """Discovers the constraints of a real cohort that fits in memory, as a fit would."""

    def __init__(self, real: Cohort, min_patients: int) -> None:
        real, schema = real.normalized, real.normalized.schema
        patients = {
            name: real.attach_patients(name).select(PATIENT).drop_nulls().collect()[PATIENT]
            for name in schema.event_tables
        }
        row_count_bins = {
            name: fit_row_count_bins(np.bincount(indices, minlength=len(real)), min_patients)
            for name, indices in patients.items()
            if indices.n_unique() >= min_patients
        }
        parameters = Preprocessing(schema, infer_time_axis(schema, row_count_bins), row_count_bins)
        parameters = replace(parameters, rules=compile_rules(real, min_patients))
        shard = preprocessing.select_modeled_columns(real, parameters)
        shard, parameters = separate_era_tables(shard, parameters, min_patients)
        parameters = discover_constraints(shard, estimate_time_restart(shard, parameters, min_patients), min_patients)
        constraints = {}
        for name, rows in preprocessing.add_times(shard, parameters).tables.items():
            declared = parameters.constraints[name]
            counts = LookupCounts(parameters.wrap_rows, name, declared.lookups)
            counts.add(SuppressedTable(shard.tables[name], shard.tables[name], Counter()))
            update = {
                "lookups": counts.select_frequent(min_patients),
                "intervals": merge_intervals(
                    IntervalRelation.discover(parameters.wrap_rows(name, rows)), declared.intervals
                ),
            }
            constraints[name] = parameters.constraints[name].model_copy(update=update)
        self._parameters = complete_code_maps([real], replace(parameters, constraints=constraints), min_patients)

    def count_violations(self, cohort: Cohort) -> dict[str, ViolationCount]:
        """Check a cohort that has the real one's tables and types. The result has an entry for each statement."""
        return {
            statement: ViolationCount(mask.count(), int(mask.sum()), patients.filter(mask.fill_null(False)).unique())
            for statement, mask, patients in self._iterate_violations(cohort.normalized)
            if statement not in self._parameters.schema.unenforced
        }

    def _iterate_violations(self, cohort: Cohort) -> Iterator[tuple[str, pl.Series, pl.Series]]:
        tables = preprocessing.select_modeled_columns(cohort, self._parameters).tables
        for name, rows in tables.items():
            data, constraints = self._parameters.wrap_rows(name, rows), self._parameters.constraints[name]
            yield from constraints.iterate_violations(data, tables)
        for item in self._parameters.era_tables:
            schema, given = self._parameters.schema, preprocessing.select_table_columns(cohort, item.table)
            eras = item.compare_rows(schema, tables | {item.table: given})
            yield item.describe(schema), eras["is_violation"], eras[PATIENT]
