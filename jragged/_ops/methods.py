"""Gives the methods that `Ragged` declares their bodies."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jragged._array import pickling, structure, validity
from jragged._array.ragged import Axis, Ragged, implement, levels, stack_ndim
from jragged._core import placement
from jragged._dispatch import sizing, stacks
from jragged._ops import writable
from jragged._ops.along import cumulative, order
from jragged._ops.building import from_values, records
from jragged._ops.elements import elementwise, matmul
from jragged._ops.reducing import reduce
from jragged._ops.reshaping import dense, reshape
from jragged._ops.selecting import at, indexing

_OPERANDS = Ragged, *placement.SCALARS, np.ndarray, np.generic, list, tuple, jax.Array

_ARITHMETIC = {
    "add": elementwise.add,
    "sub": elementwise.subtract,
    "mul": elementwise.multiply,
    "truediv": elementwise.divide,
    "floordiv": elementwise.floor_divide,
    "mod": elementwise.remainder,
    "pow": elementwise.pow,
    "lshift": elementwise.bitwise_left_shift,
    "rshift": elementwise.bitwise_right_shift,
    "and": elementwise.bitwise_and,
    "or": elementwise.bitwise_or,
    "xor": elementwise.bitwise_xor,
}
_COMPARISONS = {
    "lt": elementwise.less,
    "le": elementwise.less_equal,
    "gt": elementwise.greater,
    "ge": elementwise.greater_equal,
    "eq": elementwise.equal,
    "ne": elementwise.not_equal,
}
_REDUCTIONS = (
    "sum", "prod", "min", "max", "mean", "var", "std", "any", "all", "count_nonzero", "argmin", "argmax", "logsumexp",
    "median",
)  # fmt: skip


def _operator(function: Callable[[Any, Any], Ragged], *, reflected: bool = False) -> Callable[[Ragged, Any], Any]:
    def method(x: Ragged, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        result = function(other, x) if reflected else function(x, other)
        return writable.writable(result) if writable.is_writable(x) or writable.is_writable(other) else result

    return method


def _round(x: Ragged, ndigits: int | None = None) -> Ragged:
    if ndigits is None:
        return elementwise.round(x).astype(int)
    return elementwise.round(x, decimals=ndigits)


def _size(x: Ragged) -> Any:
    chain = levels(structure.require_ragged("size", x))
    validity.require_valid("size", x)
    is_traced = placement.is_traced([level.offsets for level in chain])
    xp, count = jnp if is_traced else np, None
    for level in chain:
        # An inner level may have rows that no outer one uses.
        offsets = level.offsets if is_traced else jax.device_get(placement.gathered(level.offsets))
        count = offsets[..., -1:] if count is None else xp.take_along_axis(offsets, count, axis=-1)
    width = math.prod(size or 0 for size in x.shape[stack_ndim(x) + len(chain) + 1 :])
    return xp.sum(count) * width if is_traced else int(xp.sum(count)) * width


def _iterate(x: Ragged) -> Iterator[Any]:
    return (x[i] for i in range(len(structure.require_ragged("getitem", x))))


def _quantile(x: Ragged, q: Any, axis: Axis = None, **options: Any) -> Any:
    """Unlike the function, the method takes `q` by name too."""
    return reduce.quantile(x, q, axis, **options)


_METHODS: dict[str, Callable[..., Any]] = {
    "lengths": stacks.lengths,
    "at": at.At,
    "tolist": dense.tolist,
    "astype": elementwise.astype,
    "reshape": reshape.reshape,
    "to_device": from_values.to_device,
    "with_values": from_values.with_values,
    "with_field": records.with_field,
    "with_capacity": sizing.with_capacity,
    "quantile": _quantile,
    "size": _size,
    "cumsum": cumulative.cumsum,
    "cumprod": cumulative.cumprod,
    "sort": order.sort,
    "argsort": order.argsort,
    "round": lambda x, decimals=0: elementwise.round(x, decimals=decimals),
    "clip": elementwise.clip,
    "ravel": reshape.ravel,
    **{name: getattr(reduce, name) for name in _REDUCTIONS},
    **{f"__{name}__": _operator(function) for name, function in (_ARITHMETIC | _COMPARISONS).items()},
    **{f"__r{name}__": _operator(function, reflected=True) for name, function in _ARITHMETIC.items()},
    "__neg__": elementwise.negative,
    "__pos__": elementwise.positive,
    "__abs__": elementwise.abs,
    "__invert__": elementwise.bitwise_invert,
    "__round__": _round,
    "__contains__": lambda x, value: bool(reduce.any(elementwise.equal(x, value))),
    "__matmul__": matmul.matmul,
    "__iter__": _iterate,
    "__reduce__": pickling.reduce,
    "__getitem__": indexing.getitem,
    "__setitem__": writable.assign,
}

for _name, _function in _METHODS.items():
    implement(_name, _function)
