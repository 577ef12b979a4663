"""Runs an op that is called eagerly: as one compiled program, or on a CPU, without one until that would pay."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import jax
from jax.tree_util import GetAttrKey, tree_flatten

from jragged._array import sharing
from jragged._array.validity import mark_valid, require_valid
from jragged._checks import checks, deferred, failures
from jragged._checks.discharging import collect
from jragged._core import placement
from jragged._core.options import use_checks
from jragged._dispatch import eager
from jragged._dispatch.on_mesh import with_auto_axes
from jragged._dispatch.poisoning import guarded

P = ParamSpec("P")
R = TypeVar("R")

# An op is compiled for some shapes once the host has spent about as long on them as compiling takes. Both are counted
# in the time that the host takes for one element.
_CALL, _COMPILING = 2**18, 2**25

# From this many elements on, allocating a result may fail, and waiting for it costs little beside computing it.
_LARGE = 2**22

# A compiled program copies up to this many offsets in less time than it takes to make a view of them.
_FEW_OFFSETS = 2**14


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class _ResultLayout:
    """How to build an op's result from the arrays that its program took and gave.

    Attributes:
        structure: The structure of the result.
        sources: For each of its leaves, a position in the program's inputs followed by its outputs.
        forwarded: Those positions that are inputs.
        copies: Pairs of positions: an output, and the array that it is a copy of.
        has_checks: Whether the program's last output is the record of a failure.
    """

    structure: Any
    sources: tuple[int, ...]
    forwarded: tuple[int, ...]
    copies: tuple[tuple[int, int], ...]
    has_checks: bool

    def __repr__(self) -> str:
        return "recipe"  # It names the program's results, and an address there would defeat JAX's disk cache.


def aliases(leaves: list[Any]) -> tuple[int, ...]:
    """For each leaf, the position of the first that is the same object, or a twin of it.

    `jit` forgets which of its arguments were one array. It matters here, because offsets that are need no check.
    """
    ids = [id(sharing.origin(leaf)) for leaf in leaves]
    return (*map(ids.index, ids),)


@dataclasses.dataclass(frozen=True)
class _Op:
    """A function, and how to make its operands from flat inputs."""

    function: Callable[..., Any]
    structure: Any
    firsts: tuple[int, ...]

    def result(self, static: Any, *inputs: Any) -> Any:
        with checks.new_scope():
            return self.function(*self.structure.unflatten(inputs[i] for i in self.firsts), **dict(static))

    def __call__(self, static: Any, inputs: Sequence[Any]) -> tuple[_ResultLayout, list[Any]]:
        return _taken_apart(self.result(static, *inputs), inputs)


def _taken_apart(
    result: Any, inputs: Sequence[Any], record: Any = None, most_copied: int = 0
) -> tuple[_ResultLayout, list[Any]]:
    """The outputs of a program that gives `result`.

    A program would copy an input that passes through, and an array that appears twice. So those are left out, and get
    twins afterwards. The exception is offsets of at most `most_copied` entries.
    """
    named, structure = jax.tree.flatten_with_path(result)
    positions = {id(leaf): i for i, leaf in enumerate(inputs) if getattr(leaf, "ndim", 0)}
    outputs: list[Any] = []
    sources = []
    copies = []
    for path, leaf in named:
        position = len(inputs) + len(outputs)
        first = positions.setdefault(id(leaf), position)
        if first == position:
            outputs.append(leaf)
        elif most_copied and path[-1:] == (GetAttrKey("offsets"),) and leaf.size <= most_copied:
            outputs.append(leaf)
            copies.append((position, first))
        else:
            position = first
        sources.append(position)
    recipe = _ResultLayout(
        structure=structure,
        sources=tuple(sources),
        forwarded=tuple(i for i in sources if i < len(inputs)),
        copies=tuple(copies),
        has_checks=record is not None,
    )
    return recipe, [*outputs, record] if recipe.has_checks else outputs


class _Program:
    """An op with its static arguments, for inputs of certain shapes."""

    def __init__(self, op: _Op, static: Any, shapes: tuple[tuple[int, ...], ...]) -> None:
        self._op, self._static = op, static
        elements = sum(map(math.prod, shapes)) + sum(eager.sizes_in(static))
        self._host_calls_left = _COMPILING // (_CALL + elements)

    @functools.cached_property
    def _jitted(self) -> Any:
        op, static = self._op, eager.plain(self._static)

        def program(*inputs: Any) -> dict[_ResultLayout, list[Any]]:
            # The host reads the record, so an eager call raises on every platform.
            result, record, _ = collect(functools.partial(op.result, static), *inputs)
            # The recipe is a key, the one static part of a result that `jit` hands back without calling Python.
            return dict([_taken_apart(result, inputs, record, most_copied=_FEW_OFFSETS)])

        program.__name__ = op.function.__name__.lstrip("_")
        # Without keep_unused, jit would put the results of empty input on the default device.
        return jax.jit(program, keep_unused=True)

    def __call__(self, leaves: list[Any]) -> tuple[_ResultLayout, list[Any]]:
        """The recipe and the concrete outputs."""
        if self._host_calls_left > 0:
            self._host_calls_left -= 1
            if found := eager.run(self._op, self._static, leaves):
                return found
        [(recipe, outputs)] = self._jitted(*leaves).items()
        if outputs and isinstance(outputs[0], jax.core.Tracer):
            # Concrete inputs give concrete results even inside a trace, so that sizes can still be read.
            with placement.outside_traces():
                [(recipe, outputs)] = self._jitted(*leaves).items()
        if recipe.has_checks or (sum(array.size for array in outputs) >= _LARGE and sharing.is_on_cpu(outputs[0])):
            # If XLA's CPU client cannot allocate one result, reading any of them never returns. Waiting raises.
            outputs[-1].block_until_ready()
        return recipe, outputs


# A program holds memory maps, of which a process may have only so many.
@functools.lru_cache(maxsize=1024)
def _program(function: Callable[..., Any], structure: Any, firsts: Any, static: Any, shapes: Any) -> _Program:
    return _Program(_Op(function, structure, firsts), static, shapes)


def _call(program: Any, leaves: list[Any]) -> tuple[_ResultLayout, list[Any]]:
    """The program's recipe and concrete outputs. A failed check is raised as the exception that it names."""
    try:
        recipe, outputs = program(leaves)
        record = jax.device_get(outputs[-1]) if recipe.has_checks else None
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        # The computation that was to give an operand may have failed a check.
        original = checks.original_error(error)
        if original is None:
            raise
        raise original from None
    deferred.raise_if_any()
    if record is not None and record[0]:
        raise failures.exception(record)
    return recipe, outputs


def _results(program: Any, leaves: list[Any], operands: Any) -> Any:
    recipe, outputs = _call(program, leaves)
    pool = leaves + outputs
    for copy, original in recipe.copies:
        sharing.note_copy(pool[copy], pool[original])
    taken = set(recipe.forwarded)
    arrays = []
    for i in recipe.sources:
        array = pool[i]
        if i < len(leaves) and outputs and not array.committed and array.sharding != outputs[0].sharding:
            # An uncommitted input that passes through must end up beside the outputs, wherever JAX ran the program.
            with placement.outside_traces():
                array = jax.device_put(array, outputs[0].sharding, may_alias=False)
        elif i in taken and (sharing.can_view(array) or id(array) not in sharing.bare_arrays(operands)):
            array = sharing.twin(array)
        taken.add(i)
        arrays.append(array)
    result = recipe.structure.unflatten(arrays)
    return mark_valid(result) if use_checks() else result


def _run(program: Any, leaves: list[Any], operands: Any) -> Any:
    if jax.config.jax_transfer_guard_host_to_device in (None, "allow"):  # type: ignore[attr-defined]
        return _results(program, leaves, operands)
    # Only Python scalars are left on the host. The caller passed them on purpose, and putting each on the device first
    # would cost more than the op.
    with jax.transfer_guard_host_to_device("allow"):
        return _results(program, leaves, operands)


def _is_ready(leaves: list[Any]) -> bool:
    """Whether the leaves can go to a program as they are: concrete arrays in one device memory, and Python scalars."""
    place = None
    for leaf in leaves:
        if type(leaf) in placement.SCALARS:
            continue
        if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array):
            return False
        if place is None:
            place = leaf.sharding
        elif leaf.sharding is not place and leaf.sharding != place:
            return False
    return place is None or place.memory_kind not in placement.HOST_MEMORY


def compiled(function: Callable[P, R], *, eagerly: Mapping[str, Any] | None = None) -> Callable[P, R]:
    """Decorate a function whose positional arguments are pytrees of arrays and whose keyword arguments are static.

    On tracers it runs as written. Otherwise it runs as one program on its operands' device, with the further keyword
    arguments `eagerly`, and a failed check is raised as the exception that it names. Errors name the keyword argument
    `op`, or else the function.
    """
    name, extra = function.__name__.lstrip("_"), tuple((eagerly or {}).items())
    function = with_auto_axes(function)

    @functools.wraps(function)
    def call(*operands: Any, **static: Any) -> Any:
        require_valid(static.get("op", name), *operands)
        structure: Any
        leaves, structure = tree_flatten(operands)
        if not _is_ready(leaves):
            given, leaves = leaves, placement.place(static.get("op", name), leaves)
            if placement.is_traced(leaves):
                leaves = [leaves[first] for first in aliases(leaves)]
                # Rebuilding a `Ragged` would lose what is `Known` about it.
                if not all(map(operator.is_, given, leaves)):
                    operands = structure.unflatten(leaves)
                return guarded(functools.partial(function, **static), *operands)
        shapes = tuple([getattr(leaf, "shape", ()) for leaf in leaves])
        program = _program(function, structure, aliases(leaves), (*static.items(), *extra), shapes)
        return _run(program, leaves, operands)

    return cast(Callable[P, R], call)
