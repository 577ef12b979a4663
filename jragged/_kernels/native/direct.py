"""Calls the C++ library on NumPy arrays, with no program of XLA's around it."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jragged._core.kernel_sets import Call
from jragged._kernels.native import library

# In the order of `Type` in call.h.
_TYPES = (
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "",
    "",
    "float32",
    "float64",
)
_CODES = {np.dtype(name): code for code, name in enumerate(_TYPES) if name}
_ARRAY = struct.Struct("Piqq3q")
_BYTES_A_THREAD, _CORES = 2**21, os.cpu_count() or 1  # Each call starts its own threads.


def _described(array: np.ndarray) -> bytes:
    rows, *item = array.shape
    return _ARRAY.pack(array.ctypes.data, _CODES[array.dtype], rows, math.prod(item), *(*item, 1, 1, 1)[:3])


def _attribute(name: str, value: Any) -> bytes:
    if isinstance(value, str):
        return f"s{name}\0{value}\0".encode()
    if isinstance(value, float):
        return f"d{name}\0".encode() + struct.pack("d", value)
    return f"i{name}\0".encode() + struct.pack("q", value) if isinstance(value, int) else b""


def _run(call: Call, *operands: Any, shapes: Sequence[tuple[int, ...]], **params: Any) -> list[np.ndarray] | None:
    """The results, or None if the kernel fails or an array is empty."""
    results = [np.empty(shape, result.dtype) for shape, result in zip(shapes, call.results, strict=True)]
    arrays = [*map(np.ascontiguousarray, operands), *map(np.atleast_1d, results)]
    loaded = library.load()
    if loaded is None or not all(array.size for array in arrays):
        return None
    attributes = b"".join(map(_attribute, ["kernel", *params], [call.kernel, *params.values()]))
    threads = min(1 + sum(array.nbytes for array in arrays) // _BYTES_A_THREAD, _CORES)
    return (
        results if loaded.jragged_run(attributes, b"".join(map(_described, arrays)), len(operands), threads) else None
    )


def kernel(call: Call) -> Callable[..., list[np.ndarray] | None]:
    """The kernel as a function of NumPy arrays, its results' `shapes` and its parameters."""
    return functools.partial(_run, call)


@contextlib.contextmanager
def flushing_subnormals() -> Iterator[None]:
    """Make this thread treat subnormal numbers as zero, as XLA's threads do."""
    loaded = library.load()
    before = loaded and loaded.jragged_flush_subnormals(1)
    try:
        yield
    finally:
        if loaded:
            loaded.jragged_flush_subnormals(before)
