"""Fidelity within subgroups, where a small, poorly modeled group is not hidden by the average."""

from collections.abc import Iterator

import numpy as np

from ehrsatz.arrays import Array
from ehrsatz.core.results import Cell, Estimate, MetricOutput, MetricResult, NotApplicable, Table, Thresholds
from ehrsatz.evaluation.context import MIN_COMPARED_PATIENTS, EvaluationContext
from ehrsatz.evaluation.disclosure import is_split_releasable, round_patient_counts
from ehrsatz.evaluation.variables import Variable, format_number
from ehrsatz.inference import name_patterns

MAX_GROUPING_COLUMNS, MAX_LEVELS, AGE_BAND_COUNT = 8, 8, 4
_REPLICATE_COUNT, _MAX_SAMPLE_SIZE, _WORST_VARIABLE_COUNT = 6, 3000, 3


def compare_subgroups(context: EvaluationContext) -> MetricOutput:
    """Score each subgroup by the Hellinger distance of its worst variables, and report the worst subgroup."""
    context.get_matched_size()
    rows: list[list[Cell]] = []
    results, train_count = [], len(context.train)
    for name, group_mask in _iter_subgroups(context):
        group_size = int(group_mask[context.train].sum())
        real_indices = np.flatnonzero(group_mask[: context.combined.real_count])
        if not is_split_releasable(np.array(group_size), train_count, context.min_patients) or len(
            real_indices
        ) < 2 * max(context.min_patients, MIN_COMPARED_PATIENTS):
            continue
        synthetic_result, reference_result = _estimate_distances(
            context, real_indices, context.synthetic[group_mask[context.synthetic]]
        )
        result = MetricResult(
            key="subgroup",
            title=f"The group served worst: {name}",
            better="lower",
            synthetic=synthetic_result,
            real=reference_result,
        )
        results.append(result.apply_thresholds(Thresholds(0.15), f"Patients with {name} are reproduced badly."))
        fractions = (
            round_patient_counts(np.array(group_size), context.min_patients) / train_count,
            group_mask[context.synthetic].mean(),
        )
        rows.append(
            [
                name,
                *(f"{fraction:.1%}" for fraction in fractions),
                synthetic_result.value,
                reference_result.value,
                results[-1].verdict,
            ]
        )
    if not results:
        raise NotApplicable("no patient column forms groups that are large enough")
    worst = max(results, key=lambda result: (result.verdict == "warn", result.synthetic.value - result.real.value))
    columns = ["Group", "Real share", "Synthetic share", "Distance", "For real patients", "Verdict"]
    return MetricOutput(figures=[worst], tables=[Table(title="", columns=columns, rows=rows)])


def _iter_subgroups(context: EvaluationContext) -> Iterator[tuple[str, Array]]:
    """Yield (name, patient mask) pairs. Groups are whole histogram bins, so differencing them reveals nothing."""

    def is_age(variable: Variable) -> bool:
        return (
            variable.edges is not None
            and len(variable.edges) >= AGE_BAND_COUNT
            and bool(name_patterns.is_age_name(variable.name))
        )

    def get_sort_key(variable: Variable) -> tuple[bool, ...]:
        return (
            not name_patterns.is_sex_name(variable.name),
            not is_age(variable),
            not name_patterns.is_demographic_name(variable.name),
        )

    patient_variables = [variable for variable in context.variables.all if variable.group == "patient"]
    candidates = [
        variable
        for variable in patient_variables
        if is_age(variable)
        or variable.edges is None
        or (len(variable.labels) <= MAX_LEVELS and "<" not in variable.labels[0])
    ]
    for variable in sorted(candidates, key=get_sort_key)[:MAX_GROUPING_COLUMNS]:
        bin_indices, edges = variable.counts.indices, variable.edges  # each patient is in exactly one bin
        if edges is None or not is_age(variable):
            yield from (
                (f"{variable.name} = {label}", bin_indices == level)
                for level, label in enumerate(variable.labels[:MAX_LEVELS])
            )
            continue
        train_bins = bin_indices[context.train][bin_indices[context.train] <= len(edges)]
        band_starts = np.unique(
            np.quantile(train_bins, np.arange(1, AGE_BAND_COUNT) / AGE_BAND_COUNT).round().astype(int).clip(1)
        ).tolist()
        for start, stop in zip([0, *band_starts], [*band_starts, len(edges) + 1], strict=True):
            bounds = [f"from {format_number(edges[start - 1])}"] * (start > 0) + [
                f"under {format_number(edges[min(stop, len(edges)) - 1])}"
            ] * (stop <= len(edges))
            yield f"{variable.name} {' and '.join(bounds)}", (bin_indices >= start) & (bin_indices < stop)


def _estimate_distances(
    context: EvaluationContext, real_indices: Array, synthetic_indices: Array
) -> tuple[Estimate, Estimate]:
    """Return the distances from a random half of `real_indices` to the synthetic patients and to the other half."""
    rng, half_size = context.create_rng(), min(len(real_indices) // 2, _MAX_SAMPLE_SIZE)
    size = min(half_size, len(synthetic_indices) or half_size)
    scores = []
    for _ in range(_REPLICATE_COUNT):
        shuffled = rng.permutation(real_indices)
        reference = context.variables.compute_histograms(shuffled[:half_size])
        samples = rng.permutation(synthetic_indices)[:size], shuffled[half_size : half_size + size]
        # Within a subgroup, the distance of a rare variable is mostly noise.
        is_frequent = np.array([counts.sum() >= half_size / 2 for counts in reference])
        distances = (context.variables.compute_distances(reference, sample)[is_frequent] for sample in samples)
        scores.append([np.sort(values)[-_WORST_VARIABLE_COUNT:].mean() for values in distances])
    synthetic_result, reference_result = (
        Estimate.from_standard_error(float(np.mean(values)), float(np.std(values, ddof=1)), upper_bound=1)
        for values in zip(*scores, strict=True)
    )
    return synthetic_result, reference_result
