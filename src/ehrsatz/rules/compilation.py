"""From the text of a rule to the constraint that it states."""

from pydantic import BaseModel

from ehrsatz.cohort import Cohort
from ehrsatz.conditions.syntax import ConditionError, parse_statement, tokenize
from ehrsatz.conditions.templates import match_template
from ehrsatz.constraints.eras import EraTable
from ehrsatz.core.messages import Problem, raise_if_problems
from ehrsatz.encoding.spec import CompiledRule, TableConstraints
from ehrsatz.rules.forms import StatementForm
from ehrsatz.rules.formula_forms import FORMULA_FORMS
from ehrsatz.rules.row_forms import ROW_FORMS
from ehrsatz.rules.scope import Scope, ShardReader
from ehrsatz.rules.value_forms import VALUE_FORMS


def compile_rules(real: Cohort, min_patients: int) -> dict[str, CompiledRule]:
    """Return the schema's rules that state a constraint, by their text. `ConditionEvaluator` interprets the others.

    What a statement leaves open, such as the values of a lookup, is taken from the first shard of `real`.
    """
    if not real.schema.rules:
        return {}
    reader = ShardReader(real.normalized.schema, lambda: real.split_into_shards()[0], min_patients)
    compiled, problems = {}, []
    for name, text in real.schema.rules.items():
        try:
            if rule := _compile_rule(text, reader):
                compiled[text] = rule
        except ConditionError as error:
            problems.append(Problem(f"in the rule {name[:80]!r}, {error.args[0]}", error.args[1]))
    raise_if_problems(problems)
    return compiled


def _compile_rule(text: str, reader: ShardReader) -> CompiledRule | None:
    tokens, errors = tokenize(text), []
    for form in (*ROW_FORMS, *VALUE_FORMS, *FORMULA_FORMS):
        if (match := match_template(form.template, tokens)) is None:
            continue
        for name in reader.schema.linked_tables:
            scope = Scope(reader, name)
            try:
                if candidates := form.build(scope, match):
                    readings = (_evaluate_candidate(scope, form, candidate) for candidate in candidates)
                    return min(readings, key=lambda reading: reading[0])[1]
                if scope.resolved_count:
                    raise ConditionError("its names do not have the roles that it needs", "See what `inspect` lists")
            except ConditionError as error:
                errors.append((scope.resolved_count, error))
    if errors and not _is_condition(text):
        raise max(errors, key=lambda entry: entry[0])[1]
    return None


def _evaluate_candidate(scope: Scope, form: StatementForm, constraint: BaseModel) -> tuple[int, CompiledRule]:
    """Return the number of real violations of all that `constraint` implies, and the rule with this meaning."""
    if isinstance(constraint, EraTable):
        return 0, CompiledRule(table=scope.name, statement=constraint.describe(scope.schema), era_table=constraint)
    constraints = TableConstraints.model_validate({form.family: [constraint]})
    violations = constraints.find_violations(scope.data, scope.reader.read_children(constraints))
    rule = CompiledRule(table=scope.name, statement=list(violations)[form.statement_index], constraints=constraints)
    return sum(int(mask.sum()) for mask in violations.values()), rule


def _is_condition(text: str) -> bool:
    try:
        parse_statement(text)
    except ConditionError:
        return False
    return True
