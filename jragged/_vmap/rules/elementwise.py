"""Primitives that work on each element apart, and those that make values from sizes."""

from __future__ import annotations

import dataclasses

import jax.numpy as jnp
from jax import lax

from jragged._core import lowering
from jragged._vmap.batch import Batch
from jragged._vmap.interpreter import rule
from jragged._vmap.steps import Step
from jragged._vmap.values import Value, compute, local, positions

ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj
    convert_element_type copy cos cosh digamma div eq eq_to erf erf_inv erfc exp exp2 expm1 floor ge gt igamma
    igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 logistic lt lt_to max min mul mulhi
    name ne neg nextafter not one_minus_square or polygamma population_count pow random_clone random_fold_in
    random_gamma_grad real reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh threefry2x32 xor
    zeta
""".split()  # noqa: SIM905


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
    size = batch.size(step.params["dim"])
    # JAX takes n - 1 for the size of row[1:], which in an empty row is 0 and not -1.
    size = jnp.maximum(size, 0) if str(step.params["dim"]) in batch.axis_sizes else size
    return Value(size.astype(step.dtype), (), True)


@rule("empty")
def _empty(batch: Batch, step: Step) -> Value:
    return compute(batch, lambda: jnp.zeros((), step.dtype), [], step.shape, step.dtype)
