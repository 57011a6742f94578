"""Linear, logistic and survival regressions with one row for each patient."""

from collections.abc import Iterator
from itertools import chain, zip_longest

import numpy as np

from ehrsatz.arrays import Array
from ehrsatz.core.results import NotApplicable
from ehrsatz.evaluation.context import EvaluationContext
from ehrsatz.evaluation.effects.predictors import Family, PredictorChooser, Regression
from ehrsatz.evaluation.effects.samples import SELECTION, Samples
from ehrsatz.evaluation.effects.variables import Onsets, Variable, Variables
from ehrsatz.evaluation.metrics import compute_correlation
from ehrsatz.evaluation.utility.analyses import get_follow_up_time
from ehrsatz.evaluation.utility.outcome import get_outcome_labels

MAX_EVENT_CORRELATION = -0.1  # a column is an event indicator only if it shortens follow-up


def iter_cross_sectional_regressions(
    chooser: PredictorChooser, variables: Variables, family: Family, rng: np.random.Generator
) -> Iterator[Regression]:
    """Yield regressions on random responses, from each table in turn, until no response has associations left."""
    indices_by_table: dict[str, list[int]] = {}
    for index in rng.permutation(len(variables.columns)):
        if variables.columns[index].is_binary == (family == "logistic"):
            indices_by_table.setdefault(variables.columns[index].table, []).append(index)
    queue = [index for index in chain(*zip_longest(*indices_by_table.values())) if index is not None]
    while queue:
        index = queue.pop(0)
        if regression := chooser.choose_regression(family, variables.columns[index], [variables.values[:, index]]):
            queue.append(index)
            yield regression


def iter_survival_regressions(
    context: EvaluationContext, samples: Samples, variables: Variables, onsets: Onsets, rng: np.random.Generator
) -> Iterator[Regression]:
    """Yield Cox regressions of the event that ends follow-up on patient columns, first values and prior events."""
    try:
        time = get_follow_up_time(context)[samples.patient_indices].astype(float)
        time[time < 0] = np.nan
        response, event = _find_final_event(context, samples, variables, time)
    except NotApplicable:
        return
    is_baseline = [
        not column.table or (column.name != column.group and column.name.endswith(".first"))
        for column in variables.columns
    ]
    patient_rows = np.arange(len(time))
    candidates = onsets.add_history(variables.select_columns(is_baseline), patient_rows, np.zeros(len(time)))
    chooser = PredictorChooser(candidates, patient_rows, samples, rng)
    while regression := chooser.choose_regression("survival", response, [time, event]):
        yield regression


def _find_final_event(
    context: EvaluationContext, samples: Samples, variables: Variables, time: Array
) -> tuple[Variable, Array]:
    """Return the schema's outcome, or else the binary patient column that is most associated with short follow-up."""
    if outcome := context.schema.outcome:
        labels = get_outcome_labels(context, outcome)[samples.patient_indices]
        return Variable(outcome.column, outcome.column, "", True), labels
    correlations = {}
    for index, column in enumerate(variables.columns):
        if column.is_binary and not column.table:
            mask = (samples.labels == SELECTION) & np.isfinite(time + variables.values[:, index])
            if mask.sum() > 1:
                correlations[index] = compute_correlation(time[mask], variables.values[mask, index])
    if min(correlations.values(), default=0) > MAX_EVENT_CORRELATION:
        raise NotApplicable("no patient column indicates the event that ends follow-up")
    index = min(correlations, key=correlations.__getitem__)
    return variables.columns[index], variables.values[:, index]
