"""A call of a mapped function, which may lie inside another and be given its rows of rows."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jragged import _kernels as K
from jragged._array import Ragged, is_ragged, stack_ndim, wrap
from jragged._array.structure import equal_offsets, map_fields
from jragged._core.jax_internals.dimensions import expression_of
from jragged._core.keys import moved
from jragged._dispatch.compiling import compiled
from jragged._dispatch.stacks import lengths, map_stack
from jragged._dispatch.state import LayerError, Layers, Mapper, State
from jragged._vmap import expressions, mapping, source_info
from jragged._vmap.arguments import Arguments, Nested, least_lengths, mapped_flags
from jragged._vmap.mapping import OnOneRow, Options
from jragged._vmap.overrides import registry
from jragged._vmap.state import for_all_rows
from jragged._vmap.tracing import sites
from jragged._vmap.tracing.tracer import call_on_rows

_REDUCTIONS = ("sum", "prod", "min", "max", "mean", "var", "std", "any", "all", "argmin", "argmax")
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")


@jax.tree_util.register_static
class _Returned(NamedTuple):
    """Stands in a result for the nested argument of this number."""

    number: int


def _example_size(size: Any, most: int | None) -> int:
    """The value of `size` in some row of the region that is being traced."""
    if isinstance(size, int):
        return size
    fitting = (own for own in size.scope.region.examples() if most is None or max(own) <= most)
    example = next(fitting, size.scope.region.least)
    values = dict.fromkeys(expressions.leaves(expression_of(size), str), max(example[0], 1))
    values |= {expressions.symbol(source): length for source, length in enumerate(example)}
    return expressions.on_ints(expression_of(size), values)


class MappedCall(NamedTuple):
    """A function and its arguments.

    Attributes:
        leaves: Those of the arguments, with a `Ragged` as one.
        flags: Which of them are mapped.
        least: The `min_length` of each that is mapped.
    """

    f: Callable[..., Any]
    layers: Layers
    leaves: list[Any]
    structure: Any
    flags: list[bool]
    least: list[int]

    @classmethod
    def of(
        cls,
        f: Callable[..., Any],
        in_axes: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        layers: Layers,
        least: int | tuple[int, ...],
    ) -> MappedCall:
        leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=is_ragged)
        flags = mapped_flags(in_axes, args, kwargs)
        bounds = [own for own, flag in zip(least_lengths(least, args, kwargs), flags, strict=True) if flag]
        return cls(f, layers, leaves, structure, flags, bounds)

    @property
    def mapped(self) -> list[Any]:
        return [x for x, flag in zip(self.leaves, self.flags, strict=True) if flag]

    def with_mapped(self, mapped: Sequence[Any]) -> MappedCall:
        supply = iter(mapped)
        leaves = [next(supply) if flag else x for x, flag in zip(self.leaves, self.flags, strict=True)]
        return self._replace(leaves=leaves)

    def on_one_row(
        self, arguments: Arguments, options: Options, stages: sites.Stages, until: sites.Pending | None = None
    ) -> OnOneRow:
        """`f` for the search, or with `until`, the part of it before that site."""

        def function(*arrays: Array) -> tuple[Any, State]:
            given, derived = arguments.one_row(arrays[:-1], InnerRows)
            args, kwargs = self.structure.unflatten(self.with_mapped(given).leaves)
            mapper = Mapper(arrays[-1], functools.partial(_example_size, most=options.most), options.axis_name)
            call = functools.partial(self.layers.call, registry.in_place_of(self.f), args, kwargs, mapper)
            results, state = stages.call(call, derived, until)
            return jax.tree.map(lambda x: _Returned(x.number) if isinstance(x, Nested) else x, results), state

        return OnOneRow(lambda *arrays: call_on_rows(function, arrays), lambda: self.layers.can_repeat)


@compiled
def _as_rows(x: Any, *, depth: int) -> Ragged:
    """A result that has one length in all rows, after `depth` stack axes."""
    nrows, length = x.shape[depth : depth + 2]
    offsets = jnp.broadcast_to(equal_offsets(nrows, length), (*x.shape[:depth], nrows + 1))
    return wrap(lax.collapse(x, depth, depth + 2), offsets)


def _kept(arguments: Arguments, options: Options) -> Array | None:
    """Flags for the rows that are not skipped, or None if none is."""
    flags = [] if options.only is None else [options.only]
    if options.fill_value is not None:
        flags += [lengths(x) >= least for x, least in zip(arguments.ragged, arguments.least, strict=True)]
    return functools.reduce(jnp.logical_and, flags) if flags else None


def _with_nested(results: Any, arguments: Arguments, options: Options) -> Any:
    """`results` with the nested arguments that they name, whose rows are empty where they are skipped."""

    def whole(x: Any) -> Any:
        if not isinstance(x, _Returned):
            return x
        found = arguments.nested[x.number]
        if (kept := _kept(arguments, options)) is None:
            return found
        return found[(*[slice(None)] * (stack_ndim(found) + 1), slice(lengths(found) * kept))]

    return jax.tree.map(whole, results, is_leaf=lambda x: is_ragged(x) or isinstance(x, _Returned))


def _in_stages(
    call: MappedCall, options: Options, stages: sites.Stages, until: sites.Pending | None
) -> tuple[Any, State]:
    """The results of `f`, or the operands of the site `until`. Any site that is met on the way is resolved first."""
    while True:
        arguments = Arguments(call.mapped, call.least, list(stages.results))
        try:
            results, state = mapping.map_rows(call.on_one_row(arguments, options, stages, until), arguments, options)
        except sites.Pending as stop:
            pending = stop
        else:
            if state:
                state = for_all_rows(state, call.layers, _kept(arguments, options), arguments.rows)
            return _with_nested(results, arguments, options), state
        before_a_site = options._replace(fill_value=None if options.fill_value is None else 0)
        operands, _ = _in_stages(call, before_a_site, stages, pending)
        stages.add(pending, [x if is_ragged(x) else _as_rows(x, depth=len(arguments.rows) - 1) for x in operands])


def vmap(call: MappedCall, options: Options) -> tuple[Any, State]:
    """The results for all rows, and the new state of the layers."""
    if any(isinstance(x, Nested) for x in call.mapped):
        return _run_inside(call, options), {}
    return _in_stages(call, options, sites.Stages(), None)


@compiled
def _in_slots_of(like: Ragged, xs: Sequence[Ragged]) -> list[Array]:
    """The items of `xs`, each of whose rows is empty or as long as that of `like`, with zeros for those they lack."""

    def member(like: Ragged, xs: Sequence[Ragged]) -> list[Array]:
        return [moved(lambda a, x=x: K.shift(a, x.offsets, like.offsets, like.capacity, 0), x.values) for x in xs]  # type: ignore[misc]

    return map_stack("vmap", member, like, xs)


def _identity_of(f: Any) -> Any:
    """What is equal for two functions that must do the same."""
    is_plain = inspect.isfunction(f) and not (f.__closure__ or f.__defaults__ or f.__kwdefaults__)
    return f.__code__ if is_plain else id(f)


def _run_inside(call: MappedCall, options: Options) -> Any:
    """For a row of rows, inside the trace of a row function. The work is a site of that, for all its inner rows."""
    if options.axis_name is not None:
        raise NotImplementedError(
            "jragged.vmap: a map over inner rows takes no axis_name=. Reduce its results in the function around it."
        )
    nested = [x for x in call.mapped if isinstance(x, Nested)]
    dense = [x for x in call.mapped if not isinstance(x, Nested)]
    whole = nested[0].whole
    count = nested[0].lengths.shape[0]
    for x in (*(own.lengths for own in nested), *dense):
        if is_ragged(x) or jnp.shape(x)[:1] != (count,):
            raise ValueError(f"jragged.vmap: a row has {count} inner rows, but a mapped argument has shape {x.shape}.")

    def inner(arrays: Sequence[Any]) -> MappedCall:
        supply = iter(arrays)
        return call.with_mapped([x.whole.values if isinstance(x, Nested) else next(supply) for x in call.mapped])

    rows = (*whole.offsets.shape[:-1], whole.capacity)
    types = [jax.ShapeDtypeStruct((*rows, *x.shape[1:]), x.dtype) for x in dense]
    arguments = Arguments(inner(types).mapped, call.least)
    traced = None
    try:
        traced = mapping.trace(call.on_one_row(arguments, options, sites.Stages()), arguments, options)
        used = [x for own in traced.constants for x in own]
        key = traced.row, traced.row.structure
    except sites.Pending:  # It has sites of its own, and so must be called again outside this trace.
        used = [x for x, flag in zip(call.leaves, call.flags, strict=True) if not flag]
        key = _identity_of(call.f)
    own = [x for x in used if traced and sites.is_own(x)]
    is_known = all(sites.is_outside(x) or sites.is_own(x) for x in dense)
    if not is_known or not all(sites.is_outside(x) or any(x is y for y in own) for x in used):
        raise NotImplementedError(
            f"jragged.vmap: the map over inner rows at {source_info.current_line()} uses an array that a jit, a loop "
            "or another transformation inside f has made, or shares one while it makes a new length. Move it out of "
            "that, or repeat the array for each inner row and map it."
        )

    def resolve(*operands: Ragged) -> Any:
        only, *arrays = _in_slots_of(whole, operands)
        given = inner(arrays[: len(dense)])
        masked = options._replace(only=only)
        if traced is None:
            results, state = vmap(given, masked)
        else:
            spread = dict(zip(map(id, own), arrays[len(dense) :], strict=True))
            mapped = tuple(tuple(id(x) in spread for x in constants) for constants in traced.constants)
            constants = [[spread.get(id(x), x) for x in constants] for constants in traced.constants]
            arguments = Arguments(given.mapped, given.least)
            results, state = mapping.run(mapping.Traced(traced.row, constants, mapped), arguments, masked)
            results = _with_nested(results, arguments, masked)
        if state:
            raise LayerError(
                f"jragged.vmap: a map over inner rows cannot update {next(iter(state)).name}. Call that layer before "
                "the outer map, by jragged.vmap on x.values, and put the rows back with x.with_values."
            )
        return map_fields(lambda x: wrap(x, whole.offsets), results)

    def operands() -> list[Array]:
        return [jnp.ones(count, bool), *map(jnp.asarray, dense), *(lax.broadcast(x, (count,)) for x in own)]

    outside = [x if sites.is_outside(x) else None for x in used]
    site = sites.Site(
        (key, [x.number for x in nested], options, call.least, outside), resolve, source_info.current_line()
    )
    return sites.staged(site, operands)


def _inside(function: Callable[..., Any], *operands: Any) -> Any:
    return _run_inside(MappedCall.of(function, 0, operands, {}, Layers(), 0), Options())


class InnerRows(Nested):
    """What a row function gets for a row of rows. Its methods are `jragged.vmap` over those."""

    __array_ufunc__ = None

    @property
    def shape(self) -> tuple[Any, ...]:
        return (self.lengths.shape[0], *self.whole.shape[stack_ndim(self.whole) + 2 :])

    def __getitem__(self, key: Any) -> Any:
        first, *rest = key if isinstance(key, tuple) else (key,)
        if isinstance(first, (str, InnerRows)):
            return (
                _inside(operator.getitem, self, key) if isinstance(key, Nested) else _inside(lambda row: row[key], self)
            )
        if not isinstance(first, slice) or first != slice(None):
            raise TypeError("InnerRows cannot be chosen among")
        return _inside(lambda row: row[*rest], self)

    def __bool__(self) -> bool:
        raise TypeError("InnerRows has no truth value")

    def _reduce(self, name: str, axis: Any = None, **options: Any) -> Any:
        if not isinstance(axis, int) or axis % len(self.shape) == 0:
            raise TypeError("InnerRows can be reduced only inside each of them")
        return _inside(lambda row: getattr(row, name)(axis % len(self.shape) - 1, **options), self)

    def _operate(self, function: Callable[[Any, Any], Any], other: Any) -> Any:
        if isinstance(other, Nested):
            return _inside(function, self, other)
        if jnp.ndim(other) < len(self.shape) - 1:
            return _inside(lambda row: function(row, other), self)
        return _inside(function, self, jnp.broadcast_to(other, (self.shape[0], 1, *other.shape[2:])))


for _name in _REDUCTIONS:
    setattr(InnerRows, _name, functools.partialmethod(InnerRows._reduce, _name))
for _name in (*_OPERATORS, "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(InnerRows, f"__{_name}__", functools.partialmethod(InnerRows._operate, getattr(operator, f"__{_name}__")))
for _name in _OPERATORS:
    _reflected = functools.partial(lambda function, a, b: function(b, a), getattr(operator, f"__{_name}__"))
    setattr(InnerRows, f"__r{_name}__", functools.partialmethod(InnerRows._operate, _reflected))
