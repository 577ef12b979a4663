"""The evaluator of jaxprs, and the primitives that only call another jaxpr.

Every pass that walks a jaxpr does so through `eval_jaxpr`. A pass chooses its own kind of value by giving two
functions: `apply`, for an equation, and `lift`, for a literal or a constant. With the defaults the values are JAX's
arrays, and the jaxpr is simply run again. This counts the equations on the longest path, through all calls:

    eval_jaxpr(
        jaxpr,
        [0] * len(jaxpr.invars),
        apply=lambda equation, depths: [1 + max(depths, default=0)] * len(equation.outvars),
        lift=lambda value, aval: 0,
        inline=is_call,
    )
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
from jax.core import ShapedArray
from jax.extend import core, source_info_util
from jax.sharding import Sharding

from jragged._core import jax_internals

Variable: TypeAlias = Any
"""A `Var` or a `Literal`. JAX's own annotations give their `aval` no shape or dtype."""

if TYPE_CHECKING:

    class Equation(core.JaxprEqn):
        """An equation whose variables are arrays."""

        invars: list[Variable]
        outvars: list[Variable]

    class Jaxpr(core.Jaxpr):
        """An open jaxpr of such equations."""

        constvars: list[Variable]
        invars: list[Variable]
        outvars: list[Variable]
        eqns: list[Equation]  # type: ignore[assignment]

else:
    Equation = core.JaxprEqn
    Jaxpr = core.Jaxpr

AnyJaxpr: TypeAlias = "core.Jaxpr | core.ClosedJaxpr"
"""A jaxpr, with its constants or without."""

Apply: TypeAlias = Callable[[Equation, list[Any]], Sequence[Any]]
"""Gives the results of an equation from its operands."""

Lift: TypeAlias = Callable[[Any, ShapedArray], Any]
"""Gives the value that stands for a literal or a constant of this type."""

PLAIN_CALLS = ("jit", "closed_call", "core_call")
"""These mean the same as their bodies, under any transformation."""

REMAT_CALLS = ("remat2", "checkpoint")
"""These have the value and the derivative of their bodies, but save less for a gradient."""

CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")
"""These have the value of their bodies, and a derivative of their own."""

CALLS = (*PLAIN_CALLS, *REMAT_CALLS, *CUSTOM_CALLS)


def is_call(equation: core.JaxprEqn) -> bool:
    """Whether `equation` has the value of its body. A pass whose results are never differentiated may inline it."""
    return equation.primitive.name in CALLS


def is_plain_call(equation: core.JaxprEqn) -> bool:
    """Whether any pass may inline `equation`: it has no derivative, checkpoint or sharding that would be lost."""
    if equation.primitive.name not in PLAIN_CALLS:
        return False
    shardings = [*equation.params.get("in_shardings", ()), *equation.params.get("out_shardings", ())]
    return not any(isinstance(sharding, Sharding) for sharding in shardings)


def body_of(equation: core.JaxprEqn) -> AnyJaxpr:
    """The function that a call calls."""
    return jax_internals.body_of_call(equation.params)


def live_part(jaxpr: AnyJaxpr) -> Jaxpr:
    """The open jaxpr with the same inputs, and without its dead code."""
    return jax_internals.without_dead_code(jax_internals.open_jaxpr(jaxpr))


def inlined_equations(jaxpr: AnyJaxpr, inline: Callable[[Equation], bool] = is_call) -> Iterator[Equation]:
    """The equations that `eval_jaxpr` would give to `apply`."""
    for equation in live_part(jaxpr).eqns:
        if inline(equation):
            yield from inlined_equations(body_of(equation), inline)
        else:
            yield equation


def bind(equation: core.JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """The `Apply` that changes nothing."""
    return jax_internals.bind_again(equation, operands, equation.params)


def _unchanged(value: Any, aval: ShapedArray) -> Any:
    return value


def read(known: Mapping[Variable, Any], variables: Iterable[Variable], lift: Lift = _unchanged) -> list[Any]:
    """The values of variables and literals."""
    return [lift(x.val, x.aval) if isinstance(x, core.Literal) else known[x] for x in variables]  # type: ignore[arg-type]


def eval_equations(
    equations: Iterable[Equation], known: dict[Variable, Any], apply: Apply = bind, lift: Lift = _unchanged
) -> None:
    """Add their results to `known`. Errors and profiles still name the user's lines."""
    for equation in equations:
        source = equation.source_info
        name_stack = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=name_stack):
            results = apply(equation, read(known, equation.invars, lift))
        known.update(zip(equation.outvars, results, strict=True))


def eval_jaxpr(
    jaxpr: AnyJaxpr,
    operands: Sequence[Any],
    apply: Apply = bind,
    *,
    lift: Lift = _unchanged,
    inline: Callable[[Equation], bool] | None = None,
) -> list[Any]:
    """The results of a jaxpr. Its dead code is not run.

    Args:
        jaxpr: A closed jaxpr, or an open one that has no constants.
        operands: A value for each of its inputs.
        apply: Gives the results of each equation.
        lift: Makes a value of each literal and constant.
        inline: The calls whose equations go to `apply` in their place, such as `is_call` or `is_plain_call`.
    """

    def apply_or_inline(equation: Equation, operands: list[Any]) -> Sequence[Any]:
        if inline is not None and inline(equation):
            return eval_jaxpr(body_of(equation), operands, apply, lift=lift, inline=inline)
        return apply(equation, operands)

    live = live_part(jaxpr)
    constants = zip(live.constvars, getattr(jaxpr, "consts", ()), strict=True)
    known = {x: lift(value, x.aval) for x, value in constants}
    known.update(zip(live.invars, operands, strict=True))
    eval_equations(live.eqns, known, apply_or_inline, lift)
    return read(known, live.outvars, lift)


def custom_jvp(equation: core.JaxprEqn, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """The results and their tangents for a `custom_jvp` or `custom_vjp`, by the rule that its author gave it."""
    count = equation.params["num_consts"]

    def function(*moving: Any) -> list[Any]:
        return bind(equation, [*primals[:count], *moving])

    return jax.jvp(function, primals[count:], tangents[count:])
