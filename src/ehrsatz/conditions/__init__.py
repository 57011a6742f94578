"""The condition language for clinical rules, inclusion criteria, cohort studies and `--where`.

Statements are parsed and interpreted, never executed as Python code.
"""

from ehrsatz.conditions.evaluator import ConditionEvaluator
from ehrsatz.conditions.syntax import parse_statement

__all__ = ["ConditionEvaluator", "parse_statement"]
