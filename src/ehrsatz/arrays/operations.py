"""Array helpers and Numba decorators."""

import math
import zlib
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

Array = NDArray[Any]
# Numba compiles a separate specialization for each integer type, so kernels cast their integer arguments to one.
to_int64: Callable[[Any], int] = np.int64  # type: ignore[assignment]
_KERNEL_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def compiled[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    """JIT-compile `function` with Numba, and cache the result on disk."""
    # Numba invalidates its cache when the function's own file changes, but not when a callee's file does.
    function.__qualname__ += f"_{_hash_kernel_sources(Path(function.__code__.co_filename).parent)}"
    try:
        return cast(Function, numba.njit(cache=True, nogil=True, **options)(function))
    except RuntimeError:  # neither the source directory nor the home directory is writable
        return cast(Function, numba.njit(nogil=True, **options)(function))


def compiled_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile an entry point that allocates no array. Reference counting is off: it would dominate the time."""
    return compiled(function, **_KERNEL_OPTIONS)


def compiled_step[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` only as an inlined part of kernels. A wrapper for Python would take as long to compile."""
    return register_jitable(forceinline=True, fastmath=False, **_KERNEL_OPTIONS)(function)


def compiled_loop[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile like `compiled_step`, but without forced inlining, and with fast-math flags so that loops vectorize."""
    fastmath_flags = {"reassoc", "contract", "arcp", "nsz", "nnan"}
    return register_jitable(fastmath=fastmath_flags, **_KERNEL_OPTIONS)(function)


def make_struct_dtype(**fields: Any) -> np.dtype[Any]:
    """Build an aligned structured dtype. Compiled code reads its fields as attributes."""
    return np.dtype(list(fields.items()), align=True)


@cache
def _hash_kernel_sources(directory: Path) -> int:
    return zlib.crc32(
        b"".join(file.read_bytes() for file in sorted(directory.glob("*.py")) if b"@compiled" in file.read_bytes())
    )


def compute_offsets(sizes: Any) -> Array:
    """Return the start offset of each of several concatenated segments, followed by their total size."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)]).astype(np.int64)


def concatenate_ranges(starts: Array, sizes: Array) -> Array:
    """Concatenate `range(start, start + size)` for each pair of `starts` and `sizes`."""
    range_offsets = compute_offsets(sizes)
    indices: Array = np.repeat(starts - range_offsets[:-1], sizes) + np.arange(range_offsets[-1])
    return indices


def iterate_groups(labels: Array) -> Iterator[tuple[int, Array]]:
    """Yield each non-negative label with its indices in ascending order."""
    order = np.argsort(labels, kind="stable")
    for indices in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        if len(indices) and labels[indices[0]] >= 0:
            yield int(labels[indices[0]]), indices


def find_run_starts(*keys: Array) -> Array:
    """Return a mask that is true at index 0 and wherever any of `keys` differs from its previous element."""
    is_start = np.ones(len(keys[0]), bool)
    is_start[1:] = np.any([key[1:] != key[:-1] for key in keys], axis=0)
    return is_start


def find_round_number(low: float, high: float, near: float) -> float:
    """Return the integer in [`low`, `high`] that ends in the most zeros, or else in a five; `near` breaks ties."""
    for power in range(math.ceil(math.log10(max(abs(low), abs(high), 1))), -1, -1):
        for unit in (5.0 * 10**power, 1.0 * 10**power):
            first, last = math.ceil(low / unit), math.floor(high / unit)
            if first <= last:
                return float(min(max(round(near / unit), first), last) * unit)
    return near
