"""`all_to_all`: rows from every device to every other."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged import _kernels as K
from jragged._array import Capacity, Ragged, Values, is_ragged, wrap
from jragged._array.capacity import require_room
from jragged._array.structure import map_fields, require_ragged
from jragged._checks import checks
from jragged._core import lowering
from jragged._core.keys import moved
from jragged._dispatch.poisoning import one_op
from jragged._dispatch.stacks import map_stack
from jragged._sharding import sizes

_OP = "all_to_all"


def _device_count(axis_name: Any) -> int:
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if not names or any(name not in manual for name in names):
        found = f"its axes are {manual}" if manual else "there is none around this call"
        raise ValueError(
            f"jragged.{_OP}: axis_name must name a mesh axis of jax.shard_map, but is {axis_name!r}, and {found}."
        )
    return lax.axis_size(axis_name)


def _exchange(x: Ragged, axis_name: Hashable, limits: list[sizes.Limit]) -> Ragged:
    count, remaining = _device_count(axis_name), iter(limits)

    def rows(x: Ragged, lengths: Array, sent: Array, received: Array) -> Ragged:
        """The rows that arrive, given their `lengths`. `sent` and `received` bound each device's group of rows."""
        size, depth = next(remaining)
        capacity = x.capacity if size is None else size
        offsets = K.prefix(lengths)
        # Every device checks the greatest need, so all fail alike and none is left waiting for another.
        zero = require_room(_OP, lax.pmax(offsets[-1], axis_name), capacity, "a device receives", entry=depth)
        offsets = checks.guard(*lowering.vary_together(offsets, zero)) if isinstance(zero, Array) else offsets
        offsets = jnp.minimum(offsets, capacity)
        return wrap(items(x.values, K.gather(x.offsets, sent), K.gather(offsets, received), capacity), offsets)

    def items(values: Values, sent: Array, received: Array, capacity: int) -> Values:
        def send(array: Array) -> Array:
            return K.exchange(array, sent, received, capacity, axis_name)

        def one(field: Any) -> Any:
            return (
                rows(field, send(jnp.diff(field.offsets)), sent, received) if is_ragged(field) else moved(send, field)
            )

        return map_fields(one, values)

    if x.nrows % count:
        raise ValueError(
            f"jragged.{_OP}: x has {x.nrows} rows, which do not fall into equal groups for {count} devices. "
            "Add empty rows, as with jragged.take(x, jnp.arange(nrows), 0, fill_value=0)."
        )
    lengths = jnp.diff(x.offsets)
    if x.nrows:
        lengths = lax.all_to_all(lengths, axis_name, 0, 0, tiled=True)
    groups = K.iota(count + 1) * (x.nrows // count)
    return rows(x, lengths, groups, groups)


@one_op
def all_to_all(x: Ragged, axis_name: Hashable, /, *, capacity: Capacity = None) -> Ragged:
    """Under `jax.shard_map`, send an equal share of the rows to each device.

    The rows fall into as many equal groups as the axis has devices, and group `j` goes to device `j`. The groups of
    the result are in the order of their senders, so a second call sends everything back.

    Args:
        x: This device's rows. They may hold records, or have further ragged axes.
        axis_name: A mesh axis of the `shard_map`, or a tuple of them.
        capacity: The slots for what one device receives, by default as many as `x` has. If they are too few on any
            device, a check fails on all of them.

    Examples:
        >>> mesh = jax.make_mesh((2,), ("d",), devices=jax.devices()[:2])
        >>> stack = jrg.stack([jrg.asarray([[1], [2, 3]]), jrg.asarray([[4, 5], []])])
        >>> send = jax.shard_map(lambda x: jrg.all_to_all(x, "d"), mesh=mesh, out_specs=jax.P("d"))
        >>> jax.jit(send)(stack.to_device(jax.NamedSharding(mesh, jax.P("d")))).tolist()
        [[[1], [4, 5]], [[2, 3], []]]
    """
    limits = list(sizes.limits(_OP, require_ragged(_OP, x), capacity))
    return map_stack(_OP, lambda x: _exchange(x, axis_name, limits), x)
