"""Kernels that stand for a function: a fusion of other kernels and elementwise work, and its derivative.

The derivative computes the function again from its operands. So nothing inside a fusion is saved for a gradient, and
the gradient can be a fusion too.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jragged._core.kernel_sets import Spec
from jragged._kernels.kernel import Kernel, in_some


class Code(Protocol):
    """Machine code, which is freed with this object."""

    def address(self, form: int) -> int:
        """That of one form of the loop."""


class Loop(NamedTuple):
    """Generated code, and how to call it. `native/generated.h` says what the roles mean.

    Attributes:
        name: A hash of the code. Programs hold this and no address, so that they can be cached on disk.
        compile: Gives its machine code for one of the native library's instruction sets.
        forms: It is 2 if there is a second form, whose lanes lie along one row, and else 1.
        reads: The positions of the fusion's operands that it takes.
        roles: A character for each of those, for each result, and for each of the temporary `spills`.
        columns: The width of the items if each lane is a column, or 0 if it is a row.
        limit: The longest row that it takes.
        capacity: The greatest capacity of its axes.
        idle: Sorting the rows by length pays if the longest exceeds the mean by more than this.
    """

    name: str
    compile: Callable[[str], Code]
    forms: int
    reads: tuple[int, ...]
    roles: str
    spills: int
    columns: int
    limit: int
    capacity: int
    idle: int


class Differentiable(Protocol):
    """A function of arrays with derivatives of its own. Dicts are by the position of an operand or a result."""

    @property
    def types(self) -> Sequence[Spec]:
        """Those of the results."""

    def reached(self, moving: tuple[int, ...]) -> tuple[int, ...]:
        """The results that have a tangent if these operands do."""

    def jvp(self, operands: Sequence[Array], tangents: Mapping[int, Array]) -> Sequence[Array]:
        """The tangents of those results."""

    def vjp(
        self, operands: Sequence[Array], cotangents: Mapping[int, Array], wanted: tuple[int, ...]
    ) -> Sequence[Array]:
        """The cotangents of the `wanted` operands."""


class Fusible(Differentiable, Protocol):
    """A fusion."""

    loop: Loop

    def define(self, *operands: Array) -> list[Array]:
        """Its results, by the kernels that it stands for."""

    def with_spares(self, operands: Sequence[Array], results: Sequence[Array]) -> list[Array]:
        """The results of the loop, which zeros spare slots, with what `define` would have there."""


_fused = Kernel("fused", lambda *_, fusion: list(fusion.types))
_jvp = Kernel("jvp", lambda *_, function, moving: [function.types[i] for i in function.reached(moving)])


def fused(fusion: Fusible, *operands: Array) -> list[Array]:
    """`fusion.define(*operands)`, which a kernel set may run as one loop."""
    return _fused.bind(*operands, fusion=fusion)


def tangents_of(
    function: Differentiable, primals: Sequence[Array], tangents: Sequence[Array | None]
) -> list[Array | None]:
    """The tangents of the results of `function`, in a form whose transpose is `function.vjp`."""
    moving = tuple(i for i, tangent in enumerate(tangents) if tangent is not None)
    reached, given = function.reached(moving), [tangents[i] for i in moving]
    found = _jvp.bind(*primals, *given, function=function, moving=moving) if reached else []
    by_position = dict(zip(reached, found, strict=True))
    return [by_position.get(i) for i in range(len(function.types))]


def jvp_definition(*operands: Array, function: Differentiable, moving: tuple[int, ...]) -> list[Array]:
    """The definition of the derivative."""
    count = len(operands) - len(moving)
    return list(function.jvp(operands[:count], dict(zip(moving, operands[count:], strict=True))))


def vjp_of(
    function: Callable[..., Sequence[Array]],
    operands: Sequence[Any],
    cotangents: Mapping[int, Array],
    wanted: Sequence[int],
) -> list[Array]:
    """`jax.vjp` of the results that have a cotangent, in the `wanted` operands."""

    def chosen(*arrays: Array) -> list[Array]:
        results = function(*arrays)
        return [results[i] for i in cotangents]

    partial = in_some(chosen, operands, wanted)
    return list(jax.vjp(partial, *(operands[i] for i in wanted))[1](list(cotangents.values())))


def _linear(operands: Sequence[Any]) -> tuple[tuple[int, ...], list[Array]]:
    """The operands that a transpose is asked for, and all operands with zeros for those."""
    wanted = tuple(i for i, x in enumerate(operands) if isinstance(x, Spec))
    return wanted, [jnp.zeros(x.shape, x.dtype) if isinstance(x, Spec) else x for x in operands]


def transposed(function: Differentiable, cotangents: Sequence[Array | None], *operands: Any) -> dict[int, Array]:
    """The transpose rule of a `function` that is linear in the operands that are asked for."""
    wanted, arrays = _linear(operands)
    given = {i: x for i, x in enumerate(cotangents) if x is not None}
    return dict(zip(wanted, function.vjp(arrays, given, wanted), strict=True))


_fused.defjvp(lambda primals, tangents, fusion: (fused(fusion, *primals), tangents_of(fusion, primals, tangents)))
_fused.deftranspose(lambda cotangents, *operands, fusion: transposed(fusion, cotangents, *operands))


@_jvp.deftranspose
def _jvp_transpose(cotangents: Any, *operands: Any, function: Differentiable, moving: tuple[int, ...]) -> Any:
    (wanted, arrays), count = _linear(operands), len(operands) - len(moving)
    if wanted[0] < count:  # The function was linear already, and has been differentiated in something else.
        given = {i: x for i, x in enumerate(cotangents) if x is not None}
        found = vjp_of(lambda *xs: jvp_definition(*xs, function=function, moving=moving), arrays, given, wanted)
    else:
        given = {i: x for i, x in zip(function.reached(moving), cotangents, strict=True) if x is not None}
        found = list(function.vjp(operands[:count], given, tuple(moving[i - count] for i in wanted)))
    return dict(zip(wanted, found, strict=True))
