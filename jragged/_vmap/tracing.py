"""Traces a row function with a symbol for each length."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import InconclusiveDimensionOperation, subjaxprs

from jragged._core import jax_internals
from jragged._ragged.closures import Trace
from jragged._vmap.errors import WAY_OUT

# Five sets of offsets can be grouped in 52 ways, and six in 203.
_MAX_SEARCHED = 5


class Leaf(NamedTuple):
    """The type of a mapped array in one row. If it is ragged, `shape` follows its length, that of offsets `source`."""

    source: int | None
    shape: tuple[int, ...]
    dtype: Any


@dataclasses.dataclass(frozen=True)
class RowFunction:
    """A traced function of one row, without its constants. Equal ones compute the same.

    Attributes:
        symbols: For each source of offsets, the name of its length. Sources with one name must be equal.
        results: The structure of the result.
    """

    trace: Trace
    symbols: tuple[str, ...]
    results: Any = dataclasses.field(compare=False)

    @functools.cached_property
    def has_own_derivatives(self) -> bool:
        """Whether it calls a user's `custom_jvp` or `custom_vjp`, whose rule the trace does not show."""
        return _has_own_derivatives(self.trace.jaxpr)


def _has_own_derivatives(jaxpr: Any) -> bool:
    if any(map(jax_internals.has_users_derivative, jaxpr.eqns)):
        return True
    return any(map(_has_own_derivatives, subjaxprs(jaxpr)))


@functools.lru_cache(maxsize=64)
def _lengths(count: int, least: int) -> tuple[Any, ...]:
    """The same symbols every time, so that JAX finds the traces of its own functions again."""
    names = ["n", *(f"n{i}" for i in range(1, count))]
    constraints = [f"{name} >= {least}" for name in names if least > 1]
    return tuple(jax.export.symbolic_shape(", ".join(names), constraints=constraints))


def _groupings(count: int) -> Iterator[tuple[int, ...]]:
    """Ways to give `count` sources a symbol each, those that assume least first."""
    yield tuple(range(count))
    for symbols in range(count - 1, 1, -1) if count <= _MAX_SEARCHED else ():
        for choice in itertools.product(range(symbols), repeat=count):
            if list(dict.fromkeys(choice)) == list(range(symbols)):
                yield choice
    if count > 1:
        yield (0,) * count


def _traces_at_one_length(function: Callable[..., Any], leaves: Sequence[Leaf], length: int) -> bool:
    shapes = [leaf.shape if leaf.source is None else (length, *leaf.shape) for leaf in leaves]
    types = [jax.ShapeDtypeStruct(shape, leaf.dtype) for shape, leaf in zip(shapes, leaves, strict=True)]
    try:
        jax.eval_shape(lambda *xs: function(*xs), *types)
    except Exception:
        return False
    return True


def _explained(error: Exception) -> Exception:
    first = str(error).partition("\n")[0]
    if not isinstance(error, InconclusiveDimensionOperation):
        return TypeError(
            "jragged.vmap: f, or a function that it calls, needs a row's length as a Python int, but it differs from "
            "row to row. Write row.shape[0] instead of len(row), jnp.arange instead of range, and lax.scan instead of "
            f"a loop. {WAY_OUT}"
        )
    return TypeError(
        f"jragged.vmap: f needs to know more about a row's length, n, than it can: {first.rstrip('.')}. If f "
        "assumes some least length, pass it as min_length=. To branch on the length use jnp.where or lax.cond, "
        f"and to loop over a row use lax.scan. {WAY_OUT}"
    )


def trace(function: Callable[..., Any], leaves: Sequence[Leaf], least: int) -> tuple[RowFunction, list[Any]]:
    """`function` of the arrays `leaves`, for rows of `least` items or more, and what it closes over.

    Sources get lengths of their own, unless the function can only be traced when some of them agree.
    """
    count = 1 + max(leaf.source for leaf in leaves if leaf.source is not None)
    errors = []
    for grouping in _groupings(count):
        lengths = [_lengths(count, least)[i] for i in grouping]
        shapes = [leaf.shape if leaf.source is None else (lengths[leaf.source], *leaf.shape) for leaf in leaves]
        types = [jax.ShapeDtypeStruct(shape, leaf.dtype) for shape, leaf in zip(shapes, leaves, strict=True)]
        try:
            # JAX would reuse its trace of a function that it has seen, whatever has become of the closure.
            closed, results = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*types)
        except Exception as error:  # Libraries report unequal shapes with exceptions of any class.
            errors.append(error)
        else:
            row = RowFunction(Trace(closed.jaxpr), tuple(map(str, lengths)), jax.tree.structure(results))
            return row, list(closed.consts)
    # JAX words these errors differently in each version. What they share is that a plain int would have done.
    if not _traces_at_one_length(function, leaves, max(least, 8)):
        raise errors[-1]
    raise _explained(errors[-1]) from errors[-1]
