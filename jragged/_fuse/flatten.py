"""Makes one flat list of equations of a jaxpr, in which equal work is done once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Literal
from jax.sharding import Sharding

from jragged._core import dtypes, jax_internals
from jragged._core.options import use_checks
from jragged._fuse import dense, segments
from jragged._fuse.dense import Equation


def traced(function: Callable[[], Sequence[Any]]) -> tuple[Any, list[Any]]:
    """The open jaxpr of `function` with no dead code, and what it closes over, which is all that the jaxpr takes."""
    closed = jax.make_jaxpr(function)()
    jaxpr = closed.jaxpr.replace(constvars=[], invars=closed.jaxpr.constvars)
    return jax_internals.without_dead_code(jaxpr), list(closed.consts)


def read(known: dict[Any, Any], variables: Sequence[Any]) -> list[Any]:
    """The values of variables and literals."""
    return [x.val if isinstance(x, Literal) else known[x] for x in variables]


def bind(equation: Equation, operands: Sequence[Any], *, follows_checks: bool = False) -> list[Any]:
    """The results of `equation`, which errors and profiles still trace to the user's line."""
    source, params = equation.source_info, equation.params
    if follows_checks and "settings" in params:  # `checked` has turned them off for the stretch as a whole.
        params = {**params, "settings": params["settings"]._replace(checks=params["settings"].checks and use_checks())}
    with source_info_util.user_context(
        source.traceback, name_stack=source_info_util.current_name_stack() + source.name_stack
    ):
        return jax_internals.bind_again(equation, operands, params)


def _with_derivative_of(equation: Equation, index: int) -> Callable[..., Any]:
    """A function of `(result, *operands)` that gives `result`, with the derivative of that result of `equation`."""
    count = equation.params["num_consts"]
    function = jax.custom_jvp(lambda result, *operands: result)

    @function.defjvp
    def jvp(primals: Any, tangents: Any) -> Any:
        def original(*moving: Any) -> Any:
            return bind(equation, [*primals[1 : 1 + count], *moving])[index]

        return function(*primals), jax.jvp(original, primals[1 + count :], tangents[1 + count :])[1]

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
        constants, jaxpr = getattr(jaxpr, "consts", ()), jax_internals.open_jaxpr(jaxpr)
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))
        self._equations(jaxpr.eqns, known)
        return read(known, jaxpr.outvars)

    def _equations(self, equations: Sequence[Equation], known: dict[Any, Any]) -> None:
        for equation in equations:
            known.update(zip(equation.outvars, self._equation(equation, read(known, equation.invars)), strict=True))

    def _equation(self, equation: Equation, operands: list[Any]) -> list[Any]:
        name, params = segments.name_of(equation), equation.params
        if name == "fused" and not params["batch"]:
            stretch = params["stretch"]
            known = dict(zip(stretch.operands, operands, strict=True))
            self._equations(stretch.equations, known)
            return read(known, stretch.results)
        if name == "custom_jvp_call":
            if dense.is_known(equation) or not _is_all_fusible(body := jax_internals.body_of_call(params)):
                return bind(equation, operands)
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
        if name == "prefix" or dense.is_known(equation) or name in segments.SIGNATURES:
            given = [
                id(x) if isinstance(x, jax.Array) or np.ndim(x) else (jax.typeof(x), np.asarray(x).tobytes())
                for x in operands
            ]
            key = equation.primitive, *params.items(), *given
            if key not in self._done:
                self._done[key] = bind(equation, operands), operands  # The operands keep their ids.
            return self._done[key][0]
        return bind(equation, operands)


def flattened(jaxpr: Any, operands: Sequence[Any]) -> tuple[Any, list[Any]]:
    """A jaxpr with the same results, and its operands."""
    return traced(lambda: _Inliner().run(jaxpr, operands))
