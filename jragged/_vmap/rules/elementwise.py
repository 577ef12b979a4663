"""Primitives that work on each element apart, and those that make values from sizes."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
from jax import lax

from jragged._core import dtypes, lowering
from jragged._core.jax_internals import dimensions
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.equations import ELEMENTWISE, Equation
from jragged._vmap.interpreter.evaluation import rule
from jragged._vmap.interpreter.values import Counted, Elementwise, Value, compute, local, positions

_BROADCASTING = ("add", "sub", "mul", "div", "max", "min", "and", "or", "eq", "ne", "lt", "le", "gt", "ge")


# The last four add or remove a trailing axis, which leaves the others where they are.
@rule(*ELEMENTWISE, "bitcast_convert_type", "random_seed", "random_wrap", "random_unwrap")
def _elementwise(batch: Batch, eqn: Equation, *operands: Value) -> list[Value]:
    broadcasts = eqn.name in _BROADCASTING or (len(operands) == 1 and eqn.name in ELEMENTWISE)
    if broadcasts:
        return local(batch, Elementwise(eqn.bind), operands, eqn.results)
    return local(batch, eqn.bind, operands, eqn.results)


@rule("device_put", "sharding_constraint", "optimization_barrier", always=True)
def _unchanged(batch: Batch, eqn: Equation, *operands: Value) -> list[Value]:
    return list(operands)


@rule("pvary", always=True)
def _vary(batch: Batch, eqn: Equation, x: Value) -> Value:
    """The function was traced for rows that do not vary over a `shard_map`, but the real ones may."""
    if x.is_pairwise:
        return x
    missing = tuple(axis for axis in eqn.params["axes"] if axis not in lowering.varying_axes(x.data))
    return dataclasses.replace(x, data=lax.pcast(x.data, missing, to="varying")) if missing else x


@rule("iota")
def _iota(batch: Batch, eqn: Equation) -> Value:
    return compute(batch, lambda at: at, [positions(batch, eqn.shape, eqn.params["dimension"])], eqn.shape, eqn.dtype)


@rule("dim_as_value")
def _size(batch: Batch, eqn: Equation) -> Value:
    expression = dimensions.expression_of(eqn.params["dim"])
    return Value(batch.value(expression, eqn.dtype), (), True, hint=Counted(expression))


@rule("convert_element_type", always=True)
def _convert(batch: Batch, eqn: Equation, x: Value) -> Value | list[Value]:
    """JAX makes a size into an int32 on its way to a float. Here it skips the int32, in which it may not fit."""
    if isinstance(x.hint, Counted) and not x.shape and dtypes.is_inexact(eqn.dtype):
        return Value(batch.value(x.hint.expression, eqn.dtype), (), True)
    return local(batch, eqn.bind, [x], eqn.results)


@rule("empty")
def _empty(batch: Batch, eqn: Equation) -> Value:
    return compute(batch, lambda: jnp.zeros((), eqn.dtype), [], eqn.shape, eqn.dtype)
