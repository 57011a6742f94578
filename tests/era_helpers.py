"""Invented OMOP tables with eras, and a plain implementation of their definition."""

from collections import defaultdict
from datetime import timedelta

import numpy as np
import polars as pl
from helpers import make_date

PERSON_COUNT = 150
RARE_PRODUCT, RARE_INGREDIENT = 7770001, 7770002
# Product 105 has two ingredients. Product 106 is only given during 101, and 107 always with 104. Concept 0 has no era.
INGREDIENTS = {
    101: [11],
    102: [11],
    103: [12],
    104: [13],
    105: [12, 13],
    106: [14],
    107: [15],
    RARE_PRODUCT: [RARE_INGREDIENT],
}
DOSES = {101: 2.5, 102: 5.0, 103: 10.0, 104: 20.0, 105: 40.0, 106: 0.5, 107: 1.5, RARE_PRODUCT: 77.7}


def merge_periods(periods, max_gap):
    """Return (*key, start, end, row count, uncovered days) for each era of the (key, start, end) `periods`."""
    eras = defaultdict(list)
    for key, start, end in sorted(periods):
        if eras[key] and (distance := (start - eras[key][-1][1]).days) <= max_gap:
            first, last, row_count, gap_days = eras[key].pop()
            eras[key].append((first, max(last, end), row_count + 1, gap_days + max(distance, 0)))
        else:
            eras[key].append((start, end, 1, 0))
    return sorted((*key, *era) for key, key_eras in eras.items() for era in key_eras)


def compute_eras(conditions, drugs, max_gap=30):
    """Return the three era tables, without their row keys."""
    rows = conditions["person_id", "condition_concept_id", "condition_start_date", "condition_end_date"].rows()
    condition_periods = [
        ((int(person), int(code)), start, end or start + timedelta(days=1))
        for person, code, start, end in rows
        if int(code)
    ]
    rows = drugs["person_id", "drug_concept_id", "drug_exposure_start_date", "drug_exposure_end_date"].rows()
    dose_periods = [
        ((int(person), ingredient, DOSES[int(code)]), start, end)
        for person, code, start, end in rows
        for ingredient in INGREDIENTS.get(int(code), [])
    ]
    drug_periods = [(key[:2], start, end) for key, start, end in dose_periods]
    layouts = {
        "condition_era": (condition_periods, ["condition_concept_id"], ["condition_occurrence_count"]),
        "drug_era": (drug_periods, ["drug_concept_id"], ["drug_exposure_count", "gap_days"]),
        "dose_era": (dose_periods, ["drug_concept_id", "dose_value"], []),
    }
    tables = {}
    for name, (periods, keys, summaries) in layouts.items():
        columns = ["person_id", *keys, f"{name}_start_date", f"{name}_end_date", *summaries]
        eras = [era[: len(columns)] for era in merge_periods(periods, max_gap)]
        tables[name] = pl.DataFrame(eras, columns, orient="row")
    return tables


def make_era_tables(seed=0, max_gap=30):
    rng, conditions, drugs = np.random.default_rng(seed), [], []
    for person in range(1, PERSON_COUNT + 1):
        for day in rng.integers(0, 200, rng.integers(2, 8)):
            end = make_date(day + rng.integers(20)) if rng.random() < 0.5 else None
            conditions.append((person, int(rng.choice([0, 201, 202, 203])), make_date(day), end))
        for day in rng.integers(0, 300, rng.integers(2, 10)):
            code = RARE_PRODUCT if person <= 3 else int(rng.choice([0, 101, 102, 103, 104, 105]))
            drugs.append((person, code, make_date(day), make_date(day + rng.integers(5, 40))))
            drugs += [(person, 107, *drugs[-1][2:])] * (code == 104)
            drugs += [(person, 106, make_date(day), make_date(day + 2))] * (code == 101 and person % 2)
    columns = ["person_id", "condition_concept_id", "condition_start_date", "condition_end_date"]
    conditions = pl.DataFrame(conditions, columns, orient="row")
    columns = ["person_id", "drug_concept_id", "drug_exposure_start_date", "drug_exposure_end_date"]
    drugs = pl.DataFrame(drugs, columns, orient="row")
    tables = {"condition_occurrence": conditions, "drug_exposure": drugs} | compute_eras(conditions, drugs, max_gap)
    concepts = [*INGREDIENTS, 11, 12, 13, 14, 15, RARE_INGREDIENT, 201, 202, 203]
    return {name: rows.with_row_index(f"{name}_id", 1) for name, rows in tables.items()} | {
        "person": pl.DataFrame(
            {"person_id": range(1, PERSON_COUNT + 1), "gender_concept_id": rng.choice([8507, 8532], PERSON_COUNT)}
        ),
        "concept_ancestor": pl.DataFrame({"ancestor_concept_id": [13, 15], "descendant_concept_id": [104, 107]}),
        "concept": pl.DataFrame({"concept_id": concepts, "concept_name": [f"Concept {code}" for code in concepts]}),
    }
