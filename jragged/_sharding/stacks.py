"""Splits rows into a stack with a member for each device or micro-batch, and joins them again."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jragged._array import is_ragged, stack_ndim
from jragged._array.structure import map_fields
from jragged._core import dtypes, placement
from jragged._core.placement import Device
from jragged._ops import host
from jragged._sharding import micro_batches, sizes

# A row weighs this fraction of an element, so that empty rows are spread too.
_ROWS_AN_ELEMENT = 16


def shard_count(op: str, sharding: Any) -> int:
    """The number of members in a stack that `sharding` splits."""
    example = "jax.NamedSharding(jax.make_mesh((jax.device_count(),), ('data',)), jax.P('data'))"
    if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, jax.sharding.Mesh):
        raise TypeError(f"jragged.{op}: expected a sharding such as {example}, but got {sharding!r}.")
    first, *others = tuple(sharding.spec) or (None,)
    if any(others):
        raise ValueError(
            f"jragged.{op}: the sharding {sharding.spec} would cut through rows. Split only the first axis, "
            "as in jax.P('data'). To shard item axes too, give their sharding to the values of the stack."
        )
    return math.prod(sharding.mesh.shape[name] for name in (first if isinstance(first, tuple) else [first]) if name)


def _of_first_axis(sharding: NamedSharding) -> NamedSharding:
    return sharding.update(spec=PartitionSpec(*tuple(sharding.spec)[:1]))


def _member_at(index: Any) -> int:
    return index[0].start or 0


def local_members(op: str, sharding: NamedSharding) -> list[int]:
    """The members that lie on this process's devices."""
    indices = _of_first_axis(sharding).addressable_devices_indices_map((shard_count(op, sharding),))
    return sorted({_member_at(index) for index in indices.values()})


def assemble(op: str, members: Mapping[int, Any], sharding: NamedSharding) -> Any:
    """The sharded stack of which this process holds these host trees."""
    if not members:
        raise ValueError(f"jragged.{op}: the mesh has no device of this process. Build it from jax.devices().")
    count, sharding = shard_count(op, sharding), _of_first_axis(sharding)

    def one(*leaves: np.ndarray) -> jax.Array:
        parts = dict(zip(members, leaves, strict=True))
        shape = (count, *leaves[0].shape)
        return jax.make_array_from_callback(shape, sharding, lambda index: parts[_member_at(index)][None])

    with placement.outside_traces():
        return host.with_keys(jax.tree.map(one, *(host.narrowed(op, tree) for tree in members.values())))


def _balanced(before: np.ndarray, count: int, most_rows: int) -> np.ndarray:
    """The bounds of `count` runs of rows whose heaviest is as light as can be, given the weight before each row."""

    def greedy(limit: int) -> list[int]:
        bounds = [0]
        for _ in range(count):
            stop = int(np.searchsorted(before, before[bounds[-1]] + limit, side="right")) - 1
            bounds.append(min(stop, bounds[-1] + most_rows))
        return bounds

    low = 0
    high = int(before[-1])
    while low < high:
        middle = (low + high) // 2
        if greedy(middle)[-1] == len(before) - 1:
            high = middle
        else:
            low = middle + 1
    return np.array(greedy(low))


def _on_devices(op: str, tree: Any, sharding: NamedSharding, limits: Sequence[sizes.Limit], nrows: int | None) -> Any:
    tree = host.fetch(op, tree, keys=True)
    total = host.row_count(op, tree)
    rows = np.arange(total + 1)
    weights = host.elements_before(tree, rows) * _ROWS_AN_ELEMENT + rows
    bounds = _balanced(weights, shard_count(op, sharding), total if nrows is None else nrows)
    capacities = []
    for (size, depth), needed in zip(limits, host.longest(tree, bounds), strict=True):
        if size is not None and size < needed:
            fix = f"({'None, ' * depth}{needed})" if depth else needed
            raise ValueError(
                f"jragged.{op}: the fullest member holds {needed} items, but the capacity is {size}. "
                f"Pass capacity={fix} or more."
            )
        capacities.append(needed if size is None else size)
    if nrows is None:
        nrows = int(np.diff(bounds).max(initial=0))
    pair = tree, np.ones(total, bool)
    members = {
        i: host.take_ranges(op, pair, bounds[i : i + 1], bounds[i + 1 : i + 2], nrows, capacities)
        for i in local_members(op, sharding)
    }
    return assemble(op, members, sharding)


def shard(
    tree: Any, sharding: NamedSharding | int, /, *, capacity: sizes.Capacities = None, nrows: int | None = None
) -> tuple[Any, jax.Array]:
    """Cut the rows into runs with about equally many items, as the members of a stack: `(stack, is_real_row)`.

    Every array in the stack has a new leading axis. Members with fewer rows end in filler rows, which are empty, or
    zero in dense arrays. `is_real_row` is False on those, and is what `unshard` needs.

    Args:
        tree: A `Ragged`, an array, or a pytree of these with equally many rows.
        sharding: A `NamedSharding` that splits the first axis gives each device a member. The tree must then be
            concrete, and in a job of several processes each passes the same one. An int gives that many members where
            the tree lies, as micro-batches for `lax.scan`, and can be traced.
        capacity: The slots in each member: an int, a tuple for nested axes, or a dict of these by column. By default
            it is exact. When the lengths are traced it is required, and inner axes keep their capacity by default.
        nrows: The rows in each member. By default it is exact, or that of `tree` when the lengths are traced.

    Examples:
        >>> x = jrg.asarray([[1, 2, 3], [4], [], [5, 6]])
        >>> stack, is_real_row = jrg.shard(x, 2)
        >>> stack.tolist(), is_real_row.tolist()
        ([[[1, 2, 3], [], []], [[4], [], [5, 6]]], [[True, False, False], [True, True, True]])
        >>> sharding = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), jax.P("data"))
        >>> len(jrg.shard(x, sharding)[0]) == jax.device_count()
        True
    """
    op = "shard"
    is_count = isinstance(sharding, (int, np.integer, jax.Array))
    count = dtypes.static_int(op, "the number of members", sharding, 1) if is_count else shard_count(op, sharding)
    tree = map_fields(functools.partial(dtypes.as_operand, op), tree)
    limits = list(sizes.limits(op, tree, capacity))
    if nrows is not None:
        nrows, total = dtypes.static_int(op, "nrows", nrows), host.row_count(op, tree)
        if count * nrows < total:
            raise ValueError(
                f"jragged.{op}: {count} members of {nrows} rows cannot hold {total} rows. "
                f"Pass nrows={-(-total // count)} or more."
            )
    if isinstance(sharding, NamedSharding):
        return _on_devices(op, tree, sharding, limits, nrows)
    return micro_batches.cut(op, tree, count, limits, nrows)


def unshard(stack: Any, is_real_row: Any = None, /, *, device: Device | None = None) -> Any:
    """The real rows of a stack from `shard` or `batches`, or of results computed from it row by row, in order.

    In a job of several processes, each must call it, and each gets all the rows.

    Args:
        stack: A pytree of stacks, and of arrays whose two leading axes are members and rows.
        is_real_row: The mask that came with the stack. Leave it out to pass the pair `(stack, is_real_row)` as one.
        device: Where to put the result, by default on JAX's default device.

    Examples:
        >>> sharding = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), jax.P("data"))
        >>> stack, is_real_row = jrg.shard(jrg.asarray([[1, 2, 3], [4], [], [5, 6], [7]]), sharding)
        >>> jrg.unshard(stack.sum(axis=-1), is_real_row).tolist()
        [6, 4, 0, 11, 7]
    """
    op = "unshard"
    if is_real_row is None and isinstance(stack, tuple) and len(stack) == 2:
        stack, is_real_row = stack
    if getattr(is_real_row, "dtype", None) != np.dtype(bool) or is_ragged(is_real_row) or is_real_row.ndim != 2:
        raise TypeError(
            f"jragged.{op}: needs the boolean mask [members, rows] that came with the stack, as in "
            "stack, is_real_row = jragged.shard(x, sharding); jragged.unshard(stack, is_real_row)."
        )
    if device is not None:
        placement.require_device(op, device)
        placement.require_whole_rows(op, device, 0)
    stack, mask = host.fetch(op, jax.tree.map(placement.gathered, (stack, is_real_row)), keys=True)
    for field in host.fields(stack):
        if field.shape[:2] != mask.shape or (is_ragged(field) and stack_ndim(field) != 1) or not len(mask):
            raise ValueError(
                f"jragged.{op}: is_real_row has shape {mask.shape}, but an array has shape {field.shape}. "
                "Pass only results that have one entry a row."
            )
    # Where each run of real rows starts and stops: a run is copied whole.
    edges = [np.flatnonzero(np.diff(real, prepend=False, append=False)) for real in mask]
    parts = [host.take_ranges(op, host.member(stack, i), at[::2], at[1::2]) for i, at in enumerate(edges)]
    return host.put(op, host.join(parts), device)
