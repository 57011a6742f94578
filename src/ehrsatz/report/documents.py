"""The report on one generator, and the comparison of several."""

import html
import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ehrsatz.core.results import Area, MetricOutput, MetricResult, Results, Verdict
from ehrsatz.io import write_atomically
from ehrsatz.io.reading import PathName
from ehrsatz.report.rendering import format_number, render_template


class Document(ABC):
    @abstractmethod
    def to_html(self) -> str: ...

    @abstractmethod
    def to_dict(self) -> dict[str, Any]: ...

    def save(self, path: PathName, *, force: bool = False) -> None:
        """Write `report.html` and `report.json` to the directory `path`."""
        with write_atomically(Path(path), force=force) as directory:
            self.write_files(directory)

    def write_files(self, directory: Path) -> None:
        directory.mkdir(exist_ok=True)
        (directory / "report.html").write_text(self.to_html(), encoding="utf-8")
        (directory / "report.json").write_text(json.dumps(self.to_dict(), indent=1) + "\n", encoding="utf-8")

    def _repr_html_(self) -> str:
        """Wrap the page in an iframe, so that its styles do not affect the notebook."""
        return (
            f'<iframe sandbox srcdoc="{html.escape(self.to_html())}" style="width:100%;height:800px;border:0"></iframe>'
        )


def _serialize_results(results: Results) -> dict[str, Any]:
    """Convert `results` to JSON types, with floats rounded to 6 significant digits."""
    serialized: dict[str, Any] = json.loads(
        results.model_dump_json(), parse_float=lambda text: float(f"{float(text):.6g}")
    )
    return serialized


@dataclass(frozen=True, repr=False)
class Report(Document):
    results: Results
    withheld: bool = False  # the tables were not written, because the privacy verdict is "fail"

    @property
    def verdicts(self) -> dict[Area, Verdict]:
        return self.results.verdicts

    @property
    def figures(self) -> dict[str, MetricResult]:
        return self.results.figures

    def __repr__(self) -> str:
        reasons = self.results.reasons
        return "\n".join(
            " ".join([f"{area.title()}: {verdict}.", *reasons[area]]) for area, verdict in self.verdicts.items()
        )

    def to_html(self) -> str:
        return render_template("report.html", results=self.results, withheld=self.withheld)

    def to_dict(self) -> dict[str, Any]:
        return _serialize_results(self.results)


@dataclass(frozen=True)
class ComparisonEntry:
    results: Results
    fit_seconds: float | None = None  # None for an external generator
    sample_seconds: float | None = None

    def __str__(self) -> str:
        verdicts = ", ".join(f"{area} {verdict}" for area, verdict in self.results.verdicts.items())
        if self.fit_seconds is None:
            return verdicts
        return f"{verdicts}; fitted in {self.fit_seconds:.1f} s, sampled in {self.sample_seconds:.1f} s"

    def to_dict(self) -> dict[str, Any]:
        seconds = {"fit_seconds": self.fit_seconds, "sample_seconds": self.sample_seconds}
        return {name: value and round(value, 2) for name, value in seconds.items()} | _serialize_results(self.results)


@dataclass(frozen=True, repr=False)
class Comparison(Document):
    models: dict[str, ComparisonEntry]
    not_run: dict[str, str]  # model name -> reason that it does not support the data

    def __repr__(self) -> str:
        lines = [f"{name}: {entry}" for name, entry in self.models.items()]
        return "\n".join(lines + [f"{name} was not run: {reason}" for name, reason in self.not_run.items()])

    def to_html(self) -> str:
        return render_template("comparison.html", models=self.models, not_run=self.not_run)

    def to_dict(self) -> dict[str, Any]:
        return {"models": {name: entry.to_dict() for name, entry in self.models.items()}, "not_run": self.not_run}


@dataclass(frozen=True, repr=False)
class Summary(Document):
    """Tables and charts without verdicts: an extract's statistics, or a training log."""

    title: str
    content: MetricOutput

    def __repr__(self) -> str:
        lines = list(self.content.notes)
        for table in (table for table in self.content.tables if table.rows):
            cells = [table.columns, *([format_number(cell) for cell in row] for row in table.rows)]
            widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
            lines += [
                "",
                table.title,
                *("  " + "  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells),
            ]
        return "\n".join(lines)

    def to_html(self) -> str:
        return render_template("findings.html", title=self.title, content=self.content)

    def to_dict(self) -> dict[str, Any]:
        return self.content.model_dump(mode="json")
