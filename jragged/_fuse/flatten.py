"""Makes one flat list of equations of a jaxpr, in which equal work is done once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jragged._core import dtypes, jaxprs, primitives
from jragged._core.jaxprs import AnyJaxpr, Equation, Jaxpr
from jragged._fuse import dense, segments

_PURE = ("prefix", "ranks", "compress", "zero_spares", "partners")


def traced(function: Callable[[], Sequence[Any]]) -> tuple[Jaxpr, list[Any]]:
    """The open jaxpr of `function` with no dead code, and what it closes over, which is all that the jaxpr takes."""
    closed = jax.make_jaxpr(function)()
    jaxpr = closed.jaxpr.replace(constvars=[], invars=closed.jaxpr.constvars)
    return jaxprs.live_part(jaxpr), list(closed.consts)


def _with_derivative_of(equation: Equation, index: int) -> Callable[..., Any]:
    """A function of `(result, *operands)` that gives `result`, with the derivative of that result of `equation`."""
    function = jax.custom_jvp(lambda result, *operands: result)
    function.defjvp(lambda xs, tangents: (function(*xs), jaxprs.custom_jvp(equation, xs[1:], tangents[1:])[1][index]))
    return function


def _can_open(equation: Equation) -> bool:
    return jaxprs.is_plain_call(equation) or equation.primitive.name == "custom_jvp_call"


def _is_all_fusible(jaxpr: AnyJaxpr) -> bool:
    equations = jaxprs.inlined_equations(jaxpr, _can_open)
    return all(dense.is_known(own) or segments.signature(own) is not None for own in equations)


class _Flattener:
    def __init__(self) -> None:
        self._done: dict[Hashable, tuple[list[Any], Sequence[Any]]] = {}
        self._flags: dict[int, Any] = {}  # By the id of an array that is flags converted to floats, those flags.

    def run(self, jaxpr: AnyJaxpr, operands: Sequence[Any]) -> list[Any]:
        return jaxprs.eval_jaxpr(jaxpr, operands, self._equation, inline=jaxprs.is_plain_call)

    def _equation(self, equation: Equation, operands: list[Any]) -> list[Any]:
        name = segments.name_of(equation)
        params = equation.params
        if name == "fused" and not params["batch"]:
            fusion = params["fusion"]
            known = fusion.inputs(operands)
            jaxprs.eval_equations(fusion.equations, known, self._equation)
            return jaxprs.read(known, fusion.results)
        if name == "custom_jvp_call":
            if dense.is_known(equation) or not _is_all_fusible(body := jaxprs.body_of(equation)):
                return jaxprs.bind(equation, operands)
            # The body is laid open, and an identity after it holds the derivative.
            results = self.run(
                body, [lax.stop_gradient(x) if dtypes.is_inexact(jax.typeof(x).dtype) else x for x in operands]
            )
            return [
                _with_derivative_of(equation, i)(x, *operands) if dtypes.is_inexact(out.aval.dtype) else x
                for i, (x, out) in enumerate(zip(results, equation.outvars, strict=True))
            ]
        if name == "mul" and dense.is_known(equation):
            for mask, other in (operands, operands[::-1]):
                if id(mask) in self._flags and mask.shape == equation.outvars[0].aval.shape:
                    other = jnp.broadcast_to(lax.convert_element_type(other, mask.dtype), mask.shape)
                    return [lax.select(self._flags[id(mask)], other, lax.full_like(other, 0))]
        if name in _PURE or dense.is_known(equation) or name in segments.SIGNATURES:
            return self._once(equation, operands)
        return jaxprs.bind(equation, operands)

    def _once(self, equation: Equation, operands: list[Any]) -> list[Any]:
        """The results of `equation`, or of an earlier one that is equal to it."""
        key = equation.primitive, *equation.params.items(), *map(_identity, operands)
        if key not in self._done:
            self._done[key] = jaxprs.bind(equation, operands), operands  # The operands keep their ids.
        results = self._done[key][0]
        if primitives.converts_flags(equation):
            self._flags[id(results[0])] = operands[0]
        return results


def _identity(operand: Any) -> Hashable:
    """An array is known by its id, and a literal by its value."""
    if isinstance(operand, jax.Array) or np.ndim(operand):
        return id(operand)
    return jax.typeof(operand), np.asarray(operand).tobytes()


def _as_literal(operand: Any) -> Any:
    """A loop can make use of a known integer, such as how far a row is rolled, only if it is a literal."""
    is_known = not isinstance(operand, jax.core.Tracer) and not (own := jax.typeof(operand)).weak_type
    return np.asarray(operand)[()] if is_known and (own.shape, own.dtype) == ((), np.int32) else operand


def flattened(jaxpr: Jaxpr, operands: Sequence[Any]) -> tuple[Jaxpr, list[Any]]:
    """A jaxpr with the same results, and its operands."""
    return traced(lambda: _Flattener().run(jaxpr, [*map(_as_literal, operands)]))
