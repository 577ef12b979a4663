"""Compiles LLVM's assembly with llvmlite, which is imported on first use."""

from __future__ import annotations

import functools
import platform
import threading
import weakref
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


def _free(engine: Any, context: Any) -> None:
    """The engine frees its module, which needs the context. Left to Python, the context could go first."""
    engine.close()
    context.close()


class MachineCode:
    """The compiled forms of a loop. Their addresses are valid for as long as this object lives.

    Args:
        text: LLVM's assembly, which defines `loop0`, `loop1` and so on.
        instruction_set: One of the native library's.
    """

    def __init__(self, text: str, instruction_set: str) -> None:
        llvm = _llvm()
        if platform.machine().lower() in ("x86_64", "amd64") and instruction_set in _X86:
            processor = _X86[instruction_set]
            features = ""
        else:
            processor = llvm.get_host_cpu_name()
            features = llvm.get_host_cpu_features().flatten()
        with _lock:
            target = llvm.Target.from_triple(llvm.get_process_triple())
            machine = target.create_target_machine(processor, features, jit=True)
            # LLVM keeps every constant for as long as its context, so the shared context would grow without end.
            context = llvm.create_context()
            module = llvm.parse_assembly(text, context)
            module.verify()
            self._engine = llvm.create_mcjit_compiler(module, machine)
            self._engine.finalize_object()
        weakref.finalize(self, _free, self._engine, context).atexit = False

    def address(self, form: int) -> int:
        """That of one form."""
        return self._engine.get_function_address(f"loop{form}")
