"""Runs a function with its fusions replaced by the kernel `fused`."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jragged import _kernels as K
from jragged._core import jax_internals, jaxprs, kernel_sets
from jragged._core.jaxprs import Jaxpr
from jragged._core.options import current
from jragged._fuse import causes, dense, filters, flatten, machine, products, segments
from jragged._fuse.fusion import Fusion
from jragged._fuse.graph import UnfusibleError
from jragged._fuse.partition import Group, Partition

R = TypeVar("R")

_tracing = jax.make_user_context(False)


def is_tracing() -> bool:
    """Whether `run` is tracing its function. An op may then take a form that is faster only when it is fused."""
    return _tracing.value


def is_available() -> bool:
    """Whether code that is traced now is for one device, whose kernel set can run a loop."""
    own = kernel_sets.in_effect(current().kernels, jax.default_backend())
    has_loops = own.name != kernel_sets.DEFINITIONS and "fused" in own.table
    return has_loops and jax.sharding.get_abstract_mesh().empty and machine.is_installed()


def _explain(text: str) -> None:
    if current().explain:
        logging.getLogger("jragged").warning("%s", text)


def _fusion(group: Group, partition: Partition) -> Fusion | None:
    steps = [own.equation for own in group.members if own.is_kernel or not dense.is_exact(own.equation)]
    names = ", ".join(dict.fromkeys(map(segments.name_of, steps)))
    try:
        fusion = Fusion(group, partition.origins, run)
    except UnfusibleError as reason:
        _explain(f"Work on {group.nrows} rows ({names}) is not fused: {reason}.")
        return None
    _explain(f"Work on {group.nrows} rows ({names}) is fused into one loop.")
    return fusion


def _call(fusion: Fusion, known: dict[Any, Any]) -> list[Any]:
    results = zip(fusion.results, K.fused(fusion, *(known[x] for x in fusion.operands)), strict=True)
    return [jax_internals.weakly_typed(array) if x.aval.weak_type else array for x, array in results]


def _fused(jaxpr: Jaxpr, operands: Sequence[Any]) -> list[Any] | None:
    """The results of `jaxpr`, or None if it has no fusion."""
    types = [x.aval for x in jaxpr.invars]
    if jaxpr.effects or any(not hasattr(x, "sharding") or not x.sharding.mesh.empty for x in types):
        _explain("A function with a side effect or a sharded array is not fused.")
        return None
    jaxpr, operands = products.prepared(*filters.without_moves(*flatten.flattened(jaxpr, operands)))
    partition = Partition(jaxpr)
    fusions = {group: _fusion(group, partition) for group in partition.groups.values()}
    for sentence in causes.causes(jaxpr, partition) if current().explain else ():
        _explain(sentence)
    if not any(fusions.values()):
        return None
    known = dict(zip(jaxpr.invars, operands, strict=True))
    for step in partition.steps():
        if isinstance(step, Group) and (fusion := fusions[step]):
            known.update(zip(fusion.results, _call(fusion, known), strict=True))
        else:
            jaxprs.eval_equations(step.equations if isinstance(step, Group) else [step], known)
    return jaxprs.read(known, jaxpr.outvars)


def run(function: Callable[[], R]) -> R:
    """`function()`, fused where that is possible. What is no array in its result is passed on as it is."""
    if not is_available():
        _explain("Nothing is fused: that needs llvmlite, the native kernels and one CPU device.")
        return function()
    leaves: list[Any] = []
    structures = []

    def arrays() -> list[Any]:
        found, structure = jax.tree.flatten(function())
        leaves.extend(found)
        structures.append(structure)
        return [x for x in found if isinstance(x, jax.core.Tracer)]

    with _tracing(True):
        jaxpr, operands = flatten.traced(arrays)
    supply = iter(_fused(jaxpr, operands) or jaxprs.eval_jaxpr(jaxpr, operands))
    results = [jnp.asarray(next(supply)) if isinstance(x, jax.core.Tracer) else x for x in leaves]
    return jax.tree.unflatten(structures[0], results)
