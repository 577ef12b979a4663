"""The object that `f` gets for `row.shape[0]`: a symbolic dimension of JAX's that never gives a wrong answer.

JAX's own takes a length to be at least 1, and says False to an `==` that it cannot prove. Its shape rules depend on
both, and are written for them: there, False only means "take the general path". So a `Length` looks at who is asking.
Those rules get JAX's usual answer. All other code gets the answer that is true of every row in the region, and if there
is none the trace stops with `Undecided`.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import math
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import InconclusiveDimensionOperation

from jragged._core.jax_internals import dimensions, tracing as jax_tracing
from jragged._core.jax_internals.dimensions import expression_of
from jragged._vmap import source_info
from jragged._vmap.source_info import Spot
from jragged._vmap.tracing.regions import Dimension, Question, Relation, Scope, at_least

Operator = Callable[[Any, Any], Any]


class Undecided(BaseException):
    """Stops a trace at a question with more than one answer. It is no `Exception`, so that `f` does not catch it.

    Attributes:
        is_asked: Whether the code wants the answer, rather than a size that needs it to be exact.
    """

    def __init__(self, scope: Scope, question: Question, *, is_asked: bool) -> None:
        super().__init__(question)
        self.scope, self.question, self.is_asked = scope, question, is_asked


class Unproven(NamedTuple):
    """A question that a shape rule could not be answered. If the trace fails at the same spot, this is likely why."""

    question: Question
    spot: Spot


@dataclasses.dataclass
class Notes:
    """What happened to lengths during one trace.

    Attributes:
        scope: That of the lengths.
        depth: The number of traces in progress, with this one.
        doubt: The last one.
        mended: The last symbol for whose empty rows a size was corrected, which may have made an int symbolic.
        hashed: Where the user's code hashed a length, and the line. It would never be found among ints in a set.
    """

    scope: Scope
    depth: int
    doubt: Unproven | None = None
    mended: str | None = None
    hashed: dict[Spot, str] = dataclasses.field(default_factory=dict)


_notes: contextvars.ContextVar[Notes | None] = contextvars.ContextVar("notes", default=None)


def _notes_of(scope: Scope) -> Notes | None:
    notes = _notes.get()
    return notes if notes is not None and notes.scope is scope else None


def depth() -> int:
    """How many row functions are being traced, one inside another."""
    notes = _notes.get()
    return 0 if notes is None else notes.depth


@contextlib.contextmanager
def taking_notes(scope: Scope) -> Iterator[Notes]:
    """Collect the notes of the trace that runs inside."""
    dimensions.admit_dimension_type(Length)
    token = _notes.set(notes := Notes(scope, depth() + 1))
    try:
        yield notes
    finally:
        _notes.reset(token)


def as_length(value: Dimension) -> Any:
    """An int as it is, and a dimension as a `Length`."""
    return dimensions.recast(value, Length) if isinstance(value, dimensions.Dimension) else value


def as_dimension(value: Any) -> Dimension | None:
    """A `Length` as JAX's own dimension, an integer as an int, and anything else as None."""
    if isinstance(value, Length):
        return dimensions.recast(value, dimensions.Dimension)
    if isinstance(value, jax.core.Tracer):
        return None
    try:
        return operator.index(value)
    except TypeError:
        return None


def _asker() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and (frame.f_code.co_filename == __file__ or source_info.is_go_between(frame)):
        frame = frame.f_back
    return frame


def _wants_the_truth(asker: FrameType) -> bool:
    origin = source_info.origin(asker.f_code.co_filename)
    return jax_tracing.branches_on_sizes(asker) if origin == "jax" else origin != "jragged"


def _truth(scope: Scope, value: Dimension, relation: Relation) -> bool:
    value = scope.true_value(value)
    answer = scope.knows(value, relation)
    if answer is None:
        raise Undecided(scope, Question(expression_of(value), relation), is_asked=True)
    return answer


def _note_doubt(scope: Scope, value: Dimension, relation: Relation, asker: FrameType) -> None:
    if (notes := _notes_of(scope)) is not None:
        value = scope.true_value(value)
        if scope.knows(value, relation) is not False:
            notes.doubt = Unproven(Question(expression_of(value), relation), source_info.spot_outside_jax(asker))


def _is_zero(scope: Scope, value: Dimension, *, is_routine: bool) -> bool:
    """Whether `value == 0`. Shape rules compare every size with 0 and 1 as a matter of routine, which is no doubt."""
    if isinstance(value, int):
        return value == 0
    if _wants_the_truth(asker := _asker()):
        return _truth(scope, value, "==")
    if not is_routine:
        _note_doubt(scope, value, "==", asker)
    return False


def _is_not_negative(scope: Scope, value: Dimension) -> bool:
    if isinstance(value, int):
        return value >= 0
    if _wants_the_truth(asker := _asker()):
        return _truth(scope, value, ">=")
    for one in (value, scope.true_value(value)):
        if (answer := scope.believes(one, ">=")) is not None:
            return answer
    _note_doubt(scope, value, ">=", asker)
    raise InconclusiveDimensionOperation(f"It is not known whether {value} >= 0.")


def _is_at_least(scope: Scope, a: Dimension, b: Dimension) -> bool:
    """`a >= b`. Even a shape rule needs the true sign of a number, since a negative position counts from the end."""
    if isinstance(b, int) and b == 0:
        a = scope.true_value(a)
        if scope.believes(a, ">=") is not None and scope.knows(a, ">=") is None and not _wants_the_truth(_asker()):
            raise Undecided(scope, at_least(scope.may_be_zero(a)[0], 1), is_asked=False)
    return _is_not_negative(scope, a - b)


def _extreme(scope: Scope, choose: Operator, a: Dimension, b: Dimension) -> Dimension:
    """`min` or `max`. JAX makes `max(n - 1, 0)`, the size of `row[:-1]`, into `n - 1`, which is wrong for an empty row.

    The error is taken out with a multiple of `min(n, 1)`. That gives `row[1:]` and `row[:-1]` one and the same size.
    """
    found, a, b = choose(a, b), scope.true_value(a), scope.true_value(b)
    if scope.hollow is not None and scope.true_value(found) != (right := choose(a, b)):
        found = scope.symbols[scope.hollow] if right == 0 else right
    names, notes = scope.may_be_zero(a, b), _notes_of(scope)
    for *operands, value in scope.with_empty_rows(a, b, scope.true_value(found)):
        error = value - choose(*operands)
        if error == 0:
            continue
        if len(names) > 1 or names[0] not in scope.has_items or not isinstance(error, int) or notes is None:
            raise Undecided(scope, at_least(names[0], 1), is_asked=False)
        notes.mended = names[0]
        return found - error * (1 - scope.has_items[names[0]])
    return found


def _difference(scope: Scope, a: Dimension, b: Dimension) -> Dimension:
    """`a - b`. In a hollow region `row[1:]` has `n - n` items, and must stay symbolic as the row does."""
    if scope.hollow is not None and a == b and scope.true_value(a) != a:
        return scope.symbols[scope.hollow]
    return a - b


def _dividing(divide: Operator) -> Callable[[Scope, Dimension, Dimension], Dimension]:
    def checked(scope: Scope, a: Dimension, b: Dimension) -> Dimension:
        if _is_zero(scope, b, is_routine=True):
            raise ZeroDivisionError("integer division or modulo by zero")
        return divide(a, b)

    return checked


def _power(scope: Scope, base: Dimension, exponent: Dimension) -> Any:
    if not _is_not_negative(scope, exponent):
        return jnp.asarray(as_length(base), float) ** jnp.asarray(as_length(exponent), float)
    return dimensions.power(base, exponent)


def _equal(scope: Scope, a: Dimension, b: Dimension) -> bool:
    return _is_zero(scope, a - b, is_routine=isinstance(b, int) and b in (0, 1))


def _methods(on_arrays: Operator, on_lengths: Callable[..., Any] | None = None) -> tuple[Any, Any]:
    """An operator and its reflection: `on_lengths(scope, a, b)` between integers, or else that of arrays."""

    def apply(self: Length, other: Any, order: int) -> Any:
        dimension = as_dimension(other)
        if dimension is None:
            if not isinstance(other, (float, complex)) and not hasattr(other, "dtype"):
                return NotImplemented
            return on_arrays(*(self.__jax_array__(), other)[::order])
        operands = (as_dimension(self), dimension)[::order]
        return as_length(on_lengths(self.scope, *operands) if on_lengths else on_arrays(*operands))

    return lambda self, other: apply(self, other, 1), lambda self, other: apply(self, other, -1)


def _comparisons(on_arrays: Operator, on_lengths: Callable[..., bool]) -> tuple[Operator, Operator]:
    """`_methods` for a comparison, which a Python float has too: `n > 1.5` is `2 * n > 3`."""

    def exact(method: Operator, order: int) -> Operator:
        def compare(self: Length, other: Any) -> Any:
            if not isinstance(other, float) or not _wants_the_truth(_asker()):
                return method(self, other)
            if not math.isfinite(other):
                return on_arrays(*(0, other)[::order])
            # Against an integer, any number between two integers compares as the one halfway between them does.
            return method(self, int(other)) if other.is_integer() else method(2 * self, 2 * math.floor(other) + 1)

        return compare

    forward, reflected = _methods(on_arrays, on_lengths)
    return exact(forward, 1), exact(reflected, -1)


def _bitwise(operation: Operator) -> Callable[[Scope, Dimension, Dimension], Any]:
    return lambda scope, a, b: operation(jnp.asarray(as_length(a)), jnp.asarray(as_length(b)))


def _and(scope: Scope, a: Dimension, b: Dimension) -> Any:
    """`n & 1` is `n % 2`, on which Python can branch."""
    for value, mask in ((a, b), (b, a)):
        if isinstance(mask, int) and mask >= 0 and mask & (mask + 1) == 0:
            return value % (mask + 1)
    return _bitwise(operator.and_)(scope, a, b)


def _shift(operation: Operator) -> Callable[[Scope, Dimension, Dimension], Dimension]:
    def shifted(scope: Scope, a: Dimension, b: Dimension) -> Dimension:
        if not _is_not_negative(scope, b):
            raise ValueError("negative shift count")
        return operation(a, dimensions.power(2, b))

    return shifted


class Length(dimensions.Dimension):
    """The length of a row, or an integer that is computed from lengths."""

    __slots__ = ()
    scope: Scope

    __add__, __radd__ = _methods(operator.add)
    __sub__, __rsub__ = _methods(operator.sub, _difference)
    __mul__, __rmul__ = _methods(operator.mul)
    __floordiv__, __rfloordiv__ = _methods(operator.floordiv, _dividing(operator.floordiv))
    __mod__, __rmod__ = _methods(operator.mod, _dividing(operator.mod))
    __pow__, __rpow__ = _methods(operator.pow, _power)
    __lshift__, __rlshift__ = _methods(operator.lshift, _shift(operator.mul))
    __rshift__, __rrshift__ = _methods(operator.rshift, _shift(operator.floordiv))
    __and__, __rand__ = _methods(operator.and_, _and)
    __or__, __ror__ = _methods(operator.or_, _bitwise(operator.or_))
    __xor__, __rxor__ = _methods(operator.xor, _bitwise(operator.xor))
    __ge__, __le__ = _comparisons(operator.ge, _is_at_least)
    __gt__, __lt__ = _comparisons(operator.gt, lambda scope, a, b: not _is_at_least(scope, b, a))
    _equals = _comparisons(operator.eq, _equal)[0]

    # `jax.core.min_dim` and `max_dim` call these.
    min, rmin = _methods(jnp.minimum, lambda scope, a, b: _extreme(scope, jax.core.min_dim, a, b))
    max, rmax = _methods(jnp.maximum, lambda scope, a, b: _extreme(scope, jax.core.max_dim, a, b))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance(n, int)` asks for this, and is true of every row. JAX and jragged must see what it really is."""
        return Length if source_info.origin(_asker().f_code.co_filename) in ("jax", "jragged") else int

    def __eq__(self, other: Any) -> Any:
        if self is other:
            return True
        is_foreign = isinstance(other, dimensions.Dimension) and other.scope is not self.scope
        if is_foreign and not _wants_the_truth(_asker()):
            return False
        if as_dimension(other) is None and not _wants_the_truth(_asker()):
            return False
        return self._equals(other)

    def __ne__(self, other: Any) -> Any:
        equal = self.__eq__(other)
        if equal is NotImplemented:
            return equal
        return not equal if isinstance(equal, bool) else ~equal

    def __hash__(self) -> int:
        asker, notes = _asker(), _notes.get()
        origin = source_info.origin(asker.f_code.co_filename)
        if origin in ("jax", "jragged"):
            # If the call that hashed it has come this far, it was one of a cached function, such as `jit` makes.
            for spot in source_info.spots(asker) if notes and notes.hashed else ():
                notes.hashed.pop(spot, None)  # type: ignore[union-attr]
            return super().__hash__()
        if origin == "user" and notes is not None:
            notes.hashed[Spot(asker, asker.f_lasti)] = source_info.line_of(asker.f_code, asker.f_lineno)
        # With one hash for all, a set or a cache must compare lengths to tell them apart, and so learns the truth.
        return hash(self.scope)

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Length:
        return self

    def __abs__(self) -> Any:
        return self.max(-self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __deepcopy__(self, memo: Any) -> Length:
        return self
