"""Kernels between rows and their elements: reduce, expand and scan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jragged._core import dtypes
from jragged._core.kernel_sets import Spec
from jragged._kernels import slots
from jragged._kernels.kernel import Kernel


def per_row(values: Spec, offsets: Spec, dtype: DTypeLike) -> Spec:
    """The type of a result with one item a row."""
    return Spec((offsets.shape[0] - 1, *values.shape[1:]), dtype)


_reduce = Kernel("reduce", lambda values, offsets, op, dtype: per_row(values, offsets, dtype))
_argreduce = Kernel("argreduce", lambda values, offsets, op: per_row(values, offsets, np.int32))
_expand = Kernel(
    "expand", lambda rows, offsets, capacity, for_elementwise: Spec((capacity, *rows.shape[1:]), rows.dtype)
)
_row_ids = Kernel("row_ids", lambda offsets, capacity: Spec((capacity,), np.int32))
_prefix = Kernel("prefix", lambda lengths: Spec((lengths.shape[0] + 1,), np.int32))
_scan = Kernel("scan", lambda values, offsets, op: values)
_scan_back = Kernel("scan_back", lambda values, offsets, op: values)
# Each element gets the latest flagged one of its row, whose first must be flagged. The other is the transpose.
_hold = Kernel("hold", lambda values, flags, offsets: values)
_hold_back = Kernel("hold_back", lambda values, flags, offsets: values)


def reduce(values: Array, offsets: Array, op: str, dtype: DTypeLike | None = None) -> Array:
    """Each row's `"sum"`, `"prod"`, `"max"`, `"min"` or `"count"` of non-zeros: `[nrows, *item]`.

    Sums and products accumulate in `dtype`, or in 32 bits if it is narrower. Empty rows get the identity.
    """
    default = np.int32 if op == "count" else values.dtype
    return _reduce(values, offsets, op=op, dtype=np.dtype(default if dtype is None else dtype))


def argreduce(values: Array, offsets: Array, op: str) -> Array:
    """The int32 position in each row of its first `"max"` or `"min"`, or -1 in an empty row."""
    return _argreduce(values, offsets, op=op)


def expand(rows: Array, offsets: Array, capacity: int, *, for_elementwise: bool = False) -> Array:
    """`rows[i]` in every slot of row `i`, and zeros in spare slots: `[capacity, *item]`.

    `for_elementwise` says that elementwise work reads the result, so that a kernel set can let XLA fuse the two.
    """
    return _expand(rows, offsets, capacity=capacity, for_elementwise=for_elementwise)


def scan(values: Array, offsets: Array, op: str, *, reverse: bool = False) -> Array:
    """Each row's running `"sum"`, `"prod"`, `"max"` or `"min"`, from its start or its end, and zeros in spare slots."""
    return (_scan_back if reverse else _scan)(values, offsets, op=op)


def prefix(lengths: Array) -> Array:
    """The offsets of non-negative int32 `lengths`. The last is `MAX_SLOTS` if their sum overflows."""
    return _prefix(lengths)


def row_ids(offsets: Array, capacity: int) -> Array:
    """The row of each slot, and `nrows` in spare slots."""
    return _row_ids(offsets, capacity=capacity)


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
    flipped = jnp.pad(values.shape[0] - offsets[::-1], (1, 0))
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
    # Ties share the gradient equally, as in jnp.max. Nothing equals a NaN, so a row that has one gets no gradient.
    is_extreme = values == expand(result, offsets, len(values), for_elementwise=True)
    ties = slots.keep(offsets[1:] > offsets[:-1], reduce(is_extreme, offsets, "count"), 1)
    total = reduce(jnp.where(is_extreme, tangent, 0), offsets, "sum", wide)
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
        values, tangent = (slots.keep_live(array, offsets[-1]) for array in (values, tangent))
        return result, _scan.jvp_by_definition([values, offsets], [tangent, None], op=op)[1]
    # The gradient goes to the latest element that equals the running extreme.
    return result, _hold(tangent, (values == result) | (values != values), offsets)


@_scan_back.defjvp
def _scan_back_jvp(primals: Sequence[Array], tangents: Sequence[Array], *, op: str) -> Any:
    if op != "sum":
        return _scan_back.jvp_by_definition(primals, tangents, op=op)
    return _scan_back(*primals, op=op), _scan_back(tangents[0], primals[1], op=op)


_hold.deflinear(0)
_hold_back.deflinear(0)
_hold.deftranspose(lambda cotangents, values, *where: {0: _hold_back(cotangents[0], *where)})
_hold_back.deftranspose(lambda cotangents, values, *where: {0: _hold(cotangents[0], *where)})
_scan.deftranspose(lambda cotangents, values, offsets, op: {0: _scan_back(cotangents[0], offsets, op=op)})
_scan_back.deftranspose(lambda cotangents, values, offsets, op: {0: _scan(cotangents[0], offsets, op=op)})
