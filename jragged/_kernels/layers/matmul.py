"""Matrix products with one matrix a row. Both have an axis of independent heads."""

from __future__ import annotations

from typing import Any

from jax import Array

from jragged._core.kernel_sets import Spec
from jragged._kernels.kernel import Kernel

_matmul = Kernel("matmul", lambda values, matrices, offsets: Spec((*values.shape[:2], matrices.shape[3]), values.dtype))
_outer = Kernel(
    "outer", lambda left, right, offsets: Spec((len(offsets) - 1, *left.shape[1:], right.shape[2]), left.dtype)
)


def row_matmul(values: Array, matrices: Array, offsets: Array) -> Array:
    """`values[capacity, h, m]` times its row's `matrices[nrows, h, m, n]`: `[capacity, h, n]`, of their one dtype."""
    return _matmul(values, matrices, offsets)


def row_outer(left: Array, right: Array, offsets: Array) -> Array:
    """`left[capacity, h, m]` and `right[capacity, h, n]` contracted over each row's length: `[nrows, h, m, n]`."""
    return _outer(left, right, offsets)


_matmul.deflinear(0, 1)
_outer.deflinear(0, 1)


@_matmul.deftranspose
def _matmul_transpose(cotangents: Any, values: Any, matrices: Any, offsets: Array) -> Any:
    if isinstance(values, Spec):
        return {0: row_matmul(cotangents[0], matrices.swapaxes(2, 3), offsets)}
    return {1: row_outer(values, cotangents[0], offsets)}


@_outer.deftranspose
def _outer_transpose(cotangents: Any, left: Any, right: Any, offsets: Array) -> Any:
    if isinstance(left, Spec):
        return {0: row_matmul(right, cotangents[0].swapaxes(2, 3), offsets)}
    return {1: row_matmul(left, cotangents[0], offsets)}
