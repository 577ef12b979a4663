"""LAPACK's `geqrf` and `ormqr` for one tall, real matrix, in steps that have rules for a length axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

_UNROLLED = 8  # So few columns are written out, and can then be fused.


def _for_each(count: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
    if count > _UNROLLED:
        return lax.fori_loop(0, count, step, state)
    for column in range(count):
        state = step(column, state)
    return state


def _reflected(vector: Array, factor: Array, x: Array) -> Array:
    return x - vector[:, None] * (factor * (vector[:, None] * x).sum(0))


def factorised(a: Array) -> tuple[Array, Array]:
    """R with the reflections' vectors under it, and their factors."""
    rows, columns = jnp.arange(a.shape[0]), jnp.arange(a.shape[1])

    def step(j: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, factors = state
        own = a[:, j]
        head, tail = jnp.where(rows == j, own, 0).sum(), jnp.where(rows > j, own, 0)
        scale = abs(tail).max()  # Squares might overflow.
        is_done = scale == 0
        norm = jnp.hypot(head, scale * jnp.sqrt(((tail / jnp.where(is_done, 1, scale)) ** 2).sum()))
        pivot = jnp.where(is_done, head, jnp.where(head < 0, norm, -norm))
        factor = jnp.where(is_done, 0, (pivot - head) / pivot)
        vector = jnp.where(rows == j, 1, tail / jnp.where(is_done, 1, head - pivot))
        own = jnp.where(rows > j, vector, jnp.where(rows == j, pivot, own))
        a = jnp.where(columns > j, _reflected(vector, factor, a), jnp.where(columns == j, own[:, None], a))
        return a, jnp.where(columns == j, factor, factors)

    return _for_each(a.shape[1], step, (a, jnp.zeros(a.shape[1], a.dtype)))


def multiplied(a: Array, factors: Array, x: Array, *, left: bool, transpose: bool) -> Array:
    """`Q @ x`, or without `left`, `x @ Q`."""
    rows, count = jnp.arange(a.shape[0]), len(factors)

    def step(i: Any, x: Array) -> Array:
        j = i if left == transpose else count - 1 - i
        return _reflected(jnp.where(rows > j, a[:, j], rows == j), factors[j], x)

    return _for_each(count, step, x) if left else _for_each(count, step, x.T).T
