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
from jragged._core import dtypes
from jragged._dispatch.broadcast import nest
from jragged._ops.reshaping.concatenate import concatenate
from jragged._vmap import sizes
from jragged._vmap.errors import NoRuleError
from jragged._vmap.interpreter import lookup
from jragged._vmap.interpreter.batch import Batch, moved
from jragged._vmap.interpreter.values import TIDY, Value, stored
from jragged._vmap.rules.shapes import reshaped
from jragged._vmap.tracing.cases import Form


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


def _dense(form: Form, part: Part) -> Array:
    # A case may have a length axis whose size is the same in all of its rows.
    x = reshaped(part.batch, part.value, form.shape) if sizes.length_axes(part.value.shape) else part.value
    data = stored(part.batch, x).data
    return data if data.dtype == form.dtype else data.astype(form.dtype)


def merge(form: Form, parts: Sequence[Part], fill: Any, kept: Array | None) -> Any:
    """One result for all rows. If it is dense, it is `fill` in the rows that are not `kept`."""
    if not form.axes:
        data = _dense(form, parts[0])
        for part in parts[1:]:
            assert part.batch.kept is not None
            data = jnp.where(K.column(part.batch.kept, data), _dense(form, part), data)
        if kept is None or fill is None:
            return data
        return jnp.where(K.column(kept, data), data, jnp.broadcast_to(jnp.asarray(fill, data.dtype), data.shape))
    pieces = [_ragged(form, part) for part in parts]
    if len(pieces) == 1:
        return pieces[0]
    joined = concatenate([piece.astype(form.dtype) for piece in pieces], axis=1)
    if form.size is None:
        return joined
    # The first case was given room for that size in every row, and so there is enough for the others too.
    return wrap(resize(joined.values, pieces[0].capacity), joined.offsets)


def fills_for(fill_value: Any, structure: Any, dense_dtypes: Sequence[Any]) -> list[Any]:
    """For each result, what a skipped row gets, or None if that is not needed. A ragged one has None as its dtype."""
    if fill_value is None:
        return [None] * len(dense_dtypes)
    try:
        fills = jax.tree.leaves(jax.tree.broadcast(fill_value, structure.unflatten(range(len(dense_dtypes)))))
    except ValueError:
        raise ValueError(
            f"jragged.vmap: fill_value must be one value, or have the structure of the result, {structure}."
        ) from None
    return [
        own if own is None else dtypes.as_fill("vmap", fill, own) for fill, own in zip(fills, dense_dtypes, strict=True)
    ]
