"""Random draws of a row's shape, with the very bits that `jax.random` gives that row alone."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import Array

from jragged import _kernels as K
from jragged._core.jax_internals import tracing as jax_tracing
from jragged._vmap.errors import NoRuleError
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.equations import Equation
from jragged._vmap.interpreter.evaluation import rule
from jragged._vmap.interpreter.values import Value, compute, local, positions
from jragged._vmap.sizes import length_axes


def _counters(batch: Batch, eqn: Equation, first: int) -> Value:
    """Each element's flat position among the axes from `first` on."""
    shape = eqn.shape
    counter = compute(batch, lambda: jnp.uint32(0), [], (1,) * len(shape), jnp.uint32)
    for axis in range(first, len(shape)):
        stride = Value(batch.size(math.prod(shape[axis + 1 :])), (), True)
        so_far = tuple(size if first <= i <= axis else 1 for i, size in enumerate(shape))
        operands = [counter, positions(batch, shape, axis), stride]
        counter = compute(batch, lambda c, at, by: c + (at * by).astype(jnp.uint32), operands, so_far, jnp.uint32)
    return counter


@rule("random_bits", "random_split", "random_gamma")
def _draw(batch: Batch, eqn: Equation, key: Value, *parameters: Value) -> list[Value]:
    if not length_axes(eqn.shape[len(key.shape) :]):
        return local(batch, eqn.bind, [key, *parameters], eqn.results)
    if key.dtype != jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32")).dtype:
        raise NoRuleError("a draw of a row's shape needs a threefry key")
    if not jax.config.jax_threefry_partitionable:  # type: ignore[attr-defined]
        raise NoRuleError("a draw of a row's shape needs jax_threefry_partitionable, which is on by default")

    def draw(key: Array, counter: Array, *parameters: Array) -> list[Array]:
        first, second = (K.column(jax.random.key_data(key)[..., i], counter) for i in (0, 1))
        high, low = K.threefry(first, second, jnp.zeros_like(counter), counter)
        if eqn.name != "random_bits":
            keys = jax.random.wrap_key_data(jnp.stack([high, low], axis=-1), impl="threefry2x32")
            return [jax_tracing.gamma_by_keys(keys, *parameters, eqn.params["log_space"]) if parameters else keys]
        if eqn.params["bit_width"] == 64:
            return [high.astype(jnp.uint64) << 32 | low.astype(jnp.uint64)]
        return [(high ^ low).astype(eqn.dtype)]

    return local(batch, draw, [key, _counters(batch, eqn, len(key.shape)), *parameters], eqn.results)
