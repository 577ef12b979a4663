"""A linear function with a transpose of its own, for code that JAX cannot transpose, such as a loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from jragged._core.kernel_sets import Spec
from jragged._kernels.kernel import Kernel, or_zeros


class _Linear(NamedTuple):
    """Both functions take the `known` operands first."""

    forward: Callable[..., list[Array]]
    backward: Callable[..., list[Array]]
    known: int
    results: tuple[Spec, ...]


_linear = Kernel("linear", lambda *_, function: list(function.results))


def linear(forward: Callable[[Any, Any], Any], backward: Callable[[Any, Any], Any], known: Any, x: Any) -> Any:
    """`forward(known, x)`, whose transpose is `backward(known, cotangent)`. They take and give pytrees of arrays."""
    results = jax.eval_shape(forward, known, x)
    count = len(jax.tree.leaves(known))

    def flat(function: Callable[[Any, Any], Any], operand: Any) -> Callable[..., list[Array]]:
        structure = jax.tree.structure((known, operand))
        return lambda *arrays: jax.tree.leaves(function(*jax.tree.unflatten(structure, arrays)))

    types = tuple(Spec(own.shape, own.dtype) for own in jax.tree.leaves(results))
    function = _Linear(flat(forward, x), flat(backward, results), count, types)
    return jax.tree.unflatten(
        jax.tree.structure(results), _linear.bind(*jax.tree.leaves((known, x)), function=function)
    )


@_linear.deftranspose
def _transpose(cotangents: Sequence[Array | None], *operands: Any, function: _Linear) -> dict[int, Array]:
    found = function.backward(*operands[: function.known], *or_zeros(cotangents, function.results))
    return dict(enumerate(found, function.known))
