"""Calls a user's function inside an op: as one compiled program, and with no gradient from spare slots."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Literal, subjaxprs

from jragged import _kernels as K
from jragged._core import dtypes, jax_internals, jaxprs, lowering, placement
from jragged._core.jax_internals import retyping
from jragged._dispatch.compiling import aliases, compiled
from jragged._dispatch.poisoning import guarded
from jragged._kernels.along.extremes import bind_with_exact_extremes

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
    results = _replay(traced.consts, leaves, op=op, jaxpr=HashableJaxpr(traced.jaxpr))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


class HashableJaxpr:
    """A jaxpr that equals another with the same text, unless it holds something that its text does not show.

    Its constants become its first arguments, so that a cache does not keep their values alive.
    """

    def __init__(self, jaxpr: Any) -> None:
        jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
        self.jaxpr = jaxpr = retyping.with_auto_types(jaxpr)
        self._key = (str(jaxpr), tuple(_hidden_parts(jaxpr)))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HashableJaxpr) and self._key == other._key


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
def _replay(constants: list[Any], leaves: list[Any], *, op: str, jaxpr: HashableJaxpr) -> list[Any]:
    return jax.core.eval_jaxpr(jaxpr.jaxpr, [], *constants, *leaves)


def fill_spares(values: Array, count: Array) -> Array:
    """`values` with a gradient-free copy of its first item in the spare slots.

    Whatever a function and its derivatives do with real data they then do there, so the zero cotangent of a spare
    slot meets no NaN on its way to a shared parameter.
    """
    first = lax.stop_gradient(values[:1])
    if lowering.varying_axes(count) and dtypes.is_inexact(values.dtype):
        # `eval_guarded` cannot see into a custom derivative. There an empty shard gets 1, which suits most functions.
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


def _rebuilt(equation: jaxprs.Equation, count: Array, operands: Sequence[Any]) -> Sequence[Any]:
    """The results of a checkpoint, a scan or a branch, whose bodies are run by `eval_guarded`."""
    params = equation.params

    def guarded_body(jaxpr: jaxprs.AnyJaxpr) -> Callable[..., list[Any]]:
        return lambda *xs: eval_guarded(jaxpr, count, xs)

    if equation.primitive.name in jaxprs.REMAT_CALLS:
        return jax.checkpoint(guarded_body(jaxprs.body_of(equation)), policy=params["policy"])(*operands)
    if equation.primitive.name == "cond":
        branches = [*map(guarded_body, params["branches"])]
        if platforms := jax_internals.platforms_of_branches(params):
            by_name = {name: branch for branch, names in zip(branches, platforms, strict=True) for name in names}
            return lax.platform_dependent(*operands[1:], **by_name)
        return lax.switch(operands[0], branches, *operands[1:])
    first, carries = jax_internals.scan_counts(params)

    def step(carry: list[Any], items: list[Any]) -> tuple[list[Any], list[Any]]:
        found = guarded_body(params["jaxpr"])(*operands[:first], *carry, *items)
        return found[:carries], found[carries:]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = lax.scan(step, list(operands[first : first + carries]), list(operands[first + carries :]), **options)
    return [*carry, *ys]


def eval_guarded(traced: jaxprs.AnyJaxpr, count: Array, operands: Sequence[Any]) -> list[Any]:
    """The results of `traced`, with `unless_empty` applied to all that it closes over.

    Inside `shard_map`, a replicated value is guarded where it begins to vary, before the devices add its gradients.
    """

    def apply(equation: jaxprs.Equation, operands: list[Any]) -> Sequence[Any]:
        if lowering.varying_axes(count) and equation.primitive.name in (*jaxprs.REMAT_CALLS, "scan", "cond"):
            return _rebuilt(equation, count, operands)
        results = bind_with_exact_extremes(equation, operands)
        return [unless_empty(x, count) for x in results] if equation.primitive.name == "pvary" else results

    shared = [unless_empty(constant, count) for constant in getattr(traced, "consts", ())]
    closed = ClosedJaxpr(jax_internals.open_jaxpr(traced), shared)
    return jaxprs.eval_jaxpr(closed, operands, apply, inline=jaxprs.is_plain_call)


def call_guarded(function: Callable[..., Any], count: Array, *operands: Any) -> Any:
    """`function(*operands)` by `eval_guarded`, with spare results zeroed."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*operands)
    results = eval_guarded(traced, count, jax.tree.leaves(operands))
    return jax.tree.unflatten(jax.tree.structure(shapes), [K.keep_live(result, count) for result in results])
