"""Finds what all rows, or all elements, share in the jaxpr of a mapped function: random draws, and layers' state.

A value is *own* if it depends on a mapped argument or on a length, and otherwise *shared*. A draw from a shared key
gives every row the same noise, which is seldom meant, so `randomness=` must say what to do with one. Since the draws
are found in the jaxpr, it does not matter whose code makes them, or whether that is under a `jit`.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import jaxprs_in_params

from jragged._core import jax_internals, jaxprs
from jragged._core.jaxprs import AnyJaxpr, Equation

Randomness = Literal["error", "different", "same"]

COLLECTIVES = {"psum": "sum", "pmax": "max", "pmin": "min"}
"""The primitives that reduce over a named axis, and how."""

_DRAWS = ("random_bits", "random_gamma")


class Dependence(NamedTuple):
    """Which results of a jaxpr are own, and the draws in it whose key is shared."""

    is_own: list[bool]
    shared_draws: list[Equation]


def require_randomness(op: str, randomness: Any) -> None:
    """Refuse anything but the three choices."""
    if randomness not in get_args(Randomness):
        raise ValueError(f"jragged.{op}: randomness must be 'error', 'different' or 'same', but is {randomness!r}.")


def names_of_stack_axes(depth: int) -> tuple[str, ...]:
    """Names for `map_stack`, by which the members of a stack can be numbered and reduced over."""
    return tuple(f"jragged_stack_{axis}" for axis in range(depth))


def numbers(count: int, stack_axes: tuple[str, ...]) -> Array:
    """The numbers of this member's `count` rows or slots, among those of all the members."""
    own = lax.iota(np.int32, count)
    return own + count * lax.axis_index(stack_axes) if stack_axes else own


def equations(jaxpr: AnyJaxpr) -> Iterator[Equation]:
    """The equations of `jaxpr`, and of the jaxprs inside it."""
    for equation in jax_internals.open_jaxpr(jaxpr).eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def has_draws(jaxpr: AnyJaxpr) -> bool:
    """Whether it draws random numbers at all."""
    return any(equation.primitive.name in _DRAWS for equation in equations(jaxpr))


def _line(equation: Equation) -> str:
    return source_info_util.summarize(equation.source_info)


def _has_length(variable: jaxprs.Variable) -> bool:
    return any(map(jax.export.is_symbolic_dim, getattr(variable.aval, "shape", ())))


def _of_loop(body: AnyJaxpr, is_own: list[bool], carry: slice, axis_name: Hashable) -> Dependence:
    """The dependence of a loop's body, once its carry is own wherever any step would make it so."""
    while True:
        found = dependence(body, is_own, axis_name)
        before = is_own[carry]
        after = [a or b for a, b in zip(before, found.is_own, strict=False)]
        if after == before:
            return found._replace(is_own=[*after, *found.is_own[len(after) :]])
        is_own = [*is_own[: carry.start], *after, *is_own[carry.stop :]]


def _of_control_flow(equation: Equation, is_own: list[bool], axis_name: Hashable) -> tuple[Dependence, bool]:
    """The dependence of a branch or a loop on its data, and whether the rows take different paths through it."""
    params = equation.params
    if equation.primitive.name == "cond":
        branches = [dependence(branch, is_own[1:], axis_name) for branch in params["branches"]]
        results = [*map(any, zip(*(branch.is_own for branch in branches), strict=True))]
        return Dependence(results, [draw for branch in branches for draw in branch.shared_draws]), is_own[0]
    if equation.primitive.name == "scan":
        constants, carries = jax_internals.scan_counts(params)
        found = _of_loop(params["jaxpr"], is_own, slice(constants, constants + carries), axis_name)
        return found, jax.export.is_symbolic_dim(params["length"])
    first = params["cond_nconsts"]
    body = _of_loop(params["body_jaxpr"], is_own[first:], slice(params["body_nconsts"], len(is_own)), axis_name)
    test = dependence(params["cond_jaxpr"], [*is_own[:first], *body.is_own], axis_name)
    return body._replace(shared_draws=body.shared_draws + test.shared_draws), test.is_own[0]


def _of_equation(equation: Equation, is_own: list[bool], axis_name: Hashable) -> Dependence:
    name = equation.primitive.name
    count = len(equation.outvars)
    if jaxprs.is_call(equation):
        return dependence(jaxprs.body_of(equation), is_own, axis_name)
    if name in ("cond", "scan", "while"):
        found, paths_differ = _of_control_flow(equation, is_own, axis_name)
        return found._replace(is_own=[True] * count) if paths_differ else found
    if name in COLLECTIVES and axis_name in equation.params["axes"]:
        return Dependence([False] * count, [])
    draws = [equation] if name in _DRAWS and not is_own[0] else []
    for inner in jaxprs_in_params(equation.params):
        draws += dependence(inner, [any(is_own)] * len(inner.invars), axis_name).shared_draws
    # `split(key, n)` has a length, but gives every row the same keys. Its sum over that length would be own.
    uses_length = any(map(_has_length, equation.invars)) and not any(map(_has_length, equation.outvars))
    is_index = name == "axis_index" and axis_name == equation.params["axis_name"]
    return Dependence([any(is_own) or uses_length or is_index or name == "dim_as_value"] * count, draws)


def dependence(jaxpr: AnyJaxpr, is_own: Sequence[bool], axis_name: Hashable = None) -> Dependence:
    """That of `jaxpr`, given which of its inputs are own. A reduction over `axis_name` gives a shared value."""
    draws: list[Equation] = []

    def apply(equation: Equation, operands: list[bool]) -> list[bool]:
        found = _of_equation(equation, operands, axis_name)
        # A draw inside `jax.random.normal` does not know the user's line, but the call of that does.
        draws.extend(draw if _line(draw) else equation for draw in found.shared_draws)
        return found.is_own

    return Dependence(jaxprs.eval_jaxpr(jaxpr, is_own, apply, lift=lambda *_: False), draws)


def shared_draw_error(op: str, item: str, draw: Equation) -> TypeError:
    """The error for `randomness="error"`."""
    return TypeError(
        f"jragged.{op}: f draws random numbers at {_line(draw)} from a key that every "
        f'{item} shares. Pass randomness="different" to give each {item} its own numbers, as dropout needs, or '
        'randomness="same" to give all the same ones.'
    )


def _is_key(aval: Any) -> bool:
    is_raw = aval.dtype == np.uint32 and aval.shape[-1:] == (2,)
    return is_raw or jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)


def folded(keys: Array, number: Array) -> Array:
    """`jax.random.fold_in` on each key of an array of them."""
    fold_in = functools.partial(jax.random.fold_in, data=number)
    for _ in range(keys.ndim - (keys.dtype == np.uint32)):
        fold_in = jax.vmap(fold_in)  # type: ignore[assignment]
    return fold_in(keys)


def with_own_draws(
    op: str,
    jaxpr: AnyJaxpr,
    operands: Sequence[Array],
    is_own: Sequence[bool],
    number: Array,
    axis_name: Hashable = None,
) -> list[Array]:
    """The results of `jaxpr`, with `number` folded into the key of each draw that would be shared.

    The key is changed on its way into the equation that holds the draw, so a loop or a branch need not be rebuilt.
    Only a call that makes its key itself is opened.
    """

    def apply(equation: Equation, given: list[tuple[Array, bool]]) -> list[tuple[Array, bool]]:
        arrays = [array for array, _ in given]
        flags = [flag for _, flag in given]
        found = _of_equation(equation, flags, axis_name)
        for i, variable in enumerate(equation.invars):
            if found.shared_draws and not flags[i] and _is_key(variable.aval):
                tried = _of_equation(equation, [*flags[:i], True, *flags[i + 1 :]], axis_name)
                if len(tried.shared_draws) < len(found.shared_draws):
                    arrays[i] = folded(arrays[i], number)
                    flags[i] = True
                    found = tried
        if not found.shared_draws:
            return list(zip(jaxprs.bind(equation, arrays), found.is_own, strict=True))
        if equation.primitive.name not in (*jaxprs.PLAIN_CALLS, *jaxprs.REMAT_CALLS):
            raise TypeError(
                f"jragged.{op}: at {_line(equation)}, f makes a key inside a loop, a branch or a custom derivative, "
                "where randomness= cannot reach it. Make the key before that."
            )
        body = functools.partial(with_own_draws, op, jaxprs.body_of(equation), arrays, flags, number, axis_name)
        if equation.primitive.name in jaxprs.REMAT_CALLS:
            body = jax.checkpoint(body, policy=equation.params["policy"])  # type: ignore[assignment]
        return [(array, True) for array in body()]

    inner = jax_internals.open_jaxpr(jaxpr)
    known = {x: (value, False) for x, value in zip(inner.constvars, getattr(jaxpr, "consts", ()), strict=True)}
    known.update(zip(inner.invars, zip(operands, is_own, strict=True), strict=True))
    # Dead code is kept: a filter whose items nothing reads still defines a length.
    jaxprs.eval_equations(inner.eqns, known, apply, lambda value, _: (value, False))
    return [array for array, _ in jaxprs.read(known, inner.outvars, lambda value, _: (value, False))]
