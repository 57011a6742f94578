"""Every text in an output directory, read back from the files."""

import json
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from html.parser import HTMLParser
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import polars as pl

from ehrsatz.cohort import Storage, conversion
from ehrsatz.cohort.blocks import iterate_blocks
from ehrsatz.cohort.storage import escape_column_name, escape_column_names, number_repeated_names
from ehrsatz.io.formats import workbooks
from ehrsatz.io.formats.delimited import DelimitedReader, read_text_blocks
from ehrsatz.io.formats.registry import get_format, is_table_file
from ehrsatz.io.formulas import unescape_formulas
from ehrsatz.io.protocols import MatrixReader, WrittenTable


@dataclass(frozen=True)
class OutputTexts:
    """Distinct texts from one part of the output."""

    kind: Literal["cells", "column_names", "names", "document"]  # `names` are those of files and sheets, and labels
    location: str  # for messages; it has no name that could be the match
    texts: pl.Series
    table_name: str | None = None
    column_name: str | None = None


def make_series(texts: Iterable[str | None]) -> pl.Series:
    return pl.Series("text", list(texts), pl.String).drop_nulls().unique()


def read_output_texts(directory: Path, written: Sequence[WrittenTable]) -> Iterator[OutputTexts]:
    """Yield the texts of every file below `directory`, whether or not it is among the `written` tables."""
    files = sorted(path for path in directory.rglob("*") if path.is_file())
    names = (
        part for file in files for part in file.relative_to(directory).with_name(file.name.partition(".")[0]).parts
    )
    yield OutputTexts("names", "a file name", make_series(names))
    for file in files:
        tables, suffix = [table for table in written if table.path == file], file.suffix.lower()
        table_name = tables[0].table_name if tables else None
        if suffix in workbooks.SUFFIXES:
            yield from _read_workbook(file, {table.sheet: table for table in tables})
        elif suffix == ".parquet":
            yield from _read_parquet(file, table_name)
        elif is_table_file(file):
            yield from _read_registered_format(file, tables)
        else:
            yield OutputTexts("document", file.name, make_series(_read_document(file)))


def list_table_texts(blocks: Iterable[pl.DataFrame], table_name: str | None) -> Iterator[OutputTexts]:
    """Yield the column names of a table, and the distinct cells of each column of each of its `blocks`."""
    for index, block in enumerate(blocks):
        if not index:
            yield OutputTexts("column_names", "a column name", make_series(block.columns), table_name)
        for column in block:
            texts = (
                column.unique()
                .to_frame("text")
                .select(conversion.convert_to_key(pl.col("text"), column.dtype).alias("text"))
            )
            yield OutputTexts("cells", "a cell", texts["text"].drop_nulls(), table_name, column.name)


def list_json_strings(value: Any) -> Iterator[str]:
    """Yield the keys and the strings of a JSON value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from list_json_strings([*value, *value.values()])
    elif isinstance(value, list | tuple):
        for item in value:
            if not isinstance(item, int | float):
                yield from list_json_strings(item)


def _read_registered_format(file: Path, tables: Sequence[WrittenTable]) -> Iterator[OutputTexts]:
    """Yield the texts of a table file through its format's reader."""
    reader = get_format(file).reader
    if isinstance(reader, MatrixReader):  # an array holds only counts
        return
    if isinstance(reader, DelimitedReader):  # this reader skips title and totals rows, which must be scanned too
        if tables:
            yield from _read_delimited(tables[0])
        else:
            yield OutputTexts("document", file.name, make_series(_read_document(file)))
        return
    table_names = {table.sheet: table.table_name for table in tables}
    sheets = reader.list_sheets(file, [sheet for sheet in table_names if sheet])
    yield OutputTexts("names", "a sheet name", make_series(sheets or []))
    for sheet in [*sheets] if sheets else [None]:
        parsed = reader.read_table(file, sheet, table_names.get(sheet, file.stem), Storage())
        labels = [label for column in parsed.columns.values() for label in [column.title, *column.labels.values()]]
        yield OutputTexts("names", "a variable or value label", make_series([*labels, *parsed.storage.list_texts()]))
        yield from list_table_texts(iterate_blocks(parsed.frame), table_names.get(sheet))


def _read_delimited(table: WrittenTable) -> Iterator[OutputTexts]:
    text_blocks = read_text_blocks(table.path, table.table_name, table.encoding)
    *comment_lines, first_text = next(text_blocks, "").split("\n", table.comment_line_count)
    comments = (cell for line in comment_lines for cell in line[1:].split(table.separator))
    yield OutputTexts("names", "a header line", make_series(comments))
    quote_char = '"' if table.quoting else None
    blocks = (
        pl.read_csv(
            text.encode(), has_header=False, infer_schema=False, separator=table.separator, quote_char=quote_char
        )
        for text in filter(None, chain([first_text], text_blocks))
    )
    yield from list_table_texts(_apply_header(map(unescape_formulas, blocks), table.column_names), table.table_name)


def _apply_header(blocks: Iterable[pl.DataFrame], column_names: list[str] | None) -> Iterator[pl.DataFrame]:
    """Name the columns by the first row or, for a table that is written without a header, by `column_names`."""
    for block in blocks:
        if column_names is None:
            column_names = number_repeated_names([escape_column_name(str(cell)) for cell in block.row(0)])
            block = block.slice(1)
        yield block.rename(dict(zip(block.columns, column_names, strict=False)))


def _read_workbook(file: Path, tables: dict[str | None, WrittenTable]) -> Iterator[OutputTexts]:
    sheets = workbooks.read_sheets(file)
    yield OutputTexts("names", "a sheet name", make_series(sheets))
    for sheet_name, cells in sheets.items():
        if len(cells):
            table = tables.get(sheet_name)
            blocks = _apply_header([cells], table.column_names if table else None)
            yield from list_table_texts(blocks, table.table_name if table else None)
    with zipfile.ZipFile(file) as archive:
        properties = archive.read("docProps/core.xml").decode()
    yield OutputTexts("document", "a workbook's properties", make_series(_parse_markup(properties)))


def _read_parquet(file: Path, table_name: str | None) -> Iterator[OutputTexts]:
    import pyarrow.parquet

    with file.open("rb") as stream:
        metadata = pyarrow.parquet.read_schema(stream).metadata or {}
        texts = (text.decode(errors="replace") for item in metadata.items() for text in item)
        yield OutputTexts("document", "Parquet metadata", make_series(texts))
        stream.seek(0)
        yield from list_table_texts(iterate_blocks(escape_column_names(pl.scan_parquet(stream))), table_name)


def _read_document(file: Path) -> Iterable[str]:
    text = file.read_text(encoding="utf-8", errors="replace")
    if file.suffix == ".json":
        return list_json_strings(json.loads(text))
    return _parse_markup(text) if file.suffix == ".html" else text.splitlines()


class _TextCollector(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.texts: list[str] = []

    def handle_data(self, data: str) -> None:
        self.texts.append(data)

    def handle_comment(self, data: str) -> None:
        self.texts.append(data)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.texts += [value for name, value in attrs if value and name in ("alt", "title", "aria-label", "content")]


def _parse_markup(markup: str) -> list[str]:
    collector = _TextCollector()
    collector.feed(markup)
    return collector.texts
