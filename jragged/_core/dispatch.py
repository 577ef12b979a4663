"""Runs an op as one compiled program when it is called eagerly."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import jax
from jax.tree_util import tree_flatten

from jragged._core import checks, placement

P = ParamSpec("P")
R = TypeVar("R")

# The types of concrete JAX arrays met so far: a set lookup is ten times faster than isinstance(x, jax.Array).
_ARRAY_TYPES: set[type] = set()
_EQUAL: dict[tuple[int, int], Any] = {}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Recipe:
    """How to build an op's result from the arrays that its program took and gave."""

    structure: Any
    sources: tuple[int, ...]  # For each leaf, a position in inputs + outputs.
    forwarded: tuple[int, ...]
    has_checks: bool


@functools.lru_cache(maxsize=4096)
def _program(function: Callable[..., Any], structure: Any, aliases: Any, static: Any) -> Callable[..., Any]:
    def program(*inputs: Any) -> tuple[list[Any], _Recipe]:
        # jit forgets which arrays were one object, going in and coming out. Offsets that are need no check, and
        # values that pass through need no copy.
        leaves = inputs if aliases is None else [inputs[i] for i in aliases]
        before = checks.count.traced
        results, out = tree_flatten(function(*structure.unflatten(leaves), **dict(static)))
        known = {id(leaf): i for i, leaf in enumerate(inputs) if getattr(leaf, "ndim", 0)}
        fresh = list({id(leaf): leaf for leaf in results if id(leaf) not in known}.values())
        known.update({id(leaf): len(inputs) + i for i, leaf in enumerate(fresh)})
        sources = tuple(known[id(leaf)] for leaf in results)
        forwarded = tuple(i for i in sources if i < len(inputs))
        return fresh, _Recipe(out, sources, forwarded, checks.count.traced != before)

    program.__name__ = function.__name__.lstrip("_")
    # Without keep_unused, jit would put the results of empty input on the default device.
    return jax.jit(program, keep_unused=True)


def _is_same(a: Any, b: Any) -> bool:
    """Whether two shardings are equal. JAX compares them in Python, so answers are remembered by identity."""
    if a is b or (id(a), id(b)) in _EQUAL:
        return True
    if a != b:
        return False
    if len(_EQUAL) > 1024:
        _EQUAL.clear()
    _EQUAL[id(a), id(b)] = a, b  # Holding them keeps their ids from being used again.
    return True


def _run(program: Callable[..., Any], leaves: list[Any]) -> Any:
    try:
        fresh, recipe = program(*leaves)
        if fresh and type(fresh[0]) not in _ARRAY_TYPES and isinstance(fresh[0], jax.core.Tracer):
            # Concrete inputs give concrete results even inside a trace, so that sizes can still be read.
            with placement.outside_traces():
                fresh, recipe = program(*leaves)
        if recipe.has_checks:
            for leaf in fresh:
                leaf.block_until_ready()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        original = checks.original_error(error)
        if original is None:
            raise
        raise original from None
    pool = leaves + fresh
    for i in recipe.forwarded:
        if fresh and not _is_same(pool[i].sharding, fresh[0].sharding) and not pool[i].committed:
            with placement.outside_traces():
                pool[i] = jax.device_put(pool[i], fresh[0].sharding)
    return recipe.structure.unflatten([pool[i] for i in recipe.sources])


def _are_together(leaves: Sequence[Any]) -> bool:
    """Whether `leaves` are concrete arrays in one place, and perhaps Python scalars."""
    sharding = None
    for leaf in leaves:
        if type(leaf) in _ARRAY_TYPES:
            if sharding is None:
                sharding = leaf.sharding
            elif not _is_same(leaf.sharding, sharding):
                return False
        elif type(leaf) not in placement.SCALARS:
            return False
    return True


def compiled(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function whose positional arguments are pytrees of arrays and whose keyword arguments are static.

    On tracers it runs as written. Otherwise it runs as one program on its operands' device, and a failed check is
    raised as the exception that it names. Errors name the keyword argument `op`, or else the function.
    """
    name = function.__name__.lstrip("_")

    @functools.wraps(function)
    def call(*operands: Any, **static: Any) -> Any:
        leaves, structure = tree_flatten(operands)
        if not _are_together(leaves):
            leaves = placement.place(static.get("op", name), leaves)
            if placement.is_traced(leaves):
                return cast(Any, function)(*jax.tree.unflatten(structure, leaves), **static)
            _ARRAY_TYPES.update(type(leaf) for leaf in leaves if isinstance(leaf, jax.Array))
        aliases = None
        if len(leaves) > 2:
            ids = [id(leaf) for leaf in leaves]
            aliases = tuple(map(ids.index, ids))
        program = _program(function, structure, aliases, tuple(static.items()))
        if jax.config.jax_transfer_guard_host_to_device in (None, "allow"):  # type: ignore[attr-defined]
            return _run(program, leaves)
        # The caller passed these Python scalars on purpose, and device_put would cost more than the op.
        with jax.transfer_guard_host_to_device("allow"):
            return _run(program, leaves)

    return cast(Callable[P, R], call)
