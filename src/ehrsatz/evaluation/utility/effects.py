"""Shrinkage and disagreement of coefficients, over regressions that are chosen from the data.

The regressions are chosen in the holdout. Chosen in the training data, the real coefficients would be overestimates
(the winner's curse), and fresh real patients would appear to shrink them.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from scipy import stats

from ehrsatz.core.results import (
    SHRINKAGE_KEY,
    Z95,
    Estimate,
    ForestPlot,
    ForestRow,
    MetricOutput,
    MetricResult,
    NotApplicable,
    Thresholds,
)
from ehrsatz.evaluation import metrics
from ehrsatz.evaluation.context import EvaluationContext
from ehrsatz.evaluation.effects import Effect, Samples, estimate_effects
from ehrsatz.evaluation.effects.estimation import Coefficient
from ehrsatz.evaluation.effects.predictors import Family

MAX_SELECTION_PATIENTS, MAX_FITTED_PATIENTS = 5000, 20_000
REGRESSIONS_PER_FAMILY = 30
MIN_SELECTION_Z = 2.5  # of an effect that counts toward the slope
MIN_EFFECT_COUNT = 5  # for a slope
MIN_DENOMINATOR_Z = 5  # below this, the normal interval of a ratio is unreliable
MIN_DIFFERENCE_Z, MIN_RELATIVE_DIFFERENCE = 2.58, 0.25  # of a coefficient that differs; both must be reached
MAX_FOREST_ROWS = 10
SLOPE_THRESHOLDS, FAMILY_THRESHOLDS = Thresholds(0.1, 0.3), Thresholds(0.15, 0.5)
DISAGREEMENT_THRESHOLDS = Thresholds(0.1, 0.3)

_FAMILY_TEXTS: dict[Family, tuple[str, str]] = {  # (name, name of a coefficient)
    "logistic": ("logistic regressions", "Odds ratio"),
    "linear": ("linear regressions", "Difference, in standard deviations"),
    "survival": ("Cox regressions of survival", "Hazard ratio"),
    "cohort": ("Cox regressions of one event after another", "Hazard ratio"),
    "risk window": ("comparisons of a risk window with the next", "Hazard ratio"),
}


def compare_effects(context: EvaluationContext) -> MetricOutput:
    """Fit the chosen regressions to the training and the synthetic patients, and compare their coefficients."""
    context.get_matched_size()
    real = context.train[:MAX_FITTED_PATIENTS]
    samples = Samples(
        context.holdout[:MAX_SELECTION_PATIENTS], real, context.synthetic[: len(real)], context.min_patients
    )
    effects = estimate_effects(context, samples, REGRESSIONS_PER_FAMILY)
    if not (slope := estimate_slope(effects)):
        raise NotApplicable(
            f"fewer than {MIN_EFFECT_COUNT} effects are clear in both the holdout and the training data"
        )
    by_family: dict[Family, list[Effect]] = defaultdict(list)
    for effect in effects:
        by_family[effect.family].append(effect)
    regression_count = len({effect.regression_index for effect in effects})
    return MetricOutput(
        figures=[
            _build_slope_result(SHRINKAGE_KEY, "Slope of the synthetic on the real coefficients", slope),
            *_iter_family_results(by_family),
            _build_disagreement_result(effects),
        ],
        charts=[_build_forest_plot(family, family_effects) for family, family_effects in by_family.items()],
        notes=[
            f"{regression_count} regressions with {len(effects)} coefficients were chosen in the holdout. "
            f"The slope is that of the {len(_list_clear_effects(effects))} that are clear there. Each plot has up to "
            f"{MAX_FOREST_ROWS} of those, chosen without regard to the synthetic patients."
        ],
    )


def estimate_slope(effects: list[Effect]) -> Estimate | None:
    """Estimate the slope of the synthetic on the real coefficients, or return None if the evidence is too weak.

    Least squares would be attenuated by the noise in the real coefficients, and dominated by the largest. So this is
    an instrumental-variable estimate: the ratio of the two sums, with each effect divided by its size in the selection
    sample. The interval sums influence functions by patient, so it allows for correlated effects.
    """
    effects = _list_clear_effects(effects)
    if len(effects) < MIN_EFFECT_COUNT:
        return None
    weights = np.array([1 / effect.selection.value for effect in effects])

    def sum_coefficients(coefficients: list[Coefficient]) -> tuple[float, float]:
        total = weights @ [coefficient.value for coefficient in coefficients]
        return total, float(np.linalg.norm(weights @ np.array([coefficient.influence for coefficient in coefficients])))

    real_sum, real_error = sum_coefficients([effect.real for effect in effects])
    synthetic_sum, synthetic_error = sum_coefficients([effect.synthetic for effect in effects])
    if real_sum <= MIN_DENOMINATOR_Z * real_error:
        return None
    slope = synthetic_sum / real_sum
    return Estimate.from_standard_error(slope, np.hypot(synthetic_error, slope * real_error) / real_sum, -np.inf)


def _list_clear_effects(effects: list[Effect]) -> list[Effect]:
    return [
        effect for effect in effects if abs(effect.selection.value) >= MIN_SELECTION_Z * effect.selection.standard_error
    ]


def _is_different(effect: Effect) -> bool:
    standard_error = np.hypot(effect.real.robust_standard_error, effect.synthetic.robust_standard_error)
    min_difference = max(MIN_DIFFERENCE_Z * standard_error, MIN_RELATIVE_DIFFERENCE * abs(effect.real.value))
    return bool(abs(effect.synthetic.value - effect.real.value) > min_difference)


def _build_slope_result(
    key: str,
    title: str,
    slope: Estimate,
    subject: str = "Effects",
    thresholds: Thresholds = SLOPE_THRESHOLDS,
    test_count: int = 1,
) -> MetricResult:
    """Test `slope` against 1, on both sides, with Bonferroni's correction for `test_count` tests."""
    result = MetricResult(key=key, title=title, better="closer", synthetic=slope, real=metrics.make_exact_estimate(1))
    p_value = 2 * stats.norm.sf(abs(slope.value - 1) / max(slope.standard_error, 1e-9))
    direction = "weaker" if slope.value < 1 else "stronger"
    message = f"{subject} are {direction} in the synthetic patients: {slope.value:.2f} of their real size."
    return result.apply_thresholds(thresholds, message, p_value * test_count)


def _iter_family_results(by_family: dict[Family, list[Effect]]) -> Iterator[MetricResult]:
    """Yield each family's slope, as the overall one can hide the loss of one kind of effect."""
    slopes = {family: slope for family, effects in by_family.items() if (slope := estimate_slope(effects))}
    for family, slope in slopes.items():
        key, name = f"{SHRINKAGE_KEY}_{family.replace(' ', '_')}", _FAMILY_TEXTS[family][0]
        yield _build_slope_result(key, f"Slope in {name}", slope, f"Effects in {name}", FAMILY_THRESHOLDS, len(slopes))


def _build_disagreement_result(effects: list[Effect]) -> MetricResult:
    result = MetricResult(
        key="effects_differing",
        title="Share of coefficients that differ beyond chance, and by over a quarter",
        better="lower",
        synthetic=metrics.estimate_proportion(np.array([_is_different(effect) for effect in effects])),
        real=metrics.make_exact_estimate(0),
    )
    return result.apply_thresholds(DISAGREEMENT_THRESHOLDS, "Many effects differ from the real ones beyond chance.")


def _build_forest_plot(family: Family, effects: list[Effect]) -> ForestPlot:
    """Plot clear effects that are spread evenly over the regressions, in descending order of the real coefficient."""
    effects = _list_clear_effects(effects) or effects
    positions = np.linspace(0, len(effects) - 1, min(len(effects), MAX_FOREST_ROWS)).round().astype(int)
    is_ratio = family != "linear"

    def build_estimate(coefficient: Coefficient) -> Estimate:
        half_width = Z95 * coefficient.standard_error  # infinite for a term that does not vary
        bounds = np.clip(coefficient.value + np.array([0, -half_width, half_width]), -10, 10)
        value, low, high = (float(f"{bound:.3g}") for bound in (np.exp(bounds) if is_ratio else bounds))
        return Estimate(value=value, low=low, high=high)

    rows = [
        ForestRow(
            response=effect.response_name,
            term=effect.term.name + ("" if effect.term.is_binary else ", per SD"),
            real=build_estimate(effect.real),
            synthetic=build_estimate(effect.synthetic),
        )
        for effect in sorted((effects[position] for position in positions), key=lambda effect: -effect.real.value)
    ]
    name, x_title = _FAMILY_TEXTS[family]
    return ForestPlot(title=name[0].upper() + name[1:], x_title=x_title, is_ratio=is_ratio, rows=rows)
