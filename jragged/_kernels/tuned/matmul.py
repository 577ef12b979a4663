"""Products with one matrix a row, by a grouped kernel."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jragged._core.kernel_sets import Call
from jragged._kernels import slots
from jragged._kernels.along.segments import row_ids
from jragged._kernels.tuned.sealing import unsafe_rows

_TILE = 128
_MOST_ROWS = 2**14  # tokamax compares each tile with each row, to find the row that it belongs to.
_BY_ROW = lax.RaggedDotDimensionNumbers((([1], [1]), ([], [])), [0], [0])
_OVER_ROW = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])


def _in_tiles(values: Array) -> Array:
    return jnp.pad(values[:, 0], ((0, -len(values) % _TILE), (0, 0)))


def _lengths(offsets: Array, capacity: int) -> Array:
    return jnp.diff(jnp.clip(offsets, 0, capacity))


def matmul(library: Any, values: Array, matrices: Array, offsets: Array) -> Array:
    product = library.ragged_dot(_in_tiles(values), matrices[:, 0], _lengths(offsets, len(values)), _BY_ROW)
    return slots.keep_live(product[: len(values), None], offsets[-1])  # The kernel leaves spare slots unwritten.


def outer(library: Any, left: Array, right: Array, offsets: Array) -> Array:
    rows = row_ids(offsets, len(left))
    unsafe = unsafe_rows(len(offsets) - 1, (rows, [left, right]))
    safe = [_in_tiles(slots.keep(~slots.pick(unsafe, rows), array)) for array in (left, right)]
    return slots.keep(~unsafe[:-1], library.ragged_dot(*safe, _lengths(offsets, len(left)), _OVER_ROW), jnp.nan)[
        :, None
    ]


def lacks(call: Call) -> str | None:
    """Why the kernels cannot do this product, or None."""
    first, second, offsets = call.operands
    if first.shape[1] > 1:
        return "it takes one matrix a row, not one a head"
    if call.platform == "gpu" and (first.shape[-1] % _TILE or second.shape[-1] % _TILE):
        return f"it takes sizes that are multiples of {_TILE}, not {first.shape[-1]} and {second.shape[-1]}"
    if not 1 < len(offsets) <= _MOST_ROWS + 1:
        return f"it takes from 1 to {_MOST_ROWS:,} rows"
    return None
