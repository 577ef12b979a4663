"""NVIDIA's assembler takes each kernel for each generation of GPU. It comes with the `counts` extra."""

import functools
import importlib.metadata
import re
import shutil
import subprocess
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from segment_cases import DTYPES, calls, layouts

from jragged._kernels.tuned.ptx import kernels, launch


def find_ptxas():
    try:
        return next(str(path.locate()) for path in importlib.metadata.files("nvidia-cuda-nvcc") if path.name == "ptxas")
    except importlib.metadata.PackageNotFoundError:
        return shutil.which("ptxas")


PTXAS = find_ptxas()
pytestmark = [pytest.mark.thorough, pytest.mark.skipif(PTXAS is None, reason="it needs ptxas")]


def programs(item, dtype):
    found = []

    def record(assembly, grid, operands, results, aliases):
        found.append(assembly)
        return [jnp.zeros(result.shape, result.dtype) for result in results]

    with mock.patch.object(launch, "launch", record):
        for kernel, operands, params in calls(item, DTYPES[dtype], next(layouts(item))[1]).values():
            jax.eval_shape(functools.partial(kernels.BY_NAME[kernel], **params), *operands)
    return list(dict.fromkeys(found))


def assert_assembles(texts, generation, folder):
    for i, text in enumerate(texts):
        (folder / f"{i}.ptx").write_text(text)
        command = [PTXAS, "--verbose", f"--gpu-name={generation}", f"{i}.ptx", "--output-file=kernel.cubin"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert re.search(r" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads", done.stderr), done.stderr


@pytest.mark.parametrize(
    ("item", "dtype", "generations"),
    [((), "float32", ["sm_80", "sm_90", "sm_100", "sm_120"]), ((3, 7), "bfloat16", ["sm_86", "sm_90"])],
    ids=["scalar", "wide"],
)
def test_each_kernel_assembles_with_no_spills(item, dtype, generations, tmp_path):
    texts = [launch.to_ptx(assembly)[1] for assembly in programs(item, dtype)]
    assert len(texts) > 20 and not any(re.search(r"\b(atom|red)\.", text) for text in texts)
    for generation in generations:
        assert_assembles(texts, generation, tmp_path)
