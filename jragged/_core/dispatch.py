"""Runs an op as one compiled program when it is called eagerly."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import jax
from jax.tree_util import tree_flatten

from jragged._core import checks, placement

P = ParamSpec("P")
R = TypeVar("R")

# The types of concrete JAX arrays met so far: a set lookup is ten times faster than isinstance(x, jax.Array).
_ARRAY_TYPES: set[type] = set()
# JAX compares shardings in Python, so each that is met gets a number, its place, which only equal ones share.
_PLACES: dict[int, int] = {}  # By id.
_held: list[Any] = []  # So that those ids are not used again.
_numbers: dict[Any, int] = {}
_next_number = itertools.count(1).__next__


class _Tracing(threading.local):
    function: Callable[..., Any] | None = None  # The one whose eager program this thread is tracing.


_tracing = _Tracing()


def is_whole_program(op: Any) -> bool:
    """Whether the `compiled` function `op` is being traced for an eager call, which nothing can differentiate."""
    return _tracing.function is op.__wrapped__


class Pair:
    """The pytree of two leaves that most operands and results are. An eager call takes it apart by hand, since on a
    small array `jax.tree` would cost as much as the op. The layer that defines it fills this in."""

    kind: type
    split: Callable[[Any], tuple[Any, Any]]
    join: Callable[[Any, Any], Any]  # From the second leaf and the first.


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class _Recipe:
    """How to build an op's result from the arrays that its program took and gave."""

    build: Callable[[list[Any]], Any]  # From inputs + outputs.
    forwarded: tuple[int, ...]
    has_checks: bool

    def __repr__(self) -> str:
        return "recipe"  # It names the program's results, and an address there would defeat JAX's disk cache.


def _builder(structure: Any, sources: list[int]) -> Callable[[list[Any]], Any]:
    if jax.tree_util.treedef_is_leaf(structure) and sources:
        return operator.itemgetter(*sources)
    if structure == jax.tree.structure(Pair.join(0, 0)):
        join, (first, second) = Pair.join, sources
        return lambda pool: join(pool[second], pool[first])
    return lambda pool: structure.unflatten(map(pool.__getitem__, sources))


@functools.lru_cache(maxsize=4096)
def _program(function: Callable[..., Any], structure: Any, aliases: Any, static: Any) -> Callable[..., Any]:
    def program(*inputs: Any) -> dict[_Recipe, list[Any]]:
        # jit forgets which arrays were one object, going in and coming out. Offsets that are need no check, and
        # values that pass through need no copy.
        leaves = inputs if aliases is None else [inputs[i] for i in aliases]
        before, outer, _tracing.function = checks.count.traced, _tracing.function, function
        try:
            results, out = tree_flatten(function(*structure.unflatten(leaves), **dict(static)))
        finally:
            _tracing.function = outer
        known = {id(leaf): i for i, leaf in enumerate(inputs) if getattr(leaf, "ndim", 0)}
        fresh = list({id(leaf): leaf for leaf in results if id(leaf) not in known}.values())
        known.update({id(leaf): len(inputs) + i for i, leaf in enumerate(fresh)})
        sources = [known[id(leaf)] for leaf in results]
        forwarded = tuple(i for i in sources if i < len(inputs))
        # A key is the one static part of a result that jit hands back without calling into Python.
        return {_Recipe(_builder(out, sources), forwarded, checks.count.traced != before): fresh}

    program.__name__ = function.__name__.lstrip("_")
    # Without keep_unused, jit would put the results of empty input on the default device.
    return jax.jit(program, keep_unused=True)


def _place_of(sharding: Any) -> int:
    if (place := _PLACES.get(id(sharding))) is None:
        if len(_held) > 1024:
            for cache in (_PLACES, _numbers, _held):
                cache.clear()
        _held.append(sharding)
        place = _PLACES[id(sharding)] = _numbers.setdefault(sharding, _next_number())
    return place


def _may_transfer() -> bool:
    return jax.config.jax_transfer_guard_host_to_device in (None, "allow")  # type: ignore[attr-defined]


def _aliases(leaves: list[Any]) -> tuple[int, ...] | None:
    """For each leaf, the position of the first that is the same object."""
    ids = [*map(id, leaves)]
    return (*map(ids.index, ids),) if len(ids) > 2 else None


def _run(program: Callable[..., Any], leaves: list[Any], place: int | None) -> Any:
    """`place` is that of all the arrays among `leaves`, if they are known to share one."""
    try:
        [(recipe, fresh)] = program(*leaves).items()
        if fresh and type(fresh[0]) not in _ARRAY_TYPES and isinstance(fresh[0], jax.core.Tracer):
            # Concrete inputs give concrete results even inside a trace, so that sizes can still be read.
            with placement.outside_traces():
                [(recipe, fresh)] = program(*leaves).items()
        if recipe.has_checks:
            for leaf in fresh:
                leaf.block_until_ready()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        original = checks.original_error(error)
        if original is None:
            raise
        raise original from None
    pool = leaves + fresh
    if recipe.forwarded and fresh and (place is None or _PLACES.get(id(fresh[0].sharding)) != place):
        target = fresh[0].sharding
        for i in recipe.forwarded:
            if _place_of(pool[i].sharding) != _place_of(target) and not pool[i].committed:
                with placement.outside_traces():
                    pool[i] = jax.device_put(pool[i], target)
    return recipe.build(pool)


def compiled(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function whose positional arguments are pytrees of arrays and whose keyword arguments are static.

    On tracers it runs as written. Otherwise it runs as one program on its operands' device, and a failed check is
    raised as the exception that it names. Errors name the keyword argument `op`, or else the function.
    """
    name = function.__name__.lstrip("_")
    programs: dict[Any, Callable[..., Any]] = {}

    def in_general(operands: tuple[Any, ...], static: dict[str, Any]) -> Any:
        leaves, structure = tree_flatten(operands)
        arrays = [leaf for leaf in leaves if type(leaf) not in placement.SCALARS]
        if any(type(leaf) not in _ARRAY_TYPES for leaf in arrays) or len({_place_of(a.sharding) for a in arrays}) > 1:
            leaves = placement.place(static.get("op", name), leaves)
            if placement.is_traced(leaves):
                return cast(Any, function)(*jax.tree.unflatten(structure, leaves), **static)
            _ARRAY_TYPES.update(type(leaf) for leaf in leaves if isinstance(leaf, jax.Array))
        program = _program(function, structure, _aliases(leaves), tuple(static.items()))
        if _may_transfer():
            return _run(program, leaves, None)
        # The caller passed these Python scalars on purpose, and device_put would cost more than the op.
        with jax.transfer_guard_host_to_device("allow"):
            return _run(program, leaves, None)

    @functools.wraps(function)
    def call(*operands: Any, **static: Any) -> Any:
        # The usual eager call: arrays and pairs of them in one place, and Python scalars.
        leaves: list[Any] = []
        for operand in operands:
            if type(operand) is Pair.kind:
                leaves += Pair.split(operand)
            elif operand is not None:
                leaves.append(operand)
        place, arrays = None, 0
        for leaf in leaves:
            if type(leaf) in _ARRAY_TYPES:
                own, arrays = _PLACES.get(id(leaf.sharding)), arrays + 1
                if own is not None and own == (place := place or own):
                    continue
            elif type(leaf) in placement.SCALARS and _may_transfer():
                continue
            return in_general(operands, static)
        key = (*map(type, operands), *static, *static.values(), _aliases(leaves) if arrays > 2 else None)
        program = programs.get(key)
        if program is None:
            if len(programs) > 512:
                programs.clear()
            structure = jax.tree.structure(operands)
            program = programs[key] = _program(function, structure, key[-1], tuple(static.items()))
        return _run(program, leaves, place)

    return cast(Callable[P, R], call)
