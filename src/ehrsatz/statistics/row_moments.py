"""The strongest associations within the rows of a table, as moments of the patients."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ehrsatz.arrays import Array
from ehrsatz.arrays.operations import find_run_starts
from ehrsatz.arrays.row_products import RowProducts
from ehrsatz.arrays.summaries import compute_token_scores
from ehrsatz.arrays.token_sequences import FIRST_BIN, TokenSequences, Vocabulary
from ehrsatz.cohort.column import DATE_TYPES
from ehrsatz.encoding import Encoding

_MAX_TABLE_COUNT, _MAX_OWN_VARIABLES, _MAX_STATIC_VARIABLES, _MAX_CLASS_COUNT = 4, 40, 16, 5
_MAX_PAIR_COUNT, _PATIENTS_PER_PAIR, _MIN_Z_SCORE = 150, 6, 2.5  # for each table
_MAX_ROWS_PER_PATIENT = 30  # the network learns the rows of longer records well enough

type _Variables = dict[tuple[str, str | float | None], dict[int, float]]  # by column and class: each token's value


def select_row_products(
    encoding: Encoding, token_counts: Array, sample: TokenSequences, patient_count: int, min_patients: int
) -> RowProducts:
    """Return the pairs of variables that go together in `sample`, in the tables that have two columns or more.

    `token_counts` are those of all `patient_count` patients.
    """
    vocabulary = Vocabulary(encoding.layout)
    static = _list_variables(
        encoding, vocabulary, token_counts, encoding.static_fields, encoding.normalized_schema.patients
    )
    static_variables = list(static.items())[:_MAX_STATIC_VARIABLES]
    variables: list[tuple[int, bool, str, dict[int, float]]] = []  # table, whether it is the row's own, column, values
    for table, own in _list_tables(encoding, vocabulary, token_counts, patient_count)[:_MAX_TABLE_COUNT]:
        variables += [(table, True, column, values) for (column, _), values in list(own.items())[:_MAX_OWN_VARIABLES]]
        variables += [(table, False, column, values) for (column, _), values in static_variables]
    if not variables:
        return RowProducts()
    tables, is_own, columns = (np.array([variable[index] for variable in variables]) for index in range(3))
    entries = [(token, index, value) for index, item in enumerate(variables) for token, value in item[3].items()]
    entry_tokens, entry_variables, entry_values = map(np.array, zip(*entries, strict=True))
    centers = np.zeros(len(variables), np.float32)
    products = RowProducts(entry_tokens, entry_variables, entry_values.astype(np.float32), centers, tables)
    pairs = []
    for table in np.unique(tables).tolist():
        indices, (patients, rows) = np.flatnonzero(tables == table), products.compute_rows(sample, vocabulary, table)
        is_candidate = (is_own[indices, None] | is_own[indices]) & (columns[indices, None] != columns[indices])
        is_candidate &= _find_releasable_pairs(patients, rows != 0, min_patients)
        centers[indices] = rows.mean(0).round(2)
        centered = rows - rows.mean(0)
        variances = (centered**2).T @ centered**2
        z_scores = np.triu(abs(centered.T @ centered) / np.sqrt(variances.clip(1e-9)) * is_candidate, 1)
        ranked = np.argwhere(z_scores > _MIN_Z_SCORE)[np.argsort(-z_scores[z_scores > _MIN_Z_SCORE], kind="stable")]
        pairs.append(indices[ranked[: min(_MAX_PAIR_COUNT, len(sample) // _PATIENTS_PER_PAIR)]])
    pair_array = np.concatenate(pairs)
    centers[np.setdiff1d(np.arange(len(centers)), pair_array)] = 0  # these may describe too few patients
    return replace(products, pairs=pair_array)


def _find_releasable_pairs(patients: Array, is_nonzero: Array, min_patients: int) -> Array:
    """Return whether enough patients have a row with both of two variables, and none or enough with one alone."""
    starts, flags = np.flatnonzero(find_run_starts(patients)), np.ascontiguousarray(is_nonzero.T)
    both, alone = (
        np.array([np.logical_or.reduceat(flag & others, starts, 1).sum(1) for flag in flags])
        for others in (flags, ~flags)
    )
    is_hidden = (alone == 0) | (alone >= min_patients)
    is_releasable: Array = (both >= min_patients) & is_hidden & is_hidden.T
    return is_releasable


def _list_tables(
    encoding: Encoding, vocabulary: Vocabulary, token_counts: Array, patient_count: int
) -> list[tuple[int, _Variables]]:
    """Return the index and the variables of each table that has several columns, the one with the fewest rows first."""
    first_type, tables = int(vocabulary.token_offsets[vocabulary.event_type_feature]), []
    table_indices = np.array([event_type.table_index for event_type in encoding.layout.event_types], int)
    for table in np.unique(table_indices).tolist():
        types = np.flatnonzero(table_indices == table)
        counts, name = token_counts[first_type + types], encoding.event_types[types[0]].table
        fields = sorted({field for index in types for field in encoding.event_types[index].fields})
        variables = _list_variables(encoding, vocabulary, token_counts, fields, name)
        if len({column for column, _ in variables}) > 1 and counts.sum() <= _MAX_ROWS_PER_PATIENT * patient_count:
            frequent_types = types[np.argsort(-counts, kind="stable")[: _MAX_CLASS_COUNT * (len(types) > 1)]].tolist()
            type_variables: _Variables = {("", index): {first_type + index: 1.0} for index in frequent_types}
            tables.append((counts.sum(), table, type_variables | variables))
    return [(table, variables) for _, table, variables in sorted(tables, key=lambda entry: entry[:2])]


def _list_variables(
    encoding: Encoding, vocabulary: Vocabulary, token_counts: Array, fields: Sequence[int], table_name: str | None
) -> _Variables:
    """Return a score for each number among `fields`, and an indicator for each frequent class but the most frequent."""
    if table_name is None:
        return {}
    table, scores = encoding.normalized_schema.tables[table_name], compute_token_scores(vocabulary)
    by_column = defaultdict[str, _Variables](lambda: defaultdict(dict))
    for field in map(encoding.fields.__getitem__, fields):
        column = table.columns.get(field.column)
        if (
            field.feature is None
            or not column
            or field.column == table.kind
            or (column.type in DATE_TYPES and field.column != table.end)
        ):
            continue
        first_token = int(vocabulary.token_offsets[field.feature]) + (FIRST_BIN if field.bins else 1)
        is_score = bool(field.bins and len(field.bins) > _MAX_CLASS_COUNT)
        for token, label in enumerate(field.bins.lower_bounds.tolist() if field.bins else field.choices, first_token):
            by_column[field.column][field.column, None if is_score else label][token] = (
                scores[token] if is_score else 1.0
            )
    variables: _Variables = {}
    for classes in by_column.values():
        keys = sorted(classes, key=lambda key: -token_counts[list(classes[key])].sum())
        variables |= {key: classes[key] for key in (keys if keys[0][1] is None else keys[1:])[:_MAX_CLASS_COUNT]}
    return variables
