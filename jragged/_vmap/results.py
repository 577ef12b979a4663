"""Turns the values that the cases of a row function give into arrays and `Ragged`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jragged import _kernels as K
from jragged._array import Ragged, wrap
from jragged._array.capacity import resize
from jragged._checks import checks
from jragged._core import dtypes
from jragged._core.keys import moved
from jragged._dispatch.broadcast import nest
from jragged._ops.reshaping.concatenate import concatenate
from jragged._vmap import sizes
from jragged._vmap.errors import NoRuleError
from jragged._vmap.interpreter import lookup
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.values import TIDY, Value, stored
from jragged._vmap.rules.shapes import reshaped
from jragged._vmap.tracing.cases import Form, RowFunction


class Piece(NamedTuple):
    """One result of some rows, as an array with an entry for every row, or as a `Ragged` whose other rows are empty."""

    rows: Array | None
    data: Any


class Part(NamedTuple):
    """One result of one case.

    Attributes:
        pair_count: For two length axes, the sum of the products of their sizes, if that is known.
    """

    batch: Batch
    value: Value
    pair_count: int | None


def _nested(batch: Batch, x: Value, pair_count: int | None, last: int) -> Ragged:
    """A `Ragged` with a ragged axis for each axis of `x` up to `last`."""
    axes = sizes.length_axes(x.shape)
    if len(axes) > 2:
        raise NoRuleError("it has three length axes")
    rows, live = K.iota(batch.nrows), jnp.ones(batch.nrows, bool)
    index: list[Array] = []
    levels, count, width = [], batch.nrows, 1
    for axis, size in enumerate(x.shape[: last + 1]):
        if axis not in axes:
            width *= size
        elif axis == axes[0]:
            count = batch.slots(size).capacity
        elif pair_count is not None:
            count = pair_count
        else:
            count *= batch.longest(size) or 0
        if count * width >= dtypes.MAX_SLOTS:
            raise OverflowError(
                f"jragged.vmap: a result of shape {x.shape} needs {count * width} slots. Work in batches."
            )
        levels.append(K.prefix(K.keep(live, K.gather(batch.counts(size), rows))))
        rows, *index = (K.expand(array, levels[-1], count * width) for array in (rows, *index))
        index.append(K.positions(levels[-1], count * width))
        live = K.iota(count * width) < levels[-1][-1]
    return nest(levels, lookup.read(batch, x, rows, dict(enumerate(index)), live))


def _ragged(form: Form, part: Part) -> Ragged:
    """The result of one case, in which the rows of the others are empty."""
    batch, x, pair_count = part
    if form.axes != (0,) or not sizes.is_length(x.shape[0]):
        return _nested(batch, x, pair_count, form.axes[-1])
    x, slots = stored(batch, x, 0), batch.slots(x.shape[0])
    data = jnp.squeeze(x.data, 1)
    return nest([slots.offsets], data if x.hint is TIDY else moved(lambda a: K.keep_live(a, slots.offsets[-1]), data))


def converted(batch: Batch, data: Array, dtype: Any) -> Array:
    """A case's result, with an entry for each row, in the dtype of all cases. Integers must not be lost on the way."""
    if data.dtype == dtype:
        return data
    found = data.astype(dtype)
    if not any(jnp.issubdtype(own, jnp.integer) for own in (data.dtype, dtype)) or data.dtype == jnp.bool_:
        return found
    bad = (found.astype(data.dtype) != data).any(tuple(range(1, data.ndim)))
    bad = bad if batch.kept is None else bad & batch.kept
    message = (
        f"jragged.vmap: for row {{0}} f returns a {data.dtype} that does not fit the {jnp.dtype(dtype)} of the other "
        "lengths. Return one dtype for every length, or skip short rows with min_length= and fill_value=."
    )
    return found + jnp.asarray(checks.require(bad.any(), ValueError, message, bad, explain=checks.at_first), dtype)


def piece_of(form: Form, part: Part) -> Piece:
    """The result of one case."""
    batch, x, _ = part
    if form.axes:
        rows = _ragged(form, part)
        return Piece(batch.kept, rows if rows.dtype == form.dtype else rows.astype(form.dtype))
    # A case may have a length axis whose size is the same in all of its rows.
    x = reshaped(batch, x, form.shape) if sizes.length_axes(x.shape) else x
    return Piece(batch.kept, converted(batch, stored(batch, x).data, form.dtype))


def merge(form: Form, pieces: Sequence[Piece], fill: Any, kept: Array | None) -> Any:
    """One result for all rows. If it is dense, it is `fill` in the rows that are not `kept`."""
    data = pieces[0].data
    if not form.axes:
        for rows, other in pieces[1:]:
            assert rows is not None
            data = jnp.where(K.column(rows, data), other, data)
        if kept is None or fill is None:
            return data
        return jnp.where(K.column(kept, data), data, jnp.broadcast_to(jnp.asarray(fill, data.dtype), data.shape))
    if len(pieces) == 1:
        return data
    joined = concatenate([piece.data for piece in pieces], axis=1)
    if form.size is None:
        return joined
    # The first case was given room for that size in every row, and so there is enough for the others too.
    return wrap(resize(joined.values, data.capacity), joined.offsets)


def fills_for(fill_value: Any, row: RowFunction) -> list[Any]:
    """For each result, what a skipped row gets, or None if that is not needed."""
    results, state = row.structure.children()
    if fill_value is None:
        return [None] * len(row.forms)
    try:
        fills = jax.tree.leaves(jax.tree.broadcast(fill_value, results.unflatten(range(results.num_leaves))))
    except ValueError:
        raise ValueError(
            f"jragged.vmap: fill_value must be one value, or have the structure of the result, {results}."
        ) from None
    pairs = zip(fills, row.forms, strict=False)
    found = [None if form.axes else dtypes.as_fill("vmap", fill, form.dtype) for fill, form in pairs]
    return found + [None] * state.num_leaves
