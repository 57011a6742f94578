"""Means of products of patient summaries, which a sample is calibrated to."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy.special import expit

from ehrsatz.arrays.operations import Array
from ehrsatz.arrays.row_products import RowProducts
from ehrsatz.arrays.summaries import compute_summaries
from ehrsatz.arrays.token_sequences import TokenSequences, Vocabulary

_MAX_LOG_RISK = 20


@dataclass(frozen=True)
class Moments:
    """A patient's variables are the centered `summaries`, of which the first is the constant 1, then a residual.

    The residual is that of a regression of the outcome, and is 0 if there is none. Its products are the score equations
    of that regression, which the outcome's own products only approximate where the effects are strong. The sums of
    `row_products` come last, and only their means are matched.
    """

    summaries: Array = field(default_factory=partial(np.zeros, (0, 2), np.int64))  # see `compute_summaries`
    centers: Array = field(default_factory=partial(np.zeros, 0, np.float32))  # (summaries,)
    upper_limits: Array = field(default_factory=partial(np.zeros, 0, np.float32))  # (summaries,) before centering
    # The indices of the summaries for the outcome, which is nonzero for an event, and for the follow-up, if it has one.
    outcome_indices: Array = field(default_factory=partial(np.zeros, 0, np.int64))
    risk_weights: Array = field(default_factory=partial(np.zeros, 0, np.float32))  # (summaries,) Cox or logistic
    cumulative_hazards: Array = field(default_factory=partial(np.zeros, (2, 0)))  # follow-ups, and the hazard at each

    row_products: RowProducts = field(default_factory=RowProducts)

    pairs: Array = field(default_factory=partial(np.zeros, (0, 2), np.int64))  # of variables, most important first
    means: Array = field(default_factory=partial(np.zeros, 0))  # (pairs,) of the product, over the training patients
    tolerances: Array = field(default_factory=partial(np.zeros, 0))  # (pairs,) by how much a mean was coarsened
    # (pairs,) A reserve pair is matched only if a sample misses it by more than the training patients' own error.
    is_reserve: Array = field(default_factory=partial(np.zeros, 0, bool))

    def compute_variables(self, sequences: TokenSequences, vocabulary: Vocabulary) -> Array:
        """Return shape (summaries + 1 + row products, patients). A summary that a patient lacks is at its center."""
        variables = np.zeros((len(self.summaries) + 1, len(sequences)), np.float32)
        values = variables[:-1]
        np.minimum(compute_summaries(sequences, vocabulary, self.summaries), self.upper_limits[:, None], out=values)
        values -= self.centers[:, None]
        values[np.isnan(values)] = 0
        if len(self.outcome_indices):
            events, *follow_ups = values[self.outcome_indices]
            log_risks = (self.risk_weights @ values).clip(max=_MAX_LOG_RISK)
            hazards = np.interp(follow_ups[0], *self.cumulative_hazards) if follow_ups else None
            variables[-1] = abs(events) - (expit(log_risks) if hazards is None else hazards * np.exp(log_risks))
        return (
            np.vstack([variables, self.row_products.compute_sums(sequences, vocabulary)])
            if len(self.row_products.pairs)
            else variables
        )
