"""Settle what a column's own texts leave open, once every column has a type: decimal mark, day order and century."""

from collections.abc import Mapping

import polars as pl

from ehrsatz.cohort.evidence import Evidence
from ehrsatz.cohort.schema import Schema
from ehrsatz.core.messages import Problem
from ehrsatz.inference.centuries import resolve_centuries
from ehrsatz.inference.date_order import resolve_date_order
from ehrsatz.inference.decimal_marks import resolve_decimal_marks
from ehrsatz.inference.spelling_context import SpellingContext


def resolve_spellings(
    schema: Schema, declared: Schema, frames: Mapping[str, pl.LazyFrame], evidence: Evidence
) -> list[Problem]:
    """Update the columns of `schema` in place. Return a problem for each that two readings still fit."""
    context = SpellingContext(schema, declared, frames, evidence)
    problems = [*resolve_decimal_marks(context), *resolve_date_order(context)]
    resolve_centuries(context)
    return problems
