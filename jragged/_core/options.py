"""The two settings, held in a context that is part of `jit`'s cache key."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Literal

import jax

from jragged._core import library

KernelSet = Literal["native", "xla"]

_checks = jax.make_user_context(os.environ.get("JRAGGED_CHECKS", "1").lower() not in ("0", "false", "off", "no"))
_kernels = jax.make_user_context(os.environ.get("JRAGGED_KERNELS") or None)


def _is_native(name: str | None, source: str) -> bool:
    if name not in (None, "native", "xla"):
        raise ValueError(f"jragged: {source} is {name!r}, but must be 'native' or 'xla'.")
    if name == "xla":
        return False
    if library.load() is None and name == "native":
        raise RuntimeError(
            f"jragged: {source} asks for the native kernels, but they are not installed. "
            "Install a C++17 compiler and reinstall jragged, or choose 'xla'."
        )
    return library.load() is not None


def use_native() -> bool:
    """Whether code traced now should call the C++ library when it runs on a CPU."""
    return _is_native(_kernels.value, "JRAGGED_KERNELS")


def use_checks() -> bool:
    """Whether code traced now should check its input when it runs."""
    return _checks.value


@contextlib.contextmanager
def options(*, checks: bool | None = None, kernels: KernelSet | None = None) -> Iterator[None]:
    """Change the settings inside a `with` block, for this thread.

    The settings are part of `jit`'s cache key, so a jitted function follows them. The environment variables
    `JRAGGED_CHECKS=0` and `JRAGGED_KERNELS` set the defaults.

    Args:
        checks: False removes the run-time checks. Results of bad calls are then unspecified, but memory-safe.
        kernels: `"native"` (C++, for CPU; raises where it is not installed) or `"xla"` (pure JAX).

    Examples:
        >>> with jrg.options(kernels="xla"):
        ...     jrg.kernels()
        'xla'
    """
    with contextlib.ExitStack() as stack:
        if checks is not None:
            stack.enter_context(_checks(bool(checks)))
        if kernels is not None:
            _is_native(kernels, "options(kernels=...)")
            stack.enter_context(_kernels(kernels))
        yield


def kernels() -> KernelSet:
    """The kernel set that arrays on the default backend use: `"native"` or `"xla"`.

    Examples:
        >>> jrg.kernels() in ("native", "xla")
        True
    """
    return "native" if use_native() and jax.default_backend() == "cpu" else "xla"
