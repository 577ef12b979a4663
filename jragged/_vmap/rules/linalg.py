"""Factorisations and solves along a length axis.

Each row's matrix is padded to the longest with an identity, which leaves its own factors as they are, and JAX's batched
routine does the rest. So one compilation serves all lengths, at the cost in time of padding.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged import _kernels as K
from jragged._vmap.errors import NeedsBoundError, NoRuleError
from jragged._vmap.interpreter import lookup
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.bounded import narrowed
from jragged._vmap.interpreter.equations import Equation
from jragged._vmap.interpreter.evaluation import rule
from jragged._vmap.interpreter.values import Type, Value, local, positions, stored
from jragged._vmap.rules.others import on_items
from jragged._vmap.sizes import Shape, is_length, length_axes, unit

# Beyond this many padded elements, a trace for each length is the better way.
_MOST_ELEMENTS = 2**28


def _padded_shape(batch: Batch, shape: Shape) -> tuple[int, ...]:
    if batch.max_length is None:
        raise NeedsBoundError("f factorises or solves with a matrix whose size is a row's length")
    found = tuple(max(batch.longest(size) or 0, 1) if is_length(size) else size for size in shape)
    if len(length_axes(shape)) > 2 or batch.nrows * math.prod(found) > _MOST_ELEMENTS:
        raise NoRuleError("its matrices would be too large once they are padded to the longest. Work in batches")
    return found


def _padded(batch: Batch, x: Value, *, with_identity: bool = False) -> Array:
    """`x` for each row, with zeros after its own items, or an identity. A row that does not count has only those."""
    shape = _padded_shape(batch, x.shape)
    axes = length_axes(x.shape)
    grid = (batch.nrows, *(shape[axis] for axis in axes))
    rows = lax.broadcasted_iota(jnp.int32, grid, 0)
    index = {axis: lax.broadcasted_iota(jnp.int32, grid, 1 + i) for i, axis in enumerate(axes)}
    valid = jnp.ones(grid, bool) if batch.active is None else jnp.broadcast_to(K.column(batch.active, rows), grid)
    for axis in axes:
        valid &= index[axis] < K.column(batch.counts(x.shape[axis]), rows)
    items = lookup.read(batch, x if axes else stored(batch, x), rows, index, valid)
    items, valid = (
        jnp.moveaxis(array, range(1, len(grid)), [1 + axis for axis in axes])
        for array in (items, K.column(valid, items))
    )
    return jnp.where(valid, items, jnp.eye(shape[-2], shape[-1], dtype=x.dtype)) if with_identity else items


def _cut(batch: Batch, padded: Array, shape: Shape) -> Value:
    """The value of `shape` that `padded` holds for each row."""
    axes = length_axes(shape)
    if len(axes) < 2:
        whole = Value(padded, padded.shape[1:], True)
        return narrowed(batch, whole, axes[0], shape[axes[0]]) if axes else whole
    # A value with two length axes is never stored, so each pair of positions looks its item up in one shared table.
    table = jnp.moveaxis(padded, [1 + axis for axis in axes], [1, 2])

    def look_up(table: Array, *index: Array) -> list[Array]:
        return [table[tuple(at.reshape(()) for at in index)].reshape(unit(shape))]

    index = [Value(K.iota(batch.nrows), (), True), *(positions(batch, shape, axis) for axis in axes)]
    return local(batch, look_up, [Value(table, table.shape), *index], [Type(shape, padded.dtype)], linear=True)[0]


def _is_along_a_length(operands: Sequence[Value]) -> bool:
    return any(length_axes(x.shape[-2:]) for x in operands)


@rule("cholesky", "lu", "triangular_solve")
def _with_a_square_matrix(batch: Batch, eqn: Equation, a: Value, *others: Value) -> list[Value]:
    """Padding is never a pivot for a real column: there it has only zeros."""
    if not _is_along_a_length([a, *others]):
        return on_items(batch, eqn, a, *others)
    if a.shape[-2] != a.shape[-1]:
        raise NoRuleError("along a length axis its matrix must be square")
    operands = [_padded(batch, a, with_identity=True), *(_padded(batch, x) for x in others)]
    results = jax.vmap(eqn.bind)(*operands)
    return [_cut(batch, padded, out.shape) for padded, out in zip(results, eqn.results, strict=True)]


@rule("qr")
def _qr(batch: Batch, eqn: Equation, a: Value) -> list[Value]:
    """Rows of zeros under a tall matrix change neither R nor its own rows of Q."""
    if not _is_along_a_length([a]):
        return on_items(batch, eqn, a)
    if is_length(a.shape[-1]) or is_length(eqn.results[1].shape[-2]):
        raise NoRuleError("along a length axis it needs a matrix that is known to be tall. Pass min_length=")
    padded = _padded(batch, a)
    if batch.active is not None:  # A matrix of zeros has no finite gradient.
        padded = jnp.where(
            K.column(batch.active, padded), padded, jnp.eye(padded.shape[-2], padded.shape[-1], dtype=a.dtype)
        )
    results = jax.vmap(eqn.bind)(padded)
    return [_cut(batch, own, out.shape) for own, out in zip(results, eqn.results, strict=True)]
