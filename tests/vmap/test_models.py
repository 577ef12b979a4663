"""The parts of models: chunks, scans over several arguments, matrices in classes of length, and solvers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from row_oracle import Case, assert_close, check, ragged

import jragged as jrg
from jragged._vmap import mapping

pytestmark = pytest.mark.newest_jax


@pytest.fixture(autouse=True)
def _no_trace_for_each_length(monkeypatch):
    monkeypatch.setattr(mapping.program.by_length, "run", None)


def chunked(p, r, v):
    def chunks(x):
        return jnp.pad(x, ((0, -x.shape[0] % 2), (0, 0))).reshape(-1, 2, x.shape[1])

    def step(memory, now):
        return memory * p["s"] + (now[0] * now[1]).sum(0), now[0] * memory

    return lax.scan(step, p["b"], (chunks(r), chunks(v[:, None])))[1].reshape(-1, 4)[: r.shape[0]]


def aligned(p, r, other):
    """A scan whose items have two length axes, are partly a product, and are infinite for items of zero."""
    costs = jnp.log((r @ other.T) ** 2) + p["s"] * other[:, 0] / r[:, :1]
    return lax.scan(lambda best, cost: (jnp.logaddexp(best, best.cumsum() / 4) + cost, None), other[:, 1], costs)[0]


def conjugate_gradients(p, v, w):
    return jax.scipy.sparse.linalg.cg(lambda x: (1 + w**2) * x + p["s"] * x.sum(), v, tol=1e-7)[0]


def kernel(p, r):
    return jnp.exp(-p["s"] * jnp.sqrt(((r[:, None] - r[None]) ** 2).sum(-1) + 1)) + jnp.eye(r.shape[0])


CASES = {
    "chunks": Case(chunked, "mv", 1),
    "two scanned arguments": Case(lambda p, v, w: lax.scan(lambda c, x: (c * x[0] + x[1],) * 2, p["s"], (v, w)), "vv"),
    "two stacked arguments": Case(lambda p, v, w: jnp.stack([v, w, v * w], 1) @ p["b"][:3], "vv"),
    "trapezoid": Case(lambda p, v, w: jnp.trapezoid(v * p["s"], w), "vv"),
    "aligned": Case(aligned, "mo", 1, needs_bound=True),
    "solve": Case(lambda p, r: jnp.linalg.solve(kernel(p, r) + r[:, :1] / 9, r), least=1, needs_bound=True),
    "conjugate gradients": Case(conjugate_gradients, "vv", 1),
}


@pytest.mark.parametrize("name", CASES)
def test_the_model_matches_a_loop(name):
    check(CASES[name], eager=False)


def test_matrices_are_factorised_in_classes_of_length():
    def f(p, r):
        factor = jnp.linalg.cholesky(kernel(p, r))
        return jax.scipy.linalg.cho_solve((factor, True), r[:, 0]), jnp.log(jnp.diag(factor)).sum()

    lengths = (3, 0, 21, 3, 12, 3, 0, 12, 3)
    check(Case(f, least=1, needs_bound=True), lengths, eager=False)


def test_a_system_is_solved_for_rows_of_hundreds_of_points():
    x = ragged((600, 0, 40, 3), 1)

    def f(scale, r):
        return jnp.linalg.solve(kernel({"s": scale}, r), r[:, 0]) @ r[:, 0]

    mapped = jrg.vmap(f, (None, 0), max_length=600, fill_value=0)
    got = jax.jit(jax.value_and_grad(lambda scale, x: mapped(scale, x).sum()))(0.7, x)
    rows = [np.asarray(row) for row in x if len(row)]
    want = jax.jit(jax.value_and_grad(lambda scale: sum(f(scale, jnp.asarray(row)) for row in rows)))(0.7)
    np.testing.assert_allclose(got, want, rtol=1e-3)


@pytest.mark.parametrize("columns", [3, 9])
def test_the_raw_form_of_qr_is_that_of_lapack(columns):
    def f(r):
        # The second column is huge, and the last is finished from the start.
        r = r.at[:, 1].multiply(1e25).at[:, -1].set(0)
        h, factors = jnp.linalg.qr(r, mode="raw")
        sides = [(left, transpose) for left in (True, False) for transpose in (True, False)]
        products = [
            lax.linalg.ormqr(h.T, factors, r[:, :1] if left else r[:, :1].T, left=left, transpose=transpose).ravel()
            for left, transpose in sides
        ]
        return h.T.at[:2, 1].divide(1e25), factors, *products

    x = ragged((columns, 14), columns)
    got = jax.jit(jrg.vmap(f, min_length=columns))(x)
    for i, row in enumerate(x):
        jax.tree.map(assert_close, [own[i] for own in got], list(jax.jit(f)(row)))


def test_a_fit_by_optimistix_has_its_gradient_and_runs_its_loop_once():
    optx = pytest.importorskip("optimistix", exc_type=ImportError)

    def fit(level, t):
        data = t, level * jnp.exp(-(t**2)) + 0.01 * jnp.sin(9 * t)
        solver = optx.LevenbergMarquardt(1e-5, 1e-5)

        def residuals(p, data):
            return p[0] * jnp.exp(-p[1] * data[0] ** 2) - data[1]

        return optx.least_squares(residuals, solver, jnp.ones(2), data, max_steps=30, throw=False).value

    x = ragged((9, 0, 20))
    mapped = jrg.vmap(fit, (None, 0), min_length=3, fill_value=0)
    compiled = jax.jit(jax.value_and_grad(lambda level, x: (mapped(level, x) ** 2).sum())).lower(1.5, x).compile()
    value, gradient = compiled(1.5, x)
    np.testing.assert_allclose([value, gradient], [2 * (1.5**2 + 1), 2 * 2 * 1.5], rtol=0.03)
    assert sum(" while(" in line and "trip_count" not in line for line in compiled.as_text().splitlines()) == 1
