"""Replacing the text values that too few patients have, and relabeling staff and sites."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import polars as pl

from ehrsatz.arrays import Array
from ehrsatz.cohort import PATIENT
from ehrsatz.cohort.numbers import find_nearest_ratios
from ehrsatz.inference import name_patterns

ICD_CATEGORY_WIDTH = 3


@dataclass(frozen=True)
class ValueFilter:
    """The values that one column may keep, and what becomes of the others.

    A rare value becomes a frequent spelling of itself, the nearest frequent ratio of a pair such as 120/80, or a
    frequent code of its ICD category. If there is none, it is unmapped, and `fallback` applies: "other" gives it
    `other_value`, "random" a frequent value, "null" no value, and "drop" removes its row.
    """

    patient_counts: dict[str, int]  # of the frequent values
    fallback: Literal["other", "random", "null", "drop"] = "random"
    other_value: str | None = None
    merges_spellings: bool = False
    is_icd: bool = False
    labels: dict[str, str] = field(default_factory=dict)  # the new key of each member of staff or site

    def find_unmapped(self, values: pl.Series) -> pl.Series:
        """Return a mask of the rare values that have no frequent spelling or related code."""
        is_rare = self._find_rare(self._merge_spellings(values))
        if not self.is_icd:
            return is_rare
        codes = values.filter(is_rare).unique()
        return is_rare & ~values.is_in([code for code in codes if get_icd_prefix(code) in self._codes_by_prefix])

    def apply(
        self, values: pl.Series, patients: pl.Series, strata: list[Array], rng: np.random.Generator
    ) -> tuple[pl.Series, int, pl.Series]:
        """Return the filtered values, the number that were rare, and a mask of those that were unmapped."""
        is_rare = self._find_rare(values)
        if rare_count := int(is_rare.sum()):
            values = self._merge_spellings(values)
            values = self._replace_with_related_codes(values, patients, strata, is_rare, rng) if self.is_icd else values
            is_rare = self._find_rare(values)
            values = self._replace_unmapped(values, is_rare, rng)
        return values.replace(self.labels) if self.labels else values, rare_count, is_rare

    def _find_rare(self, values: pl.Series) -> pl.Series:
        return ~values.is_in(list(self.patient_counts)).fill_null(True)

    def _merge_spellings(self, values: pl.Series) -> pl.Series:
        if not (self.merges_spellings and self.patient_counts):
            return values
        by_frequency = sorted(self.patient_counts, key=self.patient_counts.__getitem__)
        spellings = {" ".join(value.lower().split()): value for value in by_frequency}
        spellings |= find_nearest_ratios(values.unique().drop_nulls(), by_frequency)
        folded = values.str.to_lowercase().str.replace_all(r"\s+", " ")
        merged = folded.replace_strict(spellings, default=values, return_dtype=pl.String)
        return merged.zip_with(self._find_rare(values), values)

    def _replace_unmapped(self, values: pl.Series, is_unmapped: pl.Series, rng: np.random.Generator) -> pl.Series:
        if self.fallback == "other" or not self.patient_counts:
            return values.set(is_unmapped, self.other_value if self.fallback == "other" else None)
        counts = list(self.patient_counts.values())
        replacements = rng.choice(list(self.patient_counts), int(is_unmapped.sum()), p=np.divide(counts, sum(counts)))
        values = values.clone().scatter(is_unmapped.arg_true(), pl.Series(replacements.tolist(), dtype=pl.String))
        return values.set(is_unmapped, None) if self.fallback == "null" else values

    @cached_property
    def _codes_by_prefix(self) -> dict[str, list[str]]:
        codes = defaultdict(list)
        for code in self.patient_counts:
            for prefix in {get_icd_prefix(code, ICD_CATEGORY_WIDTH + 1), get_icd_prefix(code)}:
                codes[prefix].append(code)
        return dict(codes)

    def _replace_with_related_codes(
        self, values: pl.Series, patients: pl.Series, strata: list[Array], is_rare: pl.Series, rng: np.random.Generator
    ) -> pl.Series:
        """Give a patient's rare code the same related code each time, and one that the patient lacks if possible.

        The code is one that occurs in the patient's stratum, so that a woman gets no history of prostate cancer.
        """
        rows = pl.DataFrame({"value": values, "patient": patients})
        rare_pairs = rows.filter(is_rare).unique().sort("patient", "value")
        used_pairs = set(rows.filter(~is_rare).join(rare_pairs, on="patient", how="semi").iter_rows())
        frequent_rows = rows.filter(~is_rare).drop_nulls()
        codes_by_stratum = [
            set(frequent_rows.select("value", pl.Series("stratum", ids[frequent_rows["patient"]])).unique().iter_rows())
            for ids in strata
        ]
        replacements = []
        for (code, patient), uniform_sample in zip(rare_pairs.iter_rows(), rng.random(len(rare_pairs)), strict=True):
            subcategory = self._codes_by_prefix.get(get_icd_prefix(code, ICD_CATEGORY_WIDTH + 1), [])
            category = self._codes_by_prefix.get(get_icd_prefix(code), [])
            for ids, occurring in zip(strata, codes_by_stratum, strict=True):
                category = [other for other in category if (other, ids[patient]) in occurring] or category
            subcategory = [other for other in subcategory if other in category]
            unused = (
                [other for other in codes if (other, patient) not in used_pairs] for codes in (subcategory, category)
            )
            if candidates := next(filter(None, unused), category):
                cumulative_counts = np.cumsum([self.patient_counts[other] for other in candidates])
                code = candidates[cumulative_counts.searchsorted(uniform_sample * cumulative_counts[-1])]
                used_pairs.add((code, patient))
            replacements.append(code)
        mapping = rare_pairs.with_columns(replacement=pl.Series(replacements, dtype=pl.String))
        mapped = rows.join(mapping, on=["value", "patient"], how="left", maintain_order="left")
        return mapped.select(pl.coalesce("replacement", "value").alias(values.name)).to_series()


@dataclass(frozen=True)
class SuppressedTable:
    rows: pl.DataFrame
    real_rows: pl.DataFrame  # the same rows before suppression
    replaced_counts: Counter[str]  # cells, by column


def suppress_rare_values(
    rows: pl.DataFrame, filters: dict[str, ValueFilter], strata: list[Array], rng: np.random.Generator
) -> SuppressedTable:
    """Apply each column's filter, in the order of `filters`. `strata` are those of `assign_strata`."""
    real_rows, replaced_counts = rows, Counter[str]()
    for name, value_filter in filters.items():
        values, replaced_counts[name], is_unmapped = value_filter.apply(rows[name], rows[PATIENT], strata, rng)
        rows = rows.with_columns(values.alias(name))
        if value_filter.fallback == "drop":
            rows, real_rows = rows.filter(~is_unmapped), real_rows.filter(~is_unmapped)
            replaced_counts[name] -= int(is_unmapped.sum())
    return SuppressedTable(rows, real_rows, replaced_counts)


def assign_strata(patients: pl.DataFrame) -> list[Array]:
    """Return each patient's class by sex, and by age in bands of 15 years, for those columns that exist."""
    strata = [patients[name].rank("dense") for name in patients.columns if name_patterns.is_sex_name(name)][:1]
    ages = (column for column in patients if name_patterns.is_age_name(column.name) and column.dtype.is_numeric())
    return [
        ids.fill_null(-1).to_numpy()
        for ids in [*(ids.cast(pl.Int64) for ids in strata), *(age // 15 for age in ages)][:2]
    ]


def get_icd_prefix(code: str, width: int = ICD_CATEGORY_WIDTH) -> str:
    return code.replace(".", "").upper()[:width]
