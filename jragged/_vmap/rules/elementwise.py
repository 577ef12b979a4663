"""Primitives that work on each element apart, and those that make values from sizes."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
from jax import lax

from jragged._core import dtypes, jax_internals, lowering
from jragged._vmap.batch import Batch
from jragged._vmap.interpreter import rule
from jragged._vmap.steps import ELEMENTWISE, Step
from jragged._vmap.values import Counted, Value, compute, local, positions


# The last four add or remove a trailing axis, which leaves the others where they are.
@rule(*ELEMENTWISE, "bitcast_convert_type", "random_seed", "random_wrap", "random_unwrap")
def _elementwise(batch: Batch, step: Step, *operands: Value) -> list[Value]:
    return local(batch, step.bind, operands, step.results)


@rule("device_put", "sharding_constraint", "optimization_barrier", always=True)
def _unchanged(batch: Batch, step: Step, *operands: Value) -> list[Value]:
    return list(operands)


@rule("pvary", always=True)
def _vary(batch: Batch, step: Step, x: Value) -> Value:
    """The function was traced for rows that do not vary over a `shard_map`, but the real ones may."""
    if x.is_pairwise:
        return x
    missing = tuple(axis for axis in step.params["axes"] if axis not in lowering.varying_axes(x.data))
    return dataclasses.replace(x, data=lax.pcast(x.data, missing, to="varying")) if missing else x


@rule("iota")
def _iota(batch: Batch, step: Step) -> Value:
    return compute(
        batch, lambda at: at, [positions(batch, step.shape, step.params["dimension"])], step.shape, step.dtype
    )


@rule("dim_as_value")
def _size(batch: Batch, step: Step) -> Value:
    expression = jax_internals.expression_of(step.params["dim"])
    return Value(batch.value(expression, step.dtype), (), True, hint=Counted(expression))


@rule("convert_element_type", always=True)
def _convert(batch: Batch, step: Step, x: Value) -> Value | list[Value]:
    """JAX makes a size into an int32 on its way to a float. Here it skips the int32, in which it may not fit."""
    if isinstance(x.hint, Counted) and not x.shape and dtypes.is_inexact(step.dtype):
        return Value(batch.value(x.hint.expression, step.dtype), (), True)
    return local(batch, step.bind, [x], step.results)


@rule("empty")
def _empty(batch: Batch, step: Step) -> Value:
    return compute(batch, lambda: jnp.zeros((), step.dtype), [], step.shape, step.dtype)
