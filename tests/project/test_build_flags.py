"""Whatever flags the environment holds, each copy of the kernels is built for its own instructions and exact math."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HOSTILE = "-march=native -mavx512f -mavx2 -mno-fma -mfpmath=387 -Ofast -ffast-math -ffinite-math-only -m64 -DKEPT"
WATCHED = {"__SSE4_2__", "__AVX2__", "__FMA__", "__BMI2__", "__AVX512F__", "__FAST_MATH__", "__SSE2_MATH__", "KEPT"}
BASELINE = {"__SSE2_MATH__", "KEPT"}
AVX2 = BASELINE | {"__SSE4_2__", "__AVX2__", "__FMA__", "__BMI2__"}

# Stands in for the compiler: where the object file should go, it writes the macros that the same flags define.
COMPILER = """#!/bin/sh
for word; do
    shift
    case $word in -shared) links=yes;; esac
    case $word in *.cc) set -- "$@" -x c++ /dev/null;; *) set -- "$@" "$word";; esac
done
if [ $links ]; then echo "$@" > "$(dirname "$0")/link"; else exec g++ "$@" -dM -E; fi
"""


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("g++"), reason="it needs g++ for x86-64")
def test_flags_from_the_environment_change_neither_instructions_nor_math(tmp_path):
    pytest.importorskip("setuptools", "77")
    compiler = tmp_path / "compiler"
    compiler.write_text(COMPILER)
    compiler.chmod(0o755)
    variables = dict.fromkeys(["CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS"], HOSTILE)
    variables |= dict.fromkeys(["CC", "CXX"], f"{compiler} -march=haswell")
    command = [sys.executable, "setup.py", "build_ext", "--build-temp", tmp_path, "--build-lib", tmp_path / "lib"]
    subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=True, capture_output=True)

    found = {}
    for path in tmp_path.rglob("*.o"):
        macros = dict(line.split(" ", 2)[1:] for line in path.read_text().splitlines())
        assert macros["__FINITE_MATH_ONLY__"] == "0"
        found[path.relative_to(tmp_path).parts[0]] = WATCHED & macros.keys()
    assert found == {"runtime": BASELINE, "RunBaseline": BASELINE, "RunAvx2": AVX2, "RunAvx512": AVX2 | {"__AVX512F__"}}
    linked = (tmp_path / "link").read_text().split()
    assert "-m64" in linked and not {"-Ofast", "-ffast-math"} & set(linked)
