"""Evidence that rows which share a value are one person: their birth date, sex or other static fields agree."""

import math
import re
from dataclasses import dataclass
from enum import IntEnum
from itertools import combinations

import polars as pl

from ehrsatz.identifiers import column_names
from ehrsatz.identifiers.person_names import contains_probable_name
from ehrsatz.identifiers.terms import get_value_terms, normalize_text, split_column_name
from ehrsatz.identifiers.value_patterns import DATE_PATTERN, get_shape

_MIN_AGREEMENT = 0.95  # fraction of a group's later rows that equal its first, in a static field
_MAX_CONTRADICTED_AGREEMENT = 0.85  # with less agreement in birth date or sex, a group is several persons
_MAX_CHANCE_PROBABILITY = 1e-6
_MAX_AGE_RANGE = 15  # years
_MIN_GROUP_COUNT = 30  # for evidence other than birth date and sex
_MAX_OTHER_FIELDS = 30
_VALUE_SAMPLE_SIZE = 50
_MAX_KEY_POSITION = 6  # of the parts of a composite key
_COMPOSITE_KEY = "__key"


class PersonEvidence(IntEnum):
    """What shows that a column is a person's key, from the weakest to the strongest."""

    LAYOUT = 1  # it looks like a key, and no column could confirm or contradict that
    SEX = 2  # matched sets and single-sex rooms also have this
    BIRTH_DATE = 3


@dataclass(frozen=True)
class PersonColumn:
    name: str
    evidence: PersonEvidence
    person_count: int
    repeated_row_count: int  # rows after the first of their person


def find_person_columns(rows: pl.DataFrame) -> list[PersonColumn]:
    """Return the columns whose repeated values are persons, coarsest first. Every column of `rows` is text."""
    values = _sample_values(rows)
    fields = StaticFields(rows)
    person_columns = []
    for name in values:
        if name in fields.all_names or not _may_be_key(name, values[name]):
            continue
        row_count, person_count = rows[name].count(), rows[name].drop_nulls().n_unique()
        if 1 < person_count < row_count and (evidence := fields.find_person_evidence(name, person_count)):
            person_columns.append(PersonColumn(name, evidence, person_count, row_count - person_count))
    return sorted(person_columns, key=lambda column: column.person_count + rows[column.name].null_count())


def find_composite_person_key(rows: pl.DataFrame) -> list[str]:
    """Return two leading columns, such as a centre and a number within it, that together are a person, or [].

    The sex and the birth date or year must both be static for the pair, and for neither column alone.
    """
    values = _sample_values(rows)
    fields = StaticFields(rows)
    if not fields.has_birth_and_sex:
        return []
    parts = [
        name
        for name in list(values)[:_MAX_KEY_POSITION]
        if name not in fields.all_names and not any(column_names.has_term(name, role) for role in ("group", "clinical"))
    ]
    parts = [
        name for name in parts if rows[name].is_duplicated().any() and not fields.find_person_evidence(name, len(rows))
    ]
    for pair in combinations(parts, 2):
        key = rows.select(pl.concat_str(pair, separator="\0").alias(_COMPOSITE_KEY)).to_series()
        if key.n_unique() >= _MIN_GROUP_COUNT and StaticFields(rows.with_columns(key)).has_static_birth_and_sex(
            key.name
        ):
            return list(pair)
    return []


def _sample_values(rows: pl.DataFrame) -> dict[str, list[str]]:
    """Return the first distinct values of each column that has any."""
    samples = (column.drop_nulls().head(20 * _VALUE_SAMPLE_SIZE).unique(maintain_order=True) for column in rows)
    return {sample.name: sample.head(_VALUE_SAMPLE_SIZE).to_list() for sample in samples if len(sample)}


def _may_be_key(column_name: str, values: list[str]) -> bool:
    if column_names.is_person_key(column_name) or column_names.is_record_number(column_name):
        return True
    if any(
        column_names.has_term(column_name, role) for role in ("clinical", "attribute", "staff", "group", "code_system")
    ):
        return False
    if column_names.is_location(column_name):
        return False
    is_number = [re.search(r"\d", value) and not re.fullmatch(r"-?\d*[.,]\d+", value) for value in values]
    if sum(map(bool, is_number)) >= 0.9 * len(values):
        return True
    return len(values) > 10 and sum(map(contains_probable_name, values)) > 0.5 * len(values)


class StaticFields:
    """The columns of a table that are constant for one person."""

    def __init__(self, rows: pl.DataFrame) -> None:
        self._rows = rows
        self._values = values = _sample_values(rows)
        self._dates = [
            name
            for name in values
            if sum(bool(re.match(DATE_PATTERN, v)) for v in values[name]) > 0.8 * len(values[name])
        ]
        self._births = [
            name
            for name in values
            if column_names.has_term(name, "birth")
            and (name in self._dates or re.fullmatch(r"(19|20)\d{2,6}", values[name][0]))
        ]
        self._sexes = [name for name in values if _is_sex(name, values[name])]
        self._ages = [
            name for name in values if column_names.has_term(name, "age") and len(split_column_name(name)) == 1
        ]
        self.all_names = {*self._dates, *self._births, *self._sexes, *self._ages}
        self.has_birth_and_sex = bool(self._births and self._sexes)
        self.has_person_fields = bool(self._births or self._sexes)

    def has_static_birth_and_sex(self, key: str) -> bool:
        return self._is_static(key, self._sexes[0]) and self._is_static(key, self._births[0])

    def list_static_columns(self, key: str) -> set[str]:
        return {name for name in list(self._values)[:_MAX_OTHER_FIELDS] if name != key and self._is_static(key, name)}

    def is_confirmed(self, key: str) -> bool:
        """Return whether the birth date or the sex is constant within `key`, and nothing contradicts one person."""
        is_static = any(self._is_static(key, name) for name in [*self._births, *self._sexes])
        return is_static and not self.is_contradicted(key)

    def is_contradicted(self, key: str) -> bool:
        """Return whether the rows that share a value of `key` differ in sex, birth date or, widely, age."""
        for name in [*self._sexes[:1], *self._births[:1]]:
            agreement, pair_count = self._measure_agreement(key, name)
            if pair_count and agreement < _MAX_CONTRADICTED_AGREEMENT:
                return True
        return bool(self._ages) and self._has_wide_age_ranges(key)

    def find_person_evidence(self, key: str, person_count: int) -> PersonEvidence | None:
        """Return the evidence that the rows which share a value of `key` are one person, or None."""
        if self.is_contradicted(key):
            return None
        if any(self._is_static(key, name) for name in self._births if len(self._values[name][0]) > 4):
            return PersonEvidence.BIRTH_DATE
        has_constant_sex = any(self._is_static(key, name) for name in self._sexes)
        has_constant_date = any(self._is_static(key, name) for name in self._dates)  # it may be the birth date
        is_named = column_names.is_person_key(key) or column_names.is_record_number(key)
        if person_count < _MIN_GROUP_COUNT and not is_named and not (has_constant_sex and has_constant_date):
            return None
        if has_constant_sex or any(self._is_static(key, name) for name in self._births):
            return PersonEvidence.SEX
        is_site = column_names.is_staff_or_site(key)
        if is_site or self._sexes or self._births or person_count < _MIN_GROUP_COUNT:
            return None
        return PersonEvidence.LAYOUT if is_named or has_constant_date or self._has_key_layout(key) else None

    def _has_key_layout(self, key: str) -> bool:
        """Return whether `key` has serial numbers, and comes first, sorts the rows or has a static field."""
        values = self._values[key]
        shapes = [get_shape(value) for value in values]
        if "code" in split_column_name(key) or max(map(shapes.count, shapes)) < 0.9 * len(shapes):
            return False
        is_prefixed_serial = len({value[:1] for value in values}) == 1 and re.fullmatch(r"A+\W?9{3,}", shapes[0])
        if not (is_prefixed_serial or re.search(r"9{6}", shapes[0])):
            return False
        column = self._rows[key].drop_nulls()
        if self._rows.columns[0] == key or column.rle().len() == column.n_unique():
            return True
        # A code's description is constant too, but then it has as many values as the code.
        others = [
            name
            for name in list(self._values)[:_MAX_OTHER_FIELDS]
            if self._rows[name].n_unique() < column.n_unique() / 2
        ]
        return any(self._is_static(key, name) for name in others)

    def _measure_agreement(self, key: str, name: str) -> tuple[float, int]:
        """Return the fraction of rows whose `name` equals that of the first row with their `key`, and their count."""
        pairs = pl.DataFrame({"key": self._rows[key], "value": self._rows[name]}).drop_nulls()
        is_match = pl.col("value") == pl.col("value").first().over("key")
        later_rows = pairs.select(is_match.filter(~pl.col("key").is_first_distinct())).to_series()
        return int(later_rows.sum()) / max(len(later_rows), 1), len(later_rows)

    def _is_static(self, key: str, name: str) -> bool:
        agreement, pair_count = self._measure_agreement(key, name)
        if agreement < _MIN_AGREEMENT:
            return False
        # The probability that a row agrees by chance is at most the frequency of the most common value.
        column = self._rows[name].drop_nulls()
        expected_agreement = column.unique_counts().to_numpy().max() / len(column)
        if expected_agreement >= _MAX_CONTRADICTED_AGREEMENT:
            return False
        return bool(agreement * pair_count * math.log(expected_agreement) < math.log(_MAX_CHANCE_PROBABILITY))

    def _has_wide_age_ranges(self, key: str) -> bool:
        age = pl.col("age").cast(pl.Float64, strict=False)
        pairs = pl.DataFrame({"key": self._rows[key], "age": self._rows[self._ages[0]]}).drop_nulls()
        groups = pairs.filter(age < 120).group_by("key").agg(pl.len(), age.max() - age.min()).filter(pl.col("len") > 1)
        return bool((groups["age"] > _MAX_AGE_RANGE).sum() > 0.25 * len(groups))


def _is_sex(column_name: str, values: list[str]) -> bool:
    if not 1 < len(values) <= 5:
        return False
    if column_names.has_term(column_name, "sex") and len(split_column_name(column_name)) <= 3:
        return True
    spellings = {normalize_text(value) for value in values}
    has_male = any(len(spelling) > 1 or not spelling.isascii() or spelling == "m" for spelling in spellings)
    return len(spellings) <= 3 and has_male and spellings <= get_value_terms("sex")
