"""Makes one value for the whole batch of the values that the rows have given a layer's variable."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged import _kernels as K
from jragged._checks import checks
from jragged._core import dtypes
from jragged._dispatch.compiling import compiled
from jragged._dispatch.state import Layers, State, Variable


def _require_equal(values: Array, first: Array, kept: Array, variable: Variable) -> Array:
    """`first`, if all rows agree with it. In one case they must. Two cases may round differently."""
    if dtypes.is_inexact(values.dtype):
        agrees = jnp.isclose(values, first[None], rtol=64 * jnp.finfo(values.dtype).eps, atol=0, equal_nan=True)
    else:
        agrees = values == first[None]
    bad = kept & ~agrees.all(tuple(range(1, values.ndim)))
    name = variable.name.replace("{", "{ ")
    message = f"jragged.vmap: f gives {name} another value at the length of row {{0}}. Return the value from f instead."
    zero = checks.require(bad.any(), ValueError, message, bad, explain=checks.at_first)
    return jnp.where(zero == 0, first, jnp.zeros_like(first))


@compiled
def _for_all_rows(state: State, before: State, kept: Array | None, *, op: str, rows: tuple[int, ...]) -> State:
    flags = jnp.ones(rows, bool) if kept is None else jnp.broadcast_to(kept, rows)

    def one(variable: Variable, values: Array, old: Array | None = None) -> Array:
        if variable.kind == "mapped":
            return values if old is None else jnp.where(K.column(flags, values), values, old)
        values = lax.collapse(values, 0, len(rows))
        if variable.kind == "counter":
            return values.max(0)
        found = _require_equal(values, values[flags.argmax()], flags.ravel(), variable)
        return found if old is None else jnp.where(flags.any(), found, old)

    found = {}
    for variable, value in state.items():
        olds = [before[variable]] if variable in before else []
        found[variable] = jax.tree.map(functools.partial(one, variable), value, *olds)
    return found


def for_all_rows(state: State, layers: Layers, kept: Array | None, rows: tuple[int, ...]) -> State:
    """The state of the batch from that of each of its `rows`. Only those that are flagged `kept` change anything."""
    if 0 in rows:
        return {}
    before = {variable: layers.before(variable) for variable in state if kept is not None}
    alike = {key: old for key, old in before.items() if len(jax.tree.leaves(old)) == len(jax.tree.leaves(state[key]))}
    return _for_all_rows(state, alike, kept, op="vmap", rows=rows)
