"""Compiles for an H100 that is not there, with the compiler in JAX's CUDA plugin."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.metadata
import importlib.util
import mmap
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies

from benchmarks.accelerator import hlo
from jragged._kernels.tuned.ptx import table

VERSION = "0.12.1"
"""The counts follow the compiler's version, and the text that is read here is no stable interface."""

# These skip only the tuning of each kernel's machine code, which is half the time and changes no count.
_QUICKLY: dict[str, Any] = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}


@dataclasses.dataclass(frozen=True)
class Counts:
    """What one call of a compiled program does.

    Attributes:
        work: Its launches, bytes, loops and so on.
        temporary: The bytes of scratch memory that it needs.
        least: The bytes of its inputs and outputs.
    """

    work: hlo.Work
    temporary: int
    least: int


def why_missing() -> str:
    """Why nothing can be compiled here, or ""."""
    try:
        if importlib.metadata.version("jax-cuda13-plugin") == jax.__version__ == VERSION:
            return ""
    except importlib.metadata.PackageNotFoundError:
        pass
    return f'it needs jax and jax-cuda13-plugin {VERSION}. With Python 3.12 on Linux, run: pip install -e ".[counts]"'


@functools.cache
def _device() -> Any:
    """A device that can only be compiled for. XLA keeps its description as a string in the plugin's library."""
    plugin: Any = importlib.util.find_spec("jax_plugins.xla_cuda13")
    library = next(Path(plugin.submodule_search_locations[0]).glob("*.so"))
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        inside = data.find(b'device_description_str: "NVIDIA H100 80GB HBM3"')
        if inside < 0:
            raise RuntimeError(f"{library} holds no description of an H100.")
        description = data[data.rfind(b"\0", 0, inside) + 1 : data.find(b"\0", inside)].decode()
    return topologies.get_topology_desc("h100", "cuda", target_config=description, topology="1x1x1").devices[0]


@contextlib.contextmanager
def as_default_device() -> Iterator[None]:
    """tokamax, which chooses its kernels by the default device, finds an H100, and the PTX kernels need no trial."""
    device = mock.Mock(platform="gpu", device_kind="NVIDIA H100 80GB HBM3", compute_capability="9.0", core_count=132)
    with (
        mock.patch("jax.extend.backend.get_default_device", lambda: device),
        mock.patch.object(table, "why_unusable", lambda: None),
    ):
        yield


def count(function: Callable[..., Any], *operands: Any, trips: int = 1) -> Counts:
    """Compiles `function` for the shapes of `operands`. Each loop of unknown length is taken to make `trips` trips."""
    sharding = jax.sharding.make_single_device_sharding(_device())
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), operands)
    with tempfile.TemporaryDirectory() as folder:
        with as_default_device():
            lowered = jax.jit(function).lower(*shapes)
        compiled = lowered.compile({**_QUICKLY, "xla_dump_to": folder})
        thunks = next(Path(folder).glob("*.thunk_sequence.txt")).read_text()
    memory: Any = compiled.memory_analysis()
    least = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return Counts(hlo.count(compiled.as_text() or "", thunks, trips), memory.temp_size_in_bytes, least)
