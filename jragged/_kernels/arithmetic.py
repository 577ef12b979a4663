"""Arithmetic between each element and an item of its row, without writing that item out to every slot."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jragged._kernels import ffi
from jragged._kernels.primitive import Kernel, Spec, jvp_of
from jragged._kernels.segments import expand, is_left_to_xla
from jragged._kernels.xla import slots

ARITHMETIC = ("add", "subtract", "multiply", "divide")


def _with_row_xla(values: Array, items: Array, offsets: Array, *, op: str) -> Array:
    pair = [slots.keep_live(x, offsets[-1], 1) for x in (values, expand(items, offsets, len(values), fused=True))]
    function = getattr(jnp, op.removeprefix("r"))
    return slots.keep_live(function(*pair[:: -1 if op.startswith("r") else 1]), offsets[-1])


def _is_faster(values: Spec, items: Spec, offsets: Spec, *, op: str) -> bool:
    # XLA's own loops over 16-bit floats are slow at any width.
    return values.dtype.name in ffi.FLOATS[:2] or (values.dtype == jnp.float32 and not is_left_to_xla(items))


_with_row = Kernel(
    "with_row",
    _with_row_xla,
    lambda values, items, offsets, op: values,
    native=_is_faster,
)


def with_row(values: Array, items: Array, offsets: Array, op: str, *, reverse: bool = False) -> Array:
    """`op(values, items[row])` for one of `ARITHMETIC`, or with `reverse` the other way round, and then zeros.

    Both are floats of one dtype and item shape.
    """
    return _with_row(values, items, offsets, op="r" * reverse + op)


@_with_row.defjvp
def _with_row_jvp(primals: Sequence[Array], tangents: Sequence[Array | None], *, op: str) -> Any:
    return _with_row(*primals, op=op), jvp_of(functools.partial(_with_row_xla, op=op), primals, tangents)[1]
