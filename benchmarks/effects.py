"""Compare the coefficients of many random regressions between real patients and synthetic ones.

The regressions are those of the report, chosen in the real patients themselves, so no holdout is needed. The target is
to reproduce this sample: fresh real patients would have a slope below 1. Synthetic directories of different sizes may
get different regressions, and only the shared ones are averaged.

Slope: least squares through the origin of the synthetic on the real coefficients, in real standard errors.
Median ratio: of the synthetic to the real coefficient, among those that are significant in the real patients.
Weak, strong: the same, where the real |z| is below 5, and where it is not.
Error: the root mean square difference, in real standard errors. Median error: the median absolute one.
Noise: the error that sampling alone gives at this synthetic size.

With several directories, the slope and the ratios are those of their mean coefficients.
"""

import argparse
import logging
from collections import defaultdict

import numpy as np
from measuring import print_header, print_row

import ehrsatz
from ehrsatz.core.results import Z95
from ehrsatz.evaluation.context import EvaluationContext
from ehrsatz.evaluation.effects import Samples, estimate_effects
from ehrsatz.io import read_conformed

MAX_SELECTION_PATIENTS = 10_000
STRONG_Z = 5


def estimate_z_scores(real, synthetic, arguments):
    """Return the real and synthetic coefficients and the latter's noise in real standard errors, by effect."""
    no_patients = real.select_patients(np.arange(0))
    context = EvaluationContext(real, no_patients, synthetic, min_patients=11, full=False, seed=arguments.seed)
    real_indices, synthetic_indices = (
        indices[: arguments.max_patients] for indices in (context.train, context.synthetic)
    )
    samples = Samples(real_indices[:MAX_SELECTION_PATIENTS], real_indices, synthetic_indices, context.min_patients)
    noise = np.sqrt(len(real_indices) / len(synthetic_indices))
    return {
        (effect.family, effect.regression_index, effect.response_name, effect.term.name): (
            effect.real.value / effect.real.standard_error,
            effect.synthetic.value / effect.real.standard_error,
            noise,
        )
        for effect in estimate_effects(context, samples, arguments.regressions)
    }


def print_summary(name, z_scores):
    """`z_scores` has the shape (effects, directories, 3)."""
    expected, actual, noise = z_scores[:, 0, 0], z_scores[:, :, 1], z_scores[:, :, 2]
    strength, errors = np.abs(expected), actual - expected[:, None]
    masks = [strength > Z95, (strength > Z95) & (strength < STRONG_Z), strength >= STRONG_Z]
    figures = [
        actual.mean(1) @ expected / (expected @ expected),
        *(np.median(actual.mean(1)[mask] / expected[mask]) if mask.any() else np.nan for mask in masks),
        np.sqrt(np.mean(errors**2)),
        np.median(np.abs(errors)),
        np.sqrt(np.mean(noise**2)),
    ]
    print_row(name, len(expected), masks[0].sum(), *(f"{figure:.2f}" for figure in figures))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("real", help="the patients that the generator was fitted to")
    parser.add_argument("synthetic", nargs="+")
    parser.add_argument("--schema")
    parser.add_argument("--regressions", type=int, default=30, help="maximum number in each family (default: 30)")
    parser.add_argument("--max-patients", type=int, default=50_000, help="used from each directory (default: 50000)")
    parser.add_argument("--seed", type=int, default=0, help="chooses the regressions")
    parser.add_argument("--worst", type=int, default=0, metavar="N", help="also list the N largest errors")
    arguments = parser.parse_args()
    logging.getLogger("ehrsatz").setLevel(logging.ERROR)
    real = ehrsatz.read(arguments.real, arguments.schema)
    runs = [estimate_z_scores(real, read_conformed(path, real), arguments) for path in arguments.synthetic]
    z_scores = {key: np.array([run[key] for run in runs]) for key in runs[0] if all(key in run for run in runs)}
    if not z_scores:
        raise SystemExit("No regression could be chosen in the real patients.")
    by_family = defaultdict(list)
    for key, values in z_scores.items():
        by_family[key[0]].append(values)
    columns = ["Slope", "Median ratio", "Weak", "Strong", "Error", "Median error", "Noise"]
    print_header("Family", "Effects", "Significant", *columns)
    for name, values in [*by_family.items(), ("all", list(z_scores.values()))]:
        print_summary(name, np.array(values))
    if arguments.worst:
        print()
        print_header("Family", "Response", "Term", "Real z", "Synthetic z")
        means = {key: values.mean(0)[:2] for key, values in z_scores.items()}
        for key in sorted(means, key=lambda key: -np.ptp(means[key]))[: arguments.worst]:
            print_row(key[0], *key[2:], *(f"{value:.1f}" for value in means[key]))


if __name__ == "__main__":
    main()
