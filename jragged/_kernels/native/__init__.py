"""The kernel set `"native"`: a C++ library for CPUs, and the rules for when it beats XLA."""

from jragged._core.kernel_sets import KernelSet, register
from jragged._kernels.native import library
from jragged._kernels.native.table import TABLE


def _why_missing() -> str | None:
    if library.load() is None:
        return "they are not installed. Install a C++17 compiler and reinstall jragged"
    return None


register(KernelSet("native", TABLE, ("cpu",), _why_missing, is_default=True))
