"""Puts into words why an equation is in no fusion, for `options(explain=True)`."""

from __future__ import annotations

from collections.abc import Iterator

from jragged._core import jaxprs, primitives
from jragged._core.jaxprs import Equation, Jaxpr
from jragged._fuse import dense, segments
from jragged._fuse.partition import Partition

_WITH_A_FUNCTION = ("recurrence", "pairs")


def _of_kernel(equation: Equation) -> str:
    """Why a kernel of a kind that loops do has no signature."""
    name = segments.name_of(equation)
    if equation.params["batch"]:
        return "it works on a stack. Write jax.vmap(jragged.fuse(f))"
    if reason := dense.why_not_these_types(equation, equation.invars):
        return reason
    if name == "recurrence":
        return f"its body has {segments.obstacle_in(equation.params['scan'].body)}"
    if name == "pairs":
        return f"a loop takes only all pairs of items of up to {dense.NARROW} elements, reduced for each item"
    return f"its items have more than {dense.NARROW} elements"


def _of_break(equation: Equation) -> str:
    """Why an equation that needs a fusion's result could not join it."""
    if segments.signature(equation) is not None:
        return "its operands lie on rows that are not known to be the same"
    if reason := dense.why_not_these_types(equation, dense.operands_of(equation)):
        return reason
    if jaxprs.is_call(equation):
        return "it has a derivative, a checkpoint or a sharding of its own"
    if not dense.has_rule(equation):
        return "a loop has no rule for it"
    if unknown := primitives.unknown_parameters(equation):
        return f"a loop does not know its parameter {unknown[0]}"
    if not dense.is_known(equation):
        return "a loop has no rule for it"
    if dense.leading(equation) is None:
        return f"it mixes the entries of its first axis, or the columns of items of more than {dense.NARROW} elements"
    return "its operands lie on rows that are not known to be the same"


def causes(jaxpr: Jaxpr, partition: Partition) -> Iterator[str]:
    """A sentence for each kernel that could start no fusion, and for each other equation that ended one."""
    breaks = {id(equation) for equation in partition.breaks}
    for equation in jaxpr.eqns:
        name = segments.name_of(equation)
        is_kernel = "batch" in equation.params and name in (*segments.SIGNATURES, *_WITH_A_FUNCTION)
        if is_kernel and segments.signature(equation) is None:
            reason = _of_kernel(equation)
        elif id(equation) in partition.of_other_width:
            reason = f"items of more than {dense.NARROW} elements get a loop of their own"
        elif id(equation) in breaks:
            reason = _of_break(equation)
        else:
            continue
        start = "A fusion ends at" if id(equation) in breaks else "No fusion starts at"
        types = ", ".join(x.aval.str_short() for x in equation.outvars)
        yield f"{start} {name}, which gives {types}: {reason}."
