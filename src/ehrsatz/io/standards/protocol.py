"""The interface of a data standard. To add one, write a module beside this one and list it in `registry.py`."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Protocol

import polars as pl

from ehrsatz.cohort import Cohort, Schema
from ehrsatz.io.protocols import Format, WrittenTable
from ehrsatz.io.sources import Source


class Standard(Protocol):
    """A known layout of tables. Each method is called for every extract, and must first check that it applies."""

    def find_sources(self, path: Path, declared_names: Collection[str]) -> dict[str, Source] | None:
        """Return the sources by table name if the standard says which files hold them, or None for the usual search."""
        return None

    def build_schema(
        self, directory: Path, sources: Mapping[str, Source], frames: Mapping[str, pl.LazyFrame]
    ) -> Schema | None:
        """Return the roles that the standard fixes, or None if the extract in `directory` does not follow it.

        The user's schema overrides the result, and the rest is inferred.
        """

    def write_table(
        self, cohort: Cohort, table_name: str, format: Format, output_directory: Path
    ) -> list[WrittenTable] | None:
        """Write a table in the standard's own file layout, or return None to leave it to the writer of `format`."""
        return None
