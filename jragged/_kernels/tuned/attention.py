"""Attention by a flash kernel over the whole buffer, in which each query sees one range of the keys."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jragged._core.kernel_sets import Call, Spec
from jragged._kernels import slots
from jragged._kernels.along.segments import row_ids
from jragged._kernels.layers.pairs import Band
from jragged._kernels.tuned.sealing import unsafe_rows

_SMALL = 2048  # Up to this capacity, a kernel that skips nothing is still quick.
_MOST_VISITS_ON_TPU = 2**14  # All of splash's tables must fit in about 1 MiB of scalar memory.
TPU_BLOCK = 512


class Layout(NamedTuple):
    """Which keys each query sees.

    Attributes:
        q_offsets: The rows of the queries.
        k_offsets: The rows of the keys.
        q_rows: The row of each query. Spare slots have the number of rows.
        k_rows: Likewise for the keys.
        level: The slot of the key that each query is level with. It may lie outside the row.
        first: The slot of the first key that each query sees. It never falls from one query to the next.
        stop: The slot after the last. It never falls either.
        band: The window around `level`.
        max_length: A bound on the rows.
        is_self: Whether the queries and the keys have the same rows, in the same slots.
    """

    q_offsets: Array
    k_offsets: Array
    q_rows: Array
    k_rows: Array
    level: Array
    first: Array
    stop: Array
    band: Band
    max_length: int | None
    is_self: bool

    @property
    def reach(self) -> tuple[int, int] | None:
        """How many slots before and after its own a query's keys can lie, if that is known."""
        return _reach(self.band, self.max_length) if self.is_self else None


def _reach(band: Band, max_length: int | None) -> tuple[int, int] | None:
    before, after = (min((n for n in (side, max_length) if n is not None), default=None) for side in band[:2])
    return None if before is None or after is None else (before, after)


def _band(params: Any) -> Band:
    return Band(params["before"], params["after"], params["from_end"])


def _layout(q: Array, k: Array, q_offsets: Array, k_offsets: Array, params: Any) -> Layout:
    band, is_self, rows = _band(params), params["is_self"], row_ids(q_offsets, len(q))
    begin, end = (jnp.clip(slots.pick(k_offsets, rows + i), 0, len(k)) for i in (0, 1))
    level = slots.iota(len(q)) + (end if band.from_end else begin) - slots.pick(q_offsets, rows + band.from_end)
    first = begin if band.before is None else jnp.clip(level - band.before, begin, end)
    stop = end if band.after is None else jnp.clip(level + 1 + band.after, begin, end)
    k_rows = rows if is_self else row_ids(k_offsets, len(k))
    return Layout(q_offsets, k_offsets, rows, k_rows, level, first, stop, band, params["max_length"], is_self)


def _marked(array: Array, is_used: Array, is_unsafe: Array) -> Array:
    """A kernel's result, with NaN in the rows that it was not given, and zeros in the slots that meet no other."""
    return slots.keep(is_used, slots.keep(~is_unsafe, array, jnp.nan))


def _sealed(layout: Layout, queries: Sequence[Array], keys: Sequence[Array]) -> tuple[Array, Array, list[Array]]:
    """Which queries and which keys are unsafe, and the arrays with zeros there."""
    sides = (layout.q_rows, queries), (layout.k_rows, keys)
    unsafe = unsafe_rows(len(layout.q_offsets) - 1, *sides)
    flags = [slots.pick(unsafe, rows) for rows, _ in sides]
    safe = [slots.keep(~flag, array) for flag, (_, arrays) in zip(flags, sides, strict=True) for array in arrays]
    return flags[0], flags[1], safe


def forward(library: Any, q: Array, k: Array, v: Array, q_offsets: Array, k_offsets: Array, **params: Any) -> Any:
    layout = _layout(q, k, q_offsets, k_offsets, params)
    is_unsafe, _, (q, k, v) = _sealed(layout, [q], [k, v])
    found = library.attention(q, k, v, layout, params["scale"])
    return [_marked(array, layout.first < layout.stop, is_unsafe) for array in found]


def backward(
    library: Any, d_result: Array, _: Array, q: Array, k: Array, v: Array, *known: Array, **params: Any
) -> Any:
    result, _, q_offsets, k_offsets = known
    layout = _layout(q, k, q_offsets, k_offsets, params)
    sees = layout.first < layout.stop
    # A row whose scores overflowed shows in its result.
    q_unsafe, k_unsafe, (q, d_result, _, k, v) = _sealed(layout, [q, slots.keep(sees, d_result), result], [k, v])
    dq, dk, dv = library.attention_gradient(q, k, v, d_result, layout, params["scale"])
    is_seen = slots.pick(jnp.append(jnp.diff(q_offsets) > 0, False), layout.k_rows)
    return _marked(dq, sees, q_unsafe), _marked(dk, is_seen, k_unsafe), _marked(dv, is_seen, k_unsafe)


def _has_reach(call: Call) -> bool:
    return call.params["is_self"] and _reach(_band(call.params), call.params["max_length"]) is not None


def qkv(call: Call) -> Sequence[Spec]:
    """The types of the queries, keys and values, in attention or its gradient."""
    return call.operands[:3] if call.kernel == "attention" else call.operands[2:5]


def _capacity(call: Call) -> int:
    return max(len(x) for x in qkv(call))


def _visits_on_tpu(call: Call) -> int:
    """The entries in each of splash's tables, which list the blocks of keys that each block of queries may visit."""
    blocks = math.ceil(_capacity(call) / TPU_BLOCK)
    reach = _reach(_band(call.params), call.params["max_length"])
    if reach is None or not call.params["is_self"]:
        return blocks**2
    return blocks * min(blocks, 1 + sum(math.ceil(side / TPU_BLOCK) for side in reach))


def option_lacking(call: Call) -> str | None:
    """What the call asks for that no library's kernel has, or None."""
    if call.params.get("moves_total"):
        return "it has no second derivative"
    for option, name in (("score_mod", "score_mod"), ("has_noise", "dropout"), ("has_index", "a KVCache")):
        if call.params[option]:
            return f"it does not take {name}"
    return None


def forward_lacks(call: Call) -> str | None:
    """Why the kernels cannot do this attention, or None."""
    if reason := option_lacking(call):
        return reason
    if call.platform == "gpu" and not call.params["scale"] > 0:
        return "it masks before it scales, and so takes only a positive scale"
    sizes = {x.shape[2] for x in qkv(call)}
    if not sizes <= {32, 64, 96, 128, 192, 256}:
        return f"it takes heads of 32, 64, 96, 128, 192 or 256, not of {' and '.join(map(str, sorted(sizes)))}"
    if call.platform == "tpu" and _visits_on_tpu(call) > _MOST_VISITS_ON_TPU:
        return "its tables would not fit in scalar memory without a smaller capacity, max_length or window"
    return None


def backward_lacks(call: Call) -> str | None:
    """Why the kernels cannot do this gradient, or None."""
    params = call.params
    if call.platform == "gpu" and params["max_length"] is None and not _has_reach(call) and _capacity(call) > _SMALL:
        return "its backward kernel skips no masked keys, and so needs max_length to take less than quadratic time"
    return forward_lacks(call)
