"""What `ehrsatz inspect` shows beyond the schema."""

from pathlib import Path

from ehrsatz.cohort import Cohort
from ehrsatz.core.parameters import DEFAULT_MIN_PATIENTS
from ehrsatz.preparation import compute_code_statistics
from ehrsatz.report import Summary
from ehrsatz.statistics.violations import ConstraintChecker


def summarize_codes(cohort: Cohort) -> Summary:
    return Summary("The extract's codes", compute_code_statistics(cohort, DEFAULT_MIN_PATIENTS))


def list_constraints(cohort: Cohort) -> list[str]:
    """Return the statement of each constraint that a fit would discover and enforce."""
    shard = cohort.split_into_shards()[0]
    return list(ConstraintChecker(shard, DEFAULT_MIN_PATIENTS).count_violations(shard))


def is_model_file(path: Path) -> bool:
    """Detect a model file by its leading bytes, because its file name is arbitrary."""
    try:
        with path.open("rb") as file:
            return file.read(40)[8:].startswith(b'{"__metadata__":{"ehrsatz"')
    except OSError:
        return False
