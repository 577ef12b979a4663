"""The kernels compile with the other compilers that are installed. An install would hide a failure by doing without."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

KERNELS = Path(__file__).parents[2] / "jragged" / "_kernels" / "native" / "kernels.cc"
AVX2 = "-mavx2 -mfma -mbmi -mbmi2"
AVX512 = f"{AVX2} -mavx512f -mavx512vl -mavx512bw -mavx512dq"


@pytest.mark.slow
@pytest.mark.parametrize("command", ["clang++", f"clang++ {AVX2}", f"clang++ {AVX512}", "aarch64-linux-gnu-g++"])
def test_the_kernels_compile(command):
    compiler, *flags = command.split()
    if not shutil.which(compiler) or (flags and platform.machine() != "x86_64"):
        pytest.skip(f"{command} cannot run here")
    flags += ["-std=c++17", "-w", "-fsyntax-only", "-DJRAGGED_ENTRY=RunBaseline"]
    run = subprocess.run([compiler, *flags, KERNELS], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[:3000]
