"""Feeds every native kernel good and garbage offsets. test_memory_safety.py runs it under AddressSanitizer."""

import itertools
import sys
from pathlib import Path

import hypothesis
import jax
import jax.numpy as jnp
import kernel_cases as cases
import numpy as np
from hypothesis import strategies as st

import jragged as jrg
from jragged import _kernels as K
from jragged._kernels.along.overlay import overlay_sum
from jragged._kernels.along.rolling import rolling_std
from jragged._kernels.along.sort import sort_at
from jragged._kernels.native import library

EXTREMES = [-(2**31), -(2**31) + 1, -1, 0, 1, 2**31 - 2, 2**31 - 1]


def indexed(values, offsets):
    """Kernels whose other index operands are garbage too."""
    size, noise = len(values), jnp.resize(offsets, len(values))
    rows = K.iota(len(offsets)) * (size // len(offsets))

    def ranges(values, step):
        return K.copy_ranges([values[:5], values], offsets[1:], rows, size, counts=offsets[:-1], step=step)

    results = [K.group(noise, 9), K.prefix(noise), K.top(values, rows, offsets), K.top(values, offsets, rows)]
    results += [K.choose_rows(offsets, noise), K.ranks(values.reshape(size, -1)[:, 0] > 0, noise)]
    results += [K.join([values, values[:5]], [offsets, rows], rows, size), K.pair_members(values, offsets, rows, size)]
    results += [K.join([values] * 3, [rows] * 3, offsets, size), K.pair_members(values, rows, offsets, size)]
    results += [K.gather(values, noise), K.scatter_add(values, noise, 17)]
    results += [sort_at(values, offsets, offsets[1:]), sort_at(values, rows, noise[: len(rows) - 1])]
    results += [
        overlay_sum(values, *own) for own in itertools.product((offsets, rows), (offsets // 300, rows), (offsets, rows))
    ]
    for window in (3, size):
        results.append(rolling_std(values, offsets, values.ravel()[:1], size=window, least=1, ddof=0, define=None))
    for step in (1, -1, 2**30):
        copied, pull = jax.vjp(lambda values, step=step: ranges(values, step), values)
        results += [copied, pull(values)]
    table, weights = values.reshape(size, 1, -1)[:11], jnp.ones((size, 1), values.dtype)
    results.append(jax.value_and_grad(lambda *xs: K.bag_sum(*xs, noise, rows).sum(), (0, 1))(table, weights))
    return results, K.bag_max(table, weights, noise, rows)


def top_of_one_row(values, offsets):
    ends = offsets[:: len(offsets) - 1]
    return [K.top(values, ends, jnp.array([0, k])) for k in (1, 20)]


def exercise(function, dtype, shape):
    """Runs `function` on seeded layouts, whole and damaged, and returns the number of calls."""
    jitted, calls = jax.jit(function), []
    numbers = st.sampled_from(EXTREMES) | st.integers(-10, shape[0] + 10) | st.integers(-(2**31), 2**31 - 1)
    damage = st.lists(st.tuples(st.integers(0, cases.NROWS), numbers), max_size=cases.NROWS)

    @hypothesis.settings(derandomize=True, deadline=None, max_examples=8, database=None)
    @hypothesis.given(st.integers(0, 2**16), damage)
    def check(seed, changes):
        rng = np.random.default_rng(seed)
        values = jnp.asarray(rng.normal(size=shape) * 5, dtype)
        for good in cases.layouts(rng, shape[0]):
            bad = good.copy()
            for position, number in changes:
                bad[position] = number
            for offsets in (good, bad, np.sort(bad)):
                calls.append(jax.block_until_ready(jitted(values, jnp.array(offsets))) is not None)

    with jrg.options(checks=False, kernels="native"), jax.enable_x64(dtype == "float64"):
        check()
    return len(calls)


def main(path):
    library.find = lambda: Path(path)
    shapes = [("float32", (cases.CAPACITY,)), ("bfloat16", (900, 3)), ("float32", (900, 75)), ("float64", (900,))]
    jobs = [(function, *shape) for function in (cases.exact, cases.rounded) for shape in shapes]
    jobs += [(cases.exact, "int8", (cases.CAPACITY,)), (cases.rounded, "float32", (140_000,))]
    jobs += [(cases.products, "float32", (300, 2, 19)), (cases.products, "bfloat16", (300, 2, 3))]
    jobs += [
        (cases.products, "float64", (300, 2, 5)),
        (cases.exact, "float64", (900, 3)),
        (indexed, "float64", (900, 9)),
    ]
    jobs += [(indexed, "float32", (cases.CAPACITY,)), (indexed, "float32", (2000, 9)), (indexed, "float32", (40_000,))]
    jobs += [(top_of_one_row, "float32", (140_000,)), (top_of_one_row, "bfloat16", (50_000, 3))]
    print(f"{sum(exercise(*job) for job in jobs)} calls survived")


if __name__ == "__main__":
    main(sys.argv[1])
