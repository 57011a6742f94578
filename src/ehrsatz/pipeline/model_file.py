"""The container of a model: one safetensors file with a versioned JSON header. Opening it runs no code."""

import io
import json
import os
import zlib
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import safetensors
import safetensors.numpy

from ehrsatz.arrays import Array
from ehrsatz.core.messages import InputError, Problem
from ehrsatz.io import write_atomically
from ehrsatz.io.reading import PathName
from ehrsatz.models import MODELS
from ehrsatz.pipeline.migrations import FORMAT_VERSION, Arrays, Json, upgrade_model

_HEADER_KEY = "ehrsatz"


def write_model_file(path: PathName, header: Json, groups: dict[str, Arrays], *, force: bool) -> None:
    """Write `header` and the arrays of each of `groups` to a file that only its owner can read."""
    arrays = {
        f"{prefix}/{name}": np.array(array, order="C")
        for prefix, group in groups.items()
        for name, array in group.items()
    }
    header = {"format": FORMAT_VERSION} | header
    header["checksum"] = _compute_checksum(header, arrays)
    with write_atomically(Path(path), force=force) as file, open(file, "wb", opener=_open_for_owner) as stream:
        stream.write(safetensors.numpy.save(arrays, {_HEADER_KEY: json.dumps(header, separators=(",", ":"))}))


def read_model_file[Model](path: PathName, build_model: Callable[[Json, dict[str, Arrays]], Model]) -> Model:
    """Return `build_model(header, groups)` for a file of any released format. Raise `InputError` if it is corrupt."""
    if not Path(path).is_file():
        raise InputError(Problem(f"there is no model file at {path}", "Give the file that `ehrsatz fit` wrote"))
    corruption = Problem(f"{path} is not an ehrsatz model, or is cut off or damaged", "Copy it again, or fit a new one")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})[_HEADER_KEY])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header["format"] > FORMAT_VERSION:
            cause = f"{path} has format {header['format']}, and this ehrsatz reads up to {FORMAT_VERSION}"
            raise InputError(Problem(cause, "Upgrade ehrsatz"))
        if header.pop("checksum") != _compute_checksum(header, arrays):
            raise InputError(corruption)
        upgrade_model(header, arrays)
        if (name := header["metadata"]["model"]) not in MODELS:
            cause = f"{path} is a model of the kind {name!r}, which this ehrsatz does not have"
            raise InputError(
                Problem(cause, "Open it with the ehrsatz that fitted it, or first add your own model to `MODELS`")
            )
        groups: dict[str, Arrays] = defaultdict(dict)
        for key, array in arrays.items():
            prefix, _, array_name = key.partition("/")
            groups[prefix][array_name] = array
        return build_model(header, groups)
    except InputError:
        raise
    except OSError as error:
        raise InputError(Problem(f"cannot read {path}: {error}", "Check its permissions")) from None
    except safetensors.SafetensorError, KeyError, TypeError, ValueError:
        raise InputError(corruption) from None


def serialize_table(rows: pl.DataFrame) -> Array:
    """Parquet stores every column type and, unlike Arrow IPC, no buffer that also held other rows."""
    file = io.BytesIO()
    rows.write_parquet(file)
    return np.frombuffer(file.getvalue(), np.uint8)


def deserialize_table(array: Array) -> pl.DataFrame:
    return pl.read_parquet(io.BytesIO(array.tobytes()))


def _compute_checksum(header: dict[str, Any], arrays: dict[str, Array]) -> int:
    checksum = zlib.crc32(json.dumps(header).encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].tobytes(), checksum)
    return checksum


def _open_for_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
