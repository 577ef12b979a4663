"""Reductions over the rows, by `axis_name=`. Each case of a row function gives a part, and all then get the whole."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jragged import _kernels as K
from jragged._core import dtypes, lowering
from jragged._dispatch.dataflow import COLLECTIVES
from jragged._vmap.errors import NoRuleError
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.equations import Equation
from jragged._vmap.interpreter.values import Value, stored
from jragged._vmap.sizes import length_axes

_COMBINING = {"sum": (jnp.add, lax.psum), "max": (jnp.maximum, lax.pmax), "min": (jnp.minimum, lax.pmin)}


class Part(NamedTuple):
    """A reduction over the rows of one case."""

    batch: Batch
    eqn: Equation
    array: Array


def uses_axis(batch: Batch, eqn: Equation) -> bool:
    """Whether `eqn`, or any equation inside it, names the axis of rows."""
    return batch.axis is not None and any(getattr(own, "name", None) == batch.axis.name for own in eqn.original.effects)


def require_all_rows(batch: Batch) -> None:
    """Refuse where only some rows are at hand."""
    if not batch.offsets:
        raise NoRuleError("the rows cannot meet inside a scan along the row, or where f is traced for each length")


def part_of(batch: Batch, eqn: Equation, x: Value) -> Part:
    """That of the rows of `batch`. As under `jax.vmap`, those that do not take the current branch count too."""
    require_all_rows(batch)
    if length_axes(x.shape) or eqn.params["axis_index_groups"] is not None:
        raise NoRuleError("it takes neither groups nor an array with a length axis. Reduce that axis first")
    op = COLLECTIVES[eqn.name]
    data = stored(batch, x).data
    identity = dtypes.identity(op, data.dtype)
    data = data if batch.kept is None else K.keep(batch.kept, data, identity)
    return Part(batch, eqn, getattr(jnp, op)(data, axis=0, initial=identity).astype(data.dtype))


def combine(parts: Sequence[Part | None]) -> Value:
    """The reduction over the rows of all cases, all members of a stack, and any other axes that it names."""
    kinds = {part and (part.eqn.name, part.eqn.params["axes"], part.array.shape, part.array.dtype) for part in parts}
    real = [part for part in parts if part is not None]
    batch, eqn, _ = real[0]
    if len(kinds) > 1:
        error = NoRuleError("rows of every length must make the same reductions over the rows, in the same order")
        error.primitive = eqn.name
        raise error
    assert batch.axis is not None
    pairwise, collective = _COMBINING[COLLECTIVES[eqn.name]]
    total = functools.reduce(pairwise, lowering.vary_together(*(part.array for part in real)))
    if batch.axis.stack_axes:
        total = eqn.with_params(axes=batch.axis.stack_axes).bind(total)[0]
    others = tuple(name for name in eqn.params["axes"] if name != batch.axis.name)
    return Value(collective(total, others) if others else total, total.shape)
