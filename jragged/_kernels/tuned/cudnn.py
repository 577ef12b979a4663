"""Attention by cuDNN, through `jax.nn.dot_product_attention` on padded rows.

Each row is a member of cuDNN's batch and its padding is zeros, so no NaN can cross from another row or a spare slot.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jragged._core import kernel_sets
from jragged._core.kernel_sets import Call
from jragged._kernels import slots
from jragged._kernels.along.segments import row_ids
from jragged._kernels.tuned import trial
from jragged._kernels.tuned.attention import option_lacking, qkv

_MOST_PADDING = 2.1
_ROUND = 8

_attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")


def _width(capacity: int, max_length: int) -> int:
    return -(-max(min(capacity, max_length), 1) // _ROUND) * _ROUND


def _padded(array: Array, offsets: Array, max_length: int) -> Array:
    position = slots.iota(_width(len(array), max_length))
    return slots.keep(position < jnp.diff(offsets)[:, None], slots.pick(array, offsets[:-1, None] + position))


def _unpadded(padded: Array, offsets: Array, partners: Array, capacity: int) -> Array:
    """The buffer of `padded`, with zeros in spare slots and in the rows that have no partners."""
    rows = row_ids(offsets, capacity)
    items = padded.at[rows, slots.iota(capacity) - slots.pick(offsets, rows)].get(mode="clip")
    return slots.keep(slots.pick(jnp.append(jnp.diff(partners) > 0, False), rows), items)


def _layer(q_offsets: Array, k_offsets: Array, params: Any) -> Any:
    """The function of padded queries, keys and values. cuDNN takes no empty row, so one gets an item of zeros."""

    def attend(q: Array, k: Array, v: Array) -> Array:
        return _attend(
            q,
            k,
            v,
            scale=params["scale"],
            is_causal=params["after"] == 0,
            query_seq_lengths=jnp.clip(jnp.diff(q_offsets), 1, q.shape[1]),
            key_value_seq_lengths=jnp.clip(jnp.diff(k_offsets), 1, k.shape[1]),
        )

    return attend


def forward(q: Array, k: Array, v: Array, q_offsets: Array, k_offsets: Array, **params: Any) -> list[Array]:
    pad = functools.partial(_padded, max_length=params["max_length"])
    result = _layer(q_offsets, k_offsets, params)(pad(q, q_offsets), pad(k, k_offsets), pad(v, k_offsets))
    # JAX rounds cuDNN's normalisers to 16 bits. Only higher derivatives read them, and otherwise XLA drops this call.
    _, normalisers = kernel_sets.definition("attention")(q, k, v, q_offsets, k_offsets, **params)
    return [_unpadded(result, q_offsets, k_offsets, len(q)), normalisers]


def backward(d_result: Array, _: Array, q: Array, k: Array, v: Array, *known: Array, **params: Any) -> list[Array]:
    q_offsets, k_offsets = known[2:]
    pad = functools.partial(_padded, max_length=params["max_length"])
    _, vjp = jax.vjp(_layer(q_offsets, k_offsets, params), pad(q, q_offsets), pad(k, k_offsets), pad(v, k_offsets))
    dq, *others = vjp(pad(d_result, q_offsets))
    return [_unpadded(dq, q_offsets, k_offsets, len(q)), *(_unpadded(x, k_offsets, q_offsets, len(k)) for x in others)]


def _try_out() -> None:
    arrays = np.random.default_rng(0).standard_normal((4, 3, 24, 2, 64)).astype(jnp.bfloat16)
    lengths = np.array([24, 1, 13], np.int32)
    is_live = np.arange(24) < lengths[:, None]

    def passes(attend: Any, d_result: Array, *qkv: Array) -> list[Array]:
        options = {"is_causal": True, "query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
        result, vjp = jax.vjp(functools.partial(attend, **options), *qkv)
        return [slots.keep(jnp.asarray(is_live), x).astype(jnp.float32) for x in (result, *vjp(d_result))]

    arrays[:, ~is_live] = 0
    run = jax.jit(passes, static_argnums=0)
    expected = run(jax.nn.dot_product_attention, *arrays.astype(np.float32))
    np.testing.assert_allclose(run(_attend, *arrays), expected, rtol=0.05, atol=0.1)


why_unusable = trial.on_first_use("calls of cuDNN", _try_out)


def lacks(call: Call) -> str | None:
    """Why cuDNN cannot do this attention or its gradient, or should not, or None."""
    params = call.params
    q, k, v = qkv(call)
    if call.platform != "gpu":
        return "it is for NVIDIA GPUs"
    if reason := option_lacking(call):
        return reason
    if q.dtype.name not in ("bfloat16", "float16"):
        return f"it takes bfloat16 or float16, not {q.dtype}"
    if k.shape != v.shape or k.shape[2] % 8 or k.shape[2] > 128:
        return "it takes heads of one size, which is a multiple of 8 up to 128"
    if params["before"] is not None or params["after"] not in (None, 0):
        return "it takes no window"
    if params["after"] == 0 and params["from_end"] and not params["is_self"]:
        return "it aligns a causal mask only at the start"
    if params["max_length"] is None:
        return "it needs max_length"
    if reason := trial.why_not_launchable(call):
        return reason
    nrows = len(call.operands[-1]) - 1
    if not 0 < nrows * sum(_width(len(x), params["max_length"]) for x in (q, k)) <= _MOST_PADDING * (len(q) + len(k)):
        return "padding would more than double the slots"
    return why_unusable()
