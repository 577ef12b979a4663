"""A row function as its cases: a trace for each region, the regions in which it fails, and the form of each result."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jragged._core.jax_internals import dimensions, tracing as jax_tracing
from jragged._core.jax_internals.dimensions import Expression, expression_of
from jragged._dispatch import dataflow
from jragged._dispatch.closures import HashableJaxpr
from jragged._dispatch.state import require_shared
from jragged._vmap import expressions
from jragged._vmap.errors import NeedsIntError
from jragged._vmap.expressions import symbol
from jragged._vmap.overrides.registry import NeedsOverrides
from jragged._vmap.sizes import Shape, is_length, length_axes
from jragged._vmap.tracing import refusals
from jragged._vmap.tracing.attempts import Outcome, Raised, Success, Tracing
from jragged._vmap.tracing.lengths import as_dimension, depth
from jragged._vmap.tracing.regions import Lengths, Region, scope_of
from jragged._vmap.tracing.search import Search

_ADVICE = (
    "For batch statistics, give the layer and jragged.vmap the same axis_name=, and skip empty rows with fill_value=. "
    "Otherwise return the value from f."
)


class Request(NamedTuple):
    """What to trace.

    Attributes:
        least: The `min_length` of each source of offsets.
        occurring: See `Search`.
        can_repeat: See `Search`.
        unroll_for: The error that calls for a trace for each length, if there has been one.
    """

    tracing: Tracing
    least: tuple[int, ...]
    randomness: dataflow.Randomness
    occurring: Callable[[], list[Lengths] | None]
    can_repeat: Callable[[], bool]
    unroll_for: Exception | None = None


class Case(NamedTuple):
    """What `f` computes for the rows of a region. The jaxpr takes its constants first, and the row's number last."""

    region: Region
    jaxpr: HashableJaxpr
    is_unrolled: bool

    @property
    def types(self) -> list[Any]:
        """The shape and dtype of each result."""
        return [out.aval for out in self.jaxpr.jaxpr.outvars]


class Refused(NamedTuple):
    """Rows that must raise when the program runs, because `f` would. The last two are those of the `Raised`."""

    region: Region
    reason: str
    unequal: tuple[str, str] | None = None
    unless: tuple[Lengths, ...] = ()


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
        structure: That of the results and the state.
    """

    cases: tuple[Case, ...]
    refused: tuple[Refused, ...]
    forms: tuple[Form, ...]
    structure: Any = dataclasses.field(compare=False)

    @functools.cached_property
    def has_own_derivatives(self) -> bool:
        """Whether it calls a user's `custom_jvp` or `custom_vjp`, whose rule the trace does not show."""
        equations = (equation for case in self.cases for equation in dataflow.equations(case.jaxpr.jaxpr))
        return any(map(jax_tracing.has_users_derivative, equations))

    @property
    def uses_numbers(self) -> bool:
        """Whether it reads the row's number."""
        for case in self.cases:
            jaxpr = case.jaxpr.jaxpr
            if any(x is jaxpr.invars[-1] for equation in jaxpr.eqns for x in equation.invars):
                return True
        return False


def _settled(region: Region, shape: Shape) -> Shape:
    """`shape` with an int for each size that is the same in all rows of `region`."""
    return tuple(scope_of(region).settled(as_dimension(size)) if is_length(size) else size for size in shape)


def _gives_nothing(region: Region, shape: Shape, usual: Shape) -> bool:
    """Whether a result of `shape` is an empty row of the ragged result that has the `usual` shape."""
    return length_axes(usual)[:1] == [0] and _settled(region, shape)[:1] == (0,)


def _mismatch(found: Success, first: Success) -> str | None:
    """Why the results of `found` cannot go in the same arrays as those of `first`, if they cannot."""
    if found.structure != first.structure:
        own, usual = (outcome.structure.children()[0] for outcome in (found, first))
        if own == usual:
            return "it makes other variables there than for other rows"
        return f"it returns {own} there, and {usual} for other rows"
    for own, usual in zip(found.closed.out_avals, first.closed.out_avals, strict=True):
        if own.ndim != usual.ndim and not _gives_nothing(found.region, own.shape, usual.shape):
            return f"it returns an array of shape {own.shape} there, and one of shape {usual.shape} for other rows"
    return None


def _common_size(regions: Sequence[Region], shapes: Sequence[Shape]) -> Expression | None:
    if not shapes[0] or not is_length(shapes[0][0]):
        return None
    usual = expression_of(shapes[0][0])
    names = {name for shape in shapes for name in expressions.leaves(expression_of(shape[0]), str)}
    if not names <= scope_of(regions[0]).symbols.keys():
        return None  # Each case has filters of its own.
    for region, shape in zip(regions[1:], shapes[1:], strict=True):
        scope = scope_of(region)
        difference = scope.of_sources(("max", usual, 0)) - scope.true_value(as_dimension(shape[0]))
        if not scope.knows(difference, "=="):
            return None
    return usual


def _dtype(regions: Sequence[Region], types: Sequence[Any]) -> Any:
    """The dtype that holds the results of all cases.

    The empty rows cannot turn the others' integers into floats, which would round them. JAX often gives those rows a
    NaN or a default dtype, though there may be no such row.
    """
    if jnp.issubdtype(types[0].dtype, jnp.integer):
        types = [x for x, own in zip(types, regions, strict=True) if x is types[0] or any(own.lengths) or x.weak_type]
    if all(x.dtype == types[0].dtype for x in types):
        return types[0].dtype
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*types)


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
    dtype = _dtype([regions[i] for i in givers], [types[i] for i in givers])
    shape = tuple(None if axis in axes else size for axis, size in enumerate(usual))
    return Form(tuple(sorted(axes)), shape, dtype, tuple(givers), _common_size(regions, [x.shape for x in types]))


def _refusal(tracing: Tracing, failure: Raised, *, is_alone: bool) -> Exception | None:
    """The error to raise now for `failure`, or None to leave that to the rows of its region, if there are any."""
    error = failure.error
    if failure.unequal or failure.unless:
        return None
    if isinstance(error, NeedsIntError):
        return error
    if dimensions.mixes_scopes(error):
        return refusals.explained(error)
    if refusals.is_about_a_symbol(error) and failure.unproven is None:
        return refusals.needs_an_int(error, is_about_shapes=False)
    if failure.region.symbols and tracing.runs_on_plain_arrays(failure.region):
        return refusals.needs_an_int(error, is_about_shapes=failure.unproven is not None)
    if is_alone or refusals.needs_values(error):
        return refusals.explained(error)
    return None


def _outcomes(request: Request, *, is_overridden: bool) -> list[Outcome]:
    """What `f` does in each region. It raises if `f` cannot be mapped at all."""
    names = tuple(map(symbol, range(len(request.least))))
    everything = Region(names, request.least, depth=depth(), is_overridden=is_overridden)
    search = Search(request.tracing, request.occurring, request.can_repeat)
    reason = request.unroll_for
    if reason is None:
        try:
            outcomes = search.outcomes(everything)
        except NeedsIntError as error:
            reason = error
    if reason is not None:
        outcomes = search.unrolled(everything, reason) or []
        if not outcomes:
            raise reason
    is_alone = not any(any(outcome.region.lengths) for outcome in outcomes if isinstance(outcome, Success))
    for failure in (outcome for outcome in outcomes if isinstance(outcome, Raised)):
        refusal = _refusal(request.tracing, failure, is_alone=is_alone)
        if refusal is failure.error:
            raise refusal
        if refusal is not None:
            raise refusal from failure.error
    return outcomes


def _search(request: Request) -> list[Outcome]:
    try:
        return _outcomes(request, is_overridden=False)
    except NeedsOverrides:
        pass
    return _outcomes(request, is_overridden=True)


def _with_sharing_settled(found: Success, request: Request) -> Success:
    """`found`, once it is known that the rows share what they must, and no random draw that they must not."""
    closed = found.closed
    if not found.structure.children()[1].num_leaves and not dataflow.has_draws(closed):
        return found
    axis_env = request.tracing.axis_env
    axis_name = axis_env[0][0] if axis_env else None
    is_own = [True] * len(closed.in_avals)
    dependence = dataflow.dependence(closed, is_own, axis_name)
    differs = [flag or bool(length_axes(x.shape)) for flag, x in zip(dependence.is_own, closed.out_avals, strict=True)]
    require_shared("vmap", "row", found.structure.unflatten(differs)[1], _ADVICE)
    if not dependence.shared_draws or request.randomness == "same":
        return found
    if request.randomness == "error":
        raise dataflow.shared_draw_error("vmap", "row", dependence.shared_draws[0])

    def redrawn(*xs: jax.Array) -> list[jax.Array]:
        return dataflow.with_own_draws("vmap", closed, xs, is_own, xs[-1], axis_name)

    return found._replace(closed=jax.make_jaxpr(redrawn, axis_env=axis_env)(*closed.in_avals))


def trace(request: Request) -> tuple[RowFunction, list[list[Any]]]:
    """The row function, and what each of its cases closes over."""
    outcomes = _search(request)
    if len({outcome.structure.children()[1] for outcome in outcomes if isinstance(outcome, Success)}) > 1:
        outcomes = _search(request)  # A later case has changed a variable. Now every case will report that one.
    refused = []
    successes: list[Success] = []
    for outcome in outcomes:
        if isinstance(outcome, Raised):
            reason = f"it raises {refusals.summary(outcome.error)}"
            refused.append(Refused(outcome.region, reason, outcome.unequal, outcome.unless))
        elif successes and (mismatch := _mismatch(outcome, successes[0])):
            refused.append(Refused(outcome.region, mismatch))
        else:
            successes.append(_with_sharing_settled(outcome, request))
    cases = tuple(Case(found.region, HashableJaxpr(found.closed.jaxpr), found.is_unrolled) for found in successes)
    regions = [case.region for case in cases]
    forms = tuple(_form(regions, types) for types in zip(*(case.types for case in cases), strict=True))
    row = RowFunction(cases, tuple(refused), forms, successes[0].structure)
    return row, [list(found.closed.consts) for found in successes]
