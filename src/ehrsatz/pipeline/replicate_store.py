"""Storage of the sampled replicates between their fits and their release."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, overload

import polars as pl

from ehrsatz.cohort import Cohort, Schema
from ehrsatz.cohort.blocks import concatenate_blocks, iterate_blocks
from ehrsatz.core.spill import SpillList


@dataclass
class _Entry:
    block_indices: dict[str, range]  # by table name
    schema: Schema
    provenance: dict[str, Any] | None


class ReplicateStore(Sequence[Cohort]):
    """A list of synthetic cohorts whose tables share one `SpillList`, so that its memory does not grow with its length.

    The first cohort is kept as it is, so a single one is never copied. Each access to another builds a new `Cohort`.
    """

    def __init__(self) -> None:
        self._blocks = SpillList[pl.DataFrame]()
        self._entries: list[Cohort | _Entry] = []

    def append(self, cohort: Cohort) -> None:
        if not self._entries:
            self._entries.append(cohort)
            return
        block_indices = {}
        for name, frame in cohort.raw_tables.items():
            start = len(self._blocks)
            for block in iterate_blocks(frame):
                self._blocks.append(block)
            block_indices[name] = range(start, len(self._blocks))
        self._entries.append(_Entry(block_indices, cohort.schema, cohort.provenance))

    def update_provenance(self, entries: dict[str, Any]) -> None:
        """Add `entries` to the provenance of every cohort."""
        for entry in self._entries:
            entry.provenance = (entry.provenance or {}) | entries

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<ehrsatz replicates: {len(self)}>"

    @overload
    def __getitem__(self, index: int) -> Cohort: ...

    @overload
    def __getitem__(self, index: slice) -> list[Cohort]: ...

    def __getitem__(self, index: int | slice) -> Cohort | list[Cohort]:
        if isinstance(index, slice):
            return list(map(self._load_cohort, self._entries[index]))
        return self._load_cohort(self._entries[index])

    def _load_cohort(self, entry: Cohort | _Entry) -> Cohort:
        if isinstance(entry, Cohort):
            return entry
        raw_tables = {
            name: concatenate_blocks(self._blocks[index] for index in indices)
            for name, indices in entry.block_indices.items()
        }
        return Cohort(raw_tables, entry.schema, entry.provenance)
