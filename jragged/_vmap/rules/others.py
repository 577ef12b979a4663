"""The rule for primitives that have none of their own, and those for callbacks and for the axis of rows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jragged import _kernels as K
from jragged._core import dtypes, jax_internals, jaxprs
from jragged._core.jax_internals import tracing as jax_tracing
from jragged._dispatch import dataflow
from jragged._vmap.errors import NoRuleError
from jragged._vmap.interpreter import collectives
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.equations import Equation
from jragged._vmap.interpreter.evaluation import OTHERS, rule
from jragged._vmap.interpreter.values import Value, fully_stored, local, slots_of, stored
from jragged._vmap.rules.reductions import reduced
from jragged._vmap.sizes import length_axes, unit

_NEVER_MADE = "the result of a callback that raises"

_OVER_ALL_ROWS = {"unvmap_any": "max", "unvmap_all": "min", "unvmap_max": "max"}


def _is_its_own_batch(eqn: Equation, depth: int) -> bool:
    """Whether it is what `jax.vmap` makes of it over its first `depth` axes, and so keeps their entries apart.

    It must be valid without those axes. `jax.vmap` does not test that, and would take a matrix for a batch of scalars.
    """
    items = [jax.ShapeDtypeStruct(x.aval.shape[depth:], x.aval.dtype) for x in eqn.inputs]
    types = [jax.ShapeDtypeStruct((2,) * depth + x.shape, x.dtype) for x in items]
    try:
        if [x.shape for x in jax.eval_shape(eqn.bind, *items)] != [x.shape[depth:] for x in eqn.results]:
            return False
        jaxpr = jax.make_jaxpr(functools.reduce(lambda f, _: jax.vmap(f), range(depth), eqn.bind))(*types).jaxpr
    except Exception:  # It has no batching rule, or cannot do without those axes.
        return False
    while len(jaxpr.eqns) == 1 and jaxprs.is_plain_call(jaxpr.eqns[0]) and jaxpr.eqns[0].invars == jaxpr.invars:
        jaxpr = jax_internals.open_jaxpr(jaxprs.body_of(jaxpr.eqns[0]))
    if len(jaxpr.eqns) != 1 or (own := jaxpr.eqns[0]).primitive is not eqn.original.primitive:
        return False
    shapes = [x.aval.shape[depth:] for x in own.outvars] == [x.shape[depth:] for x in eqn.results]
    return shapes and own.invars == jaxpr.invars and own.params == jax_tracing.without_shardings(eqn.params)


@rule(OTHERS)
def on_items(batch: Batch, eqn: Equation, *operands: Value) -> list[Value]:
    """A primitive that takes the length axes for a batch."""
    if collectives.uses_axis(batch, eqn):
        raise NoRuleError("over the rows there are only psum, pmean, pmax, pmin and axis_index")
    shapes = [x.shape for x in (*operands, *eqn.results)]
    depth = 1 + max((axis for shape in shapes for axis in length_axes(shape)), default=-1)
    has_one_lead = depth > 0 and len({shape[:depth] for shape in shapes}) == 1
    if not has_one_lead or eqn.original.effects or not _is_its_own_batch(eqn, depth):
        raise NoRuleError("it works along a length axis, and there is no rule for that")
    return local(batch, eqn.bind, operands, eqn.results)


@rule("axis_index")
def _row_number(batch: Batch, eqn: Equation) -> Value:
    collectives.require_all_rows(batch)
    assert batch.axis is not None
    return Value(dataflow.numbers(batch.nrows, batch.axis.stack_axes), (), True)


@rule(*_OVER_ALL_ROWS, always=True)
def _over_all_rows(batch: Batch, eqn: Equation, x: Value) -> Value:
    """Equinox reduces over every batch axis with these, so that `error_if` can take a real branch."""
    op = _OVER_ALL_ROWS[eqn.name]
    rows = stored(batch, reduced(batch, x, range(len(x.shape)), op)).data
    rows = rows if batch.active is None else K.keep(batch.active, rows, dtypes.identity(op, rows.dtype))
    return Value(eqn.bind(rows)[0], ())


@rule("nontraceable", always=True)
def _untouched(batch: Batch, eqn: Equation, x: Value) -> Value:
    """Equinox puts this identity in the implementation of a primitive, where it expects no transformation."""
    return x


@rule("pure_callback")
def _call_back_to_raise(batch: Batch, eqn: Equation, *operands: Value) -> list[Value]:
    """A callback that is given no row cannot know what length to return. It can only raise, as in `eqx.error_if`."""
    if any(x.hint is not _NEVER_MADE and (x.mapped or length_axes(x.shape)) for x in operands):
        return on_items(batch, eqn, *operands)

    def call(*arrays: Any) -> Any:
        eqn.params["callback"](*arrays)
        raise ValueError("jragged.vmap: a pure_callback in f cannot return an array with a row's length.")

    types = [jax.ShapeDtypeStruct(unit(x.shape), x.dtype) for x in eqn.results]
    found = jax.pure_callback(call, types, *(x.data for x in operands), vmap_method="sequential")
    return [Value(data, x.shape, hint=_NEVER_MADE) for data, x in zip(found, eqn.results, strict=True)]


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
