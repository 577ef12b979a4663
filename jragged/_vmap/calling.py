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
from jax.extend.core import find_top_trace

from jragged import _fuse, _kernels as K
from jragged._array import Ragged, is_ragged, stack_ndim, wrap
from jragged._array.structure import equal_offsets, map_fields
from jragged._dispatch import layers
from jragged._dispatch.compiling import compiled
from jragged._dispatch.stacks import lengths, map_stack
from jragged._vmap import mapping, overrides, source_info
from jragged._vmap.arguments import Arguments, Nested, mapped_flags
from jragged._vmap.expressions import symbol
from jragged._vmap.interpreter.batch import moved
from jragged._vmap.interpreter.equations import uses_length
from jragged._vmap.mapping import Options
from jragged._vmap.tracing import sites

_REDUCTIONS = ("sum", "prod", "min", "max", "mean", "var", "std", "any", "all", "argmin", "argmax")
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")


@jax.tree_util.register_static
class _Returned(NamedTuple):
    """Stands in a result for the nested argument of this number."""

    number: int


class Call(NamedTuple):
    """`f`, and the leaves of its arguments with a `Ragged` as one, their structure, and which are mapped."""

    f: Callable[..., Any]
    leaves: list[Any]
    structure: Any
    flags: list[bool]

    @classmethod
    def of(cls, f: Callable[..., Any], in_axes: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return cls(f, *jax.tree.flatten((args, kwargs), is_leaf=is_ragged), mapped_flags(in_axes, args, kwargs))

    @property
    def mapped(self) -> list[Any]:
        return [x for x, flag in zip(self.leaves, self.flags, strict=True) if flag]

    def with_mapped(self, mapped: Sequence[Any]) -> Call:
        supply = iter(mapped)
        return self._replace(
            leaves=[next(supply) if flag else x for x, flag in zip(self.leaves, self.flags, strict=True)]
        )

    def on_one_row(
        self, arguments: Arguments, stages: sites.Stages, until: Any, most: int | None, caller: Any = None
    ) -> Any:
        """The function of an array for each leaf of the `arguments`. Layers keep their state in the trace `caller`."""

        def function(*arrays: Array) -> Any:
            given, derived = arguments.one_row(arrays, InnerRows)
            args, kwargs = self.structure.unflatten(self.with_mapped(given).leaves)
            with overrides.standing_in(self.f, most) as f:
                results = stages.call(lambda: f(*args, **kwargs), derived, arrays[0], until)
            return jax.tree.map(lambda x: _Returned(x.number) if isinstance(x, Nested) else x, results)

        return layers.watched("vmap", "row", function, uses_length, caller)


@compiled
def _as_rows(x: Any, *, depth: int) -> Ragged:
    """A result that has one length in all rows, after `depth` stack axes."""
    nrows, length = x.shape[depth : depth + 2]
    offsets = jnp.broadcast_to(equal_offsets(nrows, length), (*x.shape[:depth], nrows + 1))
    return wrap(lax.collapse(x, depth, depth + 2), offsets)


def _with_nested(results: Any, arguments: Arguments, options: Options) -> Any:
    """`results` with the nested arguments that they name, whose rows are empty where they are skipped."""

    def whole(x: Any) -> Any:
        if not isinstance(x, _Returned):
            return x
        found = arguments.nested[x.number]
        if options.fill_value is None and options.only is None:
            return found
        counts = lengths(found) * (True if options.only is None else options.only)
        for own in arguments.ragged[: arguments.sources]:
            counts = counts * (lengths(own) >= options.least)
        return found[(*[slice(None)] * (stack_ndim(found) + 1), slice(counts))]

    return jax.tree.map(whole, results, is_leaf=lambda x: is_ragged(x) or isinstance(x, _Returned))


def run(call: Call, options: Options) -> Any:
    """The results for all rows."""
    if any(isinstance(x, Nested) for x in call.mapped):
        return _run_inside(call, options)
    return _in_stages(call, options, find_top_trace(()))


def _in_stages(call: Call, options: Options, caller: Any, mask: sites.Pending | None = None) -> Any:
    """With a `mask`, that is the first site, and all stages are being fused as one."""
    stages, pending = sites.Stages(), mask
    before_a_site = options._replace(fill_value=None if options.fill_value is None else 0)
    while True:
        arguments = Arguments(call.mapped, list(stages.results))
        function = functools.partial(call.on_one_row, arguments, stages, most=options.most, caller=caller)
        try:
            if pending is None:
                return _with_nested(mapping.map_rows(function(None), arguments, options), arguments, options)
        except sites.Pending as stop:
            pending = stop
        sources: dict[Any, Ragged] = {symbol(i): x for i, x in enumerate(arguments.ragged) if len(arguments.rows) == 1}
        source = sources.get(pending.site.mask_of)
        if source is not None and mask is None and not stages.sites and mapping.fuses_filters(source):
            return _fuse.run(functools.partial(_in_stages, call, options, caller, pending))
        operands = mapping.map_rows(function(pending), arguments, before_a_site)
        operands = [x if is_ragged(x) else _as_rows(x, depth=len(arguments.rows) - 1) for x in operands]
        if source is not None and mask is not None:
            # `_in_slots_of` would poison its result, and the fuser would then not see that these are the same flags.
            flags = K.shift(operands[0].values, operands[0].offsets, source.offsets, source.capacity, 0)
            operands.append(wrap(flags, source.offsets))
        stages.add(pending, operands)
        pending = None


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


def _run_inside(call: Call, options: Options) -> Any:
    """For a row of rows, inside the trace of a row function. The work is a site of that, for all its inner rows."""
    nested = [x for x in call.mapped if isinstance(x, Nested)]
    dense, whole = [x for x in call.mapped if not isinstance(x, Nested)], nested[0].whole
    count = nested[0].lengths.shape[0]
    for x in (*(own.lengths for own in nested), *dense):
        if is_ragged(x) or jnp.shape(x)[:1] != (count,):
            raise ValueError(f"jragged.vmap: a row has {count} inner rows, but a mapped argument has shape {x.shape}.")

    def inner(arrays: Sequence[Any]) -> Call:
        supply = iter(arrays)
        return call.with_mapped([x.whole.values if isinstance(x, Nested) else next(supply) for x in call.mapped])

    rows = (*whole.offsets.shape[:-1], whole.capacity)
    arguments = Arguments(inner([jax.ShapeDtypeStruct((*rows, *x.shape[1:]), x.dtype) for x in dense]).mapped)
    try:
        traced = mapping.trace(call.on_one_row(arguments, sites.Stages(), None, options.most), arguments, options)
        used, key = [x for own in traced.constants for x in own], (traced.row, traced.row.results)
    except sites.Pending:  # It has sites of its own, and so must be called again outside this trace.
        traced, used, key = (
            None,
            [x for x, flag in zip(call.leaves, call.flags, strict=True) if not flag],
            _identity_of(call.f),
        )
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
        given, masked = inner(arrays[: len(dense)]), options._replace(only=only)
        if traced is None:
            results = run(given, masked)
        else:
            spread = dict(zip(map(id, own), arrays[len(dense) :], strict=True))
            mapped = tuple(tuple(id(x) in spread for x in constants) for constants in traced.constants)
            constants = [[spread.get(id(x), x) for x in constants] for constants in traced.constants]
            arguments = Arguments(given.mapped)
            results = mapping.run(mapping.Traced(traced.row, constants, mapped), arguments, masked)
            results = _with_nested(results, arguments, masked)
        return map_fields(lambda x: wrap(x, whole.offsets), results)

    def operands() -> list[Array]:
        return [jnp.ones(count, bool), *map(jnp.asarray, dense), *(lax.broadcast(x, (count,)) for x in own)]

    outside = [x if sites.is_outside(x) else None for x in used]
    return sites.staged(sites.Site((key, [x.number for x in nested], options, outside), resolve), operands)


def _inside(function: Callable[..., Any], *operands: Any) -> Any:
    return run(Call.of(function, 0, operands, {}), Options(0, None, None))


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
