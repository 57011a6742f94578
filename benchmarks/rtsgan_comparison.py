"""Compare RTSGAN with the default model on a benchmark with timed measurements, including Pei's recurrent TSTR.

Models are cached in the `--work` directory. An existing model file, such as one from `ehrsatz fit`, is not refitted.
"""

import argparse
from pathlib import Path

import ehrsatz
from ehrsatz.evaluation.runner import run_metrics
from ehrsatz.io import read_conformed

REPORTED_METRICS = ("zero_rnn_auc", "last_rnn_auc", "tstr_auc", "detector_auc", "hellinger_mean", "member_auc")
METRIC_NAMES = ("recurrent", "prediction", "detector", "values", "membership")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path, help="benchmark directory with train/ and holdout/")
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--time-limit", type=float, help="seconds for RTSGAN (default: the paper's full schedule)")
options = parser.parse_args()

train = ehrsatz.read(options.directory / "train")
holdout = read_conformed(options.directory / "holdout", train)
print("| Model |", " | ".join(REPORTED_METRICS), "|")
for model_name, time_limit in (("rtsgan", options.time_limit), ("autoregressive", None)):
    if not (model_path := options.work / f"{options.directory.name}-{model_name}.ehrsatz").exists():
        ehrsatz.fit(train, model=model_name, seed=0, time_limit=time_limit).save(model_path)
    model = ehrsatz.load(model_path)
    results = run_metrics(train, model.sample(seed=0), holdout, min_patients=11, full=True, seed=0, only=METRIC_NAMES)
    figures = [results.figures[key] for key in REPORTED_METRICS]
    print(
        f"| {model_name} |",
        *(f"{figure.synthetic.value:.3f} |" for figure in figures),
        *model.training_log().content.notes,
    )
print("| real patients |", *(f"{figure.real.value:.3f} |" for figure in figures))
