"""The kernel set `"tuned"`, for GPUs and TPUs: segment kernels of our own, and other libraries' products."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax

from jragged._core import jax_internals
from jragged._core.kernel_sets import Call, Declined, Implementation, KernelSet, register
from jragged._kernels.in_jax import in_jax
from jragged._kernels.kernel import Rule
from jragged._kernels.tuned import attention, cudnn, matmul, nvidia, tpu, trial
from jragged._kernels.tuned.ptx import table as ptx

Lacks: TypeAlias = Callable[[Call], str | None]
"""Gives a reason against a call, or None."""


def _in_32_bits(function: Rule, *first: Any) -> Rule:
    def run(*operands: Any, **params: Any) -> Any:
        # Products of 16-bit floats are exact at any precision, and the kernels index in 32 bits.
        with jax.default_matmul_precision(None), jax.enable_x64(False), jax_internals.without_varying_axes():
            return function(*first, *operands, **params)

    return run


def _by_library(function: Rule, lacks: Lacks) -> Implementation:
    """The entry for `function(library, *operands, **params)`, with tokamax on a GPU and JAX's kernels on a TPU."""

    def supports(call: Call) -> bool | Declined:
        library: Any = nvidia if call.platform == "gpu" else tpu
        if call.operands[0].dtype.name not in library.DTYPES:
            return Declined(f"it takes {' or '.join(library.DTYPES)}, not {call.operands[0].dtype}")
        # A TPU's kernels can be exported, so that is left to the library.
        reason = trial.why_not_launchable(call._replace(is_exported=False)) or lacks(call) or library.why_missing()
        return Declined(reason) if reason else True

    return in_jax(_in_32_bits(function, tpu), gpu=_in_32_bits(function, nvidia), supports=supports)


def _cudnn_or(function: Rule, other: Implementation) -> Implementation:
    """The entry that calls cuDNN by `function` where that suits, and is otherwise `other`."""
    by_cudnn = in_jax(_in_32_bits(function))

    def supports(call: Call) -> bool | Declined:
        reason = cudnn.lacks(call)
        verdict = reason is None or other.supports(call)
        if isinstance(verdict, Declined) and call.platform == "gpu" and verdict.reason != reason:
            return Declined(f"for cuDNN, {reason}; for tokamax, {verdict.reason}")
        return verdict

    def lower(ctx: Any, call: Call, operands: Sequence[Any]) -> Any:
        return (other if cudnn.lacks(call) else by_cudnn).lower(ctx, call, operands)

    return other._replace(supports=supports, lower=lower)


TABLE = {
    **ptx.TABLE,
    "attention": _cudnn_or(cudnn.forward, _by_library(attention.forward, attention.forward_lacks)),
    "attention_backward": _cudnn_or(cudnn.backward, _by_library(attention.backward, attention.backward_lacks)),
    "matmul": _by_library(matmul.matmul, matmul.lacks),
    "outer": _by_library(matmul.outer, matmul.lacks),
}

register(KernelSet("tuned", TABLE, ("gpu", "tpu")))
