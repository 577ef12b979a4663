"""Kernel sets: named tables that say how to lower each kernel.

The set `"xla"` defines every kernel in pure JAX. Another set lists only the kernels that it does better, and a kernel
that it lacks, or does not support for these operands, falls to `"xla"`. On a platform that a set is not for, the best
set there takes its place.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jragged._core import jax_internals

Spec = jax.ShapeDtypeStruct

DEFINITIONS = "xla"


class Settings(NamedTuple):
    """The options that were in force when a kernel was traced. Its rules run later, perhaps under others.

    Attributes:
        kernels: The name of the kernel set.
        checks: Whether checks are on, so that a kernel which meets damaged offsets should raise.
        precision: JAX's default precision of matrix products.
        explain: Whether to log which set runs the kernel, and why.
    """

    kernels: str
    checks: bool
    precision: str | None
    explain: bool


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
        is_partitioned: Whether XLA is to divide the call among devices.
        is_local: Whether the program is for one device, and is not being exported.
        is_exported: Whether the program is being exported.
    """

    kernel: str
    settings: Settings
    platform: str | None
    batch: tuple[int, ...]
    operands: Sequence[Spec]
    results: Sequence[Spec]
    params: Mapping[str, Any]
    is_partitioned: bool
    is_local: bool
    is_exported: bool = False


PLATFORMS = {"cpu": "cpu", "cuda": "gpu", "rocm": "gpu", "tpu": "tpu", None: None}
"""For each platform that JAX lowers for, its `Call.platform`."""


@dataclasses.dataclass(frozen=True)
class Declined:
    """A False from `Implementation.supports` that gives its reason."""

    reason: str

    def __bool__(self) -> bool:
        return False


class Implementation(NamedTuple):
    """An entry in a set's table.

    Attributes:
        supports: Whether it can do this call, and is the better choice for it.
        lower: `lower(ctx, call, operands)` gives the results, as a lowering rule of JAX does.
        function: If it is written in JAX: the function of one batch member.
        on_host: If it can run without XLA: gives, for a call that it can do, a function of NumPy arrays, the `shapes`
            of the results and the parameters. That returns the results, or None if it fails.
    """

    supports: Callable[[Call], bool | Declined]
    lower: Callable[[Any, Call, Sequence[Any]], Any]
    function: Callable[..., Any] | None = None
    on_host: Callable[[Call], Callable[..., Any] | None] | None = None


class KernelSet(NamedTuple):
    """A name and a table.

    Attributes:
        name: What users pass as `kernels=`.
        table: The implementations, by the name of their kernel.
        platforms: Where the table applies. None is everywhere.
        why_missing: Gives the reason why the set cannot be used in this process and the cure, or None if it can.
        is_default: Whether the set is used unasked, if it is not missing.
        on_doing_without: Is called when no set has been chosen, and the definitions are all that there is.
    """

    name: str
    table: Mapping[str, Implementation]
    platforms: tuple[str, ...] | None = None
    why_missing: Callable[[], str | None] = lambda: None
    is_default: bool = False
    on_doing_without: Callable[[], None] = lambda: None

    def applies_to(self, platform: str | None) -> bool:
        """Whether the table is used on `platform`."""
        return self.platforms is None or platform in self.platforms


SETS: dict[str, KernelSet] = {}
"""Each set's folder adds it here when the package is imported."""


def register(kernel_set: KernelSet) -> None:
    """Make `kernel_set` a choice for `options(kernels=...)`."""
    SETS[kernel_set.name] = kernel_set


def default(platform: str | None) -> KernelSet:
    """The set that runs unasked on `platform`."""
    usable = (own for own in SETS.values() if own.is_default and own.applies_to(platform) and not own.why_missing())
    return next(usable, SETS[DEFINITIONS])


def in_effect(name: str, platform: str | None) -> KernelSet:
    """The set that runs on `platform` when `name` is chosen."""
    return SETS[name] if SETS[name].applies_to(platform) else default(platform)


def _explain(call: Call, own: KernelSet, verdict: bool | Declined) -> None:
    outcome = f"the {own.name} kernel"
    if not verdict:
        reason = verdict.reason if isinstance(verdict, Declined) else "it does not suit these operands"
        outcome = f"the {DEFINITIONS} kernel, and not {outcome}: {reason}"
    types = ", ".join(f"{x.dtype}{list(x.shape)}" for x in call.operands)
    logging.getLogger("jragged").warning("%s(%s) on %s runs %s.", call.kernel, types, call.platform, outcome)


def definition(kernel: str) -> Callable[..., Any]:
    """The function that defines `kernel`."""
    function = SETS[DEFINITIONS].table[kernel].function
    assert function is not None
    return function


def describe(ctx: Any, kernel: str, settings: Settings, platform: str | None, batch: int, params: Any) -> Call:
    """The call that `ctx` is lowering. `batch` counts leading axes."""

    def members(avals: Sequence[Any]) -> list[Spec]:
        return [Spec(aval.shape[batch:], aval.dtype) for aval in avals]

    is_exported = jax_internals.is_exporting(ctx)
    return Call(
        kernel=kernel,
        settings=settings,
        platform=platform,
        batch=ctx.avals_in[0].shape[:batch],
        operands=members(ctx.avals_in),
        results=members(ctx.avals_out),
        params=params,
        is_partitioned=jax_internals.is_partitioned(ctx),
        is_local=jax_internals.is_on_one_device(ctx) and not is_exported,
        is_exported=is_exported,
    )


def is_opaque(call: Call) -> bool:
    """Whether `call` goes to an implementation that is not written in JAX, and that XLA cannot see into."""
    entry = in_effect(call.settings.kernels, call.platform).table.get(call.kernel)
    return entry is not None and entry.function is None and bool(entry.supports(call))


def lower(
    ctx: Any, operands: Sequence[Any], kernel: str, settings: Settings, platform: str | None, batch: int, params: Any
) -> Any:
    """Lower `kernel` by the chosen set if that can, and otherwise by its definition. `batch` counts leading axes."""
    call = describe(ctx, kernel, settings, platform, batch, params)
    own = in_effect(settings.kernels, platform)
    verdict = kernel in own.table and own.table[kernel].supports(call)
    if settings.explain and kernel in own.table:
        _explain(call, own, verdict)
    return (own if verdict else SETS[DEFINITIONS]).table[kernel].lower(ctx, call, operands)
