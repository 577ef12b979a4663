"""Row functions that need a default rule, an override, a new length or a trace for each length, against a loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from row_oracle import Case, assert_close, check, quick_jit
from test_row_functions import distances, heads

import jragged as jrg

pytestmark = pytest.mark.both_jax


def ctc(p, r, labels):
    optax = pytest.importorskip("optax")
    labels = 1 + labels[None, ::2] % 3
    return optax.ctc_loss((r @ p["w"])[None], jnp.zeros((1, r.shape[0])), labels, jnp.zeros(labels.shape))


def neighbours(p, r):
    apart = distances(r * p["b"], r)
    return (
        jnp.sort(apart, 1)[:, 1:3].sum(1),
        r[jnp.argsort(apart, 1)[:, :2]].sum(1),
        jnp.argsort(apart.round() > 3, 0)[0],
    )


def matrices(r):
    square = r.reshape(r.shape[0], 2, 2)
    return square @ square.mT + jnp.eye(2)


def kernel(p, r):
    return jnp.exp(-p["s"] * distances(r, r)) + jnp.eye(r.shape[0])


def gaussian_process(p, r, y):
    factor = jnp.linalg.cholesky(kernel(p, r))
    return y @ jax.scipy.linalg.cho_solve((factor, True), y) + jnp.log(jnp.diag(factor)).sum(), factor @ y


def filtered(p, r, o):
    chosen = r[r > 0]
    return chosen * p["s"] - chosen.sum(), jnp.diff(chosen), o[o[:, 0] < 0.5, 1:].sum(0), o[..., p["b"] > 0]


CASES = {
    # Primitives with no rule of their own.
    "fft": Case(lambda p, r: abs(jnp.fft.rfft(r * p["b"]) + 9)),
    "factors": Case(
        lambda p, r: jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(matrices(r)), heads(r), lower=True)
    ),
    "solve items": Case(
        lambda p, r: (jnp.linalg.solve(matrices(r), heads(r * p["b"])), jnp.linalg.eigvalsh(matrices(r)))
    ),
    "shared table": Case(
        lambda p, r: (jnp.searchsorted(jnp.sort(p["b"]), r), jnp.digitize(r, jnp.array([1.0, 0, -1])))
    ),
    "gamma": Case(lambda p, r, key: jax.random.gamma(key, 1 + r**2), "vk"),
    # New lengths.
    "masks": Case(filtered, "vo", is_eager=True, needs_bound=True),
    "nonzero": Case(
        lambda p, r: (jnp.nonzero(r > 0), jnp.flatnonzero(r[:, 0] > 0, size=2, fill_value=-1)), is_eager=True
    ),
    "unique": Case(
        lambda p, r, ids: (jnp.unique(ids, True, True, True), jnp.unique(r * p["s"], size=3)), "vi", 1, is_eager=True
    ),
    "repeat": Case(
        lambda p, r, ids: jnp.repeat(r * p["b"], ids % 2, 0).cumsum(0), "mi", is_eager=True, needs_bound=True
    ),
    "sets": Case(
        lambda p, r, a, b: (jnp.compress(a > 1, r, 0), jnp.union1d(a, b), jnp.setdiff1d(a, b), jnp.intersect1d(a, b)),
        "mii",
        1,
        is_eager=True,
    ),
    # Functions that JAX has written for a length that is an int.
    "search": Case(
        lambda p, r, o: (jnp.searchsorted(jnp.sort(r), o), jnp.searchsorted(jnp.sort(r), 0.1, "right")), "vo"
    ),
    "bins": Case(lambda p, r: (jnp.histogram(r, jnp.sort(p["b"]), weights=r)[0], jnp.histogram(r, 3)), "v", 1),
    "interp": Case(lambda p, r, v: (jnp.interp(p["b"], jnp.sort(r), v), jnp.interp(v, jnp.sort(r), r, 7.0)), "vv", 2),
    "convolve": Case(
        lambda p, r: [f(r, p["b"], mode) for f in (jnp.convolve, jnp.correlate) for mode in ("full", "same", "valid")],
        "v",
        1,
    ),
    "fits": Case(lambda p, r, v: (jnp.polyfit(v, r, 2), jnp.linalg.lstsq(r[:, :2] * p["s"], v)), "mv", 3),
    "linspace": Case(lambda p, r: (r * jnp.linspace(p["s"], 2, r.size), jnp.linspace(0, p["b"], r.size, False)), "v"),
    "associative_scan": Case(
        lambda p, r: lax.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (r * p["b"], r), True),
        least=1,
    ),
    "accumulate": Case(
        lambda p, r: (jnp.maximum.accumulate(r * p["b"]), jnp.subtract.accumulate(r), (r * r).cumsum(0)[-1]), least=1
    ),
    "fixed axes": Case(lambda p, r: (r[:, -1], r[::-1, None, 1:], r[..., ::2], r[:, ::-1], r[1:, 0], r[:, 2:0:-1])),
    "gradient": Case(lambda p, r, v: jnp.gradient(r * p["b"], jnp.cumsum(1 + v**2), axis=0), "mv", 2),
    "local attention": Case(
        lambda p, r: jax.nn.dot_product_attention(*[heads(r * p["b"])] * 3, local_window_size=(1, 0)), vanishes=True
    ),
    "groups": Case(lambda p, r: jnp.pad(r * p["b"], ((0, -r.shape[0] % 3), (0, 0))).reshape(-1, 3, 4).sum(1)),
    "permutation": Case(
        lambda p, r, key: (jax.random.permutation(key, r), jax.random.permutation(key, r.shape[0])), "mk"
    ),
    # Order along one of two length axes, and scans over whole rows.
    "nearest": Case(lambda p, r, o: lax.top_k(-distances(r * p["b"], o), 2), "mo", 2),
    "neighbours": Case(neighbours, least=1),
    "scan reads a row": Case(
        lambda p, r, o: lax.scan(lambda c, x: (jnp.tanh(c * x + o), c.sum()), o * p["b"], r, reverse=True),
        "mo",
        needs_bound=True,
    ),
    "ctc": Case(ctc, "mi", 1, needs_bound=True),
    # Matrices whose size is the length.
    "gaussian process": Case(gaussian_process, "mv", needs_bound=True),
    "solve and invert": Case(
        lambda p, r, v: (jnp.linalg.solve(kernel(p, r) + v[:, None], r), jnp.linalg.slogdet(kernel(p, r) - 3)[1]),
        "mv",
        1,
        needs_bound=True,
    ),
    "qr": Case(lambda p, r: jnp.linalg.qr(r[:, :2] * p["s"]), least=2, needs_bound=True),
    # Traced for each length.
    "by length": Case(
        lambda p, r: (r * jnp.hanning(len(r)) * p["s"], jnp.linalg.det(jnp.outer(r, r) + jnp.eye(len(r)))), "v", 1
    ),
    "sorted pairs": Case(lambda p, r, o: jnp.sort(distances(r, o * p["b"]), 1), "mo", 1),
}
EAGER = {"masks", "ctc", "by length"}


@pytest.mark.usefixtures("fusing")
@pytest.mark.parametrize("name", CASES)
def test_matches_a_loop(name):
    check(CASES[name], eager=name in EAGER, **({"max_length": 5} if name in ("by length", "sorted pairs") else {}))


X = [[3.0, -1.0, 3.0], [], [-2.0], [5.0, 4.0]]
PAPERS = [[[1.0, 2.0], [6.0]], [], [[3.0], [], [4.0, -5.0, 9.0]]]


def both_ways(f, *xs, **options):
    """The results as lists, once they are found to be the same under jit."""
    mapped = jrg.vmap(f, **options)
    eager, traced = (
        jax.tree.map(lambda x: x.tolist(), call(*xs), is_leaf=lambda x: isinstance(x, jrg.Ragged))
        for call in (mapped, quick_jit(mapped))
    )
    assert eager == traced
    return eager


def test_a_new_length_can_be_asked_about_and_is_exempt_from_min_length():
    def last_positive(r):
        kept = r[r > 0]
        return kept[-1] if kept.shape[0] else -r.shape[0]

    assert both_ways(last_positive, jrg.asarray(X), fill_value=9) == [3, 9, -1, 4]
    assert both_ways(lambda r: r[r > 3].sum() if r.size > 1 else 7.0, jrg.asarray(X)) == [0, 7, 7, 9]
    assert both_ways(jnp.unique, jrg.stack([jrg.asarray(X)] * 2))[1] == [[-1, 3], [], [-2], [4, 5]]
    with pytest.raises(ValueError, match="same row lengths"):
        jrg.vmap(lambda r, other: r[other > 0])(jrg.asarray(X), jrg.asarray(X[::-1]))
    with pytest.raises(TypeError, match=r"mask.*that a jit.*has made"):
        jrg.vmap(jax.jit(lambda r: r[r > 0]))(jrg.asarray(X))


def test_loops_under_jax_vmap_end_apart():
    def halvings(item):
        return lax.while_loop(lambda state: state[0] > 1, lambda state: (state[0] / 2, state[1] + 1), (item, 0))[1]

    def solved(r):
        return jax.vmap(lambda b: jax.scipy.sparse.linalg.cg(lambda v: 2 * v, b)[0])(jnp.stack([r, 4 * r])).sum(0)

    assert both_ways(jax.vmap(halvings), jrg.asarray(X)) == [[2, 0, 2], [], [0], [3, 2]]
    assert jrg.allclose(jrg.vmap(solved)(jrg.asarray(X)), 2.5 * jrg.asarray(X))


def test_long_rows_are_shuffled_as_jax_shuffles_them():
    x, keys = jrg.arange([1625, 1626]), jax.random.split(jax.random.key(0))
    assert jrg.vmap(jax.random.permutation)(keys, x).tolist() == [
        *map(np.ndarray.tolist, map(np.asarray, map(jax.random.permutation, keys, x)))
    ]


def test_each_row_prints_its_own_arrays_once(capsys):
    def f(r):
        if r.size > 1:
            jax.debug.print("{} of {}", r.sum(), r[None])
        return r

    jrg.vmap(f)(jrg.asarray(X, capacity=9)).block_until_ready()
    jax.effects_barrier()
    assert capsys.readouterr().out.splitlines() == ["5.0 of [[ 3. -1.  3.]]", "9.0 of [[5. 4.]]"]


def test_a_primitive_along_the_row_is_not_taken_for_one_on_items():
    x = jrg.asarray([np.eye(2, dtype=np.float32), np.ones((3, 2), np.float32)])
    for f in (lambda r: jnp.fft.fft(r, axis=0), lambda r: jax.scipy.linalg.schur(r @ r.T)):
        with pytest.raises((NotImplementedError, TypeError), match="max_length="):
            jrg.vmap(f)(x)
    assert both_ways(lambda r: jnp.fft.fft(r, axis=0).real, x, max_length=3)[0] == [[1, 1], [1, -1]]


def test_rotary_embeddings_run_for_each_length():
    rotary = pytest.importorskip("equinox", exc_type=ImportError).nn.RotaryPositionalEmbedding(2)
    rows = [np.full((n, 2), n, np.float32) for n in (3, 1, 0, *[2] * 20)]
    for got, row in zip(both_ways(rotary, jrg.asarray(rows), max_length=3, fill_value=0), rows, strict=True):
        assert_close(np.reshape(got, row.shape), rotary(jnp.asarray(row)) if len(row) else row)
    with pytest.raises(ValueError, match="max_length is 2"):
        jrg.vmap(rotary, max_length=2)(jrg.asarray(rows))
    with pytest.raises(ValueError, match=r"row 1, which has 1 items.*min_length="):
        jrg.vmap(lambda r: r[len(r) - 2] / (len(r) - 1) * (1 / (len(r) - 1)), max_length=3)(jrg.asarray(rows[:2]))
    with pytest.raises(TypeError, match="at most 512"):
        jax.jit(jrg.vmap(rotary, max_length=10**6))(jrg.asarray(rows))


def test_rows_of_rows():
    x = jrg.asarray(PAPERS, capacity=(7, 9))
    assert both_ways(jrg.vmap(jnp.sum), x) == [[3, 6], [], [3, 0, 8]]
    assert both_ways(lambda paper: jrg.vmap(lambda s: s[-1], fill_value=0)(paper).sum(), x) == [8, 0, 12]
    assert both_ways(jrg.vmap(lambda s: s[s > 2]), x) == [[[], [6]], [], [[3], [], [4, 9]]]
    assert both_ways(lambda paper: (2 * paper[:, 1:] - paper.lengths[:, None]).max(axis=1, initial=0), x) == [
        [2, 0],
        [],
        [0, 0, 15],
    ]
    assert both_ways(jrg.vmap(jrg.vmap(jnp.sum)), jrg.unflatten(x, [1, 2])) == [[[3, 6]], [[], [3, 0, 8]]]
    assert both_ways(lambda paper: paper, x, min_length=3, fill_value=0) == [[], [], PAPERS[2]]
    with pytest.raises(TypeError, match=r"row of rows at .*test_more_of_jnp.py.*call jragged.vmap on it"):
        jrg.vmap(jnp.sin)(x)


def test_inner_rows_use_what_their_outer_row_has_computed():
    def shares(scale, record):
        total = jrg.vmap(jnp.sum)(record["words"]).sum() * scale
        if record["weight"].size == 3:  # Its empty inner row is then never indexed.
            return -record["weight"]
        return jrg.vmap(lambda words, weight: words[0] * weight / total)(record["words"], record["weight"])

    def mapped(scale, words):
        x = jrg.zip({"words": words, "weight": jrg.asarray([[9.0, 18.0], [], [1.0, 2.0, 3.0]])})
        return jrg.vmap(shares, (None, 0))(scale, x)

    assert mapped(1.0, jrg.asarray(PAPERS)).tolist() == [[1, 12], [], [-1, -2, -3]]
    assert_close(quick_jit(jax.grad(lambda *args: mapped(*args).sum()))(1.0, jrg.asarray(PAPERS)), -13)
