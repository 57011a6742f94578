"""The schema's `rules` as constraints. A rule in a form that `inspect` prints is checked and enforced by its family."""

from ehrsatz.rules.checking import find_rule_violations
from ehrsatz.rules.compilation import compile_rules

__all__ = ["compile_rules", "find_rule_violations"]
