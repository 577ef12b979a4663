"""Runs a row function's jaxpr on all rows, by the rule registered for each primitive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from jragged._core import jax_internals
from jragged._vmap import frames, guards
from jragged._vmap.batch import Batch
from jragged._vmap.errors import NoRuleError
from jragged._vmap.patterns import attention, softmax
from jragged._vmap.sizes import unit
from jragged._vmap.steps import Step, uses_length
from jragged._vmap.values import Constant, Counted, Value, local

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


def _by_rule(batch: Batch, step: Step, operands: Sequence[Value]) -> list[Value]:
    is_wanted = step.name in _ALWAYS and (not step.results or any(x.mapped or 0 in unit(x.shape) for x in operands))
    if not is_wanted and not uses_length(step.equation):
        return local(batch, step.bind, operands, step.results)
    found = RULES.get(step.name, RULES[OTHERS])(batch, step, *operands)
    return [found] if isinstance(found, Value) else list(found)


def _with_count(step: Step, operands: Sequence[Value], result: Value) -> Value:
    """Remember the start of a slice on its way to becoming the indices of a gather."""
    if step.name not in ("broadcast_in_dim", "convert_element_type") or step.shape not in ((), (1,)):
        return result
    hint = operands[0].hint
    if not isinstance(hint, (Constant, Counted)) or not {operands[0].dtype.name, step.dtype.name} <= {"int32", "int64"}:
        return result
    return result.hinted(Counted(int(hint.number)) if isinstance(hint, Constant) else hint) if step.shape else result


def apply(batch: Batch, step: Step, operands: Sequence[Value]) -> list[Value]:
    """The results of one step."""
    results = _by_rule(batch, step, operands)
    if len(results) != 1:
        return results
    result = attention.follow(step, operands, _with_count(step, operands, results[0]))
    return [guards.follow(batch, step, lambda others: _by_rule(batch, step, others)[0], operands, result)]


def _steps_of(jaxpr: Any) -> list[Step]:
    """The steps that the results and effects of `jaxpr` need, in order."""
    matcher, steps = softmax.Matcher(jaxpr), []
    needed = {out for out in jaxpr.outvars if not isinstance(out, Literal)}
    for equation in reversed(jaxpr.eqns):
        if equation.effects or needed.intersection(equation.outvars):
            step = matcher.match(equation) or Step(equation.primitive.name, equation.params, equation.invars, equation)
            needed.update(x for x in step.inputs if not isinstance(x, Literal))
            steps.append(step)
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

    for step in _steps_of(jaxpr):
        source = step.equation.source_info
        try:
            with source_info_util.user_context(source.traceback):
                known.update(zip(step.equation.outvars, apply(batch, step, read(step.inputs)), strict=True))
        except NoRuleError as error:
            error.primitive = error.primitive or jax_internals.name_of(step.equation)
            # JAX caches the traces of its own functions, with the line of whoever called them first.
            if not error.line and not jax_internals.is_jax_code(jaxpr):
                error.line = frames.users_line(jax_internals.stack_of(step.equation))
            raise
    return read(jaxpr.outvars)
