"""`jragged.map_flat`: a function of all the real items, which the rules of `jragged.vmap` run as one long row.

Each operation is run as soon as `f` makes it. One whose result has no axis of items, such as a mean over the batch,
gives an ordinary array in the caller's trace. So `f` is called once, and a layer can keep such a result as its state.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import set_current_trace

from jragged import _kernels as K
from jragged._array import Ragged, is_ragged, levels
from jragged._array.structure import require_alike
from jragged._core import jax_internals, jaxprs
from jragged._core.jax_internals import tracing as jax_tracing
from jragged._core.keys import moved
from jragged._dispatch.broadcast import nest, share_rows
from jragged._dispatch.closures import HashableJaxpr
from jragged._dispatch.compiling import compiled
from jragged._dispatch.dataflow import equations
from jragged._dispatch.stacks import map_stack
from jragged._dispatch.state import LayerError, Layers, Mapper, State, require_shared
from jragged._vmap import sizes, source_info
from jragged._vmap.errors import NoRuleError, instead_of
from jragged._vmap.expressions import symbol
from jragged._vmap.interpreter.batch import Batch, Slots
from jragged._vmap.interpreter.equations import uses_length
from jragged._vmap.interpreter.evaluation import interpret
from jragged._vmap.interpreter.values import Value, stored
from jragged._vmap.overrides import registry
from jragged._vmap.tracing import refusals
from jragged._vmap.tracing.lengths import Notes, Undecided, as_length, as_plain_dimensions, depth, taking_notes
from jragged._vmap.tracing.regions import Region, scope_of
from jragged._vmap.tracing.tracer import Indexable

_OP = "map_flat"
_BY_ROW = (
    'To work inside each row, use jragged.vmap. It serves dropout with randomness="different", and batch statistics '
    "with axis_name=."
)
_PADDED = "To run it on the whole buffer, use x.with_values(f(x.values)), and keep the spare slots out yourself."


def _one_row(total: Array, capacity: int) -> Batch:
    name, offsets = symbol(0), jnp.stack([jnp.zeros_like(total), total])
    return Batch({name: total[None]}, {name: offsets}, nrows=1, capacities=((name, capacity),))


def _sources(offsets: Array, capacity: int) -> tuple[Array, Array]:
    """For a stack, where the items of each member begin once they lie end to end, and in its buffer."""
    counts = offsets[..., -1].ravel()
    return K.prefix(counts), K.iota(len(counts)) * capacity


@compiled
def _laid_out(xs: Sequence[Ragged], *, op: str) -> tuple[Ragged, Batch, Any]:
    """The rows that `xs` share, with no values; the one row of all items; and a `[capacity, 1, ...]` for each array."""

    def member(*xs: Ragged) -> Any:
        offsets, buffers = share_rows(op, xs, len(levels(xs[0])))
        return nest(offsets, jnp.zeros((len(jax.tree.leaves(buffers)[0]), 0))), buffers

    rows, buffers = map_stack(op, member, *xs)
    inner = levels(rows)[-1]
    if stack := inner.offsets.shape[:-1]:
        bounds, starts = _sources(inner.offsets, inner.capacity)
        batch = _one_row(bounds[-1], size := math.prod(stack) * inner.capacity)

        def joined(array: Array) -> Array:
            return K.copy_ranges([jax.lax.collapse(array, 0, len(stack) + 1)], starts, bounds, size)

        buffers = jax.tree.map(functools.partial(moved, joined), buffers)
    else:
        batch = _one_row(inner.offsets[-1], inner.capacity)
    live = K.iota(batch.capacities[0][1]) < batch.lengths[symbol(0)][0]
    return rows, batch, jax.tree.map(lambda array: Slots(0, None, live).gated(array[:, None]), buffers)


@compiled
def _in_rows(rows: Ragged, batch: Batch, x: Value, *, op: str) -> Array:
    """The values that put the items of `x` back in `rows`."""
    inner, array = levels(rows)[-1], jnp.squeeze(stored(batch, x, 0).data, 1)
    if inner.offsets.ndim == 1:
        return moved(lambda a: K.keep_live(a, inner.offsets[-1]), array)
    bounds, _ = _sources(inner.offsets, inner.capacity)
    index = bounds[:-1, None] + K.iota(inner.capacity)[None]
    index = jnp.where(index < bounds[1:, None], index, -1).reshape(*inner.offsets.shape[:-1], inner.capacity)
    return moved(lambda a: K.gather(a, index, unique=True), array)


@compiled
def _step(batch: Batch, operands: list[Value], *, op: str, jaxpr: HashableJaxpr) -> list[Any]:
    """The results of an operation: a `Value` for each that has an axis of items, and an array for the others."""

    def lifted(x: Value, kind: Any) -> Any:
        if sizes.length_axes(x.shape):
            return x
        array = x.data[0] if x.mapped else jnp.asarray(x.data)
        return jax_internals.weakly_typed(array) if kind.weak_type else array

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        found = interpret(batch, jaxpr.jaxpr, operands)
        return [lifted(x, out.aval) for x, out in zip(found, jaxpr.jaxpr.outvars, strict=True)]


def _joins_neighbours(equation: jaxprs.Equation) -> bool:
    """Whether this is a recurrent layer, a convolution or a pooling along the axis of items."""
    name = equation.primitive.name
    params = equation.params
    if name == "scan":
        has_weights = any(own.primitive.name == "dot_general" for own in equations(params["jaxpr"]))
        return sizes.is_length(params["length"]) and jax_internals.scan_counts(params)[1] > 0 and has_weights
    if name == "conv_general_dilated":
        axes, kernel = params["dimension_numbers"], equation.invars[1].aval.shape
        windows = {axis: kernel[own] for axis, own in zip(axes.lhs_spec[2:], axes.rhs_spec[2:], strict=True)}
    else:
        windows = dict(enumerate(params.get("window_dimensions", ())))
    return any(size != 1 and sizes.is_length(equation.invars[0].aval.shape[axis]) for axis, size in windows.items())


class _Items(Indexable):
    """What `f` sees for an array that has an axis of items."""

    __slots__ = ("value",)

    def __init__(self, trace: _Flat, aval: Any, value: Value) -> None:
        super().__init__(trace, aval)
        self.value = value


def _require_apart(jaxpr: jaxprs.Jaxpr) -> None:
    """Refuse what can only be meant for one row, and would mix the rows."""
    has_pairs = any(len(sizes.length_axes(out.aval.shape)) > 1 for out in jaxpr.outvars)
    if has_pairs or any(map(_joins_neighbours, equations(jaxpr))):
        raise LayerError(
            f"jragged.{_OP}: f relates items to one another at {source_info.current_line()}, but gets the items of "
            f"all rows as one sequence. {_BY_ROW}"
        )


class _Flat(jax_tracing.Interposer):
    """Runs each operation of `f` at once."""

    def __init__(self, batch: Batch) -> None:
        super().__init__()
        self._batch = batch

    def route(self, bind: Callable[..., Any], operands: Sequence[Any], *, can_repeat: bool) -> Any:
        with set_current_trace(self.parent_trace):
            traced, shapes = jax.make_jaxpr(lambda: bind(*operands), return_shape=True)()
            jaxpr: Any = traced.jaxpr
            rebuild = functools.partial(jax.tree.unflatten, jax.tree.structure(shapes))
            if not any(map(uses_length, jaxpr.eqns)) and not any(isinstance(x, _Items) for x in traced.consts):
                return bind(*operands) if can_repeat else rebuild(jax.core.eval_jaxpr(jaxpr, traced.consts))
            values = [x.value if isinstance(x, _Items) else Value(x, jnp.shape(x)) for x in traced.consts]
            try:
                with as_plain_dimensions():
                    _require_apart(jaxpr)
                    found = _step(self._batch, values, op=_OP, jaxpr=HashableJaxpr(jaxpr))
            except NoRuleError as error:
                error.line = source_info.current_line()
                raise
        pairs = zip(found, traced.out_avals, strict=True)
        return rebuild(_Items(self, aval, x) if isinstance(x, Value) else x for x, aval in pairs)


def _results(tree: Any, total: Any, rows: Ragged, batch: Batch) -> Any:
    """What `f` returned, with a `Ragged` for each array of items, and a record for each dict of them."""

    def is_field(node: Any) -> bool:
        if isinstance(node, dict):
            return bool(node) and all(map(is_field, node.values()))
        return isinstance(node, _Items)

    def values(x: _Items) -> Array:
        if sizes.length_axes(x.shape) != [0] or x.shape[0] != total:
            raise ValueError(
                f"jragged.{_OP}: f gives an array of shape {x.shape} for {total} items. A result must have one entry "
                "for each item on its first axis, or no axis of items."
            )
        return _in_rows(rows, batch, x.value, op=_OP)

    def one(node: Any) -> Any:
        return nest([level.offsets for level in levels(rows)], jax.tree.map(values, node)) if is_field(node) else node

    return jax.tree.map(one, tree, is_leaf=lambda node: is_field(node) or is_ragged(node))


@contextlib.contextmanager
def _explaining(scope: Any, is_overridden: bool) -> Iterator[None]:
    """Turns what stops a trace into this op's errors."""
    try:
        yield
    except Undecided as question:
        if question.scope is not scope:
            raise
        if not is_overridden and registry.failed_in(question):
            raise registry.NeedsOverrides from None
        raise TypeError(
            f"jragged.{_OP}: f asks a question about the number of items {refusals.place(question)}, but it is called "
            "once, for any number. Compare jnp.asarray(x.shape[0]) instead, and choose with jnp.where or lax.cond."
        ) from None
    except NoRuleError as error:
        raise NotImplementedError(
            f"jragged.{_OP}: cannot run the primitive '{error.primitive}' at {error.line} on a number of items that "
            f"is not static: {error.args[0]}. {instead_of(error.primitive) or _PADDED}"
        ) from None
    except Exception as error:
        if not is_overridden and registry.failed_in(error):
            raise registry.NeedsOverrides from None
        if not refusals.is_about_a_symbol(error):
            raise
        raise TypeError(
            f"jragged.{_OP}: f needs the number of items as a Python int {refusals.place(error)}, but it is not "
            "static. Write x.shape[0] instead of len(x), and use jnp functions on it."
        ) from error


def map_flat(f: Callable[..., Any], xs: Sequence[Any], layers: Layers) -> tuple[Any, State]:
    """The results of `f` on all items, and the new state of its `layers`."""
    ragged = [x for x in xs if not layers.stands_for_a_layer(x)]
    require_alike(_OP, f, ragged)
    rows, batch, buffers = _laid_out(ragged, op=_OP)

    def attempt(is_overridden: bool) -> tuple[Any, State]:
        scope = scope_of(Region((symbol(0),), (0,), depth=depth(), is_overridden=is_overridden))
        total = as_length(scope.symbols[symbol(0)])
        trace = _Flat(batch)
        notes = Notes(scope)

        def items(data: Array) -> _Items:
            shape = (total, *data.shape[2:])
            return _Items(trace, jax_tracing.with_shape(jax.typeof(data), shape), Value(data, shape, True, (0,)))

        with _explaining(scope, is_overridden), registry.in_place(is_overridden), jax_tracing.whole_tracebacks():
            with taking_notes(notes), jax.disable_jit(False), set_current_trace(trace):
                supply = iter(jax.tree.map(items, buffers))
                args = tuple(x if layers.stands_for_a_layer(x) else next(supply) for x in xs)
                results, state = layers.call(registry.in_place_of(f), args, {}, Mapper())
                results = jax.tree.map(lambda x: jnp.asarray(x) if sizes.is_length(x) else x, results)
            if notes.hashed:
                raise TypeError(
                    f"jragged.{_OP}: f looks the number of items up in a set or a dict at "
                    f"{next(iter(notes.hashed.values()))}, but it is not static. Use jnp.asarray(x.shape[0])."
                )
            has_items = jax.tree.map(lambda x: isinstance(x, _Items), state)
            require_shared(_OP, "item", has_items, "Return that value from f.")
            return _results(results, total, rows, batch), state

    try:
        return attempt(False)
    except registry.NeedsOverrides:
        pass
    return attempt(True)
