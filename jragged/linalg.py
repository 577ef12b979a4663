"""Norms of rows."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

from jragged import _kernels as K
from jragged._array import Axis, Ragged
from jragged._array.structure import require_ragged
from jragged._core import dtypes
from jragged._ops.reducing.axes import Formula, reduce
from jragged._ops.reducing.formulas import root

__all__ = ["norm", "vector_norm"]


def _norm(values: Array, offsets: Array, *, order: float) -> Array:
    dtype = jnp.finfo(dtypes.inexact(values.dtype)).dtype
    values = K.keep_live(values.astype(dtypes.accumulator(dtypes.inexact(values.dtype))), offsets[-1], 1)
    if order == 0:
        result = K.reduce(values, offsets, "count")
    elif order == 2:
        result = root(K.reduce((values * values.conj()).real, offsets, "sum"))
    elif order == 1:
        result = K.reduce(abs(values), offsets, "sum")
    elif order == -jnp.inf:
        result = K.reduce(abs(values), offsets, "min")
    elif order == jnp.inf:
        largest = K.reduce(abs(values), offsets, "max")
        result = jnp.where(largest < 0, 0, largest)
    else:
        total = K.reduce(abs(values) ** order, offsets, "sum")
        result = jnp.where(total == 0, 0 if order > 0 else jnp.inf, jnp.where(total == 0, 1, total) ** (1 / order))
    return result.astype(dtype)


_NORM = Formula(_norm)


def vector_norm(
    x: Ragged, /, *, axis: Axis = None, keepdims: bool = False, ord: float = 2, max_length: int | None = None
) -> Any:
    """The norm of the elements along `axis`, taken as one vector. An empty row gives 0, or inf if `ord` is negative.

    Args:
        x: The rows.
        axis: The axes to remove, or None for all.
        keepdims: Leave a dense axis of size 1, which broadcasts against `x`.
        ord: The order, as in `jnp.linalg.vector_norm`.
        max_length: For `axis=0`, the number of columns. It is required under `jit`.

    Examples:
        >>> jrg.linalg.vector_norm(jrg.asarray([[3.0, -4.0], []]), axis=1, ord=1).tolist()
        [7.0, 0.0]
    """
    op = "linalg.vector_norm"
    if isinstance(ord, str):
        raise ValueError(f"jragged.{op}: ord must be a number, but is {ord!r}.")
    return reduce(op, _NORM, x, axis, keepdims, max_length, order=float(ord))


def norm(
    x: Ragged,
    /,
    ord: float | str | None = None,
    axis: Axis = None,
    keepdims: bool = False,
    *,
    max_length: int | None = None,
) -> Any:
    """`jnp.linalg.norm`: a vector norm along one axis, or the Frobenius norm over several.

    Args:
        x: The rows. An empty one gives 0.
        ord: The order, by default 2. Several axes take only `"fro"`.
        axis: The axes to remove, or None for all.
        keepdims: Leave a dense axis of size 1, which broadcasts against `x`.
        max_length: For `axis=0`, the number of columns. It is required under `jit`.

    Examples:
        >>> jrg.linalg.norm(jrg.asarray([[3.0, -4.0], []]), axis=1).tolist()
        [5.0, 0.0]
    """
    op = "linalg.norm"
    require_ragged(op, x)
    is_matrix = axis is None or (isinstance(axis, (tuple, list)) and len(axis) > 1)
    if ord is not None and (ord != "fro" if is_matrix else isinstance(ord, str)):
        raise ValueError(
            f"jragged.{op}: ord={ord!r} does not go with axis={axis}. A vector norm needs one axis, or "
            "jragged.linalg.vector_norm. For other norms of each row's matrix, use jragged.vmap."
        )
    return reduce(op, _NORM, x, axis, keepdims, max_length, order=2.0 if ord is None or is_matrix else float(ord))
