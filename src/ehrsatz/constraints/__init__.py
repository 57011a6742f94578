"""Invariants of the data that hold by construction: each is discovered, removed before training and restored after."""

from ehrsatz.constraints.base import Constraint, Invariant, TableRows
from ehrsatz.constraints.copies import CellValues, Copy
from ehrsatz.constraints.date_offsets import DateOffset
from ehrsatz.constraints.form_order import FormOrder
from ehrsatz.constraints.formulas import Formula
from ehrsatz.constraints.intervals import IntervalRelation
from ehrsatz.constraints.lookups import Lookup
from ehrsatz.constraints.time_axis import TimeAxis

__all__ = [
    "CellValues",
    "Constraint",
    "Copy",
    "DateOffset",
    "FormOrder",
    "Formula",
    "IntervalRelation",
    "Invariant",
    "Lookup",
    "TableRows",
    "TimeAxis",
]
