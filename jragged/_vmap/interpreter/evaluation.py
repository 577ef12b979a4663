"""Runs a row function's jaxpr on all rows, by the rule registered for each primitive."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Literal

from jragged._core import jax_internals, jaxprs
from jragged._core.jax_internals import tracing as jax_tracing
from jragged._dispatch.dataflow import COLLECTIVES
from jragged._vmap import source_info
from jragged._vmap.errors import NoRuleError
from jragged._vmap.interpreter import attention, collectives, deferred_bounds, softmax
from jragged._vmap.interpreter.batch import Batch
from jragged._vmap.interpreter.equations import Equation, uses_length
from jragged._vmap.interpreter.values import Constant, Counted, Value, local
from jragged._vmap.sizes import unit


class Lengthened(NamedTuple):
    """The result of a filter, and the batch that knows its length."""

    batch: Batch
    value: Value


class Evaluated(NamedTuple):
    """The results of a jaxpr, and the batch that knows the lengths of its filters."""

    batch: Batch
    values: list[Value]


Evaluation: TypeAlias = Generator[collectives.Part, Value, Evaluated]
"""A jaxpr that is being run. It pauses at each reduction over the rows, for the other cases to come that far."""

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
OTHERS = "any other primitive"
FILTER = "jragged_filter"

_ALWAYS: set[str] = set()


def rule(*names: str, always: bool = False) -> Callable[[Rule], Rule]:
    """Register `function(batch, eqn, *operands)`, which gives a `Value` or a list of them, for these primitives.

    An equation that involves no length is mapped by `jax.vmap`, and reaches its rule only if that is marked `always`
    and an operand differs among the rows or is empty, or it has no result.
    """

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        _ALWAYS.update(names if always else ())
        return function

    return register


def _by_rule(batch: Batch, eqn: Equation, operands: Sequence[Value]) -> list[Value]:
    is_wanted = eqn.name in _ALWAYS and (not eqn.results or any(x.mapped or 0 in unit(x.shape) for x in operands))
    if not is_wanted and not uses_length(eqn.original) and not collectives.uses_axis(batch, eqn):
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
    """The results of one equation."""
    results = _by_rule(batch, eqn, operands)
    if len(results) != 1:
        return results
    result = attention.follow(eqn, operands, _with_count(eqn, operands, results[0]))
    return [deferred_bounds.follow(batch, eqn, lambda others: _by_rule(batch, eqn, others)[0], operands, result)]


def _needed(jaxpr: jaxprs.Jaxpr) -> list[Equation]:
    """The equations that the results and effects of `jaxpr` need, in order. A filter may be needed for its length."""
    matcher = softmax.Matcher(jaxpr)
    found = []
    needed = {out for out in jaxpr.outvars if not isinstance(out, Literal)}
    for own in reversed(jaxpr.eqns):
        if own.effects or own.primitive.name == FILTER or needed.intersection(own.outvars):
            eqn = matcher.match(own) or Equation(own.primitive.name, own.params, own.invars, own)
            needed.update(x for x in eqn.inputs if not isinstance(x, Literal))
            found.append(eqn)
    return found[::-1]


def _literal(value: Any, aval: Any) -> Value:
    array = np.asarray(value, aval.dtype)
    return Value(array, array.shape, hint=None if array.ndim else Constant(array))


@contextlib.contextmanager
def _blaming(eqn: Equation, jaxpr: jaxprs.Jaxpr) -> Iterator[None]:
    """Errors and profiles name the user's line inside."""
    try:
        with source_info_util.user_context(eqn.original.source_info.traceback):
            yield
    except NoRuleError as error:
        error.primitive = error.primitive or jax_tracing.name_of(eqn.original)
        # JAX caches the traces of its own functions, with the line of whoever called them first.
        if not error.line and not jax_tracing.is_jax_code(jaxpr):
            error.line = source_info.users_line(jax_tracing.stack_of(eqn.original))
        raise


def evaluation(batch: Batch, closed: jaxprs.AnyJaxpr, operands: Sequence[Value]) -> Evaluation:
    """That of a jaxpr, for `together` to run."""
    constants = [Value(array, np.shape(array)) for array in getattr(closed, "consts", ())]
    jaxpr = jax_internals.open_jaxpr(closed)
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))
    for eqn in _needed(jaxpr):
        inputs = jaxprs.read(known, eqn.inputs, _literal)
        meets_others = collectives.uses_axis(batch, eqn)
        if meets_others and eqn.name in COLLECTIVES:
            with _blaming(eqn, jaxpr):
                part = collectives.part_of(batch, eqn, *inputs)
            results = [(yield part)]
        elif meets_others and batch.has_other_cases and eqn.name in (*jaxprs.PLAIN_CALLS, *jaxprs.REMAT_CALLS):
            _, results = yield from evaluation(batch, jaxprs.body_of(eqn.original), inputs)
        elif eqn.name == FILTER:
            with _blaming(eqn, jaxpr):
                batch, *results = RULES[FILTER](batch, eqn, *inputs)
        else:
            with _blaming(eqn, jaxpr):
                results = apply(batch, eqn, inputs)
        known.update(zip(eqn.original.outvars, results, strict=True))
    return Evaluated(batch, jaxprs.read(known, jaxpr.outvars, _literal))


def together(evaluations: Sequence[Evaluation], *, is_everyone: bool = True) -> list[Evaluated]:
    """Run the cases of a row function side by side. A reduction over the rows needs `is_everyone`."""
    total: Any = None
    while True:
        parts: list[collectives.Part | None] = []
        ended = []
        for one in evaluations:
            try:
                parts.append(one.send(total))
            except StopIteration as stop:
                parts.append(None)
                ended.append(stop.value)
        if len(ended) == len(evaluations):
            return ended
        if not is_everyone:
            raise NoRuleError("where f branches on the length, a loop or a branch in it cannot reduce over the rows")
        total = collectives.combine(parts)


def interpret(batch: Batch, jaxpr: jaxprs.AnyJaxpr, operands: Sequence[Value]) -> list[Value]:
    """The results of a jaxpr inside an equation."""
    return together([evaluation(batch, jaxpr, operands)], is_everyone=not batch.has_other_cases)[0].values
