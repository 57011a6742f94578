"""The Jinja environment and its filters. Every template value is HTML-escaped."""

import math
from functools import cache
from typing import TYPE_CHECKING, Any

from ehrsatz.core.results import Estimate, ForestPlot

if TYPE_CHECKING:
    from jinja2 import Environment

MAX_RATIO_TICKS = 7
MAX_WIDTH_RATIO = 3  # of a synthetic to a real interval; a wider one is clipped to the axis


def render_template(template_name: str, **values: Any) -> str:
    return _get_environment().get_template(template_name).render(**values)


@cache
def _get_environment() -> Environment:
    from jinja2 import Environment, PackageLoader, StrictUndefined  # `fit` and `sample` render nothing

    environment = Environment(
        loader=PackageLoader("ehrsatz.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"format_number": format_number, "compute_ticks": compute_ticks, "build_axis": ForestAxis}
    return environment


def format_number(value: float | str | None) -> str:
    """Format with 3 significant digits, or 4 in (0.99, 1) to distinguish correlations."""
    if value is None or isinstance(value, str):
        return "n/a" if value is None else value
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return (
        f"{round(value, 6) + 0.0:.{4 if 0.99 < value < 1 else 3}g}"
        if abs(value) >= 1e-4
        else f"{value:.5f}".rstrip("0").rstrip(".").replace("-0", "0")
    )


def compute_ticks(low: float, high: float) -> list[float]:
    """Return about five round axis ticks that cover [`low`, `high`]."""
    width = (high - low) or 1.0
    magnitude = 10 ** math.floor(math.log10(width / 5))
    step = next(magnitude * factor for factor in (1, 2, 5, 10) if width / (magnitude * factor) <= 5)
    first_index = math.floor(low / step + 1e-9)
    return [index * step for index in range(first_index, max(math.ceil(high / step - 1e-9), first_index + 1) + 1)]


class ForestAxis:
    """The axis of a forest plot. It covers the null value and the intervals, except very wide synthetic ones."""

    def __init__(self, plot: ForestPlot) -> None:
        self._is_ratio, self.null_value = plot.is_ratio, float(plot.is_ratio)
        values = [self.null_value]
        for row in plot.rows:
            values += [row.real.low, row.real.high, row.synthetic.value]
            if self._compute_width(row.synthetic) <= MAX_WIDTH_RATIO * self._compute_width(row.real):
                values += [row.synthetic.low, row.synthetic.high]
        if not plot.is_ratio:
            self.ticks = compute_ticks(min(values), max(values))
            return
        for base in (2, 4, 10, 100):
            first, last = math.floor(math.log(min(values), base)), math.ceil(math.log(max(values), base))
            self.ticks = [float(base) ** power for power in range(first, max(last, first + 1) + 1)]
            if len(self.ticks) <= MAX_RATIO_TICKS:
                break

    def _compute_width(self, estimate: Estimate) -> float:
        return math.log(estimate.high / estimate.low) if self._is_ratio else estimate.high - estimate.low

    def get_position(self, value: float) -> float:
        """Return the position of `value` in percent of the axis, clipped to its ends."""
        position, low, high = (
            math.log(number) if self._is_ratio else number for number in (value, self.ticks[0], self.ticks[-1])
        )
        return round(min(max(100 * (position - low) / (high - low), 0), 100), 1)
