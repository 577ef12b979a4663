"""Primitives that call a function: `jit`, `remat`, and functions with their own derivative."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import InconclusiveDimensionOperation, jaxprs_in_params

from jragged import _kernels as K
from jragged._core import dtypes, jax_internals, jaxprs
from jragged._core.jax_internals import tracing as jax_tracing
from jragged._core.lowering import varying
from jragged._core.options import options
from jragged._dispatch import dataflow
from jragged._vmap.errors import NoRuleError
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.equations import ELEMENTWISE, Equation, uses_length
from jragged._vmap.interpreter.evaluation import interpret, rule
from jragged._vmap.interpreter.padding import Packed, packed, unpacked
from jragged._vmap.interpreter.values import TWO_LENGTHS, Value, local, slots_of
from jragged._vmap.sizes import length_axes
from jragged._vmap.tracing.attempts import trace_later
from jragged._vmap.tracing.lengths import Undecided

_SOLVERS = ("custom_linear_solve", "linear_solve")  # The second is that of Lineax.


def _body(eqn: Equation) -> Any:
    return jax_internals.body_of_call(eqn.params)


@rule(*jaxprs.PLAIN_CALLS, always=True)
def _call(batch: Batch, eqn: Equation, *operands: Value) -> list[Value]:
    body = _body(eqn)
    if jax_tracing.is_quantile(body):
        batch = dataclasses.replace(batch, in_quantile=True)
    return interpret(batch, body, operands)


def _traced(batch: Batch, function: Callable[..., Any], types: Sequence[Any]) -> Any:
    """The jaxpr of code that an equation holds for later. The search rehearsed first derivatives only."""
    try:
        return trace_later(function, types, batch.axis_env)
    except Undecided:
        raise NoRuleError("a higher derivative of it depends on the length in a way that the first does not") from None


@rule(jax_tracing.COMPOSITE)
def _composite(batch: Batch, eqn: Equation, *operands: Value) -> list[Value]:
    expansion = jax_tracing.expansion(eqn.original)
    if expansion is None:
        raise NoRuleError
    try:
        jaxpr = _traced(batch, expansion, [x.aval for x in eqn.inputs])
    except (TypeError, ValueError, InconclusiveDimensionOperation) as error:
        raise NoRuleError("JAX computes it only for arrays whose length is a Python int") from error
    return interpret(batch, jaxpr, operands)


@rule(*jaxprs.REMAT_CALLS, always=True)
def _remat(batch: Batch, eqn: Equation, *operands: Value) -> list[Value]:
    if any(len(length_axes(out.shape)) > 1 for out in eqn.results):
        # Such a result is never stored in the first place.
        return interpret(batch, _body(eqn), operands)
    barrier = eqn.params["prevent_cse"] is not False
    return jax.checkpoint(
        lambda: interpret(batch, _body(eqn), operands), policy=eqn.params["policy"], prevent_cse=barrier
    )()


def _is_elementwise(jaxpr: Any) -> bool:
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in (*jaxprs.PLAIN_CALLS, *jaxprs.CUSTOM_CALLS):
            if not all(map(_is_elementwise, jaxprs_in_params(equation.params))):
                return False
        elif name not in ELEMENTWISE and not (name == "broadcast_in_dim" and equation.invars[0].aval.ndim == 0):
            return False
    return True


def _smooth(types: Sequence[Any]) -> list[int]:
    return [i for i, x in enumerate(types) if dtypes.is_inexact(x.dtype)]


def _merged(base: Sequence[Any], positions: Sequence[int], others: Sequence[Any]) -> list[Any]:
    given = dict(zip(positions, others, strict=True))
    return [given.get(i, x) for i, x in enumerate(base)]


def _as_operands(batch: Batch, xs: Sequence[Value]) -> list[Any]:
    return [packed(batch, x) if x.is_pairwise else x for x in xs]


def _has_solver(jaxpr: Any) -> bool:
    """Whether it solves a system that involves a length, by a function that JAX would not transpose step by step."""
    return any(own.primitive.name in _SOLVERS and uses_length(own) for own in dataflow.equations(jaxpr.jaxpr))


class _Custom:
    """A function with its own derivative. That is traced for one row, like the function, and interpreted."""

    def __init__(self, eqn: Equation, settle: Callable[[Batch, Value], Value]) -> None:
        self._eqn, self._settle, self._inputs = eqn, settle, [x.aval for x in eqn.inputs]
        self._moving = [i for i in _smooth(self._inputs) if i >= eqn.params["num_consts"]]
        self._smooth = _smooth(eqn.results)

    def _run(self, batch: Batch, function: Callable[..., Any], types: Sequence[Any], *operands: Value) -> list[Value]:
        jaxpr = _traced(batch, function, [*self._inputs, *types])
        return [self._settle(batch, x) for x in interpret(batch, jaxpr, unpacked(batch, operands))]

    def _of_moving(self, primals: Sequence[Array]) -> Callable[..., Any]:
        def function(*moving: Array) -> tuple[list[Array], list[Array]]:
            results = jaxprs.bind(self._eqn.original, _merged(primals, self._moving, moving))
            return [results[i] for i in self._smooth], results

        return function

    def primal(self, batch: Batch, operands: Sequence[Value]) -> list[Value]:
        return [self._settle(batch, x) for x in interpret(batch, _body(self._eqn), unpacked(batch, operands))]

    def jvp(self, primals: Any, tangents: Any) -> tuple[list[Value], list[Value]]:
        (batch, operands), count = primals, len(self._inputs)

        def row(*xs: Array) -> Any:
            moving = [xs[i] for i in self._moving]
            _, tangents_out, results = jax.jvp(self._of_moving(xs[:count]), moving, list(xs[count:]), has_aux=True)
            return results, tangents_out

        given = [tangents[1][i] for i in self._moving]
        jaxpr = _traced(batch, row, [*self._inputs, *(self._inputs[i] for i in self._moving)])
        if _has_solver(jaxpr):
            results, tangents_out = self._transposable_jvp(batch, operands, given)
        else:
            found = [self._settle(batch, x) for x in interpret(batch, jaxpr, unpacked(batch, [*operands, *given]))]
            results, tangents_out = found[: len(self._eqn.results)], found[len(self._eqn.results) :]
        zeros = jax.tree.map(jax.custom_derivatives.zero_from_primal, results)
        return results, _merged(zeros, self._smooth, tangents_out)

    def _transposable_jvp(self, batch: Batch, operands: Sequence[Value], given: Sequence[Value]) -> Any:
        """Once a solver is interpreted, JAX no longer knows its transpose. So that too is traced for one row."""
        moving, count, structures = [self._inputs[i] for i in self._moving], len(self._eqn.results), []

        def linearized(*xs: Array) -> Any:
            _, function, results = jax.linearize(self._of_moving(xs), *(xs[i] for i in self._moving), has_aux=True)
            saved, structure = jax.tree.flatten(function)
            structures.append(structure)
            return results, saved

        first = _traced(batch, linearized, self._inputs)
        found, types = interpret(batch, first, unpacked(batch, operands)), first.out_avals[count:]

        def restored(xs: Sequence[Array]) -> Callable[..., Any]:
            return jax.tree.unflatten(structures[-1], xs[: len(types)])

        def run(row: Callable[..., Any], own: Sequence[Any], known: Any, xs: Sequence[Value]) -> list[Value]:
            with options(checks=False):  # The same rows and positions have been checked already.
                jaxpr = _traced(known[0], row, [*types, *own])
                return [packed(known[0], x) for x in interpret(known[0], jaxpr, unpacked(known[0], [*known[1], *xs]))]

        def backward(*xs: Array) -> Any:
            return jax.linear_transpose(restored(xs), *moving)(list(xs[len(types) :]))

        tangents = K.linear(
            functools.partial(run, lambda *xs: restored(xs)(*xs[len(types) :]), moving),
            functools.partial(run, backward, [self._eqn.results[i] for i in self._smooth]),
            (batch, _as_operands(batch, found[count:])),
            [x if isinstance(x, Packed) else packed(batch, x) for x in given],
        )
        return [self._settle(batch, x) for x in found[:count]], tangents

    def _vjp(self, primals: Sequence[Array]) -> Any:
        return jax.vjp(self._of_moving(primals), *(primals[i] for i in self._moving), has_aux=True)

    def forward(self, batch: Batch, operands: Sequence[Value]) -> Any:
        return self._run(batch, lambda *xs: self._vjp(xs)[2], [], *operands), (batch, operands)

    def backward(self, saved: Any, cotangents: Sequence[Value]) -> Any:
        (batch, operands), count = saved, len(self._inputs)
        types, given = zip(*((self._eqn.results[i], cotangents[i]) for i in self._smooth), strict=True)
        found = self._run(batch, lambda *xs: self._vjp(xs[:count])[1](list(xs[count:])), types, *operands, *given)
        summed = [_summed_like(batch, x, operands[i]) for i, x in zip(self._moving, found, strict=True)]
        return None, _merged([None] * count, self._moving, summed)


def _summed_like(batch: Batch, cotangent: Any, x: Any) -> Any:
    """The cotangent of a value that rows or positions share is the sum of theirs."""
    if isinstance(cotangent, Packed):
        if not isinstance(x, Packed):
            raise NoRuleError(TWO_LENGTHS)
        return cotangent
    data = cotangent.data
    if cotangent.axes and not x.axes:
        data = K.reduce(data, slots_of(batch, cotangent).offsets, "sum")
    if cotangent.mapped and not x.mapped:
        data = jnp.sum(batch.slots().sealed(data), axis=0)
    return Value(data, x.shape, x.mapped, x.axes)


def _call_custom(batch: Batch, eqn: Equation, operands: Sequence[Value], settle: Callable[..., Value]) -> list[Value]:
    custom = _Custom(eqn, settle)

    def primal(batch: Batch, operands: Sequence[Value]) -> list[Value]:
        return custom.primal(batch, operands)

    function: Any
    if eqn.name != "custom_vjp_call":
        function = jax.custom_jvp(primal)
        function.defjvp(custom.jvp)
    else:
        function = jax.custom_vjp(primal)
        function.defvjp(custom.forward, custom.backward)
    # The rules may run after this trace has ended, so they get the batch as an operand and not by closure.
    return unpacked(batch, function(*varying((batch, _as_operands(batch, operands)))))


@rule(*jaxprs.CUSTOM_CALLS, always=True)
def _custom(batch: Batch, eqn: Equation, *operands: Value) -> list[Value]:
    body = _body(eqn)
    inner = jax_internals.open_jaxpr(body)
    if jax_tracing.is_softmax(body):
        # Its rule is the true derivative, and inlined it can be recognised.
        return interpret(batch, body, operands)
    if any(len(length_axes(out.shape)) > 1 for out in eqn.results) and _is_elementwise(inner):
        shapes = [x.shape for x in operands]

        def on_one_pair(*arrays: Array) -> list[Array]:
            values = [Value(jnp.asarray(array), shape) for array, shape in zip(arrays, shapes, strict=True)]
            return [x.data for x in _call_custom(Batch({}, {}), eqn, values, lambda _, x: x)]

        return local(batch, on_one_pair, operands, eqn.results)
    return _call_custom(batch, eqn, operands, packed)


@rule("custom_linear_solve")
def _solve(batch: Batch, eqn: Equation, *operands: Value) -> list[Value]:
    """It is a function with a derivative of its own, too."""
    body = _traced(batch, jax_tracing.solver(eqn.params), [x.aval for x in eqn.inputs])
    return _call_custom(batch, eqn.with_params(num_consts=0, jaxpr=body), operands, packed)


@rule("linear_solve")
def _solve_by_lineax(batch: Batch, eqn: Equation, *operands: Value) -> list[Value]:
    """Lineax's primitive is implemented in JAX, and has a derivative of its own."""
    implementation = functools.partial(eqn.original.primitive.impl, **eqn.params)
    body = _traced(batch, implementation, [x.aval for x in eqn.inputs])
    return _call_custom(batch, eqn._replace(params={"num_consts": 0, "jaxpr": body}), operands, packed)
