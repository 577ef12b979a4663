"""Finds, loads and registers the optional C++ library."""

from __future__ import annotations

import ctypes
import functools
import importlib.machinery
import os
import struct
import warnings
from pathlib import Path

import jax

KERNEL_TARGET = "jragged_kernel"
RAISE_TARGET = "jragged_raise"
LOOP_TARGET = "jragged_loop"


def find() -> Path | None:
    """The library's file, or None where the package was installed without a compiler."""
    folder = Path(__file__).parent
    paths = (folder / f"libjragged{suffix}" for suffix in importlib.machinery.EXTENSION_SUFFIXES)
    return next((path for path in paths if path.exists()), None)


def _refuse_truncated(path: Path) -> None:
    # The dynamic loader maps a cut-off ELF file without complaint and then dies of SIGBUS.
    with path.open("rb") as file:
        header = file.read(64)
    if len(header) == 64 and header.startswith(b"\x7fELF\x02\x01"):
        start, size, count = struct.unpack_from("<Q10xHH", header, 40)
        if path.stat().st_size < start + size * count:
            raise OSError("the file is cut short")


def _register_loops(library: ctypes.CDLL) -> None:
    """A generated loop is a kernel with a state, which XLA makes when it loads a program and destroys with it."""
    state = {}
    for name, find_it in (("type_id", library.jragged_loop_user_id), ("type_info", library.jragged_loop_user_info)):
        find_it.restype = ctypes.c_void_p
        state[name] = jax.ffi.pycapsule(find_it())
    jax.ffi.register_ffi_type("jragged_loop_user", state, platform="cpu")  # type: ignore[arg-type]
    stages = {
        "instantiate": jax.ffi.pycapsule(library.jragged_use_loop),
        "execute": jax.ffi.pycapsule(library.jragged_kernel),
    }
    jax.ffi.register_ffi_target(LOOP_TARGET, stages, platform="cpu")


@functools.cache
def load() -> ctypes.CDLL | None:
    """The registered library, or None. A library that is present but unusable warns once."""
    path = find()
    if path is None:
        return None
    try:
        # A handler refused before the CPU backend starts would break that backend for good.
        jax.devices("cpu")
    except RuntimeError:
        return None
    try:
        _refuse_truncated(path)
        library = ctypes.CDLL(str(path))
        library.jragged_select_isa.restype = ctypes.c_char_p
        for target in (KERNEL_TARGET, RAISE_TARGET):
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(getattr(library, target)), platform="cpu")
        _register_loops(library)
        jax.ffi.register_ffi_target_as_batch_partitionable(KERNEL_TARGET)
    except (OSError, AttributeError, RuntimeError) as error:
        warnings.warn(
            f"jragged: cannot load {path} ({error}), so the slower XLA kernels are in use. Reinstall jragged.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    _select_isa(library)
    return library


def _select_isa(library: ctypes.CDLL) -> str:
    wanted = os.environ.get("JRAGGED_ISA", "")
    chosen = library.jragged_select_isa(wanted.encode())
    if chosen is None:
        raise ValueError(
            f"jragged: JRAGGED_ISA={wanted!r} is not an instruction set of this processor. "
            "Unset it, or choose a supported one of 'avx512', 'avx2' and 'baseline'."
        )
    return chosen.decode()


def instruction_set() -> str | None:
    """The vector instructions that the native kernels use, or None without them."""
    library = load()
    return None if library is None else _select_isa(library)
