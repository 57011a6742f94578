"""Test that the API rejects a path or a data frame where it needs a cohort."""

from pathlib import Path

import polars as pl
import pytest

import ehrsatz

CALLS = {
    "synthesize": lambda argument, output: ehrsatz.synthesize(argument, output),
    "fit": lambda argument, output: ehrsatz.fit(argument, checkpoints=output),
    "write": lambda argument, output: ehrsatz.write(argument, output),
    "evaluate": lambda argument, _: ehrsatz.evaluate(argument, argument, holdout=argument),
    "compare": lambda argument, _: ehrsatz.compare(argument),
    "select": lambda argument, _: ehrsatz.select(argument),
    "reduce_codes": lambda argument, _: ehrsatz.reduce_codes(argument),
    "to_matrix": lambda argument, _: ehrsatz.to_matrix(argument),
}


@pytest.mark.parametrize("function_name", CALLS)
@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("extract", r"got str\. Pass ehrsatz\.read\('extract'\)"),
        (Path("extract"), r"Pass ehrsatz\.read\('extract'\)"),
        (pl.DataFrame({"age": [1]}), r"got DataFrame\. .*from_frames"),
    ],
)
def test_non_cohort_argument_is_rejected(function_name, argument, expected, tmp_path):
    with pytest.raises(ehrsatz.InputError, match=expected):
        CALLS[function_name](argument, tmp_path / "out")
    assert not any(tmp_path.iterdir())
