"""`x @ w`."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jragged import _kernels as K
from jragged._array import Ragged, is_ragged, levels, stack_ndim
from jragged._array.structure import compose_offsets, live_count, numbers, require_ragged, with_flat
from jragged._core import dtypes
from jragged._dispatch.compiling import compiled
from jragged._dispatch.stacks import map_stack


def _shared(x: Ragged, w: Array) -> Ragged:
    # Zeros on the way in keep a spare NaN from the gradient of `w`; on the way out they stop a spare cotangent.
    count = live_count(x)
    return with_flat(x, K.keep_live(K.keep_live(x.flat_values, count) @ w, count))


def _per_row(x: Ragged, w: Array) -> Ragged:
    values = x.flat_values
    if len(w) == 1:
        return _shared(x, w[0])
    if len(w) != x.nrows:
        raise ValueError(f"jragged.matmul: x has {x.nrows} rows, but w has shape {w.shape}. Give one matrix a row.")
    dtype, inner = jnp.result_type(values, w), math.prod(values.shape[1:-1])
    size = dtypes.static_int("matmul", "the number of vectors", len(values) * inner)
    vectors = values.astype(dtype).reshape(size, 1, values.shape[-1])
    product = K.row_matmul(vectors, w.astype(dtype)[:, None], compose_offsets(levels(x)) * inner)
    return with_flat(x, product.reshape(*values.shape[:-1], w.shape[-1]))


@compiled
def _matmul(x: Ragged, w: Array) -> Ragged:
    depth, values = stack_ndim(x), numbers("matmul", x)
    if values.ndim < depth + 2 or w.ndim not in (1, 2, 3, depth + 3) or values.shape[-1] != w.shape[-min(w.ndim, 2)]:
        raise ValueError(
            f"jragged.matmul: cannot multiply shapes {x.shape} and {w.shape}. The last axis of x must be an item axis "
            "of size m, and w must be [m], [m, n] or [nrows, m, n]. To contract the length, use jragged.vmap."
        )
    if w.ndim == depth + 3:
        return map_stack("matmul", _per_row, x, w)
    return map_stack("matmul", lambda x: (_per_row if w.ndim == 3 else _shared)(x, w), x)


def matmul(x: Ragged, w: Any) -> Ragged:
    """`[row @ w for row in x]`, or `[row @ m for row, m in zip(x, w)]` if `w` has three axes."""
    w = dtypes.as_operand("matmul", w)
    if is_ragged(w) or not hasattr(w, "ndim"):
        raise TypeError("jragged.matmul: the right operand must be a dense array. For two Ragged, use jragged.vmap.")
    return _matmul(require_ragged("matmul", x), w)
