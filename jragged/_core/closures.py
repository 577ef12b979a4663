"""Runs an op that calls a user's function as one compiled program."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.core import Literal, subjaxprs

from jragged._core import checks, placement
from jragged._core.dispatch import compiled

R = TypeVar("R")


def run_once(op: str, function: Callable[..., R], *operands: Any) -> R:
    """`function(*operands)` for a function that holds a user's closure, and so may differ in every call.

    It is traced each time, as `jax.vmap` would trace it. What it closes over becomes operands, and the compiled program
    is found again by the text of the trace.
    """
    operands = placement.place(op, operands)
    if placement.is_traced(operands):
        return function(*operands)
    structure: Any
    leaves, structure = jax.tree.flatten(operands)
    aliases = [[id(leaf) for leaf in leaves].index(id(leaf)) for leaf in leaves]
    traced, shapes = jax.make_jaxpr(
        lambda *xs: function(*structure.unflatten(xs[i] for i in aliases)), return_shape=True
    )(*leaves)
    return jax.tree.unflatten(
        jax.tree.structure(shapes), _replay(traced.consts, leaves, op=op, trace=Trace(traced.jaxpr))
    )


class Trace:
    """A jaxpr that equals another with the same text, unless it holds something that its text does not show.

    Its constants become its first arguments, so that a cache does not keep their values alive.
    """

    def __init__(self, jaxpr: Any) -> None:
        self.jaxpr = jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
        self._key = (str(jaxpr), tuple(_hidden_parts(jaxpr)))
        self.has_checks = "jragged_check" in self._key[0]

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trace) and self._key == other._key


def _hidden_parts(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        if "callback" in equation.primitive.name:
            yield object()
        for value in equation.params.values():
            if getattr(value, "consts", None):
                yield value
        yield from (np.asarray(x.val).tobytes() for x in equation.invars if isinstance(x, Literal))
    for inner in subjaxprs(jaxpr):
        yield from _hidden_parts(inner)


@compiled
def _replay(constants: list[Any], leaves: list[Any], *, op: str, trace: Trace) -> list[Any]:
    checks.count.traced += trace.has_checks
    return jax.core.eval_jaxpr(trace.jaxpr, [], *constants, *leaves)
