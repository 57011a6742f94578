"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ehrsatz.core.messages import Problem, raise_if_problems
from ehrsatz.models import MODELS

_FITTING_PANEL = "Fitting"

DataPath = Annotated[
    Path,
    Argument(help="A directory of tables (CSV, Parquet, Excel, SAS, SPSS, Stata), or one file.", show_default=False),
]
OutputDirectory = Annotated[Path, Option("--output", "-o", help="The output directory.", show_default=False)]
Force = Annotated[bool, Option("--force", help="Replace the output if it exists.")]
SchemaFile = Annotated[Path | None, Option("--schema", help="A YAML file that overrides the inferred schema.")]
Seed = Annotated[int | None, Option(help="The random seed, for a reproducible run. By default, random.")]
PatientCount = Annotated[
    int | None, Option("-n", help="The number of synthetic patients. By default, the number of real ones.")
]
Format = Annotated[
    str | None, Option(help="csv, tsv (either with .gz), parquet, xlsx, sav, dta or xpt. By default, the input format.")
]
TrainFraction = Annotated[float, Option(help="The fraction of patients used for training. The rest are the holdout.")]
Full = Annotated[bool, Option("--full", help="Predict every code, and also compute the slowest metrics.")]

ModelName = Annotated[str, Option("--model", help=f"One of {', '.join(MODELS)}.", rich_help_panel=_FITTING_PANEL)]
Epochs = Annotated[
    int | None, Option(help="Passes over the data. By default, the model chooses.", rich_help_panel=_FITTING_PANEL)
]
TimeLimit = Annotated[
    float | None,
    Option(
        metavar="SECONDS", help="Stop after this time and keep the best model so far.", rich_help_panel=_FITTING_PANEL
    ),
]
MinPatients = Annotated[
    int, Option(help="Suppress values that occur in fewer patients than this.", rich_help_panel=_FITTING_PANEL)
]
Device = Annotated[
    str,
    Option(
        help="The training device: cpu, cuda, or auto for whichever is faster for the model.",
        rich_help_panel=_FITTING_PANEL,
    ),
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="NAME=VALUE", help="A model-specific setting.", rich_help_panel=_FITTING_PANEL),
]
Resume = Annotated[
    bool, Option("--resume", help="Resume an interrupted run from its last checkpoint.", rich_help_panel=_FITTING_PANEL)
]


def parse_pairs(option: str, pairs: list[str] | None) -> dict[str, str]:
    """Parse the NAME=VALUE arguments of the repeatable `option`."""
    partitions = [pair.partition("=") for pair in pairs or []]
    names = [name.strip() for name, _, _ in partitions]
    raise_if_problems(
        [
            Problem(f"{option} {name} has no =", "Write it as NAME=VALUE")
            for name, separator, _ in partitions
            if not separator
        ]
        + [
            Problem(f"{option} sets {name} more than once", "Pass it once")
            for name in set(names)
            if names.count(name) > 1
        ]
    )
    return {name: value.strip() for name, (_, _, value) in zip(names, partitions, strict=True)}


def parse_settings(pairs: list[str] | None) -> dict[str, str]:
    return {name.replace("-", "_"): value for name, value in parse_pairs("--set", pairs).items()}
