"""A column that is the least or the greatest of others: the time of the first of several events, the worst grade."""

from typing import Literal, Self

import numpy as np
import polars as pl

from ehrsatz.cohort.column import DATE_TYPES, NUMERIC_TYPES
from ehrsatz.constraints.base import MIN_CONFORMING_FRACTION, Invariant, TableRows, Violations, get_min_surprisal
from ehrsatz.constraints.orders import are_comparable, sample_quantities

_MAX_COLUMN_COUNT = 200


class Extreme(Invariant, frozen=True):
    """`column` stays in the model, where it bounds its `operands`. This moves it to the nearest of them."""

    column: str
    function: Literal["min", "max"]
    operands: list[str]

    @classmethod
    def discover(cls, data: TableRows) -> list[Self]:
        """A column may read a later one's extreme, so the result starts with the last column."""
        names = [name for name in data.table.get_columns_of_type(*NUMERIC_TYPES, *DATE_TYPES) if name in data.rows]
        names = [name for name in names if name != data.table.rank][:_MAX_COLUMN_COUNT]
        if len(names) < 3:
            return []
        samples, extremes = sample_quantities(data, names), dict[str, Self]()
        min_count = data.min_support + get_min_surprisal(len(names) ** 2)
        for index, name in enumerate(names):
            if name in data.derived_columns or name in data.axis_columns or not np.isfinite(samples[0][:, index]).any():
                continue
            for function, sign in (("min", 1), ("max", -1)):
                differences, shuffled = (sign * (sample - samples[0][:, [index]]) for sample in samples)
                is_bound = (differences < 0).sum(0) <= (1 - MIN_CONFORMING_FRACTION) * np.isfinite(differences).sum(0)
                is_bound &= (shuffled < 0).sum(0) >= get_min_surprisal(len(names) ** 2)
                is_bound[index] = False
                is_equal = differences[:, is_bound] == 0
                # Each operand has to be the only extreme one in some rows.
                is_bound[is_bound] = is_equal[is_equal.sum(1) == 1].sum(0) > 0
                operands = [names[other] for other in np.flatnonzero(is_bound) if names[other] not in extremes]
                if len(operands) < 2 or not all(are_comparable(data, name, other) for other in operands):
                    continue
                extreme = cls.model_validate({"column": name, "function": function, "operands": operands})
                differs = data.evaluate(extreme._differs())
                # Where the column is at its own limit, as a flag of 0 is, the bounds alone make it an operand's value.
                is_telling = data.evaluate(pl.col(name) != getattr(pl.col(name), "max" if sign > 0 else "min")())
                error_count, telling_count = differs.sum(), int((is_telling & ~differs).sum())
                if error_count <= (1 - MIN_CONFORMING_FRACTION) * telling_count and telling_count >= min_count:
                    extremes[name] = extreme
        return [item for item in reversed(extremes.values()) if data.has_support(data.evaluate(~item._differs()))]

    def _evaluate(self) -> pl.Expr:
        return pl.min_horizontal(self.operands) if self.function == "min" else pl.max_horizontal(self.operands)

    def _differs(self) -> pl.Expr:
        return (pl.col(self.column) - self._evaluate()).abs() > 1e-9

    def enforce(self, data: TableRows) -> TableRows:
        return data.with_columns(
            pl.when(self._differs()).then(self._evaluate()).otherwise(self.column).alias(self.column)
        )

    def find_violations(self, data: TableRows) -> Violations:
        statement = (
            f"{data.format_name(self.column)} = {self.function}({', '.join(map(data.format_name, self.operands))})"
        )
        return {statement: data.evaluate(self._differs())}
