"""Describes the hardware and software that a run is measured on."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
from pathlib import Path

import jax

import jragged as jrg
from jragged._kernels.native import library


def describe() -> str:
    """One sentence, for the pages that show the results."""
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    fields = [found[1] for key in ("model name", "cpu family") if (found := re.search(rf"{key}\s*: (.*)", text))]
    processor = " family ".join(fields) or platform.machine()
    installed = {d.metadata["Name"].lower(): d.version for d in importlib.metadata.distributions()}
    versions = [
        f"{n} {installed[n]}"
        for n in ("jax", "numpy", "torch", "awkward", "polars", "pyarrow", "numba")
        if n in installed
    ]
    kernels = jrg.kernels() + (f" ({library.instruction_set()})" if jrg.kernels() == "native" else "")
    return (
        f"Measured on {os.cpu_count()} cores of {processor}; JAX on {jax.devices()[0].device_kind}, {kernels} kernels; "
        f"{', '.join(versions)}."
    )
