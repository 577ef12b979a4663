"""How NumPy computes each primitive.

Only what NumPy computes exactly as XLA does is written in NumPy. Other functions of single elements, such as `exp`,
go through XLA in pieces of two fixed sizes, so each is compiled twice at most and gives the same digits as under `jit`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jragged._checks import checks, failures
from jragged._core import jax_internals, placement, primitives
from jragged._core.jaxprs import Equation

Rule = Callable[..., Any]
"""Gives an equation's result, or a list of them, from its operands and parameters."""

DTYPES = frozenset(map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"]))
_PIECES = 2**12, 2**18


class Unable(Exception):
    """The host cannot do this, so it is left to a compiled program. That also words the error of a failed check."""


def _plain(function: Rule) -> Rule:
    return lambda *operands, **_: function(*operands)


def _broadcast_in_dim(x: Any, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    if x.ndim:
        sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
        x = x.reshape([sizes.get(axis, 1) for axis in range(len(shape))])
    return x if x.shape == shape else np.broadcast_to(x, shape)


def _iota(*, dtype: Any, shape: Any, dimension: int, **_: Any) -> Any:
    counted = np.arange(shape[dimension], dtype=np.int32).astype(dtype, copy=False)
    return _broadcast_in_dim(counted, shape=shape, broadcast_dimensions=(dimension,))


def _select(which: Any, *cases: Any) -> Any:
    if len(cases) == 2 and (which.all() or not which.any()):  # As the masks of spare slots mostly are.
        return cases[bool(which.all())]
    return np.where(which, cases[-1], cases[0]) if which.dtype == bool else np.choose(which, cases, mode="clip")


def _window(x: Any, starts: Any, sizes: Any) -> tuple[slice, ...]:
    firsts = [min(max(int(start), 0), n - size) for start, size, n in zip(starts, sizes, x.shape, strict=True)]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _update(x: Any, update: Any, *starts: Any) -> Any:
    result = np.array(x)
    result[_window(x, starts, update.shape)] = update
    return result


def _pad(x: Any, fill: Any, *, padding_config: Any) -> Any:
    if any(inner for _, _, inner in padding_config):
        raise Unable
    sides = [(low, high, n) for (low, high, _), n in zip(padding_config, x.shape, strict=True)]
    result = np.full([max(low, 0) + n + max(high, 0) for low, high, n in sides], fill)
    result[tuple(slice(max(low, 0), max(low, 0) + n) for low, _, n in sides)] = x
    return result[tuple(slice(max(-low, 0), max(low, 0) + n + high) for low, high, n in sides)]


def _gather(
    x: Any, index: Any, *, dimension_numbers: Any, slice_sizes: Any, mode: Any, fill_value: Any, **_: Any
) -> Any:
    """One slice, or lookups of single positions on some axes with the whole of the others."""
    looked_up, kept = dimension_numbers.start_index_map, dimension_numbers.offset_dims
    if index.ndim == 1 and mode != lax.GatherScatterMode.FILL_OR_DROP:
        starts = dict(zip(looked_up, index, strict=True))
        window = _window(x, [starts.get(axis, 0) for axis in range(x.ndim)], slice_sizes)
        return x[window].squeeze(dimension_numbers.collapsed_slice_dims)
    others = [axis for axis in range(x.ndim) if axis not in looked_up]
    is_simple = sorted(looked_up) == sorted(dimension_numbers.collapsed_slice_dims) and x.size
    if not is_simple or dimension_numbers.operand_batching_dims or any(slice_sizes[i] != x.shape[i] for i in others):
        raise Unable
    given = np.moveaxis(index, -1, 0)
    inside = [np.minimum(np.maximum(own, 0), x.shape[axis] - 1) for own, axis in zip(given, looked_up, strict=True)]
    result = x.transpose([*looked_up, *others])[tuple(inside)]
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        is_inside = (given == inside).all(0).reshape(index.shape[:-1] + (1,) * len(others))
        result = np.where(is_inside, result, np.asarray(fill_value, x.dtype))
    return np.moveaxis(result, range(index.ndim - 1, result.ndim), kept) if kept else result


def _scatter(combine: np.ufunc | None) -> Rule:
    """Updates of whole items, at positions on the first axis."""

    def rule(x: Any, index: Any, updates: Any, *, dimension_numbers: Any, mode: Any, **_: Any) -> Any:
        numbers = dimension_numbers.inserted_window_dims, dimension_numbers.scatter_dims_to_operand_dims
        is_simple = numbers == ((0,), (0,)) and updates.shape == index.shape[:-1] + x.shape[1:]
        are_items_last = dimension_numbers.update_window_dims == tuple(range(index.ndim - 1, updates.ndim))
        if not is_simple or not are_items_last or mode == lax.GatherScatterMode.CLIP:
            raise Unable
        result, inside = np.array(x), (index[..., 0] >= 0) & (index[..., 0] < len(x))
        if combine is None:
            result[index[..., 0][inside]] = updates[inside]
        else:
            combine.at(result, index[..., 0][inside], updates[inside])
        return result

    return rule


def _with_signed_zeros(extreme: Rule) -> Rule:
    """A rule for maxima or minima, mended so that 0.0 is greater than -0.0. NumPy may give either of the two.

    The sign of an extreme is the same extreme of the operands' signs.
    """

    def rule(*operands: Any, **params: Any) -> Any:
        result = extreme(*operands, **params)
        if result.dtype.kind != "f" or result.all():
            return result
        signs = [np.copysign(1, x, dtype=x.dtype) if x.dtype.kind == "f" else x for x in operands]
        return np.copysign(result, extreme(*signs, **params))

    return rule


def _extreme(function: np.ufunc) -> Rule:
    def rule(x: Any, *, axes: Any, **_: Any) -> Any:
        if not x.size:
            raise Unable
        return function.reduce(x, axes)

    return _with_signed_zeros(rule)


def _clamp(low: Any, x: Any, high: Any) -> Any:
    return np.minimum(np.maximum(x, low), high)


def masked(x: Any, flags: Any, **_: Any) -> Any:
    """The product of `x` and flags. XLA makes it a selection, so that a false flag gives 0 even beside a NaN."""
    return np.where(flags, x, x.dtype.type(0))


def _check(*arrays: Any, role: str, **params: Any) -> Any:
    if checks.any_failed(*arrays, checks=params["checks"]):
        raise Unable
    return np.zeros(failures.RECORD, np.int32)


def _zero_spares(values: Any, count: Any, **_: Any) -> Any:
    """Most eager results have no spare slots, and need no pass."""
    live = values[: max(int(count), 0)]
    return values if len(live) == len(values) else np.concatenate([live, np.zeros_like(values[len(live) :])])


def _sort(*arrays: Any, dimension: int, num_keys: int, **_: Any) -> list[Any]:
    order = np.lexsort(arrays[:num_keys][::-1], dimension)
    return [np.take_along_axis(x, order, dimension) for x in arrays]


_UFUNCS = {
    "add": np.add, "add_any": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs,
    "square": np.square, "sqrt": np.sqrt, "floor": np.floor, "ceil": np.ceil,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert, "is_finite": np.isfinite,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip
_EXACT: dict[str, Rule] = {
    **{name: _plain(function) for name, function in _UFUNCS.items()},
    **dict.fromkeys(["stop_gradient", "copy", "jragged_poison"], lambda x, *_, **__: x),
    "optimization_barrier": lambda *arrays: list(arrays),
    "max": _with_signed_zeros(np.maximum),
    "min": _with_signed_zeros(np.minimum),
    "clamp": _with_signed_zeros(_clamp),
    "select_n": _select,
    "iota": _iota,
    "broadcast_in_dim": _broadcast_in_dim,
    "reshape": lambda x, *, new_sizes, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(new_sizes),
    "squeeze": lambda x, *, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "concatenate": lambda *arrays, dimension: np.concatenate(arrays, dimension),
    "stack": lambda *arrays, axis: np.stack(arrays, axis),
    "unstack": lambda x, *, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes[:-1], dtype=int), axis),
    "slice": lambda x, *, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "dynamic_slice": lambda x, *starts, slice_sizes: x[_window(x, starts, slice_sizes)],
    "dynamic_update_slice": _update,
    "pad": _pad,
    "gather": _gather,
    "scatter": _scatter(None),
    "scatter-max": _with_signed_zeros(_scatter(np.maximum)),
    "scatter-min": _with_signed_zeros(_scatter(np.minimum)),
    "reduce_max": _extreme(np.maximum),
    "reduce_min": _extreme(np.minimum),
    "reduce_or": lambda x, *, axes, **_: np.bitwise_or.reduce(x, axes),
    "reduce_and": lambda x, *, axes, **_: np.bitwise_and.reduce(x, axes),
    "argmax": lambda x, *, axes, index_dtype: np.argmax(x, *axes).astype(index_dtype),
    "argmin": lambda x, *, axes, index_dtype: np.argmin(x, *axes).astype(index_dtype),
    "jragged_check": _check,
    "jragged_zero_spares": _zero_spares,
}
_EXACT_FOR_INTEGERS: dict[str, Rule] = {
    "reduce_sum": lambda x, *, axes, **_: np.add.reduce(x, axes, x.dtype),
    "cumsum": lambda x, *, axis, reverse: (
        np.flip(np.cumsum(np.flip(x, axis), axis, x.dtype), axis) if reverse else np.cumsum(x, axis, x.dtype)
    ),
    "scatter-add": _scatter(np.add),
    "sign": np.sign,
    "sort": _sort,
}
_BY_XLA = frozenset([
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "clz", "convert_element_type", "cos", "cosh",
    "div", "eq_to", "erf", "erf_inv", "erfc", "exp", "exp2", "expm1", "integer_pow", "le_to", "log", "log1p", "log2",
    "logistic", "lt_to", "nextafter", "population_count", "pow", "rem", "round", "rsqrt", "shift_left",
    "shift_right_arithmetic", "shift_right_logical", "sign", "sin", "sinh", "tan", "tanh",
])  # fmt: skip


@functools.lru_cache(maxsize=256)
def _piece_program(primitive: Any, params: Any, piece: int, *dtypes: np.dtype) -> Any:
    sharding = jax.sharding.make_single_device_sharding(jax.local_devices(backend="cpu")[0])
    types = [jax.ShapeDtypeStruct((piece,), dtype, sharding=sharding) for dtype in dtypes]
    with placement.outside_traces():
        return jax.jit(functools.partial(primitive.bind, **dict(params))).lower(*types).compile()


def _in_pieces(primitive: Any, *operands: Any, **params: Any) -> Any:
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    size = int(np.prod(shape))
    piece = _PIECES[size > _PIECES[1]]
    program = _piece_program(primitive, (*params.items(),), piece, *(x.dtype for x in operands))
    padded = [np.zeros((size // piece + 1, piece), x.dtype) for x in operands]
    for buffer, x in zip(padded, operands, strict=True):
        buffer.reshape(-1)[:size].reshape(shape)[...] = x
    with placement.outside_traces():
        pieces = [program(*own) for own in zip(*padded, strict=True)]
    return np.concatenate([np.asarray(own) for own in pieces])[:size].reshape(shape)


def has_rule(equation: Equation) -> bool:
    """Whether NumPy does this kernel itself."""
    return equation.primitive.name in _EXACT and not equation.params["batch"]


def rule_for(equation: Equation) -> Rule:
    """The rule for an equation that is no call and no kernel."""
    name = equation.primitive.name
    params = equation.params
    if not primitives.is_understood(equation) or not equation.outvars:
        raise Unable(name)
    given = [x.aval.dtype for x in equation.invars]
    result = equation.outvars[0].aval.dtype
    has_floats = any(dtype.kind == "f" for dtype in given)
    if name == "dim_as_value":
        return lambda *, dim: result.type(dim)
    if name == "convert_element_type" and not (has_floats and result.kind in "iu"):  # XLA saturates those.
        return lambda x, **_: x.astype(result, copy=False)
    if name == "bitcast_convert_type" and result.itemsize == given[0].itemsize:
        return lambda x, **_: x.view(result)
    if name == "div" and has_floats:
        return np.divide
    if name == "integer_pow" and params["y"] == 2:
        return _EXACT["square"]
    if name == "scatter" and jax_internals.applies_a_function(params):
        raise Unable(name)
    if name in _EXACT:
        return _EXACT[name]
    if name in _EXACT_FOR_INTEGERS and not has_floats:
        return _EXACT_FOR_INTEGERS[name]
    if name in _BY_XLA:
        return functools.partial(_in_pieces, equation.primitive)
    raise Unable(name)
