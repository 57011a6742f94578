"""Measure how the number of replicates changes the false alarms and the power of the privacy verdict.

The inputs and generators are those of `false_alarms.py`. One replicate comes from the named generator, and the others
are independent draws. "Undivided" attacks the replicates only as one cohort, which ehrsatz does not do. "Missed"
counts the inputs that fail alone and pass among the replicates.
"""

import argparse
import logging
from collections import Counter
from itertools import product

import numpy as np
from false_alarms import (
    GENERATORS,
    INPUT_KINDS,
    PRIVACY_METRICS_WITH_VERDICTS,
    build_cohort,
    draw_tables,
    simulate_cohorts,
)
from measuring import print_header, print_row

from ehrsatz.evaluation.privacy.replicate_union import ReplicateUnion
from ehrsatz.evaluation.runner import run_metrics


def compute_verdicts(seed, input_kind, generator_name, replicate_count):
    """Return the privacy verdicts of the generator's cohort alone, of all replicates, and of their undivided union."""
    train, synthetic, holdout = simulate_cohorts(seed, input_kind, generator_name)
    rng, column_names = np.random.default_rng([seed, 1]), train["patients"].drop("id").columns
    other_replicates = (
        build_cohort(draw_tables(rng, column_names, "diagnoses" in train.raw_tables, len(synthetic)), train.schema)
        for _ in range(replicate_count - 1)
    )
    union = ReplicateUnion([synthetic, *other_replicates], train.schema)
    options = {"min_patients": 11, "full": False, "seed": 0, "only": PRIVACY_METRICS_WITH_VERDICTS}
    return [
        run_metrics(train, release, holdout, **options).verdicts["privacy"]
        for release in (synthetic, union, ReplicateUnion([union], train.schema))
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, default=40, help="number of simulated inputs (default: 40)")
    parser.add_argument("--replicates", type=int, default=10, metavar="M", help="default: 10")
    parser.add_argument("--input-kinds", nargs="+", choices=INPUT_KINDS, default=INPUT_KINDS)
    default_generators = ["independent-draws", "copy-10%"]
    parser.add_argument("--generators", nargs="+", choices=GENERATORS, default=default_generators, metavar="NAME")
    arguments = parser.parse_args()
    logging.getLogger("ehrsatz").setLevel(logging.ERROR)
    print_header("Input", "Generator", "Alone", f"Among {arguments.replicates} replicates", "Undivided", "Missed")
    for input_kind, generator_name in product(arguments.input_kinds, arguments.generators):
        verdicts = [
            compute_verdicts(seed, input_kind, generator_name, arguments.replicates) for seed in range(arguments.inputs)
        ]
        counts = (dict(sorted(Counter(column).items())) for column in zip(*verdicts, strict=True))
        missed_count = sum((alone, together) == ("fail", "pass") for alone, together, _ in verdicts)
        print_row(input_kind, generator_name, *counts, missed_count)


if __name__ == "__main__":
    main()
