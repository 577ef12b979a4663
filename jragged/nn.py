"""Neural-network layers on packed rows."""

from __future__ import annotations

import math
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jragged import _kernels as K
from jragged._core import checks, dtypes
from jragged._ragged import Ragged, levels
from jragged._ragged.broadcast import nest, share_rows
from jragged._ragged.capacity import require_room
from jragged._ragged.dispatch import compiled
from jragged._ragged.structure import map_stack, numbers, require_ragged, rowwise

__all__ = ["attention", "embedding_bag"]


def _require_real(op: str, *arrays: Array) -> None:
    if any(jnp.iscomplexobj(array) for array in arrays):
        raise TypeError(f"jragged.{op}: the operands must be real, but have {[a.dtype.name for a in arrays]}.")


@rowwise
def _attention(
    q: Ragged, k: Ragged, v: Ragged, factor: Any, *, op: str, scale: float | None, band: Any, max_length: int | None
) -> Ragged:
    rank = len(levels(q))
    shapes = [numbers(op, x).shape[1:] for x in (q, k, v)]
    if (
        any(len(levels(x)) != rank or x.nrows != q.nrows for x in (k, v))
        or any(len(shape) != 2 for shape in shapes)
        or shapes[0][1] != shapes[1][1]
        or shapes[1][0] != shapes[2][0]
        or 0 in shapes[1]
        or shapes[0][0] % shapes[1][0]
    ):
        raise ValueError(
            f"jragged.{op}: got the shapes {q.shape}, {k.shape} and {v.shape}. Each must be (nrows, None, heads, dim), "
            "with one dim for q and k, and for k and v one number of heads, which divides that of q."
        )
    outer, (q, k, v) = share_rows(op, [q, k, v], rank - 1)
    [key_offsets], (keys, values) = share_rows(op, [k, v], 1)
    _require_real(op, q.values, keys, values)
    dtype = dtypes.inexact(jnp.result_type(q.values, keys, values))
    queries = q.values.astype(dtype)
    if factor is not None:
        queries = K.keep_live(queries, q.offsets[-1]) * factor.astype(dtype)
    scale = shapes[0][1] ** -0.5 if scale is None else scale
    arrays = queries, keys.astype(dtype), values.astype(dtype)
    query_offsets = q.offsets
    if max_length is not None:
        longest = jnp.maximum(K.longest(query_offsets), K.longest(key_offsets))
        query_offsets += require_room(op, longest, max_length, "the longest row has", "max_length")
    options = {"scale": scale, "before": band[0], "after": band[1], "max_length": max_length}
    return nest([*outer, q.offsets], K.attention(*arrays, query_offsets, key_offsets, **options))


def attention(
    q: Ragged,
    k: Ragged,
    v: Ragged,
    /,
    *,
    is_causal: bool = False,
    scale: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    max_length: int | None = None,
) -> Ragged:
    """`jax.nn.dot_product_attention` on each row, with no padding.

    Memory is linear in the tokens, forward and backward, and time follows the sum of the squared lengths. A query that
    sees no key gives zeros.

    Args:
        q: Queries, `(nrows, None, heads, dim)`.
        k: Keys, with as many rows. Their lengths may differ from those of `q`, and their heads may be a divisor of its.
        v: Values, with the row lengths and heads of `k`.
        is_causal: The query at position `i` sees the keys up to position `i`.
        scale: The factor on the logits, by default `dim ** -0.5`.
        local_window_size: How many positions before and after its own a query sees: one number, or one for each.
        max_length: A bound on the rows of `q` and `k`; a longer one raises. On a GPU or TPU it makes every loop static,
            so the device never waits for the host, and time follows the tokens times this bound.

    Examples:
        >>> x = jrg.asarray([jnp.ones((3, 2, 8)), jnp.ones((5, 2, 8))])
        >>> jrg.nn.attention(x, x, x, is_causal=True).shape
        (2, None, 2, 8)
    """
    op = "nn.attention"
    window = dtypes.MAX_SLOTS - 1 if local_window_size is None else local_window_size
    sides = window if isinstance(window, (tuple, list)) else (window, window)
    if len(sides) != 2:
        raise ValueError(f"jragged.{op}: local_window_size must be one int or two, but is {window}.")
    if scale is not None and np.ndim(scale):
        raise ValueError(f"jragged.{op}: scale must be a scalar, but has shape {np.shape(scale)}. Multiply q instead.")
    before, after = (dtypes.static_int(op, "local_window_size", side) for side in sides)
    factor = scale if isinstance(scale, Array) else None
    static = None if scale is None else 1.0 if factor is not None else float(scale)  # type: ignore[arg-type]
    q, k, v = (require_ragged(op, x, name) for x, name in zip((q, k, v), "qkv", strict=True))
    most = None if max_length is None else dtypes.static_int(op, "max_length", max_length)
    return _attention(q, k, v, factor, op=op, scale=static, band=(before, 0 if is_causal else after), max_length=most)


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
        _require_real(op, table, *given)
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
            pooled = K.bag_sum(by_head, factors, index, offsets)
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
