"""Builds the optional C++ kernels. If that fails, jragged installs without them and uses its XLA kernels."""

import importlib.util
import os
import platform
import re
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path("jragged/_kernels/native/src")
# No -march=native, since a wheel must run anywhere, and no -ffast-math, which would break NaN and reorder sums.
FLAGS = ["-std=c++17", "-O2", "-ftree-vectorize", "-g0", "-fwrapv", "-fno-strict-aliasing", "-fno-fast-math"]
FLAGS += ["-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fvisibility=hidden"]
# Warnings are errors in tests/native/test_compilers.py. Here they would only be noise from the user's compiler.
FLAGS += ["-w"]
AVX2 = ["-mavx2", "-mfma", "-mbmi", "-mbmi2"]

# Flags from CFLAGS, CXXFLAGS and the like that are left out. The first kind changes results, and when it reaches the
# linker, makes the whole process flush subnormals to zero.
CHANGES_RESULTS = re.compile(
    r"-Ofast|-mdaz-ftz|-f(fast-math|unsafe-math-optimizations|finite-math-only|associative-math|reciprocal-math"
    r"|no-signed-zeros|no-honor-.*|approx-func|fp-model=.*|fp-eval-method=.*|denormal-fp-math.*|excess-precision=.*"
    r"|single-precision-constant)"
)
# The second is every x86 `-m` flag but those for the ABI, the system or debugging. The source tells which copy of the
# kernels it is from the instruction sets that are on, so with `-march=native` the AVX2 copy would call itself for ever.
CHOOSES_INSTRUCTIONS = re.compile(r"-m(?!(32|64|x32|llvm)$|abi=|cmodel=|tls-|macos|(no-)?omit-leaf-frame-pointer).*")


def instruction_sets() -> dict[str, list[str]]:
    """The entry point and the flags of each copy of the kernels."""
    sets: dict[str, list[str]] = {"RunBaseline": []}
    is_universal = "arm64" in os.environ.get("ARCHFLAGS", sysconfig.get_config_var("CFLAGS") or "")
    if platform.machine().lower() in ("x86_64", "amd64") and not is_universal:
        # Some compilers are configured for a newer processor by default.
        sets["RunBaseline"] = ["-march=x86-64"]
        sets["RunAvx2"] = [*sets["RunBaseline"], *AVX2]
        sets["RunAvx512"] = [*sets["RunAvx2"], "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"]
    return sets


class BuildKernels(build_ext):
    """Builds a plain shared library for ctypes, which needs no Python headers and serves every Python version."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def drop_flags(self, pattern: re.Pattern[str]) -> None:
        """Take the flags that match out of every command, into which setuptools has put the environment's."""
        for name in self.compiler.executables:
            if command := getattr(self.compiler, name, None):
                self.compiler.set_executable(name, [word for word in command if not pattern.fullmatch(word)])

    def build_extension(self, ext: Extension) -> None:
        jaxlib = importlib.util.find_spec("jaxlib")
        if jaxlib is None or jaxlib.origin is None or self.compiler.compiler_type != "unix":
            raise CompileError("the native kernels need jaxlib's headers, and GCC or Clang")
        sets = instruction_sets()
        runtime = [f"-isystem{Path(jaxlib.origin).parent / 'include'}", *sets["RunBaseline"]]
        self.drop_flags(CHANGES_RESULTS)
        if len(sets) > 1:
            self.drop_flags(CHOOSES_INSTRUCTIONS)
            runtime.append("-DJRAGGED_X86")
        jobs = [("runtime.cc", "runtime", runtime)]
        jobs += [("kernels.cc", entry, [f"-DJRAGGED_ENTRY={entry}", *flags]) for entry, flags in sets.items()]

        def compile_one(job: tuple[str, str, list[str]]) -> str:
            source, name, flags = job
            folder = os.path.join(self.build_temp, name)
            return self.compiler.compile([str(SOURCES / source)], folder, extra_postargs=[*FLAGS, *flags])[0]

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, jobs))
        self.compiler.link_shared_object(objects, self.get_ext_fullpath(ext.name), target_lang="c++")


class AnyPythonWheel(bdist_wheel):
    """Tags the wheel with its platform only."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


if __name__ == "__main__":
    sources = sorted(map(str, SOURCES.glob("*.cc")))
    headers = sorted(map(str, SOURCES.rglob("*.h")))
    setup(
        ext_modules=[Extension("jragged._kernels.native.libjragged", sources, depends=headers, optional=True)],
        cmdclass={"build_ext": BuildKernels, "bdist_wheel": AnyPythonWheel},
    )
