"""`lax.scan` along each row, as a kernel that the fuser can see into. Its gradient is two more such scans."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jragged._core import dtypes
from jragged._core.kernel_sets import Spec
from jragged._core.lowering import varying
from jragged._kernels.along import lanes
from jragged._kernels.fused import tangents_of, transposed, vjp_of
from jragged._kernels.kernel import Kernel, jvp_of
from jragged._kernels.slots import column


@dataclasses.dataclass(frozen=True, eq=False)
class Recurrence:
    """A scan whose operands are the offsets, each row's `constants` and first `carries`, and then buffers of items.

    Attributes:
        body: A closed jaxpr, from one row's constants, carries and items to its next carries and its outputs.
        longest: A bound on the rows, if one is known.
        in_parallel: Gives the results from the operands without going through each row in order, if that can be done.
    """

    body: Any
    constants: int
    carries: int
    reverse: bool
    nrows: int
    capacity: int
    longest: int | None = None
    in_parallel: Callable[..., list[Array]] | None = None

    def define(self, offsets: Array, *arrays: Array) -> list[Array]:
        """The last carries, and the outputs with zeros in their spare slots."""
        if self.in_parallel:
            return self.in_parallel(offsets, *arrays)
        a, b = self.constants, self.constants + self.carries

        def step(operands: lanes.Operands, live: Array, restart: Callable[..., list[Array]]) -> list[Array]:
            return varying(jax.vmap(self._step)(*operands.rows[:a], *restart(operands.rows[a:]), *operands.items), live)

        scan = lanes.Scan(step, self.body.out_avals[: self.carries], self.capacity, self.reverse)
        found = lanes.scan_in_lanes(scan, offsets, lanes.Operands((), arrays[:b], arrays[b:]), self.longest)
        is_empty = offsets[1:] == offsets[:-1]
        last = [jnp.where(column(is_empty, x), start, x) for start, x in zip(arrays[a:b], found, strict=False)]
        return last + found[self.carries :]

    @property
    def types(self) -> list[Spec]:
        """Those of the results."""
        leads = [self.nrows] * self.carries + [self.capacity] * (len(self.body.out_avals) - self.carries)
        return [Spec((lead, *x.shape), x.dtype) for lead, x in zip(leads, self.body.out_avals, strict=True)]

    def reached(self, moving: tuple[int, ...]) -> tuple[int, ...]:
        """The results that have a tangent."""
        return tuple(i for i, x in enumerate(self.types) if dtypes.is_inexact(x.dtype))

    def jvp(self, operands: Sequence[Array], tangents: Mapping[int, Array]) -> list[Array]:
        """Their tangents."""
        given = [tangents.get(i) for i in range(len(operands))]
        found = jvp_of(self.define, operands, given)[1]
        return [found[i] for i in self.reached(())]

    def vjp(self, operands: Sequence[Array], cotangents: Mapping[int, Array], wanted: tuple[int, ...]) -> list[Array]:
        """The cotangents of the `wanted` operands: a scan that keeps its carries, and then one the other way."""
        a, b = self.constants, self.constants + self.carries
        offsets, *arrays = operands
        smooth = [i for i in self.reached(()) if i < self.carries]
        summed, spread = [i - 1 for i in wanted if i <= a], [i - 1 for i in wanted if i > b]
        outputs = [i for i in cotangents if i >= self.carries]

        def keeping(constants: Any, carry: Any, items: Any) -> Any:
            return self._step(*constants, *carry, *items)[: self.carries], carry

        def backward(constants: Any, carry: Any, items: Any) -> Any:
            (own, totals), (before, xs, given) = carry, items
            seeds = dict(zip([*smooth, *outputs], [*own, *given], strict=True))
            asked = [*(a + i for i in smooth), *summed, *spread]
            found = iter(vjp_of(self._step, [*constants, *before, *xs], seeds, asked))
            return ([next(found) for _ in own], [total + next(found) for total in totals]), list(found)

        _, befores = self._scan(keeping, offsets, arrays[:a], arrays[a:b], arrays[b:], self.reverse)
        last = [cotangents[i] if i in cotangents else jnp.zeros_like(arrays[a + i]) for i in smooth]
        start = last, [jnp.zeros_like(arrays[i]) for i in summed]
        items = befores, arrays[b:], [cotangents[i] for i in outputs]
        found = jax.tree.leaves(self._scan(backward, offsets, arrays[:a], start, items, not self.reverse))
        by_position = dict(zip([*(a + i for i in smooth), *summed, *spread], found, strict=True))
        return [by_position[i - 1] for i in wanted]

    def _step(self, *operands: Array) -> list[Array]:
        return jax.core.eval_jaxpr(self.body.jaxpr, self.body.consts, *operands)

    def _scan(
        self, step: Callable[..., Any], offsets: Array, constants: Any, start: Any, xs: Any, reverse: bool
    ) -> Any:
        """Another scan over these rows, of pytrees."""
        one = jax.tree.map(lambda x: Spec(x.shape[1:], x.dtype), (constants, start, xs))
        body, shapes = jax.make_jaxpr(step, return_shape=True)(*one)
        carries = len(jax.tree.leaves(start))
        other = dataclasses.replace(
            self, body=body, constants=len(constants), carries=carries, reverse=reverse, in_parallel=None
        )
        found = recurrence(other, offsets, *jax.tree.leaves((constants, start, xs)))
        return jax.tree.unflatten(jax.tree.structure(shapes), found)


_recurrence = Kernel("recurrence", lambda *_, scan: scan.types)


def recurrence(scan: Recurrence, *operands: Array) -> list[Array]:
    """Each row's last carries, and the outputs for each slot."""
    return _recurrence.bind(*operands, scan=scan)


_recurrence.defjvp(lambda primals, tangents, scan: (recurrence(scan, *primals), tangents_of(scan, primals, tangents)))
_recurrence.deftranspose(lambda cotangents, *operands, scan: transposed(scan, cotangents, *operands))
