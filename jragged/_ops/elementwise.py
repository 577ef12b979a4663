"""Functions of one element at a time."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jragged import _kernels as K
from jragged._core import dtypes, placement
from jragged._core.dispatch import compiled, is_whole_program
from jragged._ops.broadcast import PerRow, align, nest, pad_axes, written_out
from jragged._ops.structure import map_stack, numbers, require_ragged
from jragged._ragged import Ragged, is_ragged, slot_count, stack_ndim

Operand = Ragged | ArrayLike
_OPERANDS = Ragged, *placement.SCALARS, np.ndarray, np.generic, list, tuple, jax.Array

# These give booleans, which carry neither gradient nor NaN, so spare slots need no masks. Those would cost the most.
_PREDICATES = frozenset([
    "equal", "not_equal", "greater", "greater_equal", "less", "less_equal", "isfinite", "isinf", "isnan", "signbit",
    "logical_and", "logical_not", "logical_or", "logical_xor",
])  # fmt: skip


def is_operand(value: Any) -> bool:
    """Whether an operator should take `value` rather than defer to it."""
    return isinstance(value, _OPERANDS)


def _require_common_items(op: str, buffers: list[Any], shapes: list[Any]) -> None:
    try:
        jnp.broadcast_shapes(*(jnp.shape(buffer)[1:] for buffer in buffers))
    except ValueError:
        raise ValueError(f"jragged.{op}: cannot broadcast shapes {shapes}: their item axes differ.") from None


def _with_row(op: str, first: Any, second: Any) -> Array | None:
    """The result, if this is arithmetic between elements and items of their rows that one kernel can do."""
    row, values = (first, second) if isinstance(first, PerRow) else (second, first)
    if not isinstance(row, PerRow) or not isinstance(values, jax.Array) or jax.typeof(values).weak_type:
        return None
    is_alike = (values.shape, values.dtype) == ((row.capacity, *row.items.shape[1:]), row.items.dtype)
    if not is_alike or not jnp.issubdtype(values.dtype, jnp.floating):
        return None
    return K.with_row(values, row.items, row.offsets, op, reverse=row is first)


def _zero_spares(values: Array, count: Array) -> Array:
    """`K.keep_live` for the end of an eager call.

    On CPU, XLA hands a program of 1,000 operations or more to another thread, and waking that takes several times as
    long as a small op. A mask counts as two operations an element, and a copy as none.
    """

    def by_copying(values: Array, count: Array) -> Array:
        zeros = jnp.zeros_like(values)
        return lax.dynamic_update_slice_in_dim(lax.concatenate([values, zeros], 0), zeros, count, 0)[: len(values)]

    if values.size > 4096 or jax.typeof(values).weak_type:  # Copying would lose a weak type.
        return K.keep_live(values, count)
    return lax.platform_dependent(values, count, cpu=by_copying, default=K.keep_live)


@compiled
def _apply(*operands: Any, op: str, function: Callable[..., Array], static: tuple[Any, ...]) -> Ragged:
    def member(*operands: Any) -> Ragged:
        offsets, buffers = align(op, operands, lazy=True)
        if op in K.ARITHMETIC and (result := _with_row(op, *buffers)) is not None:
            return nest(offsets, result)
        buffers = [written_out(buffer) for buffer in buffers]
        _require_common_items(op, buffers, shapes)
        capacity = builtins.max(slot_count(b) for b, x in zip(buffers, operands, strict=True) if is_ragged(x))
        if op in _PREDICATES:
            return nest(offsets, function(*buffers, *static))
        if is_whole_program(_apply) and is_single:
            return nest(offsets, _zero_spares(function(*buffers, *static), offsets[-1][-1]))
        live = K.iota(capacity) < offsets[-1][-1]
        ndim = builtins.max(map(jnp.ndim, buffers))

        def guarded(buffer: Any) -> Any:
            if not isinstance(buffer, jax.Array) or not dtypes.is_inexact(buffer.dtype):
                return buffer
            # Masking only the result would still send 0 * nan from spare slots to a shared operand.
            return K.keep(live, lax.expand_dims(buffer, range(ndim - buffer.ndim)), 1)

        return nest(offsets, K.keep(live, function(*map(guarded, buffers), *static)))

    for x in filter(is_ragged, operands):
        numbers(op, x)
    is_single = not any(map(stack_ndim, filter(is_ragged, operands)))
    shapes = [getattr(x, "shape", ()) for x in operands]
    return map_stack(op, member, *pad_axes(op, operands))


def apply(op: str, function: Callable[..., Array], *operands: Any, static: tuple[Any, ...] = ()) -> Any:
    """`function(*operands, *static)`, broadcast. It must be elementwise, and close over no array."""
    found = False
    for x in operands:
        if type(x) is Ragged:
            require_ragged(op, x)
            found = True
        elif isinstance(x, (list, tuple)):
            return apply(op, function, *(dtypes.as_operand(op, x) for x in operands), static=static)
    if not found:
        return function(*placement.place(op, operands), *static)
    return _apply(*operands, op=op, function=function, static=static)


def _named(function: Any, name: str, sample: str, call: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"""`jax.numpy.{name}` on every element.

    Examples:
        >>> x = jrg.asarray({sample})
        >>> jrg.{name}({call}).lengths.tolist()
        [2, 0, 1]
    """
    return function


def _unary(name: str) -> Callable[[Operand], Ragged]:
    kernel = functools.partial(getattr(jnp, name))  # Hashes faster than a ufunc.

    def function(x: Operand, /) -> Ragged:
        return apply(name, kernel, x)

    return _named(function, name, "[[1, 2], [], [3]]", "x")


def _binary(name: str) -> Callable[[Operand, Operand], Ragged]:
    kernel = functools.partial(getattr(jnp, name))  # Hashes faster than a ufunc.

    def function(x1: Operand, x2: Operand, /) -> Ragged:
        if name == "pow" and type(x2) is int:
            # A static exponent is repeated multiplication, as in jnp.
            return apply(name, kernel, x1, static=(x2,))
        return apply(name, kernel, x1, x2)

    return _named(function, name, "[[1, 2], [], [3]]", "x, 2")


abs = _unary("abs")
acos = _unary("acos")
acosh = _unary("acosh")
asin = _unary("asin")
asinh = _unary("asinh")
atan = _unary("atan")
atanh = _unary("atanh")
bitwise_invert = _unary("bitwise_invert")
ceil = _unary("ceil")
conj = _unary("conj")
cos = _unary("cos")
cosh = _unary("cosh")
exp = _unary("exp")
expm1 = _unary("expm1")
floor = _unary("floor")
imag = _unary("imag")
isfinite = _unary("isfinite")
isinf = _unary("isinf")
isnan = _unary("isnan")
log = _unary("log")
log10 = _unary("log10")
log1p = _unary("log1p")
log2 = _unary("log2")
logical_not = _unary("logical_not")
negative = _unary("negative")
positive = _unary("positive")
real = _unary("real")
reciprocal = _unary("reciprocal")
sign = _unary("sign")
signbit = _unary("signbit")
sin = _unary("sin")
sinh = _unary("sinh")
sqrt = _unary("sqrt")
square = _unary("square")
tan = _unary("tan")
tanh = _unary("tanh")
trunc = _unary("trunc")

add = _binary("add")
atan2 = _binary("atan2")
bitwise_and = _binary("bitwise_and")
bitwise_left_shift = _binary("bitwise_left_shift")
bitwise_or = _binary("bitwise_or")
bitwise_right_shift = _binary("bitwise_right_shift")
bitwise_xor = _binary("bitwise_xor")
copysign = _binary("copysign")
divide = _binary("divide")
equal = _binary("equal")
floor_divide = _binary("floor_divide")
greater = _binary("greater")
greater_equal = _binary("greater_equal")
hypot = _binary("hypot")
less = _binary("less")
less_equal = _binary("less_equal")
logaddexp = _binary("logaddexp")
logical_and = _binary("logical_and")
logical_or = _binary("logical_or")
logical_xor = _binary("logical_xor")
maximum = _binary("maximum")
minimum = _binary("minimum")
multiply = _binary("multiply")
nextafter = _binary("nextafter")
not_equal = _binary("not_equal")
pow = _binary("pow")
remainder = _binary("remainder")
subtract = _binary("subtract")


def round(x: Operand, /, *, decimals: int = 0) -> Ragged:
    """Round every element to `decimals` places, halves to even.

    Examples:
        >>> jrg.round(jrg.asarray([[0.5, 1.5], [2.7]])).tolist()
        [[0.0, 2.0], [3.0]]
    """
    return apply("round", jnp.round, x, static=(decimals,))


def where(condition: Operand, x: Operand, y: Operand, /) -> Ragged:
    """`x` where `condition` is true, and `y` elsewhere.

    Examples:
        >>> x = jrg.asarray([[1, -2], [-3]])
        >>> jrg.where(x > 0, x, 0).tolist()
        [[1, 0], [0]]
    """
    return apply("where", jnp.where, condition, x, y)


def clip(x: Operand, /, min: Operand | None = None, max: Operand | None = None) -> Ragged:
    """Limit every element to the range from `min` to `max`. None leaves that side open.

    Examples:
        >>> jrg.clip(jrg.asarray([[1, 5], [9]]), 2, 6).tolist()
        [[2, 5], [6]]
    """
    if min is None and max is None:
        return apply("clip", jnp.clip, x)
    if min is None or max is None:
        return apply("clip", jnp.maximum if max is None else jnp.minimum, x, min if max is None else max)
    return apply("clip", jnp.clip, x, min, max)


def astype(x: Ragged, dtype: DTypeLike) -> Ragged:
    """`x` in another dtype."""
    return apply("astype", jnp.astype, x, static=(dtypes.canonical(dtype),))
