"""Formulas across the simultaneous rows of a long table: a BMI from a height and a weight, an anion gap."""

from dataclasses import replace
from typing import Self

import numpy as np
import polars as pl

from ehrsatz.cohort import PATIENT, Column
from ehrsatz.constraints.base import Invariant, TableRows, Violations
from ehrsatz.constraints.dependencies import Dependencies, sort_steps
from ehrsatz.constraints.formula_search import search_formulas
from ehrsatz.constraints.formulas import Formula, list_formula_targets

_MAX_TYPE_COUNT, _MAX_VALUE_COLUMNS, _MAX_DECIMALS, _SAMPLE_ROW_COUNT = 60, 2, 6, 100_000
_MIN_ROWS_PER_PANEL = 1.5
_PANEL = "__panel"


class PanelFormula(Invariant, frozen=True):
    """Formulas whose columns are event types, each standing for its `column` among the rows of one patient and time."""

    column: str
    decimals: dict[str, int]  # by event type
    formulas: list[Formula]

    @classmethod
    def discover(cls, data: TableRows) -> list[Self]:
        if not data.table.kind or data.get_column(data.table.kind).type == "label" or not _list_panel_keys(data)[1:]:
            return []
        data = data.with_rows(data.rows.filter(pl.col(PATIENT) % (1 + len(data.rows) // _SAMPLE_ROW_COUNT) == 0))
        if len(data.rows) < _MIN_ROWS_PER_PANEL * data.rows.n_unique(_list_panel_keys(data)):
            return []
        names = [name for name in list_formula_targets(data) if data.get_column(name).type == "decimal"]
        panels = []
        for name in sorted(names, key=lambda name: -data.rows[name].n_unique())[:_MAX_VALUE_COLUMNS]:
            kind = data.table.kind or ""
            types = data.rows.drop_nulls([name, kind]).group_by(type=pl.col(kind).cast(pl.String))
            types_table = types.agg(values=name, patient_count=pl.col(PATIENT).n_unique())
            is_reserved = pl.col("type").str.contains(r"^(\*$|\^|__)")  # as a column name, in Polars or here
            frequent = types_table.filter(pl.col("patient_count") >= data.min_support, ~is_reserved)
            frequent = frequent.sort("patient_count", "type", descending=[True, False]).head(_MAX_TYPE_COUNT)
            decimals = {type_name: count_decimals(values) for type_name, values, _ in frequent.iter_rows()}
            if len(decimals) < 3:
                continue
            wide = cls(column=name, decimals=decimals, formulas=[]).pivot(data)
            formulas = search_formulas(wide, list_formula_targets(wide), Dependencies(), has_terms=False)
            # One result that is recorded twice is a `Copy`, and the sampled rows may lack a term that real ones have.
            formulas = [item.model_copy(update={"is_partial": True}) for item in formulas if len(item.terms) > 1]
            used = {other: decimals[other] for item in formulas for other in (item.column, *item.terms)}
            panels += [cls(column=name, decimals=used, formulas=sort_steps(formulas))] * bool(formulas)
        return panels

    def pivot(self, data: TableRows) -> TableRows:
        """Return a table with a column for each event type, and a row for each `_PANEL` index."""
        event_type = pl.col(data.table.kind or "").cast(pl.String)
        rows = _number_panels(data).filter(event_type.is_in(list(self.decimals))).drop_nulls(self.column)
        rows = rows.select(PATIENT, _PANEL, __type=event_type, __value=self.column)
        rows = rows.pivot(
            "__type", list(self.decimals), index=[PATIENT, _PANEL], values="__value", aggregate_function="first"
        )
        columns = {name: Column(type="decimal", decimals=count) for name, count in self.decimals.items()}
        table = data.table.model_copy(update={"columns": columns, **dict.fromkeys(("time", "end", "rank", "kind"))})
        schema = data.schema.model_copy(update={"tables": data.schema.tables | {data.name: table}})
        return replace(data, rows=rows, schema=schema, derived_columns=frozenset())

    def _spread(self, data: TableRows, wide: TableRows, cells: pl.Series, event_type: str) -> pl.Expr:
        """Return the element of `cells` for each row's panel, in the rows of `event_type` that have a value."""
        rows = _number_panels(data).select(_PANEL)
        joined = rows.join(wide.rows.select(_PANEL, __cell=cells), _PANEL, "left", maintain_order="left")
        is_target = (pl.col(data.table.kind or "").cast(pl.String) == event_type) & pl.col(self.column).is_not_null()
        return pl.when(is_target).then(joined["__cell"])

    def enforce(self, data: TableRows) -> TableRows:
        wide = self.pivot(data)
        wide = wide.with_rows(wide.enforce(self.formulas))
        names = dict.fromkeys(name for formula in self.formulas for name in (formula.column, *formula.terms))
        is_first = pl.struct(*_list_panel_keys(data), data.table.kind or "").is_first_distinct()
        values = (self._spread(data, wide, wide.rows[name], name) for name in names)
        return data.with_columns(
            pl.coalesce(pl.when(is_first).then(pl.coalesce(values)), self.column).alias(self.column)
        )

    def find_violations(self, data: TableRows) -> Violations:
        wide = self.pivot(data)
        return {
            f"in {data.format_name(self.column)}, {statement}": data.evaluate(
                self._spread(data, wide, mask, formula.column)
            )
            for formula in self.formulas
            for statement, mask in formula.find_violations(wide).items()
        }


def _list_panel_keys(data: TableRows) -> list[str]:
    return [PATIENT, *filter(None, [data.table.time or data.table.visit])]


def _number_panels(data: TableRows) -> pl.DataFrame:
    return data.rows.with_columns(pl.struct(_list_panel_keys(data)).hash().alias(_PANEL))


def count_decimals(values: list[float]) -> int:
    """Return the number of decimals that nearly all of `values` are rounded to."""
    array = np.array(values)
    is_rounded = (np.mean(abs(array.round(count) - array) < 1e-9) >= 0.97 for count in range(_MAX_DECIMALS))
    return next((count for count, flag in enumerate(is_rounded) if flag), _MAX_DECIMALS)
