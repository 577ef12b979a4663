"""Runs the equations of a jaxpr again, on other operands."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Literal

from jragged._core import jax_internals

Apply = Callable[[Any, list[Any]], Sequence[Any]]
"""Gives the results of an equation from its operands."""


def read(known: Mapping[Any, Any], variables: Iterable[Any]) -> list[Any]:
    """The values of variables and literals."""
    return [x.val if isinstance(x, Literal) else known[x] for x in variables]


def as_it_is(equation: Any, operands: Sequence[Any]) -> list[Any]:
    """The `Apply` that changes nothing."""
    return jax_internals.bind_again(equation, operands, equation.params)


def run_equations(equations: Iterable[Any], known: dict[Any, Any], apply: Apply = as_it_is) -> None:
    """Add their results to `known`. Errors and profiles still name the user's lines."""
    for equation in equations:
        source = equation.source_info
        name_stack = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=name_stack):
            known.update(zip(equation.outvars, apply(equation, read(known, equation.invars)), strict=True))


def run(jaxpr: Any, operands: Sequence[Any], apply: Apply) -> list[Any]:
    """The results of a jaxpr, closed or not, without its dead code."""
    constants, jaxpr = getattr(jaxpr, "consts", ()), jax_internals.without_dead_code(jax_internals.open_jaxpr(jaxpr))
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))
    run_equations(jaxpr.eqns, known, apply)
    return read(known, jaxpr.outvars)


def custom_tangents(equation: Any, primals: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
    """The tangents of the results of a `custom_jvp` or `custom_vjp`, by the rule that its author gave it."""
    count = equation.params["num_consts"]
    return jax.jvp(lambda *moving: as_it_is(equation, [*primals[:count], *moving]), primals[count:], tangents[count:])[
        1
    ]
