"""Writing CSV and TSV files."""

import codecs
import gzip
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, cast

import polars as pl

from ehrsatz.cohort import Cohort, Storage
from ehrsatz.cohort.conversion import convert_to_text
from ehrsatz.cohort.storage import remove_repeat_number, unescape_column_name
from ehrsatz.io.formulas import escape_formulas
from ehrsatz.io.protocols import Writer, WrittenTable
from ehrsatz.io.wide_tables import iter_output_blocks


class DelimitedWriter(Writer):
    def write_tables(self, cohort: Cohort, tables: Mapping[str, Storage], path: Path) -> list[WrittenTable]:
        return [write_delimited(cohort, table_name, storage, path) for table_name, storage in tables.items()]


def write_delimited(
    cohort: Cohort, table_name: str, storage: Storage, path: Path, comment_lines: Sequence[str] = ()
) -> WrittenTable:
    """Write `comment_lines`, the headers and the raw cells. Formulas are escaped only in a synthetic cohort."""
    matrix, frame, is_synthetic = cohort.schema.matrix, cohort.raw_tables[table_name], cohort.provenance is not None
    dtypes = frame.collect_schema()
    frame = frame.with_columns(
        convert_to_text(pl.col(name), dtype).alias(name) for name, dtype in dtypes.items() if dtype.is_nested()
    )
    blocks = iter_output_blocks(cohort, escape_formulas(frame) if is_synthetic else frame)
    column_names, has_header = matrix.columns if matrix else dtypes.names(), storage.header is not False
    names = [unescape_column_name(remove_repeat_number(name)) for name in column_names]
    header_rows = [names, *storage.headers] if has_header else storage.headers
    headers = pl.DataFrame(header_rows, dict.fromkeys(column_names, pl.String), orient="row")
    encoder = codecs.getincrementalencoder(storage.encoding)()
    with _open_output(path) as stream:
        stream.write(encoder.encode("".join(f"{line}\n" for line in comment_lines)))
        for block in chain([escape_formulas(headers) if is_synthetic else headers], blocks):
            text = block.write_csv(
                separator=storage.separator,
                include_header=False,
                quote_style="necessary" if storage.quoting else "never",
            )
            stream.write(encoder.encode(text))
    return WrittenTable(
        table_name,
        path,
        separator=storage.separator,
        encoding=storage.encoding,
        column_names=None if has_header else column_names,
        quoting=storage.quoting,
        comment_line_count=len(comment_lines),
    )


@contextmanager
def _open_output(path: Path) -> Iterator[IO[bytes]]:
    with path.open("wb") as file:
        if path.suffix.lower() != ".gz":
            yield file
            return
        with gzip.GzipFile("", "wb", 4, file, mtime=0) as stream:  # no name or timestamp, for reproducible bytes
            yield cast(IO[bytes], stream)
