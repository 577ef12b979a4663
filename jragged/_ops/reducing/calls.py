"""The arguments of the reductions that have a twin which leaves NaN out, on their way to a formula."""

from __future__ import annotations

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jragged._array import Axis, Ragged
from jragged._array.structure import numbers, require_ragged
from jragged._checks import checks
from jragged._core import dtypes
from jragged._dispatch.compiling import compiled
from jragged._ops.reducing import formulas
from jragged._ops.reducing.axes import columns, reduce

Mask: TypeAlias = Ragged | ArrayLike | None


def one_axis(op: str, axis: Any) -> Any:
    if isinstance(axis, (tuple, list)):
        raise TypeError(f"jragged.{op}: axis must be one int or None, but is {axis}.")
    return axis


def fill(op: str, fill_value: Any) -> Any:
    # Leaving the default out spares an eager call the transfer of a scalar.
    return None if fill_value is jnp.nan else dtypes.as_operand(op, fill_value)


def total(op: str, x: Ragged, axis: Axis, dtype: Any, initial: Any, keepdims: bool, most: Any, where: Mask) -> Any:
    formula = formulas.PROD if op == "prod" else formulas.SUM
    dtype = dtypes.optional(dtype)
    if initial is not None:
        result = dtypes.namesake_dtype(jnp.sum, numbers(op, require_ragged(op, x)), dtype=dtype)
        initial = dtypes.as_fill(op, initial, result)
    return reduce(op, formula, x, axis, keepdims, most, initial, second=where, dtype=dtype)


def extreme(op: str, x: Ragged, axis: Axis, initial: Any, keepdims: bool, most: Any, where: Mask) -> Any:
    initial = None if initial is None else dtypes.as_fill(op, initial, require_ragged(op, x).dtype)
    return reduce(op, formulas.EXTREMES[op], x, axis, keepdims, most, initial, second=where)


def mean(op: str, x: Ragged, axis: Axis, dtype: Any, empty: Any, keepdims: bool, most: Any, where: Mask) -> Any:
    dtype = dtypes.optional(dtype)
    empty = fill(op, empty) if dtype is None else dtypes.as_fill(op, fill(op, empty), dtype)
    return reduce(op, formulas.MEAN, x, axis, keepdims, most, empty, second=where, dtype=dtype)


def spread(op: str, x: Ragged, axis: Axis, ddof: float, empty: Any, keepdims: bool, most: Any, where: Mask) -> Any:
    options = {"ddof": ddof, "is_root": op.endswith("std")}
    return reduce(op, formulas.SPREAD, x, axis, keepdims, most, fill(op, empty), second=where, **options)


def median(op: str, x: Ragged, axis: Axis, empty: Any, keepdims: bool, most: Any, where: Mask) -> Any:
    options = {"method": "midpoint", "is_only": True}
    return reduce(op, formulas.QUANTILE, x, axis, keepdims, most, 0.5, fill(op, empty), second=where, **options)


def _checked_fraction(op: str, q: Any) -> Any:
    most, fix = (100, "") if op == "percentile" else (1, " Divide percentiles by 100.")
    q = jnp.asarray(q).astype(dtypes.inexact(jnp.result_type(q)))
    message = f"jragged.{op}: q must lie between 0 and {most}.{fix}"
    zero = checks.require(~jnp.all((q >= 0) & (q <= most)), ValueError, message)
    return (q if most == 1 else q / most) + jnp.asarray(zero, q.dtype)


@compiled
def _quantiles(x: Ragged, q: Any, empty: Any, where: Any, *, op: str, method: str, common: tuple[Any, ...]) -> Any:
    is_only = jnp.ndim(q) == 0

    def one(q: Any) -> Any:
        return reduce(op, formulas.QUANTILE, x, *common, q, empty, second=where, method=method, is_only=is_only)

    q = _checked_fraction(op, q)
    return jax.vmap(one)(q) if q.ndim else one(q)


def quantile(
    op: str, x: Ragged, q: Any, axis: Axis, method: str, empty: Any, keepdims: bool, most: Any, where: Mask
) -> Any:
    q = dtypes.as_operand(op, q)
    if method not in formulas.METHODS or np.ndim(q) > 1:
        raise ValueError(f"jragged.{op}: method must be one of {formulas.METHODS}, and q a scalar or a vector.")
    axis, most = columns(op, require_ragged(op, x), axis, most)
    where = dtypes.as_operand(op, where)
    return _quantiles(x, q, fill(op, empty), where, op=op, method=method, common=(axis, keepdims, most))
