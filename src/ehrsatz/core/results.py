"""Evaluation results and their aggregation into verdicts. All values here are safe to publish."""

import math
from typing import Literal, NamedTuple

from pydantic import BaseModel

Verdict = Literal["pass", "warn", "fail", "inconclusive"]
Area = Literal["fidelity", "utility", "privacy", "validity"]
Cell = str | float | None

Z95 = 1.96
Z_FAIL = 3.3  # one-sided p = 1/2,000; a report has about 20 metrics

# One-sided significance levels of the privacy tests. Nine tests use ALPHA_FAIL and six use ALPHA_WARN, so the
# Bonferroni bounds on their false-alarm rates per report are 0.45% for "fail" and 5% for "warn".
ALPHA_FAIL = 5e-4
ALPHA_WARN = 0.05 / 6

SHRINKAGE_KEY = "effect_slope"  # the figure that has to pass for utility to pass


class NotApplicable(Exception):
    """A metric cannot be computed on this data. The message gives the reason."""


class Estimate(BaseModel):
    """A value with its 95% confidence interval."""

    value: float
    low: float
    high: float

    @classmethod
    def from_standard_error(
        cls, value: float, standard_error: float, lower_bound: float = 0, upper_bound: float = math.inf
    ) -> Estimate:
        """Build the normal interval, clipped to [`lower_bound`, `upper_bound`]."""
        return cls(
            value=value,
            low=max(value - Z95 * standard_error, lower_bound),
            high=min(value + Z95 * standard_error, upper_bound),
        )

    @property
    def standard_error(self) -> float:
        return max(self.high - self.value, self.value - self.low) / Z95


class Thresholds(NamedTuple):
    """The minimum shortfall of the synthetic score from the real one for each verdict, in the metric's unit."""

    warn: float
    fail: float | None = None  # None for a metric that is too imprecise to justify "fail"


class MetricResult(BaseModel):
    key: str
    title: str
    better: Literal["lower", "higher", "closer"]  # "closer" is to `real`, from either side
    synthetic: Estimate
    real: Estimate  # the same metric on holdout patients
    overall: float | None = None  # on all synthetic patients, if `synthetic` uses a subsample of the holdout's size
    limits: Thresholds | None = None
    verdict: Verdict | None = None
    trouble: str = ""  # the explanation of "warn" or "fail" that the report displays

    def apply_thresholds(
        self, thresholds: Thresholds, failure_message: str, p_value: float | None = None
    ) -> MetricResult:
        """Return a copy with a verdict. "warn" and "fail" need a significant shortfall that reaches its threshold.

        Significance comes from `p_value`, or from a z-test on the two intervals if it is None.
        """
        difference = self.synthetic.value - self.real.value
        shortfall = {"lower": difference, "higher": -difference, "closer": abs(difference)}[self.better]
        standard_error = math.hypot(self.synthetic.standard_error, self.real.standard_error)
        if p_value is None:
            significant_for_fail, significant_for_warn = (
                shortfall >= Z_FAIL * standard_error,
                shortfall >= Z95 * standard_error,
            )
        else:
            significant_for_fail, significant_for_warn = p_value < ALPHA_FAIL, p_value < ALPHA_WARN
        verdict: Verdict = "pass"
        if thresholds.fail is not None and shortfall >= thresholds.fail and significant_for_fail:
            verdict = "fail"
        elif shortfall >= thresholds.warn and significant_for_warn:
            verdict = "warn"
        elif thresholds.fail is not None and shortfall + Z95 * standard_error > thresholds.fail:
            verdict = "inconclusive"
        return self.model_copy(update={"limits": thresholds, "verdict": verdict, "trouble": failure_message})


class Table(BaseModel):
    title: str
    columns: list[str]
    rows: list[list[Cell]]


class Histogram(BaseModel):
    """Fractions by bin. A real bin with fewer than `min_patients` is None, and is merged into the largest bin."""

    type: Literal["histogram"] = "histogram"
    title: str
    labels: list[str]
    real: list[float | None]
    synthetic: list[float]
    distance: float
    real_distance: float


class Scatter(BaseModel):
    """One point for each code: real against synthetic."""

    type: Literal["scatter"] = "scatter"
    title: str
    labels: list[str]
    real: list[float]
    synthetic: list[float]


class LineChart(BaseModel):
    type: Literal["curves"] = "curves"
    title: str
    x_title: str
    y_title: str
    lines: dict[str, list[tuple[float, float]]]


class DensityMap(BaseModel):
    """Synthetic patients as `points` over `boxes` of real ones: (left, bottom, right, top, count), in [0, 1]²."""

    type: Literal["map"] = "map"
    title: str
    boxes: list[tuple[float, float, float, float, int]]
    points: list[tuple[float, float]]


class ForestRow(BaseModel):
    response: str
    term: str
    real: Estimate
    synthetic: Estimate


class ForestPlot(BaseModel):
    type: Literal["forest"] = "forest"
    title: str
    x_title: str
    is_ratio: bool  # if so, the axis is logarithmic and no effect is 1; otherwise it is 0
    rows: list[ForestRow]


Chart = Histogram | Scatter | LineChart | DensityMap | ForestPlot


class MetricOutput(BaseModel):
    figures: list[MetricResult] = []
    charts: list[Chart] = []
    tables: list[Table] = []
    notes: list[str] = []


class Section(MetricOutput):
    area: Area
    key: str
    title: str
    about: str
    not_run: str | None = None


class Results(BaseModel):
    verdicts: dict[Area, Verdict]
    reasons: dict[Area, list[str]]
    patients: dict[str, int]
    min_patients: int
    sections: list[Section]

    @property
    def figures(self) -> dict[str, MetricResult]:
        return {metric.key: metric for section in self.sections for metric in section.figures}


def aggregate_verdict(area: Area, sections: list[Section]) -> tuple[Verdict, list[str]]:
    """Return the verdict of `area` and its reasons, which are empty for a pass."""
    metrics = [metric for section in sections if section.area == area for metric in section.figures if metric.verdict]
    by_verdict = {
        verdict: [metric for metric in metrics if metric.verdict == verdict]
        for verdict in ("fail", "warn", "inconclusive")
    }
    failure_messages = list(dict.fromkeys(metric.trouble for metric in by_verdict["fail"] + by_verdict["warn"]))
    if by_verdict["fail"]:
        return "fail", failure_messages
    # Privacy passes only if the positive control succeeds. Other areas need half their metrics to be conclusive.
    if area == "privacy":
        if control_messages := [metric.trouble for metric in by_verdict["inconclusive"] if metric.key == "control"]:
            return "inconclusive", control_messages + failure_messages
        is_inconclusive = any(metric.key == "member_auc" for metric in by_verdict["inconclusive"])
    else:
        # The slopes of single families of regressions are parts of the overall slope, and do not count again.
        verdicts = [metric.verdict for metric in metrics if not metric.key.startswith(f"{SHRINKAGE_KEY}_")]
        is_inconclusive = 2 * verdicts.count("inconclusive") > len(verdicts)
    if by_verdict["warn"]:
        return "warn", failure_messages
    if (
        area == "utility"
        and metrics
        and not any(metric.key == SHRINKAGE_KEY and metric.verdict == "pass" for metric in metrics)
    ):
        return "inconclusive", ["There are too few patients, or too few clear effects, to measure shrinkage."]
    if not metrics:
        reasons = [section.not_run for section in sections if section.area == area and section.not_run]
        return "inconclusive", [f"Nothing could be measured: {reason}." for reason in list(dict.fromkeys(reasons))[:2]]
    return (
        ("inconclusive", ["There are too few patients to tell a real shortfall from chance."])
        if is_inconclusive
        else ("pass", [])
    )
