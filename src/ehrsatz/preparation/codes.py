"""Code preprocessing from the medGAN papers: truncation to ICD categories, and counts per patient."""

import re

import polars as pl

from ehrsatz.cohort import PATIENT, Cohort, Schema, conversion
from ehrsatz.cohort.arguments import check_cohort_types
from ehrsatz.cohort.schema import Matrix, Table
from ehrsatz.core.messages import InputError, Problem, format_count, log_warning
from ehrsatz.inference import name_patterns
from ehrsatz.inference.matrix import CODE_COLUMN, ROW_NUMBER_COLUMN, convert_matrix_to_tables
from ehrsatz.inference.schema_inference import infer_schema

SOURCE, NAME = "source", "name"
# Pairs of patterns that only ICD-9 codes and only ICD-10 codes match, from the strongest evidence.
_VERSION_PATTERNS = (
    (r"\b\d{3}|\bE\d{3}\.", r"\b[A-DF-UW-Z]\d|\bE\d\d\b"),
    (r"\bE9[1-9]", r"\bE(0[4-9]|[1-7])"),  # ICD-9 has E000 to E030 and E800 to E999; ICD-10 has E00 to E90
)


def reduce_codes(cohort: Cohort, *, e_codes: int = 4) -> Cohort:
    """Truncate every ICD code to its three-character category, without the dot.

    An ICD-9 E code keeps `e_codes` characters: 4 is Choi's rule, and 3 probably Baowaly's.
    """
    check_cohort_types(cohort=cohort)
    if e_codes not in (3, 4):
        raise InputError(
            Problem(f"e_codes must be 3 or 4, got {e_codes}", "Choose how many characters an E code keeps")
        )
    raw_tables, has_icd_column = dict(cohort.raw_tables), False
    for name in cohort.schema.linked_tables:
        table, dtypes = cohort.schema.tables[name], raw_tables[name].collect_schema()
        for column_name in (
            column_name
            for column_name in table.get_columns_of_type("code")
            if table.columns[column_name].system == "icd"
        ):
            text = conversion.parse_column(
                column_name, table.columns[column_name], dtypes[column_name]
            ).str.to_uppercase()
            is_icd9 = _is_icd9(cohort.raw_tables[name], table, column_name, text)
            category = (
                pl.when(is_icd9)
                .then(_truncate_codes(text, e_codes))
                .otherwise(_truncate_codes(text, 3))
                .replace("", None)
            )
            raw_tables[name], has_icd_column = raw_tables[name].with_columns(category.alias(column_name)), True
            if column_name == table.kind and (
                null_count := raw_tables[name].select(pl.col(column_name).null_count()).collect().item()
            ):
                log_warning(f"{name}: left out {format_count(null_count, 'row')} without a code.")
                raw_tables[name] = raw_tables[name].drop_nulls(column_name)
    if not has_icd_column:
        remedy = "Mark one in a schema: `tables: {TABLE: {columns: {COLUMN: {type: code, system: icd}}}}`"
        raise InputError(Problem("found no column of ICD codes", remedy))
    return Cohort(
        {name: frame.collect().lazy() for name, frame in raw_tables.items()}, cohort.schema, source=cohort.source
    )


def _truncate_codes(codes: pl.Expr, e_codes: int) -> pl.Expr:
    """Truncate every code in each cell, as a cell may list several."""
    return codes.str.replace_all(r"\.|-+$", "").str.replace_all(rf"\b(E\w{{{e_codes - 1}}}|\w{{3}})\w*", "${1}")


def _find_version_column(table: Table) -> str | None:
    return next((column_name for column_name in table.columns if name_patterns.is_icd_version_name(column_name)), None)


def _is_icd9(frame: pl.LazyFrame, table: Table, column_name: str, code: pl.Expr) -> pl.Expr:
    """Return whether `code` is ICD-9, from a version column, else the position of its point, else the other codes.

    A code alone is ambiguous: E119 is diabetes in ICD-10, and E849 a place of occurrence in ICD-9. The column's own
    codes count first, then the table's. Only if all are ambiguous does "icd10" in the column name decide.
    """
    if version := _find_version_column(table):
        return pl.col(version).cast(pl.String).str.contains("9")
    icd_columns = [name for name, column in table.columns.items() if column.system == "icd"]
    dtypes = frame.collect_schema()
    table_codes = pl.concat_str(
        [conversion.convert_to_text(pl.col(name), dtypes[name]) for name in icd_columns],
        separator=" ",
        ignore_nulls=True,
    )
    margins = (
        frame.select(_count_codes(codes, icd9_pattern) - _count_codes(codes, icd10_pattern)).collect().item()
        for codes in (code, table_codes)
        for icd9_pattern, icd10_pattern in _VERSION_PATTERNS
    )
    margin = next(filter(None, margins), -1 if re.search(r"(?i)icd[\W_]?10", column_name) else 1)
    return code.str.contains(r"\bE\d{3}\.") | (~code.str.contains(r"\bE\d\d\.") & (margin > 0))


def _count_codes(cells: pl.Expr, pattern: str) -> pl.Expr:
    """Count the codes in `cells` whose part up to the point matches `pattern`."""
    stems = cells.str.to_uppercase().str.replace_all(r"\.\w+", ".")
    return stems.str.count_matches(pattern).sum().cast(pl.Int64)


def collect_code_entries(cohort: Cohort) -> pl.DataFrame:
    """Return a row per code occurrence: `PATIENT`, `SOURCE` table, `CODE`, and a `NAME` unique across tables."""
    cohort = cohort.normalized
    columns = [
        (name, column_name)
        for name in cohort.schema.linked_tables
        for column_name in cohort.schema.tables[name].get_columns_of_type("code")
    ]
    tables = cohort.schema.tables
    columns = [
        (name, column_name)
        for name, column_name in columns
        if column_name == tables[name].kind or tables[name].columns[column_name].system == "icd"
    ]
    has_multiple_tables = len({name for name, _ in columns}) > 1
    parts = [pl.DataFrame(schema={PATIENT: pl.UInt32, SOURCE: pl.String, CODE_COLUMN: pl.String, NAME: pl.String})]
    for name, column_name in columns:
        version = _find_version_column(tables[name])
        # Diagnosis 396 is not procedure 396, nor is V10 the same in two versions of the ICD.
        prefixes = [pl.lit(name)] * has_multiple_tables + ([pl.col(version).cast(pl.String)] if version else [])
        qualified_name = pl.concat_str(*prefixes, column_name, separator=":", ignore_nulls=True)
        rows = cohort.parse_table(name).drop_nulls(column_name)
        parts.append(
            rows.select(
                PATIENT, pl.lit(name).alias(SOURCE), pl.col(column_name).alias(CODE_COLUMN), qualified_name.alias(NAME)
            ).collect()
        )
    return pl.concat(parts)


def to_matrix(cohort: Cohort, *, binary: bool = False) -> Cohort:
    """Build a patient-by-code matrix of occurrence counts over all admissions, or of 0 and 1 if `binary`."""
    check_cohort_types(cohort=cohort)
    entries = collect_code_entries(cohort)
    if entries.is_empty():
        raise InputError(Problem("found no codes to count", "Give a column the type `code` in a schema"))
    codes = entries[NAME].unique().sort().to_list()
    cells = entries.group_by(PATIENT, pl.col(NAME).cast(pl.Enum(codes)).to_physical()).len().sort(PATIENT, NAME)
    row_indices, column_indices, counts = (
        cells[column_name].cast(pl.Int64).to_numpy() for column_name in cells.columns
    )
    key = cohort.schema.tables[cohort.schema.linked_tables[0]].key or ROW_NUMBER_COLUMN
    log_warning("The matrix holds only the patients' keys and their codes.")
    matrix = Matrix(table="matrix", key=key, columns=[key, *codes], codes=codes)
    frames, declared = convert_matrix_to_tables(
        matrix,
        cohort.patient_keys.to_frame(key),
        (row_indices, column_indices, counts.clip(max=1) if binary else counts),
        Schema(),
    )
    return Cohort(frames, infer_schema(frames, declared), source=cohort.source)
