"""Reductions that leave NaN out."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jragged._array import Axis, Ragged
from jragged._ops.reducing import calls, formulas
from jragged._ops.reducing.axes import reduce
from jragged._ops.reducing.calls import Mask


def nansum(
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
    """`jragged.sum` of the elements that are not NaN. A row with none gives 0.

    Examples:
        >>> jrg.nansum(jrg.asarray([[1.0, jnp.nan, 3.0], [jnp.nan]]), axis=1).tolist()
        [4.0, 0.0]
    """
    return calls.total("nansum", x, axis, dtype, initial, keepdims, max_length, where)


def nanmin(
    x: Ragged,
    /,
    axis: Axis = None,
    *,
    initial: ArrayLike | None = None,
    keepdims: bool = False,
    max_length: int | None = None,
    where: Mask = None,
) -> Any:
    """`jragged.min` of the elements that are not NaN. A row of floats with none gives NaN, or `initial`.

    Examples:
        >>> jrg.nanmin(jrg.asarray([[1.0, jnp.nan, 3.0], [jnp.nan]]), axis=1).tolist()
        [1.0, nan]
    """
    return calls.extreme("nanmin", x, axis, initial, keepdims, max_length, where)


def nanmax(
    x: Ragged,
    /,
    axis: Axis = None,
    *,
    initial: ArrayLike | None = None,
    keepdims: bool = False,
    max_length: int | None = None,
    where: Mask = None,
) -> Any:
    """`jragged.max` of the elements that are not NaN. A row of floats with none gives NaN, or `initial`.

    Examples:
        >>> jrg.nanmax(jrg.asarray([[1.0, jnp.nan, 3.0], [jnp.nan]]), axis=1).tolist()
        [3.0, nan]
    """
    return calls.extreme("nanmax", x, axis, initial, keepdims, max_length, where)


def nanmean(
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
    """`jragged.mean` of the elements that are not NaN. A row with none gives `fill_value`.

    Examples:
        >>> jrg.nanmean(jrg.asarray([[1.0, jnp.nan, 3.0], [jnp.nan]]), axis=1).tolist()
        [2.0, nan]
    """
    return calls.mean("nanmean", x, axis, dtype, fill_value, keepdims, max_length, where)


def nanvar(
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
    """`jragged.var` of the elements that are not NaN. A row with none gives `fill_value`.

    Examples:
        >>> jrg.nanvar(jrg.asarray([[1.0, jnp.nan, 3.0], [jnp.nan]]), axis=1).tolist()
        [1.0, nan]
    """
    return calls.spread("nanvar", x, axis, ddof, fill_value, keepdims, max_length, where)


def nanstd(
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
    """`jragged.std` of the elements that are not NaN. A row with none gives `fill_value`.

    Examples:
        >>> jrg.nanstd(jrg.asarray([[1.0, jnp.nan, 3.0], [jnp.nan]]), axis=1).tolist()
        [1.0, nan]
    """
    return calls.spread("nanstd", x, axis, ddof, fill_value, keepdims, max_length, where)


def nanmedian(
    x: Ragged,
    /,
    axis: Axis = None,
    *,
    fill_value: ArrayLike = jnp.nan,
    keepdims: bool = False,
    max_length: int | None = None,
    where: Mask = None,
) -> Any:
    """`jragged.median` of the elements that are not NaN. A row with none gives `fill_value`.

    Examples:
        >>> jrg.nanmedian(jrg.asarray([[1.0, jnp.nan, 3.0], [jnp.nan]]), axis=1).tolist()
        [2.0, nan]
    """
    return calls.median("nanmedian", x, axis, fill_value, keepdims, max_length, where)


def nanquantile(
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
    """`jragged.quantile` of the elements that are not NaN. A row with none gives `fill_value`.

    Examples:
        >>> jrg.nanquantile(jrg.asarray([[1.0, jnp.nan, 3.0], [jnp.nan]]), 0.25, axis=1).tolist()
        [1.5, nan]
    """
    return calls.quantile("nanquantile", x, q, axis, method, fill_value, keepdims, max_length, where)


def nanargmin(x: Ragged, /, axis: int | None = None, *, keepdims: bool = False, max_length: int | None = None) -> Any:
    """The position of the first least element that is not NaN. A row with none gives -1.

    Examples:
        >>> jrg.nanargmin(jrg.asarray([[1.0, jnp.nan, 3.0], [jnp.nan]]), axis=1).tolist()
        [0, -1]
    """
    return reduce("nanargmin", formulas.NANARGMIN, x, calls.one_axis("nanargmin", axis), keepdims, max_length)


def nanargmax(x: Ragged, /, axis: int | None = None, *, keepdims: bool = False, max_length: int | None = None) -> Any:
    """The position of the first greatest element that is not NaN. A row with none gives -1.

    Examples:
        >>> jrg.nanargmax(jrg.asarray([[1.0, jnp.nan, 3.0], [jnp.nan]]), axis=1).tolist()
        [2, -1]
    """
    return reduce("nanargmax", formulas.NANARGMAX, x, calls.one_axis("nanargmax", axis), keepdims, max_length)
