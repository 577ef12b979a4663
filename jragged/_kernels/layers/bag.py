"""Gather-reduce: combine a table's rows by ragged ids without writing the gathered rows out.

A table is `[rows, heads, dim]`, and weights are `[capacity, heads]`, in the table's accumulator dtype.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jragged._core import dtypes
from jragged._core.kernel_sets import Spec
from jragged._kernels import slots
from jragged._kernels.along.segments import row_ids
from jragged._kernels.kernel import Kernel, jvp_of
from jragged._kernels.moving.gather import gather, gather_columns, group


def _pooled(table: Spec, weights: Spec, ids: Spec, offsets: Spec, **_: bool) -> Spec:
    return Spec((offsets.shape[0] - 1, *table.shape[1:]), table.dtype)


_sum = Kernel("bag_sum", _pooled)
_max = Kernel("bag_max", lambda *xs: (_pooled(*xs), Spec(_pooled(*xs).shape, jnp.int32)))
_dots = Kernel(
    "bag_dots", lambda table, rows, ids, offsets: Spec((len(ids), table.shape[1]), dtypes.accumulator(table.dtype))
)


def bag_sum(table: Array, weights: Array | None, ids: Array, offsets: Array) -> Array:
    """Each row's sum of `weights[j] * table[ids[j]]`. None stands for ones, which a kernel need not read."""
    if weights is None:
        ones = jnp.ones((ids.shape[0], table.shape[1]), dtypes.accumulator(table.dtype))
        return _sum(table, ones, ids, offsets, is_weighted=False)
    return _sum(table, weights, ids, offsets, is_weighted=True)


def bag_max(table: Array, weights: Array, ids: Array, offsets: Array) -> Array:
    """Each row's maximum of `weights[j] * table[ids[j]]`. The gradient goes to the first item that reaches it."""
    return _max.bind(table, weights, ids, offsets)[0]


def _by_id(rows: Array, weights: Array, ids: Array, offsets: Array, size: int) -> Array:
    """The transpose of `bag_sum` in its table, which is a `bag_sum` of `rows` over the slots grouped by id."""
    order, groups = group(slots.keep_live(ids, offsets[-1], -1), size)
    return bag_sum(rows, gather(weights, order, unique=True), gather(row_ids(offsets, len(ids)), order), groups)


_sum.deflinear(0, 1)
_dots.deflinear(0, 1)


@_sum.deftranspose
def _sum_transpose(cotangents: Any, table: Any, weights: Any, ids: Array, offsets: Array, **_: bool) -> Any:
    if isinstance(table, Spec):
        return {0: _by_id(cotangents[0], weights, ids, offsets, table.shape[0])}
    return {1: _dots(table, cotangents[0], ids, offsets)}


@_dots.deftranspose
def _dots_transpose(cotangents: Any, table: Any, rows: Any, ids: Array, offsets: Array) -> Any:
    if isinstance(table, Spec):
        return {0: _by_id(rows, cotangents[0], ids, offsets, table.shape[0])}
    return {1: bag_sum(table, cotangents[0], ids, offsets)}


@_max.defjvp
def _max_jvp(primals: Sequence[Array], tangents: Sequence[Array | None]) -> Any:
    peak, slot = _max.bind(*primals)
    winners = jnp.where(slot < 0, -1, gather_columns(primals[2][:, None, None], slot))

    def won(table: Array, weights: Array) -> Array:
        factors = gather_columns(weights[:, :, None], slot)
        return (gather_columns(table, winners).astype(weights.dtype) * factors).astype(table.dtype)

    return (peak, slot), (jvp_of(won, primals[:2], tangents[:2])[1], None)
