"""Classifying the leading rows of a delimited table as title, column names, extra header rows or data."""

import re
from collections import Counter
from collections.abc import Sequence

import polars as pl

from ehrsatz.cohort.conversion import MISSING_PATTERN
from ehrsatz.identifiers.columns import detect_identifier
from ehrsatz.identifiers.person_names import classify_name
from ehrsatz.identifiers.texts import is_personal_row
from ehrsatz.identifiers.value_patterns import DATE_PATTERN, NUMBER_PATTERN, get_shape
from ehrsatz.inference import name_patterns

MAX_HEADER_ROWS = 5  # exclusive limit on the rows below the column names
SAMPLE_ROW_COUNT = 200
_SAMPLE_COLUMN_COUNT = 200
_MAX_CATEGORY_COUNT = 12
_COLUMN_NAME_PATTERNS = (
    name_patterns.is_person_key_name,
    name_patterns.is_record_number_name,
    name_patterns.is_key_name,
    name_patterns.is_sex_name,
    name_patterns.is_age_name,
    name_patterns.is_birth_name,
    name_patterns.is_date_name,
)


def is_data_row(row: Sequence[str], body: Sequence[Sequence[str]]) -> bool:
    """Return whether `row` has the same kinds of cells as the rows of `body`, and so is not a header."""
    cells = [cell.strip() for cell in row]
    if len(cells) > 2 and cells in ([str(start + offset) for offset in range(len(cells))] for start in (0, 1)):
        return False  # the column labels that pandas and R write
    votes: Counter[bool | None] = Counter()
    for index, cell in enumerate(cells[:_SAMPLE_COLUMN_COUNT]):
        column = [value for record in body if index < len(record) and (value := record[index].strip())]
        if cell and not re.search(MISSING_PATTERN, cell):
            is_match = _matches_column(cell, [value for value in column if not re.search(MISSING_PATTERN, value)])
            votes[is_match] += 3 if is_match and re.match(DATE_PATTERN, cell) else 1  # a date column's name is no date
    return votes[True] > 2 * votes[False]


def _matches_column(cell: str, values: list[str]) -> bool | None:
    """Return whether `cell` could be one of `values`, or None if they are too varied to tell."""
    if not values:
        return None
    if sum(bool(re.match(DATE_PATTERN, value)) for value in values) > 0.8 * len(values):
        return bool(re.match(DATE_PATTERN, cell))
    if sum(bool(re.match(NUMBER_PATTERN, value)) for value in values) > 0.8 * len(values):
        if not re.match(NUMBER_PATTERN, cell):
            return False
        # A matrix has codes such as 4019 over counts, and a time series has years over measurements.
        widths = {len(re.split(r"[.,]", value)[0]) for value in values}
        width = len(re.split(r"[.,]", cell)[0])
        return width in widths or (len(set(values)) == len(values) and width < min(widths))
    if cell in values:
        return True if values.count(cell) > 1 else None  # a header may be repeated on each page
    shape, shape_count = Counter(map(get_shape, values)).most_common(1)[0]
    if "99" in shape and shape_count > 0.8 * len(values):
        return get_shape(cell) == shape
    if _matches_person_names(cell, values):
        return True
    return False if len(set(values)) <= min(_MAX_CATEGORY_COUNT, len(values) / 4) else None


def _matches_person_names(cell: str, values: list[str]) -> bool:
    return (
        classify_name(cell).value > 0.5
        and not name_patterns.is_identifier_name(cell)
        and detect_identifier("", values) == "direct"
    )


def is_title_row(row: Sequence[str], next_row: Sequence[str], body: Sequence[Sequence[str]]) -> bool:
    """Return whether `row` is a title or a row of group labels, and `next_row` has better column names."""
    nonblank_count, next_nonblank_count = (sum(bool(cell.strip()) for cell in cells) for cells in (row, next_row))
    if not body or next_nonblank_count < nonblank_count or not _is_label_row(next_row, body):
        return False
    has_prose = any(re.search(r"\S:\s|\uff1a|^# ", cell) or re.match(DATE_PATTERN, cell) for cell in row)
    if has_prose or is_personal_row(row) or next_nonblank_count > nonblank_count + (not row[0].strip()):
        return True
    match_count, next_match_count = (
        sum(pattern(cell) for cell in cells for pattern in _COLUMN_NAME_PATTERNS) for cells in (row, next_row)
    )
    return next_match_count > 2 * match_count and any(" " in cell.strip() for cell in row)


def _is_label_row(row: Sequence[str], body: Sequence[Sequence[str]]) -> bool:
    """Return whether `row` has no value of its columns, and has words over at least one column of numbers or dates."""
    matches = [
        _matches_column(
            cell.strip(), [value for record in body if index < len(record) and (value := record[index].strip())]
        )
        for index, cell in enumerate(row[:_SAMPLE_COLUMN_COUNT])
        if cell.strip() and not re.search(MISSING_PATTERN, cell.strip())
    ]
    return True not in matches and matches.count(False) >= 2


def count_extra_header_rows(frame: pl.DataFrame) -> int:
    """Count the leading rows of aliases, units or labels: text in every numeric column, and no value of the data."""
    for index, row in enumerate(frame.head(MAX_HEADER_ROWS).rows()):
        body = frame.slice(index + 1, SAMPLE_ROW_COUNT)
        is_numeric = pl.when(~pl.all().str.contains(MISSING_PATTERN)).then(pl.all().str.contains(r"^[-+\d.,/: T]+$"))
        numeric_fractions = body.slice(min(MAX_HEADER_ROWS, len(body) // 2)).select(is_numeric.mean()).row(0)
        # A row of units has none for the key in the first column, and may have a dash for a number without one.
        lacks_key = row[0] is None and len(body) > 0 and not body.to_series().has_nulls()
        labels = [
            cell
            for cell, fraction in zip(row, numeric_fractions, strict=True)
            if cell and (fraction or 0) >= 0.9 and not (lacks_key and cell.strip() == "-")
        ]
        if not all(re.search(r"[^-+\d.,/: T<>]", cell) and not re.search(MISSING_PATTERN, cell) for cell in labels):
            return index
        cells = {name: cell for name, cell in zip(frame.columns, row, strict=True) if cell}
        prefixes = {cell[:4] for cell in cells.values()}
        has_common_prefix = len(cells) > 3 and len(prefixes) == 1 < len(set(cells.values()))  # such as CDE_ID:123
        score = len(labels) + sum(name == cell for name, cell in cells.items()) + 2 * has_common_prefix
        score += 2 * (lacks_key and (bool(labels) or set(cells.values()) == {"-"}))
        # A paged report repeats its further header rows too, but less often than a column repeats its values.
        body = body.filter(pl.Series([other != row for other in body.rows()], dtype=pl.Boolean)) if score > 1 else body
        if score < (1 if index else 2) or any(cell in body[name] for name, cell in cells.items()):
            return index
    return len(frame) if len(frame) < MAX_HEADER_ROWS else 0  # MAX_HEADER_ROWS or more such rows are data
