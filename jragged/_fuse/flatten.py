"""Makes one flat list of equations of a jaxpr, in which equal work is done once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Sharding

from jragged._core import dtypes, jax_internals, jaxprs
from jragged._fuse import dense, segments
from jragged._fuse.dense import Equation

_PURE = ("prefix", "ranks", "compress", "zero_spares")


def traced(function: Callable[[], Sequence[Any]]) -> tuple[Any, list[Any]]:
    """The open jaxpr of `function` with no dead code, and what it closes over, which is all that the jaxpr takes."""
    closed = jax.make_jaxpr(function)()
    jaxpr = closed.jaxpr.replace(constvars=[], invars=closed.jaxpr.constvars)
    return jax_internals.without_dead_code(jaxpr), list(closed.consts)


def _with_derivative_of(equation: Equation, index: int) -> Callable[..., Any]:
    """A function of `(result, *operands)` that gives `result`, with the derivative of that result of `equation`."""
    function = jax.custom_jvp(lambda result, *operands: result)
    function.defjvp(lambda xs, tangents: (function(*xs), jaxprs.custom_tangents(equation, xs[1:], tangents[1:])[index]))
    return function


def _is_all_fusible(jaxpr: Any) -> bool:
    return all(
        _is_all_fusible(jax_internals.body_of_call(own.params))
        if own.primitive.name in dense.CALLS
        else dense.is_known(own) or segments.signature(own) is not None
        for own in jax_internals.without_dead_code(jax_internals.open_jaxpr(jaxpr)).eqns
    )


class _Inliner:
    def __init__(self) -> None:
        self._done: dict[Hashable, tuple[list[Any], Sequence[Any]]] = {}

    def run(self, jaxpr: Any, operands: Sequence[Any]) -> list[Any]:
        return jaxprs.run(jaxpr, operands, self._equation)

    def _equation(self, equation: Equation, operands: list[Any]) -> list[Any]:
        name, params = segments.name_of(equation), equation.params
        if name == "fused" and not params["batch"]:
            fusion = params["fusion"]
            known = dict(zip(fusion.operands, operands, strict=True))
            jaxprs.run_equations(fusion.equations, known, self._equation)
            return jaxprs.read(known, fusion.results)
        if name == "custom_jvp_call":
            if dense.is_known(equation) or not _is_all_fusible(body := jax_internals.body_of_call(params)):
                return jaxprs.as_it_is(equation, operands)
            # The body is laid open, and an identity after it holds the derivative.
            results = self.run(
                body, [lax.stop_gradient(x) if dtypes.is_inexact(jax.typeof(x).dtype) else x for x in operands]
            )
            return [
                _with_derivative_of(equation, i)(x, *operands) if dtypes.is_inexact(out.aval.dtype) else x
                for i, (x, out) in enumerate(zip(results, equation.outvars, strict=True))
            ]
        if name in dense.CALLS:
            shardings = [*params.get("in_shardings", ()), *params.get("out_shardings", ())]
            if not any(isinstance(x, Sharding) for x in shardings):
                return self.run(jax_internals.body_of_call(params), operands)
        if name in _PURE or dense.is_known(equation) or name in segments.SIGNATURES:
            given = [
                id(x) if isinstance(x, jax.Array) or np.ndim(x) else (jax.typeof(x), np.asarray(x).tobytes())
                for x in operands
            ]
            key = equation.primitive, *params.items(), *given
            if key not in self._done:
                self._done[key] = jaxprs.as_it_is(equation, operands), operands  # The operands keep their ids.
            return self._done[key][0]
        return jaxprs.as_it_is(equation, operands)


def flattened(jaxpr: Any, operands: Sequence[Any]) -> tuple[Any, list[Any]]:
    """A jaxpr with the same results, and its operands."""
    return traced(lambda: _Inliner().run(jaxpr, operands))
