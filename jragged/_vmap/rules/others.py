"""The rule for primitives that have none of their own, and those for printing and other callbacks without results."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jragged._core import jax_internals
from jragged._core.jax_internals import tracing as jax_tracing
from jragged._vmap.errors import NoRuleError
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.equations import Equation
from jragged._vmap.interpreter.evaluation import OTHERS, rule
from jragged._vmap.interpreter.values import Value, fully_stored, local, slots_of
from jragged._vmap.sizes import length_axes


def _is_its_own_batch(eqn: Equation, depth: int) -> bool:
    """Whether it is what `jax.vmap` makes of it over its first `depth` axes, and so keeps their entries apart."""
    types = [jax.ShapeDtypeStruct((2,) * depth + x.aval.shape[depth:], x.aval.dtype) for x in eqn.inputs]
    try:
        jaxpr = jax.make_jaxpr(functools.reduce(lambda f, _: jax.vmap(f), range(depth), eqn.bind))(*types).jaxpr
    except Exception:  # It has no batching rule, or cannot do without those axes.
        return False
    while len(jaxpr.eqns) == 1 and jaxpr.eqns[0].primitive.name == "jit" and jaxpr.eqns[0].invars == jaxpr.invars:
        jaxpr = jax_internals.open_jaxpr(jax_internals.body_of_call(jaxpr.eqns[0].params))
    if len(jaxpr.eqns) != 1 or (own := jaxpr.eqns[0]).primitive is not eqn.original.primitive:
        return False
    shapes = [x.aval.shape[depth:] for x in own.outvars] == [x.shape[depth:] for x in eqn.results]
    return shapes and own.invars == jaxpr.invars and own.params == jax_tracing.without_shardings(eqn.params)


@rule(OTHERS)
def _other(batch: Batch, eqn: Equation, *operands: Value) -> list[Value]:
    shapes = [x.shape for x in (*operands, *eqn.results)]
    depth = 1 + max((axis for shape in shapes for axis in length_axes(shape)), default=-1)
    has_one_lead = depth > 0 and len({shape[:depth] for shape in shapes}) == 1
    if not has_one_lead or eqn.original.effects or not _is_its_own_batch(eqn, depth):
        raise NoRuleError("it works along a length axis, and there is no rule for that")
    return local(batch, eqn.bind, operands, eqn.results)


@rule("debug_print", "debug_callback", always=True)
def _call_back(batch: Batch, eqn: Equation, *operands: Value) -> list[Value]:
    """One callback goes through the rows on the host, and makes the call with each row's own arrays."""
    values, equation = [fully_stored(batch, x) for x in operands], eqn.original
    axes = [x.axes for x in values]

    def each_row(active: Any, arrays: Sequence[Any], offsets: Sequence[Any]) -> None:
        def of_row(row: int, array: Any, bounds: Any, axes: tuple[int, ...]) -> Any:
            if not axes:
                return np.asarray(array)[row]
            start, stop = np.asarray(bounds)[row : row + 2]
            return np.moveaxis(np.asarray(array)[start:stop].squeeze(1 + axes[0]), 0, axes[0])

        for row in np.flatnonzero(active).tolist():
            equation.primitive.impl(*map(functools.partial(of_row, row), arrays, offsets, axes), **equation.params)

    active = jnp.ones(batch.nrows, bool) if batch.active is None else batch.active
    jax.debug.callback(each_row, active, [x.data for x in values], [slots_of(batch, x).offsets for x in values])
    return []
