"""Primitives that rearrange axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jragged._array.capacity import resize
from jragged._core.keys import moved
from jragged._vmap.errors import NoRuleError
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.equations import Equation
from jragged._vmap.interpreter.evaluation import rule
from jragged._vmap.interpreter.lookup import Grid
from jragged._vmap.interpreter.values import Type, Value, local
from jragged._vmap.sizes import Shape, is_length, length_axes, unit


def after_removing(x: Value, removed: Sequence[int]) -> dict[int, int]:
    """Where the other axes of `x` go when some are removed."""
    return {axis: to for to, axis in enumerate(a for a in range(len(x.shape)) if a not in removed)}


def transposed(batch: Batch, x: Value, order: Sequence[int]) -> Value:
    """`x.transpose(order)`."""
    result = Type(tuple(x.shape[axis] for axis in order), x.dtype)
    return local(batch, lambda array: [array.transpose(order)], [x], [result], [np.argsort(order).tolist()])[0]


def _is_led_by_a_length(shape: Shape) -> bool:
    axes = length_axes(shape)
    return len(axes) == 1 and math.prod(shape[: axes[0]]) == 1 and 0 not in unit(shape)


def reshaped(batch: Batch, x: Value, shape: Shape) -> Value:
    """`x.reshape(shape)`."""

    def place(shape: Shape, axis: int) -> tuple[Any, Any]:
        return math.prod(shape[:axis]), shape[axis]

    old, new = length_axes(x.shape), length_axes(shape)
    if [place(x.shape, axis) for axis in old] == [place(shape, axis) for axis in new]:
        to = dict(zip(old, new, strict=True))
        return local(batch, lambda array: [array.reshape(unit(shape))], [x], [Type(shape, x.dtype)], [to])[0]
    if x.axes and _is_led_by_a_length(x.shape) and _is_led_by_a_length(shape):
        # The rows' elements lie end to end either way, as when a row is cut into chunks.
        whole = (batch.slots(shape[new[0]]).capacity, *unit(shape))
        data = moved(lambda a: resize(lax.collapse(a, 0, 1 + len(x.shape)), math.prod(whole)), x.data)
        return Value(data.reshape(whole), shape, True, tuple(new))
    grid, flat, index = Grid(batch, shape), jnp.int32(0), {}
    for axis, size in enumerate(shape):
        flat = flat * grid.size(size) + grid.position(axis)
    for axis, size in reversed(list(enumerate(x.shape))):
        flat, index[axis] = jnp.divmod(flat, jnp.maximum(grid.size(size), 1))
    return grid.read(x, index)[0]


@rule("transpose")
def _transpose(batch: Batch, eqn: Equation, x: Value) -> Value:
    return transposed(batch, x, eqn.params["permutation"])


@rule("reshape")
def _reshape(batch: Batch, eqn: Equation, x: Value) -> Value:
    order = eqn.params["dimensions"]
    return reshaped(batch, x if order is None else transposed(batch, x, order), eqn.shape)


@rule("broadcast_in_dim")
def _broadcast(batch: Batch, eqn: Equation, x: Value) -> list[Value]:
    bind = eqn.with_params(shape=unit(eqn.shape)).bind
    return local(batch, bind, [x], eqn.results, [eqn.params["broadcast_dimensions"]])


@rule("squeeze")
def _squeeze(batch: Batch, eqn: Equation, x: Value) -> list[Value]:
    return local(batch, eqn.bind, [x], eqn.results, [after_removing(x, eqn.params["dimensions"])])


@rule("stack")
def _stack(batch: Batch, eqn: Equation, *xs: Value) -> list[Value]:
    to = [axis + (axis >= eqn.params["axis"]) for axis in range(len(xs[0].shape))]
    return local(batch, eqn.bind, xs, eqn.results, [to] * len(xs))


@rule("unstack")
def _unstack(batch: Batch, eqn: Equation, x: Value) -> list[Value]:
    if is_length(x.shape[eqn.params["axis"]]):
        raise NoRuleError("it would give a different number of results for each row")
    return local(batch, eqn.bind, [x], eqn.results, [after_removing(x, [eqn.params["axis"]])])


@rule("tile")
def _tile(batch: Batch, eqn: Equation, x: Value) -> Value | list[Value]:
    if all(old == new or not (is_length(old) or is_length(new)) for old, new in zip(x.shape, eqn.shape, strict=True)):
        return local(batch, eqn.bind, [x], eqn.results)
    grid = Grid(batch, eqn.shape)
    index = {axis: grid.position(axis) % jnp.maximum(grid.size(size), 1) for axis, size in enumerate(x.shape)}
    return grid.read(x, index)[0]
