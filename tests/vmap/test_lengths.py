"""Whatever a row function asks about a length gets each row's true answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from row_oracle import assert_close, quick_jit

import jragged as jrg

pytestmark = [pytest.mark.both_jax, pytest.mark.usefixtures("fusing")]

ROWS = [[1.0, 2.0, 6.0], [], [5.0, -4.0], [3.0]]
TABLE = np.arange(1, 5, dtype=np.float32)
KEY = jax.random.key(0)


def packed(rows):
    values = np.array([item for row in rows for item in row] + [np.nan], np.float32)
    return jrg.from_lengths(values, np.array([len(row) for row in rows], np.int32))


def with_length(f):
    return lambda row: f(row, row.shape[0])


def assert_like_a_loop(f, rows=ROWS, **options):
    want = quick_jit(lambda rows: [f(row) for row in rows])([np.array(row, np.float32) for row in rows])
    got = quick_jit(jrg.vmap(f, randomness="same", **options))(packed(rows))
    columns = jax.tree.leaves(got, is_leaf=lambda x: isinstance(x, jrg.Ragged))
    for column, wanted in zip(columns, zip(*map(jax.tree.leaves, want), strict=True), strict=True):
        for mine, theirs in zip(column.tolist(), wanted, strict=True):
            assert np.shape(mine) == theirs.shape
            assert_close(mine, theirs)


ON_ANY_ROW = {
    "equal": lambda r, n: (jnp.where(n == 1, 0.0, r.sum()), n != 3, n in (1, 2), r.shape == (2,), n == 37),
    "branch": lambda r, n: r * 2 if n % 2 else r[1:],
    "order": lambda r, n: (n > 1, n <= 2, n > 1.5, n == 2.0, n < float("inf")),
    "against arrays": lambda r, n: (n == (r > 0).sum(), n - 1 == jnp.arange(n), n != jnp.arange(2)),
    "empty": lambda r, n: (jnp.where(n > 0, r.mean(), 0.0), r.mean() if r.size else 0.0, n or 1, max(n, 1)),
    "sizes of slices": lambda r, n: (r[:1].size, r[1:].size, r[1:-1].size, max(n - 1, 0), jnp.arange(n - 1).size),
    "short slices": lambda r, n: (r[:1], r[-1:], r[2:] - 2 * r[1:-1] + r[:-2], r - r[:1].sum()),
    "joined slices": lambda r, n: (jnp.append(r[1:], 0.0), jnp.pad(r[:-1], (1, 0)), jnp.append(r[1:], 0.0)[1:]),
    "bounds that may be negative": lambda r, n: (
        jnp.asarray(TABLE)[: n - 1],
        lax.slice_in_dim(jnp.asarray(TABLE), n - 1, None),
        jnp.asarray(TABLE)[-n:],
        lax.index_in_dim(jnp.asarray(TABLE), n - 1),
        lax.dynamic_slice_in_dim(jnp.asarray(TABLE), n - 1, 1),
    ),
    "products in sizes": lambda r, n: (r[: n * n], jnp.pad(r, (0, n * n % 4))),
    "interior padding": lambda r, n: lax.pad(r, 9.0, [(1, 1, 2)]),
    "inside jnp": lambda r, n: (jnp.array_equal(r, jnp.array([3.0])), jnp.linspace(0, 1, n), jnp.cov(r)),
    "inside jit": lambda r, n: jax.jit(lambda r: r.sum() if r.shape[0] == 2 else 0.0)(r),
    "arithmetic": lambda r, n: ((n + 1) ** -0.5, 2**n, (n - 2) // 2, (n - 2) % 3, n & 1, n >> 1, 1 << n, n | 2),
    "an int": lambda r, n: isinstance(n, int),
    "guarded reads": lambda r, n: lax.fori_loop(0, n, lambda i, c: c + 1, 0) + (r[1] if n > 1 else 0.0),
}

ON_ROWS_WITH_ITEMS = {
    "as an index": lambda r, n: (r[n - 1], r[n // 2], r.at[n - 1].set(0.0), n**-0.5),
    "clamped": lambda r, n: (lax.dynamic_update_slice(r, jnp.ones(1), (9,)), r.at[2].get(mode="clip")),
    "guarded loop": lambda r, n: lax.while_loop(lambda j: (j < n) & (r[j] < 5.5), lambda j: j + 1, 0),
    "guarded choice": lambda r, n: jnp.where(jnp.asarray(n) > 2, r[2], 0.0),
    "draw": lambda r, n: jax.random.choice(KEY, r),
    "composites": lambda r, n: (jnp.searchsorted(TABLE, r), jnp.polyval(TABLE, r), jnp.nonzero(r > 2, size=2)),
}


@pytest.mark.parametrize("name", ON_ANY_ROW)
def test_any_row(name):
    assert_like_a_loop(with_length(ON_ANY_ROW[name]))


@pytest.mark.parametrize("name", ON_ROWS_WITH_ITEMS)
def test_rows_with_items(name):
    assert_like_a_loop(with_length(ON_ROWS_WITH_ITEMS[name]), [row for row in ROWS if row])


def test_a_guarded_read_is_no_failure_in_an_eager_or_a_checked_call():
    mapped, x = jrg.vmap(with_length(ON_ROWS_WITH_ITEMS["guarded loop"])), packed(ROWS)
    error, counts = quick_jit(jrg.checked(mapped))(x)
    assert error.get() is None
    assert counts.tolist() == mapped(x).tolist() == [2, 0, 2, 1]


def test_a_draw_from_an_empty_row_raises():
    with pytest.raises(ValueError, match="f cannot run on row 1, which has 0 items"):
        jrg.vmap(lambda r: jax.random.choice(KEY, r), randomness="same")(packed(ROWS))


def test_max_length_informs_the_trace_and_is_checked():
    def f(r, n):
        return r * jnp.asarray(TABLE)[:n], jnp.tri(4)[:n, :n] @ r, jnp.pad(r, (0, 4 - n))

    assert_like_a_loop(with_length(f), max_length=4)
    with pytest.raises(ValueError, match="row 0 has 5 items, but max_length is 4"):
        jrg.vmap(lambda r: r * jnp.asarray(TABLE)[: r.shape[0]], max_length=4)(packed([[1.0] * 5]))


def test_two_lengths_compare_alike_however_the_arguments_were_built():
    x, other = packed(ROWS), packed([[1.0, 2.0, 6.0], [1.0], [5.0, 0.0], []])
    mapped = jrg.vmap(lambda a, b: (jnp.array_equal(a, b), a.shape == b.shape))
    for call in (mapped, quick_jit(mapped)):
        assert [column.tolist() for column in call(x, x)] == [[True] * 4] * 2
        assert [column.tolist() for column in call(x, other)] == [
            [True, False, False, False],
            [True, False, True, False],
        ]


def test_arithmetic_on_lengths_never_wraps():
    def f(r, n):
        return 12 / (n**3 - n), jnp.broadcast_to(r.mean(), (n, n)).size * 1.0, n**3 > 2**32

    counts = [1300, 46_341]
    fractions, sizes, is_large = jrg.vmap(with_length(f))(packed([[1.0] * n for n in counts]))
    np.testing.assert_allclose(fractions, [12 / (n**3 - n) for n in counts], rtol=1e-5)
    np.testing.assert_allclose(sizes, [n * n for n in counts], rtol=1e-5)
    assert is_large.tolist() == [False, True]


def test_an_integer_that_does_not_fit_raises():
    x = packed([[1.0] * 1300])
    with pytest.raises(OverflowError, match=r"length of row 0 .* jnp.asarray\(row.shape\[0\], float\)"):
        jrg.vmap(lambda r: r.shape[0] ** 3)(x)
    assert_close(jrg.vmap(lambda r: jnp.asarray(r.shape[0], float) ** 3)(x), [1300**3])


def test_slices_cost_no_second_trace():
    traces = []

    def f(a):
        traces.append(a.shape)
        return (a[1:] - a[:-1]).sum() + jnp.append(a[1:], 0.0).mean() + a.max()

    jax.eval_shape(jrg.vmap(f), packed(ROWS))
    assert len(traces) == 1


def test_a_case_without_rows_gives_no_gradient():
    def total(w):
        return jrg.vmap(lambda r: w * r.sum() if r.size else jnp.sqrt(-w))(packed([[1.0], [2.0]])).sum()

    assert quick_jit(jax.grad(total))(1.0) == 3


def test_ties_of_a_running_maximum_share_the_gradient_as_in_jax():
    rows = [np.array(row, np.float32) for row in ([1, 1, 1, 0, 1, 2, 2], [], [3, 3])]

    def f(r):
        return (lax.cummax(r) + 3 * lax.cummin(r, reverse=True)).sum()

    x = jrg.asarray(rows)
    slope = quick_jit(jax.grad(lambda values: jrg.vmap(f)(x.with_values(values)).sum()))(x.values)
    assert_close(slope, np.concatenate(quick_jit(lambda rows: [*map(jax.grad(f), rows)])(rows)))


def test_a_scan_runs_with_jit_disabled():
    with jax.disable_jit():
        sums = jrg.vmap(lambda r: lax.scan(lambda c, a: (c + a, None), 0.0, r)[0])(packed(ROWS))
    assert sums.tolist() == [9, 0, 1, 3]
