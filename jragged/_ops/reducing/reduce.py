"""Reductions.

`axis=1` reduces each row and None everything. An outer axis combines left-aligned rows. For `axis=0` under `jit` that
needs `max_length`, the number of columns. `keepdims` leaves a dense axis of size 1, which broadcasts against `x`.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jragged._array import Axis, Ragged
from jragged._ops.reducing import calls, formulas
from jragged._ops.reducing.axes import reduce
from jragged._ops.reducing.calls import Mask


def sum(
    x: Ragged,
    /,
    axis: Axis = None,
    *,
    dtype: DTypeLike | None = None,
    initial: ArrayLike | None = None,
    keepdims: bool = False,
    max_length: int | None = None,
    where: Mask = None,
) -> Any:
    """Add up along `axis`; `axis=1` gives `[row.sum(0) for row in x]`. An empty row gives 0.

    Args:
        x: The rows.
        axis: The axes to remove, or None for all.
        dtype: The dtype of the result.
        initial: A value that takes part in every row, and the result for an empty one.
        keepdims: Leave a dense axis of size 1, which broadcasts against `x`.
        max_length: For `axis=0`, the number of columns. It is required under `jit`.
        where: Booleans that broadcast against `x`. Only the elements where they are true take part.

    Examples:
        >>> jrg.sum(jrg.asarray([[1, 2], [], [6]]), axis=1).tolist()
        [3, 0, 6]
    """
    return calls.total("sum", x, axis, dtype, initial, keepdims, max_length, where)


def prod(
    x: Ragged,
    /,
    axis: Axis = None,
    *,
    dtype: DTypeLike | None = None,
    initial: ArrayLike | None = None,
    keepdims: bool = False,
    max_length: int | None = None,
    where: Mask = None,
) -> Any:
    """Multiply along `axis`. An empty row gives 1.

    Args:
        x: The rows.
        axis: The axes to remove, or None for all.
        dtype: The dtype of the result.
        initial: A value that takes part in every row, and the result for an empty one.
        keepdims: Leave a dense axis of size 1, which broadcasts against `x`.
        max_length: For `axis=0`, the number of columns. It is required under `jit`.
        where: Booleans that broadcast against `x`. Only the elements where they are true take part.

    Examples:
        >>> jrg.prod(jrg.asarray([[1, 2], [], [6]]), axis=1).tolist()
        [2, 1, 6]
    """
    return calls.total("prod", x, axis, dtype, initial, keepdims, max_length, where)


def min(
    x: Ragged,
    /,
    axis: Axis = None,
    *,
    initial: ArrayLike | None = None,
    keepdims: bool = False,
    max_length: int | None = None,
    where: Mask = None,
) -> Any:
    """The least element along `axis`, or NaN if there is one. An empty row gives the dtype's largest value.

    Args:
        x: The rows.
        axis: The axes to remove, or None for all.
        initial: A value that takes part in every row, and the result for an empty one.
        keepdims: Leave a dense axis of size 1, which broadcasts against `x`.
        max_length: For `axis=0`, the number of columns. It is required under `jit`.
        where: Booleans that broadcast against `x`. Only the elements where they are true take part.

    Examples:
        >>> jrg.min(jrg.asarray([[1.0, 2.0], [], [6.0]]), axis=1).tolist()
        [1.0, inf, 6.0]
    """
    return calls.extreme("min", x, axis, initial, keepdims, max_length, where)


def max(
    x: Ragged,
    /,
    axis: Axis = None,
    *,
    initial: ArrayLike | None = None,
    keepdims: bool = False,
    max_length: int | None = None,
    where: Mask = None,
) -> Any:
    """The greatest element along `axis`, or NaN if there is one. An empty row gives the dtype's least value.

    Args:
        x: The rows.
        axis: The axes to remove, or None for all.
        initial: A value that takes part in every row, and the result for an empty one.
        keepdims: Leave a dense axis of size 1, which broadcasts against `x`.
        max_length: For `axis=0`, the number of columns. It is required under `jit`.
        where: Booleans that broadcast against `x`. Only the elements where they are true take part.

    Examples:
        >>> jrg.max(jrg.asarray([[1.0, 2.0], [], [6.0]]), axis=1).tolist()
        [2.0, -inf, 6.0]
    """
    return calls.extreme("max", x, axis, initial, keepdims, max_length, where)


def mean(
    x: Ragged,
    /,
    axis: Axis = None,
    *,
    dtype: DTypeLike | None = None,
    fill_value: ArrayLike = jnp.nan,
    keepdims: bool = False,
    max_length: int | None = None,
    where: Mask = None,
) -> Any:
    """Average along `axis`; `axis=1` gives `[row.mean(0) for row in x]`.

    Args:
        x: The rows.
        axis: The axes to remove, or None for all.
        dtype: The dtype of the result.
        fill_value: The result for an empty row.
        keepdims: Leave a dense axis of size 1, which broadcasts against `x`.
        max_length: For `axis=0`, the number of columns. It is required under `jit`.
        where: Booleans that broadcast against `x`. Only the elements where they are true take part.

    Examples:
        >>> jrg.mean(jrg.asarray([[1, 2], [], [6]]), axis=1).tolist()
        [1.5, nan, 6.0]
    """
    return calls.mean("mean", x, axis, dtype, fill_value, keepdims, max_length, where)


def var(
    x: Ragged,
    /,
    axis: Axis = None,
    *,
    ddof: float = 0,
    fill_value: ArrayLike = jnp.nan,
    keepdims: bool = False,
    max_length: int | None = None,
    where: Mask = None,
) -> Any:
    """The variance along `axis`, computed in two passes.

    Args:
        x: The rows.
        axis: The axes to remove, or None for all.
        ddof: The divisor is the length minus this. Rows where that is not positive count as empty.
        fill_value: The result for an empty row.
        keepdims: Leave a dense axis of size 1, which broadcasts against `x`.
        max_length: For `axis=0`, the number of columns. It is required under `jit`.
        where: Booleans that broadcast against `x`. Only the elements where they are true take part.

    Examples:
        >>> jrg.var(jrg.asarray([[1, 2], [], [6]]), axis=1).tolist()
        [0.25, nan, 0.0]
    """
    return calls.spread("var", x, axis, ddof, fill_value, keepdims, max_length, where)


def std(
    x: Ragged,
    /,
    axis: Axis = None,
    *,
    ddof: float = 0,
    fill_value: ArrayLike = jnp.nan,
    keepdims: bool = False,
    max_length: int | None = None,
    where: Mask = None,
) -> Any:
    """The standard deviation along `axis`. Its gradient on a constant row is 0.

    Args:
        x: The rows.
        axis: The axes to remove, or None for all.
        ddof: The divisor is the length minus this. Rows where that is not positive count as empty.
        fill_value: The result for an empty row.
        keepdims: Leave a dense axis of size 1, which broadcasts against `x`.
        max_length: For `axis=0`, the number of columns. It is required under `jit`.
        where: Booleans that broadcast against `x`. Only the elements where they are true take part.

    Examples:
        >>> jrg.std(jrg.asarray([[1, 2], [], [6]]), axis=1).tolist()
        [0.5, nan, 0.0]
    """
    return calls.spread("std", x, axis, ddof, fill_value, keepdims, max_length, where)


def any(
    x: Ragged,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    max_length: int | None = None,
    where: Mask = None,
) -> Any:
    """Whether some element along `axis` is non-zero. An empty row gives False.

    Examples:
        >>> jrg.any(jrg.asarray([[0, 2], [], [0]]), axis=1).tolist()
        [True, False, False]
    """
    return reduce("any", formulas.ANY, x, axis, keepdims, max_length, second=where)


def all(
    x: Ragged,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    max_length: int | None = None,
    where: Mask = None,
) -> Any:
    """Whether every element along `axis` is non-zero. An empty row gives True.

    Examples:
        >>> jrg.all(jrg.asarray([[0, 2], [], [6]]), axis=1).tolist()
        [False, True, True]
    """
    return reduce("all", formulas.ALL, x, axis, keepdims, max_length, second=where)


def count_nonzero(
    x: Ragged,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    max_length: int | None = None,
    where: Mask = None,
) -> Any:
    """How many elements along `axis` are non-zero.

    Examples:
        >>> jrg.count_nonzero(jrg.asarray([[0, 2], [], [6]]), axis=1).tolist()
        [1, 0, 1]
    """
    return reduce("count_nonzero", formulas.COUNT_NONZERO, x, axis, keepdims, max_length, second=where)


def argmin(x: Ragged, /, axis: int | None = None, *, keepdims: bool = False, max_length: int | None = None) -> Any:
    """The position of the first least element along `axis`, counted from the row's start. An empty row gives -1.

    Examples:
        >>> jrg.argmin(jrg.asarray([[8, 3], [], [5]]), axis=1).tolist()
        [1, -1, 0]
    """
    return reduce("argmin", formulas.ARGMIN, x, calls.one_axis("argmin", axis), keepdims, max_length)


def argmax(x: Ragged, /, axis: int | None = None, *, keepdims: bool = False, max_length: int | None = None) -> Any:
    """The position of the first greatest element along `axis`, counted from the row's start. An empty row gives -1.

    Examples:
        >>> jrg.argmax(jrg.asarray([[1, 9], [], [5]]), axis=1).tolist()
        [1, -1, 0]
    """
    return reduce("argmax", formulas.ARGMAX, x, calls.one_axis("argmax", axis), keepdims, max_length)


def logsumexp(
    x: Ragged,
    /,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    max_length: int | None = None,
    where: Mask = None,
) -> Any:
    """`log(sum(exp(x)))` along `axis`, without overflow. An empty row gives -inf.

    Examples:
        >>> jrg.logsumexp(jrg.asarray([[0.0, 1000.0], []]), axis=1).tolist()
        [1000.0, -inf]
    """
    return reduce("logsumexp", formulas.LOGSUMEXP, x, axis, keepdims, max_length, second=where)


def median(
    x: Ragged,
    /,
    axis: Axis = None,
    *,
    fill_value: ArrayLike = jnp.nan,
    keepdims: bool = False,
    max_length: int | None = None,
    where: Mask = None,
) -> Any:
    """The median along `axis`, or NaN if the row has one.

    Args:
        x: The rows.
        axis: The axes to remove, or None for all.
        fill_value: The result for an empty row.
        keepdims: Leave a dense axis of size 1, which broadcasts against `x`.
        max_length: For `axis=0`, the number of columns. It is required under `jit`.
        where: Booleans that broadcast against `x`. Only the elements where they are true take part.

    Examples:
        >>> jrg.median(jrg.asarray([[3, 1, 2], [], [4, 6]]), axis=1).tolist()
        [2.0, nan, 5.0]
    """
    return calls.median("median", x, axis, fill_value, keepdims, max_length, where)


def quantile(
    x: Ragged,
    q: ArrayLike,
    /,
    axis: Axis = None,
    *,
    method: str = "linear",
    fill_value: ArrayLike = jnp.nan,
    keepdims: bool = False,
    max_length: int | None = None,
    where: Mask = None,
) -> Any:
    """The `q`-th quantile along `axis`, or NaN if the row has one.

    Args:
        x: The rows.
        q: A fraction from 0 to 1, or a vector of them, which gives the result a leading axis.
        axis: The axes to remove, or None for all.
        method: `"linear"`, `"lower"`, `"higher"`, `"midpoint"` or `"nearest"`, as in `jnp.quantile`.
        fill_value: The result for an empty row.
        keepdims: Leave a dense axis of size 1, which broadcasts against `x`.
        max_length: For `axis=0`, the number of columns. It is required under `jit`.
        where: Booleans that broadcast against `x`. Only the elements where they are true take part.

    Examples:
        >>> jrg.quantile(jrg.asarray([[0, 4, 8], [], [6]]), 0.25, axis=1).tolist()
        [2.0, nan, 6.0]
    """
    return calls.quantile("quantile", x, q, axis, method, fill_value, keepdims, max_length, where)


def percentile(
    x: Ragged,
    q: ArrayLike,
    /,
    axis: Axis = None,
    *,
    method: str = "linear",
    fill_value: ArrayLike = jnp.nan,
    keepdims: bool = False,
    max_length: int | None = None,
    where: Mask = None,
) -> Any:
    """`jragged.quantile`, with `q` from 0 to 100.

    Examples:
        >>> jrg.percentile(jrg.asarray([[0, 4, 8], [], [6]]), 25, axis=1).tolist()
        [2.0, nan, 6.0]
    """
    return calls.quantile("percentile", x, q, axis, method, fill_value, keepdims, max_length, where)
