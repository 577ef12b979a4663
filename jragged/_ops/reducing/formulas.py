"""What each reduction computes, on the rows of a buffer and on a dense array."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jragged import _kernels as K
from jragged._core import dtypes
from jragged._core.dtypes import namesake_dtype
from jragged._kernels.along.extremes import extreme
from jragged._kernels.along.mean import mean as row_mean
from jragged._kernels.along.overlay import overlay_sum
from jragged._kernels.along.sort import sort_at
from jragged._ops import exact
from jragged._ops.reducing.axes import Formula

Axes = tuple[int, ...]
METHODS = ("linear", "lower", "higher", "midpoint", "nearest")


def _cast(values: Array, dtype: Any) -> Array:
    """`values` in a requested dtype. The kernels widen as they read, so a widening cast is left to them."""
    return values if dtype is None or np.can_cast(values.dtype, dtype) else values.astype(dtype)


def _lengths(offsets: Array, like: Array) -> Array:
    return K.column(jnp.diff(offsets), like)


def _or_fill(is_defined: Array, result: Array, fill: Any) -> Array:
    return jnp.where(is_defined, result, jnp.full_like(result, jnp.nan if fill is None else fill))


def _count(array: Array, axes: Axes, keepdims: bool, where: Array | None) -> Any:
    return math.prod(array.shape[axis] for axis in axes) if where is None else where.sum(axes, keepdims=keepdims)


def _monoid(op: str, combine: Any) -> Formula:
    namesake = getattr(jnp, op)

    def start(result: Array, initial: Any) -> Array:
        return result if initial is None else combine(result, jnp.full_like(result, initial))

    def rows(values: Array, offsets: Array, initial: Any, **options: Any) -> Array:
        dtype = namesake_dtype(namesake, values, **options)
        return start(K.reduce(_cast(values, dtype), offsets, op, dtype), initial)

    def dense(array: Array, axes: Axes, keepdims: bool, where: Any, initial: Any, **options: Any) -> Array:
        if op in ("min", "max"):
            return start(extreme(array, op, axes, keepdims=keepdims, where=where), initial)
        return start(namesake(array, axes, keepdims=keepdims, where=where, **options), initial)

    return Formula(rows, dense)


def _sum_overlaid(values: Array, offsets: Array, groups: Array, kept: Array, initial: Any, **options: Any) -> Any:
    if initial is not None or namesake_dtype(jnp.sum, values, **options) != values.dtype:
        return None
    return overlay_sum(values, offsets, groups, kept)


SUM = _monoid("sum", jnp.add)._replace(overlaid=_sum_overlaid)
PROD = _monoid("prod", jnp.multiply)


def _or_nan(formula: Formula) -> Formula:
    def rows(values: Array, offsets: Array, initial: Any) -> Array:
        found = formula.rows(values, offsets, initial)
        if initial is not None or not dtypes.is_inexact(found.dtype):
            return found
        return _or_fill(_lengths(offsets, found) > 0, found, None)

    return Formula(rows)


EXTREMES = {"min": _monoid("min", jnp.minimum), "max": _monoid("max", jnp.maximum)}
EXTREMES |= {f"nan{op}": _or_nan(formula) for op, formula in EXTREMES.items()}

ANY = Formula(
    lambda values, offsets: K.reduce(values, offsets, "count") > 0,
    lambda array, axes, keepdims, where: jnp.any(array, axes, keepdims=keepdims, where=where),
)
ALL = Formula(
    lambda values, offsets: K.reduce(values, offsets, "count") == _lengths(offsets, values),
    lambda array, axes, keepdims, where: jnp.all(array, axes, keepdims=keepdims, where=where),
)
COUNT_NONZERO = Formula(
    lambda values, offsets: K.reduce(values, offsets, "count").astype(int),
    lambda array, axes, keepdims, where: jnp.sum(array != 0, axes, int, keepdims=keepdims, where=where),
)


def _position(op: str) -> Formula:
    namesake = getattr(jnp, f"arg{op}")
    return Formula(
        lambda values, offsets: K.argreduce(values, offsets, op).astype(namesake_dtype(namesake, values)),
        lambda array, axes, keepdims, _: namesake(array, *axes, keepdims=keepdims),
        masks=False,
    )


ARGMIN, ARGMAX = _position("min"), _position("max")


def _position_without_nan(op: str) -> Formula:
    def rows(values: Array, offsets: Array) -> Array:
        values = lax.stop_gradient(values)
        best = K.reduce(jnp.where(values == values, values, dtypes.identity(op, values.dtype)), offsets, op)
        is_extreme = values == K.expand(best, offsets, values.shape[0])
        found = K.argreduce(is_extreme, offsets, "max")
        return jnp.where(K.reduce(is_extreme, offsets, "count") > 0, found, -1).astype(int)

    return Formula(rows)


NANARGMIN, NANARGMAX = _position_without_nan("min"), _position_without_nan("max")


def _wide_mean(values: Array, offsets: Array, dtype: Any) -> Array:
    total = K.reduce(values, offsets, "sum", dtypes.accumulator(dtypes.inexact(dtype)))
    # Divide by at least 1: where() hides 0/0 from the value, not the gradient.
    return total / jnp.maximum(_lengths(offsets, total), 1).astype(total.dtype)


def _mean(values: Array, offsets: Array, fill: Any, *, dtype: Any) -> Array:
    return row_mean(values, offsets, jnp.nan if fill is None else fill, namesake_dtype(jnp.mean, values, dtype=dtype))


def _dense_mean(array: Array, axes: Axes, keepdims: bool, where: Any, fill: Any, *, dtype: Any) -> Array:
    mean = jnp.mean(array, axes, dtype, keepdims=keepdims, where=where)
    return _or_fill(_count(array, axes, keepdims, where) > 0, mean, fill)


MEAN = Formula(_mean, _dense_mean)


def root(variance: Array) -> Array:
    """The square root. Its slope at 0 would be infinite, but a constant row should have gradient 0."""
    return jnp.where(variance == 0, variance * 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))


def _squared_deviations(values: Array, offsets: Array) -> Array:
    if jnp.iscomplexobj(values):
        return _squared_deviations(values.real, offsets) + _squared_deviations(values.imag, offsets)
    return K.centered_sum(values, _wide_mean(values, offsets, values.dtype), offsets, "square")


def _spread(values: Array, offsets: Array, fill: Any, *, ddof: float, is_root: bool) -> Array:
    total = _squared_deviations(exact.from_extreme(values, offsets, "min"), offsets)
    lengths = _lengths(offsets, total)
    freedom = lengths.astype(total.dtype) - ddof
    variance = total / jnp.where(freedom > 0, freedom, 1)
    result = _or_fill((freedom > 0) & (lengths > 0), root(variance) if is_root else variance, fill)
    return result.astype(namesake_dtype(jnp.var, values))


def _dense_spread(
    array: Array, axes: Axes, keepdims: bool, where: Any, fill: Any, *, ddof: Any, is_root: bool
) -> Array:
    if exact.is_rounded(array):
        least = array.min(axes, keepdims=True, where=where, initial=dtypes.identity("min", array.dtype))
        array = exact.difference(array, least, dtypes.inexact(array.dtype))
    variance = jnp.var(array, axes, ddof=ddof, keepdims=keepdims, where=where)
    return _or_fill(_count(array, axes, keepdims, where) > ddof, root(variance) if is_root else variance, fill)


SPREAD = Formula(_spread, _dense_spread)


def _logsumexp(values: Array, offsets: Array) -> Array:
    dtype = dtypes.inexact(values.dtype)
    peak = lax.stop_gradient(K.reduce(values.real, offsets, "max")).astype(dtypes.accumulator(dtype))
    peak = jnp.where(jnp.isfinite(peak), peak, 0)
    total = K.centered_sum(values, peak, offsets, "exp")
    filled = _lengths(offsets, total) > 0
    return jnp.where(filled, jnp.log(jnp.where(filled, total, 1)) + peak, -jnp.inf).astype(dtype)


LOGSUMEXP = Formula(
    _logsumexp, lambda array, axes, keepdims, where: jax.nn.logsumexp(array, axes, keepdims=keepdims, where=where)
)


def _quantile(values: Array, offsets: Array, q: Any, fill: Any, *, method: str, is_only: bool) -> Array:
    """If `q` `is_only`, a long row need not be sorted. Several, under `jax.vmap`, share one sort."""
    dtype = namesake_dtype(jnp.median, values)
    wide = dtypes.accumulator(dtype)
    lengths = jnp.diff(offsets)
    last = jnp.maximum(lengths - 1, 0)
    rank = jnp.asarray(q).astype(wide) * last.astype(wide)
    ordered = sort_at(values, offsets, jnp.floor(rank).astype(jnp.int32)) if is_only else K.sort(values, offsets)

    def read(position: Array) -> Array:
        slot = offsets[:-1] + jnp.clip(position.astype(jnp.int32), 0, last)
        return K.gather(ordered, jnp.where(lengths > 0, slot, -1), unique=True)

    low, high = read(jnp.floor(rank)), read(jnp.ceil(rank))
    weight = K.column(rank - jnp.floor(rank), low)
    is_filled = K.column(lengths, low) > 0
    if method == "linear":
        result = exact.between(low.astype(wide), high.astype(wide), weight)
    elif method == "midpoint":
        # The plain mean rounds best, but its sum can overflow.
        middle = (low.astype(wide) + high.astype(wide)) * 0.5
        result = jnp.where(jnp.isinf(middle), exact.between(low.astype(wide), high.astype(wide), weight), middle)
    else:
        chosen = {"lower": low, "higher": high, "nearest": jnp.where(weight <= 0.5, low, high)}[method]
        fix = "Subtract an origin first, or use jragged.pick on jragged.sort(x)."
        result = exact.as_floats("quantile", chosen, is_filled, fix)
    # NaN sorts last.
    return _or_fill(is_filled, jnp.where(jnp.isnan(read(last)), jnp.nan, result), fill).astype(dtype)


# It has no dense form, because `jnp.quantile` gives NaN beside an infinity.
QUANTILE = Formula(_quantile)
