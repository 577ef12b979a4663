"""Functions of one element at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jragged._array import Ragged
from jragged._array.structure import require_ragged
from jragged._core import dtypes
from jragged._ops.building.records import choose_records, get_field, with_field
from jragged._ops.elements.applying import apply

Operand = Ragged | ArrayLike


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

# NumPy's names, where those of the array API differ.
absolute = abs
arccos = acos
arccosh = acosh
arcsin = asin
arcsinh = asinh
arctan = atan
arctan2 = atan2
arctanh = atanh
conjugate = conj
invert = bitwise_invert
left_shift = bitwise_left_shift
mod = remainder
power = pow
right_shift = bitwise_right_shift
true_divide = divide


def round(x: Operand, /, *, decimals: int = 0) -> Ragged:
    """Round every element to `decimals` places, halves to even.

    Examples:
        >>> jrg.round(jrg.asarray([[0.5, 1.5], [2.7]])).tolist()
        [[0.0, 2.0], [3.0]]
    """
    return apply("round", jnp.round, x, static=(decimals,))


def _replaced(x: Operand, nan: Any, posinf: Any, neginf: Any) -> Any:
    return jnp.nan_to_num(x, nan=nan, posinf=posinf, neginf=neginf)  # type: ignore[arg-type]


def nan_to_num(
    x: Operand, /, *, nan: Operand = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Ragged:
    """Replace NaN by `nan`, which broadcasts, and the infinities by default by the dtype's largest and least numbers.

    Examples:
        >>> jrg.nan_to_num(jrg.asarray([[jnp.nan, 2.0], [jnp.inf]]), nan=-1, posinf=9).tolist()
        [[-1.0, 2.0], [9.0]]
    """
    limits = tuple(None if limit is None else float(limit) for limit in (posinf, neginf))
    return apply("nan_to_num", _replaced, x, nan, static=limits)


def where(condition: Operand, x: Operand | dict[str, Any], y: Operand | dict[str, Any], /) -> Ragged:
    """`x` where `condition` is true, and `y` elsewhere.

    Records are chosen whole. The other side is then records too, a number, or a dict with a value for each field.

    Examples:
        >>> x = jrg.asarray([[1, -2], [-3]])
        >>> jrg.where(x > 0, x, 0).tolist()
        [[1, 0], [0]]
    """
    if any(isinstance(side, Ragged) and side.fields for side in (x, y)):
        return choose_records(condition, x, y)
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
    """`x`, or every field of its records, in another dtype."""
    dtype = dtypes.requested(float if dtype is None else dtype)
    dtypes.require_numeric("astype", dtype)
    for name in require_ragged("astype", x).fields:
        x = with_field(x, name, astype(get_field(x, name), dtype))
    return x if x.fields else apply("astype", jnp.astype, x, static=(dtype,))
