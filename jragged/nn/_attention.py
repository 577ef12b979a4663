"""Attention inside each row: its options, and the checks on its operands."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jragged import _kernels as K
from jragged._array import Ragged, levels, stack_ndim
from jragged._array.capacity import require_room
from jragged._array.structure import numbers, require_ragged
from jragged._core import dtypes
from jragged._dispatch.broadcast import nest, share_rows
from jragged._dispatch.compiling import compiled
from jragged._dispatch.keys import Draws, member_words, require_key
from jragged._dispatch.stacks import map_stack
from jragged.nn import _scores


class _Options(NamedTuple):
    """The static parameters of the kernel."""

    scale: float | None
    before: int
    after: int
    from_end: bool
    max_length: int | None
    score_mod: _scores.TracedScoreMod | None


class _Shared(NamedTuple):
    """The operands that all the members of a stack share. Those that a call does not need are None."""

    factor: Array | None
    dropout_rate: Any
    constants: list[Array]
    slots: Array | None


def _require_shapes(op: str, q: Ragged, k: Ragged, v: Ragged) -> None:
    shapes = [numbers(op, x).shape[1:] for x in (q, k, v)]
    if (
        any(len(levels(x)) != len(levels(q)) or x.nrows != q.nrows for x in (k, v))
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


def _noise(draws: Draws, q: Ragged, rate: Any) -> Array:
    """For each query and head, two random words and the threshold below which a weight is dropped."""
    words = draws.words(levels(q), q.flat_values.shape[:2])
    threshold = jnp.round(jnp.clip(jnp.asarray(rate, jnp.float32), 0, 1) * 2**K.NOISE_BITS).astype(jnp.uint32)
    return jnp.stack([*words, jnp.broadcast_to(threshold, words[0].shape)], axis=-1)


def _member(op: str, options: _Options, shared: _Shared, q: Ragged, k: Ragged, v: Ragged, words: Any) -> Ragged:
    _require_shapes(op, q, k, v)
    outer, (q, k, v) = share_rows(op, [q, k, v], len(levels(q)) - 1)
    [key_offsets], (keys, values) = share_rows(op, [k, v], 1)
    dtypes.require_real(op, q.values, keys, values)
    dtype = dtypes.inexact(jnp.result_type(q.values, keys, values))
    queries, query_offsets = q.values.astype(dtype), q.offsets
    if shared.factor is not None:
        queries = K.keep_live(queries, query_offsets[-1]) * shared.factor.astype(dtype)
    if options.scale is None:
        options = options._replace(scale=queries.shape[2] ** -0.5)
    if options.max_length is not None:
        longest = jnp.maximum(K.longest(query_offsets), K.longest(key_offsets))
        checked = query_offsets + require_room(op, longest, options.max_length, "the longest row has", "max_length")
        # A kernel knows self-attention by its one array of offsets.
        query_offsets, key_offsets = checked, checked if key_offsets is query_offsets else key_offsets
    noise = None if words is None else _noise(Draws(op, words), nest(outer, q), shared.dropout_rate)
    arrays = queries, keys.astype(dtype), values.astype(dtype), query_offsets, key_offsets
    mixed = K.attention(*arrays, index=shared.slots, noise=noise, constants=shared.constants, **options._asdict())
    return nest([*outer, q.offsets], mixed)


@compiled
def _attention(q: Ragged, k: Ragged, v: Ragged, key: Any, shared: _Shared, *, op: str, options: _Options) -> Ragged:
    words = None if key is None else member_words(op, key, max(q, k, v, key=stack_ndim))
    return map_stack(op, lambda *operands: _member(op, options, shared, *operands), q, k, v, words)


def _window(op: str, local_window_size: Any) -> list[int]:
    window = dtypes.MAX_SLOTS - 1 if local_window_size is None else local_window_size
    sides = window if isinstance(window, (tuple, list)) else (window, window)
    if len(sides) != 2:
        raise ValueError(f"jragged.{op}: local_window_size must be one int or two, but is {window}.")
    return [dtypes.static_int(op, "local_window_size", side) for side in sides]


def _has_dropout(op: str, rate: Any, key: Any) -> bool:
    if np.ndim(rate) or not (isinstance(rate, Array) or 0 <= rate <= 1):
        raise ValueError(f"jragged.{op}: dropout_rate is {rate}, but must be one number between 0 and 1.")
    if not isinstance(rate, Array) and rate == 0:
        return False
    require_key(op, key, "with a dropout_rate, key")
    return True


def attend(
    op: str,
    q: Ragged,
    k: Ragged,
    v: Ragged,
    index: Array | None,
    /,
    *,
    is_causal: bool,
    align: str,
    scale: Any = None,
    local_window_size: Any = None,
    max_length: int | None = None,
    score_mod: _scores.ScoreMod | None = None,
    dropout_rate: Any = 0.0,
    key: Array | None = None,
) -> Ragged:
    """`attention`. With an `index`, the rows of `k` and `v` cut that up, and it names slots of their buffers."""
    q, k, v = (require_ragged(op, x, name) for x, name in zip((q, k, v), "qkv", strict=True))
    before, after = _window(op, local_window_size)
    if align not in ("start", "end"):
        raise ValueError(f"jragged.{op}: align must be 'start' or 'end', but is {align!r}.")
    if scale is not None and np.ndim(scale):
        raise ValueError(f"jragged.{op}: scale must be a scalar, but has shape {np.shape(scale)}. Multiply q instead.")
    factor = None
    if isinstance(scale, Array):
        factor, scale = scale, 1.0
    if not _has_dropout(op, dropout_rate, key):
        dropout_rate = key = None
    traced, constants = None, list[Array]()
    if score_mod is not None:
        dtype = dtypes.inexact(jnp.result_type(*(numbers(op, x) for x in (q, k, v))))
        traced, constants = _scores.trace(op, score_mod, dtypes.accumulator(dtype))
    options = _Options(
        scale=None if scale is None else float(scale),
        before=before,
        after=0 if is_causal else after,
        from_end=align == "end",
        max_length=None if max_length is None else dtypes.static_int(op, "max_length", max_length),
        score_mod=traced,
    )
    return _attention(q, k, v, key, _Shared(factor, dropout_rate, constants, index), op=op, options=options)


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
    align: Literal["start", "end"] = "start",
    score_mod: _scores.ScoreMod | None = None,
    dropout_rate: ArrayLike = 0.0,
    key: Array | None = None,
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
        align: With `"start"`, a row's first query has the position of its first key. With `"end"`, its last query has
            that of its last key, as new tokens do that follow a prefix.
        score_mod: `score_mod(score, row, head, query_position, key_position)` takes scalars, and returns the score that
            the softmax gets; `-inf` masks. Arrays that it closes over get gradients.
        dropout_rate: The probability that a weight is zeroed. The others are scaled by `1 / (1 - dropout_rate)`.
        key: The PRNG key for dropout: one, or one a row.

    Examples:
        >>> x = jrg.asarray([jnp.ones((3, 2, 8)), jnp.ones((5, 2, 8))])
        >>> jrg.nn.attention(x, x, x, is_causal=True).shape
        (2, None, 2, 8)
    """
    return attend(
        "nn.attention",
        *(q, k, v, None),
        is_causal=is_causal,
        align=align,
        scale=scale,
        local_window_size=local_window_size,
        max_length=max_length,
        score_mod=score_mod,
        dropout_rate=dropout_rate,
        key=key,
    )
