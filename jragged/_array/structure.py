"""Walking a `Ragged`: its levels and its axes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer
from jax.sharding import NamedSharding

from jragged import _kernels as K
from jragged._array.ragged import Ragged, Values, is_ragged, levels, stack_ndim, wrap
from jragged._array.validity import require_valid
from jragged._core import dtypes, placement


def require_ragged(op: str, x: Any, name: str = "x") -> Ragged:
    """`x`, if it is a valid `Ragged` that no sharding cuts through."""
    if not isinstance(x, Ragged):
        is_pair = isinstance(x, tuple) and any(map(is_ragged, x))
        fix = "Unpack it, as in stack, is_real_row = jragged.shard(...)." if is_pair else "Use jragged.asarray."
        raise TypeError(f"jragged.{op}: {name} must be a Ragged, but is {type(x).__name__}. {fix}")
    if not x._known.is_valid:
        require_valid(op, x)
    offsets = x._offsets
    if not isinstance(offsets, Tracer):
        if type(getattr(offsets, "sharding", None)) is NamedSharding:
            _require_whole_rows(op, x)
    elif jax.typeof(offsets).sharding.mesh.explicit_axes:
        _require_whole_rows(op, x)
    return x


def _require_whole_rows(op: str, x: Ragged) -> None:
    """Refuse a sharding of the offsets' last axis or of the slots. The item axes may be sharded in any way."""
    for leaf in jax.tree.leaves(x):
        # How the values lie on Auto axes is often XLA's choice, and no mistake of the caller's.
        is_chosen = leaf is x._offsets and not isinstance(leaf, Tracer)
        sharding = leaf.sharding if is_chosen else jax.typeof(leaf).sharding
        placement.require_whole_rows(op, sharding, stack_ndim(x), has_items=True)


def numbers(op: str, x: Ragged) -> Array:
    """The innermost buffer of `x`, which must not hold records."""
    if x.fields:
        raise TypeError(
            f"jragged.{op}: x holds records with the fields {x.fields}. Choose one, as in x[{x.fields[0]!r}], "
            "or use jragged.map_elements."
        )
    return x.flat_values


def rebuild(outer: Sequence[Ragged], values: Values) -> Any:
    """`values` inside the offsets of the levels `outer`."""
    for level in reversed(outer):
        values = wrap(values, level.offsets, level._known)
    return values


def with_flat(x: Ragged, flat: Values) -> Ragged:
    """`x` over another innermost buffer."""
    return rebuild(levels(x), flat)


def live_count(x: Ragged) -> Array:
    """How many slots of the innermost buffer are in use."""
    # Going through every level, rather than straight to the last, makes the result meet the checks of all.
    return functools.reduce(lambda count, level: K.gather(level.offsets, count), levels(x)[1:], x.offsets[-1])


def map_buffer(x: Ragged, function: Callable[[Array], Array]) -> Ragged:
    """`function` on the innermost buffer, whose items it must treat apart. Spare slots give and get no gradient."""
    count = live_count(x)
    return with_flat(x, K.keep_live(function(K.keep_live(x.flat_values, count, 1)), count))


def map_fields(function: Callable[..., Any], *values: Values) -> Values:
    """`function` on each field that is an array or a `Ragged`, or on the values themselves if they are not records."""
    return jax.tree.map(function, *values, is_leaf=is_ragged)


def as_fills(op: str, fill: Any, dtype: Any) -> Any:
    """A `fill_value=` for elements of `dtype`. Records take one for all fields, or a dict with one for each."""
    if not isinstance(fill, dict):
        return dtypes.as_fill(op, fill, dtype)
    if not isinstance(dtype, dict) or fill.keys() != dtype.keys():
        fields = tuple(dtype) if isinstance(dtype, dict) else ()
        raise ValueError(f"jragged.{op}: got values for the fields {tuple(fill)}, but x has the fields {fields}.")
    return {name: as_fills(op, fill[name], dtype[name]) for name in dtype}


def map_filling(function: Callable[[Any, Any], Any], values: Values, fill: Any) -> Values:
    """`function(field, its part of fill)` on each field, for a `fill` from `as_fills`."""
    if not isinstance(values, dict):
        return function(values, fill)
    fills = fill if isinstance(fill, dict) else dict.fromkeys(values, fill)
    return {name: map_filling(function, field, fills[name]) for name, field in values.items()}


def has_ragged(values: Values) -> bool:
    """Whether `values` has ragged axes of its own."""
    return any(map(is_ragged, jax.tree.leaves(values, is_leaf=is_ragged)))


def compose_offsets(chain: Sequence[Ragged]) -> Array:
    """The offsets of the first level's rows in the last level's values."""
    return functools.reduce(K.gather, [level.offsets for level in reversed(chain)])


def seal(values: Values, count: Array | int) -> Values:
    """`values` with the rows of every inner `Ragged` emptied from slot `count` on."""

    def one(field: Any) -> Any:
        if not isinstance(field, Ragged):
            return field
        end = K.gather(field.offsets, jnp.asarray(count, jnp.int32))
        return wrap(seal(field.values, end), jnp.minimum(field.offsets, end))

    return map_fields(one, values)


def at_axis(x: Ragged, axis: int, function: Callable[[Ragged, Array | int], Values]) -> Any:
    """Replace the level that has the ragged `axis` by `function(level, number of its rows in use)`."""
    chain = levels(x)
    live = chain[axis - 2].offsets[-1] if axis > 1 else x.nrows
    return rebuild(chain[: axis - 1], function(chain[axis - 1], live))


def equal_offsets(nrows: int, length: int, live: Array | int | None = None) -> Array:
    """The offsets of rows of one length. Rows from `live` on are empty."""
    rows = K.iota(nrows + 1)
    return (rows if live is None else jnp.minimum(rows, live)) * length


def axis_index(op: str, x: Ragged, axis: Any) -> int:
    """`axis` counted from the front of `x`."""
    try:
        index = operator.index(axis)
    except TypeError:
        raise TypeError(f"jragged.{op}: axis must be one int, but is {axis!r}. Rows run along axis 1.") from None
    if not -x.ndim <= index < x.ndim:
        raise ValueError(f"jragged.{op}: axis {index} is out of range for shape {x.shape}.")
    return index % x.ndim


def member_axis(op: str, x: Ragged, axis: Any) -> int:
    """`axis` as each member of a stack counts it: 0 is the rows."""
    index = axis_index(op, x, axis) - stack_ndim(x)
    if index < 0:
        raise ValueError(f"jragged.{op}: axis {axis} of shape {x.shape} is a stack axis. Use jragged.unstack first.")
    return index


def require_innermost(op: str, x: Ragged, axis: int) -> None:
    """Refuse the row axis and outer ragged axes of one member."""
    if axis < len(levels(x)):
        raise ValueError(
            f"jragged.{op}: works along the innermost ragged axis (here {len(levels(x))}) or an item axis of shape "
            f"{x.shape}, but axis is {axis}. For columns, use jragged.to_padded."
        )


def require_alike(op: str, f: Any, xs: Sequence[Any]) -> None:
    """Refuse anything but a function, and one or more `Ragged` whose fields all have the same ragged axes."""
    if not callable(f) or not xs:
        raise TypeError(f"jragged.{op}: pass a function f, and at least one Ragged after f.")
    ranks = {len(levels(require_ragged(op, x, "each of xs"))) for x in xs}
    if len(ranks) > 1 or any(has_ragged(x.flat_values) for x in xs):
        raise ValueError(
            f"jragged.{op}: every array and field must have the same ragged axes, but the shapes are "
            f"{[x.shape for x in xs]}. Broadcast or choose fields first."
        )


def ragged_member_axis(op: str, x: Any, axis: int | None) -> int:
    """A ragged `axis`, by default the outermost, as each member of a stack counts it."""
    require_ragged(op, x)
    index = 1 if axis is None else member_axis(op, x, axis)
    if not 1 <= index <= len(levels(x)):
        raise ValueError(f"jragged.{op}: axis must be one of the ragged axes of shape {x.shape}, but is {axis}.")
    return index


def along(op: str, x: Ragged, axis: int, rows: Callable[[Array, Array], Array], dense: Callable[..., Array]) -> Ragged:
    """`rows(values, offsets)` if `axis` is the innermost ragged one, and `dense(values, axis)` for an item axis."""
    values, chain = numbers(op, x), levels(x)
    require_innermost(op, x, axis)
    if axis == len(chain):
        return with_flat(x, rows(values, chain[-1].offsets))
    return map_buffer(x, lambda flat: dense(flat, axis - len(chain)))
