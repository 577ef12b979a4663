"""Traces the row function once, for one region of lengths, and says how that ended."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, InconclusiveDimensionOperation

from jragged._core import jax_internals, jaxprs
from jragged._core.jax_internals import dimensions, tracing as jax_tracing
from jragged._core.jax_internals.dimensions import expression_of
from jragged._dispatch.dataflow import equations
from jragged._dispatch.state import LayerError
from jragged._vmap import expressions, sizes, source_info
from jragged._vmap.expressions import symbol
from jragged._vmap.interpreter.equations import lengths_in, uses_length
from jragged._vmap.overrides import registry
from jragged._vmap.tracing import indexing, refusals
from jragged._vmap.tracing.lengths import Notes, Undecided, as_dimension, as_length, taking_notes
from jragged._vmap.tracing.regions import Lengths, Question, Region, RegionScope, at_least, scope_of

AxisEnv = tuple[tuple[Hashable, Any], ...]
"""The name and the size of the axis of rows, if it has a name."""


class Leaf(NamedTuple):
    """The type of a mapped array in one row. If it is ragged, `shape` follows its length, that of offsets `source`."""

    source: int | None
    shape: tuple[int, ...]
    dtype: Any

    def of_row(self, lengths: Sequence[Any]) -> jax.ShapeDtypeStruct:
        """Its type in a row with these lengths in the sources."""
        if self.source is None:
            return jax.ShapeDtypeStruct(self.shape, self.dtype)
        return jax.ShapeDtypeStruct((lengths[self.source], *self.shape), self.dtype)


class Success(NamedTuple):
    """The jaxpr of `f` in a region, and the structure of its results and its state.

    Attributes:
        is_unrolled: Whether it is one of many that were traced for each length in turn.
    """

    region: Region
    closed: ClosedJaxpr
    structure: Any
    is_unrolled: bool = False


class Raised(NamedTuple):
    """What `f` raises in a region.

    Attributes:
        unproven: A question about sizes whose answer JAX may have needed.
        unequal: The symbols of two arguments, if it fails because their rows differ in length.
        unless: The lengths in the region at which it does not fail.
    """

    region: Region
    error: Exception
    unproven: Question | None = None
    unequal: tuple[str, str] | None = None
    unless: tuple[Lengths, ...] = ()


Outcome = Success | Raised


def trace_later(function: Callable[..., Any], types: Sequence[Any], axis_env: AxisEnv) -> ClosedJaxpr:
    """The jaxpr of code that an equation holds for later, such as a derivative rule. It may raise `Undecided`."""
    scope = next((size.scope for x in types for size in x.shape if sizes.is_length(size)), None)

    def trace(is_overridden: bool) -> ClosedJaxpr:
        with taking_notes(Notes(scope)), registry.in_place(is_overridden), jax_tracing.whole_tracebacks():
            return jax.make_jaxpr(lambda *xs: function(*xs), axis_env=axis_env)(*types)

    try:
        return trace(False)
    except Exception as error:
        if not registry.failed_in(error):
            raise
    return trace(True)


def _rehearse(equation: jaxprs.Equation, axis_env: AxisEnv, *, is_overridden: bool) -> None:
    """Trace the code that `equation` holds for later, so that its questions come while they can still be answered."""

    def derivative(*arrays: Any) -> Any:
        results, backward = jax.vjp(lambda *xs: jaxprs.bind(equation, xs), *arrays)
        return backward(results)

    later = derivative if jax_tracing.has_users_derivative(equation) else jax_tracing.expansion(equation)
    if later is None or not uses_length(equation):
        return
    if not is_overridden and later is not derivative and registry.has_override(jax_tracing.name_of(equation)):
        raise registry.NeedsOverrides  # Newer JAX puts off until later the work in which such a function fails.
    with contextlib.suppress(Exception):  # It may never be needed. If it is, it fails again then.
        trace_later(later, [x.aval for x in equation.invars], axis_env)


def _require_plain_sizes(jaxpr: jaxprs.Jaxpr, scope: RegionScope) -> None:
    """Set the empty rows apart if they alone keep a size from being right, or from being an int.

    A shape rule accepts a size such as `n - 1`, as it takes `n` to be at least 1.
    """
    for size in {str(size): size for size in sizes.axis_sizes(jaxpr) if sizes.is_length(size)}.values():
        value = scope.true_value(as_dimension(size))
        if isinstance(value, int) and value < 0:
            raise ValueError(f"an array would have {size} items")
        if names := scope.may_be_zero(value):
            low, high = scope.range_of(value)
            if low == high or not scope.is_never_negative_for_empty_rows(value):
                raise Undecided(scope, at_least(names[0], 1), is_asked=False)


def _require_own_lengths(jaxpr: jaxprs.Jaxpr, scope: RegionScope) -> None:
    """The interpreter knows a symbol by its name alone, and would take another scope's `n` for this one's."""
    for equation in equations(jaxpr):
        shapes = [getattr(x.aval, "shape", ()) for x in (*equation.invars, *equation.outvars)]
        for size in itertools.chain(lengths_in(equation.params), *shapes):
            if sizes.is_length(size) and size.scope is not scope:
                raise refusals.foreign_size(source_info.users_line(jax_tracing.stack_of(equation)))


def _require_known_first(notes: Notes, needed: Sequence[dimensions.Expression]) -> None:
    """Have the first filter whose length is in these expressions made a site, so that its length is known early."""
    names = {name for expression in needed for name in expressions.leaves(expression, str)}
    for name, pending in notes.filters.items():
        if name in names:
            raise pending


def _unproven(error: Exception, notes: Notes) -> Question | None:
    if notes.scope is not None and (sizes := dimensions.unequal_sizes(error)):
        return Question(expression_of(notes.scope.of_sources(("Sub", *sizes[:2]))), "==")
    is_about_shapes = isinstance(error, InconclusiveDimensionOperation) or not refusals.is_about_a_symbol(error)
    return notes.unproven if is_about_shapes and not refusals.needs_values(error) else None


class Tracing(NamedTuple):
    """How to trace a row function. `function` takes an array for each of the `leaves`, and then the row's number.

    Attributes:
        given: How many sources of offsets the arguments have. Those of the sites follow them.
    """

    function: Callable[..., Any]
    leaves: Sequence[Leaf]
    given: int
    max_length: int | None
    axis_env: AxisEnv

    def _trace(self, region: Region, lengths: Sequence[Any], notes: Notes) -> Success:
        types = [*(leaf.of_row(lengths) for leaf in self.leaves), jax.ShapeDtypeStruct((), np.int32)]
        # The lambda is new, or JAX would reuse its trace of a function that it has seen, with a stale closure.
        make = jax.make_jaxpr(lambda *xs: self.function(*xs), return_shape=True, axis_env=self.axis_env)
        try:
            overrides = registry.in_place(region.is_overridden, self.max_length)
            # Inside `shard_map`, JAX would take any axis that `psum` names for one of the mesh.
            varying = jax_internals.without_varying_axes() if self.axis_env else contextlib.nullcontext()
            with overrides, varying, jax_tracing.whole_tracebacks(), taking_notes(notes):
                closed, shapes = make(*types)
        except (Exception, Undecided) as error:
            if not region.is_overridden and registry.failed_in(error):
                raise registry.NeedsOverrides from None
            raise
        return Success(region, closed, jax.tree.structure(shapes))

    def runs_on_plain_arrays(self, region: Region) -> bool:
        """Whether `f` traces for some rows of `region` if their lengths are ints. It then fails only on symbols."""
        for lengths in itertools.islice(region.examples(), 2):
            with contextlib.suppress(Exception):
                self._trace(region, lengths, Notes(None, is_probe=True))
                return True
        return False

    def at_lengths(self, region: Region, lengths: Lengths) -> Outcome:
        """What `f` does for the rows of `region` that have these very lengths."""
        try:
            return self._trace(region.only(lengths), lengths, Notes(None))._replace(is_unrolled=True)
        except (refusals.ForeignSizeError, LayerError):
            raise
        except Exception as error:
            return Raised(region.only(lengths), error)

    def _with_symbols(self, region: Region, notes: Notes) -> Success:
        scope = scope_of(region)
        lengths = [scope.of_sources(symbol(source)) for source in range(len(region.lengths))]
        if scope.zero is not None:
            lengths = [scope.symbols[scope.zero] if length == 0 else length for length in lengths]
        found = self._trace(region, [as_length(length) for length in lengths], notes)
        jaxpr: Any = found.closed.jaxpr
        if not region.is_overridden and indexing.may_hide_an_index(jaxpr):
            raise registry.NeedsOverrides
        _require_own_lengths(jaxpr, scope)
        _require_plain_sizes(jaxpr, scope)
        for equation in equations(jaxpr):
            _rehearse(equation, self.axis_env, is_overridden=region.is_overridden)
        for aval in found.closed.out_avals:
            if len(axes := sizes.length_axes(aval.shape)) > 1:  # Its capacity is counted from the lengths.
                _require_known_first(notes, [expression_of(aval.shape[axis]) for axis in axes])
        return found

    def attempt(self, region: Region) -> Outcome | Undecided:
        """What `f` does in `region`, or the question on which that depends."""
        notes = Notes(scope_of(region))
        outcome: Outcome | Undecided
        try:
            outcome = self._with_symbols(region, notes)
        except Undecided as undecided:
            if undecided.scope is not notes.scope:  # It is for the search of a row function around this one.
                raise
            outcome = undecided
        except (refusals.ForeignSizeError, LayerError):
            raise
        except Exception as error:  # Libraries report shapes that they dislike with exceptions of any class.
            outcome = Raised(region, error, _unproven(error, notes))
            if notes.mended and not (outcome.unproven and outcome.unproven.equated):
                outcome = Undecided(scope_of(region), at_least(notes.mended, 1), is_asked=False)
        if isinstance(outcome, Undecided):
            _require_known_first(notes, [outcome.question.expression])
        elif notes.hashed:
            # `jit` may have kept a trace that took the wrong turn. With new scopes it is never found again.
            scope_of.cache_clear()
            return Raised(region, refusals.hashed(next(iter(notes.hashed.values()))))
        elif isinstance(outcome, Raised) and outcome.unproven:
            _require_known_first(notes, [outcome.unproven.expression])
        return outcome
