"""Turns a jaxpr, whose sizes may be symbols, into a list of instructions for the host."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr

from jragged._core import dtypes, jax_internals, jaxprs, kernel_sets, primitives
from jragged._core.jaxprs import AnyJaxpr, Equation, Variable
from jragged._core.kernel_sets import Call, Spec
from jragged._core.options import restored
from jragged._dispatch.eager.rules import DTYPES, Rule, Unable, has_rule, masked, rule_for
from jragged._kernels.kernel import as_list

Sizes = Mapping[str, int]
"""The value of each symbol."""

# A kernel set is asked what it supports at these sizes.
_EXAMPLE = {f"n{i}": 64 for i in range(dtypes.BOUNDED_SYMBOLS)}


def _has_symbol(value: Any) -> bool:
    return any(map(_has_symbol, value)) if type(value) in (tuple, list) else jax.export.is_symbolic_dim(value)


def _evaluator(value: Any) -> Callable[[Sizes], Any]:
    """Gives `value`, a size or nested tuples of sizes, with numbers for its symbols."""
    if not _has_symbol(value):
        return lambda sizes: value
    if type(value) not in (tuple, list):
        return jax_internals.evaluator(value)
    parts = [*map(_evaluator, value)]
    return lambda sizes: tuple([part(sizes) for part in parts])


class _Instruction(NamedTuple):
    """One equation. Operands and results are positions among the schedule's values."""

    rule: Rule
    operands: list[int]
    results: list[int]
    fixed: dict[str, Any]
    varying: list[tuple[str, Callable[[Sizes], Any]]]


class Schedule:
    """Computes the results of a closed jaxpr from NumPy arrays. Raises `Unable` if it has no way to."""

    def __init__(self, closed: ClosedJaxpr) -> None:
        self._values: list[Any] = [None] * len(closed.in_avals)
        self._instructions: list[_Instruction] = []
        self._flags: dict[int, int] = {}  # For each array that is flags converted to floats, the place of those.
        self._results = self._add(closed, range(len(closed.in_avals)))
        # Each value is let go after the last instruction that reads it.
        last = {place: i for i, own in enumerate(self._instructions) for place in own.operands}
        self._spent: list[list[int]] = [[] for _ in self._instructions]
        for place, i in last.items():
            if place not in self._results:
                self._spent[i].append(place)

    def __call__(self, arrays: Sequence[Any], sizes: Sizes) -> list[Any]:
        values = [*arrays, *self._values[len(arrays) :]]
        for (rule, operands, results, params, varying), spent in zip(self._instructions, self._spent, strict=True):
            if varying:
                params = params | {name: evaluate(sizes) for name, evaluate in varying}
            found = rule(*[values[place] for place in operands], **params)
            for place, value in zip(results, found if type(found) is list else [found], strict=True):
                values[place] = value
            for place in spent:
                values[place] = None
        return [values[place] for place in self._results]

    def _new(self, aval: ShapedArray, value: Any = None) -> int:
        if aval.dtype not in DTYPES or isinstance(value, jax.core.Tracer):
            raise Unable(aval.dtype)
        if value is not None:
            value = np.array(value, aval.dtype)
            value.setflags(write=False)
        self._values.append(value)
        return len(self._values) - 1

    def _add(self, jaxpr: AnyJaxpr, operands: Sequence[int]) -> list[int]:
        """Add the instructions of a jaxpr, and give the places of its results."""
        return jaxprs.eval_jaxpr(
            jaxpr,
            operands,
            self._equation,
            lift=lambda value, aval: self._new(aval, value),
            inline=jaxprs.is_call,
        )

    def _equation(self, equation: Equation, operands: list[int]) -> list[int]:
        name = equation.primitive.name
        params = equation.params
        if name == "cond" and (platforms := jax_internals.platforms_of_branches(params)):
            [branch] = [own for own, names in zip(params["branches"], platforms, strict=True) if "cpu" in names]
            return self._add(branch, operands[1:])
        if name == "platform_index":
            return [self._new(equation.outvars[0].aval, 0)]
        if "batch" in params and "settings" in params and not has_rule(equation):
            return self._kernel(equation, operands, name.removeprefix("jragged_"), **params)
        rule = rule_for(equation)
        for i in range(len(operands)) if name == "mul" else ():
            if operands[i] in self._flags and equation.invars[i].aval.shape == equation.outvars[0].aval.shape:
                return self._emit(equation, masked, [operands[1 - i], self._flags[operands[i]]], params)
        results = self._emit(equation, rule, operands, params)
        if primitives.converts_flags(equation):
            self._flags[results[0]] = operands[0]
        return results

    def _emit(self, equation: Equation, rule: Rule, operands: list[int], params: Mapping[str, Any]) -> list[int]:
        results = [self._new(x.aval) for x in equation.outvars]
        varying = [(name, _evaluator(value)) for name, value in params.items() if _has_symbol(value)]
        self._instructions.append(_Instruction(rule, operands, results, dict(params), varying))
        return results

    def _kernel(
        self, equation: Equation, operands: list[int], kernel: str, /, *, batch: int, settings: Any, **params: Any
    ) -> list[int]:
        if batch:
            raise Unable(kernel)

        def examples(variables: Sequence[Variable]) -> list[Spec]:
            return [Spec(_evaluator(x.aval.shape)(_EXAMPLE), x.aval.dtype) for x in variables]

        types = examples(equation.invars), examples(equation.outvars)
        call = Call(kernel, settings, "cpu", (), *types, params, is_partitioned=False, is_local=True)
        own = kernel_sets.in_effect(settings.kernels, "cpu").table.get(kernel)
        if own is not None and own.on_host is not None and (direct := own.on_host(call)):
            shapes = tuple(x.aval.shape for x in equation.outvars)
            return self._emit(equation, functools.partial(_directly, direct), operands, {**params, "shapes": shapes})
        function = own.function if own and own.function and own.supports(call) else kernel_sets.definition(kernel)
        with restored(settings), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            given = [Spec(x.aval.shape, x.aval.dtype) for x in equation.invars]
            return self._add(jax.make_jaxpr(lambda *arrays: as_list(function(*arrays, **params)))(*given), operands)


def _directly(kernel: Callable[..., list[Any] | None], /, *operands: Any, **params: Any) -> list[Any]:
    results = kernel(*operands, **params)
    if results is None:
        raise Unable
    return results
