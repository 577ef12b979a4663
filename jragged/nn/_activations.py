"""The functions of `jax.nn` that treat each element apart."""

from __future__ import annotations

import jax
from jax.typing import DTypeLike

from jragged._array import Ragged
from jragged._array.structure import map_buffer, numbers
from jragged._core import dtypes
from jragged._dispatch.stacks import rowwise
from jragged._ops.elements.applying import apply


def relu(x: Ragged, /) -> Ragged:
    """`jax.nn.relu` on every element.

    Examples:
        >>> jrg.nn.relu(jrg.asarray([[-1.0, 2.0], [0.5]])).tolist()
        [[0.0, 2.0], [0.5]]
    """
    return apply("nn.relu", jax.nn.relu, x)


def gelu(x: Ragged, /, approximate: bool = True) -> Ragged:
    """`jax.nn.gelu` on every element.

    Examples:
        >>> jrg.nn.gelu(jrg.asarray([[0.0, 20.0], [30.0]])).tolist()
        [[0.0, 20.0], [30.0]]
    """
    return apply("nn.gelu", jax.nn.gelu, x, static=(bool(approximate),))


def silu(x: Ragged, /) -> Ragged:
    """`jax.nn.silu` on every element.

    Examples:
        >>> jrg.nn.silu(jrg.asarray([[0.0, 20.0], [30.0]])).tolist()
        [[0.0, 20.0], [30.0]]
    """
    return apply("nn.silu", jax.nn.silu, x)


def sigmoid(x: Ragged, /) -> Ragged:
    """`jax.nn.sigmoid` on every element.

    Examples:
        >>> jrg.nn.sigmoid(jrg.asarray([[0.0, 20.0], [0.0]])).tolist()
        [[0.5, 1.0], [0.5]]
    """
    return apply("nn.sigmoid", jax.nn.sigmoid, x)


def softplus(x: Ragged, /) -> Ragged:
    """`jax.nn.softplus` on every element.

    Examples:
        >>> jrg.nn.softplus(jrg.asarray([[20.0, 30.0], [40.0]])).tolist()
        [[20.0, 30.0], [40.0]]
    """
    return apply("nn.softplus", jax.nn.softplus, x)


@rowwise
def _one_hot(x: Ragged, *, op: str, count: int, dtype: DTypeLike) -> Ragged:
    labels = numbers(op, x)
    if labels.dtype.kind not in "iu":
        raise TypeError(f"jragged.{op}: x must hold integers, but has dtype {labels.dtype}. Convert it with astype.")
    return map_buffer(x, lambda flat: jax.nn.one_hot(dtypes.to_int32(flat), count, dtype=dtype))


def one_hot(x: Ragged, /, num_classes: int, *, dtype: DTypeLike | None = None) -> Ragged:
    """`jax.nn.one_hot` on every element, which adds a last axis. A label out of range gives zeros.

    Examples:
        >>> jrg.nn.one_hot(jrg.asarray([[2, 0], [1]]), 3, dtype=int).tolist()
        [[[0, 0, 1], [1, 0, 0]], [[0, 1, 0]]]
    """
    op = "nn.one_hot"
    count = dtypes.static_int(op, "num_classes", num_classes)
    return _one_hot(x, op=op, count=count, dtype=dtypes.requested(float if dtype is None else dtype))
