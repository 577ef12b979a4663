"""`save` and `load`: whole files."""

from __future__ import annotations

import errno
import functools
import math
import os
import re
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jragged._core import dtypes, optional, placement
from jragged._core.placement import Device
from jragged._files import format
from jragged._files.replacing import replacing
from jragged._ops import host

Path = str | os.PathLike[str]

# Small enough that the checksum finds the bytes just read in the cache.
_CHUNK = 2**19


def save(path: Path, tree: Any, /) -> None:
    """Write a `Ragged`, an array, or nested dicts of them to a safetensors file, without their spare slots.

    The new file takes the place of an old one in one step, so a crash or a full disk leaves the old one whole.

    Args:
        path: The file's name, by custom ending in `.safetensors`.
        tree: What to store. Keys must be `str`.

    Examples:
        >>> jrg.save("train.safetensors", {"tokens": jrg.asarray([[5, 6], [7]]), "label": jnp.array([0, 1])})
        >>> jrg.load("train.safetensors")["tokens"].tolist()
        [[5, 6], [7]]
    """
    op = "save"
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"jragged.{op}: the path comes first, as in save(path, tree), but got {type(path).__name__}.")
    safetensors = optional.require(op, "safetensors", "files")
    format.require_storable(op, tree)
    tensors, metadata = format.encode(op, host.fetch(op, tree))
    with replacing(op, os.path.realpath(path)) as draft:
        try:
            optional.require(op, "safetensors.numpy", "files").save_file(tensors, draft, metadata)
        except safetensors.SafetensorError as error:
            code = re.search(r"(?:os error|Os \{ code:) (\d+)", str(error))
            message = f"jragged.{op}: nothing was changed, because the write failed: {error}"
            # Windows has its own numbers, which only the last argument takes. Other systems ignore that one.
            number = int(code[1]) if code else None
            raise OSError(number or errno.EIO, message, os.fspath(path), number) from None


def _read(op: str, path: str, file: Any, tensor: format.Tensor) -> np.ndarray:
    array = dtypes.aligned_empty(tensor.shape, tensor.dtype)
    data, checksum, done = memoryview(format.as_bytes(array)), format.hasher(op), 0  # type: ignore[arg-type]
    file.seek(tensor.start)
    while done < len(data):
        count = file.readinto(data[done : done + _CHUNK])
        if not count:
            raise format.damaged(op, path, "it was truncated while being read")
        checksum.update(data[done : done + count])
        done += count
    format.require_checksum(op, path, tensor, checksum)
    return array


def _restacked(op: str, layout: Any, rows: Any) -> Any:
    if not getattr(layout, "stack", ()):
        return rows
    count = math.prod(layout.stack)
    bounds = np.arange(count + 1) * (rows.nrows // count)

    def stacked(*leaves: np.ndarray) -> np.ndarray:
        return np.stack(leaves).reshape(*layout.stack, *leaves[0].shape)

    return jax.tree.map(stacked, *host.cut(op, rows, bounds, range(count)).values())


def _require_addressable(op: str, layout: Any) -> None:
    for leaf in format.leaves(layout):
        if isinstance(leaf, format.Rows):
            if (count := format.slots(leaf.values)) >= dtypes.MAX_SLOTS:
                raise OverflowError(
                    f"jragged.{op}: {count} items are too many for one Ragged. Use jragged.open_memmap."
                )
            _require_addressable(op, leaf.values)


def load(path: Path, /, *, device: Device | None = None, dtype: DTypeLike | None = None) -> Any:
    """Read a file that `save` wrote, and verify every byte of it. A damaged file raises `ValueError`.

    Capacities are exact. Unless x64 is on, 64-bit arrays are narrowed as everywhere in JAX. Integers that do not
    fit raise `OverflowError`, and floats that float32 would destroy, such as timestamps, raise `ValueError`.

    Args:
        path: The file's name.
        device: Where to put the arrays, by default on JAX's default device.
        dtype: The dtype for all arrays of floats, whatever they lose by it. Others keep theirs.

    Examples:
        >>> jrg.save("x.safetensors", jrg.asarray([[1, 2], [], [3]], dtype=jnp.bfloat16, capacity=8))
        >>> x = jrg.load("x.safetensors")
        >>> x.dtype.name, x.capacity
        ('bfloat16', 3)
    """
    op, path = "load", os.fspath(path)
    if device is not None:
        placement.require_device(op, device)
    with open(path, "rb") as file:
        layout, _ = format.read_layout(op, path, file)
        _require_addressable(op, layout)
        for leaf in format.leaves(layout):
            if device is not None and isinstance(leaf, format.Rows):
                placement.require_whole_rows(op, device, len(leaf.stack))
        tree = format.build(op, path, layout, functools.partial(_read, op, path, file))
    for x, _ in host.ragged_axes(tree):
        if (x.offsets[1:] < x.offsets[:-1]).any():
            raise format.damaged(op, path, "some offsets decrease")
    return host.put(op, jax.tree.map(functools.partial(_restacked, op), layout, tree), device, dtypes.optional(dtype))
