"""Kernel sets: named tables that say how to lower each kernel.

The set `"xla"` defines every kernel in pure JAX. Another set lists only the kernels that it does better, and a kernel
that it lacks, or does not support for these operands or on this platform, falls to `"xla"`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

Spec = jax.ShapeDtypeStruct

DEFINITIONS = "xla"


class Settings(NamedTuple):
    """The options that were in force when a kernel was traced. Its rules run later, perhaps under others.

    Attributes:
        kernels: The name of the kernel set.
        checks: Whether checks are on, so that a kernel which meets damaged offsets should raise.
        precision: JAX's default precision of matrix products.
    """

    kernels: str
    checks: bool
    precision: str | None


class Call(NamedTuple):
    """One use of a kernel, as it is being lowered.

    Attributes:
        kernel: The kernel's name.
        settings: The options under which it was traced.
        platform: `"cpu"`, `"gpu"`, `"tpu"`, or None for any other.
        batch: The sizes of the leading axes that all operands and results share.
        operands: The operands' types, without those axes.
        results: Likewise for the results.
        params: The kernel's static parameters.
    """

    kernel: str
    settings: Settings
    platform: str | None
    batch: tuple[int, ...]
    operands: Sequence[Spec]
    results: Sequence[Spec]
    params: Mapping[str, Any]


PLATFORMS = {"cpu": "cpu", "cuda": "gpu", "rocm": "gpu", "tpu": "tpu", None: None}
"""For each platform that JAX lowers for, its `Call.platform`."""


class Implementation(NamedTuple):
    """An entry in a set's table.

    Attributes:
        supports: Whether it can do this call, and is the better choice for it.
        lower: `lower(ctx, call, operands)` gives the results, as a lowering rule of JAX does.
        function: If it is written in JAX: the function of one batch member.
    """

    supports: Callable[[Call], bool]
    lower: Callable[[Any, Call, Sequence[Any]], Any]
    function: Callable[..., Any] | None = None


class KernelSet(NamedTuple):
    """A name and a table.

    Attributes:
        name: What users pass as `kernels=`.
        table: The implementations, by the name of their kernel.
        platforms: Where the table applies. None is everywhere.
        why_missing: Gives the reason why the set cannot be used in this process and the cure, or None if it can.
        is_default: Whether the set is used unasked, if it is not missing.
    """

    name: str
    table: Mapping[str, Implementation]
    platforms: tuple[str, ...] | None = None
    why_missing: Callable[[], str | None] = lambda: None
    is_default: bool = False

    def applies_to(self, platform: str | None) -> bool:
        """Whether the table is used on `platform`."""
        return self.platforms is None or platform in self.platforms


SETS: dict[str, KernelSet] = {}
"""Each set's folder adds it here when the package is imported."""


def register(kernel_set: KernelSet) -> None:
    """Make `kernel_set` a choice for `options(kernels=...)`."""
    SETS[kernel_set.name] = kernel_set


def definition(kernel: str) -> Callable[..., Any]:
    """The function that defines `kernel`."""
    function = SETS[DEFINITIONS].table[kernel].function
    assert function is not None
    return function


def lower(
    ctx: Any, operands: Sequence[Any], kernel: str, settings: Settings, platform: str | None, batch: int, params: Any
) -> Any:
    """Lower `kernel` by the chosen set if that can, and otherwise by its definition. `batch` counts leading axes."""

    def members(avals: Sequence[Any]) -> list[Spec]:
        return [Spec(aval.shape[batch:], aval.dtype) for aval in avals]

    sizes = ctx.avals_in[0].shape[:batch]
    call = Call(kernel, settings, platform, sizes, members(ctx.avals_in), members(ctx.avals_out), params)
    own = SETS[settings.kernels]
    chosen = own.table.get(kernel) if own.applies_to(platform) else None
    if chosen is None or not chosen.supports(call):
        chosen = SETS[DEFINITIONS].table[kernel]
    return chosen.lower(ctx, call, operands)
