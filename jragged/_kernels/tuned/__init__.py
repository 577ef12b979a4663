"""The kernel set `"tuned"`: other libraries' kernels for attention and per-row products, on GPUs and TPUs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax

from jragged._core import jax_internals
from jragged._core.kernel_sets import Call, Declined, Implementation, KernelSet, register
from jragged._kernels.in_jax import in_jax
from jragged._kernels.kernel import Rule
from jragged._kernels.tuned import attention, matmul, nvidia, tpu


def _entry(function: Rule, lacks: Callable[[Call], str | None]) -> Implementation:
    """The entry for `function(library, *operands, **params)`. `lacks` gives a reason against a call, or None."""

    def form(library: Any) -> Rule:
        def run(*operands: Any, **params: Any) -> Any:
            # Products of 16-bit floats are exact at any precision, and the kernels index in 32 bits.
            with jax.default_matmul_precision(None), jax.enable_x64(False), jax_internals.without_varying_axes():
                return function(library, *operands, **params)

        return run

    def supports(call: Call) -> bool | Declined:
        library: Any = nvidia if call.platform == "gpu" else tpu
        if call.operands[0].dtype.name not in library.DTYPES:
            return Declined(f"it takes {' or '.join(library.DTYPES)}, not {call.operands[0].dtype}")
        if not all(x.size for x in (*call.operands, *call.results)) or not math.prod(call.batch):
            return Declined("an operand is empty")
        if call.is_partitioned:
            return Declined("XLA cannot divide it among devices, so it needs a shard_map over all the mesh's axes")
        reason = lacks(call) or library.why_missing()
        return Declined(reason) if reason else True

    return in_jax(form(tpu), gpu=form(nvidia), supports=supports)


TABLE = {
    "attention": _entry(attention.forward, attention.forward_lacks),
    "attention_backward": _entry(attention.backward, attention.backward_lacks),
    "matmul": _entry(matmul.matmul, matmul.lacks),
    "outer": _entry(matmul.outer, matmul.lacks),
}

register(KernelSet("tuned", TABLE, ("gpu", "tpu")))
