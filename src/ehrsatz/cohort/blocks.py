"""Block-wise processing of tables that do not fit in memory."""

import tempfile
from collections.abc import Iterable, Iterator
from itertools import batched

import polars as pl

from ehrsatz.core import spill
from ehrsatz.core.spill import SpillList, translate_disk_errors

BLOCK_CELLS = 2**22
MIN_WIDE_TABLE_COLUMNS = 100


def iterate_blocks(frame: pl.LazyFrame) -> Iterator[pl.DataFrame]:
    """Yield the rows in blocks. An empty frame yields one empty block, which carries the column types."""
    rows_per_block, is_empty = max(1000, BLOCK_CELLS // max(len(frame.collect_schema()), 1)), True
    for block in frame.collect_batches(chunk_size=rows_per_block):
        is_empty = False
        yield block
    if is_empty:
        yield frame.clear().collect()


def iterate_columns(frame: pl.LazyFrame) -> Iterator[tuple[str, pl.DataType, pl.LazyFrame]]:
    """Yield each column's name and type, and a frame that has the column and all rows.

    Planning a query takes time in proportion to the frame's width, so a query per column would be quadratic. A wide
    table's columns are therefore collected a block at a time, and yielded alone.
    """
    dtypes = frame.collect_schema()
    columns_per_block = BLOCK_CELLS // max(count_rows(frame), 1) if len(dtypes) >= MIN_WIDE_TABLE_COLUMNS else 0
    if not columns_per_block:
        yield from ((name, dtype, frame) for name, dtype in dtypes.items())
        return
    for names in batched(dtypes, columns_per_block, strict=False):
        yield from ((cells.name, cells.dtype, cells.to_frame().lazy()) for cells in frame.select(names).collect())


def select_in_batches(frame: pl.LazyFrame, expressions: Iterable[pl.Expr]) -> pl.DataFrame:
    """Return `frame.select(expressions).collect()`, for expressions whose results have one length.

    A query's time grows quadratically with its expressions, and it holds about 0.2 MB for each, so a wide table's are
    evaluated in several queries.
    """
    batches = batched(expressions, MIN_WIDE_TABLE_COLUMNS, strict=False)
    return pl.DataFrame([column for batch in batches for column in frame.select(batch).collect()])


def concatenate_blocks(blocks: Iterable[pl.DataFrame]) -> pl.LazyFrame:
    """Concatenate `blocks`. A large result is backed by an anonymous temporary file, freed with the frame."""
    buffered = blocks if isinstance(blocks, SpillList) else SpillList(blocks)
    if buffered.estimated_bytes <= spill.MAX_IN_MEMORY_BYTES or len(buffered) == 1:
        return pl.concat(buffered, how="diagonal_relaxed").lazy()
    import pyarrow.parquet

    template = pl.concat([block.clear() for block in buffered], how="diagonal_relaxed")
    with translate_disk_errors(), tempfile.TemporaryFile() as file:
        with pyarrow.parquet.ParquetWriter(file, template.to_arrow().schema, compression="zstd") as writer:
            for block in buffered:
                writer.write_table(pl.concat([template, block], how="diagonal_relaxed").to_arrow(), 2**18)
        file.seek(0)
        return pl.scan_parquet(file).cast(dict(template.schema))  # type: ignore[arg-type]


def count_rows(frame: pl.LazyFrame) -> int:
    return int(frame.select(pl.len()).collect().item())
