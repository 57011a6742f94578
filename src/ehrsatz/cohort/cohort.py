"""A set of patients with all their tables."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ehrsatz.cohort import conversion, normalization
from ehrsatz.cohort.blocks import concatenate_blocks, count_rows, iterate_blocks
from ehrsatz.cohort.column import Column
from ehrsatz.cohort.describe import describe_schema
from ehrsatz.cohort.evidence import Evidence
from ehrsatz.cohort.limits import MIN_COHORT_SIZE
from ehrsatz.cohort.linking import PATIENT, Linker
from ehrsatz.cohort.schema import Schema
from ehrsatz.cohort.schema_yaml import SchemaLike, validate_schema
from ehrsatz.cohort.storage import escape_column_names
from ehrsatz.core.messages import InputError, Problem, format_count, raise_if_problems
from ehrsatz.core.parameters import DEFAULT_TRAIN_FRACTION, check_minimum
from ehrsatz.core.spill import LazySequence, SpillList

SHARD_CELLS = 16_000_000  # each row is counted with an overhead of 4 cells
_MIN_SHARD_PATIENTS, _MAX_SHARD_GROWTH = 100, 3


class Cohort:
    """A patient table and event tables, real or synthetic.

    `cohort["labs"]` is a table as a Polars data frame, and `len(cohort)` the number of patients. Cells are kept in
    their raw form and are parsed lazily, so splitting and then writing a cohort changes no cell.
    """

    def __init__(
        self,
        raw_tables: Mapping[str, pl.LazyFrame],
        schema: Schema,
        provenance: dict[str, Any] | None = None,
        source: Path | None = None,
        declared: Schema | None = None,
    ) -> None:
        self.raw_tables = dict(raw_tables)
        self.schema = schema
        self.provenance = provenance  # generation metadata of a synthetic cohort; None for a real one
        self.source = source  # the input path, which output must never overwrite
        self.declared = declared or Schema()  # the user's schema, without inferred fields
        self.evidence = Evidence()  # for the inferred fields

    @classmethod
    def from_frames(cls, schema: SchemaLike = None, **frames: Any) -> Self:
        """Build a cohort from pandas or Polars frames, keyed by table name. The output keeps their dtypes."""
        if not frames:
            raise InputError(Problem("no tables were given", "Pass them by name, as in from_frames(patients=frame)"))
        raw_tables = {name: escape_column_names(_convert_to_polars(name, frame)) for name, frame in frames.items()}
        declared = validate_schema(schema)
        return cls.from_raw_tables(raw_tables, declared)

    @classmethod
    def from_raw_tables(cls, raw_tables: Mapping[str, pl.LazyFrame], declared: Schema) -> Self:
        """Build a cohort, and infer whatever `declared` does not say of it."""
        from ehrsatz.inference.schema_inference import infer_schema

        evidence = Evidence()
        cohort = cls(raw_tables, infer_schema(raw_tables, declared, evidence), declared=declared)
        cohort.evidence = evidence
        return cohort

    def get_declared_column(self, table_name: str, column_name: str) -> Column:
        """Return the column's entry in the declared schema, or a default `Column`."""
        table = self.declared.tables.get(table_name)
        return (table and table.columns.get(column_name)) or Column()

    def is_declared_modeled(self, table_name: str, column_name: str) -> bool:
        """Return whether the user gave the column a type whose values are released, which overrides detection."""
        column = self.get_declared_column(table_name, column_name)
        return column.is_modeled and column.type != "label"

    def attach_patients(self, table_name: str) -> pl.LazyFrame:
        """Return the raw table with a `PATIENT` column, which is null where the patient is unknown."""
        return self._linker.attach_patients(table_name)

    @cached_property
    def _linker(self) -> Linker:
        return Linker(self.raw_tables, self.schema)

    @property
    def normalized(self) -> Cohort:
        """Return the cohort as a patient table and plain event tables, the form used for fitting and evaluation."""
        # Caching `self` would create a reference cycle and delay freeing it.
        return self if normalization.is_normalized(self.schema) else self._normalized

    @cached_property
    def _normalized(self) -> Cohort:
        frames, schema = normalization.normalize_tables(self.raw_tables, self.schema)
        return Cohort(
            {name: concatenate_blocks(iterate_blocks(frame)) for name, frame in frames.items()}, schema, self.provenance
        )

    def __len__(self) -> int:
        return len(self._linker.patient_keys)

    def __iter__(self) -> Iterator[str]:
        return iter(self.raw_tables)

    def __getitem__(self, name: str) -> pl.DataFrame:
        return self.scan_table(name, strip_units=True).collect()

    def scan_table(self, name: str, *, strip_units: bool = False) -> pl.LazyFrame:
        """Return `cohort[name]` as a lazy frame. Unless `strip_units` is set, cells such as "72 kg" stay text."""
        table, frame = self.schema.tables[name], self.raw_tables[name]
        dtypes = frame.collect_schema()
        if name not in self.schema.linked_tables:  # only patient data is validated, so other tables may not parse
            return frame
        columns_to_parse = [
            column_name
            for column_name, column in table.columns.items()
            if dtypes[column_name] == pl.String and column.is_scalar and (strip_units or not column.has_unit)
        ]
        return frame.with_columns(
            conversion.parse_column(column_name, table.columns[column_name], pl.String())
            for column_name in columns_to_parse
        )

    def __repr__(self) -> str:
        row_counts = {name: count_rows(frame) for name, frame in self.raw_tables.items()}
        return describe_schema(self.schema, len(self), row_counts)

    @property
    def patient_keys(self) -> pl.Series:
        """Return each patient's key as text, in order of `PATIENT` index."""
        return self._linker.patient_keys

    def parse_table(self, name: str) -> pl.LazyFrame:
        """Return the table's parsed values, with each row's patient index in a `PATIENT` column."""
        return self._linker.parse_table(name)

    def select_patients(self, patient_indices: NDArray[np.integer]) -> Self:
        """Return the cohort of the patients at `patient_indices`, with all their rows."""
        is_selected = pl.col(PATIENT).is_in(pl.Series(patient_indices, dtype=pl.UInt32).implode())
        selected_tables = {
            name: self._linker.attach_patients(name).filter(is_selected).drop(PATIENT)
            for name in self.schema.linked_tables
        }
        return self._replace_tables(
            {name: concatenate_blocks(iterate_blocks(rows)) for name, rows in selected_tables.items()}
        )

    def split_into_shards(self) -> Sequence[Self]:
        """Partition the patients into shards that fit in memory, round-robin so that each is representative."""
        cell_count = sum(
            self._linker.get_row_count(name) * (4 + len(self.schema.tables[name].columns))
            for name in self.schema.linked_tables
        )
        # Constraints are discovered in one shard, so a few long records get larger shards.
        max_count = max(len(self) // _MIN_SHARD_PATIENTS, 1 + cell_count // (_MAX_SHARD_GROWTH * SHARD_CELLS))
        if (shard_count := min(len(self), 1 + cell_count // SHARD_CELLS, max_count)) == 1:
            return [self]
        partitions, partition_indices = SpillList[pl.DataFrame](), defaultdict(list)
        for name in self.schema.linked_tables:
            for block in iterate_blocks(
                self._linker.attach_patients(name).drop_nulls(PATIENT).with_columns(pl.col(PATIENT) % shard_count)
            ):
                for (shard_index,), partition in block.partition_by(PATIENT, include_key=False, as_dict=True).items():
                    partition_indices[name, shard_index].append(len(partitions))
                    partitions.append(partition)

        def load_shard_table(name: str, shard_index: int) -> pl.LazyFrame:
            shard_partitions = (partitions[index] for index in partition_indices[name, shard_index])
            return pl.concat([self.raw_tables[name].clear().collect(), *shard_partitions], rechunk=True).lazy()

        return LazySequence(
            shard_count,
            lambda shard_index: self._replace_tables(
                {name: load_shard_table(name, shard_index) for name in self.schema.linked_tables}
            ),
        )

    def _replace_tables(self, tables: dict[str, pl.LazyFrame]) -> Self:
        return type(self)(self.raw_tables | tables, self.schema, self.provenance, self.source, self.declared)

    def split(self, share: float = DEFAULT_TRAIN_FRACTION, *, seed: int | None = None) -> tuple[Self, Self]:
        """Split the patients at random into a fraction `share` and the remainder."""
        self.check_patient_count()
        raise_if_problems(check_minimum(0, seed=seed))
        first_size = round(share * len(self)) if 0 < share < 1 else 0
        if not 0 < first_size < len(self):
            raise InputError(Problem(f"share={share} leaves one split empty", "Choose a share between 0 and 1"))
        permutation = np.random.default_rng(seed).permutation(len(self))
        return self.select_patients(permutation[:first_size]), self.select_patients(permutation[first_size:])

    def check_patient_count(self) -> None:
        if len(self) < MIN_COHORT_SIZE:
            cause = (
                f"the data has {format_count(len(self), 'patient')}, and with fewer than {MIN_COHORT_SIZE} "
                "whatever a model learns describes individuals"
            )
            raise InputError(Problem(cause, "Use a larger extract"))


def _convert_to_polars(name: str, frame: Any) -> pl.LazyFrame:
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return frame.lazy()
    if not hasattr(frame, "reset_index"):
        raise InputError(
            Problem(f"expected a data frame, got {type(frame).__name__}", "Pass a pandas or Polars data frame", name)
        )
    # A named index is data, such as the patient's key. An unnamed one is an artifact of the frame's construction.
    levels = [level for level in frame.index.names if level is not None and level not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    mixed_type_columns = [
        column_name
        for column_name in frame
        if frame[column_name].dtype == object and frame[column_name].dropna().map(type).nunique() > 1
    ]
    return pl.from_pandas(frame.astype(dict.fromkeys(mixed_type_columns, "string"))).lazy()
