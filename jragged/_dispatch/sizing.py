"""Ops whose result's size depends on the data.

Such an op asks a `SizeResolver` for each size while it is traced. When the data is traced too, the answer is the
caller's `capacity=`, with a check. When the data is concrete, `sized` runs the op in rounds. In each round the
`SizeResolver` knows the sizes read so far, notes the first one that it lacks, and answers 0 from there on. That round's
program computes the noted size alone, since the rest is dead code. The round in which nothing is lacking gives the
result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jragged._array.capacity import parse, refit, require_room, too_many
from jragged._array.ragged import Capacity, Ragged, is_ragged, wrap
from jragged._array.structure import map_fields
from jragged._checks import checks
from jragged._core import dtypes, placement
from jragged._dispatch.compiling import compiled
from jragged._dispatch.eager import Size
from jragged._dispatch.stacks import map_stack, rowwise


class SizeResolver:
    """Gives an op the sizes of its result while it is traced.

    Args:
        op: The op's name, for errors.
        capacity: The caller's argument. One int stands for the ragged axis `axis`.
        known: The sizes read so far, in the order they were asked for, or None if the data is traced.
        axis: The ragged axis that the op works on.

    Attributes:
        is_open_ended: Whether neither the data nor the caller fixes the capacities of inner axes.
        lacking: The first size that was asked for and is not among `known`, as a traced scalar.
    """

    def __init__(self, op: str, capacity: Capacity = None, known: tuple[int, ...] | None = None, axis: int = 1) -> None:
        self.op, self._axis = op, axis
        self._given = dict(enumerate(capacity, 1)) if isinstance(capacity, tuple) else {axis: capacity}
        self._known = None if known is None else iter(known)
        self.is_open_ended = known is None and not isinstance(capacity, tuple)
        self.lacking: Array | None = None

    def read(self, total: Array, fix: str) -> int:
        """The value of the scalar `total`. If it is traced, the error suggests `fix`."""
        if self._known is None:
            raise checks.TracedSizeError(
                f"jragged.{self.op}: the size of the result depends on data that is being traced. {fix}"
            )
        size = next(self._known, None)
        if size is not None:
            return size
        if self.lacking is None:
            self.lacking = total
        return 0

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


class _Request(NamedTuple):
    """What is static about one call of a sized op. `level` is the ragged axis that one int capacity stands for."""

    function: Callable[..., Any]
    capacity: Capacity
    level: int
    static: tuple[tuple[str, Any], ...]


@jax.tree_util.register_static
class _Blank(NamedTuple):
    """Stands for traced values while sizes are read, since sizes never depend on them."""

    shape: tuple[int, ...]
    dtype: Any


def _is_blank(leaf: Any) -> bool:
    return isinstance(leaf, _Blank)


def _with_blanks(data: Any) -> Any:
    """`data` with its traced values left out. Its offsets stay, traced or not."""

    def one(field: Any) -> Any:
        if isinstance(field, Ragged):
            return wrap(_with_blanks(field.values), field.offsets)
        return _Blank(field.shape, field.dtype) if isinstance(field, jax.core.Tracer) else field

    return map_fields(one, data)


@compiled
def _round(
    *operands: Any, op: str, request: _Request, known: tuple[int, ...] | None, sizes_only: bool = False
) -> tuple[Any, Array | None]:
    """`(result, None)` if the sizes `known` are all that the op asks for, and otherwise `(None, the next size)`."""

    def member(*operands: Any) -> tuple[Any, Array | None]:
        room = SizeResolver(op, request.capacity, known, request.level)
        result = request.function(*operands, room=room, **dict(request.static))
        if room.lacking is not None or sizes_only:
            return None, room.lacking
        if isinstance(request.capacity, tuple):
            result = map_fields(lambda x: refit(op, x, request.capacity) if is_ragged(x) else x, result)
        return result, None

    operands = jax.tree.map(lambda leaf: jnp.zeros(*leaf) if _is_blank(leaf) else leaf, operands, is_leaf=_is_blank)
    result, lacking = map_stack(op, member, *operands)
    # The members of a stack share one capacity.
    return result, None if lacking is None else lacking.max(initial=0)


def sized(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate `function(data, *controls, room, **static)`, an op on one member whose result is sized by data.

    Sizes may depend on the offsets in `data` and on `controls`, but not on the values in `data`. So they can be read
    even while those values are traced, as they are under `grad`. The decorated function takes `op`, `capacity` and
    `level`, the ragged axis that one int capacity stands for.
    """

    def call(data: Any, *controls: Any, op: str, capacity: Any = None, level: int = 1, **static: Any) -> Any:
        run = functools.partial(
            _round, op=op, request=_Request(function, parse(op, capacity), level, (*static.items(),))
        )
        values_are_traced = placement.is_traced(data)
        probe = _with_blanks(data) if values_are_traced else data
        if placement.is_traced((probe, controls)):
            return run(data, *controls, known=None)[0]
        known: tuple[int, ...] = ()
        while True:
            result, lacking = run(probe, *controls, known=known, sizes_only=values_are_traced)
            if lacking is None:
                break
            known += (Size(jax.device_get(lacking.block_until_ready())),)
            if known[-1] == dtypes.MAX_SLOTS:
                raise OverflowError(too_many(op, "the result needs"))
        return run(data, *controls, known=known)[0] if values_are_traced else result

    return call


@rowwise
def _with_capacity(x: Ragged, *, op: str, capacity: Capacity) -> Ragged:
    return refit(op, x, capacity)


def with_capacity(x: Ragged, capacity: Capacity, op: str = "with_capacity") -> Ragged:
    """`x` with the given capacities."""
    return x if capacity is None else _with_capacity(x, op=op, capacity=parse(op, capacity))
