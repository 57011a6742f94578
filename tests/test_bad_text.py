"""Fuzz tests: any schema, rule or condition is accepted or raises `InputError` with a cause and a remedy."""

import polars as pl
import pytest
from helpers import make_clinic_tables, make_cohort, make_date, write_csv_tables
from hypothesis import example, given
from hypothesis import strategies as st
from ruamel.yaml import YAML

import ehrsatz

TABLES = make_clinic_tables(60) | {
    "visits": pl.DataFrame({"id": [*range(1, 61)] * 2, "seen": [make_date(n % 50) for n in range(120)]})
}
NAMES = [
    "patients",
    "labs",
    "diagnoses",
    "visits",
    "id",
    "sex",
    "age",
    "futime",
    "died",
    "time",
    "test",
    "value",
    "seen",
]
EDGE_CASES = [
    "",
    "0",
    "-1",
    "1e999",
    "nan",
    "9" * 30,
    "2020-02-30",
    "9999-12-31",
    "F",
    "40*",
    "*",
    "[",
    "%Y",
    "é",
    "\0",
]
COLUMNS = st.sampled_from(["sex", "age", "futime", "died", "labs.value", "labs.time", "visits.seen", "diagnoses.code"])
VALID_TERMS = st.sampled_from(["1", "50", "M", "4019", "2020-01-09", "2 days"]) | COLUMNS
terms = VALID_TERMS | st.sampled_from([*EDGE_CASES, "'a b'", "`", "9" * 30 + " years", "1e999 days", "labs"])
aggregates = st.builds(
    "{}({})".format, st.sampled_from(["first", "last", "count"]), COLUMNS | st.sampled_from(NAMES[:4])
)
left_operands, right_operands = (
    st.one_of(operands, operands, st.builds("{} - {}".format, operands, terms))
    for operands in (COLUMNS | aggregates, terms)
)
PREDICATE_TEMPLATES = [
    "{} = {}",
    "{} < {}",
    "{} between {} and {}",
    "{} in ({}, {})",
    "{} is missing",
    "has {1}",
    "nothing after {}",
]
COMPOUND_TEMPLATES = ["{} and {}", "{} or {}", "not {}", "has ({})", "if {} then {}", "never {}", "({}"]
conditions = st.recursive(
    st.builds(str.format, st.sampled_from(PREDICATE_TEMPLATES), left_operands, right_operands, right_operands),
    lambda inner: st.builds(str.format, st.sampled_from(COMPOUND_TEMPLATES), inner, inner),
    max_leaves=2,
)


def build_single_entry_strategy(keys, values):
    return st.dictionaries(st.sampled_from(keys), values, min_size=1, max_size=1)


def build_table_strategy(table_name):
    """Generate schema entries for `table_name` that mostly name its real columns, so they pass early validation."""
    column_names = st.sampled_from(TABLES[table_name].columns)
    column_types = st.sampled_from(
        ["integer", "decimal", "category", "code", "boolean", "date", "key", "label", "text", "drop"]
    )
    format_options = build_single_entry_strategy(
        ["missing", "format", "decimals", "separator", "system", "mixed"], scalars | st.just("true")
    )
    column_specs = (
        column_types
        | format_options
        | st.builds(lambda column_type, options: {"type": column_type} | options, column_types, format_options)
    )
    roles = build_single_entry_strategy(
        ["key", "visit", "time", "end", "rank", "kind", "statics", "defines"], column_names | st.none()
    )
    layout_options = build_single_entry_strategy(
        ["lists"], build_single_entry_strategy(["dx", "age"], st.lists(column_names, max_size=2))
    ) | build_single_entry_strategy(["single", "matrix"], st.booleans())
    columns = build_single_entry_strategy(["columns"], st.dictionaries(column_names, column_specs, max_size=2))
    return build_single_entry_strategy(
        [table_name],
        roles
        | layout_options
        | columns
        | build_single_entry_strategy(["encoding", "separator", "lists"], arbitrary_values),
    )


scalars = st.sampled_from([*NAMES, *EDGE_CASES])
arbitrary_values = scalars | st.lists(scalars, max_size=2) | build_single_entry_strategy(NAMES, scalars)
TOP_LEVEL_KEYS = [
    "patients",
    "visits",
    "index_date",
    "follow_up",
    "missing",
    "outcome",
    "quasi_identifiers",
    "analyses",
    "version",
]
table_schemas = build_single_entry_strategy(["tables"], st.one_of(*map(build_table_strategy, TABLES)))
schemas = st.one_of(
    build_single_entry_strategy(TOP_LEVEL_KEYS, scalars | arbitrary_values),
    table_schemas,
    table_schemas,
    build_single_entry_strategy(["rules", "include"], build_single_entry_strategy(["a"], conditions)),
)


@pytest.fixture(scope="module")
def model():
    return ehrsatz.fit(make_cohort(**TABLES), model="independent", seed=0)


@pytest.fixture(scope="module")
def extract_directory(tmp_path_factory):
    return write_csv_tables(tmp_path_factory.mktemp("extract"), **TABLES)


VALID_CONDITIONS = ["sex = M", "age between 30 and 70", "has 4019", "count(labs) > 1 and not died = 1"]
VALID_SCHEMAS = [
    {"outcome": "died"},
    {"tables": {"patients": {"columns": {"age": "decimal"}}}},
    {"rules": {"a": "labs.time <= futime"}},
    {"include": {"a": "age > 25"}},
]


def add_examples(parameter, values):
    """Return a decorator that makes Hypothesis also run a test with each of `values` as its `parameter`."""

    def decorate_test(test):
        for value in values:
            test = example(**{parameter: value})(test)
        return test

    return decorate_test


@given(text=conditions)
@add_examples("text", VALID_CONDITIONS)
def test_sample_where_succeeds_or_raises_input_error_with_remedy(model, text):
    try:
        assert len(model.sample(5, seed=0, where=text)) == 5
    except ehrsatz.InputError as error:
        assert text not in VALID_CONDITIONS
        assert error.problems
        assert all(problem.cause and problem.remedy for problem in error.problems)


@given(schema=schemas)
@add_examples("schema", VALID_SCHEMAS)
def test_arbitrary_schema_succeeds_or_raises_input_error_with_remedy(extract_directory, schema):
    YAML(typ="safe", pure=True).dump(schema, extract_directory / "schema.yaml")
    try:
        cohort = ehrsatz.read(extract_directory, extract_directory / "schema.yaml")
        assert len(ehrsatz.fit(cohort, model="independent", seed=0).sample(5, seed=0)) == 5
    except ehrsatz.InputError as error:
        assert schema not in VALID_SCHEMAS
        assert error.problems
        assert all(problem.cause and problem.remedy for problem in error.problems)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("rules:\n  age: age > 1\n  age: age < 99\n", "line 3: 'age' is given twice"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "entries"),
        ("missing: &a [*a]", "not YAML"),
        ("[" * 5000, "not YAML"),
        ("id,age\n" * 400_000, "longer than"),
    ],
    ids=["duplicate_key", "alias_expansion", "circular_alias", "deep_nesting", "oversized_file"],
)
def test_read_rejects_schema_with_duplicate_key_or_excessive_size(extract_directory, tmp_path, text, cause):
    (tmp_path / "schema.yaml").write_text(text)
    with pytest.raises(ehrsatz.InputError, match=cause):
        ehrsatz.read(extract_directory, tmp_path / "schema.yaml")
