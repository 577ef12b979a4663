"""The computation that a traced row function stands for, from `Ragged` arguments to results."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jragged import _kernels as K
from jragged._core import checks
from jragged._ragged import Ragged, stack_ndim
from jragged._ragged.broadcast import same_offsets
from jragged._ragged.capacity import resize
from jragged._ragged.dispatch import compiled
from jragged._ragged.structure import map_stack
from jragged._vmap import sizes
from jragged._vmap.batch import Batch, moved
from jragged._vmap.interpreter import interpret
from jragged._vmap.results import finish
from jragged._vmap.tracing import RowFunction
from jragged._vmap.values import Value


class Plan(NamedTuple):
    """All that is static about a call.

    Attributes:
        sources: For each mapped array, the source of its offsets, or None if it is dense.
        skips: Whether rows shorter than `min_length` are skipped rather than refused.
        pair_counts: For each result with two length axes, its number of items, if the offsets are concrete.
    """

    row: RowFunction
    sources: tuple[int | None, ...]
    min_length: int
    max_length: int | None
    skips: bool
    pair_counts: tuple[int | None, ...] = ()


def _require_length(lengths: Array, bad: Array, problem: str) -> Array | int:
    message = f"jragged.vmap: row {{0}} has {{1}} items, but {problem}"
    return checks.require(bad.any(), ValueError, message, bad, lengths, explain=checks.at_first)


def _checked_offsets(plan: Plan, ragged: Sequence[Ragged]) -> dict[str, Array]:
    offsets: dict[str, Array] = {}
    for name, x in zip(plan.row.symbols, ragged, strict=True):
        offsets[name] = same_offsets("vmap", offsets.get(name, x.offsets), x.offsets)
    zeros = []
    for lengths in map(jnp.diff, offsets.values()):
        if plan.min_length and not plan.skips:
            problem = f"min_length is {plan.min_length}. Pass fill_value= to skip such rows."
            zeros.append(_require_length(lengths, lengths < plan.min_length, problem))
        if plan.max_length is not None:
            problem = f"max_length is {plan.max_length}. Pass max_length={{1}} or more."
            zeros.append(_require_length(lengths, lengths > plan.max_length, problem))
    return {name: functools.reduce(jnp.add, zeros, own) for name, own in offsets.items()}


def _member(plan: Plan, ragged: Sequence[Ragged], dense: Sequence[Array], constants: Any, fills: Any) -> list[Any]:
    jaxpr, given = plan.row.trace.jaxpr, _checked_offsets(plan, ragged)
    lengths = {name: jnp.diff(own) for name, own in given.items()}
    capacities = {name: x.capacity for name, x in reversed(list(zip(plan.row.symbols, ragged, strict=True)))}
    kept, offsets = None, given
    if plan.skips:
        kept = functools.reduce(jnp.logical_and, [own >= plan.min_length for own in lengths.values()])
        if plan.min_length > 1 or len(given) > 1:
            offsets = {name: K.prefix(K.keep(kept, own)) for name, own in lengths.items()}
    batch = Batch(
        lengths,
        offsets,
        kept,
        nrows=ragged[0].nrows,
        capacities=tuple(capacities.items()),
        max_length=plan.max_length,
        axis_sizes=frozenset(map(str, sizes.axis_sizes(jaxpr))),
    )

    def operand(source: int | None, array: Array, shape: Any) -> Value:
        slots = batch.slots(None if source is None else shape[0])
        if source is not None:
            name = plan.row.symbols[source]
            if offsets is given:
                array = moved(lambda a: resize(a, slots.capacity), array)
            else:
                array = moved(lambda a: K.copy_ranges([a], given[name][:-1], slots.offsets, slots.capacity), array)
            array = array[:, None]
        return Value(slots.gated(array), shape, True, () if source is None else (0,))

    supplies: dict[int | None, Iterator[Array]] = {i: iter(x.values.values()) for i, x in enumerate(ragged)}
    supplies[None] = iter(dense)
    shapes = [variable.aval.shape for variable in jaxpr.invars[len(constants) :]]
    operands = [operand(s, next(supplies[s]), shape) for s, shape in zip(plan.sources, shapes, strict=True)]
    results = interpret(batch, jaxpr, [*(Value(array, array.shape) for array in constants), *operands])
    return [finish(batch, *parts) for parts in zip(results, fills, plan.pair_counts, strict=True)]


def run(ragged: Sequence[Ragged], dense: Sequence[Array], constants: Any, fills: Any, *, op: str, plan: Plan) -> Any:
    """The flat list of results.

    Args:
        ragged: For each source of offsets, a record whose fields are its mapped arrays in order.
        dense: The other mapped arrays.
        constants: What the function closes over.
        fills: For each result, its fill value or None.
        op: The name for errors.
        plan: The rest.
    """
    depth = max(map(stack_ndim, ragged))
    shared = jax.tree.map(lambda array: jnp.asarray(array)[(None,) * depth], (constants, fills))
    # The function was traced under the user's promotion settings. What the rules do is no concern of those.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return map_stack(op, functools.partial(_member, plan), ragged, dense, *shared)


run_eagerly = compiled(run)
run_traced = jax.jit(run, static_argnames=("op", "plan"), inline=True)
