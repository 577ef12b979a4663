"""Runs a row function's jaxpr on all rows, by the rule registered for each primitive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from jragged._core import jax_internals
from jragged._core.jax_internals import tracing as jax_tracing
from jragged._vmap import source_info
from jragged._vmap.errors import NoRuleError
from jragged._vmap.interpreter import attention, deferred_bounds, softmax
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.equations import Equation, uses_length
from jragged._vmap.interpreter.values import Constant, Counted, Value, local
from jragged._vmap.sizes import unit

Rule = TypeVar("Rule", bound=Callable[..., Value | Sequence[Value]])

RULES: dict[str, Callable[..., Value | Sequence[Value]]] = {}
OTHERS = "any other primitive"

_ALWAYS: set[str] = set()


def rule(*names: str, always: bool = False) -> Callable[[Rule], Rule]:
    """Register `function(batch, step, *operands)`, which gives a `Value` or a list of them, for these primitives.

    A step that involves no length is mapped by `jax.vmap`, and reaches its rule only if that is marked `always`
    and an operand differs among the rows or is empty, or it has no result.
    """

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        _ALWAYS.update(names if always else ())
        return function

    return register


def _by_rule(batch: Batch, eqn: Equation, operands: Sequence[Value]) -> list[Value]:
    is_wanted = eqn.name in _ALWAYS and (not eqn.results or any(x.mapped or 0 in unit(x.shape) for x in operands))
    if not is_wanted and not uses_length(eqn.original):
        return local(batch, eqn.bind, operands, eqn.results)
    found = RULES.get(eqn.name, RULES[OTHERS])(batch, eqn, *operands)
    return [found] if isinstance(found, Value) else list(found)


def _with_count(eqn: Equation, operands: Sequence[Value], result: Value) -> Value:
    """Remember the start of a slice on its way to becoming the indices of a gather."""
    if eqn.name not in ("broadcast_in_dim", "convert_element_type") or eqn.shape not in ((), (1,)):
        return result
    hint = operands[0].hint
    if not isinstance(hint, (Constant, Counted)) or not {operands[0].dtype.name, eqn.dtype.name} <= {"int32", "int64"}:
        return result
    return result.hinted(Counted(int(hint.number)) if isinstance(hint, Constant) else hint) if eqn.shape else result


def apply(batch: Batch, eqn: Equation, operands: Sequence[Value]) -> list[Value]:
    """The results of one step."""
    results = _by_rule(batch, eqn, operands)
    if len(results) != 1:
        return results
    result = attention.follow(eqn, operands, _with_count(eqn, operands, results[0]))
    return [deferred_bounds.follow(batch, eqn, lambda others: _by_rule(batch, eqn, others)[0], operands, result)]


def _steps_of(jaxpr: Any) -> list[Equation]:
    """The steps that the results and effects of `jaxpr` need, in order."""
    matcher, steps = softmax.Matcher(jaxpr), []
    needed = {out for out in jaxpr.outvars if not isinstance(out, Literal)}
    for equation in reversed(jaxpr.eqns):
        if equation.effects or needed.intersection(equation.outvars):
            eqn = matcher.match(equation) or Equation(
                equation.primitive.name, equation.params, equation.invars, equation
            )
            needed.update(x for x in eqn.inputs if not isinstance(x, Literal))
            steps.append(eqn)
    return steps[::-1]


def _literal(literal: Any) -> Value:
    array = np.asarray(literal.val, literal.aval.dtype)
    return Value(array, array.shape, hint=None if array.ndim else Constant(array))


def interpret(batch: Batch, jaxpr: Any, operands: Sequence[Value]) -> list[Value]:
    """The results of `jaxpr`, closed or not."""
    constants = [Value(array, np.shape(array)) for array in getattr(jaxpr, "consts", ())]
    jaxpr = jax_internals.open_jaxpr(jaxpr)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))

    def read(variables: Sequence[Any]) -> list[Value]:
        return [_literal(x) if isinstance(x, Literal) else known[x] for x in variables]

    for eqn in _steps_of(jaxpr):
        source = eqn.original.source_info
        try:
            with source_info_util.user_context(source.traceback):
                known.update(zip(eqn.original.outvars, apply(batch, eqn, read(eqn.inputs)), strict=True))
        except NoRuleError as error:
            error.primitive = error.primitive or jax_tracing.name_of(eqn.original)
            # JAX caches the traces of its own functions, with the line of whoever called them first.
            if not error.line and not jax_tracing.is_jax_code(jaxpr):
                error.line = source_info.users_line(jax_tracing.stack_of(eqn.original))
            raise
    return read(jaxpr.outvars)
