"""The layout of an output with replicates: a directory of tables for each, beside one report."""

from pathlib import Path

from ehrsatz.core.messages import InputError, Problem, format_count
from ehrsatz.io.sources import is_output_directory

REPLICATE_DIRECTORY_PATTERN = "replicate-[0-9]*"


def list_replicate_names(replicate_count: int) -> list[str]:
    """Return the directory names, zero-padded so that their alphabetical order is their numerical order."""
    width = max(2, len(str(replicate_count)))
    return [f"replicate-{number:0{width}}" for number in range(1, replicate_count + 1)]


def check_no_replicates(path: Path) -> None:
    """Raise `InputError` if `path` is an output with replicates, which must be read one at a time."""
    directories = sorted(filter(is_output_directory, path.glob(REPLICATE_DIRECTORY_PATTERN)))
    if directories and is_output_directory(path):
        cause = f"{path} holds {format_count(len(directories), 'replicate')}, and each is a whole data set"
        remedy = f"Give one, such as {directories[0]}. To use all, analyse each and call ehrsatz.pool_estimates"
        raise InputError(Problem(cause, remedy))
