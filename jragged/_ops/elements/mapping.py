"""A user's function of one element, mapped over all of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jragged import _kernels as K
from jragged._array import is_ragged, levels, slot_count, stack_ndim
from jragged._array.structure import require_alike
from jragged._dispatch import dataflow
from jragged._dispatch.broadcast import nest, share_rows, spread_like
from jragged._dispatch.closures import eval_guarded, fill_spares, run_once
from jragged._dispatch.dataflow import Randomness
from jragged._dispatch.stacks import map_stack
from jragged._dispatch.state import Layers, Mapper, State, require_shared
from jragged._ops.arguments import as_operand

_OP = "map_elements"
_ADVICE = "For batch statistics, call the layer through jragged.map_flat. Otherwise return the value from f."


def _on_one_element(
    function: Callable[..., tuple[Any, State]], randomness: Randomness, count: Array, number: Array, *items: Any
) -> tuple[Any, State]:
    """`function(number, *items)`, once its jaxpr has been searched for what the elements share."""
    operands = jax.tree.leaves((number, items))
    is_own = [True] * len(operands)
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(number, *items)
    structure = jax.tree.structure(shapes)
    if shapes[1] or dataflow.has_draws(traced):
        found = dataflow.dependence(traced, is_own)
        require_shared(_OP, "element", jax.tree.unflatten(structure, found.is_own)[1], _ADVICE)
        if found.shared_draws and randomness == "error":
            raise dataflow.shared_draw_error(_OP, "element", found.shared_draws[0])
        if found.shared_draws and randomness == "different":
            redrawn = functools.partial(dataflow.with_own_draws, _OP, traced)
            traced = jax.make_jaxpr(lambda *xs: redrawn(xs, is_own, xs[0]))(*operands)
    return jax.tree.unflatten(structure, eval_guarded(traced, count, operands))


def map_elements(f: Callable[..., Any], xs: Sequence[Any], layers: Layers, randomness: Randomness) -> tuple[Any, State]:
    """The results of `f` for each element, and the new state of its `layers`."""
    arrays = {i: as_operand(_OP, x) for i, x in enumerate(xs) if not layers.stands_for_a_layer(x)}
    given = list(arrays.values())
    rank = max((len(levels(x)) for x in given if is_ragged(x)), default=0)
    deepest = [i for i, x in enumerate(given) if is_ragged(x) and len(levels(x)) == rank]
    require_alike(_OP, f, [given[i] for i in deepest] or given)
    depth = max(stack_ndim(x) for x in given if is_ragged(x))
    stack_axes = dataflow.names_of_stack_axes(depth)

    def function(number: Array, *items: Any) -> tuple[Any, State]:
        supply = iter(items)
        args = tuple(next(supply) if i in arrays else x for i, x in enumerate(xs))
        return layers.call(f, args, {}, Mapper(number, example_size=int))

    def member(*xs: Any) -> tuple[Any, State]:
        offsets, buffers = share_rows(_OP, [spread_like(_OP, xs[deepest[0]], x, rank, "an operand") for x in xs], rank)
        count = offsets[-1][-1]
        capacity = slot_count(buffers[0])
        numbers = dataflow.numbers(capacity, stack_axes)
        buffers = jax.tree.map(lambda buffer: fill_spares(buffer, count), buffers)
        mapped = jax.vmap(functools.partial(_on_one_element, function, randomness, count), out_axes=(0, None))
        tree, state = mapped(numbers, *buffers)
        tree = jax.tree.map(lambda values: K.keep_live(values, count), tree)
        results = jax.tree.map(lambda values: nest(offsets, values), tree, is_leaf=lambda node: isinstance(node, dict))
        return results, state

    def on_stack(*xs: Any) -> tuple[Any, State]:
        results, state = map_stack(_OP, member, *xs, axis_names=stack_axes)
        return results, jax.tree.map(lambda value: value[(0,) * depth], state)

    return run_once(_OP, on_stack, *given)
