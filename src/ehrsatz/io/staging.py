"""Atomic output that never replaces an input."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ehrsatz.core.messages import InputError, Problem
from ehrsatz.io.formats.registry import is_table_file
from ehrsatz.io.sources import is_output_directory

LOCK_FILE = "lock"


def check_output(output: Path, *, force: bool, inputs: Iterable[Path | None] = ()) -> None:
    """Raise `InputError` if `output` cannot or must not be written. Call this before long work too, to fail early."""
    target = output.resolve()
    for source in filter(None, inputs):
        if source.resolve().is_relative_to(target) or _contains_input_tables(target, source):
            raise InputError(Problem(f"writing {output} would replace the input {source}", "Choose another output"))
    if any(directory.is_relative_to(target) for directory in (Path.cwd().resolve(), Path.home().resolve())):
        cause = f"writing {output} would replace the working or home directory"
        raise InputError(Problem(cause, "Choose a new directory inside it"))
    if not force and target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise InputError(Problem(f"{output} exists", "Choose another output, or replace it with --force (force=True)"))
    with _translate_write_errors(output):
        existing_parent = next(directory for directory in target.parents if directory.exists())
        tempfile.TemporaryFile(dir=existing_parent).close()


def _contains_input_tables(target: Path, source: Path) -> bool:
    """Return whether `target` is or contains a table file of the extract `source`, and is not an earlier output."""
    if not target.exists() or not target.is_relative_to(source.resolve()) or is_output_directory(target):
        return False
    return any(map(is_table_file, [target, *target.rglob("*")]))


@contextmanager
def write_atomically(output: Path, *, force: bool) -> Iterator[Path]:
    """Yield a path in an owner-only directory beside `output`, and rename it to `output` if the block succeeds."""
    check_output(output, force=force)
    target = output.resolve()
    with (
        _translate_write_errors(output),
        lock_directory(target.with_name(f".{target.name}.writing"), output) as staging_directory,
    ):
        _clean_staging_directory(staging_directory, target)  # a killed job may have left files
        try:
            yield staging_directory / "new"
            check_output(output, force=force)  # another job may have finished first
            if target.exists():
                target.rename(staging_directory / "old")
            (staging_directory / "new").rename(target)
        finally:
            _clean_staging_directory(staging_directory, target)


def _clean_staging_directory(staging_directory: Path, target: Path) -> None:
    """Restore `target` if its replacement was interrupted, and delete the staged files."""
    backup = staging_directory / "old"
    if backup.exists() and not target.exists():
        backup.rename(target)
    for path in (staging_directory / "new", backup):
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)


@contextmanager
def lock_directory(directory: Path, output: Path) -> Iterator[Path]:
    """Create and lock an owner-only `directory`, and remove it afterwards if it is empty. Errors name `output`."""
    from filelock import FileLock, Timeout

    try:
        directory.mkdir(mode=0o700, parents=True)
    except FileExistsError:
        if hasattr(os, "getuid") and directory.stat().st_uid != os.getuid():
            cause = f"{directory} is owned by another user"
            raise InputError(Problem(cause, "Have it removed, or choose another output")) from None
        directory.chmod(0o700)
    try:
        lock = FileLock(directory / LOCK_FILE).acquire(
            timeout=0
        )  # the operating system releases it if the process dies
    except Timeout:
        cause = f"another job is working on {output}"
        raise InputError(Problem(cause, "Wait for it to end, or choose another output")) from None
    try:
        with lock:
            yield directory
    finally:
        with suppress(OSError):
            (directory / LOCK_FILE).unlink(missing_ok=True)
            directory.rmdir()


@contextmanager
def _translate_write_errors(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot write {output}: {error.strerror or error}"
        raise InputError(Problem(cause, "Nothing was changed. Free disk space, or choose another output")) from None
