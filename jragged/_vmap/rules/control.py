"""Branches and loops."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged import _fuse, _kernels as K
from jragged._core import dtypes, jax_internals, jaxprs, lowering
from jragged._core.lowering import varying
from jragged._vmap.errors import NeedsBoundError, NoRuleError
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.bounded import Stepwise, narrowed
from jragged._vmap.interpreter.equations import Equation
from jragged._vmap.interpreter.evaluation import interpret, rule
from jragged._vmap.interpreter.recurrence import scan_along_rows
from jragged._vmap.interpreter.values import Constant, Value, compute, fully_stored, slots_of
from jragged._vmap.rules.reductions import reduced
from jragged._vmap.rules.shapes import reshaped
from jragged._vmap.sizes import axis_sizes, is_length, length_axes

_UNROLLED_STEPS, _UNROLLED_EQUATIONS = 32, 512


def _select(batch: Batch, index: Value, cases: Sequence[Value]) -> Value:
    """`index` is a scalar, or has the leading axes of the cases, as the condition of a loop under `jax.vmap` has."""

    def choose(index: Array, *arrays: Array) -> Array:
        index = jnp.broadcast_to(index, arrays[0].shape) if index.ndim else index
        return lax.select_n(*lowering.vary_together(index, *arrays))

    if index.shape:
        index = reshaped(batch, index, (*index.shape, *[1] * (len(cases[0].shape) - len(index.shape))))
    return compute(batch, choose, [index, *cases], cases[0].shape, cases[0].dtype)


@rule("select_if_vmap")
def _select_in_a_loop(batch: Batch, eqn: Equation, flag: Value, new: Value, old: Value) -> Value:
    """Equinox's loops keep by this the carry of a row that has finished."""
    return _select(batch, flag, [old, new])


def _entering(branch: Batch, x: Value) -> Value:
    """`x` with no gradient from the rows that do not take a branch."""
    if x.is_pairwise:
        flag = Value(branch.active, (), True)
        return compute(branch, lambda flag, a: jnp.where(flag, a, lax.stop_gradient(a)), [flag, x], x.shape, x.dtype)
    if not x.mapped or not dtypes.is_inexact(x.dtype):
        return x
    return Value(slots_of(branch, x).sealed(x.data), x.shape, True, x.axes)


@rule("cond", always=True)
def _cond(batch: Batch, eqn: Equation, index: Value, *operands: Value) -> list[Value]:
    """Every branch runs on every row, as under `jax.vmap`, but is checked and differentiated only on its own."""
    branches, platforms = eqn.params["branches"], jax_internals.platforms_of_branches(eqn.params)

    def on_all_rows(jaxpr: Any) -> list[Value]:
        return varying([fully_stored(batch, x) for x in interpret(batch, jaxpr, operands)], batch)

    functions = [functools.partial(on_all_rows, jaxpr) for jaxpr in branches]
    if platforms is not None:
        by_name = {name: function for function, names in zip(functions, platforms, strict=True) for name in names}
        return lax.platform_dependent(**by_name)
    if isinstance(index.hint, Constant):
        return interpret(batch, branches[int(index.hint.number)], operands)
    if not index.mapped:
        return lax.switch(index.data, functions)
    results = []
    for number, jaxpr in enumerate(branches):
        branch = batch.only(index.data == number)
        # Hints about spare slots do not cover the other rows.
        results.append(interpret(branch, jaxpr, [_entering(branch, x) for x in operands]))
    return [_select(batch, index, cases) for cases in zip(*results, strict=True)]


def _settled(batch: Batch, body: Callable[[list[Value]], list[Value]], carry: list[Value]) -> list[Value]:
    """`carry` in a form that `body` keeps. What stays shared, such as a counter, is left so."""
    while True:
        carry = [fully_stored(batch, x) if x.mapped else x.hinted(None) for x in carry]
        after = jax.eval_shape(body, carry)
        if all(old.mapped or not new.mapped for old, new in zip(carry, after, strict=True)):
            return carry
        carry = [fully_stored(batch, old) if new.mapped else old for old, new in zip(carry, after, strict=True)]


def _like(batch: Batch, values: Sequence[Value], carry: Sequence[Value]) -> list[Value]:
    found = [fully_stored(batch, x) if old.mapped else x for x, old in zip(values, carry, strict=True)]
    return [varying(x, old) for x, old in zip(found, carry, strict=True)]


def _start(batch: Batch, carry: Sequence[Value], operands: Sequence[Value]) -> list[Value]:
    stored_operands = [x for x in operands if not x.is_pairwise]
    shared = [x for x in stored_operands if not x.mapped]
    return [varying(x, (batch, stored_operands) if x.mapped else shared) for x in carry]


def _as_one_body(batch: Batch, function: Callable[[Batch], Any]) -> Any:
    """`function(batch)` as the body of a loop, into which the fusion of the whole program does not look."""
    if not batch.fuses_loops:
        return function(batch)
    own = dataclasses.replace(batch, fuses=True)

    def tidied(x: Value) -> Value:
        """A fused loop leaves zeros in spare slots. Anything else there would cost another pass."""
        if not x.axes or not dtypes.is_inexact(x.dtype):
            return x
        return Value(K.keep_live(x.data, slots_of(own, x).offsets[-1]), x.shape, True, x.axes)

    return _fuse.run(lambda: jax.tree.map(tidied, function(own), is_leaf=lambda x: isinstance(x, Value)))


def _anywhere(batch: Batch, flags: Value) -> Value:
    return reduced(batch, flags, range(len(flags.shape)), "max")


@rule("while", always=True)
def _while(batch: Batch, eqn: Equation, *operands: Value) -> list[Value]:
    params = eqn.params
    a, b = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def goes_on(carry: list[Value]) -> Value:
        return interpret(batch, params["cond_jaxpr"], [*operands[:a], *carry])[0]

    def advance(carry: list[Value], batch: Batch = batch) -> list[Value]:
        flag = goes_on(carry)
        own = batch.only(_anywhere(batch, flag).data) if flag.mapped else batch
        after = interpret(own, params["body_jaxpr"], [*operands[a:b], *carry])
        if not flag.mapped and not flag.shape:
            return after
        return [_select(batch, flag, cases) for cases in zip(carry, after, strict=True)]

    def any_goes_on(carry: list[Value]) -> Array:
        flag = _anywhere(batch, goes_on(carry))
        return jnp.any(batch.only(flag.data).active if flag.mapped else flag.data)  # type: ignore[arg-type]

    start = _start(batch, _settled(batch, advance, list(operands[b:])), operands)
    return lax.while_loop(
        any_goes_on, lambda carry: _as_one_body(batch, lambda own: _like(own, advance(carry, own), carry)), start
    )


def _scan_in_step(
    batch: Batch, eqn: Equation, constants: Sequence[Value], start: list[Value], xs: Sequence[Value]
) -> Any:
    """A scan along the row whose body works on whole rows. All rows take each step together, until they have ended."""
    size, reverse = eqn.params["length"], eqn.params["reverse"]
    if (steps := batch.longest(size)) is None:
        raise NeedsBoundError("f has a scan along the row whose body works on a whole row")
    counts, steps = batch.counts(size), max(steps, 1)
    inputs = Stepwise(batch, xs, steps)

    def step(carry: list[Value], position: Array, items: list[Value], batch: Batch) -> tuple[list[Value], list[Value]]:
        own = batch.only(position < counts)
        found = interpret(own, eqn.params["jaxpr"], [_entering(own, x) for x in (*constants, *carry, *items)])
        after = [_select(batch, Value(own.active, (), True), pair) for pair in zip(carry, found, strict=False)]
        return _like(batch, after, carry), [fully_stored(batch, y) for y in found[len(carry) :]]

    @jax.checkpoint  # Otherwise all that the body computes would be saved for each step.
    def advance(carry: list[Value], now: tuple[Array, list[Array]]) -> tuple[list[Value], list[Value]]:
        own = batch.only(now[0] < counts)
        work = functools.partial(step, carry, now[0], [reshaped(own, x, x.shape[1:]) for x in inputs.at(own, now[1])])
        return _as_one_body(batch, work)

    carry = _start(batch, [fully_stored(batch, x).hinted(None) for x in start], [*constants, *xs])
    carry, ys = lax.scan(advance, carry, (K.iota(steps), inputs.tables), reverse=reverse)
    stacked = [
        Value(jnp.moveaxis(y.data, 0, 1), (len(y.data), *y.shape), True, tuple(i + 1 for i in y.axes)) for y in ys
    ]
    return carry + [narrowed(batch, y, 0, size) for y in stacked]


def _is_short_and_plain(eqn: Equation) -> bool:
    """Whether a loop, such as a binary search, is best unrolled to join the fusion around it."""
    body, steps = list(jaxprs.inlined_equations(eqn.params["jaxpr"])), eqn.params["length"]
    shapes = (getattr(x.aval, "shape", ()) for own in body for x in (*own.invars, *own.outvars))
    is_plain = all(map(_fuse.has_rule, body)) and all(len(length_axes(shape)) < 2 for shape in shapes)
    return is_plain and steps <= _UNROLLED_STEPS and steps * len(body) <= _UNROLLED_EQUATIONS


@rule("scan", always=True)
def _scan(batch: Batch, eqn: Equation, *operands: Value) -> list[Value]:
    params, (a, count) = eqn.params, jax_internals.scan_counts(eqn.params)
    constants, carry, xs = operands[:a], list(operands[a : a + count]), operands[a + count :]
    if is_length(params["length"]):
        if any(map(is_length, axis_sizes(jax_internals.open_jaxpr(params["jaxpr"])))):
            return _scan_in_step(batch, eqn, constants, carry, xs)
        return scan_along_rows(batch, eqn, constants, carry, xs)
    if any(x.is_pairwise for x in xs):
        raise NoRuleError("it cannot loop over a value with two length axes")

    def body(carry: list[Value], items: list[Value], batch: Batch = batch) -> list[Value]:
        return interpret(batch, params["jaxpr"], [*constants, *carry, *items])

    def advance(carry: list[Value], items: list[Value]) -> tuple[list[Value], list[Value]]:
        def work(batch: Batch) -> tuple[list[Value], list[Value]]:
            found = body(carry, items, batch)
            return _like(batch, found[:count], carry), found[count:]

        return _as_one_body(batch, work) if is_on_items else work(batch)

    is_on_items = any(x.axes for x in operands)
    if is_on_items and batch.fuses and not xs and len(eqn.results) == count and _is_short_and_plain(eqn):
        return functools.reduce(lambda carry, _: body(carry, []), range(params["length"]), carry)

    steps = [
        Value(jnp.moveaxis(x.data, int(x.mapped), 0), x.shape[1:], x.mapped, tuple(i - 1 for i in x.axes)) for x in xs
    ]
    first = jax.tree.map(lambda array: jnp.zeros_like(array, shape=array.shape[1:]), steps)
    start = _start(batch, _settled(batch, lambda carry: body(carry, first)[:count], carry), operands)
    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = lax.scan(advance, start, steps, **options)
    return carry + [
        Value(jnp.moveaxis(y.data, 0, int(y.mapped)), out.shape, y.mapped, tuple(i + 1 for i in y.axes))
        for y, out in zip(ys, eqn.results[count:], strict=True)
    ]
