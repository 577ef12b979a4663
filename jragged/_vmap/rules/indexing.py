"""Gathers, scatters and dynamic slices.

An index that is out of range on a length axis raises, unless `f` discards the item (see `deferred_bounds`). An explicit
`mode` of `"clip"`, `"fill"` or `"drop"` keeps its meaning, and `lax.dynamic_slice` moves its window inside, as in JAX.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.lax import GatherScatterMode as Mode

from jragged._core import dtypes, jax_internals
from jragged._vmap.errors import NoRuleError
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.bounded import bound_of, narrowed, widened
from jragged._vmap.interpreter.equations import Equation
from jragged._vmap.interpreter.evaluation import rule
from jragged._vmap.interpreter.lookup import Grid, filled, grid_over
from jragged._vmap.interpreter.values import Counted, Sorted, Value, compute, local, positions, stored
from jragged._vmap.rules.shapes import reshaped
from jragged._vmap.rules.slicing import changed_axes, corner, is_corner, run_from, window
from jragged._vmap.sizes import Shape, is_length, length_axes, replaced, unit, without

_SCATTERS = {
    "scatter": "set",
    "scatter-add": "add",
    "scatter-sub": "subtract",
    "scatter-mul": "multiply",
    "scatter-min": "min",
    "scatter-max": "max",
}


def _address(
    batch: Batch, x: Value, indices: Value, shape: Shape, numbers: Sequence[Sequence[int]], mode: Mode
) -> tuple[Grid, dict[int, Array], Any]:
    """For the result of a gather or the updates of a scatter: its grid, its positions in `x`, and which count."""
    window_axes, collapsed, started, x_heads, index_heads = numbers
    kept = [axis for axis in range(len(x.shape)) if axis not in (*collapsed, *x_heads)]
    windows = dict(zip(kept, window_axes, strict=True))
    whole = [
        a for a, to in windows.items() if a not in started and x.shape[a] == shape[to] and not is_length(shape[to])
    ]
    listed = [axis for axis in range(len(shape)) if axis not in window_axes]
    grid = Grid(batch, shape, [windows[axis] for axis in whole])
    starts, where = grid.load(indices, listed), True
    index = {axis: grid.position(listed[twin]) for axis, twin in zip(x_heads, index_heads, strict=True)}
    for axis in (a for a in range(len(x.shape)) if a not in whole and a not in x_heads):
        start = starts[..., list(started).index(axis)] if axis in started else grid.per_row(batch.size(0))
        last = grid.size(x.shape[axis] - (shape[windows[axis]] if axis in windows else 1))
        if mode == Mode.FILL_OR_DROP:
            where &= (start >= 0) & (start <= last)
        elif mode == Mode.CLIP or not is_length(x.shape[axis]):
            start = jnp.maximum(jnp.minimum(start, last), 0)
        index[axis] = start + grid.position(windows[axis]) if axis in windows else start
    return grid, index, where


def _per_row(batch: Batch, x: Value) -> Array:
    return dtypes.to_int32(stored(batch, x).data.reshape(batch.nrows))


@rule("gather", always=True)
def _gather(batch: Batch, eqn: Equation, x: Value, indices: Value) -> Value | list[Value]:
    spec, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    mode, fill = (Mode.FILL_OR_DROP, jnp.nan) if batch.in_quantile else (eqn.params["mode"], eqn.params["fill_value"])
    x_heads, index_heads = spec.operand_batching_dims, spec.start_indices_batching_dims
    listed = [axis for axis in range(len(eqn.shape)) if axis not in spec.offset_dims]
    kept = [axis for axis in range(len(x.shape)) if axis not in (*spec.collapsed_slice_dims, *x_heads)]
    to = dict(zip([*kept, *x_heads], [*spec.offset_dims, *(listed[axis] for axis in index_heads)], strict=True))
    cut = {*changed_axes(x.shape, sizes), *(a for a in spec.start_index_map if is_length(x.shape[a]))} - {*x_heads}
    # A row's table is read in place: `local` would copy it for each index.
    if not cut and not (x.mapped and not x.axes and indices.axes and not indices.is_pairwise):
        bind = eqn.with_params(slice_sizes=unit(sizes), indices_are_sorted=False, unique_indices=False).bind
        return local(batch, bind, [x, indices], eqn.results, [to, listed], linear=True)
    if is_corner(x, sizes) and len(indices.shape) == 1 and not length_axes(indices.shape) and mode != Mode.FILL_OR_DROP:
        starts = [Value(jnp.int32(0), ())] * len(x.shape)
        for i, axis in enumerate(spec.start_index_map):
            starts[axis] = Value(indices.data[..., i], (), indices.mapped)
        return reshaped(batch, corner(batch, x, starts, tuple(sizes)), eqn.shape)
    if indices.shape == (1,) and mode == Mode.PROMISE_IN_BOUNDS and not spec.collapsed_slice_dims:
        [axis] = spec.start_index_map
        if is_length(x.shape[axis]) and replaced(x.shape, axis, sizes[axis]) == tuple(sizes):
            if isinstance(indices.hint, Counted):
                return run_from(batch, x, axis, indices.hint.expression, sizes[axis])
            return window(batch, x, axis, _per_row(batch, indices), sizes[axis])
    if isinstance(x.hint, Sorted) and isinstance(indices.hint, Counted) and spec.collapsed_slice_dims == (x.hint.axis,):
        if isinstance(at := indices.hint.expression, int) and at >= 0 and spec.start_index_map == (x.hint.axis,):
            zero = batch.require_long_enough(batch.counts(x.shape[x.hint.axis]) <= at, "an index")
            x, indices = x.hint.first(at + 1), Value(indices.data + zero, indices.shape, indices.mapped)
    numbers = spec.offset_dims, spec.collapsed_slice_dims, spec.start_index_map, x_heads, index_heads

    def read(indices: Value, shape: Shape) -> Value:
        grid, index, where = _address(batch, x, indices, shape, numbers, mode)
        return (
            filled(batch, *grid.read(x, index, where), fill)
            if mode == Mode.FILL_OR_DROP
            else grid.read_checked(x, index)
        )

    for axis in indices.axes if indices.is_pairwise else ():
        if most := bound_of(size := indices.shape[axis]):  # As that of each item's nearest neighbours is.
            found = read(widened(batch, indices, axis, most), replaced(eqn.shape, listed[axis], most))
            return narrowed(batch, found, listed[axis], size)
    return read(indices, eqn.shape)


def _with_slice_replaced(batch: Batch, x: Value, axis: int, index: Value, items: Value) -> Value:
    """`x.at[index].set(items)` on one `axis`, item by item, which suits two length axes, and a fused loop."""
    operands = [
        positions(batch, x.shape, axis),
        reshaped(batch, index, ()),
        reshaped(batch, items, replaced(x.shape, axis, 1)),
        x,
    ]
    return compute(batch, lambda at, index, new, old: jnp.where(at == index, new, old), operands, x.shape, x.dtype)


@rule(*_SCATTERS)
def _scatter(batch: Batch, eqn: Equation, x: Value, indices: Value, updates: Value) -> Value:
    if eqn.name == "scatter" and jax_internals.applies_a_function(eqn.params):
        raise NoRuleError("x.at[...].apply is not supported")
    mode, spec = eqn.params["mode"], eqn.params["dimension_numbers"]
    is_one_slice = indices.shape == (1,) and spec.inserted_window_dims == spec.scatter_dims_to_operand_dims
    is_better = len(length_axes(x.shape)) == 2 or (batch.fuses and length_axes(x.shape) == [*spec.inserted_window_dims])
    if eqn.name == "scatter" and is_one_slice and mode == Mode.FILL_OR_DROP and is_better:
        if updates.shape == without(x.shape, spec.inserted_window_dims):
            return _with_slice_replaced(batch, x, spec.inserted_window_dims[0], indices, updates)
    grid, index, where = _address(batch, x, indices, updates.shape, spec, mode)
    index = index if mode == Mode.FILL_OR_DROP else dict(grid.checked(x, index))
    return grid.write(x, index, updates, _SCATTERS[eqn.name], where)


def _box(batch: Batch, x: Value, starts: Sequence[Value], shape: Shape) -> tuple[Grid, Mapping[int, Array]]:
    """The positions in `x` of a dynamic slice of `shape`."""
    axes = [axis for axis, size in enumerate(shape) if size != x.shape[axis]]
    grid, index = grid_over(batch, x, shape, axes)
    for axis in axes:
        index[axis] += jnp.maximum(jnp.minimum(grid.load(starts[axis]), grid.size(x.shape[axis] - shape[axis])), 0)
    return grid, index


@rule("dynamic_slice", always=True)
def _dynamic_slice(batch: Batch, eqn: Equation, x: Value, *starts: Value) -> Value | list[Value]:
    if is_corner(x, eqn.shape):
        return corner(batch, x, starts, eqn.shape)
    if changed_axes(x.shape, eqn.shape):
        grid, index = _box(batch, x, starts, eqn.shape)
        return grid.read_checked(x, index)
    bind = eqn.with_params(slice_sizes=unit(eqn.shape)).bind
    return local(batch, bind, [x, *_without_lengths(x, starts)], eqn.results, linear=True)


@rule("dynamic_update_slice")
def _dynamic_update(batch: Batch, eqn: Equation, x: Value, updates: Value, *starts: Value) -> Value | list[Value]:
    if changed_axes(x.shape, updates.shape):
        grid, index = _box(batch, x, starts, updates.shape)
        return grid.write(x, grid.checked(x, index), updates, "set")
    return local(batch, eqn.bind, [x, updates, *_without_lengths(x, starts)], eqn.results)


def _without_lengths(x: Value, starts: Sequence[Value]) -> list[Value]:
    """`starts` with a shared zero on the length axes, which are taken whole: one for each row would force a gather."""
    return [Value(jnp.zeros((), s.dtype), ()) if a in length_axes(x.shape) else s for a, s in enumerate(starts)]
