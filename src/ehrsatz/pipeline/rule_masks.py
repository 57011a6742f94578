"""The schema's rules as pairs of token groups that a model must not give one patient.

This covers a rule that forbids two conditions together, each on one patient column or code. A constraint, or else
rejection sampling, enforces any other rule.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import polars as pl

from ehrsatz.arrays import Array
from ehrsatz.arrays.token_sequences import FIRST_BIN, MISSING, Vocabulary
from ehrsatz.arrays.token_statistics import TokenStatistics
from ehrsatz.cohort import Cohort, Schema, Table
from ehrsatz.cohort.column import DATE_TYPES
from ehrsatz.conditions import ConditionEvaluator, parse_statement
from ehrsatz.conditions.syntax import Atom, BooleanOp, Compare, ConditionError, Has, Missing, Not, Predicate
from ehrsatz.encoding import Encoding
from ehrsatz.encoding.spec import TableConstraints

_KEY = "__probe"


def add_rule_pairs(statistics: TokenStatistics, encoding: Encoding) -> TokenStatistics:
    """Return `statistics` with the pairs that the rules forbid."""
    vocabulary, pairs = Vocabulary(encoding.layout), [statistics.forbidden_patient_pairs]
    for rule in encoding.normalized_schema.rules.values():
        try:
            conjuncts = _list_conjuncts(Not(parse_statement(rule)))
        except ConditionError:  # only a constraint can state it
            continue
        if len(conjuncts) == 2:
            first, second = (_find_token_groups(conjunct, encoding, vocabulary) for conjunct in conjuncts)
            rule_pairs = np.stack(np.meshgrid(first, second), 2).reshape(-1, 2)
            pairs += [rule_pairs, rule_pairs[:, ::-1]]
    return replace(statistics, forbidden_patient_pairs=np.unique(np.concatenate(pairs), axis=0).astype(np.int32))


def _list_conjuncts(predicate: Predicate) -> tuple[Predicate, ...]:
    while isinstance(predicate, Not) and isinstance(predicate.predicate, Not):
        predicate = predicate.predicate.predicate
    return predicate.predicates if isinstance(predicate, BooleanOp) and predicate.operator == "and" else (predicate,)


def _find_token_groups(predicate: Predicate, encoding: Encoding, vocabulary: Vocabulary) -> Array:
    """Return the token groups that alone make `predicate` true, by evaluating it on one patient for each token."""
    schema = encoding.normalized_schema
    column_names = {
        text.lower()
        for name, table in schema.tables.items()
        for column in table.columns
        for text in (column, f"{name}.{column}")
    }
    variables = (
        _list_variables(encoding, vocabulary) if _is_monotonic(predicate, column_names, is_negated=False) else ()
    )
    for table_name, column_name, tokens, values in variables:
        column = schema.tables[table_name].columns[column_name].model_copy(update={"missing": []})
        if column.type in DATE_TYPES and not isinstance(
            predicate.predicate if isinstance(predicate, Not) else predicate, Missing
        ):
            continue  # a date's tokens are offsets
        if values.dtype.is_float():
            column = column.model_copy(update={"type": "decimal", "decimal_mark": "."})
        is_static = table_name == schema.patients
        probe_table = Table(key=_KEY, kind=None if is_static else column_name, columns={column_name: column})
        probe_schema = Schema(patients=table_name if is_static else None, tables={table_name: probe_table})
        probe_rows = pl.DataFrame({column_name: values}).with_row_index(_KEY).lazy()
        try:
            is_true = ConditionEvaluator(Cohort({table_name: probe_rows}, probe_schema)).evaluate_predicate(predicate)
        except ConditionError:
            continue
        if is_true.any():
            return np.setdiff1d(vocabulary.token_group[tokens[is_true]], vocabulary.token_group[tokens[~is_true]])
    return np.zeros(0, np.int32)


def _is_monotonic(predicate: Predicate, column_names: set[str], *, is_negated: bool) -> bool:
    """Return whether `predicate` is about one column, and no further row could make it false again."""
    match predicate:
        case Not(operand):
            return _is_monotonic(operand, column_names, is_negated=not is_negated)
        case BooleanOp(_, operands):
            subjects = {operand.left if isinstance(operand, Compare) else operand for operand in operands}
            return len(subjects) == 1 and all(
                _is_monotonic(operand, column_names, is_negated=is_negated) for operand in operands
            )
        case Has(target):
            return not is_negated and (
                isinstance(target, Atom) or _is_monotonic(target, column_names, is_negated=False)
            )
        case Compare(Atom(), _, Atom(text, is_quoted)):
            return is_quoted or text.lower() not in column_names
    return isinstance(predicate, Missing) and isinstance(predicate.value, Atom)


def _list_variables(encoding: Encoding, vocabulary: Vocabulary) -> Iterator[tuple[str, str, Array, pl.Series]]:
    """Yield (table, column, tokens, values) for each patient column and type column. A bin gives both of its ends."""
    schema, first_tokens = encoding.normalized_schema, vocabulary.token_offsets
    constraints = encoding.constraints.get(schema.patients or "", TableConstraints())
    derived = {lookup.column for lookup in constraints.lookups} | {formula.column for formula in constraints.formulas}
    derived |= {item.column for item in constraints.aggregates}
    derived |= {*constraints.list_gap_columns()} - set(schema.patient_table.get_columns_of_type(*DATE_TYPES))
    derived |= {offset.column for offset in constraints.date_offsets} - set(
        schema.patient_table.get_columns_of_type(*DATE_TYPES)
    )
    for field in (encoding.fields[index] for index in encoding.static_fields):
        if field.feature is None or field.column not in schema.patient_table.columns or field.column in derived:
            continue
        if field.bins:
            tokens = np.append(MISSING, np.tile(FIRST_BIN + np.arange(len(field.bins)), 2))
            values = pl.Series([None, *field.bins.lower_bounds, *field.bins.upper_bounds], dtype=pl.Float64)
        else:
            tokens, values = np.arange(len(field.choices) + 1), pl.Series([None, *field.choices], dtype=pl.String)
        yield schema.patients or "", field.column, first_tokens[field.feature] + tokens, values
    codes: dict[str, dict[int, str]] = {}  # by table, then by token
    for index, event_type in enumerate(encoding.event_types):
        if event_type.value is not None:
            codes.setdefault(event_type.table, {})[first_tokens[vocabulary.event_type_feature] + index] = (
                event_type.value
            )
        elif (subcode := encoding.get_subcode_field(event_type)) and subcode.feature is not None:
            codes.setdefault(event_type.table, {}).update(enumerate(subcode.choices, first_tokens[subcode.feature] + 1))
    for name, table_codes in codes.items():
        yield name, schema.tables[name].kind or "", np.array(list(table_codes)), pl.Series(table_codes.values())
