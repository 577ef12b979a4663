"""Raises a failed check from compiled code, through a callback into Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.interpreters import mlir

from jragged._core.kernel_sets import Call


def lower(ctx: Any, call: Call, operands: Sequence[Any]) -> Any:
    def callback(numbers: np.ndarray) -> Any:
        raise call.params["failure"].exception(numbers)

    # With no sharding the callback runs on every device, so none is left waiting in a collective.
    return mlir.emit_python_callback(
        ctx, callback, None, list(operands), ctx.avals_in, ctx.avals_out, has_side_effect=False, returns_token=False
    )[0]
