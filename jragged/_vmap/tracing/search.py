"""Splits the rows into regions until the row function traces in each, or is seen to fail there."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jragged._core.jax_internals.dimensions import expression_of
from jragged._core.options import current
from jragged._dispatch.dataflow import equations
from jragged._vmap import expressions
from jragged._vmap.errors import MOST_LENGTHS
from jragged._vmap.tracing import refusals, regions
from jragged._vmap.tracing.attempts import Outcome, Raised, Success, Tracing
from jragged._vmap.tracing.lengths import Undecided
from jragged._vmap.tracing.regions import Lengths, Question, Region, at_least, scope_of

# Each region costs a trace now, and each case a pass over the rows when the program runs.
_MAX_TRACES = 200
_MAX_FACTS = 24

# So few lengths are all traced, whichever of them the rows have, and whatever made `f` fail.
_FEW_LENGTHS = 9


class _MustAgree(Exception):
    """Carries a failure back to where the search can start again with two of the lengths equal."""

    def __init__(self, failure: Raised, question: Question) -> None:
        self.failure = failure
        self.question = question


def _has_success(outcomes: list[Outcome]) -> bool:
    return any(isinstance(outcome, Success) for outcome in outcomes)


def _outline(found: Success) -> Iterator[Any]:
    """What a trace computes, without its sizes."""
    numbers: dict[Any, int] = {}

    def name(x: Any) -> Any:
        return np.asarray(x.val).tobytes() if isinstance(x, Literal) else numbers.setdefault(x, len(numbers))

    for equation in equations(found.closed):
        yield equation.primitive.name, [*map(name, equation.invars)], [*map(name, equation.outvars)]
    yield [*map(name, found.closed.jaxpr.outvars)]
    yield [x.tobytes() if isinstance(x, np.ndarray) else jax.typeof(x) for x in found.closed.consts]


class Search:
    """The search for one call of a row function.

    Args:
        tracing: How to trace it.
        occurring: Gives the lengths that the rows have, or None if those are not known yet.
        can_repeat: Says whether it may be traced once more than it must be.
    """

    def __init__(
        self, tracing: Tracing, occurring: Callable[[], list[Lengths] | None], can_repeat: Callable[[], bool]
    ) -> None:
        self._tracing = tracing
        self._occurring = occurring
        self._can_repeat = can_repeat
        self._traces = 0

    def _bounded(self, region: Region) -> Region | None:
        """`region` with `max_length` as a fact, if that is news.

        It is held back until it is needed, since it would make `row[3:]` dense where `max_length` is 3.
        """
        most = self._tracing.max_length
        if most is None:
            return None
        bounded = dataclasses.replace(region, symbolic_zero=False)
        for name in region.symbols:
            if (at_least(name, most + 1), False) not in region.facts:
                bounded = bounded.knowing(at_least(name, most + 1), False)
        return bounded if bounded.facts != region.facts else None

    def _lengths_in(self, region: Region) -> tuple[list[Lengths], bool]:
        """The lengths to trace `f` for, longest first, and whether every row of `region` has one of them."""
        scope = scope_of(region)
        bounds = [scope.range_of(scope.symbols[name])[1] for name in region.symbols]
        if not bounds or math.inf in bounds:
            return [], False
        ranges = [range(int(bound), -1, -1) for bound in bounds]
        count = math.prod(map(len, ranges))
        equal = region.lengths_for((n,) * len(bounds) for n in min(ranges, key=len))
        occurring = None if count <= _FEW_LENGTHS else self._occurring()
        if occurring is not None:
            # Two more lengths show which axes of a result vary.
            return sorted({*itertools.islice(equal, 2), *filter(region.contains, occurring)}, reverse=True), True
        if count <= MOST_LENGTHS:
            return list(region.lengths_for(itertools.product(*ranges))), True
        return list(itertools.islice(equal, MOST_LENGTHS + 1)), len(bounds) == 1

    def unrolled(self, region: Region, reason: Exception) -> list[Outcome] | None:
        """What `f` does at each length in `region`, if there are few enough and it runs at any."""
        region = self._bounded(region) or region
        choices, is_complete = self._lengths_in(region)
        if not 0 < len(choices) <= MOST_LENGTHS:
            return None
        if len(choices) > _FEW_LENGTHS and not self._tracing.runs_on_plain_arrays(region):
            return None
        outcomes = [self._tracing.at_lengths(region, lengths) for lengths in choices]
        found: list[Outcome] = [outcome for outcome in outcomes if isinstance(outcome, Success)]
        if not found:
            return None
        if current().explain:
            logging.getLogger("jragged").warning("f is traced for each of %d lengths. %s", len(choices), reason)
        errors = [outcome.error for outcome in outcomes if isinstance(outcome, Raised)]
        if not is_complete:
            errors.append(ValueError("it needs its lengths as ints, and so its arguments must have equal lengths"))
        traced: Any = tuple(outcome.region.lengths for outcome in found)
        return [*found, Raised(region, errors[-1], unless=traced)] if errors else found

    def _finer(self, failure: Raised) -> list[Region] | None:
        """Regions to try in place of one in which `f` failed, if more knowledge of the lengths may help."""
        region, unproven = failure.region, failure.unproven
        scope = scope_of(region)
        if unproven and unproven.equated and scope.knows(scope.of_sources(unproven.expression), "==") is None:
            raise _MustAgree(failure, unproven)
        if (bounded := self._bounded(region)) is not None:
            return [bounded] if regions.is_possible(bounded) else []
        if unproven is None:
            return None
        # Two sizes such as `min(n, 2)` and `2` may be equal once it is known which way each choice goes.
        nodes = [node for node in expressions.nodes(unproven.expression) if isinstance(node, tuple)]
        questions = [Question(("Sub", *node[1:]), ">=") for node in nodes if node[0] in ("min", "max")]
        if unproven.relation == ">=" or not any(node[0] in ("mod", "floordiv") for node in nodes):
            questions.append(unproven)
        for question in questions:
            value = scope.of_sources(question.expression)
            if scope.knows(value, question.relation) is None:
                return regions.split(region, Question(expression_of(value), question.relation))
        # Two sizes such as `n // 2` and `n1 // 2` can be shown to be equal only where the lengths are.
        names = sorted(set(expressions.leaves(unproven.expression, str)))
        if unproven.relation == "==" and len(names) == 2 and set(names) <= set(region.symbols):
            is_enough = scope.of_sources(expressions.substituted(unproven.expression, {names[1]: names[0]})) == 0
            if is_enough and scope.knows(scope.of_sources(("Sub", *names)), "==") is None:
                raise _MustAgree(failure, Question(("Sub", *names), "=="))
        return None

    def _retry(self, failure: Raised) -> list[Outcome]:
        region = failure.region
        parts = self._finer(failure) if self._traces < _MAX_TRACES else None
        if parts is not None:
            found = [outcome for part in parts for outcome in self._explore(part)]
        else:
            found = self.unrolled(region, failure.error) or []
        if not _has_success(found) and (settled := regions.with_settled_lengths(region)) != region:
            found = self._explore(settled)
        if parts is None and not found and 0 in region.lengths and not region.symbolic_zero:
            found = self._explore(dataclasses.replace(region, symbolic_zero=True))
        return found if _has_success(found) else [failure]

    def _hidden_question(self, found: Success, given: int) -> Question | None:
        """Whether two arguments have equal lengths, if `f` does something else where they have.

        It can find that out without asking, by comparing their `jax.typeof`, or by catching the error of `a + b`.
        """
        region = found.region
        scope = scope_of(region)
        names = [name for name in region.symbols if name in map(expressions.symbol, range(given))]
        for a, b in itertools.combinations(names, 2):
            if self._can_repeat() and scope.knows(scope.of_sources(("Sub", a, b)), "==") is None:
                equal = region.fixing(b, a)
                other = self._tracing.attempt(equal) if regions.is_possible(equal) else found
                if not isinstance(other, Success) or list(_outline(other)) != list(_outline(found)):
                    return Question(("Sub", a, b), "==")
        return None

    def _explore(self, region: Region) -> list[Outcome]:
        self._traces += 1
        outcome = self._tracing.attempt(region)
        if isinstance(outcome, Raised):
            return self._retry(outcome)
        if isinstance(outcome, Success):
            question = self._hidden_question(outcome, self._tracing.given)
            if question is None:
                return [outcome]
            outcome = Undecided(scope_of(region), question, is_asked=False)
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
            failure = need.failure
            question = need.question
        *unequal, equal = regions.split(region, question)
        found = self.outcomes(equal)
        if not _has_success(found):
            return [Raised(region, found[0].error if found else failure.error)]  # type: ignore[union-attr]
        return [*found, *(Raised(part, failure.error, unequal=question.equated) for part in unequal)]
