"""Run Kim et al.'s study on the simulated registry: selection, rules, RTSGAN, and every evaluation.

The registry has the paper's 30,527 patients, with as many transfers and impossible records as the paper removed.
"""

import argparse
from collections import Counter
from pathlib import Path

import ehrsatz
from ehrsatz.io.reading import read_schema
from ehrsatz.pipeline.preparing import summarize_selection
from ehrsatz.simulation import FAULT_NAMES, simulate_registry

PATIENT_COUNT, TRANSFER_COUNT, FAULT_COUNT, SYNTHETIC_COUNT = 30_527, 14_628, 100, 53_005
REPORTED_METRICS = (
    "hellinger_mean hellinger_worst tstr_auc trts_auc propensity_mse forest_c_index forest_brier forest_ibs"
    " dcr_mean dcr_5th dcr_zero shadow_accuracy shadow_auc member_auc detector_auc rules_broken"
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", type=Path, help="directory for the synthetic tables and the report")
parser.add_argument("--model", default="rtsgan")
parser.add_argument("--epochs", type=int, help="default: the paper's full training schedule")
parser.add_argument("--time-limit", type=float)
options = parser.parse_args()

registry = simulate_registry(PATIENT_COUNT, transfer_count=TRANSFER_COUNT, fault_count=FAULT_COUNT)
schema_path = Path(__file__).parents[1] / "examples" / "registry.yaml"
selection = ehrsatz.select(ehrsatz.Cohort.from_frames(read_schema(schema_path), **registry.raw_tables))
print(summarize_selection(selection))
expected_counts = Counter({"first treated here": TRANSFER_COUNT}) + Counter(
    FAULT_NAMES[index % len(FAULT_NAMES)] for index in range(FAULT_COUNT)
)
if expected_counts != (removed_counts := +Counter(dict(selection.attrition["step", "removed"].rows()))):
    raise SystemExit(f"Expected the exclusion counts {expected_counts}, got {removed_counts}.")
print("\nThe attrition counts equal the injected counts.")

fit_options = {"model": options.model, "epochs": options.epochs, "time_limit": options.time_limit, "seed": 0}
result = ehrsatz.synthesize(selection.cohort, options.output, n=SYNTHETIC_COUNT, force=True, resume=True, **fit_options)
print(*result.model.training_log().content.notes, result.report, sep="\n")
for figure in (result.report.figures[key] for key in REPORTED_METRICS.split()):
    print(f"| {figure.title} | {figure.synthetic.value:.3f} | {figure.real.value:.3f} |")
