"""What pyreadstat omits of a SAS transport file: its version, further members and special missing values.

The layout is that of SAS's technical paper TS-140: 80-byte header records, then rows of fixed width.
"""

import mmap
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

_RECORD_BYTES = 80
_HEADER = b"HEADER RECORD*******"
_VERSION_5_LIMITS = {"name": 8, "label": 40, "cell": 200}  # bytes
_TAG_BYTES = list(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ_")


def read_version(path: Path) -> int:
    """Return 5 or 8. Raise `OSError` if the file is truncated, or has more members than the one that can be read."""
    if not (size := path.stat().st_size) or size % _RECORD_BYTES:  # the format stores no row count to check
        raise OSError("it is cut off")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content.find(_HEADER + b"MEMB") != content.rfind(_HEADER + b"MEMB"):
            raise OSError("it holds several datasets, and each needs a transport file of its own")
        return 8 if content.find(_HEADER + b"LIBV8", 0, _RECORD_BYTES) == 0 else 5


def fits_version_5(frame: pl.DataFrame, member_name: str, labels: list[str | None]) -> bool:
    """Return whether version 5 stores every name, label and cell without truncation."""
    lengths = {
        "name": [len(name.encode()) for name in [member_name, *frame.columns]],
        "label": [len(label.encode()) for label in labels if label],
        "cell": [int(column.str.len_bytes().to_numpy().max(initial=0)) for column in frame.select(pl.col(pl.String))],
    }
    return all(max(lengths[part], default=0) <= limit for part, limit in _VERSION_5_LIMITS.items())


def read_tags(path: Path, widths: Mapping[str, int], row_count: int, numeric_names: list[str]) -> dict[str, pl.Series]:
    """Return the special missing values, `.A` to `.Z` and `._`, of each numeric column that has any."""
    tags = {}
    for name, cells in _map_cells(path, widths, row_count, writable=False).items():
        # A special missing value is its letter, followed by zero bytes.
        if name in numeric_names and (is_tag := np.isin(cells[:, 0], _TAG_BYTES) & ~cells[:, 1:].any(axis=1)).any():
            tag_bytes = zip(cells[:, 0].tolist(), is_tag.tolist(), strict=True)
            tags[name] = pl.Series(name, [f".{chr(byte)}" if is_set else None for byte, is_set in tag_bytes])
    return tags


def write_tags(path: Path, widths: Mapping[str, int], row_count: int, tags: Mapping[str, pl.Series]) -> None:
    """Replace ordinary missing values in the file by `tags`, which are null in every other row."""
    columns = _map_cells(path, widths, row_count, writable=True)
    for name, column_tags in tags.items():
        letters = [ord(tag[1].upper()) for tag in column_tags.drop_nulls()]
        columns[name][column_tags.is_not_null().to_numpy(), 0] = letters


def _map_cells(
    path: Path, widths: Mapping[str, int], row_count: int, *, writable: bool
) -> dict[str, NDArray[np.uint8]]:
    """Return each column's bytes, as a view of the file with shape (`row_count`, width)."""
    if not row_count:
        return {}
    with path.open("rb") as file:
        while (record := file.read(_RECORD_BYTES)) and not record.startswith(_HEADER + b"OBS"):
            pass
        offset = file.tell()
    rows = np.memmap(path, np.uint8, "r+" if writable else "r", offset, (row_count, sum(widths.values())))
    ends = np.cumsum(list(widths.values()))
    return {name: rows[:, end - width : end] for (name, width), end in zip(widths.items(), ends, strict=True)}
