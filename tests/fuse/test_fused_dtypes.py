"""Loops compute in 64 bits as accurately as XLA, and hold the narrow dtypes exactly as they behave."""

import logging
import math
import re

import fuse_grammar
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from test_functions import EDGES, NAMESAKES, in_a_loop
from test_fusion import JOBS, X, assert_as_unfused

import jragged as jrg

pytestmark = pytest.mark.newest_jax

EPSILON = 2.0**-52
WIDE_EDGES = [*EDGES, 709.7, 709.9, 710.4, 710.6, -708.0, -746.0, 26.5, 2.0**20, 2.0**63, -(2.0**63), 1.7e308, 2.3e-308]
NARROW_INTEGERS = ["int8", "int16", "uint8", "uint16", "uint32"]


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def whatever_the_gain(monkeypatch):
    monkeypatch.setattr("jragged._fuse.fusion.Fusion._require_gain", lambda self: None)


def doubles():
    rng = np.random.default_rng(0)
    wide = rng.choice([-1, 1], 9000) * np.exp(rng.uniform(-700, 700, 9000))
    near = [rng.normal(0, scale, 5000) for scale in (1e-4, 1, 9, 300, 3e5)]
    return np.concatenate([WIDE_EDGES, wide, *near, 1 + near[0], np.pi / 2 * np.arange(1, 9000)])


def assert_within(units, found, exact, *arrays):
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, exact(*arrays), rtol=units * EPSILON, atol=5e-308)


@pytest.mark.usefixtures("x64", "whatever_the_gain")
class TestFunctionsIn64Bits:
    @pytest.mark.parametrize("name", NAMESAKES.split())
    def test_within_four_units_in_the_last_place(self, name):
        assert_within(4, in_a_loop(getattr(jnp, name), doubles()), getattr(np, name), doubles())

    def test_powers_angles_and_remainders(self):
        a = doubles()
        b = np.random.default_rng(1).permutation(a)
        pairs = [array.ravel() for array in np.meshgrid(WIDE_EDGES, WIDE_EDGES)]
        near_one = 1 + np.tanh(a) * 0.4
        for x, y in (pairs, (abs(a), b), (a, np.round(b)), (near_one, np.tanh(b) * 2000), (abs(a), np.tanh(b))):
            assert_within(4, in_a_loop(lax.pow, x, y), np.power, x, y)
        for x, y in (pairs, (a, b), (np.round(np.tanh(a) * 1e7) * np.tanh(b), np.tanh(b))):
            assert_within(4, in_a_loop(lax.atan2, x, y), np.arctan2, x, y)
            assert_within(0, in_a_loop(lax.rem, x, y), np.fmod, x, y)

    def test_the_normal_distribution(self):
        x = doubles()
        for function, exact, units in ((lax.erf, math.erf, 4), (lax.erfc, math.erfc, 8)):
            assert_within(units, in_a_loop(function, x), np.vectorize(exact), x)

    def test_conversions_and_integers(self):
        def of_floats(x):
            return jnp.stack([x.astype(own).astype(np.int64) for own in ("int64", "int32", "float32", "bool")], 1)

        def of_integers(a, b):
            functions = lax.div, lax.rem, lax.mul, lax.max, lax.shift_left, lax.shift_right_logical
            return jnp.stack([*(own(a, b) for own in functions), a.astype(np.int32), abs(a) >> 3], 1)

        numbers = np.array([0, 1, -1, 7, -7, 33, 63, 64, 2**31, -(2**31), 2**53 + 1, 2**63 - 1, -(2**63)])
        pairs = [array.ravel() for array in np.meshgrid(numbers, numbers)]
        np.testing.assert_array_equal(in_a_loop(of_floats, doubles()), of_floats(jnp.asarray(doubles())))
        np.testing.assert_array_equal(in_a_loop(of_integers, *pairs), of_integers(*map(jnp.asarray, pairs)))


@pytest.mark.usefixtures("whatever_the_gain")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_16_bit_float_is_read_rounded_and_written_as_in_numpy(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        every = every[~(abs(wide) < 1e-36)]  # Those are subnormal in float32, where XLA flushes them.
        for factor in (1.5, 1 / 1024):
            product = (every.astype(np.float32) * factor).astype(every.dtype).astype(np.float32)
            found = in_a_loop(lambda x, factor=factor: (x * factor).astype(np.float32), every)
            np.testing.assert_allclose(found, product, rtol=0, atol=2e-38)
        np.testing.assert_array_equal(in_a_loop(lax.neg, every).astype(np.float32), -every.astype(np.float32))


@pytest.mark.usefixtures("whatever_the_gain")
@pytest.mark.parametrize("dtype", NARROW_INTEGERS)
def test_narrow_integers_wrap_at_each_step_and_saturate_from_floats(dtype):
    def function(a, b, floats):
        wrapped = [a + b, a - b, a * b, lax.div(a, b), lax.rem(a, b), -a, ~a, a**3, jnp.maximum(a, b)]
        converted = [floats.astype(dtype), a.astype(np.int8).astype(dtype), (a + b > a).astype(dtype)]
        return jnp.stack([lax.div(x, x.dtype.type(3)) for x in (*wrapped, *converted)], 1)

    bounds = np.iinfo(dtype)
    numbers = np.array([0, 1, -1, 2, 7, 100, bounds.max, bounds.min, bounds.max // 2 + 1]).astype(dtype)
    a, b = (array.ravel() for array in np.meshgrid(numbers, numbers))
    floats = np.resize(np.float32([*EDGES, 127.9, 255.5, -128.9, 7e4]), len(a))
    np.testing.assert_array_equal(in_a_loop(function, a, b, floats), function(*map(jnp.asarray, (a, b, floats))))


@pytest.mark.usefixtures("whatever_the_gain")
@pytest.mark.parametrize("item", [(), (3,), (21,)], ids=str)
@pytest.mark.parametrize(
    "dtype", [pytest.param(own, marks=[pytest.mark.thorough] * (own != "int8")) for own in (*NARROW_INTEGERS, "int64")]
)
def test_reductions_of_integers_with_empty_rows(dtype, item):
    def reduced(x):
        y = x * x - x.min(1, keepdims=True)
        return y, y.max(1), y.min(1), y.sum(1), y.sum(1, dtype=dtype), jrg.argmax(y, 1)

    def running(x):
        return jrg.cummax(x * x, 1), jrg.cumsum(x + x, 1, dtype=dtype), (x[:, 1:] * 3).max(1)

    lengths = np.random.default_rng(0).permutation([0, 0, 130, 97, *range(30)])
    bounds = np.iinfo(dtype)
    with jax.enable_x64(dtype == "int64"):
        x = jrg.from_lengths(np.random.default_rng(0).integers(bounds.min, bounds.max, (700, *item), dtype), lengths)
        for job in (reduced, running):
            lowered = jax.jit(jrg.fuse(job)).lower(x)
            assert fuse_grammar.count_loops(lowered) == 1
            assert [own.tolist() for own in lowered.compile()(x)] == [own.tolist() for own in jax.jit(job)(x)]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_floats_are_summed_in_32(dtype):
    x = jrg.from_lengths(jnp.full(6000, 0.5, dtype), [4000, 0, 8])
    lowered = jax.jit(jrg.vmap(lambda row: ((row * row).sum(), (row + row).cumsum().max(initial=0)))).lower(x)
    assert fuse_grammar.count_loops(lowered) == 1
    assert [own.tolist() for own in lowered.compile()(x)] == [[1000, 0, 2], [4000, 0, 8]]


@pytest.mark.usefixtures("x64")
@pytest.mark.thorough
@pytest.mark.parametrize("name", JOBS)
def test_a_job_in_float64_is_one_loop_and_so_is_its_gradient(name):
    x = X.astype(np.float64)
    mapped = jrg.vmap(JOBS[name])

    def pulled(x):
        result, pull = jax.vjp(lambda values: jax.tree.leaves(mapped(x.with_values(values)))[-1], x.values)
        return pull(jnp.cos(jnp.arange(len(result), dtype=float)))

    assert_as_unfused(mapped, x, count=1, tolerance=1e-10)
    assert_as_unfused(pulled, x, count=1, tolerance=1e-10)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.thorough] * (seed > 0)) for seed in range(14)])
def test_generated_programs_in_64_bits(seed):
    assert fuse_grammar.compare(seed, np.float64) > 0


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda r: abs((r - r.mean()) * 1j).sum(), "ends at .*cannot compute in complex64"),
        (lambda r: (r * 1j).sum(), "No fusion starts at reduce, .*cannot compute in complex64"),
        (lambda r: lax.lgamma(r - r.mean()).sum(), "ends at lgamma, .*no rule"),
        (lambda r: lax.mul(r - r.mean(), r, out_dtype=np.int32).sum(), "ends at mul, .*parameter out_dtype"),
        (lambda r: ((r - r.mean()).astype(np.int8) << 1).sum(), "ends at shift_left, .*bits of int8"),
    ],
)
def test_explain_names_the_cause(function, cause, caplog):
    with caplog.at_level(logging.WARNING, "jragged"), jrg.options(explain=True):
        jax.make_jaxpr(jrg.vmap(function))(X)
    assert re.search(cause, caplog.text)
