"""The code matrix statistics of Baowaly et al. They describe real patients, and are for the data steward only."""

import numpy as np
import polars as pl

from ehrsatz.cohort import PATIENT, Cohort
from ehrsatz.core.messages import format_count
from ehrsatz.core.results import Cell, LineChart, MetricOutput, Table
from ehrsatz.inference import name_patterns
from ehrsatz.inference.matrix import CODE_COLUMN
from ehrsatz.preparation.codes import NAME, SOURCE, collect_code_entries

TOP_ROW_COUNT = 10
_PERCENTILES = (10, 30, 50, 70, 90, 99)


def compute_code_statistics(cohort: Cohort, min_patients: int) -> MetricOutput:
    """Summarize code frequencies. Only codes of at least `min_patients` patients are named, and no patient is."""
    entries = collect_code_entries(cohort)
    if entries.is_empty():
        return MetricOutput()
    code_totals = entries.group_by(NAME, SOURCE, CODE_COLUMN).agg(entries=pl.len(), patients=pl.col(PATIENT).n_unique())
    patient_totals = entries.group_by(PATIENT).agg(entries=pl.len(), codes=pl.col(NAME).n_unique())
    distributions = {
        "Distinct codes of a patient": np.pad(
            patient_totals["codes"].to_numpy(), (0, len(cohort) - len(patient_totals))
        ),
        "Prevalence of a code, %": 100 * code_totals["patients"].to_numpy() / len(cohort),
    }
    percentiles: list[list[Cell]] = [
        [title, *map(float, np.percentile(values, _PERCENTILES, method="inverted_cdf"))]
        for title, values in distributions.items()
    ]
    most_frequent = (
        code_totals.filter(pl.col("patients") >= min_patients)
        .sort(["entries", NAME], descending=[True, False])
        .head(TOP_ROW_COUNT)
    )
    descriptions = {
        source: _find_code_descriptions(cohort, code_totals.filter(source=source)[CODE_COLUMN])
        for source in most_frequent[SOURCE].unique()
    }
    top_codes: list[list[Cell]] = [
        [
            name,
            f"{entry_count:,}",
            f"{patient_count:,}",
            f"{patient_count / len(cohort):.1%}",
            descriptions[source].get(code, ""),
        ]
        for name, source, code, entry_count, patient_count in most_frequent.iter_rows()
    ]
    top_patients: list[list[Cell]] = [
        [str(rank), f"{entry_count:,}", f"{distinct_count:,}", f"{distinct_count / len(code_totals):.1%}"]
        for rank, (_, entry_count, distinct_count) in enumerate(
            patient_totals.sort("entries", "codes", descending=True).head(TOP_ROW_COUNT).iter_rows(), 1
        )
    ]
    code_summary = format_count(len(code_totals), "different code")
    return MetricOutput(
        notes=[f"{format_count(len(cohort), 'patient')} have {code_summary}, {len(entries):,} in all."],
        charts=[_build_ecdf_chart(title, values) for title, values in distributions.items()],
        tables=[
            Table(title="Percentiles", columns=["", *(f"{level}th" for level in _PERCENTILES)], rows=percentiles),
            Table(title="Commonest codes", columns=["Code", "Entries", "Patients", "Of all", ""], rows=top_codes),
            Table(title="Longest records", columns=["Place", "Entries", "Codes", "Of all"], rows=top_patients),
        ],
    )


def _build_ecdf_chart(title: str, values: np.ndarray) -> LineChart:
    distinct_values, counts = np.unique(values, return_counts=True)
    cumulative_fractions = np.concatenate([[0], np.cumsum(counts) / len(values)]).repeat(2)[1:-1]
    return LineChart(
        title=title,
        x_title=title,
        y_title="Cumulative share",
        lines={"": list(zip(distinct_values.repeat(2), cumulative_fractions, strict=True))},
    )


def _find_code_descriptions(cohort: Cohort, codes: pl.Series) -> dict[str, str]:
    """Return descriptions by code from the lookup table that covers the most `codes`, if it covers at least half."""
    best: dict[str, str] = {}
    for name in (name for name in cohort.schema.tables if name not in cohort.schema.linked_tables):
        table = cohort.schema.tables[name]
        description_column = next(filter(name_patterns.is_description_name, table.columns), None)
        for column in table.get_columns_of_type("code") if description_column else []:
            pairs = cohort.raw_tables[name].select(
                pl.col(column).cast(pl.String).alias(CODE_COLUMN), pl.col(description_column or "").alias(NAME)
            )
            best = max(
                best,
                dict(pairs.drop_nulls().filter(pl.col(CODE_COLUMN).is_in(codes.implode())).collect().iter_rows()),
                key=len,
            )
    return best if 2 * len(best) >= len(codes) else {}
