"""With checks off, garbage offsets never make the C++ read or write out of bounds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "jragged" / "_kernels" / "native" / "src"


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
    flags = ["g++", "-std=c++17", "-O1", "-g1", "-w", "-fwrapv", "-fno-strict-aliasing", "-fsanitize=address", "-fPIC"]
    features, extra = Path("/proc/cpuinfo").read_text().split(), []
    if "avx2" in features:
        # The AVX2 copy has all the baseline's loops and some of its own, so it stands in for both.
        flags += ["-mavx2", "-mfma", "-DRunAvx2=RunBaseline"]
    if "avx512bw" in features:
        extra = ["-DJRAGGED_X86", tmp_path / "avx512.o"]
        widest = ["-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-DJRAGGED_ENTRY=RunAvx512"]
        subprocess.run([*flags, *widest, "-c", SOURCES / "kernels.cc", "-o", extra[1]], check=True)
    flags += ["-shared", "-DJRAGGED_ENTRY=RunBaseline", f"-I{jax.ffi.include_dir()}"]
    subprocess.run([*flags, *extra, *SOURCES.glob("*.cc"), "-o", built], check=True)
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
