"""With checks off, garbage offsets never make the C++ read or write out of bounds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "jragged" / "_kernels" / "native"


def sanitizer_libraries():
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("AddressSanitizer is run with g++ on Linux")
    names = ("libasan.so", "libstdc++.so")
    paths = [subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip() for name in names]
    if not all(map(os.path.isabs, paths)):
        pytest.skip("g++ has no AddressSanitizer run-time library here")
    return paths


@pytest.mark.slow
def test_garbage_offsets_under_address_sanitizer(tmp_path):
    preload = sanitizer_libraries()
    built = tmp_path / "libjragged.so"
    flags = [
        "-std=c++17",
        "-O1",
        "-g1",
        "-w",
        "-fwrapv",
        "-fno-strict-aliasing",
        "-fsanitize=address",
        "-shared",
        "-fPIC",
    ]
    flags += ["-DJRAGGED_ENTRY=RunBaseline"]
    if "avx2" in Path("/proc/cpuinfo").read_text().split():
        flags += ["-mavx2", "-mfma"]  # It has all the baseline's loops, and some of its own.
    subprocess.run(["g++", *flags, f"-I{jax.ffi.include_dir()}", *SOURCES.glob("*.cc"), "-o", built], check=True)
    environment = {
        **os.environ,
        "LD_PRELOAD": " ".join(preload),
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0:detect_container_overflow=0:malloc_context_size=0",
        "JAX_PLATFORMS": "cpu",
        "JRAGGED_ISA": "",
    }
    run = subprocess.run([sys.executable, HERE / "garbage.py", built], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-6000:]
    assert int(run.stdout.split()[0]) > 1000
