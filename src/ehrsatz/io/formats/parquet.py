"""Apache Parquet files."""

from collections.abc import Collection, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import polars as pl

from ehrsatz.cohort import Cohort, Storage
from ehrsatz.cohort.blocks import concatenate_blocks, iterate_blocks
from ehrsatz.cohort.storage import escape_column_names, unescape_column_name
from ehrsatz.io.protocols import Format, ParsedTable, Reader, Writer, WrittenTable
from ehrsatz.io.wide_tables import iter_output_blocks, scan_typed_table


class ParquetReader(Reader):
    def read_table(self, path: Path, sheet: str | None, table_name: str, declared: Storage) -> ParsedTable:
        with path.open("rb") as stream:  # Polars would interpret a path as a glob pattern or a URL
            frame = concatenate_blocks(iterate_blocks(escape_column_names(pl.scan_parquet(stream))))
        return ParsedTable(frame, Storage(is_typed=True))


class ParquetWriter(Writer):
    def write_tables(self, cohort: Cohort, tables: Mapping[str, Storage], path: Path) -> list[WrittenTable]:
        for table_name in tables:
            write_parquet(iter_output_blocks(cohort, scan_typed_table(cohort, table_name)), path)
        return [WrittenTable(table_name, path) for table_name in tables]


PARQUET = Format("Parquet", ParquetReader(), ParquetWriter())


def write_parquet(blocks: Iterator[pl.DataFrame], path: Path, large_string_columns: Collection[str] = ()) -> None:
    """Write `blocks`, of which there is at least one, to one file."""
    import pyarrow.parquet

    tables = (_convert_to_arrow(block, large_string_columns) for block in blocks)
    first_table = next(tables)
    with (
        path.open("wb") as stream,
        pyarrow.parquet.ParquetWriter(stream, first_table.schema, compression="zstd") as writer,
    ):
        for table in chain([first_table], tables):
            writer.write_table(table)


def _convert_to_arrow(block: pl.DataFrame, large_string_columns: Collection[str]) -> Any:
    import pyarrow as pa

    # Polars shares categorical dictionaries between frames. Rebuild them, so that no real value is written.
    categorical_names = [name for name, dtype in block.schema.items() if dtype == pl.Categorical]
    table = block.cast(dict.fromkeys(categorical_names, pl.String)).to_arrow()
    fields = [
        field if field.name in large_string_columns else field.with_type(_narrow_arrow_type(field.type))
        for field in table.schema
    ]
    table = table.cast(pa.schema(fields))
    for name in categorical_names:
        table = table.set_column(block.get_column_index(name), name, table[name].dictionary_encode())
    return table.rename_columns(list(map(unescape_column_name, table.column_names)))


def _narrow_arrow_type(arrow_type: Any) -> Any:
    """Replace Polars' large string and list types by the standard ones, which most writers and schemas use."""
    import pyarrow as pa

    if pa.types.is_large_list(arrow_type):
        return pa.list_(_narrow_arrow_type(arrow_type.value_type))
    return pa.string() if pa.types.is_large_string(arrow_type) else arrow_type
