"""Rows in NumPy arrays: what files, batches, shards and other libraries are cut from.

A host tree is a pytree of arrays and `Ragged` whose leaves are NumPy arrays. Its offsets may be int64, and may come
from a damaged file. Its *ragged axes* are counted depth first, in the order of `ragged_axes`.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jragged._array.ragged import Ragged, Values, is_ragged, slot_count, stack_ndim, wrap
from jragged._array.structure import map_fields
from jragged._array.validity import mark_valid, require_valid_to_leave
from jragged._checks import checks
from jragged._core import dtypes, narrowing
from jragged._core.placement import Device
from jragged._ops.building.buffers import adopt

# From this many elements a row, copying each row as a slice beats building an index.
_LONG_ROW = 256


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Keys:
    """PRNG keys, for which NumPy has no dtype."""

    data: Any
    impl: Any = dataclasses.field(metadata={"static": True})


def fetch(op: str, tree: Any, *, keys: bool = False, is_checked: bool = False) -> Any:
    """`tree` as a host tree. Arrays on a CPU are not copied. With `keys`, PRNG keys are kept for `with_keys`.

    All its offsets are read, and refused if damaged, unless the caller has seen to that and passes `is_checked`.
    """

    def one(leaf: Any) -> Any:
        if isinstance(leaf, jax.core.Tracer):
            raise checks.TracedSizeError(
                f"jragged.{op}: works on the host, but its input is being traced. Call it outside jit, vmap and grad."
            )
        if isinstance(leaf, jax.Array):
            if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                if keys:
                    return _Keys(one(jax.random.key_data(leaf)), jax.random.key_impl(leaf))
                raise TypeError(
                    f"jragged.{op}: found PRNG keys. Pass jax.random.key_data(keys), or for rows of keys, "
                    "x.with_values(jax.random.key_data(x.values))."
                )
            if not (leaf.is_fully_addressable or leaf.is_fully_replicated):
                raise ValueError(f"jragged.{op}: part of the input is in other processes. Use jragged.unshard first.")
        leaf = dtypes.as_operand(op, leaf)
        array = np.asarray(jax.device_get(leaf) if isinstance(leaf, jax.Array) else leaf)
        dtypes.require_numeric(op, array.dtype)
        return array

    if not is_checked:
        require_valid_to_leave(op, tree)
    return jax.tree.map(one, tree)


def with_keys(tree: Any) -> Any:
    """`tree`, which is back on a device, with the PRNG keys that `fetch` found as keys again."""
    return jax.tree.map(
        lambda part: jax.random.wrap_key_data(part.data, impl=part.impl) if isinstance(part, _Keys) else part,
        tree,
        is_leaf=lambda part: isinstance(part, _Keys),
    )


def fields(tree: Any) -> list[Any]:
    """The outermost arrays and `Ragged` of `tree`."""
    return jax.tree.leaves(tree, is_leaf=is_ragged)


def ragged_axes(tree: Any, depth: int = 0) -> Iterator[tuple[Ragged, int]]:
    """Each `Ragged` in `tree`, before those inside it, with the number of ragged axes further out."""
    for field in filter(is_ragged, fields(tree)):
        yield field, depth
        yield from ragged_axes(field.values, depth + 1)


def require_plain(op: str, tree: Any) -> None:
    """Refuse stacks."""
    for field in fields(tree):
        if is_ragged(field) and stack_ndim(field):
            raise ValueError(
                f"jragged.{op}: shape {field.shape} is a stack. Use jragged.unshard or jragged.unstack first."
            )


def row_count(op: str, tree: Any) -> int:
    """The number of rows, on which all of `tree` must agree."""
    require_plain(op, tree)
    named = jax.tree.leaves_with_path(tree, is_leaf=is_ragged)
    counts = {jax.tree_util.keystr(path) or "it": len(x) if x.ndim else "no axis" for path, x in named}
    if len(set(counts.values())) != 1 or "no axis" in counts.values():
        found = ", ".join(f"{name} has {count}" for name, count in list(counts.items())[:8]) or "there is no array"
        raise ValueError(
            f"jragged.{op}: every array must have the same number of rows, but {found}. "
            "Choose the columns that belong together; for lists of rows use jragged.asarray."
        )
    return len(named[0][1])


def trimmed(tree: Any, start: int = 0, stop: int | None = None) -> Any:
    """A view of the rows from `start` to `stop`, without spare slots."""

    def one(field: Any) -> Any:
        if not is_ragged(field):
            return field[start:stop] if field.ndim else field
        offsets = field.offsets[start : None if stop is None else stop + 1]
        return wrap(trimmed(field.values, offsets[0], offsets[-1]), offsets - offsets[0])

    return map_fields(one, tree)


def _spans(op: str, x: Ragged, first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the rows from each `first` to its `last` start and stop in the values."""
    # With the neighbours, one wild entry is seen from both of the rows that it bounds.
    around = np.asarray(x.offsets)[np.stack([np.maximum(first - 1, 0), first, last, np.minimum(last + 1, x.nrows)])]
    if around.size and (around[0].min() < 0 or around[3].max() > x.capacity or (around[1:] < around[:-1]).any()):
        raise ValueError(
            f"jragged.{op}: the offsets are damaged: they decrease, or leave the {x.capacity} items that they index. "
            "Restore the data from its source."
        )
    return around[1].astype(np.int64, copy=False), around[2].astype(np.int64, copy=False)


def sizes(op: str, tree: Any, rows: np.ndarray) -> np.ndarray:
    """How many slots each of `rows` takes on each ragged axis: `int64[len(rows), axes]`."""

    def walk(tree: Any, first: np.ndarray, last: np.ndarray) -> Iterator[np.ndarray]:
        for field in filter(is_ragged, fields(tree)):
            starts, stops = _spans(op, field, first, last)
            yield stops - starts
            yield from walk(field.values, starts, stops)

    columns = list(walk(tree, rows, rows + 1))
    return np.stack(columns, axis=1) if columns else np.zeros((len(rows), 0), np.int64)


def longest(tree: Any, bounds: np.ndarray | None = None) -> Iterator[int]:
    """The most slots that one row takes, for each ragged axis. It trusts the offsets."""
    for field in filter(is_ragged, fields(tree)):
        inner = field.offsets if bounds is None else field.offsets[bounds]
        yield int(np.diff(inner).max(initial=0))
        yield from longest(field.values, inner)


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """The int64 offsets of rows of these lengths."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def _ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    offsets = offsets_of(stops - starts)
    return np.repeat(starts - offsets[:-1], stops - starts) + np.arange(offsets[-1])


def _copy_ranges(array: np.ndarray, starts: np.ndarray, stops: np.ndarray, size: int | None) -> np.ndarray:
    total = int((stops - starts).sum())
    out = dtypes.aligned_empty((total if size is None else size, *array.shape[1:]), array.dtype)
    if out[:total].size > _LONG_ROW * len(starts):
        np.concatenate([array[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)], out=out[:total])
    else:
        out[:total] = array[_ranges(starts, stops)]
    out[total:] = 0
    return out


def take_ranges(
    op: str, tree: Any, starts: Any, stops: Any, nrows: int | None = None, capacities: Iterable[int] = ()
) -> Any:
    """A copy of the rows from each of `starts` to its stop, in aligned buffers.

    It is padded with zeros and empty rows to `nrows`, and to a capacity for each ragged axis, where those are given.
    """
    remaining = iter(capacities)

    def walk(tree: Any, starts: np.ndarray, stops: np.ndarray, size: int | None) -> Any:
        def one(field: Any) -> Any:
            if not is_ragged(field):
                return _copy_ranges(field, starts, stops, size)
            rows = _ranges(starts, stops)
            first, last = _spans(op, field, rows, rows + 1)
            exact = offsets_of(last - first)
            dtypes.static_int(op, "the number of items", exact[-1])
            offsets = dtypes.aligned_empty((1 + (len(rows) if size is None else size),), np.int32)
            offsets[: len(exact)], offsets[len(exact) :] = exact, exact[-1]
            inner = _spans(op, field, starts, stops)
            return wrap(walk(field.values, *inner, next(remaining, None)), offsets)

        return map_fields(one, tree)

    return walk(tree, np.asarray(starts, np.int64), np.asarray(stops, np.int64), nrows)


def cut(op: str, tree: Any, bounds: np.ndarray, members: Iterable[int]) -> dict[int, Any]:
    """Some members of the stack in which member `i` has the rows from `bounds[i]` to `bounds[i + 1]`."""
    nrows, capacities = int(np.diff(bounds).max(initial=0)), list(longest(tree, bounds))
    return {i: take_ranges(op, tree, bounds[i : i + 1], bounds[i + 1 : i + 2], nrows, capacities) for i in members}


def join(parts: Sequence[Any]) -> Any:
    """The rows of one or more trimmed trees in turn, in aligned buffers."""

    def one(*pieces: Any) -> Any:
        if is_ragged(pieces[0]):
            lengths = np.concatenate([np.diff(piece.offsets) for piece in pieces])
            return wrap(join([piece.values for piece in pieces]), offsets_of(lengths))
        shape = (sum(map(len, pieces)), *pieces[0].shape[1:])
        return np.concatenate(pieces, out=dtypes.aligned_empty(shape, pieces[0].dtype))

    return map_fields(one, *parts)


def member(stack: Any, index: Any) -> Any:
    """A view of one member of a stack."""
    return jax.tree.map(lambda leaf: leaf[index], stack)


def narrowed(op: str, tree: Any, floats: np.dtype | None = None) -> Any:
    """`tree` with int32 offsets and the dtypes that JAX stores. What would not survive that raises.

    Arrays of floats get the dtype `floats` if there is one, whatever they lose.
    """

    def array(leaf: np.ndarray, dtype: np.dtype | None, merged: int = 1) -> np.ndarray:
        if leaf.dtype == (dtypes.canonical(leaf.dtype.newbyteorder("=")) if dtype is None else dtype):
            return leaf
        return dtypes.private_copy(op, leaf, dtype, merged=merged)

    def one(field: Any, merged: int) -> Any:
        if type(field) is dict:
            columns = {}
            for name, column in field.items():
                with narrowing.in_column(name):
                    columns[name] = each(column, merged)
            return columns
        if is_ragged(field):
            dtypes.static_int(op, "the number of items", slot_count(field.values, stack_ndim(field)))
            return wrap(each(field.values, 1 + stack_ndim(field)), array(field.offsets, np.dtype(np.int32)))
        is_float = floats is not None and jax.dtypes.issubdtype(field.dtype, np.floating)
        return array(field, floats if is_float else None, merged)

    def each(tree: Any, merged: int) -> Any:
        return jax.tree.map(lambda node: one(node, merged), tree, is_leaf=lambda n: is_ragged(n) or type(n) is dict)

    return each(tree, 1)


def put(op: str, tree: Any, device: Device | None, floats: np.dtype | None = None) -> Any:
    """A host tree that nobody else holds, on `device`. `floats` is as in `narrowed`."""
    return mark_valid(with_keys(jax.tree.map(lambda leaf: adopt(leaf, device), narrowed(op, tree, floats))))


def elements_before(values: Values, bounds: np.ndarray) -> np.ndarray:
    """How many elements lie before each of the slots `bounds`, over all fields."""
    return sum(  # type: ignore[return-value]
        elements_before(x.values, x.offsets[bounds].astype(np.int64))
        if is_ragged(x)
        else bounds * math.prod(x.shape[1:])
        for x in fields(values)
    )
