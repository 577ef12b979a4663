"""Arithmetic that keeps what plain floats would lose: the low digits of integers, and numbers beside an infinity."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jragged import _kernels as K
from jragged._checks import checks
from jragged._core import dtypes


def is_rounded(values: Array) -> bool:
    """Whether `values` holds integers with more digits than the floats that they are promoted to."""
    return not dtypes.holds(dtypes.inexact(values.dtype), values.dtype)


def difference(a: Array, b: Array, dtype: DTypeLike) -> Array:
    """`a - b` as floats of `dtype`. Integers, of one dtype, are subtracted first, and cannot overflow."""
    if a.dtype.kind not in "iu":
        return a.astype(dtype) - b.astype(dtype)
    unsigned = np.dtype(f"uint{8 * a.dtype.itemsize}")
    distance = (jnp.maximum(a, b).astype(unsigned) - jnp.minimum(a, b).astype(unsigned)).astype(dtype)
    return jnp.where(a < b, -distance, distance)


def from_extreme(values: Array, offsets: Array, extreme: str) -> Array:
    """Wide integers as floats, measured from the `"min"` or `"max"` of their row. Other values stay as they are."""
    if not is_rounded(values):
        return values
    origin = K.expand(K.reduce(values, offsets, extreme), offsets, values.shape[0])
    return difference(values, origin, dtypes.inexact(values.dtype))


def in_terms_of(values: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """`values` in `dtype`, and as floats what that leaves over. No number of `dtype` lies between the two forms.

    One of the two dtypes is of integers. The rest of a NaN is NaN.
    """
    dtype = np.dtype(dtype)
    real = dtypes.canonical(np.float64)
    if dtypes.is_inexact(values.dtype):
        values = values.astype(dtypes.accumulator(values.dtype))
        near = jnp.floor(values).astype(dtype)  # This saturates.
        rest = (values - near.astype(values.dtype)).astype(real)
        return near, jnp.where(values >= float(jnp.iinfo(dtype).max + 1), jnp.maximum(rest, 1), rest)
    if dtypes.is_inexact(dtype):
        near = values.astype(dtype)
        back, rest = in_terms_of(near, values.dtype)
        return near, difference(values, back, real) - rest
    own, limits = jnp.iinfo(values.dtype), jnp.iinfo(dtype)
    low = np.array(max(own.min, limits.min), values.dtype)
    high = np.array(min(own.max, limits.max), values.dtype)
    inside = jnp.clip(values, low, high)
    return inside.astype(dtype), difference(values, inside, real)


def promote_exactly(table: Array, queries: Array) -> tuple[Array, Array, Array | None]:
    """Both in one dtype. If promotion would change an integer, they get the table's, and a rest as `in_terms_of`."""
    common = jnp.result_type(table, queries)
    is_scalar = queries.weak_type and dtypes.is_inexact(table.dtype)
    is_exact = dtypes.holds(common, table.dtype) and (is_scalar or dtypes.holds(common, queries.dtype))
    if is_exact or common.kind == "c":
        return table.astype(common), queries.astype(common), None
    return table, *in_terms_of(queries, table.dtype)


def as_floats(op: str, values: Array, is_used: Array, fix: str) -> Array:
    """Elements that an op chose, as floats. An integer that would become another number fails a check."""
    dtype = dtypes.inexact(values.dtype)
    if not is_rounded(values):
        return values.astype(dtype)
    near, rest = in_terms_of(values, dtype)
    message = f"jragged.{op}: the result is {dtype}, which cannot hold these {values.dtype} values exactly. {fix}"
    return near + jnp.asarray(checks.require(K.any_true((rest != 0) & is_used), ValueError, message), dtype)


def between(low: Array, high: Array, weight: Array) -> Array:
    """The point at `weight` of the way from `low` to `high`. An end that has no weight may be infinite or NaN."""
    gap = high - low
    is_finite = jnp.isfinite(gap)
    ends = jnp.where(weight == 1, 0, low) * (1 - weight) + jnp.where(weight == 0, 0, high) * weight
    return jnp.where(is_finite, low + weight * jnp.where(is_finite, gap, 0), ends)
