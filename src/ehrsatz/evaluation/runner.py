"""The registry of metrics, in report order, and the function that runs them."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from ehrsatz.cohort import Cohort
from ehrsatz.core.messages import InputError, Problem
from ehrsatz.core.progress import show_progress_bar
from ehrsatz.core.results import Area, MetricOutput, NotApplicable, Results, Section, aggregate_verdict
from ehrsatz.evaluation import validity
from ehrsatz.evaluation.context import EvaluationContext
from ehrsatz.evaluation.fidelity import codes as code_fidelity
from ehrsatz.evaluation.fidelity import detection, distributions, embedding, relations, rules, subgroups
from ehrsatz.evaluation.privacy import attacks, contents, copies, published_attacks
from ehrsatz.evaluation.utility import analyses, effects, outcome, recurrent, survival
from ehrsatz.evaluation.utility import codes as code_utility
from ehrsatz.inference.conform import conform_cohort


class Metric(NamedTuple):
    """One section of the report."""

    key: str  # in report.json, and for `only`
    title: str
    compute: Callable[[EvaluationContext], MetricOutput]
    description: str  # the section's `about` text


METRICS: dict[Area, list[Metric]] = {
    "fidelity": [
        Metric(
            "detector",
            "Telling real from synthetic",
            detection.run_detector,
            "Gradient boosting tries to tell synthetic patients from the holdout. An AUC of 0.5 is a coin toss; 1 "
            "never errs.",
        ),
        Metric(
            "baseline",
            "Baseline table",
            distributions.build_baseline_table,
            "The table that would open a paper, for the real and the invented patients.",
        ),
        Metric(
            "values",
            "Each variable",
            distributions.compare_marginals,
            "Does each variable have the right distribution? The Hellinger distance is 0 for equal ones and 1 for "
            "disjoint.",
        ),
        Metric(
            "missingness",
            "Missing values",
            distributions.compare_missingness,
            "Is each variable missing as often as it really is?",
        ),
        Metric(
            "correlations",
            "Correlations",
            relations.compare_correlations,
            "Do features move together as they really do? These are rank correlations between every two of them.",
        ),
        Metric(
            "dimensions",
            "Codes",
            code_fidelity.compare_code_frequencies,
            "How common is each code, and how often does a patient have it? Each point is a code; all should lie on "
            "the line.",
        ),
        Metric(
            "rules",
            "Association rules",
            code_fidelity.compare_association_rules,
            'Do the rules of the form "patients with this code also have that one" carry over, and are none made up?',
        ),
        Metric(
            "lengths",
            "Record lengths and gaps",
            distributions.compare_lengths_and_gaps,
            "Are records as long as real ones, and are their events as far apart?",
        ),
        Metric(
            "calendar",
            "Calendar time",
            distributions.compare_calendar_trends,
            "Do events rise and fall over the years as real ones do?",
        ),
        Metric(
            "sequences",
            "Which event follows which",
            relations.compare_transitions,
            "After one kind of event, is the next as it really is? This counts each kind with the one that follows it.",
        ),
        Metric(
            "clinical_rules",
            "Clinical rules",
            rules.check_clinical_rules,
            "Does any invented patient break one of the schema's rules?",
        ),
        Metric(
            "subgroups",
            "Subgroups",
            subgroups.compare_subgroups,
            "Is every group served as well as the whole? A group's score is the Hellinger distance of its three "
            "worst variables from half of its real patients; the other half shows what chance alone gives.",
        ),
        Metric(
            "propensity",
            "Propensity score",
            detection.estimate_propensity_mse,
            "Kim's scaled propensity MSE, from a logistic regression: 0 if it cannot tell the two apart, and 1 if it "
            "always can.",
        ),
        Metric(
            "embedding",
            "t-SNE",
            embedding.compute_embedding,
            "Similar patients lie close together. Dots are synthetic; the shading is the density of real ones, which "
            "they should follow.",
        ),
    ],
    "utility": [
        Metric(
            "effects",
            "Effects",
            effects.compare_effects,
            "Regressions and time-to-event analyses are chosen from the data, and fitted to the real and to the "
            "synthetic patients. A slope of 1 means that effects keep their size, and 0 that they vanish.",
        ),
        Metric(
            "own_analyses",
            "Your own analyses",
            analyses.run_schema_analyses,
            "The regressions and cohort studies that the schema names.",
        ),
        Metric(
            "prediction",
            "Predicting the outcome",
            outcome.evaluate_outcome_prediction,
            "A random forest predicts the outcome. Fitted on synthetic patients, it should do as well on the holdout "
            "as when fitted on real ones (TSTR). The reverse (TRTS) cannot see whether the synthetic patients lack "
            "variety.",
        ),
        Metric(
            "curves",
            "Survival curves",
            survival.compare_survival_curves,
            "The share of patients without the outcome, over follow-up. Each step covers enough real events to hide "
            "any one.",
        ),
        Metric(
            "hazards",
            "Hazard ratios",
            survival.compare_hazard_ratios,
            "A Cox regression on the patient columns. Its hazard ratios should match, and their intervals overlap.",
        ),
        Metric(
            "forest",
            "Five-year survival forest",
            survival.evaluate_survival_forest,
            "A random survival forest predicts five-year survival from the patient columns, and is scored on the "
            "holdout.",
        ),
        Metric(
            "dimension_wise",
            "Dimension-wise prediction",
            code_utility.evaluate_code_prediction,
            "Each code is predicted from the others, by models fitted on real and on synthetic patients and scored "
            "on the holdout. Their scores should agree as well as those of models fitted on two halves of the real "
            "patients do.",
        ),
        Metric(
            "recurrent",
            "Recurrent TSTR",
            recurrent.evaluate_recurrent_prediction,
            "A two-layer GRU reads each series, with gaps filled by zeros and masks, or by the last value and its age.",
        ),
    ],
    "privacy": [
        Metric(
            "contents",
            "What the synthetic tables hold",
            contents.list_released_columns,
            "Every column of the patients' tables, by what it was taken for. Check that none of those with values is "
            "a name, a record number, an address or free text.",
        ),
        Metric(
            "copies",
            "Copies",
            copies.detect_copies,
            "Is any real patient in the synthetic data? Common records recur by chance, so this looks at distinctive "
            "ones, and compares the training patients with the holdout. A near-copy is under half as far away as any "
            "other real patient.",
        ),
        Metric(
            "membership",
            "Membership attack",
            attacks.run_membership_inference,
            "The attacker has a patient's whole record and asks whether it was in the training data. An AUC of 0.5 "
            "is guessing, as is finding 1% of members while wrongly accusing 1% of others. Planted copies show "
            "whether the attack works at all.",
        ),
        Metric(
            "attributes",
            "Attribute inference",
            attacks.run_attribute_inference,
            "The attacker knows part of a record and reads the rest off the nearest synthetic patient. What works as "
            "well on the holdout is knowledge of medicine, not of a person, so only the difference counts.",
        ),
        Metric(
            "identifiers",
            "Identifiers",
            copies.detect_identifiers,
            "Names, record numbers and free text of training patients should not appear at all.",
        ),
        Metric(
            "quasi_identifiers",
            "Quasi-identifiers",
            copies.match_quasi_identifiers,
            "Someone who knows a patient's age, sex and the like could find a synthetic patient with the same unique "
            "combination.",
        ),
        Metric(
            "closest_records",
            "Distance to the closest record",
            copies.compare_closest_distances,
            "Kim's DCR: the distance from each patient to the nearest training one. It should be no smaller than the "
            "holdout's.",
        ),
        Metric(
            "presence",
            "Presence disclosure",
            published_attacks.measure_presence_disclosure,
            "Choi's presence disclosure: the attacker claims that a record was in the training data if a synthetic "
            "one differs from it in few enough codes. A precision of 0.5 is guessing.",
        ),
        Metric(
            "attribute",
            "Attribute disclosure",
            published_attacks.measure_attribute_disclosure,
            "Choi's attribute disclosure: the attacker knows whether a patient has some random codes, and takes the "
            "others from a vote of the nearest synthetic patients.",
        ),
        Metric(
            "shadow_models",
            "Shadow models",
            published_attacks.run_shadow_model_attack,
            "Kim's membership test: shadow models fitted on synthetic patients teach an attack on a model fitted on "
            "real ones. It probes that model more than the synthetic data; beside it is an attack taught by real "
            "patients.",
        ),
    ],
    "validity": [
        Metric(
            "constraints",
            "Constraints",
            validity.check_constraints,
            "These statements were found to hold in the training data, far beyond chance. A record that violates one "
            "is probably impossible. The verdict allows for the number of constraints that are tested.",
        ),
        Metric("keys", "Keys", validity.check_keys, "Does every key name one row, and a row of the same patient?"),
    ],
}


def run_metrics(
    train: Cohort,
    synthetic: Cohort,
    holdout: Cohort,
    *,
    min_patients: int,
    full: bool,
    seed: int,
    only: Collection[str] = (),
) -> Results:
    """Run the metrics whose keys are in `only`, or all of them if it is empty. `full` enables the slow variants."""
    for name, cohort in (("training data", train), ("holdout", holdout), ("synthetic data", synthetic)):
        if not len(cohort):
            raise InputError(Problem(f"the {name} has no patients", "Check that it is the right directory"))
    selected_metrics = [
        (area, metric) for area in METRICS for metric in METRICS[area] if not only or metric.key in only
    ]
    sections = []
    with show_progress_bar("Evaluating") as advance:
        holdout, synthetic = (
            cohort if cohort.schema is train.schema else conform_cohort(cohort.raw_tables, train)
            for cohort in (holdout, synthetic)
        )
        context = EvaluationContext(train, holdout, synthetic, min_patients=min_patients, full=full, seed=seed)
        copies.check_holdout_overlap(context)
        for area, metric in selected_metrics:
            section = Section(area=area, key=metric.key, title=metric.title, about=metric.description)
            try:
                sections.append(section.model_copy(update=dict(metric.compute(context))))
            except NotApplicable as reason:
                sections.append(section.model_copy(update={"not_run": str(reason)}))
            advance(len(sections) / len(selected_metrics))
    area_verdicts = {area: aggregate_verdict(area, sections) for area in METRICS}
    return Results(
        verdicts={area: verdict for area, (verdict, _) in area_verdicts.items()},
        reasons={area: reasons for area, (_, reasons) in area_verdicts.items()},
        patients={"train": len(train), "holdout": len(holdout), "synthetic": len(synthetic)},
        min_patients=min_patients,
        sections=sections,
    )
