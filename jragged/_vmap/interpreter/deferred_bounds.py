"""Lets `f` read past the end of a row, as long as it does not use what it read.

`row[j]` raises if the row is too short. But JAX evaluates both sides of `jnp.where(j < n, row[j], 0)` and of
`(j < n) & (row[j] < 9)`, and code that is written so is right.

So a value that comes from such a read keeps a recipe for computing it again with the index clamped, along with flags
for the elements that came from outside the row. A `where`, `&` or `|` follows the recipes of its operands, and checks
only the flags of the elements that it takes. The first read and its check are then dead code, unless something else
uses them. Without a guard no recipe is followed, and they cost nothing.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array
from jax.extend.core import jaxprs_in_params

from jragged import _kernels as K
from jragged._checks import checks
from jragged._vmap.interpreter.batch import SHORT_ROWS, Batch
from jragged._vmap.interpreter.equations import ELEMENTWISE, Equation
from jragged._vmap.interpreter.values import Clamped, Deferred, Value, compute, slots_of
from jragged._vmap.sizes import unit

Run = Callable[[Sequence[Value]], Value]

# A guard stands close to its read. Further on, following the recipe would only trace much of `f` twice.
_MAX_STEPS = 16
_REARRANGING = "broadcast_in_dim", "squeeze", "reshape", "transpose"
_INSIDE = Value(jnp.bool_.dtype.type(False), ())


def _clamped(x: Value, done: dict[Value, Clamped]) -> Clamped:
    if x.recipe is None:
        return Clamped(x, None)
    if x not in done:
        done[x] = x.recipe.follow(done)
    return done[x]


def _flags(batch: Batch, function: Callable[..., Array], operands: Sequence[Value], like: Value) -> Value:
    """`function` of booleans: one flag for the row if they are all scalars, or else one for each element of `like`."""
    return compute(batch, function, operands, like.shape if any(x.shape for x in operands) else (), jnp.bool_)


def _through(batch: Batch, eqn: Equation, run: Run, operands: Sequence[Value], result: Value, done: dict) -> Clamped:
    """The result of a step that is no guard: an element is from outside if one that it is made of is."""
    values, found = zip(*(_clamped(x, done) for x in operands), strict=True)
    flags = [x for x in found if x is not None]
    if not flags:
        return Clamped(result, None)
    if eqn.name in ELEMENTWISE or not any(x.shape for x in flags):
        return Clamped(run(values), _flags(batch, lambda *xs: functools.reduce(jnp.logical_or, xs), flags, result))
    if eqn.name in _REARRANGING:
        return Clamped(run(values), run([_flags(batch, lambda x: x, flags, operands[0])]))
    return Clamped(result, None)


def _require_inside(batch: Batch, outside: Value) -> Array | int:
    slots = slots_of(batch, outside)
    bad = outside.data.any(tuple(range(1, 1 + len(unit(outside.shape)))))
    bad = bad if slots.live is None else bad & slots.live
    message = "jragged.vmap: f reads outside row {1}, and no jnp.where, & or | discards the item. " + SHORT_ROWS
    return checks.require(
        bad.any(), IndexError, message, bad, slots.spread(K.iota(batch.nrows)), explain=checks.at_first
    )


def _guarded(batch: Batch, eqn: Equation, run: Run, operands: Sequence[Value], result: Value, depth: int) -> Value:
    done: dict[Value, Clamped] = {}
    values, found = zip(*(_clamped(x, done) for x in operands), strict=True)
    if all(x is None for x in found):
        return result
    flags = [_INSIDE if x is None else x for x in found]
    if eqn.name == "select_n":
        outside = _flags(batch, lambda p, own, a, b: own | jnp.where(p, b, a), [values[0], *flags], result)
    else:
        # A real False decides an `&`, and a real True an `|`, whatever the other operand is.
        def undecided(a: Array, b: Array, a_outside: Array, b_outside: Array) -> Array:
            decisive = eqn.name == "or"
            return (a_outside | b_outside) & (a_outside | (a != decisive)) & (b_outside | (b != decisive))

        outside = _flags(batch, undecided, [*values, *flags], result)
    # The check hangs on the condition, because a gradient needs that too.
    zero = Value(jnp.asarray(_require_inside(batch, outside)), ())
    condition = compute(batch, lambda flag, zero: flag ^ (zero != 0), [values[0], zero], values[0].shape, jnp.bool_)
    recipe = Deferred(lambda _: Clamped(run(values), outside), depth)
    return dataclasses.replace(run([condition, *values[1:]]), recipe=recipe)


def follow(batch: Batch, eqn: Equation, run: Run, operands: Sequence[Value], result: Value) -> Value:
    """`result`, which `run` made from the `operands`, with their recipes passed on, or followed if this is a guard."""
    depths = [x.recipe.depth for x in operands if x.recipe is not None]
    is_call = any(True for _ in jaxprs_in_params(eqn.params))
    if not depths or is_call or result.recipe is not None or any(x.is_pairwise for x in (*operands, result)):
        return result
    depth = 1 + max(depths)
    if eqn.name in ("select_n", "and", "or") and operands[0].dtype == jnp.bool_:
        return _guarded(batch, eqn, run, operands, result, depth)
    if depth > _MAX_STEPS:
        return result
    recipe = Deferred(functools.partial(_through, batch, eqn, run, operands, result), depth)
    return dataclasses.replace(result, recipe=recipe)
