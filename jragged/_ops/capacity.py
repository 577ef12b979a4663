"""Choosing and checking the capacity of a result."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged._core import checks, dtypes, placement
from jragged._core.dispatch import compiled
from jragged._ops.structure import has_ragged, map_fields, map_stack, rowwise
from jragged._ragged import Capacity, Ragged, Values, is_ragged, wrap


def parse(op: str, capacity: Any) -> Capacity:
    """A `capacity=` argument as None, an int or a tuple of those."""
    if isinstance(capacity, (tuple, list)):
        return tuple(None if one is None else dtypes.static_int(op, "capacity", one) for one in capacity)
    return None if capacity is None else dtypes.static_int(op, "capacity", capacity)


def _too_many(op: str, what: str) -> str:
    return f"jragged.{op}: {what} {dtypes.MAX_SLOTS} items or more, too many for int32 offsets. Work in batches."


def require_room(op: str, total: Array, size: int, what: str, name: str = "capacity", entry: int = 0) -> Array | int:
    """A check that `total` items fit in `size` slots. If the argument `name` must be a tuple, `entry` is the place."""
    zero = checks.require(total == dtypes.MAX_SLOTS, OverflowError, _too_many(op, what))
    subject, fix = (f"the {name} of ragged axis {entry + 1}", f"({'None, ' * entry}{{0}})") if entry else (name, "{0}")
    message = f"jragged.{op}: {what} {{0}} items, but {subject} is {size}. Pass {name}={fix} or more."
    return zero + checks.require((total > size) & (total < dtypes.MAX_SLOTS), ValueError, message, total)


def resize(values: Values, size: int) -> Values:
    """`values` cut or padded to `size` slots, unchecked."""

    def one(field: Any) -> Any:
        if isinstance(field, Ragged):
            return wrap(field.values, resize_offsets(field.offsets, size))
        widths = [(0, size - len(field), 0)] + [(0, 0, 0)] * (field.ndim - 1)
        return field if len(field) == size else lax.pad(field, jnp.zeros((), field.dtype), widths)

    return map_fields(one, values)


def resize_offsets(offsets: Array, nrows: int) -> Array:
    """`offsets` cut to `nrows` rows, or padded with empty ones."""
    extra = nrows + 1 - len(offsets)
    return offsets if extra == 0 else offsets[: nrows + 1] if extra < 0 else jnp.pad(offsets, (0, extra), mode="edge")


def refit(op: str, x: Ragged, capacity: Capacity, entry: int = 0) -> Ragged:
    """One member with the given capacities, checked. `entry` counts the ragged axes outside it."""
    sizes = capacity if isinstance(capacity, tuple) else (capacity,)
    if not sizes:
        return x
    values = x.values
    if len(sizes) > 1:
        if not has_ragged(values):
            raise ValueError(f"jragged.{op}: capacity has more entries than there are ragged axes. Drop the last.")
        values = map_fields(lambda x: refit(op, x, sizes[1:], entry + 1) if is_ragged(x) else x, values)
    if sizes[0] is None:
        return wrap(values, x.offsets)
    if sizes[0] >= x.capacity:
        return wrap(resize(values, sizes[0]), x.offsets)
    zero = require_room(op, x.offsets[-1], sizes[0], "the rows hold", entry=entry)
    return wrap(resize(values, sizes[0]), x.offsets + zero)


@rowwise
def _with_capacity(x: Ragged, *, op: str, capacity: Capacity) -> Ragged:
    return refit(op, x, capacity)


def with_capacity(x: Ragged, capacity: Capacity, op: str = "with_capacity") -> Ragged:
    """`x` with the given capacities."""
    return x if capacity is None else _with_capacity(x, op=op, capacity=parse(op, capacity))


class _Unknown(Exception):
    """Stops a trace at the first size that must be read from the data."""


class _Need(NamedTuple):
    total: Array


class Room:
    """Gives an op the sizes of its result while it is traced.

    Args:
        op: The op's name, for errors.
        capacity: The caller's argument. One int stands for the ragged axis `axis`.
        known: The sizes read so far, in the order they were asked for, or None if the data is traced.
        axis: The ragged axis that the op works on.

    Attributes:
        is_open_ended: Whether neither the data nor the caller fixes the capacities of inner axes.
    """

    def __init__(self, op: str, capacity: Capacity = None, known: tuple[int, ...] | None = None, axis: int = 1) -> None:
        self.op, self._axis = op, axis
        self._given = dict(enumerate(capacity, 1)) if isinstance(capacity, tuple) else {axis: capacity}
        self._known = None if known is None else iter(known)
        self.is_open_ended = known is None and not isinstance(capacity, tuple)

    def read(self, total: Array, fix: str) -> int:
        """The value of the scalar `total`. If it is traced, the error suggests `fix`."""
        if self._known is None:
            raise checks.TracedSizeError(
                f"jragged.{self.op}: the size of the result depends on data that is being traced. {fix}"
            )
        size = next(self._known, None)
        if size is None:
            raise _Unknown(total)
        return size

    def fit(
        self, offsets: Array, axis: int, what: str, default: int | None = None, *, within: bool = False, floor: int = 0
    ) -> tuple[Array, int]:
        """The checked offsets and the capacity of the result's ragged `axis`.

        Args:
            offsets: The result's offsets.
            axis: 1 for the outermost ragged axis, and so on.
            what: The subject and verb of the error, such as "the chosen rows hold".
            default: The capacity when none is given and the data is traced. None makes that an error.
            within: The result is known to fit `default`, so that needs no check.
            floor: The least capacity to choose when the data is concrete.
        """
        size = self._given.get(axis)
        if size is None:
            if self._known is not None or default is None:
                return offsets, max(self.read(offsets[-1], "Pass capacity=, a Python int."), floor)
            if within:
                return offsets, default
            size = default
        entry = 0 if axis == self._axis else axis - 1
        return checks.guard(offsets, require_room(self.op, offsets[-1], size, what, entry=entry)), size


@jax.tree_util.register_static
class _Blank(NamedTuple):
    """Stands for traced values while sizes are read, since sizes never depend on them."""

    shape: tuple[int, ...]
    dtype: Any


def _without_tracers(data: Any) -> Any:
    def one(leaf: Any) -> Any:
        if isinstance(leaf, Ragged):
            return wrap(_without_tracers(leaf.values), leaf.offsets)
        return _Blank(leaf.shape, leaf.dtype) if isinstance(leaf, jax.core.Tracer) else leaf

    return map_fields(one, data)


@compiled
def _attempt(*operands: Any, function: Any, op: str, room: Any, static: Any, dry: bool = False) -> Any:
    def member(*operands: Any) -> Any:
        try:
            result = function(*operands, room=Room(op, *room), **dict(static))
        except _Unknown as unknown:
            return _Need(*unknown.args)
        if isinstance(room[0], tuple):
            result = map_fields(lambda x: refit(op, x, room[0]) if is_ragged(x) else x, result)
        return None if dry else result

    operands = jax.tree.map(
        lambda leaf: jnp.zeros(*leaf) if isinstance(leaf, _Blank) else leaf,
        operands,
        is_leaf=lambda leaf: isinstance(leaf, _Blank),
    )
    result = map_stack(op, member, *operands)
    return _Need(result.total.max(initial=0)) if isinstance(result, _Need) else result


def sized(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate `function(data, *controls, room, **static)`, an op on one member whose result is sized by data.

    Sizes may depend on the offsets in `data` and on `controls`, but not on the values in `data`. Where those are
    concrete, the function is traced up to each size that it asks `room` for, and that one scalar is read back. The
    decorated function takes `op`, `capacity` and `level`, the ragged axis that one int capacity stands for.
    """

    def call(data: Any, *controls: Any, op: str, capacity: Any = None, level: int = 1, **static: Any) -> Any:
        capacity = parse(op, capacity)
        attempt = functools.partial(_attempt, function=function, op=op, static=tuple(static.items()))
        dry = placement.is_traced(data)
        probe = (_without_tracers(data) if dry else data, *controls)
        if placement.is_traced(probe):
            return attempt(data, *controls, room=(capacity, None, level))
        known: tuple[int, ...] = ()
        while isinstance(result := attempt(*probe, room=(capacity, known, level), dry=dry), _Need):
            known += (int(jax.device_get(result.total)),)
            if known[-1] == dtypes.MAX_SLOTS:
                raise OverflowError(_too_many(op, "the result needs"))
        return attempt(data, *controls, room=(capacity, known, level)) if dry else result

    return call
