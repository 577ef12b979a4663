"""Reads nested Python lists, records and sequences of arrays."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jragged._array import Ragged, Values, wrap
from jragged._array.validity import require_valid
from jragged._core import dtypes, narrowing, optional, placement, sources
from jragged._interop import arrow, transfer

_MAX_DEPTH = 32
_LISTS = (list, tuple, range)
_NUMBERS = (*placement.SCALARS, np.generic)


def _offsets(rows: Sequence[Any]) -> np.ndarray:
    offsets = np.zeros(len(rows) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, rows), np.int64, len(rows)), out=offsets[1:])
    dtypes.static_int("asarray", "the number of items", offsets[-1])
    return dtypes.private_copy("asarray", offsets, np.int32)


def _is_array(kind: type) -> bool:
    return issubclass(kind, (np.ndarray, jax.core.Tracer, jax.Array))


def _from_foreign(item: Any, dtype: Any) -> Any:
    """Another library's array as one of NumPy or JAX, or as a `Ragged` or a list of records if it holds those."""
    is_nested_series = optional.is_instance(item, "polars", "Series") and item.dtype.is_nested()
    if not is_nested_series and not optional.is_instance(item, "pyarrow", "Array", "ChunkedArray"):
        return sources.as_array("asarray", item)
    tree = arrow.read("asarray", item, None, as_rows=False)
    if isinstance(tree, dict):
        return item.to_list() if is_nested_series else item.to_pylist()
    return transfer.place("asarray", tree, dtype, None, None) if isinstance(tree, Ragged) else tree


def _refuse(kinds: set[type], depth: int) -> Exception:
    names = ", ".join(sorted(kind.__name__ for kind in kinds))
    if any(issubclass(kind, (str, bytes)) for kind in kinds):
        return TypeError(
            "jragged.asarray: found strings, but only numbers and booleans can be stored. Encode them first."
        )
    if type(None) in kinds:
        return TypeError(
            "jragged.asarray: found None. Use [] for a missing row, and NaN or a number for a missing item."
        )
    if all(issubclass(kind, (*_LISTS, *_NUMBERS, dict, Ragged)) or _is_array(kind) for kind in kinds):
        return ValueError(f"jragged.asarray: mixed depths: axis {depth} holds {names}. Nest every row equally deep.")
    return TypeError(
        f"jragged.asarray: axis {depth} holds {names}, but only lists, arrays, dicts and numbers are read."
    )


def _scalars(items: Sequence[Any], kinds: set[type], dtype: Any) -> Any:
    if placement.is_traced(items if kinds - set(placement.SCALARS) else ()):
        return jnp.asarray(items, dtype)
    array = np.array(items) if items else np.zeros(0, dtype or float)
    if array.dtype.kind in "Of" and items and all(issubclass(kind, (int, np.integer)) for kind in kinds):
        # NumPy gave up on integers this large, or mixed signed and unsigned ones into floats.
        target = dtypes.canonical(dtype or int)
        dtypes.require_fit("asarray", np.array([int(item) for item in items], object), target)
        array = np.array(items, target)
    elif array.dtype == object:
        array = array.astype(complex if complex in kinds else float)
    return dtypes.private_copy("asarray", array, dtype)


def _reader(rows: Sequence[np.ndarray], offsets: np.ndarray) -> narrowing.Read:
    """Reads a run of the items of `rows`, without joining them all."""

    def read(start: int, stop: int) -> np.ndarray:
        first, last = np.searchsorted(offsets, np.array([start, stop - 1], offsets.dtype), side="right") - 1
        pieces = list(rows[first : last + 1])
        pieces[-1] = pieces[-1][: stop - offsets[last]]
        pieces[0] = pieces[0][start - offsets[first] :]
        return np.concatenate(pieces)

    return read


def _join(rows: Sequence[Any], dtype: Any, depth: int) -> Any:
    """Arrays end to end. Empty ones have no say in the dtype or the item shape, unless all are empty."""
    filled = [row for row in rows if len(row)] or [max(rows, key=lambda row: (hasattr(row, "dtype"), np.ndim(row)))]
    has_dtype = hasattr(filled[0], "dtype")
    if set(map(type, filled)) != {np.ndarray}:
        if any(isinstance(row, jax.Array) and not _is_on_host(row) for row in filled):
            with jax.numpy_dtype_promotion("standard"):
                arrays = placement.place("asarray", [dtypes.as_operand("asarray", row) for row in filled])
                _require_item_shape(arrays, depth)
                return jnp.concatenate(arrays, dtype=dtype)
        filled = [np.asarray(dtypes.as_operand("asarray", row)) for row in filled]
    found = {row.dtype for row in filled}
    for one in found:
        dtypes.require_numeric("asarray", one)
    is_asked = dtype is not None
    if not is_asked:
        with jax.numpy_dtype_promotion("standard"):
            native = [dtypes.canonical(one.newbyteorder("=")) for one in found]
            dtype = dtypes.canonical(jnp.result_type(*native) if len(filled[0]) or has_dtype else float)
    out = dtypes.aligned_empty((sum(map(len, filled)), *filled[0].shape[1:]), dtype)
    _require_item_shape(filled, depth)
    for row in filled:
        dtypes.require_fit("asarray", row, dtype)
    is_narrowed = not is_asked and any(dtypes.is_narrowed(one, dtype) for one in found)
    with narrowing.refusing_overflow("asarray", is_narrowed):
        np.concatenate(filled, out=out, casting="unsafe")
    if is_narrowed:
        narrowing.require_kept("asarray", _reader(filled, _offsets(filled)), out)
    return out


def _join_alike(rows: Sequence[np.ndarray], dtype: Any) -> Ragged | None:
    """The usual case, NumPy rows of one dtype, in as few Python steps a row as can be. Anything else gives None."""
    own = rows[0].dtype
    if own.kind not in "biufc" or not own.isnative:
        return None
    is_narrowed = dtype is None and dtypes.is_narrowed(own, dtypes.canonical(own))
    with narrowing.refusing_overflow("asarray", is_narrowed):
        x = _join_in_steps(rows, dtypes.canonical(dtype or own))
    if x is not None and is_narrowed:
        narrowing.require_kept("asarray", _reader(rows, np.asarray(x.offsets)), x.values)
    return x


def _join_in_steps(rows: Sequence[np.ndarray], dtype: np.dtype) -> Ragged | None:
    own = rows[0].dtype
    try:
        offsets = _offsets(rows)
        out = dtypes.aligned_empty((int(offsets[-1]), *rows[0].shape[1:]), dtype)
        if out.dtype == own:
            return wrap(np.concatenate(rows, out=out, casting="no"), offsets)
        # A few rows at a time, so that the range check and the cast both read from the cache.
        step = max(1, len(rows) * 2**15 // max(out.size, 1))
        for first in range(0, len(rows), step):
            joined = np.concatenate(rows[first : first + step], dtype=own, casting="no")
            if joined.shape[1:] != out.shape[1:]:
                return None
            dtypes.require_fit("asarray", joined, out.dtype)
            out[offsets[first] : offsets[first] + len(joined)] = joined
    except (TypeError, ValueError):
        return None
    return wrap(out, offsets)


def _is_on_host(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer) and all(device.platform == "cpu" for device in array.devices())


def _require_item_shape(rows: Sequence[Any], depth: int) -> None:
    shapes = {row.shape[1:] for row in rows}
    if len(shapes) > 1:
        raise ValueError(
            f"jragged.asarray: the axes after axis {depth + 1} are dense, but differ in shape: {sorted(shapes)[:4]}. "
            "Pass a larger ragged_rank= to make more axes ragged."
        )


def _dense(items: Sequence[Any], dtype: Any, depth: int) -> Any:
    """Lists or arrays of one shape as one array."""
    values = _read(items, dtype, None, depth, set())
    shape = [len(items)]
    while isinstance(values, Ragged):
        lengths = np.diff(values.offsets)
        if (lengths != lengths[:1]).any():
            raise ValueError(
                f"jragged.asarray: ragged_rank makes axis {depth + len(shape)} dense, but its lengths run from "
                f"{lengths.min()} to {lengths.max()}. Pass a larger ragged_rank."
            )
        shape.append(int(lengths.max(initial=0)))
        values = values.values
    return jax.tree.map(lambda array: array.reshape(*shape, *array.shape[1:]), values)


def _read(items: Sequence[Any], dtype: Any, rank: int | None, depth: int, seen: set[int]) -> Values:
    """`items`, all the entries of axis `depth`, as values with `rank` ragged axes, or as many as they have."""
    kinds = set(map(type, items))
    if foreign := set(filter(sources.is_foreign, kinds)):
        items = [_from_foreign(item, dtype) if type(item) in foreign else item for item in items]
        kinds = set(map(type, items))
    if depth > _MAX_DEPTH:
        raise ValueError(f"jragged.asarray: the lists are nested more than {_MAX_DEPTH} deep. Flatten them first.")
    if not items and rank:
        return wrap(_read(items, dtype, rank - 1, depth + 1, seen), _offsets(items))
    if kinds == {dict} and not rank:
        names = items[0].keys()
        if not names or any(item.keys() != names for item in items) or not all(isinstance(n, str) for n in names):
            raise ValueError("jragged.asarray: every record must have the same one or more fields, with str names.")
        _require_acyclic(items, seen)
        fields = {}
        for name in sorted(names):
            with narrowing.in_column(name):
                fields[name] = _read([item[name] for item in items], dtype, None, depth + 1, set(seen))
        return fields
    if kinds == {np.ndarray} and rank in (None, 1) and (joined := _join_alike(items, dtype)) is not None:
        return joined
    arrays = {kind for kind in kinds if _is_array(kind)}
    lists = {kind for kind in kinds if issubclass(kind, (*_LISTS, Ragged))}
    axes = {item.ndim > 0 for item in items if type(item) in arrays} if arrays else set()
    if not lists and True not in axes and all(issubclass(kind, _NUMBERS) for kind in kinds - arrays):
        if rank:
            raise ValueError(
                f"jragged.asarray: found numbers along axis {depth}, where rows should be. "
                "Wrap them in another list, or lower ragged_rank."
            )
        return _scalars(items, kinds, dtype)
    if Ragged in kinds:
        require_valid("asarray", *items)
    if kinds != arrays | lists or False in axes:
        raise _refuse(kinds, depth)
    if rank == 0:
        return _dense(items, dtype, depth)
    if arrays and rank in (None, 1) and Ragged not in kinds and not _holds_objects(items):
        return wrap(_join(items, dtype, depth), _offsets(items))
    _require_acyclic(items, seen)
    offsets = _offsets(items)
    inner = list(itertools.chain.from_iterable(items))
    return wrap(_read(inner, dtype, rank and rank - 1, depth + 1, seen), offsets)


def _holds_objects(rows: Sequence[Any]) -> bool:
    first = next((row for row in rows if len(row)), None)
    return getattr(first, "dtype", None) == np.dtype(object)


def _require_acyclic(items: Sequence[Any], seen: set[int]) -> None:
    """Refuse a container that was met further out. In a regular nest, each lies at one depth only."""
    ids = {id(item) for item in items if isinstance(item, (list, dict)) and item}
    if ids & seen:
        raise ValueError(
            "jragged.asarray: a list contains itself, or appears at two depths. Nest every row equally deep."
        )
    seen |= ids


def from_sequence(rows: Sequence[Any], dtype: Any, ragged_rank: int | None) -> Ragged:
    """A `Ragged` whose host leaves are aligned arrays that nobody else holds."""
    if dtype is not None:
        dtypes.require_numeric("asarray", dtype)
    values = _read(rows, dtype, ragged_rank if ragged_rank or rows else 1, 0, {id(rows)})
    if not isinstance(values, Ragged):
        found = "dicts; put each row's records in a list, or use jragged.zip" if isinstance(values, dict) else "numbers"
        raise ValueError(f"jragged.asarray: expected a sequence of rows, as in [[1, 2], [3]], but found {found}.")
    return values


def committed_inputs(rows: Sequence[Any]) -> list[jax.Array]:
    """The JAX arrays among the rows, at any depth of lists."""
    found: list[jax.Array] = []
    while rows and (kinds := set(map(type, rows))) != {np.ndarray} and not kinds <= set(placement.SCALARS):
        found += [
            row.offsets if isinstance(row, Ragged) else row for row in rows if isinstance(row, (jax.Array, Ragged))
        ]
        inner = (row.values() if isinstance(row, dict) else row for row in rows if isinstance(row, (*_LISTS, dict)))
        rows = list(itertools.chain.from_iterable(inner))
    return found
