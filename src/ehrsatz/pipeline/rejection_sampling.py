"""Rejection sampling of patients who violate a schema rule or do not match the `where` conditions."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl
from scipy.special import bdtr

from ehrsatz.cohort import Cohort
from ehrsatz.conditions import ConditionEvaluator
from ehrsatz.core.messages import InputError, Problem, format_list, log_warning
from ehrsatz.encoding.spec import CompiledRule
from ehrsatz.rules import find_rule_violations

MIN_ACCEPTANCE_RATE = 0.01  # below this fraction, the valid patients are not representative of the model
_SIGNIFICANCE_LEVEL = 1e-3


class RejectionSampler:
    """Accepts `requested_count` patients who are valid (violate no rule) and match every condition in `where`.

    The match rate among valid patients must be at least `min_patients / train_patient_count`.
    """

    def __init__(
        self,
        requested_count: int,
        where: Sequence[str],
        min_patients: int,
        train_patient_count: int,
        compiled_rules: Mapping[str, CompiledRule],
    ) -> None:
        self.compiled_rules = compiled_rules
        self.requested_count, self.where = requested_count, {condition: condition for condition in where}
        self.min_patients, self.min_match_rate = min_patients, min_patients / train_patient_count
        self.sampled_count = self.valid_count = self.match_count = self.accepted_count = self.empty_batch_count = 0
        self.violation_counts: Counter[str] = Counter()

    @property
    def is_done(self) -> bool:
        """Return whether to stop. The match rate must be decided first, or a rare condition could pass by chance."""
        is_undecided = (
            self.where
            and self.valid_count * self.min_match_rate < 200
            and self._compute_tail_probability(self.match_count - 1, upper_tail=True) > _SIGNIFICANCE_LEVEL
        )
        return self.accepted_count >= self.requested_count and not is_undecided

    def compute_batch_size(self, max_batch_size: int) -> int:
        required_count = self.requested_count - self.accepted_count
        if self.match_count < self.sampled_count:
            required_count = round(1.1 * required_count * self.sampled_count / max(self.match_count, 1)) + 50
        if self.where:  # testing the match rate may need more samples than the output does
            required_count = max(required_count, self.sampled_count // 4, 200)
        return math.ceil(required_count / math.ceil(required_count / max_batch_size))

    def __call__(self, cohort: Cohort) -> pl.Series:
        """Update the counts with one batch, and return the keys of its accepted patients."""
        self.empty_batch_count = 0 if len(cohort) else self.empty_batch_count + 1
        if self.empty_batch_count > 100:  # without a patient table, a patient without event rows does not exist
            cause = f"sampling returned 0 rows in {self.empty_batch_count} consecutive batches"
            remedy = f"Check the fit warnings for tables dropped by min-patients={self.min_patients}"
            raise InputError(Problem(cause, remedy))
        evaluator, keep_mask = ConditionEvaluator(cohort), np.ones(len(cohort), bool)
        for name, violation_mask in find_rule_violations(cohort, cohort.schema.rules, self.compiled_rules).items():
            self.violation_counts[name] += int(violation_mask.sum())
            keep_mask &= ~violation_mask
        self.sampled_count += len(keep_mask)
        self.valid_count += int(keep_mask.sum())
        for match_mask in evaluator.find_matches(self.where, "the condition").values():
            keep_mask &= match_mask
        self.match_count += int(keep_mask.sum())
        keep_mask &= np.cumsum(keep_mask) <= self.requested_count - self.accepted_count
        self.accepted_count += int(keep_mask.sum())
        self._check_acceptance_rate()
        return cohort.patient_keys.filter(keep_mask)

    def _compute_tail_probability(self, match_count: int, *, upper_tail: bool) -> float:
        """Return P(X > match_count) if `upper_tail`, else 1 minus it, for X ~ Binomial(valid_count, min_match_rate)."""
        lower_tail = (
            float(bdtr(match_count, self.valid_count, min(self.min_match_rate, 1))) if match_count >= 0 else 0.0
        )
        return 1 - lower_tail if upper_tail else lower_tail

    def _check_acceptance_rate(self) -> None:
        if (
            self.sampled_count >= 10 / MIN_ACCEPTANCE_RATE
            and self.valid_count < MIN_ACCEPTANCE_RATE * self.sampled_count
        ):
            violations = (+self.violation_counts).most_common()
            rates = format_list(f"{name!r} ({total / self.sampled_count:.0%})" for name, total in violations)
            cause = f"the rules cannot be met: nearly every synthetic patient violates one of {rates}"
            raise InputError(Problem(cause, "Remove rules on columns that the model leaves empty, or train for longer"))
        is_decided = (
            self.valid_count * self.min_match_rate >= 200
            or self._compute_tail_probability(self.match_count, upper_tail=False) < _SIGNIFICANCE_LEVEL
        )
        if self.where and is_decided and self.match_count < self.min_match_rate * self.valid_count:
            cause = (
                f"the model expects fewer than {self.min_patients} of its training patients to meet "
                f"{' and '.join(map(repr, self.where))}, so the output would disclose them"
            )
            raise InputError(Problem(cause, "Check the spelling of the values, or use a broader condition"))

    def log_summary(self) -> dict[str, float]:
        """Log the fraction of rejected patients, and return each rule's violation rate."""
        rates = {name: round(total / self.sampled_count, 4) for name, total in self.violation_counts.items()}
        if self.valid_count < self.sampled_count:
            violations = format_list(
                f"{name} ({total:,})" for name, total in self.violation_counts.most_common() if total
            )
            log_warning(
                f"Drew again for the {1 - self.valid_count / self.sampled_count:.1%} of synthetic patients who "
                f"violated a rule, which shifts the distribution away from such patients: {violations}."
            )
        return rates
