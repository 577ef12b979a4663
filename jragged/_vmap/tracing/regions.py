"""Sets of rows, described by facts about their lengths, and what follows from those facts.

JAX's symbolic dimensions do the algebra. They take every symbol to be at least 1, so whatever they conclude is worked
out again with 0 for the symbols that may be 0.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax.extend.core import InconclusiveDimensionOperation

from jragged._core.jax_internals import dimensions
from jragged._core.jax_internals.dimensions import Expression, expression_of
from jragged._vmap import expressions
from jragged._vmap.expressions import symbol

Dimension = Any
"""An int, or a plain symbolic dimension of JAX's in the scope of one region."""

Lengths = tuple[int, ...]
"""A row's length in each source of offsets."""

Relation = Literal["==", ">="]


class Question(NamedTuple):
    """Whether `expression == 0`, or whether `expression >= 0`."""

    expression: Expression
    relation: Relation

    def answer(self, value: Any) -> Any:
        """The answer where the expression has `value`."""
        return value == 0 if self.relation == "==" else value >= 0

    @property
    def equated(self) -> tuple[str, str] | None:
        """The two symbols, if this asks whether they are equal."""
        match self:
            case Question(("Sub", str(a), str(b)) | ("Add", ("USub", str(a)), str(b)), "=="):
                return a, b
        return None


class Fact(NamedTuple):
    """A question and its answer."""

    question: Question
    holds: bool


def at_least(name: str, least: int) -> Question:
    """Whether the symbol is `least` or more."""
    return Question(("Sub", name, least), ">=")


@dataclasses.dataclass(frozen=True)
class Region:
    """The rows that have `least` items or more in each source, and of whose lengths the `facts` are true.

    Attributes:
        lengths: The length that `f` is given for each source of offsets. It starts as the source's own symbol, and
            becomes a number, or an expression in the other symbols, where the facts fix it.
        symbolic_zero: Whether a length of 0 is given as a symbol all the same. JAX refuses `max` and its kin on an
            array that it knows to be empty, but on a symbolic axis they reach our rules, which have an answer.
        depth: How many other row functions are being traced around this one. Each must have a scope of its own.
        is_overridden: Whether the overrides are in place. That needs its own scope too, or `jit` would not trace again.
    """

    lengths: tuple[Expression, ...]
    least: tuple[int, ...]
    facts: tuple[Fact, ...] = ()
    symbolic_zero: bool = False
    depth: int = 0
    is_overridden: bool = False

    @property
    def symbols(self) -> list[str]:
        """The symbols that no fact has fixed."""
        return [symbol(source) for source, length in enumerate(self.lengths) if length == symbol(source)]

    def has_longest_rows(self, max_length: int | None) -> bool:
        """Whether it reaches up to the longest rows that are allowed, so that no `min_length` could leave it out."""
        scope, longest = scope_of(self), math.inf if max_length is None else max_length
        return all(scope.range_of(scope.of_sources(length))[1] >= longest for length in self.lengths)

    def knowing(self, question: Question, holds: bool) -> Region:
        """The part of this region in which `question` has the answer `holds`."""
        return dataclasses.replace(self, facts=(*self.facts, Fact(question, holds)))

    def fixing(self, name: str, value: Expression) -> Region:
        """The part of this region in which the symbol equals `value`, with the symbol replaced."""
        lengths = tuple(expressions.substituted(length, {name: value}) for length in self.lengths)
        return dataclasses.replace(self.knowing(Question(("Sub", name, value), "=="), True), lengths=lengths)

    def contains(self, lengths: Sequence[int]) -> bool:
        """Whether a row with these lengths in the sources is in it."""
        values = {symbol(source): length for source, length in enumerate(lengths)}
        return all(map(operator.ge, lengths, self.least)) and all(
            question.answer(expressions.on_ints(question.expression, values)) == holds for question, holds in self.facts
        )

    def lengths_for(self, choices: Iterable[Sequence[int]]) -> Iterator[Lengths]:
        """The lengths in the sources for each choice of values for the `symbols`, where those are in this region."""
        for choice in choices:
            values = dict(zip(self.symbols, choice, strict=True))
            lengths = tuple(expressions.on_ints(length, values) for length in self.lengths)
            if self.contains(lengths):
                yield lengths

    def examples(self) -> Iterator[Lengths]:
        """Some of the lengths in this region, with those that are least special first."""
        numbers = {abs(x) for fact in self.facts for x in expressions.leaves(fact.question.expression, int)}
        nearby = sorted({x + step for x in {*self.least, *numbers} for step in (0, 1, 2)} - {*range(13)})
        choices = itertools.product([*range(12, -1, -1), *nearby], repeat=len(self.symbols))
        return self.lengths_for(itertools.islice(choices, 10_000))

    def only(self, lengths: Lengths) -> Region:
        """The part of this region that has exactly these lengths."""
        facts = [Fact(Question(("Sub", symbol(source), n), "=="), True) for source, n in enumerate(lengths)]
        return dataclasses.replace(self, lengths=lengths, facts=tuple(facts), symbolic_zero=False)


class RegionScope(jax.export.SymbolicScope):
    """JAX's scope for the dimensions of one region, which can also answer questions about them.

    Attributes:
        region: The one that it is for.
        symbols: The dimension of each source's symbol.
        zero: The symbol that stands for 0, if the region has one.
        has_items: For each symbol that may be 0, a dimension that is 0 where it is, and 1 elsewhere.
    """

    def __init__(self, region: Region) -> None:
        names = [symbol(source) for source in range(len(region.lengths))]
        facts = [*(Fact(at_least(*own), True) for own in zip(names, region.least, strict=True)), *region.facts]
        # A scope takes its constraints as text, and to print one takes a scope. So a first one is made without any.
        self.region = region
        self._lengths = dict(zip(names, region.lengths, strict=True))
        self._filters: dict[str, Dimension] = {}
        self.has_items: dict[str, Dimension] = {}
        self.symbols = dict(zip(names, jax.export.symbolic_shape(", ".join(names)), strict=True))
        super().__init__([text for fact in facts for text in self._constraints(fact)])
        self.symbols = dict(zip(names, jax.export.symbolic_shape(", ".join(names), scope=self), strict=True))
        self.zero = names[region.lengths.index(0)] if region.symbolic_zero else None
        self._known: dict[tuple[str, Relation], bool] = {}
        self._may_be_zero = set(region.symbols)
        for question, holds in facts:
            self._learn(question, holds)
        if not region.symbolic_zero:
            self.has_items = {name: dimensions.at_most_one(self.symbols[name]) for name in self._may_be_zero}

    def filter_length(self, name: str) -> Dimension:
        """The dimension of a filter's symbol. A region holds no fact about one."""
        if name not in self._filters:
            [dimension] = jax.export.symbolic_shape(name, scope=self)
            self.has_items[name] = dimensions.at_most_one(dimension)
            self._may_be_zero.add(name)
            self._filters[name] = dimension
        return self._filters[name]

    def _constraints(self, fact: Fact) -> list[str]:
        value = self.of_sources(fact.question.expression)
        if isinstance(value, int) and fact.question.answer(value) != fact.holds:
            raise ValueError("No lengths fit these facts.")
        if isinstance(value, int) or "power" in str(value):
            return []
        if fact.question.relation == ">=":
            return [f"{value} >= 0" if fact.holds else f"{-1 - value} >= 0"]
        return [f"{value} >= 0", f"{-value} >= 0"] if fact.holds else []

    def _learn(self, question: Question, holds: bool) -> None:
        """Note the fact in both of its spellings, since JAX can follow only some constraints, and none with `!=`."""
        value = self.of_sources(question.expression)
        self._known[str(value), question.relation] = holds
        if question.relation == "==":
            self._known[str(-value), "=="] = holds
        else:
            self._known[str(-1 - value), ">="] = not holds
        for name in list(self._may_be_zero):
            at_zero = self._with_zeros(value, [name])
            if isinstance(at_zero, int) and question.answer(at_zero) != holds:
                self._may_be_zero.remove(name)

    def of_sources(self, expression: Expression) -> Dimension:
        """An expression in the sources' own lengths, with what is fixed in this region filled in."""
        values: dict[Any, Dimension] = {("min", name, 1): value for name, value in self.has_items.items()}
        values.update(self.symbols | self._filters)
        return expressions.on_dimensions(expressions.substituted(expression, self._lengths), values)

    def _with_zeros(self, value: Dimension, names: Sequence[str]) -> Dimension:
        values = self.symbols | self._filters | dict.fromkeys(names, 0)
        return expressions.on_dimensions(expression_of(value), values)

    def true_value(self, value: Dimension) -> Dimension:
        """`value` with 0 for the symbol that stands for it."""
        return value if self.zero is None else self._with_zeros(value, [self.zero])

    def may_be_zero(self, *values: Dimension) -> list[str]:
        """The symbols in `values` that are 0 in some rows of the region."""
        if not self._may_be_zero:
            return []
        found = {name for value in values for name in expressions.leaves(expression_of(value), str)}
        return sorted(found & self._may_be_zero)

    def with_empty_rows(self, *values: Dimension) -> Iterator[list[Dimension]]:
        """`values` again for each way in which some of their symbols can be 0."""
        names = self.may_be_zero(*values)
        for count in range(1, len(names) + 1):
            for zeros in itertools.combinations(names, count):
                yield [self._with_zeros(value, zeros) for value in values]

    def believes(self, value: Dimension, relation: Relation) -> bool | None:
        """Whether `value` has the relation to 0 where no symbol is 0, or None if that varies or cannot be shown."""
        if (known := self._known.get((str(value), relation))) is not None:
            return known
        if expressions.always_holds(expression_of(value), relation):
            return True
        if relation == "==":
            sides = self.believes(value, ">="), self.believes(-value, ">=")
            if False in sides:
                return False
            return True if all(sides) else None
        try:
            return bool(value >= 0)
        except InconclusiveDimensionOperation:
            return None

    def knows(self, value: Dimension, relation: Relation) -> bool | None:
        """Whether `value` has the relation to 0 in every row of the region, or None."""
        if (known := self._known.get((str(value), relation))) is not None:
            return known
        if relation == ">=" and expressions.is_plain_sum(expression_of(value)):
            return True
        values = [value, *(other for [other] in self.with_empty_rows(value))]
        answers = {self.believes(one, relation) for one in values}
        return answers.pop() if len(answers) == 1 else None

    def is_never_negative_for_empty_rows(self, value: Dimension) -> bool:
        """A plain sum is tested apart, since there are too many ways in which the lengths of many filters can be 0."""
        if expressions.is_plain_sum(expression_of(value)):
            return True
        return all(self.believes(other, ">=") for [other] in self.with_empty_rows(value))

    def range_of(self, value: Dimension) -> tuple[float, float]:
        """The least and the greatest that `value` can be where no symbol is 0."""
        return dimensions.bounds(value)

    def settled(self, value: Dimension) -> Dimension:
        """`value` as an int, if it is the same in every row of the region."""
        value = self.true_value(value)
        low, high = self.range_of(value)
        return int(low) if low == high and self.knows(value - int(low), "==") else value


@functools.lru_cache(maxsize=256)
def scope_of(region: Region) -> RegionScope:
    """The same scope every time, so that `jit` finds its traces of the functions that `f` calls again.

    That is sound, because a question with more than one answer in the scope ends a trace before `jit` can keep it.
    """
    return RegionScope(region)


def is_possible(region: Region) -> bool:
    """False if it can be shown that no row is in `region`."""
    try:
        scope = scope_of(region)
        for value in scope.symbols.values():
            scope.range_of(value)  # JAX looks at the constraints only when it is first asked something.
    except ValueError:
        return False
    return True


def with_settled_lengths(region: Region) -> Region:
    """`region` with an int for each symbol that has only one value in it, while the others may still have any."""
    scope = scope_of(region)
    for name in region.symbols:
        if isinstance(value := scope.settled(scope.symbols[name]), int):
            region = region.fixing(name, value)
    return region


def solution(value: Dimension, symbols: Mapping[str, Dimension]) -> tuple[str, Expression] | None:
    """A symbol, and what it equals in terms of other symbols where `value` is 0, if it can be isolated."""
    for name, own in reversed(list(symbols.items())):
        for rest in (own - value, own + value):
            others = set(expressions.leaves(expression_of(rest), str))
            if others and name not in others:
                return name, expression_of(rest)
    return None


def _parts(region: Region, question: Question) -> list[Region]:
    scope = scope_of(region)
    value = scope.of_sources(question.expression)
    # JAX reasons from a fact as if no symbol were 0. So the empty rows go first, and the question is asked again later.
    if (names := scope.may_be_zero(value)) and not question.equated:
        return [region.knowing(at_least(names[0], 1), True), region.fixing(names[0], 0)]
    if question.relation == ">=":
        long_rows = {name: 10_007 + 2 * i for i, name in enumerate(scope.symbols)}
        usual = question.answer(expressions.on_ints(question.expression, long_rows))
        return [region.knowing(question, usual), region.knowing(question, not usual)]
    unequal = region.knowing(question, False)
    for side in (value, -value):
        if scope.knows(side, ">="):
            unequal = region.knowing(Question(expression_of(side - 1), ">="), True)
    solved = solution(value, scope.symbols)
    return [unequal, region.fixing(*solved) if solved else region.knowing(question, True)]


def split(region: Region, question: Question) -> list[Region]:
    """Parts of `region` that come closer to having one answer to `question`. The part with the long rows is first."""
    return [part for part in _parts(dataclasses.replace(region, symbolic_zero=False), question) if is_possible(part)]
