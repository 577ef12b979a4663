"""Calls a user's function inside an op: as one compiled program, and with no gradient from spare slots."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal, subjaxprs

from jragged import _kernels as K
from jragged._core import dtypes, lowering, meshes, placement
from jragged._dispatch.compiling import aliases, compiled
from jragged._dispatch.poisoning import guarded

R = TypeVar("R")


def run_once(op: str, function: Callable[..., R], *operands: Any) -> R:
    """`function(*operands)` for a function that holds a user's closure, and so may differ in every call.

    It is traced each time, as `jax.vmap` would trace it. What it closes over becomes operands, and the compiled program
    is found again by the text of the trace.
    """
    operands = placement.place(op, operands)
    if placement.is_traced(operands):
        return guarded(function, *operands)
    structure: Any
    leaves, structure = jax.tree.flatten(operands)
    firsts = aliases(leaves)

    def flat(*xs: Any) -> R:
        return function(*structure.unflatten(xs[i] for i in firsts))

    traced, shapes = jax.make_jaxpr(flat, return_shape=True)(*leaves)
    results = _replay(traced.consts, leaves, op=op, trace=Trace(traced.jaxpr))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


class Trace:
    """A jaxpr that equals another with the same text, unless it holds something that its text does not show.

    Its constants become its first arguments, so that a cache does not keep their values alive.
    """

    def __init__(self, jaxpr: Any) -> None:
        jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
        self.jaxpr = jaxpr = meshes.with_auto_types(jaxpr)
        self._key = (str(jaxpr), tuple(_hidden_parts(jaxpr)))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trace) and self._key == other._key


def _hidden_parts(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        if "callback" in equation.primitive.name:
            yield object()
        for value in equation.params.values():
            if getattr(value, "consts", None):
                yield value
        yield from (np.asarray(x.val).tobytes() for x in equation.invars if isinstance(x, Literal))
    for inner in subjaxprs(jaxpr):
        yield from _hidden_parts(inner)


@compiled
def _replay(constants: list[Any], leaves: list[Any], *, op: str, trace: Trace) -> list[Any]:
    return jax.core.eval_jaxpr(trace.jaxpr, [], *constants, *leaves)


def fill_spares(values: Array, count: Array) -> Array:
    """`values` with a gradient-free copy of its first item in the spare slots.

    Whatever a function and its derivatives do with real data they then do there, so the zero cotangent of a spare
    slot meets no NaN on its way to a shared parameter.
    """
    first = lax.stop_gradient(values[:1])
    if lowering.varying_axes(count) and dtypes.is_inexact(values.dtype):
        # `unless_empty` cannot guard replicated parameters from an empty shard, and 1 suits most functions.
        first = K.keep_live(first, count, 1)
    return jnp.where(K.column(K.iota(values.shape[0]) < count, values), values, first)


def unless_empty(shared: Any, count: Array) -> Any:
    """`shared`, with no gradient if `count` is 0, when there is no real item for `fill_spares` to copy."""
    if not isinstance(shared, jax.core.Tracer) or not dtypes.is_inexact(shared.dtype):
        return shared
    if lowering.varying_axes(count) - lowering.varying_axes(shared):
        # Inside shard_map, `f` was traced for a replicated value, and the mask would make it vary.
        return shared
    return jnp.where(count > 0, shared, lax.stop_gradient(shared))


def call_guarded(function: Callable[..., Any], count: Array, *operands: Any) -> Any:
    """`function(*operands)`, with `unless_empty` applied to all that it closes over, and spare results zeroed."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*operands)
    shared = [unless_empty(constant, count) for constant in traced.consts]
    results = jax.core.eval_jaxpr(traced.jaxpr, shared, *jax.tree.leaves(operands))
    return jax.tree.unflatten(jax.tree.structure(shapes), [K.keep_live(result, count) for result in results])
