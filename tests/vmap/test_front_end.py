"""What `f` means follows from its jaxpr: not from where it is installed, what it catches, or what ran before it."""

import importlib.util
import pickle
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import stats
from row_oracle import assert_close, quick_jit

import jragged as jrg
from jragged._core.jax_internals import tracing as jax_tracing

pytestmark = pytest.mark.both_jax

ROWS = [[1.0, 2.0, 6.0], [3.0], [4.0, 5.0]]
X = jrg.asarray(ROWS)
WITH_AN_EMPTY_ROW = jrg.asarray([[1.0, 2.0], [], [4.0]])


def installed(tmp_path, source):
    path = tmp_path / "site-packages" / "model.py"
    path.parent.mkdir()
    path.write_text(source)
    spec = importlib.util.spec_from_file_location("model", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_an_installed_function_is_treated_as_any_other(tmp_path):
    f = installed(tmp_path, "def f(r):\n    return r.sum() * {1: 0.0, 2: 0.5}.get(r.shape[0], 1.0)\n").f
    with pytest.raises(TypeError, match=r"set or a dict at .*model.py:2.*max_length="):
        jrg.vmap(f)(X)
    assert jrg.vmap(f, max_length=3)(X).tolist() == [9, 0, 4.5]
    with pytest.raises(TypeError, match=r"map_flat: f looks the number of items up in a set or a dict"):
        jrg.map_flat(f, X)


def catching(r):
    try:
        return 1.0 if r.shape[0] == 1 else 2.0
    except:  # noqa: E722
        return 3.0


@pytest.mark.parametrize("f", [catching, jax.jit(catching)], ids=["plain", "jit"])
def test_a_question_cannot_be_caught(f):
    assert jrg.vmap(f)(X).tolist() == jrg.vmap(f)(X).tolist() == [2, 1, 2]


def test_a_map_over_inner_rows_cannot_be_caught():
    def f(paper):
        try:
            return jrg.vmap(jnp.sum)(paper).sum()
        except BaseException:
            return -1.0

    assert jrg.vmap(f)(jrg.asarray([ROWS, []])).tolist() == [21, 0]


def test_equal_lengths_are_noticed_without_a_question():
    def can_stack(a, b):
        try:
            return jnp.stack([a, b]).ndim == 2
        except (TypeError, ValueError):
            return False

    for f in (can_stack, lambda a, b: jax.typeof(a) == jax.typeof(b)):
        assert quick_jit(jrg.vmap(f))(X, X[::-1]).tolist() == [False, True, False]


def test_the_shortcuts_of_jax_change_no_result(monkeypatch):
    def f(r):
        return jnp.roll(r, 1) - r.max() + jnp.broadcast_to(r.argmin(), r.shape)

    expected = jrg.vmap(f)(WITH_AN_EMPTY_ROW).tolist()
    monkeypatch.setattr(jax_tracing, "_SHORTCUTS", frozenset())
    assert jrg.vmap(f, min_length=0, max_length=7)(WITH_AN_EMPTY_ROW).tolist() == expected


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["plain", "jit", "remat"])
def test_an_index_raises_and_a_dynamic_slice_clamps_in_either_order(wrap):
    for _ in range(2):
        clamped = jrg.vmap(wrap(lambda r, i: lax.dynamic_slice(r, (i,), (1,))[0]), (0, None))
        assert clamped(X, jnp.int32(2)).tolist() == [6, 3, 5]
        with pytest.raises(IndexError, match="position 2 of row 1"):
            jrg.vmap(wrap(lambda r, i: r[i]), (0, None))(X, jnp.int32(2))


def test_a_length_indexes_any_array():
    table = jnp.arange(4.0)

    def f(r):
        last = r.shape[0] - 1
        return (
            table[last],
            jax.jit(lambda r: r.at[r.shape[0] - 1].add(1)[r.shape[0] - 1])(r),
            table[:1][r[:1] > 2].sum(),
        )

    assert [column.tolist() for column in jrg.vmap(f, min_length=1)(X)] == [[2, 0, 1], [7, 4, 6], [0, 0, 0]]
    assert jrg.map_flat(lambda v: v[v.shape[0] - 1] + jnp.cumsum(table)[v.shape[0] % 4], X) == 8


def test_filters_cost_one_trace():
    traces = []

    def f(r):
        traces.append(r.shape)
        kept = r[r > 1]
        return sum(kept[kept > k / 10].max() for k in range(50)), jnp.diff(kept[kept < 6])

    jax.eval_shape(jrg.vmap(f), X)
    assert len(traces) == 1


@pytest.mark.parametrize("capacity", [6, 4096])
def test_a_filter_beside_a_question(capacity):
    def f(r):
        kept = r[r > 2]
        return kept.sum() / max(r.shape[0], 1), r[r > r[:1]], kept[-1] if kept.size > 1 else 0.0, kept[kept < 5].size

    found = quick_jit(jrg.vmap(f))(X.with_capacity(capacity))
    assert [column.tolist() for column in found] == [[2, 3, 4.5], [[2, 6], [], [5]], [0, 0, 5], [0, 1, 1]]


def test_a_length_that_no_row_has_does_not_set_the_dtype():
    mapped = jrg.vmap(lambda r: stats.mode(r).mode, max_length=3)
    for call in (mapped, quick_jit(mapped)):
        assert call(jrg.asarray([[20000001, 20000001, 3], [5]])).tolist() == [20000001, 5]
    with pytest.raises(ValueError, match=r"row 1 f returns a float32 that does not fit the int32.*fill_value="):
        mapped(jrg.asarray([[1], []]))
    with pytest.raises(ValueError, match="int32 that does not fit the float32"):
        jrg.vmap(lambda r: r.sum() if r.size else 0.5)(jrg.asarray([[20000001], []]))


def test_a_matrix_is_not_taken_for_a_batch():
    def f(r):
        return jnp.linalg.cholesky(jnp.outer(r, r) + jnp.eye(r.shape[0]))

    for found, row in zip(jrg.vmap(f)(X).tolist(), ROWS, strict=True):
        assert_close(found, np.linalg.cholesky(np.outer(row, row) + np.eye(len(row))))


def test_scalars_from_a_trace_for_each_length():
    def f(r):
        return r.sum() / len(r), jnp.linalg.slogdet(jnp.outer(r, r) + jnp.eye(len(r)))[1], abs(jnp.fft.fft(r)).max()

    assert_close(jrg.vmap(f, max_length=9)(X), np.transpose([f(np.float32(row)) for row in ROWS]))


def test_only_the_short_rows_are_traced_for_each_length():
    def f(r):
        return r[::-1] if r.shape[0] > 2 else jnp.stack([10 * r[i] for i in range(r.shape[0])])

    mapped = jrg.vmap(f, fill_value=0)
    assert mapped(X).tolist() == quick_jit(mapped)(X).tolist() == [[6, 2, 1], [30], [40, 50]]


def test_each_argument_may_have_its_own_min_length():
    def f(a, b):
        return a[1] + b.sum()

    assert jrg.vmap(f, min_length=(2, None), fill_value=-1)(X, WITH_AN_EMPTY_ROW[::-1]).tolist() == [6, -1, 8]
    assert jrg.vmap(f, min_length=(2, 0))(X[::2], WITH_AN_EMPTY_ROW[:2]).tolist() == [5, 5]
    with pytest.raises(ValueError, match="min_length has 1 entries, but there are 2"):
        jrg.vmap(f, min_length=(2,))(X, X)


def test_equinox_can_raise_from_a_row():
    eqx = pytest.importorskip("equinox", exc_type=ImportError)
    mapped = jrg.vmap(lambda r: eqx.error_if(r, (r < 0) | (r.mean() != r.mean()), "a bad row"), fill_value=0)
    assert mapped(WITH_AN_EMPTY_ROW.with_capacity(5)).tolist() == WITH_AN_EMPTY_ROW.tolist()
    with pytest.raises(Exception, match="a bad row"):
        mapped(-X).tolist()


@pytest.mark.parametrize("filters", [False, True])
def test_a_row_whose_results_are_empty_gives_no_gradient(filters):
    def loss(w, scales, x):
        def f(r, scale):
            r = r[r > 0] if filters else r
            return (r - jnp.tanh(w * scale * r.mean())) ** 2

        return jrg.vmap(f)(x, scales).sum()

    x = jrg.asarray([[1.0, 2.0], [-1.0] * filters, [4.0]])
    by_w, by_scales = quick_jit(jax.grad(loss, (0, 1)))(0.1, jnp.ones(3), x)
    assert_close(by_w, jax.grad(loss)(0.1, jnp.ones(2), x[::2]))
    assert by_scales[1] == 0


ON_ELEMENTS = {
    "jit": lambda f, x: jrg.map_elements(jax.jit(f), x),
    "remat": lambda f, x: jrg.map_elements(jax.checkpoint(f), x),
    "scan": lambda f, x: jrg.map_elements(lambda a: lax.scan(lambda a, _: (f(a), None), a, length=1)[0], x),
    "associative_scan": lambda f, x: jrg.associative_scan(lambda a, b: f(b), x, axis=1),
}


@pytest.mark.parametrize("name", ON_ELEMENTS)
def test_an_empty_shard_gives_no_gradient(cpus, name):
    def loss(w, x):
        return ON_ELEMENTS[name](lambda a: w * jnp.log(a - 1.5), x).sum()

    def on_each_device(w, stack):
        return lax.psum(jax.vmap(loss, (None, 0))(w, stack).sum(), "d")

    stack = jrg.stack([jrg.asarray(rows, dtype="float32", capacity=2) for rows in ([[2.5, 3.5]], [[]])])
    sharded = jax.shard_map(
        on_each_device, mesh=jax.sharding.Mesh(cpus[:2], "d"), in_specs=(jax.P(), jax.P("d")), out_specs=jax.P()
    )
    assert_close(jax.jit(jax.grad(sharded))(1.0, stack), np.log(2))


# Overrides.


def test_nothing_is_overridden_unless_a_trace_has_failed_in_it():
    original, seen = jnp.interp, []

    def f(r, interpolates):
        seen.append(jnp.interp is original)
        return jnp.interp(2.0, r, r) if interpolates else r[r > 1][0]

    jrg.vmap(f, (0, None))(X, False)
    jrg.vmap(f, (0, None))(X, True)
    assert seen == [True, True, False]
    assert jnp.interp is original


def test_no_one_else_notices_an_override():
    original, names, found = jnp.searchsorted, {"unique": jnp.unique, "jnp": jnp}, []

    def elsewhere():
        found.extend([pickle.dumps(jnp.interp), jnp.searchsorted.lower, jnp.unique(jnp.array([2, 2])).tolist()])

    def f(r):
        kept = jnp.unique(r)
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()
        return kept

    assert jrg.vmap(f)(X).tolist() == ROWS
    assert (pickle.loads(found[0]), found[1], found[2]) == (jnp.interp, original.lower, [2])
    with pytest.raises(TypeError, match=r"bound before the call.*jnp\.unique\(\.\.\.\)"):
        jrg.vmap(eval("lambda r: unique(r)", names))(X)
    assert names["unique"] is jnp.unique


def test_an_interrupt_restores_the_originals():
    def f(r):
        jnp.unique(r)
        raise KeyboardInterrupt

    before = dict(vars(jnp))
    with pytest.raises(KeyboardInterrupt):
        jrg.vmap(f)(X)
    assert all(value is before[name] for name, value in vars(jnp).items())


def test_a_jax_that_has_moved_a_private_name_breaks_only_vmap():
    code = """
import jax, jax._src.nn.functions
del jax._src.nn.functions._get_window_mask
import jragged as jrg
x = jrg.asarray([[1.0, 2.0], []])
assert (x.sum(), jrg.map_elements(abs, x).tolist()) == (3, x.tolist())
try:
    jrg.vmap(abs)(x)
except RuntimeError as error:
    print(error)
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert f"do not work on jax {jax.__version__}" in run.stdout


def test_the_first_use_notices_a_jax_that_differs(monkeypatch):
    from jragged._vmap import self_test

    monkeypatch.setattr(jax_tracing, "takes_general_path", lambda frame: True)
    with pytest.raises(RuntimeError, match="no longer true"):
        self_test()


def test_one_length_that_needs_an_int_runs_beside_an_argument_of_any_length():
    x, other = jrg.asarray([[1.0, 2.0, 4.0, 8.0], [], [3.0]]), jrg.asarray([[1.0], [2.0, 3.0], []])
    assert jrg.vmap(lambda row, _: jnp.diff(row)[::2])(x, other).tolist() == [[1.0, 4.0], [], []]
    weighed = jrg.vmap(lambda row, _: jnp.pad(row, (1, 0)) * jnp.arange(2.0)[: row.size + 1])
    assert weighed(x[1:], other[1:]).tolist() == [[0.0], [0.0, 3.0]]
