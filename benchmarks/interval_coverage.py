"""Measure how often pooled 95% intervals from synthetic replicates cover a population's known coefficients.

Each simulation draws a cohort with six correlated covariates and three outcomes: a continuous one, a binary one and a
censored time. It fits the generator to the whole cohort once for each replicate, runs a linear, a logistic and a Cox
regression on each replicate, and pools the results with `ehrsatz.pool_estimates`.

A row covers the six coefficients of one regression. The standard error of its coverage is taken across simulations.
The width is the median ratio to the real cohort's interval, and "Estimate / truth" is the median ratio of the pooled
estimate to the true coefficient, where that is not zero. The real cohort's own figures are the control.
"""

import argparse
import logging
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import polars as pl
from measuring import print_header, print_row
from scipy import special, stats

import ehrsatz
from ehrsatz.evaluation.regression import fit_cox, fit_linear, fit_logistic
from ehrsatz.models import DEFAULT_MODEL, MODELS

LEVEL = 0.95
COVARIATES = ["age", "bmi", "albumin", "male", "smoker", "treated"]
LATENT_CORRELATIONS = np.array(
    [
        [1.0, 0.2, -0.3, 0.1, -0.1, 0.3],
        [0.2, 1.0, 0.1, 0.1, -0.2, 0.2],
        [-0.3, 0.1, 1.0, 0.2, -0.2, -0.3],
        [0.1, 0.1, 0.2, 1.0, 0.3, 0.0],
        [-0.1, -0.2, -0.2, 0.3, 1.0, 0.1],
        [0.3, 0.2, -0.3, 0.0, 0.1, 1.0],
    ]
)
TRUE_COEFFICIENTS = {  # per unit of each of COVARIATES; each regression has one null effect
    "Linear": np.array([0.4, 0.8, 0.0, 4.0, 3.0, -6.0]),
    "Logistic": np.array([0.03, 0.06, -0.08, 0.0, 0.7, -0.5]),
    "Cox": np.array([0.04, 0.0, -0.07, 0.3, 0.5, -0.4]),
}
COVARIATE_CENTERS = np.array([60, 27, 40, 0.5, 0.25, 0.4])  # fixed, so that the intercepts are the population's
MAX_FOLLOW_UP_DAYS = 3650


def simulate_patients(patient_count, rng):
    latent = rng.multivariate_normal(np.zeros(len(COVARIATES)), LATENT_CORRELATIONS, patient_count).T
    flags = (latent[3:] < stats.norm.ppf(COVARIATE_CENTERS[3:, None])).astype(int)
    continuous = (
        (60 + 12 * latent[0]).round().astype(int),
        (27 * np.exp(0.17 * latent[1])).round(1),
        (40 + 5 * latent[2]).round(1),
    )
    patients = pl.DataFrame(dict(zip(COVARIATES, [*continuous, *flags], strict=True)))
    centered = patients.to_numpy() - COVARIATE_CENTERS
    linear, logit, log_hazard = (centered @ coefficients for coefficients in TRUE_COEFFICIENTS.values())
    event_days = 3000 * (rng.exponential(size=patient_count) / np.exp(log_hazard)) ** (1 / 1.2)  # Weibull
    censoring_days = np.minimum(rng.uniform(0, 2 * MAX_FOLLOW_UP_DAYS, patient_count), MAX_FOLLOW_UP_DAYS)
    return patients.with_columns(
        systolic=(130 + linear + rng.normal(0, 14, patient_count)).round(1),
        complication=(rng.random(patient_count) < special.expit(logit - 0.8)).astype(int),
        futime=np.ceil(np.minimum(event_days, censoring_days)).astype(int),
        died=(event_days <= censoring_days).astype(int),
    )


def fit_regressions(patients):
    """Return the coefficients and their standard errors, each of shape (regressions, covariates)."""
    x, columns = patients.select(COVARIATES).to_numpy().astype(float), patients.cast(pl.Float64)
    fits = [
        fit_linear(x, columns["systolic"].to_numpy()),
        fit_logistic(x, columns["complication"].to_numpy()),
        fit_cox(x, columns["futime"].to_numpy(), columns["died"].to_numpy()),
    ]
    return np.array([fit.coefficients for fit in fits]), np.array([fit.standard_errors for fit in fits])


def run_simulation(simulation_index, patient_count, replicate_count, model_name, seed):
    """Return the pooled and the real estimates and interval half-widths, each of shape (regressions, covariates)."""
    logging.getLogger("ehrsatz").setLevel(logging.ERROR)
    rng = np.random.default_rng([seed, patient_count, simulation_index])
    patients = simulate_patients(patient_count, rng)
    cohort = ehrsatz.Cohort.from_frames(patients=patients)
    replicate_fits = [
        fit_regressions(ehrsatz.fit(cohort, model=model_name, seed=fit_seed).sample(seed=sample_seed)["patients"])
        for fit_seed, sample_seed in rng.integers(2**53, size=(replicate_count, 2)).tolist()
    ]
    pooled = ehrsatz.pool_estimates(
        [estimates.ravel() for estimates, _ in replicate_fits],
        [standard_errors.ravel() ** 2 for _, standard_errors in replicate_fits],
        n_real=patient_count,
        n_synthetic=patient_count,
    )
    low, high = pooled.confidence_interval(LEVEL)
    real_estimates, real_standard_errors = fit_regressions(patients)
    return (
        pooled.estimate.reshape(real_estimates.shape),
        ((high - low) / 2).reshape(real_estimates.shape),
        real_estimates,
        stats.norm.ppf((1 + LEVEL) / 2) * real_standard_errors,
    )


def print_summary(patient_count, simulations):
    results_by_regression = np.transpose(simulations, (2, 1, 0, 3))
    for (name, truth), results in zip(TRUE_COEFFICIENTS.items(), results_by_regression, strict=True):
        estimates, half_widths, real_estimates, real_half_widths = results  # each (simulations, covariates)
        coverages, has_effect = (np.abs(estimates - truth) <= half_widths).mean(1), truth != 0
        print_row(
            name,
            f"{patient_count:,}",
            f"{coverages.mean():.1%}" + (f" ± {stats.sem(coverages):.1%}" if len(coverages) > 1 else ""),
            f"{np.mean(np.abs(real_estimates - truth) <= real_half_widths):.1%}",
            f"{np.median(half_widths / real_half_widths):.2f}",
            *(f"{np.median(values[:, has_effect] / truth[has_effect]):.2f}" for values in (estimates, real_estimates)),
        )


def parse_positive_integer(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be >= 1, got {text}")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_count = partial(parser.add_argument, type=parse_positive_integer)
    add_count("--simulations", default=50, help="cohorts of each size (default: 50)")
    add_count("--replicates", default=5, metavar="M", help="fits to each cohort (default: 5)")
    add_count("--sizes", nargs="+", default=[500, 5000], help="patients in a cohort (default: 500 5000)")
    add_count("--workers", default=1, help="processes; with several, set OMP_NUM_THREADS=1 (default: 1)")
    parser.add_argument("--model", choices=MODELS, default=DEFAULT_MODEL)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print_header(
        "Regression",
        "Patients",
        "Coverage",
        "Real coverage",
        "Width / real",
        "Estimate / truth",
        "Real estimate / truth",
    )
    with ProcessPoolExecutor(arguments.workers) as executor:
        for patient_count in arguments.sizes:
            simulate = partial(
                run_simulation,
                patient_count=patient_count,
                replicate_count=arguments.replicates,
                model_name=arguments.model,
                seed=arguments.seed,
            )
            print_summary(patient_count, list(executor.map(simulate, range(arguments.simulations))))


if __name__ == "__main__":
    main()
