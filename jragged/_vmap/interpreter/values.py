"""One variable of a row function, for all rows at once.

Slots that are not live hold anything, and so do their cotangents. That is harmless as long as slots do not mix. They
mix in the kernels, which ignore such slots, and in the gradient of a value that all of them share, which `map_slots`
seals.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import find_top_trace, set_current_trace

from jragged._core import dtypes
from jragged._core.jax_internals.dimensions import Expression
from jragged._vmap.errors import NoRuleError
from jragged._vmap.interpreter.batch import Batch, Slots
from jragged._vmap.sizes import Shape, length_axes, unit

AxisMap: TypeAlias = Mapping[int, int] | Sequence[int]
"""For each length axis of an operand, the axis of the result that it becomes."""

TIDY = "tidy"
"""The hint of a buffer whose spare slots are zero."""

TWO_LENGTHS = "a value with two length axes can only be computed elementwise, reduced, contracted, indexed or returned"


class Constant(NamedTuple):
    """The hint of a value that is one known number everywhere."""

    number: Any


class Counted(NamedTuple):
    """The hint of one integer that is an expression in the lengths."""

    expression: Expression


class Sorted(NamedTuple):
    """The hint of a value that is sorted along one of its two length axes. `first(k)` has its first `k` items there."""

    axis: int
    first: Callable[[int], Value]


class Type(NamedTuple):
    """The shape and dtype of a value in one row."""

    shape: Shape
    dtype: Any


class Clamped(NamedTuple):
    """A value whose reads were clamped to their rows, and flags for the elements that this may have changed."""

    value: Value
    outside: Value | None


class Deferred(NamedTuple):
    """How to compute a value again as a `Clamped`, `depth` steps after a read. See `deferred_bounds`."""

    follow: Callable[[dict[Value, Clamped]], Clamped]
    depth: int = 0


class Pairwise(NamedTuple):
    """How to compute one pair of items of a value that is too large to store.

    Attributes:
        widened: `widened(axis, bound)` gives the value with that axis dense, if that is faster than pair by pair.
        padded: The whole of it for each row, padded to the longest, if that exists already.
    """

    function: Callable[..., Array]
    operands: Sequence[Value]
    maps: Sequence[AxisMap]
    linear: bool
    dtype: Any
    widened: Callable[[int, int], Value] | None = None
    padded: Array | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """A variable whose `shape` in one row may have length axes. In `data` those have size 1.

    | `mapped` | `axes` | `data` |
    |---|---|---|
    | False | none | `[*shape]`, the same in every row |
    | True | none | `[nrows, *shape]` |
    | True | one | `[capacity, *shape]`, with a slot for each position on that axis |
    | True | two | a `Pairwise` |

    Attributes:
        axes: The length axes along which it varies. It is constant along any other, at no cost.
        hint: What else is known about it, for rules that have a faster way.
        recipe: It has one if it comes from a read that raises when it falls outside the row.
    """

    data: Any
    shape: Shape
    mapped: bool = False
    axes: tuple[int, ...] = ()
    hint: Any = None
    recipe: Deferred | None = None

    @property
    def dtype(self) -> Any:
        """The dtype of the variable."""
        return self.data.dtype

    @property
    def is_pairwise(self) -> bool:
        """Whether `data` is a `Pairwise`."""
        return len(self.axes) == 2

    def knowing(self, **fields: Any) -> Value:
        """This value, with other fields in its `Pairwise`."""
        return dataclasses.replace(self, data=self.data._replace(**fields))

    def hinted(self, hint: Any) -> Value:
        """This value with `hint`."""
        return dataclasses.replace(self, hint=hint)


def _flatten(x: Value) -> Any:
    if x.is_pairwise:
        raise NoRuleError(TWO_LENGTHS)
    return (x.data,), (x.shape, x.mapped, x.axes)


jax.tree_util.register_pytree_node(Value, _flatten, lambda static, data: Value(*data, *static))  # type: ignore[misc]


def slots_of(batch: Batch, x: Value) -> Slots:
    """The slots of a mapped value's buffer."""
    return batch.slots(x.shape[x.axes[0]] if x.axes else None)


def _repeat(slots: Slots, array: Array) -> Array:
    repeated = jnp.broadcast_to(array, (slots.capacity, *array.shape))
    return slots.gated(repeated) if isinstance(array, jax.core.Tracer) else repeated


def stored(batch: Batch, x: Value, axis: int | None = None) -> Value:
    """`x` with a slot for each position on `axis`, or for each row."""
    axes = () if axis is None else (axis,)
    if x.mapped and x.axes == axes:
        return x
    if x.axes:
        raise NoRuleError(TWO_LENGTHS)
    slots = batch.slots(None if axis is None else x.shape[axis])
    return Value(slots.spread(x.data) if x.mapped else _repeat(slots, x.data), x.shape, True, axes)


def fully_stored(batch: Batch, x: Value) -> Value:
    """`x` in the one form that any value of its shape can take."""
    axes = length_axes(x.shape)
    if len(axes) > 1:
        raise NoRuleError(TWO_LENGTHS)
    return stored(batch, x, *axes)


@dataclasses.dataclass(frozen=True)
class Elementwise:
    """A primitive that broadcasts scalars and axes of size 1. It seldom needs `jax.vmap`, which is slow to trace."""

    function: Callable[..., Sequence[Array]]

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        return self.function(*arrays)


def _on_each_slot(function: Callable[..., Sequence[Array]], arrays: Sequence[Array], axes: Sequence[int | None]) -> Any:
    if not isinstance(function, Elementwise):
        return jax.vmap(function, axes)(*arrays)
    mapped = [array for array, axis in zip(arrays, axes, strict=True) if axis == 0]
    shared_are_scalars = all(axis == 0 or np.ndim(array) == 0 for array, axis in zip(arrays, axes, strict=True))
    if shared_are_scalars and len({array.ndim for array in mapped}) == 1:
        return function(*arrays)
    return jax.vmap(function.function, axes)(*arrays)


def map_slots(
    slots: Slots, function: Callable[..., Sequence[Array]], operands: Sequence[Value], *, linear: bool = False
) -> Sequence[Array]:
    """`function` on each slot of the mapped `operands`, with no gradient to the others from a slot that is not live.

    Args:
        slots: The first axis of every mapped operand.
        function: Takes and gives one slot's arrays.
        operands: At least one is mapped.
        linear: Whether `function` is linear in the shared operands. They are then not repeated for each slot.
    """
    arrays = [x.data for x in operands]
    axes = [0 if x.mapped else None for x in operands]
    if slots.contributing is not None:
        arrays = [slots.gated(x.data) if x.mapped else x.data for x in operands]
    exposed = []
    if slots.differentiable is not None:
        for i, x in enumerate(operands):
            if not x.mapped and dtypes.is_inexact(x.dtype) and not isinstance(x.hint, Constant):
                exposed.append(i)
    if exposed and linear:
        arrays = [slots.sealed(x.data) if x.mapped and x.hint is not TIDY else x.data for x in operands]
        return [slots.gated(result) for result in jax.vmap(function, axes)(*arrays)]
    for i in exposed:
        arrays[i] = _repeat(slots, arrays[i])
        axes[i] = 0
    return _on_each_slot(function, arrays, axes)


def local(
    batch: Batch,
    function: Callable[..., Sequence[Array]],
    operands: Sequence[Value],
    results: Sequence[Any],
    maps: Sequence[AxisMap] | None = None,
    *,
    linear: bool = False,
) -> list[Value]:
    """Apply a function that treats each position on a length axis apart from the others.

    Args:
        batch: The rows.
        function: Gives a list of arrays from arrays whose length axes have size 1. It closes over no traced array.
        operands: Its operands.
        results: The shape and dtype of each result.
        maps: Where each operand's length axes go. By default they stay.
        linear: See `map_slots`.
    """
    maps = [range(len(x.shape)) for x in operands] if maps is None else maps
    axes = tuple(dict.fromkeys(int(to[axis]) for x, to in zip(operands, maps, strict=True) for axis in x.axes))
    mapped = any(x.mapped for x in operands)
    found: Sequence[Any]
    if len(axes) > 2:
        raise NoRuleError("its result would have three length axes")
    if len(axes) == 2:
        parts: list[Any] = [lambda *arrays, i=i: function(*arrays)[i] for i in range(len(results))]
        parts = [*map(Elementwise, parts)] if isinstance(function, Elementwise) else parts
        found = [Pairwise(part, operands, maps, linear, out.dtype) for part, out in zip(parts, results, strict=True)]
    elif mapped:
        slots = batch.slots(results[0].shape[axes[0]] if axes else None)
        spread = [Value(slots.spread(x.data), x.shape, True) if x.mapped and not x.axes else x for x in operands]
        found = map_slots(slots, function, spread, linear=linear)
    else:
        found = function(*(x.data for x in operands))
    return [Value(data, tuple(out.shape), mapped, axes) for data, out in zip(found, results, strict=True)]


class _Later(Sequence[Value]):
    """One operand, which is computed when it is first read, in the trace that was current at first."""

    def __init__(self, make: Callable[[], Value]) -> None:
        self._make = functools.cache(make)
        self._trace = find_top_trace(())

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: Any) -> Any:
        if index != 0:
            raise IndexError(index)
        with set_current_trace(self._trace):
            return self._make()


def lazily(make: Callable[[], Value], like: Value) -> Value:
    """`make()`, which has the type and the two length axes of `like`. It is not even traced unless it is read."""
    data = Pairwise(lambda array: array, _Later(make), [range(len(like.shape))], False, like.dtype)
    return Value(data, like.shape, True, like.axes)


def compute(batch: Batch, function: Callable[..., Array], operands: Sequence[Value], shape: Shape, dtype: Any) -> Value:
    """An elementwise `function` of scalars and of values with as many axes as `shape`."""

    def broadcast(*arrays: Array) -> list[Array]:
        return [jnp.broadcast_to(function(*arrays), unit(shape)).astype(dtype)]

    return local(batch, broadcast, operands, [Type(shape, dtype)])[0]


def positions(batch: Batch, shape: Shape, axis: int) -> Value:
    """The int32 position on `axis`, with size 1 on the other axes of `shape`."""
    own = tuple(size if i == axis else 1 for i, size in enumerate(shape))
    if axis not in length_axes(shape):
        return Value(jax.lax.broadcasted_iota(jnp.int32, own, axis), own)
    return Value(jnp.expand_dims(batch.slots(shape[axis]).positions(), range(1, len(shape) + 1)), own, True, (axis,))
