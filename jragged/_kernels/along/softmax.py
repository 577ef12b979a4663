"""Kernels that relate each element to a statistic of its row, without writing that statistic out to every slot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax import Array, lax

from jragged._core import dtypes
from jragged._kernels import slots
from jragged._kernels.along.segments import expand, reduce
from jragged._kernels.kernel import Kernel


def widened(values: Array, offsets: Array) -> Array:
    """`values` in at least 32 bits, with zeros in the spare slots."""
    return slots.keep_live(values, offsets[-1]).astype(dtypes.accumulator(values.dtype))


_centered = Kernel("centered", lambda values, centers, offsets, op: centers)
_softmax = Kernel("softmax", lambda values, offsets, log: values)
_jvp = Kernel("softmax_jvp", lambda tangent, weights, offsets: tangent)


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
        return result, _jvp(tangent, result, offsets)
    t = widened(tangent, offsets)
    mean = reduce(lax.exp(result.astype(t.dtype)) * t, offsets, "sum")
    return result, (t - expand(mean, offsets, len(t))).astype(tangent.dtype)


# The Jacobian of softmax is symmetric.
_jvp.deftranspose(lambda cotangents, tangent, weights, offsets: {0: _jvp(cotangents[0], weights, offsets)})
