"""The patients of several replicates as one cohort, which is what an attacker of the whole release has."""

from collections.abc import Callable, Iterable
from functools import cached_property

import polars as pl

from ehrsatz.arrays.operations import compute_offsets
from ehrsatz.cohort import PATIENT, Cohort, Schema


class ReplicateUnion(Cohort):
    """A read-only view of `replicates`, which have the tables and roles of `schema`.

    Replicates reuse each other's keys, so each links its own rows, and its patient indices are then offset. The keys
    in `raw_tables` are not unique: use this for the privacy metrics only.
    """

    def __init__(self, replicates: Iterable[Cohort], schema: Schema) -> None:
        self.replicates = list(replicates)
        self.offsets: list[int] = compute_offsets([len(replicate) for replicate in self.replicates]).tolist()
        raw_tables = {
            name: pl.concat([replicate.raw_tables[name] for replicate in self.replicates], how="vertical_relaxed")
            for name in schema.linked_tables
        }
        super().__init__(raw_tables, schema)

    def __len__(self) -> int:
        return self.offsets[-1]

    @property
    def patient_keys(self) -> pl.Series:
        return pl.concat(replicate.patient_keys for replicate in self.replicates)

    def attach_patients(self, table_name: str) -> pl.LazyFrame:
        return self._concatenate(lambda replicate: replicate.attach_patients(table_name))

    def parse_table(self, name: str) -> pl.LazyFrame:
        return self._concatenate(lambda replicate: replicate.parse_table(name))

    @cached_property
    def _normalized(self) -> Cohort:
        normalized_replicates = [replicate.normalized for replicate in self.replicates]
        return ReplicateUnion(normalized_replicates, normalized_replicates[0].schema)

    def _concatenate(self, get_rows: Callable[[Cohort], pl.LazyFrame]) -> pl.LazyFrame:
        return pl.concat(
            [
                get_rows(replicate).with_columns(pl.col(PATIENT) + offset)
                for replicate, offset in zip(self.replicates, self.offsets, strict=False)
            ],
            how="diagonal_relaxed",
        )
