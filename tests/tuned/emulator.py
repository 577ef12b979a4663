"""Runs the PTX kernels on the CPU, from the very assembly that becomes PTX.

The GPU's intrinsics become calls into threads.cc, and a call before each load and store checks its bounds, looks for
races and counts its bytes. Results and shared memory start as garbage.
"""

import contextlib
import ctypes
import dataclasses
import functools
import math
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import jax
import llvmlite.binding as llvm
import numpy as np

from jragged._kernels.tuned.ptx import launch, table

COMPILER = shutil.which("g++")
_FAULTS = {1: "an access out of bounds", 2: "threads that diverge at a barrier or shuffle", 3: "a race", 4: "a mask"}
_ADDRESS = re.compile(r"(%\w+) = getelementptr \w+, ptr addrspace\(\d\) (\S+), i32 (\S+)")
_ACCESS = re.compile(r"(?:%\w+ = )?(load|store) .*, ptr addrspace\(\d\) (%\w+)")
_lock = threading.Lock()


@functools.cache
def _library():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "threads.so"
        # A fortified longjmp refuses to change stacks.
        flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fcf-protection=none"]
        subprocess.run([COMPILER, *flags, Path(__file__).with_name("threads.cc"), "-o", path], check=True)
        library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    library.emulator_add_memory.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int, ctypes.c_int]
    library.emulator_run.argtypes = [ctypes.c_void_p, *[ctypes.c_int] * 4]
    library.emulator_run.restype = ctypes.c_int64
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return library


@functools.lru_cache(maxsize=64)
def _compiled(assembly):
    """An engine that holds the kernel, and the name and size of each of its arrays in shared memory."""
    shared = {name: int(size) for name, size in re.findall(r"@(shared\d+) = .*\[(\d+) x", assembly)}
    parameters = re.findall(r"%argument\d+", re.search(r"define .*", assembly)[0])
    memories = [*parameters, *(f"@{name}" for name in shared)]
    lines = ["declare void @emulated_access(i32, i32, i32)"]
    addresses = {}
    for line in assembly.splitlines():
        if found := _ADDRESS.fullmatch(line):
            addresses[found[1]] = f"i32 {memories.index(found[2])}, i32 {found[3]}"
        elif found := _ACCESS.fullmatch(line):
            lines.append(f"call void @emulated_access({addresses[found[2]]}, i32 {int(found[1] == 'store')})")
        lines.append(line)
    text = "\n".join(lines).replace("ptx_kernel ", "").replace("internal ", "")
    text = re.sub(r"llvm\.nvvm\.([\w.]+)", lambda found: "emulated_" + found[1].replace(".", "_"), text)
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text), machine)
    engine.finalize_object()
    return engine, shared


@dataclasses.dataclass
class Emulator:
    """Takes the place of the launch. Its settings are read when a kernel runs, so they may change after `jit`.

    Attributes:
        seed: Chooses the order of blocks, warps and threads.
        checks_races: Whether a race is a fault.
        edit: Changes each kernel's assembly.
        programs: The assembly of each launch that was traced.
        requested: The bytes of global memory that each launch asked for. A warp asks once for what it reads twice.
        faults: What went wrong. A fault ends its launch.
    """

    seed: int = 0
    checks_races: bool = True
    edit: Callable[[str], str] = str
    programs: list[str] = dataclasses.field(default_factory=list)
    requested: list[int] = dataclasses.field(default_factory=list)
    faults: list[str] = dataclasses.field(default_factory=list)

    def _run(self, assembly, grid, results, aliases, *operands):
        inputs = [np.array(operand, order="C") for operand in operands]
        outputs = [np.full(math.prod(x.shape) * x.dtype.itemsize, 0xFD, np.uint8).view(x.dtype) for x in results]
        for operand, result in aliases.items():
            outputs[result] = inputs[operand]
        assert len(inputs) + len(outputs) <= 16
        with _lock:
            library = _library()
            engine, shared = _compiled(self.edit(assembly))
            for array in (*inputs, *outputs):
                library.emulator_add_memory(array.ctypes.data, array.size // grid[1], array.itemsize, grid[1], False)
            for name, size in shared.items():
                library.emulator_add_memory(engine.get_global_value_address(name), size, 4, 1, True)
            outcome = library.emulator_run(engine.get_function_address("kernel"), *grid, self.seed, self.checks_races)
        if outcome < 0:
            self.faults.append(_FAULTS[-outcome])
        self.requested.append(outcome)
        return [array.reshape(result.shape) for array, result in zip(outputs, results, strict=True)]

    def launch(self, assembly, grid, operands, results, aliases):
        self.programs.append(assembly)
        return jax.pure_callback(functools.partial(self._run, assembly, grid, results, aliases), results, *operands)


@contextlib.contextmanager
def emulating():
    """Inside the `with` block, the PTX kernels count as having passed their trial, and run in the emulator."""
    emulator = Emulator()
    with mock.patch.object(launch, "launch", emulator.launch), mock.patch.object(table, "why_unusable", lambda: None):
        yield emulator
    assert not emulator.faults
