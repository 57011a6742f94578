"""Finding the separator and the header of delimited text, from its leading rows."""

import csv
import io
from collections import Counter
from itertools import islice

from ehrsatz.core.messages import InputError, Problem, log_warning
from ehrsatz.identifiers.texts import redact_name
from ehrsatz.io import layout_rows
from ehrsatz.io.headers import SAMPLE_ROW_COUNT, is_data_row, is_title_row

_SAMPLE_CHARACTER_COUNT = 2_000_000


def detect_separator(text: str, candidates: str) -> tuple[str, list[list[str]]]:
    """Return the candidate that splits the most rows into one cell count, and the leading rows that it gives."""
    samples = {separator: _parse_sample_rows(text, separator) for separator in candidates}
    scores = {separator: _score_regularity(rows) for separator, rows in samples.items()}
    # A comma that splits rows loses a tie, as it also occurs in decimals and in headers such as "weight, kg".
    best = max(scores, key=lambda separator: (scores[separator], separator != "," and scores[separator][0]))
    return best, samples[best]


def find_header(rows: list[list[str]], table_name: str, has_header: bool | None) -> tuple[list[str], int, bool | None]:
    """Return the column names, which are empty without a header, the index of the next row, and `has_header`."""
    logged_name, original_rows = redact_name(table_name), rows
    if any(map(count_nonblank_cells, unruled := [[] if layout_rows.is_ruled_line(row) else row for row in rows])):
        rows = unruled
    header_index = _find_first_full_row(rows)
    while has_header is None and any(map(count_nonblank_cells, rows[header_index + 1 :])):
        next_index = header_index + 1 + _find_first_full_row(rows[header_index + 1 :])
        if not is_title_row(rows[header_index], rows[next_index], rows[next_index + 1 :]):
            break
        header_index = next_index
    if any(map(count_nonblank_cells, original_rows[:header_index])):
        log_warning(f"{logged_name}: skipped the title above the header.")
    header = [cell.strip() for cell in rows[header_index]]
    if has_header is None and is_data_row(header, rows[header_index + 1 :]):
        has_header = False
        log_warning(
            f"{logged_name}: its first row looks like data, so its columns are numbered. If that row is the header, "
            f"declare it in a schema: `tables: {{{logged_name}: {{header: true}}}}`."
        )
    if has_header is False:
        return [""] * max(map(len, rows[header_index:])), header_index, False
    return header, header_index + 1, has_header


def check_not_aligned(rows: list[list[str]], table_name: str) -> None:
    """Raise `InputError` if `rows` have one cell each because only spaces separate their columns."""
    if _score_regularity(rows)[0]:
        return
    words = [row[0].split() for row in rows if len(row) == 1]
    has_columns, row_count, _ = _score_regularity([row for row in words if any(map(str.isdigit, "".join(row)))])
    has_ruled_columns = any(len(row) > 1 and layout_rows.is_ruled_line(row) for row in words)
    if has_ruled_columns or (has_columns and row_count > max(2, len(rows) / 2) and len(words[0]) > 1):
        remedy = (
            "Export it with commas or tabs or, if one space separates them, declare that in a schema: "
            f"`tables: {{{table_name}: {{separator: ' '}}}}`"
        )
        raise InputError(Problem("its columns are separated by spaces", remedy, table_name))


def skip_rows(text: str, separator: str, row_count: int) -> str:
    stream = io.StringIO(text[:_SAMPLE_CHARACTER_COUNT])
    list(islice(csv.reader(iter(stream.readline, ""), delimiter=separator, skipinitialspace=True), row_count))
    return text[stream.tell() :]


def count_nonblank_cells(row: list[str]) -> int:
    return len(row) - [*map(str.strip, row)].count("")


def _parse_sample_rows(text: str, separator: str) -> list[list[str]]:
    sample = text[:_SAMPLE_CHARACTER_COUNT]
    try:
        reader = csv.reader(io.StringIO(sample), delimiter=separator, skipinitialspace=True)
        return list(islice(reader, SAMPLE_ROW_COUNT))
    except csv.Error:
        return [line.split(separator) for line in sample.split("\n", SAMPLE_ROW_COUNT)[:SAMPLE_ROW_COUNT]]


def _score_regularity(rows: list[list[str]]) -> tuple[bool, int, int]:
    """Return a sort key: whether the modal row width exceeds 1, the number of rows with that width, and the width."""
    widths = [len(row) for row in rows if count_nonblank_cells(row)]
    modal_width, row_count = Counter(widths).most_common(1)[0] if widths else (0, 0)
    return modal_width > 1, row_count, modal_width


def _find_first_full_row(rows: list[list[str]]) -> int:
    """Return the index of the first row with near the maximum of nonblank cells. A title or note has one or two."""
    max_cell_count = max(map(count_nonblank_cells, rows))
    modal_width = _score_regularity(rows)[2]
    threshold = min(max_cell_count, max(2, 0.6 * min(max_cell_count, modal_width)))
    return next(index for index, row in enumerate(rows) if count_nonblank_cells(row) >= threshold)
