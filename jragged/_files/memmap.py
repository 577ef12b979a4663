"""`open_memmap`: rows of a file, read when they are asked for."""

from __future__ import annotations

import functools
import math
import mmap
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jragged._array import is_ragged
from jragged._array.structure import map_fields
from jragged._core import dtypes
from jragged._files import format
from jragged._files.whole import Path
from jragged._ops import host

_OP = "open_memmap"


def _longest(layout: Any) -> Iterator[int]:
    for leaf in format.leaves(layout):
        if isinstance(leaf, format.Rows):
            yield leaf.longest
            yield from _longest(leaf.values)


def _choose(tree: Any, names: str | list[str]) -> Any:
    columns = list(tree) if isinstance(tree, dict) else []
    for name in [names] if isinstance(names, str) else names:
        if name not in columns:
            raise KeyError(f"jragged.{_OP}: there is no column {name!r}; the columns are {columns}.")
    return tree[names] if isinstance(names, str) else {name: tree[name] for name in names}


class MappedFile:
    """The rows of a file, or of some of its columns. `open_memmap` describes it."""

    def __init__(
        self,
        path: str,
        mapped: mmap.mmap,
        checksum: str,
        floats: np.dtype | None,
        layout: Any,
        tree: Any,
        chosen: tuple[Any, ...] = (),
    ) -> None:
        self._path = path
        self._mapped = mapped
        self._checksum = checksum
        self._floats = floats
        self._layout = layout
        self._tree = tree
        self._chosen = chosen

    @functools.cached_property
    def _nrows(self) -> int:
        return host.row_count(_OP, contents(self)[0])

    def __len__(self) -> int:
        return self._nrows

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str) or (isinstance(index, list) and index and isinstance(index[0], str)):
            layout, tree = _choose(self._layout, index), _choose(self._tree, index)
            chosen = (*self._chosen, index[:])
            return MappedFile(self._path, self._mapped, self._checksum, self._floats, layout, tree, chosen)
        require_whole(self)
        rows = self._rows(index)
        taken = host.take_ranges(_OP, self._tree, rows.ravel(), rows.ravel() + 1)
        if rows.ndim:
            return host.put(_OP, taken, None, self._floats)
        return map_fields(lambda field: field.values if is_ragged(field) else field[0], taken)

    def _rows(self, index: Any) -> np.ndarray:
        count = len(self)
        if isinstance(index, slice):
            return np.arange(*index.indices(count))
        if type(index) is int and not -count <= index < count:
            raise IndexError(f"jragged.{_OP}: index {index} is out of range for {count} rows.")
        rows = np.asarray(None if isinstance(index, tuple) else dtypes.as_operand(_OP, index))
        if rows.dtype == bool and rows.shape == (count,):
            return np.flatnonzero(rows)
        if rows.ndim > 1 or (rows.dtype.kind not in "iu" and rows.size):
            raise TypeError(
                f"jragged.{_OP}: index with an int, a slice, a vector of ints, one bool a row or column names, "
                f"not with {index!r}. Select inside rows after reading them."
            )
        for extreme in (int(rows.min()), int(rows.max())) if rows.size else ():
            if not -count <= extreme < count:
                raise IndexError(f"jragged.{_OP}: index {extreme} is out of range for {count} rows.")
        return np.asarray(rows.astype(np.int64) % max(count, 1))

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self._path, self._checksum, self._chosen, self._floats)

    def __repr__(self) -> str:
        # Loaders such as Grain compare this text to see that a checkpoint belongs to the source.
        return f"jragged.open_memmap({self._path!r})" + "".join(f"[{names!r}]" for names in self._chosen)


def require_whole(file: MappedFile) -> None:
    """Refuse a file that has shrunk since it was mapped. Reading what is gone would give zeros, or kill the process."""
    if (size := file._mapped.size()) < len(file._mapped):
        raise format.damaged(_OP, file._path, f"it was truncated from {len(file._mapped)} bytes to {size} while open")


def floats_of(file: MappedFile) -> np.dtype | None:
    """The `dtype` that the file was opened with."""
    return file._floats


def contents(file: MappedFile) -> tuple[Any, list[int]]:
    """The host tree over the mapped bytes, and what `host.longest` would find by reading all its offsets."""
    if any(getattr(leaf, "stack", ()) for leaf in format.leaves(file._layout)):
        raise ValueError(f"jragged.{_OP}: {file._path!r} holds a stack. Use jragged.load, or choose other columns.")
    require_whole(file)
    return file._tree, list(_longest(file._layout))


def _reopen(path: str, checksum: str, chosen: tuple[Any, ...], floats: np.dtype | None = None) -> MappedFile:
    file = open_memmap(path, dtype=floats)
    if file._checksum != checksum:
        raise ValueError(f"jragged.{_OP}: {path!r} has changed since it was opened and pickled. Open it again.")
    return functools.reduce(MappedFile.__getitem__, chosen, file)


def _absolute(path: Path) -> str:
    """The name of `path` from any working folder. It keeps symbolic links, unless a `..` follows one."""
    plain, real = os.path.abspath(path), os.path.realpath(path)
    return plain if os.path.realpath(plain) == real else real


def open_memmap(path: Path, /, *, verify: bool = False, dtype: DTypeLike | None = None) -> MappedFile:
    """Open a file that `save` wrote without reading its rows. It may be larger than memory.

    The result has a `len`, can be pickled, and can be passed to `batches` or to a loader such as Grain.

    - `file[a:b:c]`, `file[indices]` and `file[mask]` read those rows of every column, as `load` would give them.
    - `file[i]` reads one row into NumPy arrays, in the file's dtypes, so a worker process touches no device.
    - `file["name"]` and `file[["a", "b"]]` choose columns and read nothing.

    The header, and the offsets of the rows that are read, are checked.

    Args:
        path: The file's name.
        verify: Read the whole file once now, and raise `ValueError` if any array's checksum does not match.
        dtype: As for `load`. It applies to the rows that indexing puts on a device, and to `batches`.

    Examples:
        >>> jrg.save("train.safetensors", {"tokens": jrg.asarray([[5, 6], [], [7]]), "label": jnp.array([0, 1, 1])})
        >>> file = jrg.open_memmap("train.safetensors")
        >>> len(file), file[0]["tokens"].tolist(), file["tokens"][[2, 0]].tolist()
        (3, [5, 6], [[7], [5, 6]])
    """
    path = _absolute(path)
    with open(path, "rb") as file:
        layout, checksum = format.read_layout(_OP, path, file)
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def view(tensor: format.Tensor) -> np.ndarray:
        array = np.frombuffer(mapped, tensor.dtype, math.prod(tensor.shape), tensor.start)
        if verify:
            format.require_checksum(_OP, path, tensor, format.hasher(_OP, format.as_bytes(array)))
        return array.reshape(tensor.shape)

    return MappedFile(path, mapped, checksum, dtypes.optional(dtype), layout, format.build(_OP, path, layout, view))
