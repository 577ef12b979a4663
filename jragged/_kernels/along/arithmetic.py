"""Arithmetic between each element and an item of its row, without writing that item out to every slot."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax import Array

from jragged._kernels.kernel import Kernel

ARITHMETIC = ("add", "subtract", "multiply", "divide")


_with_row = Kernel("with_row", lambda values, *_, op: values)


def with_row(values: Array, items: Array, offsets: Array, op: str, *, reverse: bool = False) -> Array:
    """`op(values, items[row])` for one of `ARITHMETIC`, or with `reverse` the other way round, and then zeros.

    All are floats of one dtype and item shape.
    """
    if reverse and op in ("subtract", "divide"):
        op = f"r{op}"
    return _with_row(values, items, offsets, op=op)


@_with_row.defjvp
def _with_row_jvp(primals: Sequence[Array], tangents: Sequence[Array | None], *, op: str) -> Any:
    return _with_row(*primals, op=op), _with_row.jvp_by_definition(primals, tangents, op=op)[1]
