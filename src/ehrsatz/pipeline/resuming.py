"""The owner-only directory that holds the checkpoints of a fit."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

import polars as pl

from ehrsatz.cohort import Cohort
from ehrsatz.cohort.blocks import iterate_blocks
from ehrsatz.core.messages import InputError, PrivacyError, Problem, format_list, log_warning
from ehrsatz.core.parameters import resolve_seed
from ehrsatz.io.replicate_directories import REPLICATE_DIRECTORY_PATTERN
from ehrsatz.io.staging import LOCK_FILE, lock_directory
from ehrsatz.pipeline.options import FitOptions

_RUN_FILE = "run.json"
_CHECKPOINT_FILE_PATTERNS = (_RUN_FILE, "*.checkpoint", "*.draft")


def get_checkpoint_directory(output: Path) -> Path:
    return output.resolve().with_name(f"{output.resolve().name}.partial")


@contextmanager
def use_checkpoint_directory(
    directory: Path | None,
    cohort: Cohort,
    options: FitOptions,
    *,
    resume: bool,
    train_fraction: float = 1.0,
    replicate_count: int | None = None,
) -> Iterator[FitOptions]:
    """Lock `directory` and yield `options` with a resolved seed. The directory is kept only if the fit can resume.

    The fit of each replicate has a subdirectory, which stays until the whole run ends.
    """
    if directory is None:
        if resume:
            raise InputError(Problem("resume=True needs a checkpoint directory", "Pass it as checkpoints="))
        yield replace(options, seed=resolve_seed(options.seed))
        return
    run_identity = json.loads(
        json.dumps(
            {
                "data": compute_fingerprint(cohort),
                "options": asdict(options) | {"device": None, "share": train_fraction, "replicates": replicate_count},
            }
        )
    )
    try:
        if unrelated_files := [
            file.relative_to(directory).as_posix()
            for file in _find_files(directory, "*")
            if not any(map(file.match, (LOCK_FILE, *_CHECKPOINT_FILE_PATTERNS)))
        ]:
            cause = (
                f"the checkpoint directory {directory} contains unrelated files: {format_list(sorted(unrelated_files))}"
            )
            raise InputError(Problem(cause, "Move them, or choose another directory"))
        with (
            lock_directory(directory, directory.with_name(directory.name.removesuffix(".partial"))),
            _clean_up_on_exit(directory),
        ):
            seed = _load_previous_seed(directory, run_identity) if resume else None
            yield replace(options, seed=_start_new_run(directory, run_identity, options.seed) if seed is None else seed)
    except OSError as error:
        cause = f"cannot write checkpoints to {directory}: {error.strerror or error}"
        raise InputError(Problem(cause, "Free disk space, or choose another output path")) from None


@contextmanager
def _clean_up_on_exit(directory: Path) -> Iterator[None]:
    """Delete the run's files on exit, unless an error other than `PrivacyError` left a checkpoint to resume."""
    is_finished = False
    try:
        yield
        is_finished = True
    except PrivacyError:
        is_finished = True
        raise
    finally:
        if is_finished or not _find_files(directory, "*.checkpoint"):
            _delete_checkpoint_files(directory)


def _start_new_run(directory: Path, run_identity: dict[str, object], seed: int | None) -> int:
    if _find_files(directory, "*.checkpoint"):
        log_warning(f"Starting afresh. The unfinished run in {directory} could have been continued with --resume.")
    _delete_checkpoint_files(directory)
    (directory / _RUN_FILE).write_text(
        json.dumps(run_identity | {"seed": (seed := resolve_seed(seed))}), encoding="utf-8"
    )
    return seed


def _load_previous_seed(directory: Path, run_identity: dict[str, dict[str, object]]) -> int | None:
    """Return the seed of the interrupted run, or None if there is none. Raise if its data or options differ."""
    if not (directory / _RUN_FILE).is_file() or not _find_files(directory, "*.checkpoint"):
        log_warning("Found no checkpoint to resume from, so starting afresh.")
        return None
    previous_run = json.loads((directory / _RUN_FILE).read_text(encoding="utf-8"))
    changed = [
        name.replace("_", "-")
        for name, value in run_identity["options"].items()
        if previous_run["options"].get(name) != value
    ]
    if changed := ["the data or its schema"] * (previous_run["data"] != run_identity["data"]) + changed:
        cause = f"cannot resume, as {' and '.join(changed)} changed since the run in {directory}"
        raise InputError(Problem(cause, "Repeat that run's command, or omit --resume to start afresh"))
    return int(previous_run["seed"])


def compute_fingerprint(cohort: Cohort) -> str:
    digest = hashlib.sha256(cohort.schema.model_dump_json().encode())
    for name in cohort.schema.linked_tables:
        for rows in iterate_blocks(cohort.parse_table(name).select(pl.struct(pl.all()).hash())):
            digest.update(rows.to_series().to_numpy().tobytes())
    return digest.hexdigest()


def _delete_checkpoint_files(directory: Path) -> None:
    for file in [file for pattern in _CHECKPOINT_FILE_PATTERNS for file in _find_files(directory, pattern)]:
        file.unlink()
    for subdirectory in _list_replicate_directories(directory):
        with suppress(OSError):  # it is not empty
            subdirectory.rmdir()


def _find_files(directory: Path, pattern: str) -> list[Path]:
    """Return the entries of `directory` and of its replicates' subdirectories that match `pattern`, except those."""
    subdirectories = _list_replicate_directories(directory)
    return [
        path for parent in (directory, *subdirectories) for path in parent.glob(pattern) if path not in subdirectories
    ]


def _list_replicate_directories(directory: Path) -> list[Path]:
    return [path for path in directory.glob(REPLICATE_DIRECTORY_PATTERN) if path.is_dir()]
