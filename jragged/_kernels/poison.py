"""Reading a failure from an op's operands, and writing one into its results."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jragged._checks import exporting, failures
from jragged._checks.exporting import AfterCheck
from jragged._core import jax_internals, kernel_sets, lowering
from jragged._core.kernel_sets import Settings, Spec
from jragged._core.options import current
from jragged._kernels.kernel import Kernel

_failure = Kernel("failure", lambda offsets, capacity: Spec((failures.RECORD,), np.int32))
_damage = Kernel("damage", lambda offsets, capacity: Spec((failures.RECORD,), np.int32))


def failure_in(offsets: Array, capacity: int, *, reads_all: bool = False) -> Array:
    """The record that poisoned or damaged offsets hold, for each member of a stack.

    It reads only their ends, unless `reads_all` asks it to find a decrease too. A kernel set that can raise without
    making the device wait does so instead, and gives zeros.
    """
    kernel = _damage if reads_all else _failure
    return lowering.vmap_leading(functools.partial(kernel, capacity=capacity), offsets.ndim - 1)(offsets)


def poison(array: Array, record: Array, *, is_offsets: bool = False, after_check: AfterCheck = "no") -> Array:
    """`array`, unless `record` is a failure: then floats are NaN, offsets hold the record, and the rest are extreme.

    The leading axes of `record` are leading axes of `array`. Derivatives are poisoned likewise. `after_check` is for a
    dense result, which has no offsets to tell of the failure, and may therefore make `jax.export` refuse the program.
    """
    operands = lowering.vary_together(array, record)
    return _poison.bind(*operands, is_offsets=is_offsets, after_check=after_check, settings=current())


def _run_now(array: Array, record: Array, **params: Any) -> Array:
    if not jax.device_get(record).any():
        return array
    return kernel_sets.definition("poison")(array, record, is_offsets=params["is_offsets"])


def _batch(axis_data: Any, operands: Sequence[Array], axes: Sequence[int | None], **params: Any) -> Any:
    array, record = operands
    if axes[1] is None and (axes[0] is None or (record.ndim == 1 and not params["is_offsets"])):
        return _poison.bind(array, record, **params), axes[0]
    return _poison.bind(*lowering.batch_at_front(axis_data, operands, axes), **params), 0


def _transpose(cotangent: Any, _: Any, record: Array, **params: Any) -> list[Any]:
    return [cotangent if type(cotangent) is ad.Zero else _poison.bind(cotangent, record, **params), None]


def _lower(
    ctx: Any, *operands: Any, platform: str | None, settings: Settings, after_check: AfterCheck, **params: Any
) -> Any:
    if jax_internals.is_exporting(ctx):
        exporting.require_mark(ctx.avals_out[0], after_check)
    return kernel_sets.lower(ctx, operands, "poison", settings, platform, 0, params)


# It is no `Kernel`, because its result has the very type of its operand, weak or sharded as that may be.
_poison = Primitive("jragged_poison")
_poison.def_impl(_run_now)
_poison.def_abstract_eval(lambda array, record, **_: array)
ad.defjvp(_poison, lambda tangent, _, record, **params: _poison.bind(tangent, record, **params), None)
ad.primitive_transposes[_poison] = _transpose
batching.fancy_primitive_batchers[_poison] = _batch
for _target, _platform in kernel_sets.PLATFORMS.items():
    mlir.register_lowering(_poison, functools.partial(_lower, platform=_platform), _target)
