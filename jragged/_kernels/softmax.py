"""Kernels that relate each element to a statistic of its row, without writing that statistic out to every slot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jragged._core import dtypes
from jragged._kernels.primitive import Kernel, always
from jragged._kernels.segments import expand, reduce
from jragged._kernels.xla import slots


def _widened(values: Array, offsets: Array) -> Array:
    return slots.keep_live(values, offsets[-1]).astype(dtypes.accumulator(values.dtype))


def _centered_xla(values: Array, centers: Array, offsets: Array, *, op: str) -> Array:
    gap = slots.keep_live(values, offsets[-1]).astype(centers.dtype) - expand(centers, offsets, len(values))
    return reduce(jnp.exp(gap) if op == "exp" else gap * gap, offsets, "sum")


def _softmax_xla(values: Array, offsets: Array, *, log: bool) -> Array:
    wide = _widened(values, offsets)
    gap = wide - expand(reduce(wide, offsets, "max"), offsets, len(values))
    total = reduce(jnp.exp(gap), offsets, "sum")
    if log:
        result = gap - expand(jnp.log(total), offsets, len(values))
    else:
        result = jnp.exp(gap) / expand(total, offsets, len(values))
    return slots.keep_live(result, offsets[-1]).astype(values.dtype)


def _slope_xla(tangent: Array, weights: Array, offsets: Array) -> Array:
    t, w = _widened(tangent, offsets), _widened(weights, offsets)
    return (w * (t - expand(reduce(w * t, offsets, "sum"), offsets, len(t)))).astype(tangent.dtype)


_centered = Kernel("centered", _centered_xla, lambda values, centers, offsets, op: centers, native=always)
_softmax = Kernel("softmax", _softmax_xla, lambda values, offsets, log: values, native=always)
_slope = Kernel("softmax_slope", _slope_xla, lambda tangent, weights, offsets: tangent, native=always)


def centered_sum(values: Array, centers: Array, offsets: Array, op: str) -> Array:
    """Each row's sum of the `"square"` or `"exp"` of `values - centers[row]`, in the float dtype of `centers`."""
    return _centered(values, centers, offsets, op=op)


def softmax(values: Array, offsets: Array, *, log: bool = False) -> Array:
    """The softmax of each row of floats, or its logarithm, and zeros in spare slots."""
    return _softmax(values, offsets, log=log)


@_softmax.defjvp
def _softmax_jvp(primals: Sequence[Array], tangents: Sequence[Array], *, log: bool) -> Any:
    (values, offsets), tangent = primals, tangents[0]
    result = softmax(values, offsets, log=log)
    if not log:
        return result, _slope(tangent, result, offsets)
    t = _widened(tangent, offsets)
    mean = reduce(lax.exp(result.astype(t.dtype)) * t, offsets, "sum")
    return result, (t - expand(mean, offsets, len(t))).astype(tangent.dtype)


# The Jacobian of softmax is symmetric.
_slope.deftranspose(lambda cotangents, tangent, weights, offsets: {0: _slope(cotangents[0], weights, offsets)})
