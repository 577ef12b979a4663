"""A reduction over all pairs of items that share a row, in linear memory.

The derivative of such a sum is another, so this one kernel is differentiable any number of times in either mode.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jragged._core.kernel_sets import Spec
from jragged._kernels.kernel import Kernel, jvp_of, or_zeros
from jragged._kernels.slots import keep

LEFT, RIGHT, SHARED = range(3)


class Band(NamedTuple):
    """How far before and after its own position an item looks, where None is no limit.

    With `from_end`, an item's position is that of the partner which is as far from the end of its row.
    """

    before: int | None = None
    after: int | None = None
    from_end: bool = False

    def mirrored(self) -> Band:
        """The same pairs, as the other side sees them."""
        return Band(self.after, self.before, self.from_end)


_EVERYWHERE = Band()


class Tile(NamedTuple):
    """Consecutive items of the row `row`, which has `length` in all. Slots past its end repeat the tile's first."""

    arrays: Sequence[Array]
    positions: Array
    live: Array
    row: Array
    length: Array


@dataclasses.dataclass(frozen=True)
class Job:
    """`function(frame, *operands)` gives a tile's share of each result; `frame` is both tiles, without their arrays."""

    function: Callable[..., Sequence[Array]]
    operands: tuple[int, ...]  # LEFT, RIGHT or SHARED, for each.
    results: tuple[tuple[int, Spec], ...]
    op: str
    band: Band
    max_length: int | None
    width: int


_pairs = Kernel("pairs", lambda *_, job: [spec for _, spec in job.results])


def reduce_pairs(
    function: Callable[..., Sequence[Array]],
    left: Sequence[Array],
    left_offsets: Array,
    right: Sequence[Array],
    right_offsets: Array,
    shared: Sequence[Array] = (),
    *,
    op: str = "sum",
    band: Band = _EVERYWHERE,
    max_length: int | None = None,
    totals: int = 0,
    width: int = 1,
) -> list[Array]:
    """For each left item, combine a function of it and each right item of the same row.

    Args:
        function: `function(left_tile, right_tile, *shared)` returns a list of arrays with an item for each left slot,
            already reduced over the right tile. Tiles may have any size.
            It must leave out every pair in which either slot is not `live`, by `where`,
            and must close over no traced array.
        left: One or more arrays of one capacity, with rows `left_offsets`. Results have this capacity.
        left_offsets: The rows of `left`.
        right: One or more arrays of one capacity, with rows `right_offsets`.
        right_offsets: The rows of `right`, as many as of `left`.
        shared: Arrays that every tile sees whole.
        op: `"sum"`, or `"max"` or `"min"`, which carry no gradient. Items with no partner get its identity.
        band: Where a left item looks. Tiles beyond that are skipped.
        max_length: A bound on the rows of both sides, which the caller has checked.
        totals: How many of the function's last results belong to no slot, and are summed over all the tiles.
        width: About how many elements the function holds for each pair. It only sets the sizes of tiles.
    """
    operands = [*left, *right, *shared]
    a, b = len(left), len(left) + len(right)

    def flat(frame: tuple[Tile, Tile], *xs: Array) -> Sequence[Array]:
        return function(frame[0]._replace(arrays=xs[:a]), frame[1]._replace(arrays=xs[a:b]), *xs[b:])

    kinds = (LEFT,) * len(left) + (RIGHT,) * len(right) + (SHARED,) * len(shared)
    # Tiles of one slot show the types of the results.
    number = Spec((), jnp.int32)
    frame = (Tile((), Spec((1,), jnp.int32), Spec((1,), bool), number, number),) * 2  # type: ignore[arg-type]
    shapes = [x.shape if k == SHARED else (1, *x.shape[1:]) for x, k in zip(operands, kinds, strict=True)]
    shares = jax.eval_shape(flat, frame, *(Spec(shape, x.dtype) for shape, x in zip(shapes, operands, strict=True)))
    own = len(shares) - totals
    results = (
        *((LEFT, Spec((len(left[0]), *share.shape[1:]), share.dtype)) for share in shares[:own]),
        *((SHARED, Spec(share.shape, share.dtype)) for share in shares[own:]),
    )
    if op != "sum":
        operands = jax.lax.stop_gradient(operands)
    job = Job(flat, kinds, results, op, band, max_length, width)
    return _pairs.bind(left_offsets, right_offsets, *operands, job=job)


@_pairs.defjvp
def _pairs_jvp(primals: Sequence[Array], tangents: Sequence[Array | None], *, job: Job) -> Any:
    count = len(job.operands)
    moving = [i for i in range(count) if tangents[2 + i] is not None]
    smooth = [i for i, (_, spec) in enumerate(job.results) if jnp.issubdtype(spec.dtype, jnp.inexact)]

    def function(frame: Any, *xs: Array) -> list[Array]:
        given = dict(zip(moving, xs[count:], strict=True))
        tangents_out = jvp_of(lambda *xs: job.function(frame, *xs), xs[:count], [given.get(i) for i in range(count)])[1]
        return [tangents_out[i] for i in smooth]

    kinds = job.operands + tuple(job.operands[i] for i in moving)
    jvp_job = dataclasses.replace(job, function=function, operands=kinds, results=tuple(job.results[i] for i in smooth))
    found = dict(zip(smooth, _pairs.bind(*primals, *(tangents[2 + i] for i in moving), job=jvp_job), strict=True))
    return _pairs.bind(*primals, job=job), [found.get(i) for i in range(len(job.results))]


@_pairs.deftranspose
def _pairs_transpose(cotangents: Any, left_offsets: Array, right_offsets: Array, *operands: Any, job: Job) -> Any:
    linear = {i: x for i, x in enumerate(operands) if isinstance(x, Spec)}
    known = [i for i in range(len(operands)) if i not in linear]

    def function(frame: Any, *xs: Array) -> Sequence[Array]:
        def forward(*values: Array) -> list[Array]:
            given = dict(zip([*known, *linear], [*xs[: len(known)], *values], strict=True))
            return list(job.function(frame, *(given[i] for i in range(len(given)))))

        def zeros(kind: int, spec: Spec) -> Array:
            return jnp.zeros(spec.shape if kind == SHARED else (len(frame[kind].live), *spec.shape[1:]), spec.dtype)

        def live_part(kind: int, cotangent: Array) -> Array:
            # Slots past a row's end repeat a real cotangent, which must count once.
            return cotangent if kind == SHARED else keep(frame[kind].live, cotangent)

        vjp = jax.vjp(forward, *(zeros(job.operands[i], spec) for i, spec in linear.items()))[1]
        return vjp([live_part(kind, x) for (kind, _), x in zip(job.results, xs[len(known) :], strict=True)])

    kinds = tuple(job.operands[i] for i in known) + tuple(kind for kind, _ in job.results)
    results = tuple((job.operands[i], spec) for i, spec in linear.items())
    transposed = dataclasses.replace(job, function=function, operands=kinds, results=results)
    cotangents = or_zeros(cotangents, [spec for _, spec in job.results])
    found = _pairs.bind(left_offsets, right_offsets, *(operands[i] for i in known), *cotangents, job=transposed)
    return {2 + i: cotangent for i, cotangent in zip(linear, found, strict=True)}
