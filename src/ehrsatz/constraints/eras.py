"""Tables whose rows merge those of another table into continuous periods, as OMOP's `drug_era` does."""

import polars as pl
from pydantic import BaseModel

from ehrsatz.cohort import PATIENT, Schema
from ehrsatz.cohort.column import DATE_TYPES, NUMERIC_TYPES
from ehrsatz.constraints.base import format_identifier
from ehrsatz.constraints.time_axis import DAY, TIME, Frames, round_values

CODE, START, STOP, ROW_COUNT, GAP_LENGTH = "__code", "__start", "__stop", "__row_count", "__gap_length"

type CodeMap = dict[str, list[dict[str, str | float | None]]]  # by source code: the values of each era that it enters


class EraTable(BaseModel, frozen=True, extra="forbid"):
    """`table` has a row for each run of a patient's `source` rows of one code. It is computed, and never modeled.

    Lengths are in days, or in the unit of the time column if that is a number.
    """

    table: str
    source: str
    max_gap: int = 0  # from the end of a run to the start of a row that extends it
    # A source row ends at `end_column`. Where that is null it lasts `duration_column`, or else `default_duration`.
    start_column: str
    end_column: str | None = None
    duration_column: str | None = None
    default_duration: int = 0
    value_columns: list[str]  # of `table`: its event type column, then any that follow from the code, such as a dose
    codes: CodeMap = {}
    ambiguous_codes: list[str] = []  # real rows allow other eras for them than those in `codes`
    copies_codes: bool = False  # a code that is not in `codes` is its era's code; otherwise its eras are unknown
    count_column: str | None = None  # of `table`: the number of source rows
    gap_column: str | None = None  # of `table`: the time that no source row covers

    def get_unit(self, schema: Schema) -> float:
        """Return the size of a length of 1 in the values of the time columns."""
        return DAY if schema.tables[self.source].columns[self.start_column].type in DATE_TYPES else 1

    def select_source_rows(self, schema: Schema, tables: Frames) -> pl.DataFrame:
        """Return the `PATIENT`, `CODE`, `START` and `STOP` of the source rows, in the resolution of the era table."""
        source, table, unit = schema.tables[self.source], schema.tables[self.table], self.get_unit(schema)

        def read_column(name: str | None) -> pl.Expr:
            return round_values(pl.col(name).cast(pl.Float64), source.columns[name]) if name else pl.lit(None)

        start, duration = read_column(self.start_column), read_column(self.duration_column)
        stop = pl.coalesce(read_column(self.end_column), start + duration.fill_null(self.default_duration) * unit)
        code = pl.col(source.kind or "").cast(pl.String).fill_null(pl.lit(source.columns[source.kind or ""].default))
        rows = tables[self.source].select(
            PATIENT,
            code.alias(CODE),
            round_values(start, table.columns[table.time or ""]).alias(START),
            round_values(stop, table.columns[table.end or ""]).alias(STOP),
        )
        return rows.drop_nulls()

    def select_era_rows(self, schema: Schema, tables: Frames) -> pl.DataFrame:
        """Return the rows that `table` has in `tables`, with a `START` and a `STOP`."""
        table = schema.tables[self.table]
        return tables[self.table].rename({table.time or "": START, table.end or "": STOP})

    def merge_rows(self, schema: Schema, source_rows: pl.DataFrame) -> pl.DataFrame:
        """Return each era's `PATIENT`, `value_columns`, `START`, `STOP`, `ROW_COUNT` and `GAP_LENGTH`."""
        columns, unit = schema.tables[self.table].columns, self.get_unit(schema)
        dtypes = {name: pl.Float64 if columns[name].type in NUMERIC_TYPES else pl.String for name in self.value_columns}
        entries = [{CODE: code, **values} for code, eras in self.codes.items() for values in eras]
        rows = source_rows.join(pl.DataFrame(entries, {CODE: pl.String, **dtypes}), on=CODE)
        if self.copies_codes:
            copied = source_rows.filter(~pl.col(CODE).is_in(list(self.codes)))
            rows = pl.concat([rows, copied.with_columns(pl.col(CODE).alias(self.value_columns[0]))])
        groups = [PATIENT, *self.value_columns]
        distance = ((pl.col(START) - pl.col(STOP).cum_max().shift()) / unit).round(9).over(groups)
        rows = rows.sort(*groups, START, STOP).with_columns(distance.alias(GAP_LENGTH))
        eras = rows.group_by(__run=(pl.col(GAP_LENGTH) > self.max_gap).fill_null(True).cum_sum()).agg(
            pl.col(*groups, START).first(),
            pl.max(STOP),
            pl.len().cast(pl.Float64).alias(ROW_COUNT),
            pl.col(GAP_LENGTH).clip(0).slice(1).sum().round(9),
        )
        return eras.drop("__run")

    def compute_rows(self, schema: Schema, tables: Frames) -> pl.DataFrame:
        """Return the rows of `table` for the decoded `tables`, with every column. Keys are numbered later."""
        table = schema.tables[self.table]
        eras = self.merge_rows(schema, self.select_source_rows(schema, tables))
        names = {table.time: START, table.end: STOP, self.count_column: ROW_COUNT, self.gap_column: GAP_LENGTH}
        names |= {name: name for name in self.value_columns}
        cells = {name: pl.col(names[name]) if name in names else pl.lit(None, pl.Float64) for name in table.columns}
        return eras.sort(PATIENT, START, *self.value_columns).select(PATIENT, pl.col(START).alias(TIME), **cells)

    def compare_rows(self, schema: Schema, tables: Frames) -> pl.DataFrame:
        """Return the `PATIENT` of each era that is given or computed, with `is_matched` if it is both.

        `is_violation` is the opposite, but null within `max_gap` of a source row whose eras are unknown.
        """
        source_rows = self.select_source_rows(schema, tables)
        summaries = {ROW_COUNT: self.count_column, GAP_LENGTH: self.gap_column}
        summary_columns = {alias: pl.col(name) for alias, name in summaries.items() if name}
        keys = [PATIENT, *self.value_columns, START, STOP, *summary_columns]
        given = self.select_era_rows(schema, tables).with_columns(**summary_columns).select(keys)
        computed = self.merge_rows(schema, source_rows).select(keys)
        repeat_index = pl.int_range(pl.len()).over(keys)
        eras = given.with_columns(__repeat=repeat_index, is_given=True).join(
            computed.with_columns(__repeat=repeat_index, is_computed=True),
            on=[*keys, "__repeat"],
            how="full",
            nulls_equal=True,
            coalesce=True,
        )
        known_codes = self.codes.keys() - self.ambiguous_codes
        unknown = source_rows.filter(~pl.col(CODE).is_in(known_codes), not self.copies_codes).sort(START)
        unknown = unknown.select(PATIENT, __limit=START, __unknown_stop=pl.col(STOP).cum_max().over(PATIENT))
        margin = self.max_gap * self.get_unit(schema)
        eras = eras.with_columns(__limit=pl.col(STOP) + margin).sort("__limit")
        eras = eras.join_asof(unknown, on="__limit", by=PATIENT, check_sortedness=False)
        is_known = (pl.col("__unknown_stop") < pl.col(START) - margin).fill_null(True)
        is_unmatched = pl.col("is_given").is_null() | pl.col("is_computed").is_null()
        return eras.select(PATIENT, is_matched=~is_unmatched, is_violation=pl.when(is_known).then(is_unmatched))

    def describe(self, schema: Schema) -> str:
        gap = f"{self.max_gap}{' days' * (self.get_unit(schema) == DAY)}"
        return f"{format_identifier(self.table)} = eras({format_identifier(self.source)}, {gap})"
