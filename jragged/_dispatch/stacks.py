"""Runs a function that is written for one member of a stack on all of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged._array.ragged import Ragged, is_ragged, stack_ndim
from jragged._array.structure import member_axis, require_ragged
from jragged._checks import checks
from jragged._dispatch.compiling import compiled
from jragged._dispatch.on_mesh import with_auto_axes


@compiled
def lengths(x: Ragged) -> Array:
    """The length of each row."""
    return jnp.diff(x.offsets, axis=stack_ndim(x))


def map_stack(op: str, function: Callable[..., Any], *operands: Any, axis_names: Sequence[Hashable] = ()) -> Any:
    """`function` on each member of the stacks among `operands`, which are pytrees.

    A `Ragged` with fewer stack axes, and a scalar, is shared. Other arrays begin with all the stack axes, each of the
    stack's size or of size 1. `axis_names` names the stack axes for collectives, outermost first.
    """
    return with_auto_axes(functools.partial(_map_stack, op, function, axis_names), has_closure=True)(*operands)


def _map_stack(op: str, function: Callable[..., Any], axis_names: Sequence[Hashable], *operands: Any) -> Any:
    leaves, tree = jax.tree.flatten(operands, is_leaf=is_ragged)
    deepest = max(filter(is_ragged, leaves), key=stack_ndim, default=None)
    if deepest is None or (depth := stack_ndim(deepest)) == 0:
        return function(*operands)
    size = len(deepest)
    axes: list[int | None] = []
    for i, leaf in enumerate(leaves):
        mapped = stack_ndim(leaf) == depth if is_ragged(leaf) else jnp.ndim(leaf) > 0
        if mapped and not is_ragged(leaf) and len(leaf) == 1:
            leaves[i], mapped = lax.squeeze(leaf, [0]), False
        if mapped and len(leaf) != size:
            raise ValueError(
                f"jragged.{op}: a stack has shape {deepest.shape}, but an operand has shape {leaf.shape}. "
                "Give it the same leading axes."
            )
        axes.append(0 if mapped else None)

    def member(*leaves: Any) -> Any:
        return _map_stack(op, function, axis_names[1:], *jax.tree.unflatten(tree, leaves))

    name = axis_names[0] if axis_names else None
    return checks.across(functools.partial(jax.vmap, in_axes=axes, axis_name=name), member)(*leaves)


def rowwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """`compiled`, for a function written for one member of a stack whose first operand is a `Ragged`.

    It takes the keyword argument `op`, and gets `axis` as the member counts it.
    """

    @compiled
    @functools.wraps(function)
    def mapped(x: Ragged, *others: Any, **static: Any) -> Any:
        if "axis" in static:
            static["axis"] = member_axis(static["op"], x, static["axis"])
        return map_stack(static["op"], functools.partial(function, **static), x, *others)

    def call(x: Any, *others: Any, **static: Any) -> Any:
        return mapped(require_ragged(static["op"], x), *others, **static)

    return call
