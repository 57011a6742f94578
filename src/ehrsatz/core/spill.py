"""Sequences whose memory use is bounded: one spills to disk, and one computes its items on access."""

import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any, Protocol

from ehrsatz.core.messages import InputError, Problem

MAX_IN_MEMORY_BYTES = 2**27  # bytes


class SupportsEstimatedSize(Protocol):
    def estimated_size(self) -> float: ...


class SpillList[Item: SupportsEstimatedSize](Sequence[Item]):
    """An append-only list that pickles items to a temporary file once their total size exceeds `MAX_IN_MEMORY_BYTES`.

    Items may be real data, so the file is owner-only and unlinked: it does not outlive a killed process.
    """

    def __init__(self, items: Iterable[Item] = ()) -> None:
        self._items: list[Item | int] = []  # an int is a byte offset in `_file`
        self._file: IO[bytes] | None = None
        self.estimated_bytes = 0.0
        for item in items:
            self.append(item)

    def append(self, item: Item) -> None:
        self.estimated_bytes += item.estimated_size()
        if not self._items or self.estimated_bytes <= MAX_IN_MEMORY_BYTES:
            self._items.append(item)
            return
        with translate_disk_errors():
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, _close_quietly, self._file)
            self._items.append(self._file.seek(0, 2))
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        item = self._items[index]
        if isinstance(item, int) and self._file:
            self._file.seek(item)
            return pickle.load(self._file)
        return item


class LazySequence[Item](Sequence[Item]):
    """A sequence that calls `create_item(index)` on every access, without caching."""

    def __init__(self, length: int, create_item: Callable[[int], Item]) -> None:
        self._indices, self._create_item = range(length), create_item

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: Any) -> Any:
        return self._create_item(self._indices[index])


def _close_quietly(file: IO[bytes]) -> None:
    with suppress(OSError):  # on a full disk, `close` retries the failed flush
        file.close()


@contextmanager
def translate_disk_errors() -> Iterator[None]:
    """Convert an `OSError` from the temporary directory to an `InputError`."""
    try:
        yield
    except OSError as error:
        cause = f"cannot keep working copies in {tempfile.gettempdir()}: {error.strerror or error}"
        raise InputError(
            Problem(cause, "Free disk space there, or set TMPDIR to a directory with more space")
        ) from None
