"""An identity that lets gradient through only in live slots. Unlike a mask, it costs the forward pass nothing.

It is a primitive rather than a `custom_jvp` so that it also holds when a linear function is transposed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jragged import _kernels as K
from jragged._core import lowering


def gated(array: Array, live: Array) -> Array:
    """`array`, with no derivative where its leading axes are not flagged `live`."""
    return _gate.bind(*lowering.vary_together(array, live))


def _batch(axis_data: Any, operands: Sequence[Array], axes: Sequence[int | None]) -> Any:
    if all(axis is None for axis in axes):
        return _gate.bind(*operands), None
    return _gate.bind(*lowering.batch_at_front(axis_data, operands, axes)), 0


def _transpose(cotangent: Any, _: Any, live: Array) -> list[Any]:
    return [K.keep(live, ad.instantiate_zeros(cotangent)), None]


_gate = Primitive("jragged_gate")
_gate.def_impl(lambda array, live: array)
_gate.def_abstract_eval(lambda array, live: array)
ad.defjvp(_gate, lambda tangent, array, live: K.keep(live, tangent), None)
ad.primitive_transposes[_gate] = _transpose
batching.fancy_primitive_batchers[_gate] = _batch
mlir.register_lowering(_gate, lambda ctx, array, live: [array])
