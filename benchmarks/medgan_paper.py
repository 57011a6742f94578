"""Run Baowaly et al.'s experiment: three GANs and the default model, on binary and on count matrices.

Each directory needs train/ and holdout/. Finished runs are cached in the `--work` directory and skipped on a rerun.
"""

import argparse
import json
import logging
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import ehrsatz

GANS = ("medgan", "medwgan", "medbgan")
MATRIX_TYPES = ("binary", "count")
CRITIC_STEP_RATIOS = (1, 2, 5)
METRIC_NAMES = ("dimensions", "rules", "dimension_wise", "presence", "attribute")
FIDELITY_COLUMNS = {
    "CC": ("{kind}_cc", "{:.4f}"),
    "RMSE, per 10,000": ("{kind}_rmse", "{:.1f}", 1e4),
    "K-S %": ("ks_share", "{:.1f}", 100),
    "All-zero %": ("all_zero_share", "{:.1f}", 100),
    "Rule precision": ("rule_precision", "{:.2f}"),
    "Rule recall": ("rule_recall", "{:.2f}"),
}
PREDICTION_COLUMNS = {
    f"{label} {name}": (f"{key}_f1_{name.lower()}", "{:.3f}")
    for key, label in (("logistic", "LR"), ("forest", "RF"), ("svm", "SVM"))
    for name in ("CC", "RMSE")
} | {"Presence": ("presence_sensitivity", "{:.3f}"), "Attribute": ("attribute_sensitivity", "{:.3f}")}


def read_matrix(directory, matrix_type):
    return ehrsatz.to_matrix(ehrsatz.reduce_codes(ehrsatz.read(directory)), binary=matrix_type == "binary")


def load_or_fit_model(train, model_file, **options):
    """Load `model_file`, fitting it first if it does not exist. It may have been fitted on another machine."""
    if not model_file.exists():
        checkpoints = model_file.with_suffix(".partial")
        ehrsatz.fit(train, seed=0, min_patients=1, checkpoints=checkpoints, resume=True, **options).save(model_file)
    return ehrsatz.load(model_file)


def run_experiment(directory, matrix_type, model_name, epochs, settings, result_path, device):
    from ehrsatz.evaluation.runner import run_metrics

    logging.disable(logging.WARNING)
    train, holdout = (read_matrix(directory / split_name, matrix_type) for split_name in ("train", "holdout"))
    options = {"model": model_name, "epochs": epochs, "settings": settings, "device": device}
    model = load_or_fit_model(train, result_path.with_suffix(".ehrsatz"), **options)
    run_result = {"history": model.metadata.history, "codes": len(train.schema.matrix.codes)}
    if "critic_steps" not in settings:
        results = run_metrics(
            train, model.sample(seed=0), holdout, min_patients=1, full=False, seed=0, only=METRIC_NAMES
        )
        chart = results.sections[0].charts[MATRIX_TYPES.index(matrix_type)]
        run_result["points"] = chart.real, chart.synthetic
        run_result["figures"] = {
            key: figure.synthetic.value if figure.overall is None else figure.overall
            for key, figure in results.figures.items()
        }
        run_result["real"] = {key: figure.real.value for key, figure in results.figures.items()}
    result_path.write_text(json.dumps(run_result))


def format_table(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows]) + "\n"


def format_metrics_table(runs, columns):
    def format_cells(metrics, matrix_type):
        kind = "prevalence" if matrix_type == "binary" else "average"
        return [
            format_string.format(metrics[key.format(kind=kind)] * [*scale, 1][0])
            for key, format_string, *scale in columns.values()
        ]

    rows = []
    for matrix_type in MATRIX_TYPES:
        rows += [
            [matrix_type, model, *format_cells(run_result["figures"], matrix_type)]
            for (run_matrix_type, model), run_result in runs.items()
            if run_matrix_type == matrix_type
        ]
        rows.append(
            [matrix_type, "*real holdout*", *format_cells(runs[matrix_type, "autoregressive"]["real"], matrix_type)]
        )
    return format_table(["Data", "Model", *columns], rows)


def plot_code_statistics(runs, image_path):
    import matplotlib.pyplot as plt

    figure, grid = plt.subplots(
        len(MATRIX_TYPES),
        len(runs) // len(MATRIX_TYPES),
        figsize=(11, 5.6),
        sharex="row",
        sharey="row",
        layout="constrained",
    )
    for axes, ((matrix_type, model), run_result) in zip(grid.flat, runs.items(), strict=True):
        axes.axline((0, 0), slope=1, color="grey", linewidth=0.8)
        axes.scatter(*run_result["points"], s=6, alpha=0.6)
        axes.set_title(f"{model}, {matrix_type}")
    figure.supxlabel("Real: each code's probability (binary) or average count")
    figure.supylabel("Synthetic")
    figure.savefig(image_path, dpi=80)


def format_correlation_at_epoch(run_result, epochs):
    """Format the paper's `mean_correlation`, averaged over its last three values up to `epochs` because it is noisy."""
    values = [
        entry["mean_correlation"] for entry in run_result["history"]["GAN"][:epochs] if "mean_correlation" in entry
    ]
    return f"{sum(values[-3:]) / len(values[-3:]):.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--work", type=Path, required=True, help="directory for run results, tables and plots")
    parser.add_argument("--epochs", type=int, nargs="+", default=[1000], help="one value per directory, or one for all")
    parser.add_argument("--pretrain-epochs", type=int, nargs="+", default=[100], help="same format as --epochs")
    parser.add_argument(
        "--ratio-epochs",
        type=int,
        default=1000,
        help="epochs of the D:G ratio comparison on the first directory; 0 skips it",
    )
    parser.add_argument(
        "--long-medbgan", type=int, help="also train binary medBGAN for this many epochs on the first directory"
    )
    parser.add_argument("--jobs", type=int, default=1, help="number of parallel runs, each on one thread")
    parser.add_argument("--device", default="auto", help="the training device; scoring always uses the CPU")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)

    first_directory, pretrain_settings = options.directories[0], {"pretrain_epochs": options.pretrain_epochs[0]}
    jobs = (
        {"long": (first_directory, "binary", "medbgan", options.long_medbgan, pretrain_settings)}
        if options.long_medbgan
        else {}
    )
    for index, directory in enumerate(options.directories):
        epochs, pretrain_epochs = (
            values[min(index, len(values) - 1)] for values in (options.epochs, options.pretrain_epochs)
        )
        settings = {"pretrain_epochs": pretrain_epochs, "monitor_every": min(10, max(1, epochs // 10))}
        for matrix_type in MATRIX_TYPES:
            jobs |= {
                f"{directory.name}-{matrix_type}-{model}": (directory, matrix_type, model, epochs, settings)
                for model in GANS
            }
            jobs[f"{directory.name}-{matrix_type}-autoregressive"] = directory, matrix_type, "autoregressive", None, {}
    for model in GANS if options.ratio_epochs else ():
        for ratio in CRITIC_STEP_RATIOS:
            if ratio != (5 if model == "medbgan" else 2) or options.ratio_epochs > options.epochs[0]:
                jobs[f"ratio-{model}-{ratio}"] = (
                    first_directory,
                    "binary",
                    model,
                    options.ratio_epochs,
                    pretrain_settings | {"critic_steps": ratio},
                )

    result_paths = {name: options.work / f"{name}.json" for name in jobs}
    if options.jobs > 1:
        os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        pending = [name for name in jobs if not result_paths[name].exists()]
        for future in [
            pool.submit(run_experiment, *jobs[name], result_paths[name], options.device) for name in pending
        ]:
            future.result()
    results = {name: json.loads(path.read_text()) for name, path in result_paths.items()}

    for directory in options.directories:
        runs = {
            (matrix_type, model): results[f"{directory.name}-{matrix_type}-{model}"]
            for matrix_type in MATRIX_TYPES
            for model in (*GANS, "autoregressive")
        }
        print(
            f"## {directory.name}: {runs['binary', 'medgan']['codes']} codes\n",
            format_metrics_table(runs, FIDELITY_COLUMNS),
            format_metrics_table(runs, PREDICTION_COLUMNS),
            sep="\n",
        )
        plot_code_statistics(runs, options.work / f"{directory.name}.png")
    rows = [
        [
            model,
            *(
                format_correlation_at_epoch(
                    results.get(f"ratio-{model}-{ratio}") or results[f"{first_directory.name}-binary-{model}"],
                    options.ratio_epochs,
                )
                for ratio in CRITIC_STEP_RATIOS
            ),
        ]
        for model in GANS
        if options.ratio_epochs
    ]
    if rows:
        print(
            "## D:G ratio\n", format_table(["Model", *(f"{ratio}:1" for ratio in CRITIC_STEP_RATIOS)], rows), sep="\n"
        )
    if "long" in results:
        reported_epochs = range(100, options.long_medbgan + 1, 100)
        print(
            "## Longer medBGAN\n",
            format_table(
                ["Epoch", *reported_epochs],
                [["CC", *(format_correlation_at_epoch(results["long"], epoch) for epoch in reported_epochs)]],
            ),
            sep="\n",
        )
        print(
            format_table(
                list(FIDELITY_COLUMNS),
                [
                    [
                        format_string.format(results["long"]["figures"][key.format(kind="prevalence")] * [*scale, 1][0])
                        for key, format_string, *scale in FIDELITY_COLUMNS.values()
                    ]
                ],
            )
        )


if __name__ == "__main__":
    main()
