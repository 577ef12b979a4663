"""The C++ compiles without warnings on each compiler that is installed. An install would hide a failure."""

import platform
import shutil
import subprocess
from pathlib import Path

import jax
import pytest

SOURCES = Path(__file__).parents[2] / "jragged" / "_kernels" / "native" / "src"
AVX2 = "-mavx2 -mfma -mbmi -mbmi2"
AVX512 = f"{AVX2} -mavx512f -mavx512vl -mavx512bw -mavx512dq"
COMMANDS = [f"{compiler} {flags}".strip() for compiler in ("g++", "clang++") for flags in ("", AVX2, AVX512)]


@pytest.mark.slow
@pytest.mark.parametrize("command", [*COMMANDS, "aarch64-linux-gnu-g++"])
def test_the_kernels_compile_without_warnings(command):
    compiler, *flags = command.split()
    if not shutil.which(compiler) or (flags and platform.machine() != "x86_64"):
        pytest.skip(f"{command} cannot run here")
    # The runtime is compiled once, for any processor.
    files = [SOURCES / "kernels.cc"] if flags else [SOURCES / "kernels.cc", SOURCES / "runtime.cc"]
    flags += ["-std=c++17", "-Wall", "-Wextra", "-Wno-psabi", "-Werror", "-fsyntax-only", "-DJRAGGED_ENTRY=RunBaseline"]
    run = subprocess.run([compiler, *flags, "-isystem", jax.ffi.include_dir(), *files], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[:3000]
