"""Finding the rows of a text table that are not data: ruled lines, repeated headers, totals, notes and footers."""

import re
from collections.abc import Sequence

import polars as pl

from ehrsatz.cohort.blocks import count_rows
from ehrsatz.cohort.conversion import MISSING_PATTERN
from ehrsatz.core.messages import format_count, log_warning
from ehrsatz.identifiers.texts import redact_name

_RULE_PATTERN = r"^[-=+:| ]*(---|===)[-=+:| ]*$|^(```|~~~)\w*$"  # a ruled line, or a Markdown code fence
_RULE_CELL_PATTERN = rf"^[-=: ]*$|{_RULE_PATTERN}"
# As SQL clients print it: "(600 rows affected)", "(600 rows)", "600 rows selected." or "600 rows in set (0.01 sec)".
_ROW_COUNT_PATTERN = r"(?i)^(\(\d[\d,.]* [^\d\s].*\)|\d[\d,.]* (rows?|records?|row\(s\))( .*|\.)?)$"
_TOTALS_PATTERN = r"(?i)^((grand |sub-? ?)?total(s|e|es|t)?|totaal|sum(me|ma)?|gesamt|mean|average|median):?$"
_SENTENCE_PATTERN = r":\s|(\s+\S+){3}"
_MAX_NOTE_CELL_COUNT = 3
_MAX_FOOTER_ROW_COUNT = 10
_MAX_RARE_SHAPE_FRACTION = 0.2
_KEY_SHAPES = (2, 3)  # digits, with or without letters, and no space
_INDEX = "__index"


def is_ruled_line(row: Sequence[str]) -> bool:
    is_ruled = all(re.match(_RULE_CELL_PATTERN, cell.strip()) for cell in row)
    return is_ruled and any(re.match(_RULE_PATTERN, cell.strip()) for cell in row)


def is_footer_label(cell: str) -> bool:
    return any(re.match(pattern, cell.strip(' "')) for pattern in (_TOTALS_PATTERN, _ROW_COUNT_PATTERN, _RULE_PATTERN))


def drop_ruled_lines(frame: pl.LazyFrame, label_columns: Sequence[str], table_name: str) -> pl.LazyFrame:
    """Drop the rows of dashes and the code fences. A row's label is its first cell in `label_columns`."""
    cells = pl.exclude(_INDEX).str.strip_chars()
    candidates = frame.with_row_index(_INDEX).filter(pl.coalesce(label_columns).str.contains(r"^\s*[-=+:`~]{2}"))
    rows = candidates.collect().filter(
        pl.any_horizontal(cells.str.contains(_RULE_PATTERN)),
        pl.all_horizontal(cells.str.contains(_RULE_CELL_PATTERN).fill_null(True)),
    )
    return _drop_rows(frame, rows[_INDEX], table_name, "of dashes or backticks")


def drop_repeated_headers(
    frame: pl.LazyFrame, header_rows: Sequence[Sequence[str | None]], table_name: str
) -> pl.LazyFrame:
    """Drop each row that equals one of `header_rows`, as in a paged report or in concatenated files."""
    for header in header_rows:
        expected = [(cell or "").strip() for cell in header]
        matches = [
            pl.nth(index + 1).str.strip_chars(" \t\ufeff").fill_null("") == cell for index, cell in enumerate(expected)
        ]
        first_match = next((match for match, cell in zip(matches, expected, strict=True) if cell), pl.lit(False))
        if len(rows := frame.with_row_index(_INDEX).filter(first_match).collect()):
            frame = _drop_rows(
                frame, rows.filter(pl.all_horizontal(matches))[_INDEX], table_name, "of repeated headers"
            )
    return frame


def drop_notes_and_totals(frame: pl.LazyFrame, label_columns: Sequence[str], table_name: str) -> pl.LazyFrame:
    """Drop the rows whose label, their first cell in `label_columns`, is unlike the labels of the data.

    A label's shape is whether it has letters, digits and spaces. A patient with only a key has the shape of the others.
    """
    label = pl.coalesce(label_columns).str.strip_chars()
    shape = label.str.contains(r"\p{L}") + 2 * label.str.contains(r"\d") + 4 * label.str.contains(r"\s")
    shapes = frame.select(shape.cast(pl.UInt8).alias("shape")).collect().to_series()
    shape_counts = dict(shapes.value_counts(sort=True).rows())
    max_rare_count = min(max(1, _MAX_RARE_SHAPE_FRACTION * len(shapes)), max(shape_counts.values(), default=0) - 1)
    rare_shapes = [shape for shape, count in shape_counts.items() if shape is not None and count <= max_rare_count]
    is_rare = shapes.is_in(rare_shapes).fill_null(False)
    last_rows = frame.tail(_MAX_FOOTER_ROW_COUNT).select(label).collect().to_series()
    may_have_footer = (
        any(map(is_footer_label, last_rows.drop_nulls())) or last_rows.str.contains(_SENTENCE_PATTERN).any()
    )
    if len(shapes) < 2 or not (rare_shapes or may_have_footer):
        return frame

    indexed = frame.with_row_index(_INDEX)
    cells, width = pl.exclude(_INDEX), len(frame.collect_schema())
    is_last = pl.col(_INDEX) >= len(shapes) - _MAX_FOOTER_ROW_COUNT
    candidates = indexed.filter(is_last | pl.col(_INDEX).is_in(is_rare.arg_true().implode())).select(
        _INDEX,
        label.alias("label"),
        shape.cast(pl.UInt8).alias("shape"),
        cell_count=pl.sum_horizontal(cells.str.strip_chars().str.len_bytes() > 0),
        word_count=pl.sum_horizontal(cells.str.contains(r"\p{L}")),
    )
    rows = candidates.collect().filter(~pl.col("label").str.contains(MISSING_PATTERN))
    text, cell_count, has_rare_shape = pl.col("label"), pl.col("cell_count"), pl.col("shape").is_in(rare_shapes)
    is_footer = is_last & (pl.col(_INDEX) > (~is_rare).arg_true().max())
    is_word = text.str.contains(r"\p{L}") & ~text.str.contains(r"\d")
    # A note has one cell, or a few at the end if it contains the separator.
    is_short = (cell_count <= pl.when(is_footer).then(_MAX_NOTE_CELL_COUNT).otherwise(1)) & (cell_count <= width // 2)
    is_total = text.str.contains(_TOTALS_PATTERN)
    # In any language, a summary closes the table, and has a word for a key, then only numbers and empty cells.
    is_summary = is_footer & is_word & (pl.col("word_count") == 1) & (cell_count < width)
    # One row of data with a label of the same shape shows that such labels are valid.
    is_layout = has_rare_shape & (is_short | is_summary | is_total).all().over("shape")
    is_layout &= is_word | text.str.contains(r"\s")
    is_row_count = (cell_count == 1) & text.str.contains(_ROW_COUNT_PATTERN)
    # Among labels of any shape, a sentence is a note if it is alone in its row and no row of data follows.
    closes_table = is_last & ((cell_count > 1).cum_sum(reverse=True) == 0) & (cell_count > 2).any()
    is_layout |= closes_table & text.str.contains(_SENTENCE_PATTERN)
    # Among labels that are words too, "Total" may be a category, unless it occurs only in the last row.
    is_final_total = is_total & (pl.col(_INDEX) == len(shapes) - 1)
    if len(totals := rows.filter(is_final_total)):
        is_final_total &= count_rows(frame.filter(label == totals["label"][0])) == 1
    is_total_among_keys = is_total & (max(shape_counts, key=shape_counts.__getitem__) in _KEY_SHAPES)
    dropped = rows.filter(is_layout | is_total_among_keys | is_row_count | is_final_total)
    return _drop_rows(frame, dropped[_INDEX], table_name, "of notes or totals")


def _drop_rows(frame: pl.LazyFrame, indices: pl.Series, table_name: str, description: str) -> pl.LazyFrame:
    if indices.is_empty():
        return frame
    log_warning(f"{redact_name(table_name)}: skipped {format_count(len(indices), 'row')} {description}.")
    return frame.with_row_index(_INDEX).filter(~pl.col(_INDEX).is_in(indices.implode())).drop(_INDEX)
