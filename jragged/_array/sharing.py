"""Gives each eager result arrays of its own, so that donating it harms no other array.

Donation deletes a `jax.Array`, and refuses one that it meets twice. So where an op would hand an operand's array on, as
`x * 2` does with the offsets, the result gets a *twin*: another `jax.Array` with the same contents. On a CPU a twin is
a view, which costs the same at any size; XLA never writes to memory that has a view. Elsewhere it is a copy.

Twins remember their origin. Offsets of one origin are equal, so ops need not compare them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jragged._array.ragged import is_ragged, wrap
from jragged._core import jax_internals, placement
from jragged._core.identities import IdentityMap

P = ParamSpec("P")
R = TypeVar("R")


class _Twin(NamedTuple):
    """What is known about an array that has twins.

    Attributes:
        origin: An object that only its twins have too.
        memory: What it is a view of. Its own twins view that too, so that a long run builds no chain of views.
    """

    origin: object
    memory: np.ndarray | None = None


_twins = IdentityMap[_Twin]()


def origin(leaf: object) -> object:
    """One and the same object for `leaf` and all its twins."""
    twin = _twins.get(leaf)
    return leaf if twin is None else twin.origin


def is_on_cpu(array: Array) -> bool:
    """Whether the concrete `array` lies on a CPU, or on several."""
    device: Any = next(iter(array.sharding.device_set))
    return device.platform == "cpu"


def can_view(array: Array) -> bool:
    """Whether a twin of `array` needs no copy."""
    return array.sharding.num_devices == 1 and is_on_cpu(array) and isinstance(array.dtype, np.dtype)


def _known(array: Array) -> _Twin:
    known = _twins.get(array)
    if known is None:
        known = _Twin(object())
        _twins.set(array, known)
    return known


def note_copy(copy: Array, array: Array) -> None:
    """Make `copy`, which a program has made of `array`, a twin of it."""
    _twins.set(copy, _Twin(_known(array).origin))


def twin(array: Array) -> Array:
    """A new array with the contents, type and place of the concrete `array`."""
    if not can_view(array):
        with placement.outside_traces():
            copy = jnp.copy(array)
        note_copy(copy, array)
        return copy
    known = _known(array)
    if known.memory is None:
        known = _Twin(known.origin, np.asarray(array))
    with jax.transfer_guard_host_to_device("allow"):  # Nothing is transferred, but JAX cannot know.
        view = jax_internals.on_device(known.memory, array.weak_type, array.sharding, array.committed)
    _twins.set(view, known)
    return view


def bare_arrays(tree: Any) -> set[int]:
    """The ids of the leaves of `tree` that are in no `Ragged`."""
    return {id(leaf) for leaf in jax.tree.leaves(tree, is_leaf=is_ragged) if not is_ragged(leaf)}


def apart(results: R, operands: Any, *, never_copied: Collection[int] = ()) -> R:
    """`results` with a twin for each array that is among `operands`, or that comes twice. Under a trace, it is as is.

    The arrays whose ids are `never_copied` get a twin only if that is a view.
    """
    if placement.is_traced(results):
        return results
    seen = {id(leaf) for leaf in jax.tree.leaves(operands)}

    def one(part: Any) -> Any:
        if is_ragged(part):
            return wrap(jax.tree.map(one, part._values, is_leaf=is_ragged), one(part._offsets), part._known)
        if id(part) in seen and isinstance(part, Array) and (id(part) not in never_copied or can_view(part)):
            return twin(part)
        seen.add(id(part))
        return part

    return jax.tree.map(one, results, is_leaf=is_ragged)


def unshared(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate an op that may hand on its operands' arrays without going through `compiled`.

    As in `compiled`, an operand that is a plain array is never copied, since the builders promise to share it.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        results = function(*args, **kwargs)
        operands = [operand for operand in (*args, *kwargs.values()) if not isinstance(operand, list)]  # Never shared.
        return apart(results, operands, never_copied=bare_arrays(operands))

    return call


def placed_apart(placed: R, original: Any, *, copies_values: bool = True) -> R:
    """`placed`, which is `original` after `jax.device_put`. On a device that has an array already, that shares it."""
    leaves = jax.tree.leaves(placed)
    if placement.is_traced(leaves):
        return placed
    arrays = [leaf for leaf in jax.tree.leaves(original) if isinstance(leaf, Array)]
    devices = {device for array in arrays for device in array.sharding.device_set}
    stayed = [leaf for leaf in leaves if isinstance(leaf, Array) and not devices.isdisjoint(leaf.sharding.device_set)]
    named = jax.tree.leaves_with_path(placed)
    values = [id(leaf) for path, leaf in named if path[-1] != jax.tree_util.GetAttrKey("offsets")]
    return apart(placed, stayed, never_copied=() if copies_values else values)
