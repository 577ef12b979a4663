"""Runs an op whose operands are on a mesh with Explicit axes.

The op is traced once. Its jaxpr runs with those axes made Auto, and its results get the shardings that follow from the
operands'. So no op needs to know about meshes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jragged._array.ragged import is_ragged, stack_ndim
from jragged._checks import checks
from jragged._core import meshes
from jragged._core.jax_internals import retyping
from jragged._dispatch import result_specs
from jragged._dispatch.result_specs import FREE, Entries, Entry

R = TypeVar("R")


def _entries(array: Array) -> Entries:
    aval = jax.typeof(array)
    spec = [*aval.sharding.spec, *[None] * aval.ndim][: aval.ndim]
    return tuple((entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in spec)


def _moved(arrays: Sequence[Any], mesh: AbstractMesh) -> list[Any]:
    """Those of `arrays` that are on an Explicit mesh, with the type of an unsharded array of `mesh`."""
    whole = NamedSharding(mesh, PartitionSpec())
    distinct = {id(array): array for array in arrays if meshes.is_explicit(array)}
    moved = {key: jax.reshard(array, whole) for key, array in distinct.items()}
    return [moved.get(id(array), array) for array in arrays]


def _rows_whole(tree: Any, found: dict[int, Entries], stack: Entries | None = None) -> Iterator[tuple[int, Entries]]:
    """Corrections for the leaves of each `Ragged`, which all have one sharding of the stack's axes, and whole rows."""
    for x in jax.tree.leaves(tree, is_leaf=is_ragged):
        if is_ragged(x):
            own = found.get(id(x._offsets), ((),) * x._offsets.ndim)[:-1] if stack is None else stack
            yield id(x._offsets), (*own, ())
            yield from _rows_whole(x._values, found, own)
        elif stack is not None and id(x) in found:
            yield id(x), (*stack, (), *found[id(x)][len(stack) + 1 :])


def _like_operands(entries: Entries, shape: Sequence[int], operands: Any) -> Entries:
    """`entries`, with each free axis sharded like the same axis of a stack, or of the items, among the operands."""
    hints: dict[int, Entry] = {}
    for x in filter(is_ragged, jax.tree.leaves(operands, is_leaf=is_ragged)):
        depth = stack_ndim(x)
        for leaf in filter(meshes.is_explicit, jax.tree.leaves(x)):
            own = _entries(leaf)
            if tuple(shape[:depth]) == leaf.shape[:depth]:
                hints = {axis: own[axis] for axis in range(depth) if own[axis]} | hints
            for back in range(1, min(leaf.ndim - depth, len(shape) + 1)):
                if shape[-back] == leaf.shape[-back] and own[-back]:
                    hints.setdefault(len(shape) - back, own[-back])
    used = {name for entry in entries if entry is not FREE for name in entry}
    hints = {axis: hint for axis, hint in hints.items() if hint is not FREE and used.isdisjoint(hint)}
    return tuple(hints.get(axis, ()) if entry is FREE else entry for axis, entry in enumerate(entries))


def _sharding(mesh: AbstractMesh, entries: Entries, shape: Sequence[int]) -> NamedSharding:
    spec = []
    for entry, size in zip(result_specs.without_repeats(entries), shape, strict=True):
        names = () if entry is FREE else entry
        divides = size % math.prod(mesh.shape[name] for name in names) == 0
        spec.append(names if names and divides else None)
    return NamedSharding(mesh, PartitionSpec(*spec))


def _run(function: Callable[..., R], mesh: AbstractMesh, traced_on: AbstractMesh, *operands: Any) -> R:
    leaves, structure = jax.tree.flatten(operands)
    returned = []

    def body() -> list[Array]:
        with jax.sharding.use_abstract_mesh(traced_on):
            returned.append(function(*jax.tree.unflatten(structure, _moved(leaves, traced_on))))
        return [*{id(x): x for x in jax.tree.leaves(returned) if isinstance(x, jax.core.Tracer)}.values()]

    traced = jax.make_jaxpr(body)()
    [result] = returned
    outputs = {id(x): x for x in jax.tree.leaves(result) if isinstance(x, jax.core.Tracer)}
    jaxpr = traced.jaxpr.replace(constvars=[], invars=[*traced.jaxpr.constvars, *traced.jaxpr.invars])
    jaxpr = retyping.with_auto_types(jaxpr)

    followed = result_specs.follow(jaxpr, [_entries(constant) for constant in traced.consts])
    found = {
        key: _like_operands(entries, x.shape, operands)
        for (key, x), entries in zip(outputs.items(), followed, strict=True)
    }
    found.update([*_rows_whole(result, found)])

    with jax.sharding.use_abstract_mesh(meshes.auto_mesh(mesh)):
        inputs = _moved(traced.consts, meshes.auto_mesh(mesh))
        arrays = jax.core.eval_jaxpr(jaxpr, [], *inputs)
    # An operand that passes through stays the same object, since offsets that are one array need no check.
    typed = {id(new): old for new, old in zip(inputs, traced.consts, strict=True)}
    final = {}
    with jax.sharding.use_abstract_mesh(mesh):
        for key, array in zip(outputs, arrays, strict=True):
            sharding = _sharding(mesh, found[key], outputs[key].shape)
            array = typed.get(id(array), array)
            is_typed = jax.typeof(array).sharding == sharding
            final[key] = array if is_typed else jax.reshard(array, sharding)
    return jax.tree.map(lambda leaf: final.get(id(leaf), leaf), result)


def with_auto_axes(function: Callable[..., R], *, has_closure: bool = False) -> Callable[..., R]:
    """`function(*operands, **static)`, for operands on any mesh or none.

    Args:
        function: It takes pytrees of arrays, and static keyword arguments.
        has_closure: Whether it may close over arrays, as a user's function does. Those have Explicit axes, so it is
            traced with such axes too, on operands whose types say that they are not sharded.
    """

    @functools.wraps(function)
    def call(*operands: Any, **static: Any) -> R:
        mesh = meshes.explicit_mesh(jax.tree.leaves(operands))
        if mesh is None:
            return function(*operands, **static)
        traced_on = mesh if has_closure else meshes.auto_mesh(mesh)

        def transform(inner: Callable[..., Any]) -> Callable[..., Any]:
            return functools.partial(_run, inner, mesh, traced_on)

        return checks.across(transform, functools.partial(function, **static))(*operands)

    return call
