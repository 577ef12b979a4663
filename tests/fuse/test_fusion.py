"""Fused programs keep the rules."""

import logging
import os
import subprocess
import sys

import fuse_grammar
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_grammar import count_loops, fusing
from jax import lax

import jragged as jrg
from jragged._fuse import fusion
from jragged._kernels.native import library

pytestmark = pytest.mark.newest_jax


def ragged(lengths, *item, spare=5, seed=0):
    values = np.random.default_rng(seed).normal(size=(sum(lengths) + spare, *item)).astype(np.float32)
    values[sum(lengths) :] = np.nan
    return jrg.from_lengths(values, np.asarray(lengths))


def rows_of(x):
    return np.split(np.asarray(x.values, np.float64), np.asarray(x.offsets)[1:])[:-1]


def loops(function, *args):
    return count_loops(jax.jit(lambda *xs: function(*xs)).lower(*args))


def assert_as_unfused(function, *args, count=None, tolerance=1e-3):
    found = []
    for is_on in (False, True):
        with fusing(is_on):
            lowered = jax.jit(lambda *xs: function(*xs)).lower(*args)
        found.append(jax.tree.leaves(lowered.compile()(*args)))
    assert count_loops(lowered) == count or (count is None and count_loops(lowered))
    for want, got in zip(*found, strict=True):
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance / 10)


X = ragged(np.random.default_rng(0).integers(0, 300, 40))


def spread(row):
    return abs(row - row.mean()).sum()


def spread_by_ops(x):
    return abs(x - x.mean(1, keepdims=True, fill_value=0)).sum(1)


def smoothed(row, rate=0.9):
    return lax.scan(lambda level, x: (rate * level + jnp.tanh(x),) * 2, jnp.zeros((), row.dtype), row)[1]


@pytest.mark.parametrize("seed", range(14))
def test_generated_programs(seed):
    assert fuse_grammar.compare(seed) > 0


def kalman(row):
    move, noise = np.float32([[1, 1], [0, 1]]), np.float32(0.1) * np.eye(2, dtype=np.float32)

    def step(state, reading):
        mean, covariance = move @ state[0], move @ state[1] @ move.T + noise
        gain = covariance[:, 0] / (covariance[0, 0] + 1)
        return (mean + gain * (reading - mean[0]), covariance - jnp.outer(gain, covariance[0])), mean[0]

    return lax.scan(step, (jnp.zeros(2, row.dtype), jnp.eye(2, dtype=row.dtype)), row)[1]


JOBS = {
    "statistics": lambda r: (r - r.mean()) / jnp.sqrt(r.var() + 1),
    "differences": lambda r: jnp.sqrt(jnp.diff(r) ** 2 + 1).sum() + jnp.diff(r.cumsum(), 2).sum(),
    "ends": lambda r: (jnp.diff(r, prepend=0.0) * jnp.append(r, 1.0)[1:]).sum(),
    "softmax": lambda r: (jax.nn.softmax(r) * r).sum(),
    "own derivative": lambda r: jax.nn.relu(r - r.mean()).sum(),
    "recurrence": lambda r: smoothed(r) * r,
    "matrices": kalman,
    "one item": lambda r: (lambda own: ((own - own[0]) ** 2).sum() + (own * own).cumsum()[-1])(jnp.append(r, 1.0)),
    "rolled and reversed": lambda r: (r * jnp.roll(r, 1) - r[::-1] * r).sum(),
    "rolled further": lambda r: (jnp.roll(r * r, -1) * jnp.roll(r, 7) * r).sum(),
    "accumulated": lambda r: (jnp.logaddexp.accumulate(r) - r).sum(),
    "running logsumexp": lambda r: (lax.cumlogsumexp(r) * lax.cumlogsumexp(-r, reverse=True)).sum() / 99,
    "a few rounds": lambda r: lax.fori_loop(0, 3, lambda _, m: jnp.tanh(r - m).sum() / 99, 0.0),
    "moving sum": lambda r: (lax.reduce_window(r * r, 0.0, lax.add, (3,), (1,), "SAME") * r).sum(),
    "bins": lambda r: jnp.bincount((r * 2).astype(int) + 2, r * r, length=5) @ jnp.arange(5.0),
    "filtered": lambda r: jnp.log(r[r > 0]).sum() + r[r < 0].cumsum().min(initial=0),
    "softmax over pairs": lambda r: (jax.nn.softmax(r[:, None] * r[None]) * r[None]).sum(1),
    "pairs": lambda r: jnp.exp(-((r[:, None] - r[None]) ** 2)).sum(1) / 99,
}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_is_one_loop_and_so_is_its_gradient(name):
    mapped = jrg.vmap(JOBS[name])

    def pulled(x):
        result, pull = jax.vjp(lambda values: jax.tree.leaves(mapped(x.with_values(values)))[-1], x.values)
        return pull(jnp.cos(jnp.arange(len(result), dtype=float)))

    assert_as_unfused(mapped, X, count=1)
    assert_as_unfused(pulled, X, count=1)


def test_a_search_in_a_small_table_is_fused():
    def job(row):
        table = jnp.array([-jnp.inf, -1, -0.0, 0.5, 0.5, 2, jnp.nan])
        odd = jnp.where(row > 2, jnp.nan, jnp.round(2 * row) / 2)
        found = [jnp.searchsorted(table, odd, side).sum() for side in ("left", "right")]
        return found, jnp.interp(row, table[1:4], jnp.array([3.0, 1, 4])).sum()

    assert "while" not in jax.jit(jrg.vmap(job)).lower(X).as_text()
    assert_as_unfused(jrg.vmap(job), X, count=1)


def test_the_body_of_a_long_loop_is_fused():
    mapped = jrg.vmap(lambda r: lax.fori_loop(0, 40, lambda _, m: jnp.tanh(r - m).sum() / 999, 0.0))
    assert_as_unfused(mapped, X, count=1)
    assert_as_unfused(jax.grad(lambda values, x: mapped(x.with_values(values)).sum()), X.values, X)


def test_a_filter_that_is_only_reduced_moves_no_item_and_its_gradient_sees_no_other():
    def by_ops(x):
        kept = jrg.sqrt(x[x > 0])
        return kept.std(1, fill_value=0) + kept.sum(1) * kept.lengths

    def in_a_row(row):
        kept = jnp.sqrt(row[row > 0])
        return ((kept - kept.sum() / 99) ** 2).sum() * kept.size

    for job in (jrg.fuse(by_ops), jrg.vmap(in_a_row)):
        gradient = jax.grad(lambda values, x, job=job: job(x.with_values(values)).sum())
        assert 'kernel = "compress"' not in jax.jit(job).lower(X).as_text()
        assert np.isfinite(jax.jit(gradient)(X.values, X)).all()
        assert_as_unfused(job, X)
        assert_as_unfused(gradient, X.values, X)


def test_a_filter_whose_items_are_needed_side_by_side_stays():
    # XLA merges the two filters of the first, and its sum reads their items. That leaves nothing for a loop to save.
    jobs = (lambda r: (r[r > 0] * 2, r[r > 0].sum()), lambda r: jnp.diff(r[r > 0]).max(initial=0))
    for job, count in zip(jobs, (0, 1), strict=True):
        assert jax.jit(jrg.vmap(job)).lower(X).compile().as_text().count('kernel = "compress"') == 1
        assert_as_unfused(jrg.vmap(job), X, count=count)


def test_checks_on_filtered_rows_survive():
    with pytest.raises(Exception, match="position 0 of row 0"):
        jax.jit(jrg.vmap(lambda r: r[r > 9].sum() / r[r > 9][0]))(X).block_until_ready()
    with pytest.raises(Exception, match="capacity"):
        jax.jit(jrg.fuse(lambda x: x[x > 0].with_capacity(9).sum(1)))(X).block_until_ready()


@pytest.mark.parametrize("item", [(), (3,), (40,)], ids=str)
def test_reads_at_a_position_of_each_rows_own(item):
    def job(row, at):
        squares = row * row
        return (squares[::-1] * row).sum(0) + squares[at] * row[-1], jnp.roll(squares, at, 0) + row

    lengths = np.random.default_rng(0).integers(1, 99, 40)
    x, at = ragged(lengths, *item, spare=0), (lengths * 2 // 3).astype(np.int32)
    assert_as_unfused(jrg.vmap(job), x, at)
    assert_as_unfused(jax.grad(lambda v, x: jnp.sin(jrg.vmap(job)(x.with_values(v), at)[0] / 99).sum()), x.values, x)


def test_columns_of_narrow_items_are_read_in_the_loop():
    def job(points):
        centred = points - points.mean(0)[None]
        return (centred[:, 0] * centred[..., -1]).sum() + centred[1:, ::2].max() + points[points[:, 1] > 0, 2].sum()

    assert_as_unfused(jrg.vmap(job), ragged(np.random.default_rng(0).integers(3, 300, 40), 3), count=1)


def test_a_recurrence_may_look_items_up():
    def viterbi(row):
        moves, emissions = np.float32([[0, -1, -3], [-2, 0, -1], [-1, -4, 0]]), jnp.arange(6.0).reshape(3, 2) % 4

        def step(scores, symbol):
            return (scores[:, None] + moves).max(0) + emissions[:, symbol], (scores[:, None] + moves).argmax(0)

        return lax.scan(step, jnp.zeros(3), (row > 0) * 1)

    assert_as_unfused(jrg.vmap(viterbi), X, count=1)


def test_small_windows_and_products_of_narrow_items():
    def job(points):
        centred = points - points.mean(0)[None]
        return centred.T @ centred, jnp.convolve(points[:, 0], jnp.float32([1, 2, -1]), "same").sum()

    x = ragged(np.random.default_rng(0).integers(3, 300, 40), 3)
    assert_as_unfused(jrg.vmap(job), x)
    assert_as_unfused(
        jax.grad(lambda v, x: sum(jnp.sin(y / 99).sum() for y in jrg.vmap(job)(x.with_values(v)))), x.values, x
    )


def test_ops_on_two_arrays_are_one_loop_that_still_checks_their_rows():
    @jrg.fuse
    def covariance(x, y):
        return ((x - x.mean(1, keepdims=True)) * (y - y.mean(1, keepdims=True))).sum(1)

    assert_as_unfused(covariance, X, X * 2, count=1)
    other = X.with_values(X.values)[::-1].with_capacity(X.capacity)
    with pytest.raises(Exception, match="different row lengths"):
        jax.jit(covariance)(X, other).block_until_ready()
    assert "different row lengths" in jax.jit(jrg.checked(covariance))(X, other)[0].get()


def test_differences_of_two_arguments_are_one_loop_that_still_checks_their_rows():
    @jrg.fuse
    def path_length(x, y):
        return jrg.sqrt(jrg.diff(x) ** 2 + jrg.diff(y) ** 2).sum(1) + (x[:, 2:] * y[:, :-2]).sum(1)

    assert_as_unfused(path_length, X, X * X, count=1)
    assert_as_unfused(jax.grad(lambda v, x, y: path_length(x.with_values(v), y).sum()), X.values, X, X * X, count=1)
    # These rows differ, but their differences do not.
    assert_as_unfused(path_length, ragged([0, 4, 1, 3]), ragged([1, 4, 0, 3], seed=1), count=1)
    with pytest.raises(Exception, match="different row lengths"):
        jax.jit(path_length)(X, X[::-1].with_capacity(X.capacity)).block_until_ready()


def test_centering_and_scaling_write_the_values_once():
    x = jrg.from_lengths(jnp.ones(fusion._LONGEST_ALONG), np.full(16, 1000))
    standardise = jax.jit(jrg.fuse(lambda x: (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)))
    assert standardise.lower(x).compile().memory_analysis().temp_size_in_bytes < 1000


def test_checks_of_vmap_survive():
    mapped = jrg.vmap(spread, max_length=200)
    with pytest.raises(ValueError, match="max_length is 200"):
        mapped(X)
    assert loops(mapped, X) == 1 and "max_length is 200" in jax.jit(jrg.checked(mapped))(X)[0].get()
    with pytest.raises(IndexError, match="position 250"):
        jrg.vmap(lambda row: spread(row - row[250]))(X)


def test_damaged_offsets_raise():
    def damaged(x):
        return jrg.vmap(spread)(jax.tree.map(lambda a: a.at[7].set(0) if a.dtype == jnp.int32 else a, x))

    with pytest.raises(Exception, match="offsets"):
        jax.jit(damaged)(X).block_until_ready()


@pytest.mark.parametrize(
    ("item", "then"),
    [((), jnp.cumsum), ((), jax.nn.softmax), ((40,), jnp.cumsum)],
    ids=["rows", "positions", "columns"],
)
def test_whatever_is_in_the_lanes_a_row_depends_on_no_other_nor_on_the_threads(item, then):
    x = ragged(np.random.default_rng(0).integers(0, 300, 2000 // (1 + 9 * len(item))), *item)
    mapped = jax.jit(jrg.vmap(lambda r: then(r - r.mean(0, keepdims=True), 0)))
    assert loops(mapped, x) == 1
    try:
        found = set()
        for threads in (1, 2, 7):
            library.load().jragged_set_threads(threads)
            found.add(np.asarray(mapped(x).values).tobytes())
        assert len(found) == 1
    finally:
        library.load().jragged_set_threads(0)
    shuffled = x.at[:3].set(np.nan)[::-1]
    assert mapped(shuffled)[::-1][3:].tolist() == mapped(x)[3:].tolist()


def test_spare_slots_hold_what_they_would_unfused():
    @jrg.fuse
    def buffers(x):
        a = (x - x.mean(1, keepdims=True, fill_value=0)).values * 2
        b = x.with_values(a) * jrg.cumsum(x.with_values(a * a), 1) - x.with_values(a).max(1, keepdims=True)
        return b.values + 7

    assert_as_unfused(buffers, X, count=1)


def test_sums_are_taken_in_blocks():
    x = jrg.from_lengths(np.full(32_000, 0.1, np.float32), [16_000] * 2)
    mapped = jrg.vmap(lambda r: ((r * r).sum(), (r * r).cumsum()[-1]))
    assert loops(mapped, x) == 1
    np.testing.assert_allclose(mapped(x), 160, rtol=3e-6)


def test_a_huge_row_runs_by_the_definition():
    for job, limit in ((spread, fusion._LONGEST_ALONG), (lambda row: spread(row.cumsum()), fusion.LONGEST)):
        for x in (ragged([limit + 1, 3]), ragged([limit, 4])):
            np.testing.assert_allclose(jrg.vmap(job)(x), [*map(job, rows_of(x))], rtol=1e-4)


@pytest.mark.parametrize("item", [(), (3,)], ids=str)
def test_long_rows_among_short_ones_have_their_positions_in_the_lanes(item):
    def job(row, shift):
        whole = jnp.where(row > 3.5, jnp.nan, jnp.round(row - shift))
        steps = jnp.pad(jnp.diff(row - row.mean(0)[None], axis=0), [(20, 1)] + [(0, 0)] * len(item))
        extremes = whole.argmax(0), whole.argmin(0), whole.max(0), (whole > 2).any(0), (whole > 0).sum(0)
        return steps * row.std(0)[None], row > row.mean(0)[None], extremes

    lengths = np.random.default_rng(0).permutation([*range(1, 150), 2049, 5000])
    x, shift = ragged(lengths, *item, spare=0), np.linspace(0, 1, len(lengths), dtype=np.float32)
    assert "forms = 2" in jax.jit(jrg.vmap(job)).lower(x, shift).as_text()
    assert_as_unfused(jrg.vmap(job), x, shift, count=1)


def test_the_gradient_of_a_running_maximum_is_fused():
    job = jrg.fuse(lambda x: (jrg.cummax(jrg.round(x.cumsum(1)) + x / 9, 1) * x).sum(1))
    assert_as_unfused(jax.grad(lambda values, x: job(x.with_values(values)).sum()), X.values, X, count=1)


def test_slices_and_differences_that_are_written_with_ops():
    @jrg.fuse
    def job(x):
        return (jrg.diff(x * x, n=2) * x[:, 2:] * jrg.exp(x)[:, 1:-1]).sum(1), jrg.diff(x > 0).sum(1)

    assert_as_unfused(job, X, count=1)
    assert_as_unfused(jax.grad(lambda values, x: job(x.with_values(values))[0].sum()), X.values, X, count=1)


def test_the_gradient_of_a_recurrence_runs_by_its_definition_too(monkeypatch):
    monkeypatch.setattr(fusion, "_LONGEST_SEQUENTIAL", 8)
    mapped = jrg.vmap(lambda rate, row: smoothed(row, rate).sum(), (None, 0))
    gradient = jax.grad(lambda rate, values, x: mapped(rate, x.with_values(values)).sum(), (0, 1))
    x = ragged([9, 0, 3])
    assert_as_unfused(gradient, np.float32(0.6), x.values, x)


def test_combinations_are_never_written_out():
    @jrg.fuse
    def gaps(x):
        a, b = jrg.combinations(jrg.zip({"v": jrg.sin(x), "up": x > 0}), 2, capacity=3000)
        found = jrg.where(a["up"], a["v"] - b["v"], b["v"])
        return found - found.mean(1, keepdims=True, fill_value=0), abs(found).argmin(1)

    x = ragged([5, 0, 16, 17, 1, 18, 2, 33, 50])
    assert_as_unfused(gaps, x, count=1)
    assert_as_unfused(jax.grad(lambda values, x: (gaps(x.with_values(values))[0] ** 2).sum()), x.values, x)


def test_offsets_that_a_fusion_has_computed():
    @jrg.fuse
    def regrouped(x):
        starts = (x * 0 + 1).sum(1).astype(jnp.int32) * jnp.arange(4)
        return spread_by_ops(jrg.from_offsets(x.values, starts))

    assert_as_unfused(regrouped, ragged([2, 2, 2, 2]), count=2)


def test_nnx_state_is_updated():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    counter = nnx.Dict(calls=nnx.Variable(jnp.int32(0)))

    @nnx.jit
    @jrg.fuse
    def step(counter, x):
        counter.calls[...] += 1
        return spread_by_ops(x)

    np.testing.assert_allclose(step(counter, X), spread_by_ops(X), rtol=1e-5)
    assert counter.calls[...] == 1


def test_transformations():
    def total(rate, x):
        return jrg.vmap(lambda row: spread(smoothed(row, rate)) ** 2)(x).sum() / 1e5

    x, rate = ragged([5, 0, 9, 1]), np.float32(0.5)
    assert_as_unfused(lambda rate, x: jax.jvp(lambda rate: 1e5 * total(rate, x), [rate], [rate]), rate, x)
    assert_as_unfused(jax.grad(jax.grad(lambda *xs: 1e5 * total(*xs))), rate, x)
    assert_as_unfused(jrg.fuse(jax.grad(lambda rate, x: spread_by_ops(x * rate + x * x).sum())), rate, x, count=1)
    assert_as_unfused(jrg.vmap(spread), jrg.stack([X, X[::-1]]), count=1)
    assert_as_unfused(jax.vmap(jrg.fuse(lambda rate, x: spread_by_ops(x * rate)), (0, None)), np.float32([1, 2]), X)
    assert_as_unfused(
        lambda x: lax.fori_loop(0, 2, lambda _, s: jax.checkpoint(jrg.vmap(spread))(x) + s, jnp.zeros(4)), x
    )

    def transposed(x):
        linear = jax.linear_transpose(
            lambda v: jrg.vmap(lambda r: (r - r.sum()).cumsum())(x.with_values(v)).values, x.values
        )
        return linear(jnp.ones(x.capacity))

    assert_as_unfused(transposed, x)


def test_eager_calls():
    want = [spread(row) if len(row) else 0 for row in rows_of(X)]
    np.testing.assert_allclose(jrg.fuse(spread_by_ops)(X), want, rtol=1e-5)
    np.testing.assert_allclose(jrg.vmap(spread)(X), want, rtol=1e-5)
    fused, plain = (jax.grad(lambda v, f=f: f(X.with_values(v)).sum()) for f in (jrg.vmap(spread), spread_by_ops))
    np.testing.assert_allclose(fused(X.values), plain(X.values), atol=1e-5)
    with pytest.raises(TypeError, match="must be a function"):
        jrg.fuse(X)


def test_complex_numbers_run_unfused():
    dtype = np.complex64
    x = jrg.from_lengths(np.ones(X.capacity), X.lengths).astype(dtype)
    assert_as_unfused(jrg.vmap(lambda r: abs(r * r - r.sum(dtype=dtype)).max(initial=0)), x, count=0)


def test_nothing_changes_without_loops():
    for function in (jrg.vmap(spread), jrg.vmap(smoothed), jrg.fuse(spread_by_ops)):
        assert loops(function, X) == 1
        with jrg.options(kernels="xla"):
            assert "fused" not in str(jax.make_jaxpr(function)(X))
        with fusing(False):
            assert loops(function, X) == 0
        for platform in ("cuda", "tpu"):
            assert not count_loops(jax.jit(function).trace(X).lower(lowering_platforms=(platform,)))


def test_explain_names_what_is_fused_and_what_ends_it(caplog):
    with caplog.at_level(logging.WARNING, "jragged"), jrg.options(explain=True):
        jrg.vmap(lambda r: spread(jnp.sort((r - r.mean()) / r.std())))(X)
    assert caplog.text.count("is fused into one loop") == 2
    assert "ends at sort" in caplog.text


SCRIPT = """
import sys, jax, jax.numpy as jnp, jragged as jrg
assert "llvmlite" not in sys.modules
if sys.argv[1:]:
    sys.modules["llvmlite"] = None
jax.monitoring.register_event_listener(lambda event, **_: event.endswith("cache_hits") and print("hit"))
x = jrg.from_lengths(jax.device_put(jnp.arange(6000.0) % 7), [3] * 2000)
print("start")
lowered = jax.jit(jrg.vmap(lambda r: (jnp.exp(r) - r.mean()).cumsum().max())).lower(x)
print('kernel = "fused"' in lowered.as_text(), round(lowered.compile()(x).tolist()[0], 2))
"""


@pytest.mark.thorough
def test_the_persistent_cache_the_instruction_sets_and_no_llvmlite(tmp_path):
    def run(*arguments, **variables):
        variables |= {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        command = [sys.executable, "-c", SCRIPT, *arguments]
        return subprocess.check_output(command, env=os.environ | variables, text=True).partition("start")[2].split()

    assert run() == ["True", "8.11"]
    assert run(JRAGGED_ISA="baseline") == ["hit", "True", "8.11"]
    assert run("without") == ["False", "8.11"]


def decayed(x, rate=0.9, reverse=False):
    def combine(a, b):
        return a[0] * b[0], a[1] * b[0] + b[1] + 0 * rate

    return jrg.associative_scan(combine, (rate * jrg.tanh(x), x), 1, reverse=reverse)[1]


BY_OPS = {
    "associative scan": lambda x, rate: decayed(x, rate).sum(1),
    "associative scan backwards": lambda x, rate: (decayed(x, rate, reverse=True) * x).sum(1),
    "roll": lambda x, rate: (jrg.roll(x, -1, 1) * x + rate * jrg.roll(x, 5, 1) * x).sum(1),
    "roll back": lambda x, rate: (jrg.roll(rate * x * x, 1, 1) * jrg.roll(x, -2 * jnp.arange(x.nrows), 1)).sum(1),
    "trapezoid": lambda x, rate: jrg.trapezoid(rate * x, x * x, axis=1),
}


@pytest.mark.parametrize("name", BY_OPS)
def test_these_ops_are_one_loop_with_the_values_and_gradients_that_they_have_alone(name):
    def both(job):
        def loss(values, rate):
            return job(X.with_values(values), rate) @ jnp.cos(jnp.arange(X.nrows, dtype=float))

        return jax.jit(jax.value_and_grad(loss, (0, 1)))(X.values, 0.9)

    assert [loops(job, X, 0.9) for job in (BY_OPS[name], jrg.fuse(BY_OPS[name]))] == [0, 1]
    for got, want in zip(*(jax.tree.leaves(both(job)) for job in (jrg.fuse(BY_OPS[name]), BY_OPS[name])), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4)


def test_an_associative_scan_keeps_its_digits_on_a_long_row():
    x = jrg.from_lengths(np.full(300_003, 0.1, np.float32), [3, 300_000])
    got = jax.jit(jrg.fuse(lambda x: jrg.associative_scan(jnp.add, x, 1)))(x)
    np.testing.assert_allclose(got.values[np.array([2, -1])], [0.3, 30_000], rtol=1e-5)


def test_scalars_beside_wide_items_get_a_loop_of_their_own():
    def job(x, wide):
        return spread_by_ops(x), spread_by_ops(wide)

    wide = X.with_values(X.values[:, None] * jnp.arange(20.0)[None])
    assert_as_unfused(jrg.fuse(lambda x, values: job(x, x.with_values(values))), X, wide.values, count=2)
