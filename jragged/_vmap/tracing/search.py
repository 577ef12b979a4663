"""Splits the rows into regions until the row function traces in each, or is seen to fail there."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jragged._core.jax_internals import dimensions, tracing as jax_tracing
from jragged._core.jax_internals.dimensions import expression_of
from jragged._dispatch.layers import MisusedLayerError
from jragged._vmap import expressions, sizes, source_info
from jragged._vmap.expressions import symbol
from jragged._vmap.interpreter.equations import equations, lengths_in
from jragged._vmap.tracing import refusals, regions
from jragged._vmap.tracing.lengths import Undecided, Unproven, as_dimension, as_length, taking_notes
from jragged._vmap.tracing.regions import Question, Region, at_least, scope_of

# Each region costs a trace now, and each case a pass over the rows when the program runs.
_MAX_TRACES = 200
_MAX_FACTS = 24

# Up to this length, a region in which `f` needs a Python int is traced once for each length.
_MAX_UNROLLED = 8


class Leaf(NamedTuple):
    """The type of a mapped array in one row. If it is ragged, `shape` follows its length, that of offsets `source`."""

    source: int | None
    shape: tuple[int, ...]
    dtype: Any

    def of_row(self, lengths: Sequence[Any]) -> jax.ShapeDtypeStruct:
        """Its type in a row with these lengths in the sources."""
        return jax.ShapeDtypeStruct(
            self.shape if self.source is None else (lengths[self.source], *self.shape), self.dtype
        )


class Success(NamedTuple):
    """The closed jaxpr of `f` in a region, and the structure of its result."""

    region: Region
    closed: Any
    results: Any


class Failure(NamedTuple):
    """What `f` raises in a region.

    Attributes:
        unequal: The symbols of two arguments, if it fails because their rows differ in length.
    """

    region: Region
    error: Exception
    doubt: Question | None = None
    unequal: tuple[str, str] | None = None


Outcome = Success | Failure


class _MustAgree(Exception):
    """Carries a failure back to where the search can start again with two of the lengths equal."""

    def __init__(self, failure: Failure, question: Question) -> None:
        self.failure, self.question = failure, question


def _cause(error: BaseException, doubt: Unproven | None) -> Question | None:
    """The question of `doubt`, if the call that had the doubt is the one that failed."""
    return doubt.question if doubt is not None and doubt.spot in refusals.spots_of(error) else None


def _rehearse(equation: Any) -> None:
    """Trace the code that `equation` holds for later, so that its questions come while they can still be answered."""
    types, primitive = [x.aval for x in equation.invars], equation.primitive

    def call(*arrays: Any) -> Any:
        return primitive.bind(*arrays, **primitive.get_bind_params(equation.params))

    def derivative(*arrays: Any) -> Any:
        results, backward = jax.vjp(call, *arrays)
        return backward(results)

    later = derivative if jax_tracing.has_users_derivative(equation) else jax_tracing.expansion(equation)
    if later is not None:
        try:
            jax.make_jaxpr(later)(*types)
        except Exception:  # It may never be needed. If it is, it fails again then.
            return


def _require_plain_sizes(jaxpr: Any, scope: regions.Scope) -> None:
    """Set the empty rows apart if they alone keep a size from being right, or from being an int.

    A shape rule accepts a size such as `n - 1`, as it takes `n` to be at least 1.
    """
    for size in {str(size): size for size in sizes.axis_sizes(jaxpr)}.values():
        value = scope.true_value(as_dimension(size))
        if isinstance(value, int) and value < 0:
            raise ValueError(f"an array would have {size} items")
        if names := scope.may_be_zero(value):
            low, high = scope.range_of(value)
            if low == high or not all(scope.believes(other, ">=") for [other] in scope.with_empty_rows(value)):
                raise Undecided(scope, at_least(names[0], 1), is_asked=False)


def _require_own_lengths(jaxpr: Any, scope: regions.Scope) -> None:
    """The interpreter knows a symbol by its name alone, and would take another scope's `n` for this one's."""
    for equation in equations(jaxpr):
        shapes = [getattr(x.aval, "shape", ()) for x in (*equation.invars, *equation.outvars)]
        for size in itertools.chain(lengths_in(equation.params), *shapes):
            if isinstance(size, dimensions.Dimension) and size.scope is not scope:
                raise refusals.foreign_size(source_info.users_line(jax_tracing.stack_of(equation)))


class Search:
    """The search for one call of `function`, whose arguments are the arrays `leaves`."""

    def __init__(self, function: Callable[..., Any], leaves: Sequence[Leaf], max_length: int | None) -> None:
        self._function, self._leaves, self._max_length = function, leaves, max_length
        self._traces = 0

    def _trace(self, lengths: Sequence[Any]) -> tuple[Any, Any]:
        types = [leaf.of_row(lengths) for leaf in self._leaves]
        with jax_tracing.whole_tracebacks():
            # The lambda is new, or JAX would reuse its trace of a function that it has seen, with a stale closure.
            return jax.make_jaxpr(lambda *xs: self._function(*xs), return_shape=True)(*types)

    def runs_on_plain_arrays(self, region: Region) -> bool:
        """Whether `f` traces for some rows of `region` if their lengths are ints. It then fails only on symbols."""
        for lengths in itertools.islice(region.examples(), 2 if region.symbols else 0):
            try:
                self._trace(lengths)
            except Exception:
                continue
            return True
        return False

    def _attempt(self, region: Region) -> Outcome | Undecided:
        self._traces += 1
        scope = scope_of(region)
        lengths = [scope.of_sources(symbol(source)) for source in range(len(region.lengths))]
        if scope.hollow is not None:
            lengths = [scope.symbols[scope.hollow] if length == 0 else length for length in lengths]
        with taking_notes(scope) as notes:
            try:
                closed, results = self._trace([as_length(length) for length in lengths])
                _require_own_lengths(closed.jaxpr, scope)
                _require_plain_sizes(closed.jaxpr, scope)
                for equation in equations(closed.jaxpr):
                    _rehearse(equation)
                outcome: Outcome | Undecided = Success(region, closed, jax.tree.structure(results))
            except Undecided as undecided:
                if undecided.scope is not scope:  # It is for the search of a row function around this one.
                    raise
                outcome = undecided
            except (refusals.ForeignSizeError, MisusedLayerError):
                raise
            except Exception as error:  # Libraries report shapes that they dislike with exceptions of any class.
                outcome = Failure(region, error, _cause(error, notes.doubt))
                if notes.mended and not (outcome.doubt and outcome.doubt.equated):
                    outcome = Undecided(scope, at_least(notes.mended, 1), is_asked=False)
        if notes.hashed and not isinstance(outcome, Undecided):
            # `jit` may have kept a trace that took the wrong turn. With new scopes it is never found again.
            scope_of.cache_clear()
            raise refusals.hashed(next(iter(notes.hashed.values())))
        return outcome

    def _bounded(self, region: Region) -> Region | None:
        """`region` with `max_length` as a fact, if that is news.

        It is held back until it is needed, since it would make `row[3:]` dense where `max_length` is 3.
        """
        if self._max_length is None:
            return None
        bounded = dataclasses.replace(region, hollow=False)
        for name in region.symbols:
            if (at_least(name, self._max_length + 1), False) not in region.facts:
                bounded = bounded.knowing(at_least(name, self._max_length + 1), False)
        return bounded if bounded.facts != region.facts else None

    def _finer(self, failure: Failure) -> list[Region] | None:
        """Regions to try in place of one in which `f` failed, if more knowledge of the lengths may help."""
        region, doubt, scope = failure.region, failure.doubt, scope_of(failure.region)
        if doubt is not None and doubt.equated and scope.knows(scope.of_sources(doubt.expression), "==") is None:
            raise _MustAgree(failure, doubt)
        if (bounded := self._bounded(region)) is not None:
            return [bounded] if regions.is_possible(bounded) else []
        questions = []
        if doubt is not None:
            # Two sizes such as `min(n, 2)` and `2` may be equal once it is known which way each choice goes.
            choices = [
                node
                for node in expressions.nodes(doubt.expression)
                if isinstance(node, tuple) and node[0] in ("min", "max")
            ]
            questions = [Question(("Sub", a, b), ">=") for _, a, b in choices]
            if doubt.relation == ">=" or not any(op in str(doubt.expression) for op in ("mod", "floordiv")):
                questions.append(doubt)
        for question in questions:
            value = scope.of_sources(question.expression)
            if scope.knows(value, question.relation) is None:
                return regions.split(region, Question(expression_of(value), question.relation))
        for name in region.symbols:
            _, longest = scope.range_of(scope.symbols[name])
            if longest <= _MAX_UNROLLED:
                plain = dataclasses.replace(region, hollow=False)
                fixed = [plain.fixing(name, length) for length in range(int(longest), -1, -1)]
                return [part for part in fixed if regions.is_possible(part)]
        return None

    def _retry(self, failure: Failure) -> list[Outcome]:
        region = failure.region
        parts = self._finer(failure) if self._traces < _MAX_TRACES else None
        if parts is not None:
            found = [outcome for part in parts for outcome in self._explore(part)]
        elif 0 in region.lengths and not region.hollow:
            found = self._explore(dataclasses.replace(region, hollow=True))
        else:
            return [failure]
        return found if any(isinstance(outcome, Success) for outcome in found) else [failure]

    def _explore(self, region: Region) -> list[Outcome]:
        outcome = self._attempt(region)
        if isinstance(outcome, Success):
            return [outcome]
        if isinstance(outcome, Failure):
            return self._retry(outcome)
        if self._traces >= _MAX_TRACES or len(region.facts) >= _MAX_FACTS:
            raise refusals.too_many_questions(outcome)
        if not outcome.is_asked:
            return [found for part in regions.split(region, outcome.question) for found in self._explore(part)]
        if (bounded := self._bounded(region)) is not None:
            return self._explore(bounded) if regions.is_possible(bounded) else []
        return [found for part in regions.split(region, outcome.question) for found in self.outcomes(part)]

    def outcomes(self, region: Region) -> list[Outcome]:
        """What `f` does in each part of `region`. The part with the long rows is first.

        Where `f` combines two arguments item by item, their lengths must agree. That is decided for the whole region,
        up to the last question that `f` asked, so that the empty rows are split off once and not for each argument.
        """
        try:
            return self._explore(region)
        except _MustAgree as need:
            failure, question = need.failure, need.question
        *unequal, equal = regions.split(region, question)
        found = self.outcomes(equal)
        if not any(isinstance(outcome, Success) for outcome in found):
            return [Failure(region, found[0].error if found else failure.error)]  # type: ignore[union-attr]
        return [*found, *(Failure(part, failure.error, unequal=question.equated) for part in unequal)]
