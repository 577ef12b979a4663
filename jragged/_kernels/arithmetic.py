"""Arithmetic between each element and an item of its row, without writing that item out to every slot."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jragged._kernels import ffi
from jragged._kernels.primitive import Kernel, Spec, jvp_of
from jragged._kernels.segments import expand, is_left_to_xla
from jragged._kernels.xla import slots

ARITHMETIC = ("add", "subtract", "multiply", "divide")


# By id, each traced result of a subtraction, held weakly, and its operands. XLA cannot fuse two native calls, so
# scaling such a difference starts again from those, and XLA drops the subtraction unless it is needed elsewhere.
_differences: dict[int, tuple[weakref.ref[Array], Array, Array, Array]] = {}


def _with_row_xla(values: Array, items: Array, offsets: Array, centers: Array | None = None, *, op: str) -> Array:
    if centers is not None:
        values = _with_row_xla(values, centers, offsets, op="subtract")
    pair = [slots.keep_live(x, offsets[-1], 1) for x in (values, expand(items, offsets, len(values), fused=True))]
    function = getattr(jnp, op.removeprefix("r"))
    return slots.keep_live(function(*pair[:: -1 if op.startswith("r") else 1]), offsets[-1])


def _is_faster(values: Spec, items: Spec, offsets: Spec, centers: Spec | None = None, *, op: str) -> bool:
    if values.dtype == jnp.float32:
        # XLA would work out a row's scale, such as a square root, again for each element.
        return centers is not None or not is_left_to_xla(items)
    # XLA's own loops over 16-bit floats are slow at any width.
    return values.dtype.name in ffi.FLOATS[:2]


_with_row = Kernel("with_row", _with_row_xla, lambda values, *_, op: values, native=_is_faster)


def with_row(values: Array, items: Array, offsets: Array, op: str, *, reverse: bool = False) -> Array:
    """`op(values, items[row])` for one of `ARITHMETIC`, or with `reverse` the other way round, and then zeros.

    Both are floats of one dtype and item shape.
    """
    op = op if not reverse or op in ("add", "multiply") else f"r{op}"
    if op in ("multiply", "divide") and id(values) in _differences:
        _, source, centers, rows = _differences[id(values)]
        if rows is offsets:
            return _with_row(source, items, offsets, centers, op=op)
    result = _with_row(values, items, offsets, op=op)
    if op == "subtract" and isinstance(result, jax.core.Tracer):
        key = id(result)
        _differences[key] = weakref.ref(result, lambda _: _differences.pop(key, None)), values, items, offsets
    return result


@_with_row.defjvp
def _with_row_jvp(primals: Sequence[Array], tangents: Sequence[Array | None], *, op: str) -> Any:
    return _with_row(*primals, op=op), jvp_of(functools.partial(_with_row_xla, op=op), primals, tangents)[1]
