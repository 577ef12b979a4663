"""A row function as its cases: a trace for each region, the regions in which it fails, and the form of each result."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import subjaxprs

from jragged._core.jax_internals import dimensions, tracing as jax_tracing
from jragged._core.jax_internals.dimensions import Expression, expression_of
from jragged._dispatch.closures import Trace
from jragged._vmap.expressions import symbol
from jragged._vmap.sizes import Shape, is_length, length_axes
from jragged._vmap.tracing import refusals
from jragged._vmap.tracing.lengths import as_dimension, depth
from jragged._vmap.tracing.regions import Region, scope_of
from jragged._vmap.tracing.search import Failure, Leaf, Search, Success


class Case(NamedTuple):
    """What `f` computes for the rows of a region. The trace takes its constants as its first arguments."""

    region: Region
    trace: Trace

    @property
    def types(self) -> list[Any]:
        """The shape and dtype of each result."""
        return [out.aval for out in self.trace.jaxpr.outvars]


class Refused(NamedTuple):
    """Rows that must raise when the program runs, because `f` would. `unequal` is that of the `Failure`."""

    region: Region
    reason: str
    unequal: tuple[str, str] | None = None


class Form(NamedTuple):
    """How one result of all the cases becomes one array.

    Attributes:
        axes: The axes whose size differs among the rows. With none the result is dense.
        shape: The shape for one row, with None on those axes.
        givers: The cases that give it any items.
        size: An expression for the size of axis 0, if one is right in all cases.
    """

    axes: tuple[int, ...]
    shape: tuple[int | None, ...]
    dtype: Any
    givers: tuple[int, ...]
    size: Expression | None


@dataclasses.dataclass(frozen=True)
class RowFunction:
    """A traced function of one row, without its constants. Equal ones compute the same.

    Attributes:
        cases: The first is that of the long rows.
        results: The structure of the result.
    """

    cases: tuple[Case, ...]
    refused: tuple[Refused, ...]
    forms: tuple[Form, ...]
    results: Any = dataclasses.field(compare=False)

    @functools.cached_property
    def has_own_derivatives(self) -> bool:
        """Whether it calls a user's `custom_jvp` or `custom_vjp`, whose rule the trace does not show."""
        return any(_has_own_derivatives(case.trace.jaxpr) for case in self.cases)


def _has_own_derivatives(jaxpr: Any) -> bool:
    if any(map(jax_tracing.has_users_derivative, jaxpr.eqns)):
        return True
    return any(map(_has_own_derivatives, subjaxprs(jaxpr)))


def _settled(region: Region, shape: Shape) -> Shape:
    """`shape` with an int for each size that is the same in all rows of `region`."""
    return tuple(scope_of(region).settled(as_dimension(size)) if is_length(size) else size for size in shape)


def _gives_nothing(region: Region, shape: Shape, usual: Shape) -> bool:
    """Whether a result of `shape` is an empty row of the ragged result that has the `usual` shape."""
    return length_axes(usual)[:1] == [0] and _settled(region, shape)[:1] == (0,)


def _mismatch(found: Success, first: Success) -> str | None:
    """Why the results of `found` cannot go in the same arrays as those of `first`, if they cannot."""
    if found.results != first.results:
        return f"it returns {found.results} there, and {first.results} for other rows"
    for own, usual in zip(found.closed.out_avals, first.closed.out_avals, strict=True):
        if own.ndim != usual.ndim and not _gives_nothing(found.region, own.shape, usual.shape):
            return f"it returns an array of shape {own.shape} there, and one of shape {usual.shape} for other rows"
    return None


def _common_size(regions: Sequence[Region], shapes: Sequence[Shape]) -> Expression | None:
    if not shapes[0] or not is_length(shapes[0][0]):
        return None
    usual = expression_of(shapes[0][0])
    for region, shape in zip(regions[1:], shapes[1:], strict=True):
        scope = scope_of(region)
        difference = scope.of_sources(("max", usual, 0)) - scope.true_value(as_dimension(shape[0]))
        if not scope.knows(difference, "=="):
            return None
    return usual


def _form(regions: Sequence[Region], types: Sequence[Any]) -> Form:
    usual = types[0].shape
    givers = [i for i, region in enumerate(regions) if i == 0 or not _gives_nothing(region, types[i].shape, usual)]
    settled = [_settled(regions[i], types[i].shape) for i in givers]

    def varies(axis: int) -> bool:
        found = [shape[axis] for shape in settled]
        return is_length(usual[axis]) or not all(isinstance(size, int) and size == usual[axis] for size in found)

    axes = set(filter(varies, range(len(usual))))
    if axes:
        axes.update(axis for i in givers for axis in length_axes(types[i].shape))
    dtype = types[0].dtype
    if any(types[i].dtype != dtype for i in givers):
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.result_type(*(types[i] for i in givers))
    shape = tuple(None if axis in axes else size for axis, size in enumerate(usual))
    return Form(tuple(sorted(axes)), shape, dtype, tuple(givers), _common_size(regions, [x.shape for x in types]))


def _refusal(search: Search, failure: Failure, *, is_alone: bool) -> Exception | None:
    """The error to raise now for `failure`, or None to leave that to the rows of its region, if there are any."""
    if failure.unequal:
        return None
    if dimensions.mixes_scopes(failure.error):
        return refusals.explained(failure.error)
    if refusals.is_about_a_symbol(failure.error) and failure.doubt is None:
        return refusals.needs_an_int(failure.error, is_about_shapes=False)
    if search.runs_on_plain_arrays(failure.region):
        return refusals.needs_an_int(failure.error, is_about_shapes=failure.doubt is not None)
    if is_alone or refusals.needs_values(failure.error):
        return refusals.explained(failure.error)
    return None


def trace(
    function: Callable[..., Any], leaves: Sequence[Leaf], given: int, least: int, most: int | None
) -> tuple[RowFunction, list[list[Any]]]:
    """`function` of the arrays `leaves`, for rows of `least` to `most` items, and what each case closes over.

    `least` holds for the first `given` sources of offsets.
    """
    count = 1 + max(leaf.source for leaf in leaves if leaf.source is not None)
    search = Search(function, leaves, most)
    outcomes = search.outcomes(
        Region(tuple(map(symbol, range(count))), (least,) * given + (0,) * (count - given), depth=depth())
    )
    successes = [outcome for outcome in outcomes if isinstance(outcome, Success)]
    is_alone = not any(any(found.region.lengths) for found in successes)
    refused = []
    for failure in (outcome for outcome in outcomes if isinstance(outcome, Failure)):
        error = _refusal(search, failure, is_alone=is_alone)
        if error is failure.error:
            raise error
        if error is not None:
            raise error from failure.error
        refused.append(Refused(failure.region, f"it raises {refusals.summary(failure.error)}", failure.unequal))
    reasons = [_mismatch(found, successes[0]) for found in successes]
    refused += [Refused(found.region, reason) for found, reason in zip(successes, reasons, strict=True) if reason]
    successes = [found for found, reason in zip(successes, reasons, strict=True) if not reason]
    cases = tuple(Case(found.region, Trace(found.closed.jaxpr)) for found in successes)
    regions = [case.region for case in cases]
    forms = tuple(_form(regions, types) for types in zip(*(case.types for case in cases), strict=True))
    row = RowFunction(cases, tuple(refused), forms, successes[0].results)
    return row, [list(found.closed.consts) for found in successes]
