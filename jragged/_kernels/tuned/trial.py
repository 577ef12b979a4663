"""Tries kernels on the device before they are relied on, and says which calls no custom kernel can take."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from jragged._core.kernel_sets import Call

_AMPERE = 8.0


def why_not_launchable(call: Call) -> str | None:
    """Why no kernel that XLA cannot see into can do `call`, or None."""
    if call.is_exported:
        return "an exported program must run on any device"
    if not all(x.size for x in (*call.operands, *call.results)) or not math.prod(call.batch):
        return "an operand is empty"
    if call.is_partitioned:
        return "XLA cannot divide it among devices, so it needs a shard_map over all the mesh's axes"
    return None


def nvidia_gpu() -> Any | None:
    """This process's first NVIDIA GPU, if it is of the Ampere generation or later."""
    try:
        device = jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        return None
    return device if float(device.compute_capability) >= _AMPERE else None


def on_first_use(name: str, try_out: Callable[[], None]) -> Callable[[], str | None]:
    """A function that says why the kernels `name` cannot be used, or None. `try_out` raises if they are wrong.

    It is called while a program is lowered, perhaps inside a trace or under a mesh. Those belong to a thread, so the
    trial runs in a new one.
    """

    @functools.cache
    def why_unusable() -> str | None:
        device = nvidia_gpu()
        if device is None:
            return "it needs an NVIDIA GPU of the Ampere generation or later"

        def run() -> None:
            with (
                jax.default_device(device),
                jax.enable_x64(False),
                jax.numpy_dtype_promotion("standard"),
                jax.numpy_rank_promotion("allow"),
            ):
                try_out()

        with ThreadPoolExecutor(1) as thread:
            error = thread.submit(run).exception()
        if error is None:
            return None
        reason = f"it failed its trial on this device ({' '.join(f'{type(error).__name__}: {error}'.split())[:300]})"
        warnings.warn(f"jragged: the tuned set does without its {name}, since {reason}.", RuntimeWarning, stacklevel=1)
        return reason

    return why_unusable
