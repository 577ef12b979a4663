"""Lowers a kernel to a call into the C++ library."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from jragged._checks import failures
from jragged._checks.failures import Message
from jragged._core.kernel_sets import Call
from jragged._kernels.native import library

FLOATS = ("bfloat16", "float16", "float32", "float64")
REALS = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", *FLOATS)


def can_call(call: Call) -> bool:
    """Whether the library takes such arrays at all: real numbers, of a known size other than zero."""
    arrays = [*call.operands, *call.results]
    sizes = [*call.batch, *(size for array in arrays for size in array.shape)]
    return all(array.dtype.name in REALS for array in arrays) and all(isinstance(n, int) and n > 0 for n in sizes)


def _sharding_rule(ctx: Any, batch: int) -> Any:
    """Tells Shardy that batch axes may be split and no others."""
    sizes = list(ctx.avals_in[0].shape[:batch])

    def name(i: int) -> str:
        # Shardy's syntax names factors i to z, and then z_1, z_2 and so on.
        return chr(ord("i") + i) if i < 18 else f"z_{i - 17}"

    def factors(aval: Any) -> str:
        own = range(len(sizes), len(sizes) + aval.ndim - batch)
        sizes.extend(aval.shape[batch:])
        return f"[{', '.join(map(name, [*range(batch), *own]))}]"

    operands, results = (", ".join(map(factors, avals)) for avals in (ctx.avals_in, ctx.avals_out))
    known = ", ".join(f"{name(i)}={size}" for i, size in enumerate(sizes))
    whole = ", ".join(map(name, range(batch, len(sizes))))
    rule = f"({operands})->({results}) {{{known}}} need_replication={{{whole}}}, custom"
    return mlir.ir.Attribute.parse(f"#sdy.op_sharding_rule<{rule}>")


def common_attributes(call: Call) -> dict[str, Any]:
    """The attributes that every kernel takes."""
    # What the library raises on meeting offsets that are out of order or bounds. Given nothing, it writes zeros.
    # A kernel that raised on one of several devices would leave the others waiting in a collective.
    damage = ": ".join(failures.DAMAGED) if call.settings.checks and call.is_local else ""
    return {"kernel": call.kernel, "batch": np.int64(len(call.batch)), "damage": damage}


def lower(ctx: mlir.LoweringRuleContext, call: Call, operands: Sequence[Any], *, has_side_effect: bool = False) -> Any:
    """The FFI call. Parameters that are numbers or strings become its attributes; shapes and dtypes need none."""
    batch = len(call.batch)
    attributes = common_attributes(call)
    for key, value in call.params.items():
        if isinstance(value, (str, int, float)):
            attributes[key] = np.int64(value) if isinstance(value, int) else value
    extra = {}
    if batch:
        # Without both of these XLA would gather a sharded stack onto every device.
        extra["mhlo.frontend_attributes"] = mlir.ir_attribute({"num_batch_dims": str(batch)})
        extra["sdy.sharding_rule"] = _sharding_rule(ctx, batch)
    return jax.ffi.ffi_lowering(library.KERNEL_TARGET, extra_attributes=extra, has_side_effect=has_side_effect)(
        ctx, *operands, **attributes
    )


def lower_raise(ctx: Any, record: Any, *, messages: Sequence[Message], has_side_effect: bool) -> Any:
    """A failed check. Unlike a callback, this leaves the program fit for JAX's persistent cache."""
    [message] = messages
    rule = jax.ffi.ffi_lowering(library.RAISE_TARGET, has_side_effect=has_side_effect)
    return rule(ctx, record, message=": ".join(message))
