"""The settings, held in a context that is part of `jit`'s cache key."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import jax

from jragged._core.kernel_sets import DEFINITIONS, SETS, Settings, in_effect

_checks = jax.make_user_context(os.environ.get("JRAGGED_CHECKS", "1").lower() not in ("0", "false", "off", "no"))
_kernels = jax.make_user_context(os.environ.get("JRAGGED_KERNELS") or None)
_explain = jax.make_user_context(False)


def _require_usable(name: str, source: str) -> None:
    if name not in SETS:
        raise ValueError(f"jragged: {source} is {name!r}, but must be {' or '.join(map(repr, sorted(SETS)))}.")
    if reason := SETS[name].why_missing():
        raise RuntimeError(f"jragged: {source} asks for the {name} kernels, but {reason}, or choose {DEFINITIONS!r}.")


def chosen_kernels() -> str:
    """The name of the kernel set for code that is traced now."""
    if _kernels.value is not None:
        _require_usable(_kernels.value, "JRAGGED_KERNELS")
        return _kernels.value
    found = next((name for name, own in SETS.items() if own.is_default and not own.why_missing()), DEFINITIONS)
    for own in SETS.values() if found == DEFINITIONS else ():
        own.on_doing_without()
    return found


def use_checks() -> bool:
    """Whether code traced now should check its input when it runs."""
    return _checks.value


def explains() -> bool:
    """Whether code traced now should log how it will run."""
    return _explain.value


def current() -> Settings:
    """The settings for code that is traced now."""
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return Settings(chosen_kernels(), use_checks(), precision, _explain.value)


@contextlib.contextmanager
def restored(settings: Settings) -> Iterator[None]:
    """Trace under the settings of an earlier moment."""
    with (
        _kernels(settings.kernels),
        _checks(settings.checks),
        _explain(settings.explain),
        jax.default_matmul_precision(settings.precision),
    ):
        yield


@contextlib.contextmanager
def options(*, checks: bool | None = None, kernels: str | None = None, explain: bool | None = None) -> Iterator[None]:
    """Change the settings inside a `with` block, for this thread.

    The settings are part of `jit`'s cache key, so a jitted function follows them. The environment variables
    `JRAGGED_CHECKS=0` and `JRAGGED_KERNELS` set the defaults.

    Args:
        checks: False removes the run-time checks. Results of bad calls are then unspecified, but memory-safe.
        kernels: `"native"` (C++, for CPU; raises where it is not installed), `"xla"` (pure JAX) or `"tuned"` (other
            libraries' kernels for GPUs and TPUs; on a CPU it is the best set there).
        explain: True logs which set runs each kernel that the chosen set has and why, and what is fused, when a call
            is compiled. The logger is named `"jragged"`.

    Examples:
        >>> with jrg.options(kernels="xla"):
        ...     jrg.kernels()
        'xla'
    """
    with contextlib.ExitStack() as stack:
        if checks is not None:
            stack.enter_context(_checks(bool(checks)))
        if explain is not None:
            stack.enter_context(_explain(bool(explain)))
        if kernels is not None:
            _require_usable(kernels, "options(kernels=...)")
            stack.enter_context(_kernels(kernels))
        yield


def kernels() -> str:
    """The kernel set that arrays on the default backend use: `"native"`, `"tuned"` or `"xla"`.

    Examples:
        >>> jrg.kernels() in ("native", "xla")
        True
    """
    return in_effect(chosen_kernels(), jax.default_backend()).name
