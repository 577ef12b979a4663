"""Runs a row function's jaxpr on all rows, by the rule registered for each primitive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from jragged._core import jax_internals
from jragged._vmap import hints
from jragged._vmap.batch import Batch
from jragged._vmap.errors import NoRuleError
from jragged._vmap.steps import Step, steps_of, uses_length
from jragged._vmap.values import Constant, Value, local

Rule = TypeVar("Rule", bound=Callable[..., Value | Sequence[Value]])

RULES: dict[str, Callable[..., Value | Sequence[Value]]] = {}
"""An allow-list: on a length axis of size 1, most primitives would run and be wrong."""

_ALWAYS: set[str] = set()


def rule(*names: str, always: bool = False) -> Callable[[Rule], Rule]:
    """Register `function(batch, step, *operands)`, which gives a `Value` or a list of them, for these primitives.

    A step that involves no length is mapped by `jax.vmap`, and reaches its rule only if that is marked `always`.
    """

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        _ALWAYS.update(names if always else ())
        return function

    return register


def apply(batch: Batch, step: Step, operands: Sequence[Value]) -> list[Value]:
    """The results of one step."""
    if not uses_length(step.equation) and not (step.name in _ALWAYS and any(x.mapped for x in operands)):
        results = local(batch, step.bind, operands, step.results)
    elif step.name in RULES:
        found = RULES[step.name](batch, step, *operands)
        results = [found] if isinstance(found, Value) else list(found)
    else:
        raise NoRuleError
    return [hints.follow(step, operands, results[0])] if len(results) == 1 else results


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

    for step in steps_of(jaxpr):
        source = step.equation.source_info
        try:
            with source_info_util.user_context(source.traceback):
                known.update(zip(step.equation.outvars, apply(batch, step, read(step.inputs)), strict=True))
        except NoRuleError as error:
            error.primitive = error.primitive or step.name
            # JAX caches the traces of its own functions, with the line of whoever called them first.
            if not error.line and not jax_internals.is_jax_code(jaxpr):
                error.line = source_info_util.summarize(source)
            raise
    return read(jaxpr.outvars)
