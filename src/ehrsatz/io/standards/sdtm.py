"""The CDISC Study Data Tabulation Model. A variable's name is its domain and a suffix with a fixed role."""

import re
from collections.abc import Mapping
from pathlib import Path

import polars as pl

from ehrsatz.cohort import Schema
from ehrsatz.cohort.column import PolymorphicReference
from ehrsatz.io.sources import Source
from ehrsatz.io.standards.protocol import Standard
from ehrsatz.io.standards.table_builder import Builders, TableBuilder, collect_tables, create_builders

_EVENT_TYPES = ("--testcd", "--decod", "--trt", "--term", "etcd", "qnam", "visit")  # in order of preference
# The trial design tables are dictionaries. TS is none: it has the study's dates and its number of subjects.
_TRIAL_DESIGN = {
    "ta": ("armcd", "actarmcd"),
    "te": ("etcd",),
    "tv": ("visitnum",),
    "ti": ("ietestcd",),
}
_PROTOCOL_FACT = re.compile(r"(t[aevi]|ie|arm|visit)\w*|etcd|element|epoch")
_MIN_NUMBER_COUNT = 20
_ISO_DATE = re.compile(r"\d{4}(-\d\d){0,2}(T[\d:.]+)?")


class SdtmStandard(Standard):
    def build_schema(
        self, directory: Path, sources: Mapping[str, Source], frames: Mapping[str, pl.LazyFrame]
    ) -> Schema | None:
        builders = create_builders(frames)
        if not any({"usubjid", "domain"} <= builder.column_names.keys() for builder in builders.values()):
            return None
        linked = {name: builder for name, builder in builders.items() if builder.list_values("usubjid")}
        demographics = next((builder for builder in linked.values() if _get_domain(builder) == "dm"), None)
        for name, builder in builders.items():
            builder.set_roles(key="usubjid" if name in linked else None)
            _declare_columns(builder)
            if name not in linked:
                builder.set_roles(parent=None, defines=None)
            elif builder is not demographics:
                _declare_roles(builder)
        for builder in linked.values():
            _declare_related_records(builder, linked)
        _declare_trial_design(builders, linked)
        schema = Schema(
            patients=demographics.name if demographics else None, visits=None, tables=collect_tables(builders)
        )
        if demographics:
            demographics.set_column("subjid", type="key")
            demographics.set_column("siteid", type="label")
            if _has_dates(demographics, "rfstdtc"):
                schema.index_date = demographics.column_names["rfstdtc"]
        return schema


def _get_domain(builder: TableBuilder) -> str:
    return next(iter(builder.list_values("domain")), builder.name[:2]).lower()


def _has_dates(builder: TableBuilder, column_name: str) -> bool:
    values = builder.list_values(column_name)
    return any("-" in value for value in values) and all(map(_ISO_DATE.fullmatch, values))


def _declare_columns(builder: TableBuilder) -> None:
    domain = _get_domain(builder)
    for name in builder.column_names:
        suffix = name.removeprefix(domain)
        if name in ("studyid", "domain", "rdomain", "idvar"):
            builder.set_column(name, type="category", rare_value="")
        elif name in ("visitnum", "visitdy") or suffix == "tptnum":  # they follow from a name, and are not measured
            builder.set_column(name, type="code", rare_value="0" if name == "visitnum" else "")
        elif suffix in ("testcd", "test", "decod", "trt") or name in ("armcd", "arm", "visit", "qnam", "qlabel"):
            builder.set_column(name, type="category")
        elif suffix == "orres":  # results as collected: 098.6 is a number, and not a code
            numbers = pl.Series(builder.list_values(name), dtype=pl.String).cast(pl.Float64, strict=False)
            if numbers.count() >= _MIN_NUMBER_COUNT:
                builder.set_column(name, type="decimal", mixed=numbers.has_nulls())
        elif suffix in ("spid", "refid", "lnkid") or name == "relid":  # they number one subject's records
            builder.set_column(name, type="identifier")


def _declare_roles(builder: TableBuilder) -> None:
    domain = _get_domain(builder)
    candidates = (name.replace("--", domain) for name in _EVENT_TYPES)
    builder.set_roles(kind=next(filter(builder.list_values, candidates), None), rank=f"{domain}seq")
    builder.table.lists = {}
    if builder.table.rank:
        builder.set_column(f"{domain}seq", type="integer")
        builder.set_roles(unique=[f"{domain}seq"])
    elif domain == "sv" and builder.is_unique(["usubjid", "visitnum"]):
        builder.set_roles(unique=["visitnum"])
    if _has_dates(builder, f"{domain}stdtc"):
        builder.set_roles(time=f"{domain}stdtc")
        builder.set_roles(end=f"{domain}endtc" if _has_dates(builder, f"{domain}endtc") else None)
    elif _has_dates(builder, f"{domain}dtc"):
        builder.set_roles(time=f"{domain}dtc")


def _declare_related_records(builder: TableBuilder, linked: Builders) -> None:
    """Make IDVARVAL a foreign key to the --SEQ that IDVAR names, in SUPP--, RELREC and CO."""
    selectors = builder.list_values("idvar")
    # All domains are listed, so that the schema does not show which of them have related records.
    own_domain = builder.name.lower().partition("supp")[2]
    targets = {
        f"{_get_domain(target)}seq".upper(): target
        for target in ([linked[own_domain]] if own_domain in linked else linked.values())
        if f"{_get_domain(target)}seq" in target.column_names and target is not builder
    }
    if has_targets := bool(targets.keys() & selectors and "idvarval" in builder.column_names):
        tables = {name: target.name for name, target in targets.items()}
        reference = PolymorphicReference(column=builder.column_names["idvar"], tables=tables)
        builder.set_column("idvarval", type="key", references_by=reference, restarts=True)
        if targets.keys() < {*targets, *selectors}:
            builder.set_column("idvarval", required=False)
        for name, target in targets.items():
            target.set_roles(rank=None, unique=[], row_key=name.lower())
            target.set_column(name.lower(), type="key", restarts=True)
    if "qnam" in builder.column_names and (has_targets or not selectors):
        builder.set_roles(unique=["qnam", *["idvar", "idvarval"] * has_targets])


def _declare_trial_design(builders: Builders, linked: Builders) -> None:
    designs = {name: builders[name] for name in _TRIAL_DESIGN if name in builders and name not in linked}
    for name, design in designs.items():
        referring_names = _TRIAL_DESIGN[name]
        for column_name in filter(_PROTOCOL_FACT.fullmatch, design.column_names):
            design.set_column(column_name, verbatim=True)
        if referring_names[0] not in design.column_names:
            continue
        for builder in (*linked.values(), *(designs[other] for other in designs.keys() & {"ta"} - {name})):
            for column_name in filter(builder.column_names.__contains__, referring_names):
                builder.set_column(column_name, references=design.name)
                design.set_roles(defines=referring_names[0])
                design.table.complete = False
