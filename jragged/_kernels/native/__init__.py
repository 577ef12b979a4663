"""The kernel set `"native"`: a C++ library for CPUs, and the rules for when it beats XLA."""

import functools
import logging

import jax

from jragged._core.kernel_sets import KernelSet, register
from jragged._kernels.native import library
from jragged._kernels.native.direct import flushing_subnormals as flushing_subnormals
from jragged._kernels.native.table import TABLE


def _why_missing() -> str | None:
    if library.load() is None:
        return "they are not installed. Install a C++17 compiler and reinstall jragged"
    return None


@functools.cache
def _say_once() -> None:
    """It is no Python warning, which would stop a program that makes those errors. A damaged library has its own."""
    if library.find() is None and jax.default_backend() == "cpu":
        logging.getLogger("jragged").warning(
            "jragged: its native CPU kernels are not installed, so ops run several times more slowly. Install a wheel "
            "for Linux or macOS, or reinstall with GCC or Clang at hand; on Windows, use WSL. To do without them and "
            "without this message, set JRAGGED_KERNELS=xla."
        )


register(KernelSet("native", TABLE, ("cpu",), _why_missing, is_default=True, on_doing_without=_say_once))
