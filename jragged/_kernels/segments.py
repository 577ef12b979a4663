"""Kernels between rows and their elements: reduce, expand and scan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jragged._core import dtypes
from jragged._kernels.gather import gather, gather_columns
from jragged._kernels.primitive import Kernel, Spec, jvp_of
from jragged._kernels.xla import segments as xla
from jragged._kernels.xla import slots


def per_row(values: Spec, offsets: Spec, dtype: DTypeLike) -> Spec:
    """The type of a result with one item a row."""
    return Spec((offsets.shape[0] - 1, *values.shape[1:]), dtype)


def is_ordered_natively(values: Spec, *_: Spec, op: str = "max", **__: Any) -> bool:
    """The library compares in signed types, and none of those holds uint64."""
    return op not in ("max", "min") or values.dtype != np.uint64


def is_left_to_xla(rows: Array | Spec) -> bool:
    """Whether items are so wide that XLA, which fuses their gather into other work, is the faster."""
    return rows.size >= 16 * rows.shape[0]


def _expand_xla(rows: Array, offsets: Array, *, capacity: int, fused: bool) -> Array:
    return (
        gather(rows, row_ids(offsets, capacity), fused=True)
        if fused
        else slots.expand(rows, offsets, capacity=capacity)
    )


_reduce = Kernel(
    "reduce", xla.reduce, lambda values, offsets, op, dtype: per_row(values, offsets, dtype), native=is_ordered_natively
)
_argreduce = Kernel(
    "argreduce",
    xla.argreduce,
    lambda values, offsets, op: per_row(values, offsets, np.int32),
    native=is_ordered_natively,
)
_expand = Kernel(
    "expand",
    _expand_xla,
    lambda rows, offsets, capacity, fused: Spec((capacity, *rows.shape[1:]), rows.dtype),
    native=lambda rows, offsets, capacity, fused: not fused,
)
_prefix = Kernel("prefix", slots.prefix, lambda lengths: Spec((len(lengths) + 1,), np.int32), native=lambda _: True)
_scan = Kernel("scan", xla.scan, lambda values, offsets, op: values, native=is_ordered_natively)


def reduce(values: Array, offsets: Array, op: str, dtype: DTypeLike | None = None) -> Array:
    """Each row's `"sum"`, `"prod"`, `"max"`, `"min"` or `"count"` of non-zeros: `[nrows, *item]`.

    Sums and products accumulate in `dtype`, or in 32 bits if it is narrower. Empty rows get the identity.
    """
    default = np.int32 if op == "count" else values.dtype
    return _reduce(values, offsets, op=op, dtype=np.dtype(default if dtype is None else dtype))


def argreduce(values: Array, offsets: Array, op: str) -> Array:
    """The int32 position in each row of its first `"max"` or `"min"`, or -1 in an empty row."""
    return _argreduce(values, offsets, op=op)


def expand(rows: Array, offsets: Array, capacity: int, *, fused: bool = False) -> Array:
    """`rows[i]` in every slot of row `i`, and zeros in spare slots: `[capacity, *item]`.

    `fused` says that elementwise work reads the result. Wide items are then left to a gather, which XLA fuses into that
    work, so that only the row ids are written out.
    """
    return _expand(rows, offsets, capacity=capacity, fused=fused and is_left_to_xla(rows))


def scan(values: Array, offsets: Array, op: str) -> Array:
    """Each row's running `"sum"`, `"prod"`, `"max"` or `"min"`, and zeros in spare slots."""
    return _scan(values, offsets, op=op)


def prefix(lengths: Array) -> Array:
    """The offsets of non-negative int32 `lengths`. The last is `MAX_SLOTS` if their sum overflows."""
    return _prefix(lengths)


def row_ids(offsets: Array, capacity: int) -> Array:
    """The row of each slot, and `nrows` in spare slots."""
    nrows = len(offsets) - 1
    return expand(slots.iota(nrows) - nrows, offsets, capacity) + nrows


def positions(offsets: Array, capacity: int) -> Array:
    """Each live slot's position in its row."""
    return slots.iota(capacity) - expand(offsets[:-1], offsets, capacity)


def _other_factors(values: Array, offsets: Array) -> Array:
    """For each element, the product of the rest of its row. It never divides, so zeros are safe."""

    def before(values: Array, offsets: Array) -> Array:
        shifted = jnp.roll(scan(values, offsets, "prod"), 1, axis=0)
        return slots.keep(positions(offsets, len(values)) > 0, shifted, 1)

    return before(values, offsets) * mirrored(before, values, offsets)


def mirrored(function: Any, values: Array, offsets: Array) -> Array:
    """`function(values, offsets)` applied from each row's end. The spare slots become a first row."""
    flipped = jnp.pad(len(values) - offsets[::-1], (1, 0))
    return slots.keep_live(function(slots.keep_live(values, offsets[-1])[::-1], flipped)[::-1], offsets[-1])


@_reduce.defjvp
def _reduce_jvp(primals: Sequence[Array], tangents: Sequence[Array], *, op: str, dtype: np.dtype) -> Any:
    (values, offsets), tangent = primals, tangents[0]
    result = reduce(values, offsets, op, dtype)
    if op == "sum":
        return result, reduce(tangent, offsets, "sum", dtype)
    wide = dtypes.accumulator(dtype)
    if op == "prod":
        factors = _other_factors(slots.keep_live(values, offsets[-1]).astype(wide), offsets)
        return result, reduce(tangent.astype(wide) * factors, offsets, "sum").astype(dtype)
    # Ties share the gradient equally, as in jnp.max.
    is_extreme = values == expand(result, offsets, len(values), fused=True)
    ties = slots.keep(offsets[1:] > offsets[:-1], reduce(is_extreme, offsets, "count"), 1)
    total = reduce(tangent * is_extreme.astype(dtype), offsets, "sum", wide)
    return result, (total / ties.astype(wide)).astype(dtype)


@_reduce.deftranspose
def _reduce_transpose(cotangents: Sequence[Array], values: Spec, offsets: Array, **_: Any) -> Any:
    return {0: expand(cotangents[0].astype(values.dtype), offsets, values.shape[0])}


_expand.deflinear(0)
_expand.deftranspose(lambda cotangents, rows, offsets, **_: {0: reduce(cotangents[0], offsets, "sum")})


@_scan.defjvp
def _scan_jvp(primals: Sequence[Array], tangents: Sequence[Array], *, op: str) -> Any:
    (values, offsets), tangent = primals, tangents[0]
    result = scan(values, offsets, op)
    if op == "sum":
        return result, scan(tangent, offsets, op)
    if op == "prod":

        def running(values: Array) -> Array:
            return xla.scan(slots.keep_live(values, offsets[-1]), offsets, op=op)

        return result, jvp_of(running, [values], [tangent])[1]
    # The gradient goes to the latest element that equals the running extreme.
    slot = lax.broadcasted_iota(jnp.int32, values.shape, 0)
    source = scan(jnp.where((values == result) | (values != values), slot, 0), offsets, "max")
    return result, slots.keep_live(gather_columns(tangent, source), offsets[-1])


@_scan.deftranspose
def _scan_transpose(cotangents: Sequence[Array], values: Spec, offsets: Array, *, op: str) -> Any:
    return {0: mirrored(lambda values, offsets: scan(values, offsets, "sum"), cotangents[0], offsets)}
