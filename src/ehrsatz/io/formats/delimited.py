"""CSV and TSV files, including those with title rows, totals or irregular rows from a spreadsheet."""

import csv
import gzip
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
import polars as pl

from ehrsatz.cohort import Storage
from ehrsatz.cohort.blocks import concatenate_blocks, iterate_blocks
from ehrsatz.cohort.storage import escape_column_name, number_repeated_names
from ehrsatz.core.messages import InputError, Problem, format_count, log_warning
from ehrsatz.identifiers.texts import redact_name
from ehrsatz.io import layout_rows
from ehrsatz.io.formats.delimited_sample import (
    check_not_aligned,
    count_nonblank_cells,
    detect_separator,
    find_header,
    skip_rows,
)
from ehrsatz.io.formats.delimited_writer import DelimitedWriter
from ehrsatz.io.headers import MAX_HEADER_ROWS, SAMPLE_ROW_COUNT, count_extra_header_rows
from ehrsatz.io.merged_cells import fill_merged_cells, find_merged_columns
from ehrsatz.io.protocols import COMMON_ENCODINGS, Format, ParsedTable, Reader

SEPARATORS = ",\t;|"
TEXT_BLOCK_SIZE = 2**24  # characters
_MAX_QUOTED_LINES = 100_000
_FORM_STATUS_LABEL = "Complete?"  # ends each form in a REDCap export with labels, whose forms may share any label
_UNQUOTED_SEPARATORS = "\t|"  # those that cells rarely contain, so that some writers never quote
_QUOTE_SAMPLE_LINE_COUNT = 1000


class DelimitedReader(Reader):
    def read_table(self, path: Path, sheet: str | None, table_name: str, declared: Storage) -> ParsedTable:
        return parse_delimited(read_text_blocks(path, table_name, declared.encoding), table_name, declared)


CSV = Format("CSV", DelimitedReader(), DelimitedWriter(), storage=Storage(separator=",", quoting=True))
TSV = Format("TSV", DelimitedReader(), DelimitedWriter(), storage=Storage(separator="\t", quoting=True))
TEXT = Format("TSV", DelimitedReader(), DelimitedWriter(), is_selectable=False, is_discovered=False)


def read_text_blocks(path: Path, table_name: str, encoding: str) -> Iterator[str]:
    """Yield the decoded file in blocks that each end with a complete row."""
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    remedy = f"Save it as UTF-8, or name its encoding in a schema: `tables: {{{table_name}: {{encoding: NAME}}}}`"
    try:
        with open_file(path, "rt", encoding=encoding) as file:
            while text := str(file.read(TEXT_BLOCK_SIZE)):
                lines = [text, str(file.readline())]
                quote_count = text.count('"') + lines[-1].count('"')
                while quote_count % 2 and len(lines) < _MAX_QUOTED_LINES and lines[-1]:  # inside a multiline cell
                    lines.append(str(file.readline()))
                    quote_count += lines[-1].count('"')
                if "\0" in text:
                    cause = f"the file is not {encoding} text: it has a NUL character, as UTF-16 and damaged files do"
                    raise InputError(Problem(cause, remedy.replace("NAME}", "utf-16}"), table_name))
                yield "".join(lines).removeprefix("\ufeff")
    except UnicodeError, LookupError:
        raise InputError(
            Problem(f"the file is not {encoding} text", f"{remedy}. {COMMON_ENCODINGS}", table_name)
        ) from None


def parse_delimited(text_blocks: Iterator[str], table_name: str, declared: Storage) -> ParsedTable:
    """Return the table with every cell as a string, and its storage fields.

    Each of the `text_blocks` ends with a complete row. `separator`, `header` and `quoting` are inferred unless they are
    set in `declared`.
    """
    text = next(text_blocks, "")
    separator, rows = detect_separator(text, declared.separator if declared.is_field_set("separator") else SEPARATORS)
    if not any(map(count_nonblank_cells, rows)):
        raise InputError(Problem("the file is empty", "Give it a header row, or remove it", table_name))
    if not declared.is_field_set("separator"):
        check_not_aligned(rows, table_name)
    header, body_index, has_header = find_header(rows, table_name, declared.header)
    column_names = [escape_column_name(name) or f"column_{number}" for number, name in enumerate(header, 1)]
    if _FORM_STATUS_LABEL in header:
        column_names = number_repeated_names(column_names)
    if duplicates := [name for name, name_count in Counter(column_names).items() if name_count > 1]:
        raise InputError(
            *(Problem("two columns have this name", "Rename one", table_name, name) for name in duplicates)
        )

    storage = Storage(separator=separator, header=has_header, quoting=declared.quoting)
    body_blocks = chain([skip_rows(text, separator, body_index)], text_blocks)
    infer_quoting = separator in _UNQUOTED_SEPARATORS and not declared.is_field_set("quoting")
    frame = concatenate_blocks(_parse_blocks(body_blocks, table_name, storage, column_names, infer_quoting))
    frame, storage.headers = _extract_data_rows(frame, header, table_name)
    if merged_columns := find_merged_columns(frame):
        log_warning(
            f"{redact_name(table_name)}: assigned each row without {merged_columns[0]} to the person in the row above."
        )
        frame = concatenate_blocks(iterate_blocks(fill_merged_cells(frame, merged_columns)))
    return ParsedTable(frame, storage)


def _extract_data_rows(
    frame: pl.LazyFrame, header: list[str], table_name: str
) -> tuple[pl.LazyFrame, list[list[str | None]]]:
    """Return `frame` without the rows that are not data and the empty unnamed columns, and its further header rows."""
    column_names, parsed_frame = frame.collect_schema().names(), frame
    label_columns = column_names[: next((index for index, cell in enumerate(header) if cell), 0) + 1]
    frame = layout_rows.drop_ruled_lines(frame, label_columns, table_name)
    extra_headers: list[list[str | None]] = []
    if any(header):
        frame = layout_rows.drop_repeated_headers(frame, [header], table_name)
        leading_rows = frame.head(MAX_HEADER_ROWS + SAMPLE_ROW_COUNT).collect()
        if extra_count := count_extra_header_rows(leading_rows):
            row_count = format_count(extra_count, "row")
            log_warning(f"{redact_name(table_name)}: read the {row_count} below the column names as further headers.")
            extra_headers = list(map(list, leading_rows.head(extra_count).rows()))
            frame = layout_rows.drop_repeated_headers(frame.slice(extra_count), extra_headers, table_name)
    frame = layout_rows.drop_notes_and_totals(frame, label_columns, table_name)
    if frame is not parsed_frame:  # evaluate the filters once, and not in every later query
        frame = concatenate_blocks(iterate_blocks(frame))
    unnamed_columns = [name for name, cell in zip(column_names, header, strict=True) if not cell]
    value_counts = frame.select(pl.col(unnamed_columns).count()).collect()
    empty_columns = {counts.name for counts in value_counts if not counts.item()}
    return frame.drop(empty_columns), [
        [cell for cell, name in zip(row, column_names, strict=True) if name not in empty_columns]
        for row in extra_headers
    ]


def _parse_blocks(
    text_blocks: Iterator[str], table_name: str, storage: Storage, column_names: list[str], infer_quoting: bool
) -> Iterator[pl.DataFrame]:
    """Yield the nonblank rows of each of the `text_blocks`. With `infer_quoting`, update `storage.quoting` in place."""
    dtypes, row_count, separator = dict.fromkeys(column_names, pl.String), 0, storage.separator
    for text in text_blocks:
        if infer_quoting and storage.quoting and _has_literal_quotes(text, separator, len(column_names)):
            storage.quoting = False
        try:
            block = pl.read_csv(
                text.encode(),
                has_header=False,
                schema=dtypes,
                separator=separator,
                quote_char='"' if storage.quoting else None,
                raise_if_empty=False,
                missing_columns="insert",
            )
        except pl.exceptions.PolarsError:
            block = _parse_irregular_block(text, table_name, storage, column_names, row_count)
        if block.to_series(-1).has_nulls() and (index := _find_split_row(text, storage, len(column_names))) is not None:
            cause = "this row continues on the next line, as if a cell had a line break and no quotes"
            remedy = "Export the table with quotes around text, or join the two lines"
            raise InputError(Problem(cause, remedy, table_name, row=row_count + index + 1))
        row_count += len(block)
        if _is_truncated(text, separator, len(column_names)):
            cause = "the file ends in the middle of this row, so it seems to be cut off"
            remedy = "Export it again or, if it is complete, end it with a line break"
            raise InputError(Problem(cause, remedy, table_name, row=row_count))
        yield block.filter(pl.any_horizontal(pl.all().str.strip_chars() != ""))


def _has_literal_quotes(text: str, separator: str, width: int) -> bool:
    """Return whether the lines with a `"` are whole rows, and too many of their quotes break RFC 4180 to be quoting."""
    if '"' not in text:
        return False
    lines = islice(re.finditer(r'^[^"\n]*".*', text, re.MULTILINE), _QUOTE_SAMPLE_LINE_COUNT)
    rows = [line[0].split(separator) for line in lines]
    is_quoted = [bool(re.fullmatch(r' *"([^"]|"")*" *', cell)) for row in rows for cell in row if '"' in cell]
    return all(len(row) == width for row in rows) and sum(is_quoted) < 0.8 * len(is_quoted)


def _parse_irregular_block(
    text: str, table_name: str, storage: Storage, column_names: list[str], row_offset: int
) -> pl.DataFrame:
    """Parse rows of uneven length or with stray quotes. This is slower than Polars, but reports row numbers."""
    rows: list[list[str | None]] = []
    problems, width = [], len(column_names)
    remedy = "Put quotes around cells that contain the separator, and close every quote"
    try:
        for row in csv.reader(
            io.StringIO(text),
            delimiter=storage.separator,
            quoting=csv.QUOTE_MINIMAL if storage.quoting else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        ):
            if count_nonblank_cells(row[width:]):
                cause = f"it has {len(row)} cells, and the header has {width}"
                problems.append(Problem(cause, remedy, table_name, row=row_offset + len(rows) + 1))
            rows.append([cell or None for cell in [*row, *[""] * width][:width]])
    except csv.Error as error:
        cause = f"its quotes are unbalanced ({error})"
        problems.append(Problem(cause, remedy, table_name, row=row_offset + len(rows) + 1))
    if problems:
        raise InputError(*problems[:5])
    return pl.DataFrame(rows, schema=dict.fromkeys(column_names, pl.String), orient="row")


def _find_split_row(text: str, storage: Storage, width: int) -> int | None:
    """Return the index of the first of two short rows that together have `width` cells, if few other rows are short."""
    content = np.frombuffer(f"{text}\n".encode(), np.uint8)
    is_separator, is_line_end = content == storage.separator.encode()[-1], content == ord("\n")
    if storage.quoting and '"' in text:
        is_unquoted = ~np.logical_xor.accumulate(content == ord('"'))
        is_separator, is_line_end = is_separator & is_unquoted, is_line_end & is_unquoted
    counts = np.diff(np.searchsorted(np.flatnonzero(is_separator), np.flatnonzero(is_line_end)), prepend=0)
    is_short = (counts > 0) & (counts < width - 1)
    indices = np.flatnonzero(is_short[:-1] & (counts[:-1] + counts[1:] == width - 1))
    # A spreadsheet may omit the empty cells at the end of each row, which gives such pairs by chance.
    return int(indices[0]) if len(indices) and is_short.sum() <= min(2 * len(indices) + 1, len(counts) / 2) else None


def _is_truncated(text: str, separator: str, width: int) -> bool:
    """Return whether the last row has no line break and fewer than `width` cells, unlike the preceding rows."""
    *lines, last_line = text[-200_000:].split("\n")[-20:]
    if not lines or not last_line.strip() or last_line.count('"') % 2:
        return False
    if layout_rows.is_footer_label(last_line.partition(separator)[0]):
        return False
    return last_line.count(separator) < width - 1 <= min(line.count(separator) for line in lines)
