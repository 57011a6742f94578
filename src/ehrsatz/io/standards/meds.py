"""The Medical Event Data Standard (MEDS): one sharded event table, and metadata that is regenerated on output."""

import json
from collections.abc import Collection, Mapping
from importlib.metadata import version
from pathlib import Path

import polars as pl

from ehrsatz.cohort import Cohort, Schema, Table
from ehrsatz.cohort.blocks import count_rows, iterate_blocks
from ehrsatz.core.messages import format_list, log_warning
from ehrsatz.identifiers.texts import redact_name
from ehrsatz.io.formats.parquet import PARQUET, write_parquet
from ehrsatz.io.protocols import Format, WrittenTable
from ehrsatz.io.sources import Source, find_sources
from ehrsatz.io.standards.protocol import Standard
from ehrsatz.io.wide_tables import scan_typed_table

_WRITTEN_VERSION = "0.4.1"
_EVENT_TABLE, _CODE_TABLE = "data", "codes"
_METADATA_FILE, _CODE_FILE = "metadata/dataset.json", "metadata/codes.parquet"
_KEY, _LEGACY_KEY = "subject_id", "patient_id"  # the second is the name before 0.3.3
_EVENT_DTYPES: dict[str, pl.DataType] = {
    _KEY: pl.Int64(),
    "time": pl.Datetime("us"),
    "code": pl.String(),
    "numeric_value": pl.Float32(),
    "text_value": pl.String(),
}
_CODE_DTYPES: dict[str, pl.DataType] = {
    "code": pl.String(),
    "description": pl.String(),
    "parent_codes": pl.List(pl.String),
}
_SPLIT_ENDS = {"train": 8, "tuning": 9, "held_out": 10}  # exclusive upper bounds, in deciles of the subjects


class MedsStandard(Standard):
    def find_sources(self, path: Path, declared_names: Collection[str]) -> dict[str, Source] | None:
        """Return every shard below `data`, whatever its name, as one table, and the table of codes."""
        shards = [file for file in sorted(path.glob(f"{_EVENT_TABLE}/**/[!.]*.parquet")) if file.is_file()]
        if not shards or not (path / "metadata").is_dir() or not _has_event_columns(shards[0]):
            return None
        sources = {_EVENT_TABLE: Source(shards, f"{_EVENT_TABLE}/0.parquet")}
        if (path / _CODE_FILE).is_file():
            sources[_CODE_TABLE] = Source([path / _CODE_FILE], _CODE_FILE)
        others = find_sources(path, declared_names).values()
        read_files = {file for source in sources.values() for file in source.parts}
        unread_files = [source.file for source in others if read_files.isdisjoint(source.parts)]
        if names := [redact_name(file) for file in unread_files if not file.endswith("_splits.parquet")]:
            log_warning(f"Not read, as they are neither the events nor the codes of MEDS: {format_list(names)}.")
        return sources

    def build_schema(
        self, directory: Path, sources: Mapping[str, Source], frames: Mapping[str, pl.LazyFrame]
    ) -> Schema | None:
        if _EVENT_TABLE not in frames or not (directory / "metadata").is_dir():
            return None
        if (key := _find_key(frames[_EVENT_TABLE].collect_schema())) is None:
            return None
        try:
            meds_version = str(json.loads((directory / _METADATA_FILE).read_text(encoding="utf-8"))["meds_version"])
        except OSError, ValueError, KeyError, TypeError:  # the file and its fields are optional
            meds_version = ""
        table = Table(key=key, time="time", kind="code", end=None, rank=None, statics=[], lists={})
        return Schema(meds=meds_version, patients=None, tables={_EVENT_TABLE: table})

    def write_table(
        self, cohort: Cohort, table_name: str, format: Format, output_directory: Path
    ) -> list[WrittenTable] | None:
        """Write the current release: a shard for each split, the splits, the codes and the dataset's metadata."""
        if cohort.schema.meds is None or table_name not in (_EVENT_TABLE, _CODE_TABLE) or format is not PARQUET:
            return None
        if table_name == _CODE_TABLE:  # it is written with the events
            return []
        events = scan_typed_table(cohort, table_name)
        events = _cast_columns(events.rename({_find_key(events.collect_schema()) or _KEY: _KEY}), _EVENT_DTYPES)
        shards, splits = _split_events(events, _KEY)
        other_files = {"metadata/subject_splits.parquet": splits, _CODE_FILE: _list_codes(cohort, events)}
        for file, frame in (shards | other_files).items():
            (output_directory / file).parent.mkdir(parents=True, exist_ok=True)
            write_parquet(iterate_blocks(frame), output_directory / file, large_string_columns=["text_value"])
        _write_metadata(output_directory, is_synthetic=cohort.provenance is not None)
        written = [WrittenTable(table_name, output_directory / file) for file in shards]
        return written + [WrittenTable(_CODE_TABLE, output_directory / _CODE_FILE)] * (_CODE_TABLE in cohort.raw_tables)


def _find_key(column_names: Collection[str]) -> str | None:
    """Return the subject's key if `column_names` are those of a MEDS event table."""
    has_event_columns = "time" in column_names and "code" in column_names
    return next((name for name in (_KEY, _LEGACY_KEY) if name in column_names and has_event_columns), None)


def _has_event_columns(shard: Path) -> bool:
    try:
        with shard.open("rb") as stream:
            return _find_key(pl.read_parquet_schema(stream)) is not None
    except OSError, pl.exceptions.PolarsError:  # the reader reports it
        return False


def _cast_columns(frame: pl.LazyFrame, dtypes: Mapping[str, pl.DataType]) -> pl.LazyFrame:
    """Cast the columns that `frame` has to the standard's `dtypes`. A key that is not a number stays as it is."""
    names = [
        name
        for name, dtype in frame.collect_schema().items()
        if name in dtypes and not (name == _KEY and dtype == pl.String)
    ]
    return frame.with_columns(pl.col(name).cast(dtypes[name], strict=False) for name in names)


def _list_codes(cohort: Cohort, events: pl.LazyFrame) -> pl.LazyFrame:
    """Return the table of codes, with a row for each code of `events`, as the standard requires."""
    codes = _cast_columns(cohort.raw_tables.get(_CODE_TABLE, pl.LazyFrame(schema=_CODE_DTYPES)), _CODE_DTYPES)
    codes = codes if "code" in codes.collect_schema() else pl.LazyFrame(schema=_CODE_DTYPES)
    unlisted = events.select("code").drop_nulls().unique().join(codes, "code", how="anti").sort("code")
    return pl.concat([codes, unlisted], how="diagonal")


def _split_events(events: pl.LazyFrame, key: str) -> tuple[dict[str, pl.LazyFrame], pl.LazyFrame]:
    """Return each nonempty split's events by relative file path, and a table of each subject's split."""
    subjects = events.select(key).unique(maintain_order=True).collect().lazy()
    decile = pl.int_range(pl.len()) * 10 // pl.len()
    splits = subjects.with_columns(
        split=pl.coalesce(pl.when(decile < end).then(pl.lit(name)) for name, end in _SPLIT_ENDS.items())
    )
    shards = {
        name: events.join(splits.filter(split=name), on=key, how="semi", maintain_order="left") for name in _SPLIT_ENDS
    }
    return {f"{_EVENT_TABLE}/{name}/0.parquet": shard for name, shard in shards.items() if count_rows(shard)}, splits


def _write_metadata(output_directory: Path, *, is_synthetic: bool) -> None:
    metadata = {"dataset_name": "Synthetic patients" if is_synthetic else "Real patients", "etl_name": "ehrsatz"}
    metadata |= {"etl_version": version("ehrsatz"), "meds_version": _WRITTEN_VERSION}
    (output_directory / _METADATA_FILE).write_text(json.dumps(metadata, indent=2) + "\n", encoding="utf-8")
