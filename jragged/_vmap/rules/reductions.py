"""Reductions, and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jragged import _kernels as K
from jragged._core import dtypes
from jragged._kernels.along.extremes import extreme
from jragged._vmap.errors import NoRuleError
from jragged._vmap.interpreter.attention import Scores
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.equations import Equation
from jragged._vmap.interpreter.evaluation import rule
from jragged._vmap.interpreter.pairs import Reducer
from jragged._vmap.interpreter.values import TIDY, Type, Value, compute, lazily, local, slots_of, stored
from jragged._vmap.rules.shapes import after_removing, reshaped
from jragged._vmap.sizes import is_length, replaced, unit, without

_OPS = {
    "reduce_sum": "sum",
    "reduce_prod": "prod",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_or": "max",
    "reduce_and": "min",
}


def _reducer(batch: Batch, x: Value, axis: int) -> Reducer:
    if len({*x.axes, axis}) > 2:
        raise NoRuleError("its operand has three length axes")
    return Reducer(batch, x, axis)


def _reduce_items(batch: Batch, x: Value, axis: int, fixed: Sequence[int], op: str) -> Value:
    """Reduce the length `axis` and the `fixed` ones in one go, so that ties share a gradient equally."""
    x = stored(batch, x, axis)
    width, shape = math.prod(x.shape[a] for a in fixed), without(x.shape, [axis, *fixed])
    if width == 1 or op == "sum":  # These keep the rows as they are, and so can be fused with other work on them.
        found = K.reduce(x.data, slots_of(batch, x).offsets, op, dtypes.accumulator(x.dtype) if width > 1 else None)
        found = found.sum([1 + a for a in fixed], found.dtype) if width != 1 else found
        return Value(found.reshape(batch.nrows, *unit(shape)).astype(x.dtype), shape, True)
    data = jnp.moveaxis(x.data, [1 + a for a in fixed], range(1, 1 + len(fixed)))
    data = data.reshape(len(data) * width, *unit(shape))
    return Value(K.reduce(data, slots_of(batch, x).offsets * width, op), shape, True)


def _reduce_dense(array: Array, op: str, axes: Sequence[int]) -> Array:
    if op in ("max", "min"):
        return extreme(array, op, axes)
    return getattr(jnp, op)(array, tuple(axes)).astype(array.dtype)


def reduced(batch: Batch, x: Value, axes: Sequence[int], op: str) -> Value:
    """The `"sum"`, `"prod"`, `"max"` or `"min"` of `x` over `axes`."""
    lengths = sorted((a for a in axes if is_length(x.shape[a])), key=lambda a: a not in x.axes)
    fixed = [a for a in axes if a not in lengths]
    if lengths and set(x.axes) <= {lengths[0]}:
        done, result = [lengths[0], *fixed], _reduce_items(batch, x, lengths[0], fixed, op)
    elif fixed:
        out = Type(without(x.shape, fixed), x.dtype)
        done, to = fixed, after_removing(x, fixed)
        [result] = local(batch, lambda a: [_reduce_dense(a, op, fixed)], [x], [out], [to])
    elif not lengths:
        return x
    elif op == "prod":
        raise NoRuleError("a product over one of two length axes is not supported. Sum logarithms instead")
    else:
        done, result = lengths[:1], _reducer(batch, x, lengths[0]).total(op)
    return reduced(batch, result, [to for a, to in after_removing(x, done).items() if a in axes], op)


@rule(*_OPS)
def _reduce(batch: Batch, eqn: Equation, x: Value) -> Value | list[Value]:
    axes = [int(axis) for axis in eqn.params["axes"]]
    needs_care = eqn.name in ("reduce_max", "reduce_min") and not batch.fuses  # See `extreme`.
    if not any(is_length(x.shape[axis]) for axis in axes) and not needs_care:
        return local(batch, eqn.bind, [x], eqn.results, [after_removing(x, axes)])
    if eqn.name in ("reduce_or", "reduce_and") and x.dtype != jnp.bool_:
        raise NoRuleError("along a length axis it takes only booleans")
    return reduced(batch, x, axes, _OPS[eqn.name])


@rule("argmax", "argmin")
def _position(batch: Batch, eqn: Equation, x: Value) -> Value | list[Value]:
    axis, op = int(eqn.params["axes"][0]), eqn.name.removeprefix("arg")
    if not is_length(x.shape[axis]):
        return local(batch, eqn.bind, [x], eqn.results, [after_removing(x, [axis])])
    if set(x.axes) - {axis}:
        return _reducer(batch, x, axis).position(op, eqn.dtype)
    x = stored(batch, x, axis)
    found = K.argreduce(jnp.squeeze(x.data, 1 + axis), slots_of(batch, x).offsets, op)
    return Value(found.astype(eqn.dtype), eqn.shape, True)


@rule("softmax")
def _softmax(batch: Batch, eqn: Equation, x: Value) -> Value:
    axis, log = eqn.params["axis"], eqn.params["log"]
    if set(x.axes) <= {axis}:
        x = stored(batch, x, axis)
        result = Value(K.softmax(x.data, slots_of(batch, x).offsets, log=log), x.shape, True, x.axes)
        return result.hinted(TIDY if batch.chosen is None else None)

    def each(function: Callable[..., Array], *operands: Value) -> Value:
        return compute(batch, function, operands, x.shape, x.dtype)

    def over_axis(value: Value, op: str) -> Value:
        return reshaped(batch, _reducer(batch, value, axis).total(op, differentiable=False), replaced(x.shape, axis, 1))

    def by_sweeps() -> Value:
        shifted = each(lax.sub, x, over_axis(x, "max"))
        weights = each(lax.exp, shifted)
        total = over_axis(weights, "sum")
        return each(lambda a, b: a - jnp.log(b), shifted, total) if log else each(lax.div, weights, total)

    may_be_attention = isinstance(x.hint, Scores) and x.hint.softmax is None and x.hint.causal != x.hint.labels[axis]
    if log or not may_be_attention:
        return by_sweeps()
    result = lazily(by_sweeps, x) if x.is_pairwise and axis in x.axes else by_sweeps()
    return result.hinted(x.hint._replace(softmax=x.hint.labels[axis]))
