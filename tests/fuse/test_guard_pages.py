"""With checks off, garbage offsets never make a loop touch memory that is not its own. As a script, this tries them."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import fuse_grammar
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jragged as jrg

EXTREMES = [-(2**31), -1, 0, 1, 699, 700, 701, 2**14, 2**31 - 1]


def damaged(offsets, rng):
    bad, places = np.array(offsets), rng.integers(0, len(offsets), rng.integers(1, 4))
    bad[places] = rng.choice([*EXTREMES, *rng.integers(-9, 720, 9)], len(places))
    full = np.sort(np.append(rng.integers(0, 700, len(bad) - 2), [0, 700])).astype(np.int32)
    return bad, np.sort(bad), full, np.where(np.arange(len(bad)) > places[0], 700, 0).astype(np.int32)


def on_pairs(seed):
    """Combinations and products, whose rows may be longer than their buffers once no check runs."""

    @jrg.fuse
    def loss(x):
        a, b = jrg.combinations(x, 2, capacity=5000)
        c, d = jrg.cartesian(x, x, nested=seed % 2, capacity=5000)
        return (jrg.sin(a - b).sum(1) + (jrg.roll(x, 1, 1) * x).sum(1)).sum() + jrg.sin(c - d).sum(-1).sum()

    return lambda *xs: jax.grad(lambda values: loss(xs[-1].with_values(values)))(xs[-1].values["x"])


PROGRAMS = [(seed, fuse_grammar.program) for seed in range(14)] + [(seed, on_pairs) for seed in range(2)]


def main():
    calls, rng = 0, np.random.default_rng(0)
    for seed, program in PROGRAMS:
        *others, records = fuse_grammar.arguments(seed)
        with fuse_grammar.fusing(True), jrg.options(checks=False):
            compiled = jax.jit(program(seed)).lower(*others, records).compile()
        (offsets, *fields), structure = jax.tree.flatten(records)
        for bad in (own for _ in range(10) for own in damaged(offsets, rng)):
            # A copy is made by XLA, and so lies between guards.
            given = jax.tree.map(jnp.copy, (others, fields, jnp.asarray(bad)))
            jax.block_until_ready(compiled(*given[0], structure.unflatten([given[2], *given[1]])))
            calls += 1
    address = jnp.copy(jnp.zeros(16)).unsafe_buffer_pointer()
    assert (address if "GUARD_START" in os.environ else address + 64) % 4096 == 0, "the guards are not in place"
    print(calls)


@pytest.mark.slow
@pytest.mark.parametrize("side", ["GUARD_START", "GUARD_END"])
def test_garbage_offsets_between_guard_pages(side, tmp_path):
    if platform.libc_ver()[0] != "glibc" or os.sysconf("SC_PAGESIZE") != 4096 or not shutil.which("gcc"):
        pytest.skip("the guards need gcc, glibc and pages of 4 KiB")
    guards = tmp_path / "guards.so"
    subprocess.run(["gcc", "-shared", "-fPIC", Path(__file__).with_name("guard_pages.c"), "-o", guards], check=True)
    environment = {**os.environ, "LD_PRELOAD": str(guards), side: "1"}
    run = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    assert int(run.stdout) == 40 * len(PROGRAMS)


if __name__ == "__main__":
    main()
