"""The arguments of the reductions that have a twin which leaves NaN out, on their way to a formula."""

from __future__ import annotations

from typing import Any, TypeAlias

import jax.numpy as jnp
from jax.typing import ArrayLike

from jragged._array import Axis, Ragged
from jragged._array.structure import require_ragged
from jragged._core import dtypes
from jragged._ops.reducing import formulas
from jragged._ops.reducing.axes import reduce

Mask: TypeAlias = Ragged | ArrayLike | None


def fill(op: str, fill_value: Any) -> Any:
    # Leaving the default out spares an eager call the transfer of a scalar.
    return None if fill_value is jnp.nan else dtypes.as_operand(op, fill_value)


def total(op: str, x: Ragged, axis: Axis, dtype: Any, initial: Any, keepdims: bool, most: Any, where: Mask) -> Any:
    formula, initial = formulas.PROD if op == "prod" else formulas.SUM, dtypes.as_operand(op, initial)
    return reduce(op, formula, x, axis, keepdims, most, initial, second=where, dtype=dtypes.optional(dtype))


def extreme(op: str, x: Ragged, axis: Axis, initial: Any, keepdims: bool, most: Any, where: Mask) -> Any:
    initial = None if initial is None else dtypes.as_fill(op, initial, require_ragged(op, x).dtype)
    return reduce(op, formulas.EXTREMES[op], x, axis, keepdims, most, initial, second=where)


def mean(op: str, x: Ragged, axis: Axis, dtype: Any, empty: Any, keepdims: bool, most: Any, where: Mask) -> Any:
    return reduce(
        op, formulas.MEAN, x, axis, keepdims, most, fill(op, empty), second=where, dtype=dtypes.optional(dtype)
    )


def spread(op: str, x: Ragged, axis: Axis, ddof: float, empty: Any, keepdims: bool, most: Any, where: Mask) -> Any:
    options = {"ddof": ddof, "is_root": op.endswith("std")}
    return reduce(op, formulas.SPREAD, x, axis, keepdims, most, fill(op, empty), second=where, **options)


def median(op: str, x: Ragged, axis: Axis, empty: Any, keepdims: bool, most: Any, where: Mask) -> Any:
    return reduce(op, formulas.QUANTILE, x, axis, keepdims, most, 0.5, fill(op, empty), second=where, method="midpoint")
