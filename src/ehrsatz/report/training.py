"""A model's training log, as curves and a table."""

from ehrsatz.core.results import Cell, LineChart, MetricOutput, Table

_LISTED_EPOCHS = 10


def summarize_history(history: dict[str, list[dict[str, float]]]) -> MetricOutput:
    content = MetricOutput()
    for phase, log in history.items():
        metric_names = [name for name in log[-1] if name != "epoch"]
        for name in metric_names:
            title, points = name.replace("_", " "), [(entry["epoch"], entry[name]) for entry in log if name in entry]
            content.charts.append(
                LineChart(title=f"{phase}: {title}", x_title="Epoch", y_title=title, lines={"": points})
            )
        complete_entries = [entry for entry in log if entry.keys() >= log[-1].keys()]
        listed_entries = complete_entries[:: -max(1, len(complete_entries) // _LISTED_EPOCHS)][::-1]
        rows: list[list[Cell]] = [
            [str(int(entry["epoch"])), *(entry[name] for name in metric_names)] for entry in listed_entries
        ]
        content.tables.append(
            Table(title=phase, columns=["epoch", *(name.replace("_", " ") for name in metric_names)], rows=rows)
        )
        best_entry = min(complete_entries[::-1], key=lambda entry: entry.get("score", 0))
        content.notes.append(
            f"{phase}: ran {len(log)} epochs and kept the weights of epoch {int(best_entry['epoch'])}."
        )
    return content
