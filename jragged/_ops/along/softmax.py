"""Softmax and its logarithm."""

from __future__ import annotations

import jax
from jax import Array

from jragged import _kernels as K
from jragged._array import Ragged
from jragged._array.structure import along
from jragged._core import dtypes
from jragged._dispatch.stacks import rowwise
from jragged._ops import exact


@rowwise
def _softmax(x: Ragged, *, op: str, axis: int) -> Ragged:
    def rows(values: Array, offsets: Array) -> Array:
        values = exact.from_extreme(values, offsets, "max")
        return K.softmax(values.astype(dtypes.inexact(values.dtype)), offsets, log=op == "log_softmax")

    def dense(values: Array, axis: int) -> Array:
        if exact.is_rounded(values) and values.shape[axis]:
            values = exact.difference(values, values.max(axis, keepdims=True), dtypes.inexact(values.dtype))
        return getattr(jax.nn, op)(values, axis)

    return along(op, x, axis, rows, dense)


def softmax(x: Ragged, /, axis: int = -1) -> Ragged:
    """`exp(x) / sum(exp(x))` along `axis`, without overflow.

    Examples:
        >>> jrg.softmax(jrg.asarray([[1000.0, 1000.0], [], [3.0]]), axis=1).tolist()
        [[0.5, 0.5], [], [1.0]]
    """
    return _softmax(x, op="softmax", axis=axis)


def log_softmax(x: Ragged, /, axis: int = -1) -> Ragged:
    """`x - logsumexp(x)` along `axis`.

    Examples:
        >>> jrg.log_softmax(jrg.asarray([[0.0, -1000.0], [3.0]]), axis=1).tolist()
        [[0.0, -1000.0], [0.0]]
    """
    return _softmax(x, op="log_softmax", axis=axis)
