"""Infer the units, negatives, thousands separators and pairs with which a column's numbers are spelled."""

import math
from itertools import pairwise

import numpy as np
import polars as pl

from ehrsatz.cohort import numbers, units
from ehrsatz.cohort.column import Column, Notation
from ehrsatz.inference.value_frequencies import MIN_FREQUENT_ROWS, MIN_MATCH_FRACTION, TEXT, ValueFrequencies

_MAX_SCALE_VALUES = 20  # up to here, 4s is a stage and 1- a grade
_UNIT, _IS_PAIR = pl.col("unit"), pl.col("second").is_not_null()


def infer_notation(
    frequencies: ValueFrequencies, decimal_mark: str, declared: Column, evidence: list[str], is_patient_table: bool
) -> Notation | None:
    """Return the notation of the texts in `frequencies`, or None if the numbers among them are plain."""
    cells = frequencies.counts.with_columns(parts=numbers.split_notation(TEXT, decimal_mark))
    rows = cells.unnest("parts").drop_nulls("value")
    if rows.is_empty():
        return None
    rows = rows.filter(_UNIT.is_in(_list_known_units(rows, declared, is_patient_table)))
    is_scale = len(rows) <= _MAX_SCALE_VALUES
    if is_scale and rows["template"].n_unique() > 1 and rows["template"].str.contains(r"^\{\}[a-zA-Z]$").any():
        return None
    # A category keeps frequent texts exactly, so only varied ones need a remark for their unit or ratio.
    allows_remarks = not frequencies.is_categorical
    notation, pairs = Notation(), rows.filter(_IS_PAIR)
    has_small_integers = pairs["number"].str.contains(r"^(0|[1-9]\d{0,2})$").all()
    if (
        allows_remarks
        and has_small_integers
        and _count_rows(pairs) >= MIN_FREQUENT_ROWS
        and len(pairs) > _MAX_SCALE_VALUES
    ):
        _describe_pairs(notation, pairs, is_usual=_count_rows(pairs) > _count_rows(rows) / 2)
        evidence.append(f"{_count_rows(pairs):,} values are pairs, modeled as the larger number and a ratio")
    else:
        rows = rows.filter(~_IS_PAIR)
    if rows.is_empty() or (is_scale and rows["text"].str.ends_with("-").any()):
        return None
    if not _assign_units(notation, rows, evidence, allows_remarks=allows_remarks):
        return None
    negatives = {
        template: rows.filter(TEXT.str.contains(regex)) for template, regex in numbers.NEGATIVE_TEMPLATES.items()
    }
    notation.negative = max(negatives, key=lambda template: _count_rows(negatives[template]))
    separator = pl.col("number").str.extract(rf"^\d+([^\deE{decimal_mark}])\d\d").fill_null("")
    notation.thousands_separator = _find_mode(rows.filter(pl.col("value") >= 1000), separator) or ""
    has_other_negatives = any(len(matches) for template, matches in negatives.items() if template != "-{}")
    return notation if has_other_negatives or notation.model_dump(exclude_defaults=True) else None


def _list_known_units(rows: pl.DataFrame, declared: Column, is_patient_table: bool) -> list[str]:
    """Return the product's units that occur, the declared one, and a word that nearly every patient has."""
    known_units = rows.filter(_UNIT.str.contains(units.UNIT_PATTERN))["unit"].unique().to_list()
    known_units.append(pl.select(numbers.normalize_unit(pl.lit(declared.unit or ""))).item())
    if is_patient_table and rows["value"].n_unique() > _MAX_SCALE_VALUES:
        usual_rows = rows.filter(_find_mode(rows, _UNIT) == _UNIT, pl.col("template").str.contains(r"^\{\} \p{L}+$"))
        if _count_rows(usual_rows) >= MIN_MATCH_FRACTION * _count_rows(rows):
            known_units.append(usual_rows["unit"][0])
    return known_units


def _assign_units(notation: Notation, rows: pl.DataFrame, evidence: list[str], *, allows_remarks: bool) -> bool:
    """Set the units of `notation`, and return whether that reads the column. Units are converted or kept apart."""
    totals = rows.group_by("unit").agg(pl.sum("row_count")).sort("row_count", "unit", descending=True)
    row_counts: dict[str, int] = dict(totals.iter_rows())
    named_units = list(filter(None, row_counts))
    if not named_units:
        return True
    usual_unit, main_unit = next(iter(row_counts)), named_units[0]
    templates = {unit: _find_mode(rows.filter(unit == _UNIT), pl.col("template")) or "{}" for unit in row_counts}
    conversions = units.list_conversions(main_unit)
    is_bare_comparable = "" not in row_counts or _have_same_scale(
        rows.filter(_UNIT == ""), rows.filter(main_unit == _UNIT)
    )
    frequent_units = [unit for unit in row_counts if row_counts[unit] >= MIN_FREQUENT_ROWS or unit == usual_unit]
    same_units = {main_unit, *conversions, *[""] * is_bare_comparable}
    notation.template = templates[usual_unit]
    if same_units.issuperset(frequent_units):
        notation.units = dict.fromkeys([main_unit, *[""] * is_bare_comparable], notation.template)
        notation.target_unit = main_unit if conversions else None
        converted_count = sum(row_counts.get(unit, 0) for unit, factors in conversions.items() if factors != (1, 0))
        evidence.append(f"{_count_rows(rows) - row_counts.get('', 0):,} values have a unit")
        evidence += [f"{converted_count:,} are converted to the usual unit"] * bool(converted_count)
        return True
    notation.units = {unit: templates[unit] for unit in frequent_units}
    if len(frequent_units) > 1:
        notation.template_bounds = _find_template_bounds(rows, notation.units)
        evidence.append(f"{len(frequent_units)} frequent units are modeled beside the number")
    return allows_remarks or len(frequent_units) == 1


def _find_template_bounds(rows: pl.DataFrame, templates: dict[str, str]) -> dict[str, float]:
    """Return round bounds between the units' medians, if they predict the unit of nearly every row."""
    rows = rows.filter(_UNIT.is_in(list(templates)))
    medians = rows.group_by("unit").agg(pl.median("value")).sort("value", "unit")
    if medians["value"][0] <= 0:
        return {}
    bounds = [float(f"{math.sqrt(low * high):.1g}") for low, high in pairwise(medians["value"])]
    predicted_units = medians["unit"].gather(np.searchsorted(bounds, rows["value"], "right"))
    if _count_rows(rows.filter(predicted_units != rows["unit"])) > 0.01 * _count_rows(rows):
        return {}
    return dict(zip(map(templates.__getitem__, medians["unit"]), [0.0, *bounds], strict=True))


def _have_same_scale(first: pl.DataFrame, second: pl.DataFrame) -> bool:
    """Return whether the median of the smaller group of rows is an ordinary value of the larger one."""
    smaller, larger = (rows["value"].to_numpy() for rows in sorted((first, second), key=_count_rows))
    low, high = np.quantile(larger, [0.02, 0.98])
    return bool(0.8 * low <= np.median(smaller) <= 1.2 * high)


def _describe_pairs(notation: Notation, pairs: pl.DataFrame, *, is_usual: bool) -> None:
    smaller = pairs.select(pl.min_horizontal("value", "second")).to_series()
    notation.pair_step = next(step for step in (10, 5, 2, 1) if (smaller % step == 0).all())
    if is_usual:
        notation.pair_ratio = _find_mode(
            pairs, numbers.compute_ratio(pl.col("value"), pl.col("second")).cast(pl.String)
        )


def _count_rows(rows: pl.DataFrame) -> int:
    return int(rows["row_count"].sum())


def _find_mode(rows: pl.DataFrame, text: pl.Expr) -> str | None:
    totals = rows.group_by(text.alias("mode")).agg(pl.sum("row_count")).sort("row_count", "mode", descending=True)
    return totals["mode"][0] if len(totals) else None
