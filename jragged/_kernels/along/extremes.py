"""The greatest or least element of a dense array, with a NaN and the sign of a zero kept at every size.

XLA hands a large reduction on a CPU to a library whose maximum may take -0.0 for the greater zero, and in jaxlib 0.10
skips NaN. So `jnp.max` gives one answer for 100 items and another for 3,000. Integers have neither problem. Floats are
therefore reduced as integer keys that are in the same order, with NaN beyond the end that wins.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jragged._core import dtypes, jaxprs
from jragged._core.jaxprs import Equation


def _mirrored(bits: Array) -> Array:
    """A negative float falls as its bits rise. This turns those round, and is its own inverse."""
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def as_keys(floats: Array, op: str) -> Array:
    """Integers whose `"max"` or `"min"` is the key of that of `floats`."""
    wide = floats.astype(dtypes.accumulator(floats.dtype))
    integers = np.dtype(f"int{8 * wide.dtype.itemsize}")
    bounds = np.iinfo(integers)
    for_nan = integers.type(bounds.max if op == "max" else bounds.min)
    return jnp.where(wide != wide, for_nan, _mirrored(lax.bitcast_convert_type(wide, integers)))


def from_keys(keys: Array, dtype: np.dtype) -> Array:
    """The floats that `as_keys` was given."""
    return lax.bitcast_convert_type(_mirrored(keys), dtypes.accumulator(dtype)).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _extreme_of_floats(array: Array, op: str, axes: tuple[int, ...]) -> Array:
    return from_keys(getattr(jnp, op)(as_keys(array, op), axes), array.dtype)


@_extreme_of_floats.defjvp
def _extreme_jvp(op: str, axes: tuple[int, ...], primals: Sequence[Array], tangents: Sequence[Array]) -> Any:
    """Ties share the gradient equally, as in `jnp.max`."""
    [array] = primals
    [tangent] = tangents
    result = _extreme_of_floats(array, op, axes)
    is_extreme = array == lax.expand_dims(result, axes)
    wide = dtypes.accumulator(array.dtype)
    total = jnp.where(is_extreme, tangent, 0).sum(axes, wide)
    return result, (total / is_extreme.sum(axes, wide)).astype(array.dtype)


def extreme(
    array: Array,
    op: str,
    axes: Sequence[int],
    *,
    keepdims: bool = False,
    where: Array | None = None,
) -> Array:
    """The `"max"` or `"min"` over `axes` of the elements `where` a mask is true. With none, it is the identity."""
    axes = tuple(sorted(axis % array.ndim for axis in axes))
    identity = dtypes.identity(op, array.dtype)
    if not jnp.issubdtype(array.dtype, jnp.floating) or any(array.shape[axis] == 0 for axis in axes):
        return getattr(jnp, op)(array, axes, keepdims=keepdims, where=where, initial=identity)
    if where is not None:
        array = jnp.where(jnp.broadcast_to(where, array.shape), array, identity)
    result = _extreme_of_floats(array, op, axes)
    return lax.expand_dims(result, axes) if keepdims else result


def bind_with_exact_extremes(equation: Equation, operands: list[Any]) -> list[Any]:
    """An `Apply` for a user's function, which takes its maxima and minima by `extreme`."""
    is_extreme = equation.primitive in (lax.reduce_max_p, lax.reduce_min_p)
    if is_extreme and jnp.issubdtype(equation.invars[0].aval.dtype, jnp.floating):
        op = equation.primitive.name.removeprefix("reduce_")
        return [extreme(jnp.asarray(operands[0]), op, equation.params["axes"])]
    return jaxprs.bind(equation, operands)
