"""Tests of dictionaries that refer to one another."""

import numpy as np
from helpers import fit_and_sample, make_cohort


def test_declared_references_keep_only_what_released_codes_need():
    columns = {"class_code": {"references": "classes"}, "strength": {"verbatim": True}}
    links = {name: {"references": "drugs"} for name in ("drug_a", "drug_b")}
    schema = {
        "drugs": {"defines": "drug_code", "columns": columns},
        "classes": {"defines": "class_code"},
        "interactions": {"links": list(links), "columns": links},
    }
    cohort = make_cohort(
        {"tables": schema},
        orders={"patient_id": np.arange(120) // 2, "drug_code": ["X9", *["A1", "B2"] * 59, "A1"]},
        drugs={"drug_code": ["A1", "B2", "X9"], "class_code": ["K1", "K1", "K2"], "strength": [5, 10, 20]},
        classes={"class_code": ["K1", "K2"], "description": ["Statins", "Enzymes"]},
        interactions={"drug_a": ["A1", "A1"], "drug_b": ["B2", "X9"]},
    )
    synthetic = fit_and_sample(cohort, model="independent")
    assert synthetic["drugs"].rows() == [("A1", "K1", 5), ("B2", "K1", 10)]
    assert synthetic["classes"].rows() == [("K1", "Statins")]
    assert synthetic["interactions"].rows() == [("A1", "B2")]
