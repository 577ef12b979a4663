"""A user's function of one element, mapped over all of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged import _kernels as K
from jragged._core import dtypes, lowering
from jragged._core.closures import run_once
from jragged._ops.broadcast import nest, share_rows
from jragged._ops.structure import has_ragged, map_stack, require_ragged
from jragged._ragged import Ragged, levels


def fill_spares(values: Array, count: Array) -> Array:
    """`values` with a gradient-free copy of its first item in the spare slots.

    Whatever a function and its derivatives do with real data they then do there, so the zero cotangent of a spare
    slot meets no NaN on its way to a shared parameter.
    """
    first = lax.stop_gradient(values[:1])
    if lowering.varying_axes(count) and dtypes.is_inexact(values.dtype):
        # `unless_empty` cannot guard replicated parameters from an empty shard, and 1 suits most functions.
        first = K.keep_live(first, count, 1)
    return jnp.where(K.column(K.iota(len(values)) < count, values), values, first)


def unless_empty(shared: Any, count: Array) -> Any:
    """`shared`, with no gradient if `count` is 0, when there is no real item for `fill_spares` to copy."""
    if not isinstance(shared, jax.core.Tracer) or not dtypes.is_inexact(shared.dtype):
        return shared
    if lowering.varying_axes(count) - lowering.varying_axes(shared):
        # Inside shard_map, `f` was traced for a replicated value, and the mask would make it vary.
        return shared
    return jnp.where(count > 0, shared, lax.stop_gradient(shared))


def call_guarded(function: Callable[..., Any], count: Array, *operands: Any) -> Any:
    """`function(*operands)`, with `unless_empty` applied to all that it closes over, and spare results zeroed."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*operands)
    shared = [unless_empty(constant, count) for constant in traced.consts]
    results = jax.core.eval_jaxpr(traced.jaxpr, shared, *jax.tree.leaves(operands))
    return jax.tree.unflatten(jax.tree.structure(shapes), [K.keep_live(result, count) for result in results])


def map_elements(f: Callable[..., Any], /, *xs: Ragged) -> Any:
    """Apply `f` to each element: `[[f(a, b) for a, b in zip(r, s)] for r, s in zip(x, y)]`.

    An element is what the innermost ragged axis holds: a scalar, an array of the item axes, or a record's dict.

    Args:
        f: Plain JAX code for one element of each of `xs`. It may close over parameters. A dict result becomes a
            record, and a tuple a tuple of `Ragged`.
        xs: Arrays with the same row lengths.

    Examples:
        >>> x = jrg.asarray([[-1.0, 2.0], [3.0]])
        >>> jrg.map_elements(jax.nn.relu, x).tolist()
        [[0.0, 2.0], [3.0]]
    """
    op = "map_elements"
    if not xs:
        raise TypeError("jragged.map_elements: pass at least one Ragged after f.")
    ranks = {len(levels(require_ragged(op, x, "each of xs"))) for x in xs}
    if len(ranks) > 1 or any(has_ragged(x.flat_values) for x in xs):
        raise ValueError(
            f"jragged.{op}: every array and field must have the same ragged axes, but the shapes are "
            f"{[x.shape for x in xs]}. Broadcast or choose fields first."
        )

    def member(*xs: Ragged) -> Any:
        offsets, buffers = share_rows(op, xs, len(levels(xs[0])))
        count = offsets[-1][-1]
        buffers = jax.tree.map(lambda buffer: fill_spares(buffer, count), buffers)
        tree = call_guarded(jax.vmap(f), count, *buffers)
        return jax.tree.map(lambda values: nest(offsets, values), tree, is_leaf=lambda node: isinstance(node, dict))

    return run_once(op, lambda *xs: map_stack(op, member, *xs), *xs)
