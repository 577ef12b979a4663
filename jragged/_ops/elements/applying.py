"""Applies a function of single elements to operands that are broadcast together."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jragged import _kernels as K
from jragged._array.ragged import Ragged, is_ragged, stack_ndim
from jragged._array.structure import numbers, rebuild, require_ragged
from jragged._core import dtypes, placement
from jragged._dispatch.broadcast import PerRow, align, pad_axes, written_out
from jragged._dispatch.compiling import compiled
from jragged._dispatch.stacks import map_stack

# These give booleans, which carry neither gradient nor NaN, so spare slots need no masks. Those would cost the most.
_PREDICATES = frozenset([
    "equal", "not_equal", "greater", "greater_equal", "less", "less_equal", "isfinite", "isinf", "isnan", "signbit",
    "logical_and", "logical_not", "logical_or", "logical_xor", "isclose",
])  # fmt: skip
_BY_DIFFERENCE = frozenset(["subtract", "equal", "not_equal", "greater", "greater_equal", "less", "less_equal"])
_SURELY_KEPT = 2.0**20


def _require_common_items(op: str, buffers: list[Any], shapes: list[Any]) -> None:
    try:
        jnp.broadcast_shapes(*(jnp.shape(buffer)[1:] for buffer in buffers))
    except ValueError:
        raise ValueError(f"jragged.{op}: cannot broadcast shapes {shapes}: their item axes differ.") from None


def _is_like_its_items(values: Any, row: Any) -> bool:
    """Whether `values` is a buffer of floats, and `row` a `PerRow` of items of the same dtype and shape."""
    if not isinstance(row, PerRow) or not isinstance(values, jax.Array) or jax.typeof(values).weak_type:
        return False
    is_alike = (values.shape, values.dtype) == ((row.capacity, *row.items.shape[1:]), row.items.dtype)
    return is_alike and jnp.issubdtype(values.dtype, jnp.floating)


def _with_row(op: str, chain: list[Ragged], first: Any, second: Any) -> Ragged | None:
    """The result, if this is arithmetic between elements and items of their rows that one kernel can do."""
    reverse = isinstance(first, PerRow)
    row, values = (first, second) if reverse else (second, first)
    if op not in K.ARITHMETIC or not _is_like_its_items(values, row):
        return None
    return rebuild(chain, K.with_row(values, row.items, row.offsets, op, reverse=reverse))


def _with_masked_operands(function: Callable[..., Array], buffers: list[Any], live: Array) -> Array:
    """`function(*buffers)` in the `live` slots. Masking only the result would send 0 * nan to a shared operand."""
    ndim = max(map(jnp.ndim, buffers))

    def masked(buffer: Any) -> Any:
        if not isinstance(buffer, jax.Array) or not dtypes.is_inexact(buffer.dtype):
            return buffer
        return K.keep(live, lax.expand_dims(buffer, range(ndim - buffer.ndim)), 1)

    return K.keep(live, function(*map(masked, buffers)))


@functools.partial(compiled, eagerly={"needs_gradient": False})
def _apply(
    *operands: Any, op: str, function: Callable[..., Array], static: tuple[Any, ...], needs_gradient: bool = True
) -> Ragged:
    ragged = [x for x in operands if is_ragged(x)]
    for x in ragged:
        numbers(op, x)
    shapes = [getattr(x, "shape", ()) for x in operands]

    def call(*buffers: Any) -> Array:
        return function(*buffers, *static)

    def member(*operands: Any) -> Ragged:
        chain, buffers = align(op, operands, lazy=True)
        if len(buffers) == 2 and (result := _with_row(op, chain, *buffers)) is not None:
            return result
        buffers = [written_out(buffer) for buffer in buffers]
        _require_common_items(op, buffers, shapes)
        if op in _PREDICATES:
            return rebuild(chain, call(*buffers))
        count = chain[-1].offsets[-1]
        if needs_gradient or any(map(stack_ndim, ragged)):
            return rebuild(chain, _with_masked_operands(call, buffers, K.iota(chain[-1].capacity) < count))
        return rebuild(chain, K.zero_spares(call(*buffers), count))

    return map_stack(op, member, *pad_axes(op, operands))


def _require_kept(op: str, number: float, operands: tuple[Any, ...]) -> None:
    """Refuse a Python float that narrowing makes infinite, or moves among the integers that it is compared with."""
    dtypes.private_copy(op, np.asarray(number))
    if op not in _BY_DIFFERENCE:
        return
    for x in filter(is_ragged, operands):
        dtype = numbers(op, x).dtype
        if dtype.kind in "iu" and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
            dtypes.require_unmoved(op, np.asarray(number))


def apply(op: str, function: Callable[..., Array], *operands: Any, static: tuple[Any, ...] = ()) -> Any:
    """`function(*operands, *static)`, broadcast. It must be elementwise, and close over no array."""
    found = False
    for x in operands:
        if type(x) is Ragged:
            require_ragged(op, x)
            found = True
        elif type(x) is float:
            if not -_SURELY_KEPT < x < _SURELY_KEPT:
                _require_kept(op, x, operands)
        elif isinstance(x, (list, tuple)):
            return apply(op, function, *(dtypes.as_operand(op, x) for x in operands), static=static)
    if not found:
        return function(*placement.place(op, operands), *static)
    return _apply(*operands, op=op, function=function, static=static)
