"""Looking ids up in a table and pooling the rows, in one pass."""

from __future__ import annotations

import math
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jragged import _kernels as K
from jragged._array import Ragged, levels
from jragged._array.structure import numbers, require_ragged
from jragged._checks import checks
from jragged._core import dtypes
from jragged._dispatch.broadcast import nest, share_rows
from jragged._dispatch.compiling import compiled
from jragged._dispatch.stacks import map_stack


def _checked_offsets(op: str, ids: Array, offsets: Array, size: int) -> Array:
    def is_bad(ids: Array, count: Array) -> Array:
        return K.keep_live((ids < 0) | (ids >= size), count)

    return offsets + checks.require(
        K.any_true(is_bad(ids, offsets[-1])),
        IndexError,
        f"jragged.{op}: id {{1}} is out of range for a table of {size} rows. Filter the ids, or enlarge the table.",
        ids,
        offsets[-1],
        explain=lambda ids, count: checks.at_first(is_bad(ids, count), ids),
    )


@compiled
def _embedding_bag(table: Array, ids: Ragged, weights: Ragged | None, *, op: str, mode: str) -> Any:
    if table.ndim < 2 or mode not in ("sum", "mean", "max"):
        raise ValueError(
            f"jragged.{op}: table must be [rows, dim] and mode 'sum', 'mean' or 'max'; got {table.shape}, {mode!r}."
        )
    table = table.astype(dtypes.inexact(table.dtype))
    wide, item = dtypes.accumulator(table.dtype), table.shape[1:]

    def member(*xs: Ragged) -> Any:
        shapes = [numbers(op, x).shape[1:] for x in xs]
        if shapes[0] or shapes[-1] != item[: len(shapes[-1])] or len({len(levels(x)) for x in xs}) > 1:
            raise ValueError(
                f"jragged.{op}: ids and weights must have one scalar an item, but have {[x.shape for x in xs]}. "
                f"Weights may also have the leading axes of the table's items, {item}."
            )
        (*outer, offsets), (index, *given) = share_rows(op, xs, len(levels(ids)))
        dtypes.require_real(op, table, *given)
        index = dtypes.to_int32(dtypes.as_integers(op, "ids", index))
        offsets = _checked_offsets(op, index, offsets, len(table))
        heads, lengths = math.prod(shapes[-1]), jnp.diff(offsets)
        by_head = table.reshape(len(table), heads, math.prod(item[len(shapes[-1]) :]))
        factors = given[0].astype(wide).reshape(len(index), heads) if given else jnp.ones((len(index), 1), wide)
        if mode == "mean":
            factors = factors * K.expand(1 / jnp.maximum(lengths, 1).astype(wide), offsets, len(index))[:, None]
        if mode == "max":
            pooled = K.keep(lengths > 0, K.bag_max(by_head, factors, index, offsets))
        else:
            pooled = K.bag_sum(by_head, factors if given or mode == "mean" else None, index, offsets)
        return nest(outer, pooled.reshape(len(lengths), *item))

    return map_stack(op, member, ids, *([] if weights is None else [weights]))


def embedding_bag(
    table: ArrayLike, ids: Ragged, /, *, weights: Ragged | None = None, mode: Literal["sum", "mean", "max"] = "sum"
) -> Any:
    """Pool a table's rows by ragged ids, `[(table[i] * w[:, None]).sum(0) for i, w in zip(ids, weights)]`.

    The gathered rows are never written out. An empty bag gives zeros in every mode.

    Args:
        table: `[rows, dim]`, or with more axes, such as `[rows, heads, dim]`.
        ids: Rows of the table, from 0. One out of range raises.
        weights: A factor for each id, or for each id and head.
        mode: `"sum"`; `"mean"`, which divides by the bag's length; or `"max"`,
            where the first of ties gets the gradient.

    Examples:
        >>> table = jnp.array([[1.0, 0.0], [0.0, 1.0], [2.0, 2.0]])
        >>> jrg.nn.embedding_bag(table, jrg.asarray([[0, 1], [], [2]]), mode="mean").tolist()
        [[0.5, 0.5], [0.0, 0.0], [2.0, 2.0]]
    """
    op = "nn.embedding_bag"
    if isinstance(table, Ragged):
        raise TypeError(f"jragged.{op}: table must be a dense array, but is a Ragged. The table comes before the ids.")
    weights = None if weights is None else require_ragged(op, weights, "weights")
    return _embedding_bag(dtypes.as_operand(op, table), require_ragged(op, ids, "ids"), weights, op=op, mode=mode)
