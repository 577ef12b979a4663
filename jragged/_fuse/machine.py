"""Compiles LLVM's assembly with llvmlite, which is imported on first use."""

from __future__ import annotations

import functools
import platform
import threading
from typing import Any

from jragged._core import optional

_X86 = {"baseline": "x86-64", "avx2": "x86-64-v3"}
_lock = threading.Lock()


@functools.cache
def _llvm() -> Any:
    try:
        llvm = optional.require("fuse", "llvmlite.binding")
    except (ImportError, OSError):
        return None
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


def is_installed() -> bool:
    """Whether there is a compiler."""
    return _llvm() is not None


@functools.cache
def _engine(text: str, instruction_set: str) -> Any:
    """It owns the code, which a program may call at any later time, and so is never freed."""
    llvm = _llvm()
    processor, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    if platform.machine().lower() in ("x86_64", "amd64") and instruction_set in _X86:
        processor, features = _X86[instruction_set], ""
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(processor, features, jit=True)
    module = llvm.parse_assembly(text)
    module.verify()
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


def address(text: str, form: int, instruction_set: str) -> int:
    """That of one form of the loop in `text`, for one of the native library's instruction sets."""
    with _lock:
        return _engine(text, instruction_set).get_function_address(f"loop{form}")
