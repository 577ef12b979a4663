"""Each way to install, in a fresh venv and from outside the checkout, runs the quickstart."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("g++"), reason="there is no C++ compiler")]

ROOT = Path(__file__).resolve().parents[2]
RESULTS = "import jragged as j; x = j.asarray([[3., 1, 2], [], [5]]); print(j.cumsum(j.sort(x), 1).tolist(), x.max(1))"


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("JRAGGED_", "PYTHONPATH"))}
    done = subprocess.run(command, cwd=cwd, env=environment | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


class Venv:
    def __init__(self, folder, python=sys.executable):
        self.folder, self.python = folder, folder / "venv" / "bin" / "python"
        run(python, "-m", "venv", "venv", cwd=folder)

    def install(self, *what, **variables):
        run(self.python, "-m", "pip", "install", "--no-compile", *what, cwd=self.folder, **variables)

    def check(self, kernels):
        """Runs the quickstart and a known computation, and returns the quickstart's warnings."""
        done = run(self.python, shutil.copy(ROOT / "examples" / "quickstart.py", self.folder), cwd=self.folder)
        assert f"with the {kernels} kernels" in done.stdout
        assert (
            run(self.python, "-c", RESULTS, cwd=self.folder).stdout == "[[1.0, 3.0, 6.0], [], [5.0]] [  3. -inf   5.]\n"
        )
        return done.stderr


@pytest.fixture
def clone(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    run("git", "clone", ROOT, "clone", cwd=tmp_path)
    return tmp_path / "clone"


@pytest.fixture
def quick_compiler(tmp_path):
    """Variables that turn optimisation off, which takes most of a build's time and is not what is tested here."""
    script = tmp_path / "quick-g++"
    script.write_text('#!/bin/sh\nexec g++ "$@" -O0\n')
    script.chmod(0o755)
    return {"CC": str(script), "CXX": str(script)}


@pytest.mark.parametrize("form", ["{}", "git+file://{}"])
def test_install_from_source(clone, tmp_path, form, quick_compiler):
    venv = Venv(tmp_path)
    venv.install(form.format(clone), **quick_compiler)
    shutil.rmtree(clone)
    assert "jragged" not in venv.check("native")


def test_install_with_no_compiler(clone, tmp_path):
    venv = Venv(tmp_path)
    venv.install(clone, CC="no-such-compiler", CXX="no-such-compiler")
    assert venv.check("xla").count("native CPU kernels are not installed") == 1
    assert run(venv.python, "-c", RESULTS, cwd=tmp_path, JRAGGED_KERNELS="xla").stderr == ""
    refused = subprocess.run(
        [venv.python, "-c", "import jragged; jragged.kernels()"],
        cwd=tmp_path,
        env={**os.environ, "JRAGGED_KERNELS": "native", "PYTHONPATH": ""},
        capture_output=True,
        text=True,
    )
    assert "asks for the native kernels, but they are not installed" in refused.stderr


def test_wheel_from_the_sdist_and_its_library_damaged(clone, tmp_path, quick_compiler):
    venv = Venv(tmp_path)
    venv.install("build")
    run(venv.python, "-m", "build", "--outdir", "dist", clone, cwd=tmp_path, **quick_compiler)
    [wheel] = (tmp_path / "dist").glob("jragged-*-py3-none-*.whl")
    venv.install(wheel, "jax==0.10.2", "jaxlib==0.10.2")
    assert "jragged" not in venv.check("native")
    [library] = (tmp_path / "venv").glob("lib/*/site-packages/jragged/_kernels/native/libjragged.so")
    whole = library.read_bytes()
    for damaged in (whole[: len(whole) // 2], b"not a library" * 100):
        library.write_bytes(damaged)
        assert venv.check("xla").count("jragged: cannot load") == 1
