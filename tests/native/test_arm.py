"""The kernels and the fuser's loops, compiled for 64-bit Arm and run by qemu, agree with their definitions.

JAX runs here as usual, but each call of the library is sent to `serve.cc` instead.
"""

import functools
import hashlib
import math
import runpy
import shutil
import struct
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import jax
import kernel_cases as cases
import numpy as np
import pytest
import test_native
from jax.interpreters import mlir

import jragged as jrg
from jragged._fuse import machine
from jragged._kernels.native import direct, library

COMPILER, ROOT = "aarch64-linux-gnu-g++", Path(__file__).parents[2]
IS_READY = shutil.which(COMPILER) and shutil.which("qemu-aarch64") and jrg.kernels() == "native"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not IS_READY, reason=f"this needs {COMPILER} and qemu-aarch64")]
TYPES = [*direct._TYPES[:9], "float16", "bfloat16", *direct._TYPES[11:]]


class Arm:
    """The server's process, and the loops that have been compiled for it."""

    def __init__(self, folder):
        sources, flags = ROOT / "jragged/_kernels/native/src", runpy.run_path(ROOT / "setup.py")["FLAGS"]
        flags += ["-DJRAGGED_ENTRY=RunBaseline", "-I", sources, "-isystem", jax.ffi.include_dir()]
        files = [sources / "kernels.cc", sources / "runtime.cc", Path(__file__).with_name("serve.cc")]
        subprocess.run([COMPILER, *flags, *files, "-o", folder / "serve"], check=True)
        command = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu", folder / "serve"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.folder, self.lock, self.kernels, self.latest = folder, threading.Lock(), set(), ""

    def compile_loop(self, text, *_):
        import llvmlite.binding as llvm

        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine("neoverse-n1", reloc="pic")
        file = self.folder / f"{hashlib.sha256(text.encode()).hexdigest()}.so"
        if not file.exists():
            file.with_suffix(".o").write_bytes(target.emit_object(llvm.parse_assembly(text)))
            subprocess.run([COMPILER, "-shared", file.with_suffix(".o"), "-o", file], check=True)
        self.latest = str(file)
        return SimpleNamespace(address=lambda form: 0)

    def run(self, attributes, file, types, *operands):
        arrays = [*map(np.asarray, operands), *(np.full(own.shape, 99).astype(own.dtype) for own in types)]
        described = b""
        for array in arrays:
            rows, *item = array.shape or [1]
            described += direct._ARRAY.pack(
                0, TYPES.index(array.dtype.name), rows, math.prod(item), *[*item, 1, 1, 1][:3]
            )
        plain = {name: value.item() if isinstance(value, np.generic) else value for name, value in attributes.items()}
        packed = b"".join(map(direct._attribute, plain, plain.values()))
        header = [packed, plain.get("loop", "").encode(), file.encode(), described, str(len(operands)).encode()]
        with self.lock:
            self.kernels.add(plain["kernel"])
            for message in [*header, *(array.tobytes() for array in arrays)]:
                self.process.stdin.write(struct.pack("q", len(message)) + message)
            self.process.stdin.flush()
            succeeded, results = self.process.stdout.read(1), arrays[len(operands) :]
            results = [np.frombuffer(self.process.stdout.read(x.nbytes), x.dtype).reshape(x.shape) for x in results]
        assert succeeded == b"\1", plain
        return results

    def call(self, types, *operands, **attributes):
        assert attributes["batch"] == 0
        file = self.latest if "loop" in attributes else ""
        return jax.pure_callback(functools.partial(self.run, attributes, file, types), types, *operands)


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    arm, lowering = Arm(tmp_path_factory.mktemp("arm")), jax.ffi.ffi_lowering

    def lower(ctx, *operands, **attributes):
        types = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in ctx.avals_out]
        return mlir.lower_fun(lambda *arrays: arm.call(types, *arrays, **attributes))(ctx, *operands)

    def ffi_lowering(target, **options):
        return (
            lower if target == library.KERNEL_TARGET and not options["has_side_effect"] else lowering(target, **options)
        )

    with arm.process, pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.ffi, "ffi_lowering", ffi_lowering)
        patch.setattr(jax.ffi, "ffi_call", lambda target, types: functools.partial(arm.call, types))
        patch.setattr(machine, "MachineCode", arm.compile_loop)
        patch.setattr(library, "instruction_set", lambda: "baseline")
        patch.setattr(test_native, "variants", lambda: ["arm"])
        jax.clear_caches()
        yield arm
    jax.clear_caches()


@pytest.mark.parametrize(("dtype", "shape"), [own for own in test_native.SHAPES if "64" not in own[0]], ids=str)
def test_kernels(arm, dtype, shape):
    test_native.compare(cases.exact, dtype, shape, 0)
    test_native.compare(cases.rounded, dtype, shape, test_native.TOLERANCE.get(dtype, 0))
    assert {"reduce", "scan", "sort", "ranges"} <= arm.kernels


def test_layers(arm):
    rng = np.random.default_rng(0)
    x = jrg.from_lengths(rng.standard_normal((200, 2, 24), np.float32), [70, 0, 1, 129])
    weights, ids = rng.standard_normal((4, 48, 20), np.float32), jrg.from_lengths(rng.integers(0, 48, 50), [7, 0, 43])

    def loss(values, weights):
        y = x.with_values(values)
        products = jrg.nn.attention(y, y, y, is_causal=True).reshape(48) @ weights
        return (products**2).mean() + jrg.nn.embedding_bag(weights[0], ids).sum()

    found = jax.jit(jax.value_and_grad(loss, (0, 1)))(x.values, weights)
    with jrg.options(kernels="xla"):
        expected = jax.jit(jax.value_and_grad(loss, (0, 1)))(x.values, weights)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-5), found, expected)
    assert {"attention", "attention_backward", "matmul", "outer", "bag_sum"} <= arm.kernels


@pytest.mark.parametrize("seed", range(12))
def test_fused_loops(arm, seed):
    arm.kernels.discard("fused")
    runpy.run_path(ROOT / "tests/fuse/fuse_grammar.py")["compare"](seed)
    assert "fused" in arm.kernels
