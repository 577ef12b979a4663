"""Memory levels off in a long session, and running out of it raises. Each test is a process of its own."""

import itertools
import platform
import subprocess
import sys

import pytest

import jragged as jrg

pytestmark = [
    pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads the accounts of Linux and of glibc"),
    pytest.mark.skipif(jrg.kernels() != "native", reason="without the native kernels every size is compiled"),
]

# The resident size also counts pages that were freed but not given back, which depends on how threads took turns. So
# this asks `malloc` for the bytes in use, and Python for the number of objects in its own pools.
MEASURE = """
import ctypes, gc, sys
import jax, numpy as np, jragged as jrg

class Account(ctypes.Structure):
    _fields_ = [(f"field{i}", ctypes.c_size_t) for i in range(10)]

mallinfo = ctypes.CDLL(None).mallinfo2
mallinfo.restype = Account

def report():
    gc.collect()
    account = mallinfo()
    mapped, in_heaps = account.field4, account.field7
    with open("/proc/self/maps") as maps:
        print(mapped + in_heaps + 64 * sys.getallocatedblocks(), len(maps.readlines()))
"""


def growths(program):
    """The bytes and the memory maps that `program` gains from each call of `report` to the next."""
    lines = subprocess.check_output([sys.executable, "-c", MEASURE + program], text=True, timeout=600).splitlines()
    reports = [[*map(int, line.split())] for line in lines]
    return [(later[0] - earlier[0], later[1] - earlier[1]) for earlier, later in itertools.pairwise(reports)]


@pytest.mark.slow
def test_memory_levels_off_over_many_sizes():
    program = """
kept = []
for n in range(20, 2520):
    x = jrg.from_lengths(np.random.default_rng(n).random(3 * n, np.float32), np.full(n, 3))
    means = jrg.sort(x[x > 0.5] * 2).mean(axis=1)
    if n > 2219:
        kept.append(means)
    if n in (1519, 2219, 2519):
        report()
"""
    (size, maps), (leaked, _) = growths(program)
    assert size < 2**20
    assert maps < 20
    assert leaked > 2**20, "keeping one small result of each call must be seen"


@pytest.mark.slow
@pytest.mark.both_jax
def test_a_sweep_over_a_number_in_a_fused_function_frees_its_loops_and_no_other():
    program = """
x = jrg.from_lengths(np.ones(4096, np.float32), np.full(512, 8))

def job(rate):
    return jax.jit(jrg.fuse(lambda x: abs(x * rate - x.mean(1, keepdims=True)).sum(1)))

lowered = job(3.0).lower(x)
assert "@jragged_loop" in lowered.as_text()
called = job(4.0)
called(x)
loaded = job(5.0).lower(x).compile().runtime_executable()
for step in range(70):
    job(6.5 + step)(x).block_until_ready()
    if step in (29, 69):
        report()
assert lowered.compile()(x)[0] == 16
assert called(x)[0] == 24
[[result]] = loaded.execute_sharded(jax.tree.leaves(x)).disassemble_into_single_device_arrays()
assert np.asarray(result)[0] == 32
"""
    [(size, maps)] = growths(program)
    # A loop takes about a megabyte. What remains is the equations, which JAX keeps in a cache of bounded size.
    assert size < 40 * 150_000
    assert maps < 20


@pytest.mark.thorough
def test_running_out_of_memory_raises():
    program = """
import resource
x = jrg.asarray([[1.0], [2.0]])
x.sum()
with open("/proc/self/statm") as account:
    size = int(account.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 2**32, size + 2**32))
for call in (
    lambda: jrg.arange([2**31 - 10]),
    lambda: jrg.full([2**31 - 10], 1.0),
    lambda: jrg.repeat(x, 2**30 - 10, axis=1),
    lambda: x.with_capacity(2**31 - 10),
    lambda: jrg.to_padded(x, max_length=2**30 - 10),
):
    try:
        np.asarray(jax.tree.leaves(call())[0])
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        assert isinstance(error, MemoryError) or "memory" in str(error), error
    else:
        raise AssertionError("it found 8 GB")
"""
    subprocess.run([sys.executable, "-c", MEASURE + program], check=True, timeout=120)
