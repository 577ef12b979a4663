"""Puts the operands of a call on one device."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, Sharding

from jragged._core import dtypes, sources

Device: TypeAlias = jax.Device | Sharding
T = TypeVar("T")

SCALARS = (bool, int, float, complex)
HOST_MEMORY = ("pinned_host", "unpinned_host")


def is_traced(tree: Any) -> bool:
    """Whether any leaf of `tree` is a tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


@contextlib.contextmanager
def outside_traces() -> Iterator[None]:
    """Compute on concrete arrays now, even while a caller is being traced."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.core.eval_context())
        if jax.sharding.get_abstract_mesh().manual_axes:
            stack.enter_context(jax.sharding.use_abstract_mesh(AbstractMesh((), ())))
        yield


def _describe(sharding: Sharding) -> str:
    return ", ".join(str(device) for device in sorted(sharding.device_set, key=operator.attrgetter("id")))


def _is_offloaded(leaf: Any) -> bool:
    """Whether `leaf` belongs to a device but is kept in the host's memory, where JAX cannot mix it with new arrays."""
    if isinstance(leaf, jax.core.Tracer):
        return getattr(jax.typeof(leaf), "memory_space", None) == jax.memory.Space.Host
    return isinstance(leaf, jax.Array) and leaf.sharding.memory_kind in HOST_MEMORY


def _in_device_memory(leaf: Any) -> Any:
    if isinstance(leaf, jax.core.Tracer):
        return jax.device_put(leaf, jax.memory.Space.Device)
    with outside_traces():
        return jax.device_put(leaf, leaf.sharding.with_memory_kind("device"))


def committed_sharding(op: str, leaves: Iterable[Any]) -> Sharding | None:
    """Where the committed arrays among `leaves` lie, or None if there are none."""
    found = None
    for leaf in leaves:
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
            if found is None:
                found = leaf.sharding.with_memory_kind("device") if _is_offloaded(leaf) else leaf.sharding
            elif leaf.sharding.device_set != found.device_set:
                raise ValueError(
                    f"jragged.{op}: one input is on {_describe(found)} and another on {_describe(leaf.sharding)}. "
                    "Move one with x.to_device(...) or jax.device_put."
                )
    return found


def require_device(op: str, device: Any) -> None:
    """Refuse a `device=` that is neither a device nor a sharding."""
    if not isinstance(device, (jax.Device, Sharding)):
        raise TypeError(f"jragged.{op}: device must be one of jax.devices() or a sharding, but is {device!r}.")


def require_whole_rows(op: str, device: Device, stack_ndim: int, *, has_items: bool = False) -> None:
    """Refuse a sharding that splits the axis after the `stack_ndim` leading ones.

    Only the sharding of one leaf, which `has_items`, may split later axes. One for a whole `Ragged` has to fit its
    offsets too.
    """
    if not isinstance(device, NamedSharding) or device.mesh.size == 1:
        return
    slots, *items = tuple(device.spec)[stack_ndim:] or (None,)
    if slots:
        raise ValueError(
            f"jragged.{op}: the sharding {device.spec} would cut through rows. "
            "Use jragged.shard(x, sharding), which gives each device whole rows."
        )
    if any(items) and not has_items:
        raise ValueError(
            f"jragged.{op}: the sharding {device.spec} splits an item axis, which the offsets do not have. "
            "Give it to the values alone, as in x.with_values(jax.device_put(x.values, sharding))."
        )


def _put(op: str, leaf: Any, target: Device | None) -> Any:
    if sources.is_foreign(type(leaf)):
        leaf = sources.as_array(op, leaf)
    elif _is_offloaded(leaf) and not isinstance(target, Sharding):
        leaf = _in_device_memory(leaf)
    if isinstance(leaf, (np.ndarray, np.generic)):
        leaf = dtypes.private_copy(op, np.asarray(leaf))
    elif not isinstance(leaf, (jax.Array, *SCALARS)):
        raise TypeError(f"jragged.{op}: expected an array or a number, but got {type(leaf).__name__}.")
    elif target is None:
        return leaf
    if isinstance(leaf, jax.core.Tracer):
        return jax.device_put(leaf, target)
    with outside_traces():
        return jax.device_put(leaf, target)


def place(op: str, tree: T, device: Device | None = None) -> T:
    """`tree` with every leaf on `device`, or else beside its committed leaves and in device memory.

    Host arrays are copied, so a later write to them changes nothing. Python scalars stay as they are unless there is
    a place to put them.
    """
    leaves, structure = jax.tree.flatten(tree)
    placed: dict[int, Any] = {}
    if device is not None:
        require_device(op, device)
    elif (found := committed_sharding(op, leaves)) is not None and not is_traced(leaves):
        placed = {id(leaf): _put(op, leaf, None) for leaf in leaves if getattr(leaf, "committed", False)}
        device = found
        if isinstance(found, NamedSharding):
            device = NamedSharding(found.mesh, PartitionSpec())
        elif len(found.device_set) > 1:
            device = None
    for leaf in leaves:
        # Leaves that were one object stay one: shared offsets need no check.
        if id(leaf) not in placed:
            placed[id(leaf)] = _put(op, leaf, device)
    if all(placed[id(leaf)] is leaf for leaf in leaves):
        return tree  # Rebuilding a `Ragged` would lose what is known about it.
    return jax.tree.unflatten(structure, [placed[id(leaf)] for leaf in leaves])


def gathered(leaf: Any) -> Any:
    """`leaf`, whole in every process. In a job of several, each must call this."""
    if not isinstance(leaf, jax.Array) or is_traced(leaf) or leaf.is_fully_addressable:
        return leaf
    return jax.device_put(leaf, leaf.sharding.update(spec=PartitionSpec()))  # type: ignore[attr-defined]
