"""The object that `f` gets for `row.shape[0]`: a symbolic dimension of JAX's that never gives a wrong answer.

JAX's own takes a length to be at least 1, and says False to an `==` that it cannot prove. A `Length` gives the answer
that is true of every row in the region, whoever asks. If there is none, the trace stops with `Undecided`.

JAX's own machinery is the exception, and gets the answer that it is written for. It compares every size with 0 and 1 in
order to take shortcuts, so a true answer would cost three traces for each length, and 3 ** k for k filters, all to the
same effect. And its caches compare a length with each static shape that they have ever been given.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import math
import operator
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import InconclusiveDimensionOperation

from jragged._core.jax_internals import dimensions, tracing as jax_tracing
from jragged._core.jax_internals.dimensions import expression_of
from jragged._vmap import expressions, source_info
from jragged._vmap.tracing.regions import Dimension, Question, RegionScope, Relation, at_least, scope_of

Operator = Callable[[Any, Any], Any]

Instruction = tuple[FrameType, int]
"""One place in one running call."""

_JAX = ("jax", "jaxlib", "jragged")

# These put lengths only in caches, and in sets that test whether some shapes agree. One hash for all serves them.
_HASHING_SAFELY = ("flax", "equinox", "optax", "chex", "einops", "jaxtyping", "lineax", "optimistix", "diffrax")


class Undecided(BaseException):
    """Stops a trace at a question with more than one answer. It holds even if `f` catches it.

    Attributes:
        is_asked: Whether the code wants the answer, rather than a size that needs it to be exact.
    """

    def __init__(self, scope: RegionScope, question: Question, *, is_asked: bool) -> None:
        super().__init__(question)
        self.scope = scope
        self.question = question
        self.is_asked = is_asked


@dataclasses.dataclass
class Notes:
    """What happened to lengths during one trace.

    Attributes:
        scope: That of the lengths, or None if they are ints.
        is_probe: Whether the trace is made only to see if it fails.
        undecided: The first question that had no answer.
        unproven: What JAX has last asked and could not be told, since the last operation that succeeded. If the trace
            fails now, this is likely why.
        mended: The last symbol for whose empty rows a size was corrected, which may have made an int symbolic.
        hashed: Where a length was hashed, and the line. It would never be found among ints in a set.
        filters: For the symbol of each filter's length, the exception that asks for it to be found beforehand.
    """

    scope: RegionScope | None
    is_probe: bool = False
    undecided: Undecided | None = None
    unproven: Question | None = None
    mended: str | None = None
    hashed: dict[Instruction, str] = dataclasses.field(default_factory=dict)
    filters: dict[str, BaseException] = dataclasses.field(default_factory=dict)


_notes: contextvars.ContextVar[tuple[Notes, ...]] = contextvars.ContextVar("notes", default=())


def _notes_of(scope: RegionScope) -> Notes | None:
    return next((notes for notes in reversed(_notes.get()) if notes.scope is scope), None)


def current_notes() -> Notes:
    """Those of the innermost row function that is being traced."""
    return _notes.get()[-1]


def depth() -> int:
    """How many row functions are being traced, one inside another."""
    return len(_notes.get())


@contextlib.contextmanager
def _noting(stack: tuple[Notes, ...]) -> Iterator[None]:
    token = _notes.set(stack)
    try:
        yield
    finally:
        _notes.reset(token)


@contextlib.contextmanager
def taking_notes(notes: Notes) -> Iterator[None]:
    """Lengths of that scope tell the truth inside. It ends with the first `Undecided`, whatever became of that."""
    dimensions.admit_dimension_type(Length)
    try:
        with _noting((*_notes.get(), notes)):
            yield
    except BaseException as error:
        if notes.undecided is None or error is notes.undecided or isinstance(error, KeyboardInterrupt | SystemExit):
            raise
    if notes.undecided is not None:
        # `jit` may have kept a trace that took the `except` branch. With new scopes it is never found again.
        scope_of.cache_clear()
        raise notes.undecided


def as_plain_dimensions() -> contextlib.AbstractContextManager[None]:
    """Lengths answer as JAX's dimensions do inside, which is what the interpreter's rules are written for."""
    return _noting(tuple(Notes(None) for _ in _notes.get()))


def _stop(scope: RegionScope, question: Question, *, is_asked: bool) -> NoReturn:
    undecided = Undecided(scope, question, is_asked=is_asked)
    if (notes := _notes_of(scope)) is not None and notes.undecided is None:
        notes.undecided = undecided
    raise undecided


def has_length(x: Any) -> bool:
    """Whether `x` is a row's length, or an array with a length axis."""
    return type(x) is Length or (isinstance(x, jax.core.Tracer) and any(type(size) is Length for size in x.shape))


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


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _asker() -> FrameType:
    """The frame that has called a method of `Length`. The standard library only works for its own caller."""
    frame = sys._getframe(1)
    while frame.f_back and (frame.f_globals is globals() or _package(frame) in sys.stdlib_module_names):
        frame = frame.f_back
    return frame


def _wants_the_truth(scope: RegionScope) -> bool:
    return _notes_of(scope) is not None and not jax_tracing.takes_general_path(_asker())


def _truth(scope: RegionScope, value: Dimension, relation: Relation) -> bool:
    value = scope.true_value(value)
    answer = scope.knows(value, relation)
    if answer is None:
        _stop(scope, Question(expression_of(value), relation), is_asked=True)
    return answer


def _note_unproven(scope: RegionScope, value: Dimension, relation: Relation) -> None:
    if (notes := _notes_of(scope)) is not None:
        value = scope.true_value(value)
        if scope.knows(value, relation) is not False:
            notes.unproven = Question(expression_of(value), relation)


def _is_zero(scope: RegionScope, value: Dimension, *, is_routine: bool) -> bool:
    """Whether `value == 0`. JAX compares every size with 0 and 1 as a matter of routine, and needs no proof of that."""
    if isinstance(value, int):
        return value == 0
    if _wants_the_truth(scope):
        return _truth(scope, value, "==")
    if expressions.always_holds(expression_of(value), "=="):
        return True
    if not is_routine:
        _note_unproven(scope, value, "==")
    return False


def _is_not_negative(scope: RegionScope, value: Dimension) -> bool:
    if isinstance(value, int):
        return value >= 0
    if _wants_the_truth(scope):
        return _truth(scope, value, ">=")
    for one in (value, scope.true_value(value)):
        if (answer := scope.believes(one, ">=")) is not None:
            return answer
    _note_unproven(scope, value, ">=")
    raise InconclusiveDimensionOperation(f"It is not known whether {value} >= 0.")


def _is_at_least(scope: RegionScope, a: Dimension, b: Dimension) -> bool:
    """`a >= b`. Even a shape rule needs the true sign of a number, since a negative position counts from the end."""
    if isinstance(b, int) and b == 0:
        a = scope.true_value(a)
        if scope.believes(a, ">=") is not None and scope.knows(a, ">=") is None and not _wants_the_truth(scope):
            _stop(scope, at_least(scope.may_be_zero(a)[0], 1), is_asked=False)
    return _is_not_negative(scope, a - b)


def _extreme(scope: RegionScope, choose: Operator, a: Dimension, b: Dimension) -> Dimension:
    """`min` or `max`. JAX makes `max(n - 1, 0)`, the size of `row[:-1]`, into `n - 1`, which is wrong for an empty row.

    The error is taken out with a multiple of `min(n, 1)`. That gives `row[1:]` and `row[:-1]` one and the same size.
    """
    found = choose(a, b)
    a = scope.true_value(a)
    b = scope.true_value(b)
    if scope.zero is not None and scope.true_value(found) != (right := choose(a, b)):
        found = scope.symbols[scope.zero] if right == 0 else right
    names = scope.may_be_zero(a, b)
    notes = _notes_of(scope)
    for *operands, value in scope.with_empty_rows(a, b, scope.true_value(found)):
        error = value - choose(*operands)
        if error == 0:
            continue
        if len(names) > 1 or names[0] not in scope.has_items or not isinstance(error, int) or notes is None:
            _stop(scope, at_least(names[0], 1), is_asked=False)
        notes.mended = names[0]
        return found - error * (1 - scope.has_items[names[0]])
    return found


def _difference(scope: RegionScope, a: Dimension, b: Dimension) -> Dimension:
    """`a - b`. Where a symbol stands for 0, `row[1:]` has `n - n` items, and must stay symbolic too."""
    if scope.zero is not None and a == b and scope.true_value(a) != a:
        return scope.symbols[scope.zero]
    return a - b


def _dividing(divide: Operator) -> Callable[[RegionScope, Dimension, Dimension], Dimension]:
    def checked(scope: RegionScope, a: Dimension, b: Dimension) -> Dimension:
        if _is_zero(scope, b, is_routine=True):
            raise ZeroDivisionError("integer division or modulo by zero")
        return divide(a, b)

    return checked


def _is_multiple(a: Dimension, b: Dimension) -> bool:
    """JAX cannot see that a padded size such as `n + -n % 4` is a multiple of 4."""
    return isinstance(b, int) and expressions.always_holds(("mod", expression_of(a), abs(b)), "==")


def _quotient(a: Dimension, b: Dimension) -> Dimension:
    """A -1 in a shape divides by a negative number, and negates that. It must give the size that `f` would write."""
    if isinstance(b, int) and not isinstance(a, int):
        factor = dimensions.common_factor(a, b)
        a, b = a // factor, b // factor
    return -(a // -b) if _is_multiple(a, b) and b < 0 else a // b


def _remainder(a: Dimension, b: Dimension) -> Dimension:
    return 0 if _is_multiple(a, b) else a % b


def _power(scope: RegionScope, base: Dimension, exponent: Dimension) -> Any:
    if not _is_not_negative(scope, exponent):
        return jnp.asarray(as_length(base), float) ** jnp.asarray(as_length(exponent), float)
    return dimensions.power(base, exponent)


def _equal(scope: RegionScope, a: Dimension, b: Dimension) -> bool:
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
            if not isinstance(other, float) or not _wants_the_truth(self.scope):
                return method(self, other)
            if not math.isfinite(other):
                return on_arrays(*(0, other)[::order])
            # Against an integer, any number between two integers compares as the one halfway between them does.
            return method(self, int(other)) if other.is_integer() else method(2 * self, 2 * math.floor(other) + 1)

        return compare

    forward, reflected = _methods(on_arrays, on_lengths)
    return exact(forward, 1), exact(reflected, -1)


def _bitwise(operation: Operator) -> Callable[[RegionScope, Dimension, Dimension], Any]:
    return lambda scope, a, b: operation(jnp.asarray(as_length(a)), jnp.asarray(as_length(b)))


def _and(scope: RegionScope, a: Dimension, b: Dimension) -> Any:
    """`n & 1` is `n % 2`, on which Python can branch."""
    for value, mask in ((a, b), (b, a)):
        if isinstance(mask, int) and mask >= 0 and mask & (mask + 1) == 0:
            return value % (mask + 1)
    return _bitwise(operator.and_)(scope, a, b)


def _shift(operation: Operator) -> Callable[[RegionScope, Dimension, Dimension], Dimension]:
    def shifted(scope: RegionScope, a: Dimension, b: Dimension) -> Dimension:
        if not _is_not_negative(scope, b):
            raise ValueError("negative shift count")
        return operation(a, dimensions.power(2, b))

    return shifted


class Length(dimensions.Dimension):
    """The length of a row, or an integer that is computed from lengths."""

    __slots__ = ()
    scope: RegionScope

    __add__, __radd__ = _methods(operator.add)
    __sub__, __rsub__ = _methods(operator.sub, _difference)
    __mul__, __rmul__ = _methods(operator.mul)
    __floordiv__, __rfloordiv__ = _methods(operator.floordiv, _dividing(_quotient))
    __mod__, __rmod__ = _methods(operator.mod, _dividing(_remainder))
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
        return Length if _package(_asker()) in _JAX else int

    def __eq__(self, other: Any) -> Any:
        if self is other:
            return True
        is_foreign = isinstance(other, dimensions.Dimension) and other.scope is not self.scope
        if (is_foreign or as_dimension(other) is None) and not _wants_the_truth(self.scope):
            return False
        return self._equals(other)

    def __ne__(self, other: Any) -> Any:
        equal = self.__eq__(other)
        if equal is NotImplemented:
            return equal
        return not equal if isinstance(equal, bool) else ~equal

    def __hash__(self) -> int:
        """No hash is that of every row's length, and `jit` needs one. Any other use makes `f` need an int."""
        notes = _notes_of(self.scope)
        if notes is None:
            return super().__hash__()
        asker = _asker()
        if _package(asker) in _JAX:
            # `jit` hashes its static arguments with the user's frame on top, and only then calls JAX's Python code.
            for frame, _ in traceback.walk_stack(asker) if notes.hashed else ():
                notes.hashed.pop((frame, frame.f_lasti), None)
            return super().__hash__()
        if _package(asker) not in _HASHING_SAFELY:
            notes.hashed[asker, asker.f_lasti] = source_info.line_of(asker.f_code, asker.f_lineno)
        # With one hash for all, a set or a cache must compare lengths to tell them apart, and so learns the truth.
        return hash(self.scope)

    def __int__(self) -> int:
        if (notes := _notes_of(self.scope)) is not None:
            notes.unproven = None  # No further knowledge of the length would make this work.
        return super().__int__()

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
