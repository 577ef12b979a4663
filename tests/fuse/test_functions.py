"""Each elementwise primitive gives in a loop what it gives in XLA, on ordinary numbers and on the edges."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_grammar import count_loops
from jax import lax
from scipy import special

import jragged as jrg
from jragged import _kernels as K

EDGES = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -0.5,
    2.5,
    np.inf,
    -np.inf,
    np.nan,
    88.7,
    88.8,
    89.3,
    89.5,
    -87.0,
    -104.0,
    3e9,
    -3e9,
]
EDGES += [np.pi, np.pi / 2, 1e5 * np.pi, 2.0**17, 1e30, -1e30, 3.4e38, 1.2e-38, 2.0**31, -(2.0**31)]
INTEGERS = [0, 1, -1, 2, -2, 7, -7, 2**31 - 1, -(2**31)]


def floats():
    rng = np.random.default_rng(0)
    wide = rng.choice([-1, 1], 20_000) * np.exp(rng.uniform(-80, 80, 20_000))
    return np.concatenate([EDGES, wide, rng.normal(0, 1, 20_000), rng.uniform(-90, 90, 20_000)]).astype(np.float32)


def in_a_loop(function, *arrays):
    """Each item is a row. Its running maximum is itself, and a fusion that starts there takes `function` in."""
    offsets = np.arange(len(arrays[0]) + 1, dtype=np.int32)

    @jrg.fuse
    def fused(offsets, first, *others):
        return function(K.scan(first, offsets, "max"), *others)

    lowered = jax.jit(fused).lower(offsets, *arrays)
    assert count_loops(lowered) == 1
    return np.asarray(lowered.compile()(offsets, *arrays))


@pytest.fixture(autouse=True)
def _whatever_the_gain(monkeypatch):
    monkeypatch.setattr("jragged._fuse.fusion.Fusion._require_gain", lambda self: None)


NAMESAKES = "exp expm1 log log1p sin cos tan sinh cosh tanh sqrt cbrt exp2 arcsin arccos arctan arcsinh arccosh arctanh"


@pytest.mark.parametrize("name", NAMESAKES.split())
def test_functions_are_within_four_units_in_the_last_place(name):
    x = floats()
    with np.errstate(all="ignore"):
        want = getattr(np, name)(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(in_a_loop(getattr(jnp, name), x), want, rtol=4 * 2.0**-23, atol=2e-38)


UNARY = {
    **{name: getattr(lax, name) for name in ("logistic", "rsqrt", "erf", "sign", "floor", "ceil", "is_finite", "abs")},
    "to even": jnp.round,
    "away from zero": lax.round,
    "to int": lambda x: x.astype(jnp.int32),
    "to bool": lambda x: x.astype(bool),
    "powers": lambda x: x**3 + x**-2 + x**0 + x**2.0,
    "clamp": lambda x: lax.clamp(-1.0, x, 2.0),
}


@pytest.mark.parametrize("name", UNARY)
def test_other_functions_of_floats(name):
    x = floats()
    np.testing.assert_allclose(in_a_loop(UNARY[name], x), jax.jit(UNARY[name])(x), rtol=2e-6, atol=1e-37)


@pytest.mark.parametrize("name", ["div", "rem", "max", "min", "lt", "le", "gt", "ge", "eq", "ne", "mul"])
@pytest.mark.parametrize("numbers", [np.float32(EDGES), np.int32(INTEGERS)], ids=["float", "int"])
def test_all_pairs_of_edges(name, numbers):
    a, b = (array.ravel() for array in np.meshgrid(numbers, numbers))
    np.testing.assert_array_equal(in_a_loop(getattr(lax, name), a, b), getattr(lax, name)(a, b))


@pytest.mark.parametrize("name", ["pow", "atan2"])
def test_functions_of_two_floats(name):
    a, b = (array.ravel() for array in np.meshgrid(np.float32(EDGES), np.float32(EDGES)))
    np.testing.assert_allclose(in_a_loop(getattr(lax, name), a, b), getattr(lax, name)(a, b), rtol=1e-6, atol=1e-37)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("base", [10.0, 0.99, 1.0, 0.0, -2.0])
def test_powers_of_a_known_base(base, dtype):
    y, info = floats().astype(dtype), np.finfo(dtype)
    with jax.enable_x64(dtype == np.float64), np.errstate(all="ignore"):
        want = np.power(np.float64(dtype(base)), np.float64(y)).astype(dtype)
        np.testing.assert_allclose(in_a_loop(lambda y: base**y, y), want, rtol=5 * info.eps, atol=2 * info.tiny)


def test_functions_of_two_ordinary_floats_and_the_tail_of_the_normal_distribution():
    a, b = floats(), np.random.default_rng(1).permutation(floats())
    near_one = 1 + np.tanh(a) * np.float32(1e-3)
    cases = [(lax.atan2, np.arctan2, a, b), (lax.erfc, special.erfc, a / 9), (lax.erf, special.erf, a)]
    cases += [
        (lax.pow, np.power, *pair) for pair in ((abs(a), b), (a, np.round(b)), (near_one, np.clip(b, -99, 99) * 999))
    ]
    for function, exact, *arrays in cases:
        with np.errstate(all="ignore"):
            want = exact(*(x.astype(np.float64) for x in arrays)).astype(np.float32)
        np.testing.assert_allclose(in_a_loop(function, *arrays), want, rtol=5 * 2.0**-23, atol=2e-38)


def test_remainders_are_exact():
    a, b = floats(), np.random.default_rng(1).permutation(floats())
    for dividends in (a, np.clip(b, -1e30, 1e30) * np.round(np.clip(a, -9e6, 9e6))):
        np.testing.assert_allclose(in_a_loop(lax.rem, dividends, b), lax.rem(dividends, b), rtol=0, atol=2e-38)


@pytest.mark.parametrize("name", ["shift_left", "shift_right_arithmetic", "shift_right_logical"])
def test_shifts(name):
    a, b = (array.ravel() for array in np.meshgrid(np.int32(INTEGERS), np.int32([*INTEGERS, 31, 32, 33])))
    np.testing.assert_array_equal(in_a_loop(getattr(lax, name), a, b), getattr(lax, name)(a, b))


def test_booleans():
    def function(a, b):
        return jnp.stack([a & b, a | b, a ^ b, ~a, a < b, a >= b, a == b, jnp.maximum(a, b), jnp.minimum(a, b)], 1)

    a, b = np.array([False, False, True, True]), np.array([False, True, False, True])
    np.testing.assert_array_equal(in_a_loop(function, a, b), function(a, b))


MATRIX = np.float32([[1, 2, 3], [4, 5, 7]])
ON_ITEMS = {
    "moves": lambda m: jnp.concatenate([m.T[::-1], m[:, 1:], jnp.stack(jnp.split(m[0], 3) * 2, 1).reshape(3, 2)]),
    "pad": lambda m: lax.pad(m, 9.0, [(1, -1, 0), (-1, 2, 1)]),
    "products": lambda m: m @ m.T + m @ MATRIX.T + jnp.einsum("ij,ij->i", m, m)[None],
    "reductions": lambda m: m.sum(0) * m.max() + (m > 0).all(0) + m.prod(1)[0],
    "iota": lambda m: m * jnp.eye(2, 3) + jnp.arange(3)[None],
    "positions": lambda m: jnp.round(m).argmax(1) * 3 + jnp.where(m > 1, jnp.nan, m).argmin(1) + (m > 0).argmax(),
    "running": lambda m: m.cumsum(1) + lax.cummax(m, 0, reverse=True) * lax.cumprod(m, 1, reverse=True),
    "columns": lambda m: m[:, np.array([2, 0])] + m[np.array([1, 1]), 1:],
    "a table": lambda m: jnp.asarray(MATRIX).at[(m > 0) * 1, (m * 2).astype(int)].get(mode="fill", fill_value=-1),
    "own positions": lambda m: jnp.take_along_axis(m, (m[:, :2] * 2).astype(int), 1),
    "own slice": lambda m: lax.dynamic_slice(m, (1, (m[0, 0] * 3).astype(int)), (1, 2)),
    "choice": lambda m: lax.select_n((m > 0).astype(jnp.int32) + (m > 1), m, -m, m * m),
}


@pytest.mark.parametrize("name", ON_ITEMS)
def test_small_items(name):
    items, function = np.random.default_rng(0).normal(size=(40, 2, 3)).astype(np.float32), jax.vmap(ON_ITEMS[name])
    np.testing.assert_allclose(in_a_loop(function, items), function(items), rtol=1e-5, atol=1e-5)
