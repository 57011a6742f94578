"""Check the reading of an extract: encode and decode real patients, and compare the result with their raw cells."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from ehrsatz.arrays import Records
from ehrsatz.cohort import PATIENT, Cohort, Column, conversion, numbers
from ehrsatz.cohort.column import DATE_TYPES, NUMERIC_TYPES
from ehrsatz.encoding import Decoder
from ehrsatz.statistics import Statistics

_MAX_PATIENT_COUNT, _MAX_ROW_COUNT = 2000, 50_000
_MAX_FRACTION_DIFFERENCE = 0.1
_MIN_COMPARABLE_ROW_FRACTION = 0.8  # with fewer rows left after protection, a table's columns are not compared
_QUANTILES = (0.25, 0.5, 0.75)  # protection narrows the tails
_MIN_PATIENT_MULTIPLE = 5  # of `min_patients`: protection explains any difference in a sparser column


def find_round_trip_differences(
    cohort: Cohort, statistics: Statistics, shards: Sequence[Records], min_patients: int
) -> Iterator[str]:
    """Yield a message, without any cell's value, for each difference that protection does not explain."""
    records, encoding = shards[0], statistics.encoding
    row_limit = records.patient_index[_MAX_ROW_COUNT:][:1].clip(_MIN_PATIENT_MULTIPLE * min_patients)
    records = records.select_first(min(len(records), _MAX_PATIENT_COUNT, *row_limit), encoding.layout)
    real = cohort.select_patients(np.arange(len(records)) * len(shards))  # shards take patients in turn
    decoder = Decoder(encoding, statistics.schema, statistics.templates, np.random.default_rng(0))
    decoder.decode(records)
    decoded = decoder.collect_tables()
    for table_name in cohort.schema.linked_tables:
        real_rows = real.attach_patients(table_name).collect()
        decoded_rows = decoded[table_name].collect()
        lost_count = decoder.removed_counts[table_name]
        if lost_count > _MAX_FRACTION_DIFFERENCE * len(real_rows):
            yield f"{table_name}: {lost_count / len(real_rows):.0%} of rows violate a constraint or lose their parent"
        elif len(decoded_rows) > (1 + _MAX_FRACTION_DIFFERENCE) * len(real_rows):
            yield f"{table_name}: {len(real_rows):,} rows become {len(decoded_rows):,}"
        if len(decoded_rows) >= _MIN_COMPARABLE_ROW_FRACTION * len(real_rows) > 0:
            columns = {
                name: column
                for name, column in cohort.schema.tables[table_name].columns.items()
                if column.is_modeled and not column.separator and column.default is None
            }
            for name, difference in _compare_columns(real_rows, decoded_rows, columns, min_patients):
                yield f"{table_name}.{name}: {difference}"


def _compare_columns(
    real_rows: pl.DataFrame, decoded_rows: pl.DataFrame, columns: dict[str, Column], min_patients: int
) -> Iterator[tuple[str, str]]:
    real_texts, decoded_texts = (
        rows.select(conversion.convert_to_text(pl.col(name), rows[name].dtype).alias(name) for name in columns)
        for rows in (real_rows, decoded_rows)
    )
    patients = real_rows[PATIENT].to_numpy()
    for name, column in columns.items():
        real, decoded = real_texts[name], decoded_texts[name]
        has_value = real.is_not_null() & ~real.is_in(column.missing)
        if len(np.unique(patients[has_value.to_numpy()])) < _MIN_PATIENT_MULTIPLE * min_patients:
            continue
        real_fraction = int(has_value.sum()) / len(real)
        decoded_fraction = int((decoded.is_not_null() & ~decoded.is_in(column.missing)).sum()) / len(decoded)
        if abs(real_fraction - decoded_fraction) > _MAX_FRACTION_DIFFERENCE and not column.mixed:
            yield name, f"{real_fraction:.0%} of rows have a value, and {decoded_fraction:.0%} afterwards"
        elif column.type in (*NUMERIC_TYPES, *DATE_TYPES):
            values = _parse_cells(real_rows[name], column)
            is_comparable = values.is_not_null() & ~_find_respelled_numbers(real, column)
            if _measure_shape_overlap(real.filter(is_comparable), decoded) < 1 - 2 * _MAX_FRACTION_DIFFERENCE:
                yield name, "its values are spelled differently afterwards"
            elif not _have_similar_ranges(real_rows[name], values, decoded_rows[name], column):
                yield name, "its values have another range afterwards"


def _parse_cells(cells: pl.Series, column: Column) -> pl.Series:
    return cells.to_frame().select(conversion.parse_column(cells.name, column, cells.dtype)).to_series()


def _find_respelled_numbers(texts: pl.Series, column: Column) -> pl.Series:
    """Return a mask of the `texts` that are respelled by design: scientific notation and converted units."""
    text = pl.col(texts.name)
    is_respelled = text.str.contains(r"\d[eE][-+]?\d")
    if column.notation and column.notation.target_unit:
        is_respelled |= numbers.is_converted(text, column)
    return texts.to_frame().select(is_respelled.fill_null(False)).to_series()


def _measure_shape_overlap(real: pl.Series, decoded: pl.Series) -> float:
    """Return the fraction of `real` numbers or dates whose separators and symbols also occur in a `decoded` one."""
    real_shapes, decoded_shapes = (
        texts.filter(texts.str.contains(r"\d")).head(2000).str.replace_all(r"\d+", "9").str.replace_all(r"\pL+", "a")
        for texts in (real, decoded)
    )
    return float(real_shapes.is_in(decoded_shapes.implode()).sum()) / len(real_shapes) if len(real_shapes) else 1.0


def _have_similar_ranges(real: pl.Series, real_values: pl.Series, decoded: pl.Series, column: Column) -> bool:
    """Return whether the median of each column lies between the quartiles of the other."""
    quantiles = []
    for values in (real_values, _parse_cells(decoded, column)):
        if not values.count():
            return not real.count() or bool(column.mixed)
        quantiles.append(np.quantile(values.drop_nulls().to_physical().to_numpy(), _QUANTILES))
    return all(first[0] <= second[1] <= first[2] for first, second in (quantiles, quantiles[::-1]))
