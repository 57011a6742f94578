"""Finding the patients of any cohort who violate a rule."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import polars as pl

from ehrsatz.arrays import Array
from ehrsatz.cohort import PATIENT, Cohort
from ehrsatz.conditions import ConditionEvaluator
from ehrsatz.encoding.spec import CompiledRule
from ehrsatz.rules.scope import ShardReader


def find_rule_violations(
    cohort: Cohort, rules: Mapping[str, str], compiled: Mapping[str, CompiledRule]
) -> dict[str, Array]:
    """Return the mask of violating patients for each of `rules`, by name. `compiled` is from `compile_rules`."""
    masks = ConditionEvaluator(cohort).find_violations(
        {name: text for name, text in rules.items() if text not in compiled}
    )
    constraint_rules = {name: compiled[text] for name, text in rules.items() if text in compiled}
    masks |= {name: np.zeros(len(cohort), bool) for name in constraint_rules}
    shards = cohort.split_into_shards() if constraint_rules and len(cohort) else []
    for index in range(len(shards)):
        reader = ShardReader(cohort.normalized.schema, partial(shards.__getitem__, index))
        for name, rule in constraint_rules.items():
            # Shards take patients in turn.
            masks[name][index :: len(shards)][_find_violating_patients(rule, reader).to_numpy()] = True
    return {name: masks[name] for name in rules}


def _find_violating_patients(rule: CompiledRule, reader: ShardReader) -> pl.Series:
    if item := rule.era_table:
        tables = {name: reader.read_table(name) for name in (item.table, item.source)}
        return item.compare_rows(reader.schema, tables).filter("is_violation")[PATIENT]
    data = reader.read_with_context(rule.table)
    results = rule.constraints.iterate_violations(data, reader.read_children(rule.constraints))
    mask, patients = next(result[1:] for result in results if result[0] == rule.statement)
    for name in (item.column for item in rule.constraints.ranges if item.value is not None):
        mask &= data.rows[name].is_not_null()  # a comparison with a missing value violates no rule
    return patients.filter(mask)
