"""Arguments, empty and short rows, errors, caching, transformations and devices."""

import gc
import re
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from row_oracle import Case, assert_close, check, quick_jit, ragged

import jragged as jrg
from jragged._array import sharing

ROWS = [[1.0, 2.0, 6.0], [], [4.0, 5.0], [3.0]]


@pytest.fixture(scope="module")
def x():
    return jrg.asarray(ROWS, capacity=8)


def primitives(function, *args):
    return set(re.findall(r"jragged_\w+", str(jax.make_jaxpr(function)(*args))))


def largest_array(function, *args):
    text = jax.jit(function).lower(*args).as_text()
    return max(np.prod([int(n) for n in shape.split("x")[:-1]]) for shape in re.findall(r"tensor<((?:\d+x)+)", text))


def test_in_axes_records_and_keywords(x):
    def f(muon, options, *, shift):
        return {"pt": muon["pt"] * options["gain"] + shift, "n": options["count"](muon["id"])}

    record = jrg.zip({"pt": x, "id": x > 1})
    options = {"gain": np.array([1.0, 1.0, 2.0, 3.0]), "count": jnp.sum}
    out = jrg.vmap(f, (0, {"gain": 0, "count": None}))(record, options, shift=jnp.arange(4.0))
    assert out["pt"].tolist() == [[1, 2, 6], [], [10, 12], [12]]
    assert out["n"].tolist() == [2, 0, 2, 1]


def test_results_share_the_offsets_of_the_argument(x):
    assert sharing.origin(jrg.vmap(jnp.sin)(x).offsets) is sharing.origin(x.offsets)
    assert "jragged_check" not in primitives(lambda x: jrg.vmap(jnp.sin)(x) + x, x)


def test_empty_rows_reduce_as_the_ops_do(x, kernels):
    names = ["sum", "prod", "max", "min", "mean", "var", "median", "argmax", "argmin"]
    out = jrg.vmap(lambda r: [*(getattr(jnp, name)(r) for name in names), jax.nn.logsumexp(r), jnp.diff(r).mean()])(x)
    want = [0, 1, -np.inf, np.inf, np.nan, np.nan, np.nan, -1, -1, -np.inf, np.nan]
    np.testing.assert_array_equal([column[1] for column in out], want)


def everything(w, r):
    attended = jax.nn.softmax(r[:, None] * r[None] * w) @ r
    state = lax.scan(lambda c, a: (c * w + a, None), w, jnp.sort(r)[::-1])[0]
    return attended.sum() + state + (w / r[1:]).sum() + jnp.concatenate([r, r]).sum()


@pytest.mark.parametrize(("lengths", "spare"), [((), 0), ((0, 0), 0), ((0, 0), 2)])
def test_no_items_at_all(lengths, spare):
    x = ragged(lengths, spare=spare)
    value, slope = quick_jit(jax.value_and_grad(lambda w, x: jrg.vmap(everything, (None, 0))(w, x).sum()))(2.0, x)
    assert (value, slope) == (2 * len(lengths), len(lengths))


def test_xla_kernels():
    with jrg.options(kernels="xla"):
        check(Case(lambda p, r: jax.nn.softmax(r @ p["w"] @ r.T) @ r @ (r.T @ r), vanishes=True), eager=False)


def test_rows_are_sealed():
    def total(values):
        out = jrg.vmap(everything, (None, 0))(0.5, jrg.from_lengths(values, np.array([2, 2, 3])))
        return out[0] + out[2]

    run = quick_jit(jax.value_and_grad(total))
    clean, poisoned = run(jnp.arange(1.0, 8.0)), run(jnp.arange(1.0, 8.0).at[2:4].set(jnp.array([jnp.inf, jnp.nan])))
    assert clean[0] == poisoned[0]
    np.testing.assert_array_equal(np.delete(clean[1], [2, 3]), np.delete(poisoned[1], [2, 3]))


@pytest.mark.parametrize(
    ("f", "error", "text"),
    [
        (lambda r: r[-1], IndexError, "position -1 of row 1, where that axis has 0 items"),
        (lambda r: r[r.argmax()], IndexError, "row 1"),
        (lambda r: lax.cond(r.sum() > 0, lambda: r[1], lambda: 0.0), IndexError, "position 1 of row 3"),
        (lambda r: jnp.where(r.sum() > 0, r[1], 0.0), IndexError, "outside row 3"),
        (lambda r: jnp.zeros(r.shape[0] - 1), ValueError, "row 1, which has 0 items"),
    ],
)
def test_rows_shorter_than_f_assumes_raise(x, f, error, text):
    with pytest.raises(error, match=f"{text}.*fill_value="):
        jrg.vmap(f)(x)


def test_checks_hold_under_jit_and_grad(x):
    last = jax.grad(lambda values, x: jrg.vmap(lambda r: r[-1])(x.with_values(values)).sum())
    with pytest.raises(Exception, match="position -1 of row 1"):
        quick_jit(last)(x.values, x).block_until_ready()


def test_length_limits(x):
    with pytest.raises(ValueError, match="row 1 has 0 items, but min_length is 2"):
        jrg.vmap(jnp.sum, min_length=2)(x)
    with pytest.raises(ValueError, match="row 0 has 3 items, but max_length is 2"):
        jrg.vmap(jnp.sum, max_length=2)(x)


def test_lengths_are_checked_even_if_no_result_uses_them(x):
    with pytest.raises(ValueError, match="max_length is 2"):
        jrg.vmap(lambda r: 1.0, max_length=2)(x)
    with pytest.raises(Exception, match="row 0 has 3 items in one and 2 in the other"):
        quick_jit(lambda a, b: jrg.vmap(jnp.add)(a, b).values)(x, x[:, 1:]).block_until_ready()


def test_fill_value_may_follow_the_result(x):
    out = jrg.vmap(lambda r: (r[1], r.argmax(), -r), min_length=2, fill_value=(0.5, -1, 0))(x)
    assert [part.tolist() for part in out] == [[2, 0.5, 5, 0.5], [2, -1, 1, -1], [[-1, -2, -6], [], [-4, -5], []]]
    with pytest.raises(ValueError, match="int32 cannot hold the fill value nan"):
        jrg.vmap(jnp.argmax, fill_value=np.nan)(x)


def test_lengths_must_agree_only_where_f_needs_it(x):
    other = jrg.asarray([[1.0], [1.0, 1.0], [4.0, 5.0], [3.0]])
    out = jrg.vmap(lambda a, b, c: a @ c + b.sum())(x, other, jrg.asarray(ROWS))
    assert out.tolist() == [42, 2, 50, 12]
    with pytest.raises(ValueError, match="row 0 has 3 items in one and 1 in the other"):
        jrg.vmap(jnp.add)(x, other)


def test_two_length_axes_in_a_result_need_max_length_under_jit(x):
    outer = jrg.vmap(lambda r: jnp.outer(r, r))
    assert outer(x).values.capacity == 9 + 4 + 1
    with pytest.raises(TypeError, match="Pass max_length="):
        jax.jit(outer)(x)


@pytest.mark.parametrize(
    ("f", "text"),
    [
        (lambda r: jnp.fft.fft(r), "'fft'"),
        (lambda r: lax.reduce(r, 1.0, lambda a, b: a * b + 1, [0]), "'reduce'"),
        (lambda r: lax.top_k(jnp.ones(9), r.shape[0]), "'top_k'.*depends on the length"),
        (lambda r: jnp.cumsum(r[:, None] * r, 1).sum(), "'cumsum'"),
        (lambda r: (r[:, None, None] * r[:, None] * r).sum(), "'mul'.*three length axes"),
    ],
)
def test_no_rule_names_the_primitive_the_line_and_the_way_out(x, f, text):
    with jax.numpy_rank_promotion("allow"), pytest.raises(NotImplementedError, match=f"{text}.*to_padded") as caught:
        jax.eval_shape(jrg.vmap(f), x)
    assert f"test_behaviour.py:{f.__code__.co_firstlineno}" in str(caught.value)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: jrg.vmap(x), TypeError, "f must be a function"),
        (lambda x: jrg.vmap(jnp.sum, 1), ValueError, "only 0 and None"),
        (lambda x: jrg.vmap(jnp.sum, (0, 0))(x), ValueError, "does not match the 1 positional"),
        (lambda x: jrg.vmap(jnp.sum)(x.values), TypeError, "no mapped argument is a Ragged"),
        (lambda x: jrg.vmap(jnp.add)(x, 2.0), ValueError, "None in in_axes"),
        (lambda x: jrg.vmap(jnp.add)(x, np.ones(3)), ValueError, r"begins with \(4,\)"),
        (lambda x: jrg.vmap(jnp.add)(x, jrg.asarray([[1.0]])), ValueError, "4 rows and another 1"),
        (lambda x: jrg.vmap(jnp.sum)(jrg.asarray([[[1.0]]])), TypeError, "with_values"),
        (lambda x: jrg.vmap(jnp.sum, fill_value=(0, 0))(x), ValueError, "structure of the result"),
        (lambda x: jrg.vmap(jnp.sum, min_length=-1), ValueError, "at least 0"),
    ],
)
@pytest.mark.both_jax
def test_bad_calls(x, call, error, text):
    with pytest.raises(error, match=f"jragged.vmap: .*{text}"):
        call(x)


GAIN = 1.0


def test_closures_never_go_stale(x, monkeypatch):
    listed, array, settings, host = [1.0], jnp.float32(1), types.SimpleNamespace(gain=1.0), np.ones(1, np.float32)
    functions = [
        lambda r: r.sum() * GAIN,
        lambda r: r.sum() * listed[0],
        lambda r: r.sum() * array,
        lambda r: r.sum() * settings.gain,
        lambda r: r.sum() * host[0],
    ]
    assert [jrg.vmap(f)(x)[0] for f in functions] == [9] * 5
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    listed[0], array, settings.gain, host[0] = 2.0, jnp.float32(2), 2.0, 2
    assert [jrg.vmap(f)(x)[0] for f in functions] == [18] * 5


def test_a_changed_derivative_rule_is_seen(x):
    def slope(gain):
        same = jax.custom_jvp(jnp.positive)
        same.defjvps(lambda tangent, *_: gain * tangent)
        return jax.grad(lambda w: jrg.vmap(lambda r: same(w * r).sum())(x).sum())(1.0)

    assert (slope(1.0), slope(2.0)) == (21, 42)


def test_a_mapped_function_is_not_kept_alive(x):
    w = jnp.float32(3)

    def f(r):
        return jnp.sum(r) * w

    assert jrg.vmap(f)(x)[0] == 27
    alive = weakref.ref(f)
    del f
    gc.collect()
    assert alive() is None


def test_second_derivatives_in_both_modes():
    def f(w, r):
        return everything(w, r) + jnp.sqrt(w * jax.nn.softplus(r)).sum()

    x = ragged((3, 0, 3))
    rows = x.values[:6].reshape(2, 3)
    want = quick_jit(jax.grad(jax.grad(lambda w: jax.vmap(f, (None, 0))(w, rows).sum())))
    first = jax.grad(lambda w, x: jrg.vmap(f, (None, 0))(w, x).sum())
    both = quick_jit(lambda w, x: (jax.grad(first)(w, x), jax.jacfwd(first)(w, x)))
    assert_close(both(0.5, x), [want(0.5)] * 2)


@pytest.mark.parametrize("max_length", [None, 400])
def test_scan_on_even_and_on_skewed_rows(max_length):
    def f(w, r):
        return lax.scan(lambda c, a: (c * w + a, c), 1.0, r)

    def loss(w, x):
        last, states = jrg.vmap(f, (None, 0), max_length=max_length)(w, x)
        return last.sum(), (last, states)

    run = quick_jit(jax.grad(loss, has_aux=True))
    for lengths in ([5, 0, 10, 5] * 20, [100, 0, 0, 0] * 4 + [0] * 64, [0, 361] + [1, 0] * 39):
        x = ragged(lengths)
        slope, (last, states) = run(0.5, x)
        want_slope = 0
        for row, got_last, got_states in zip(x.tolist(), last.tolist(), states.tolist(), strict=True):
            carries, tangent = [1.0], 0
            for a in row:
                carries, tangent = [*carries, carries[-1] * 0.5 + a], carries[-1] + 0.5 * tangent
            assert_close([*got_states, got_last], carries)
            want_slope += tangent
        assert_close(slope, want_slope)


def test_fast_kernels_are_chosen():
    def attend(r, **options):
        return jax.nn.dot_product_attention(r, r, r, **options)

    x = ragged((2, 3), 2, 4)
    for softmax in (jax.nn.softmax, jax.nn.log_softmax):
        assert "jragged_softmax" in primitives(jrg.vmap(lambda r, f=softmax: f(r, axis=0)), x)
        assert "jragged_softmax" in primitives(jrg.vmap(jax.vmap(lambda r, f=softmax: f(r[:, 0]), 1, 1)), x)
    for options in ({}, {"is_causal": True}):
        assert "jragged_attention" in primitives(jrg.vmap(lambda r, o=options: attend(r, **o)), x)
    assert "jragged_attention" not in primitives(
        jrg.vmap(lambda r: attend(r, mask=r[None, None, None, :, 0, 0] > 0)), x
    )


@pytest.mark.parametrize(
    "f", [lambda r: r.T @ r, lambda r: r @ (r.T @ r), lambda r: jnp.tanh(r @ r.T) @ r, lambda r: r[:, 0] @ r]
)
def test_memory_is_linear(f):
    x = jrg.from_lengths(jnp.ones((20_000, 32)), np.array([19_999, 1]))
    assert largest_array(lambda x: jrg.vmap(f)(x), x) <= 2 * x.values.size


def model(w, r, gain):
    return everything(w, jax.nn.relu(r) + 1) * gain + r[-1]


@pytest.fixture(scope="module")
def stacked():
    members = [ragged(lengths, seed=seed, spare=1) for seed, lengths in enumerate([(2, 0, 3), (0, 0, 0)])]
    stack, gains = jrg.stack(members), np.arange(6, dtype=np.float32).reshape(2, 3)
    rows = members[0].values[:2], members[0].values[2:5]
    want = quick_jit(jax.value_and_grad(lambda w: model(w, rows[0], 0.0) + model(w, rows[1], 2.0)))(0.5)
    return stack, gains, want


def total(w, x, gains):
    return jrg.vmap(model, (None, 0, 0), fill_value=0)(w, x, gains).sum()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_stacks(stacked, cpus, kind):
    stack, gains, want = stacked
    mesh = jax.make_mesh((2,), ("data",), (kind,), devices=cpus[:2])
    stack, gains = jax.device_put((stack, gains), NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        assert_close(quick_jit(jax.value_and_grad(total))(0.5, stack, gains), want)
    out = jrg.vmap(lambda r: r * r.sum())(stack)
    assert out.values.sharding.is_equivalent_to(stack.values.sharding, 2)


def test_shard_map(stacked, cpus):
    stack, gains, want = stacked
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=cpus[:2])
    specs = {"mesh": mesh, "in_specs": (P(), P("data"), P("data")), "out_specs": P()}
    summed = jax.shard_map(lambda *args: lax.psum(total(*args), "data"), **specs)
    assert_close(quick_jit(jax.value_and_grad(summed))(0.5, stack, gains), want)


def test_results_follow_the_device(x, cpus):
    there, w = x.to_device(cpus[1]), jax.device_put(jnp.float32(2), cpus[2])
    results = jrg.vmap(lambda r: (r, r[1:], jnp.ones(2)))(there)
    assert {device for leaf in jax.tree.leaves(results) for device in leaf.devices()} == {cpus[1]}
    assert jrg.vmap(lambda r: r * w)(x).device == cpus[2]
    with pytest.raises(ValueError, match=r"jragged\.vmap: one input is on"):
        jrg.vmap(lambda r: r * w)(there)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float64, jnp.int8])
def test_dtypes_are_those_of_one_row(dtype):
    def f(key, r):
        drawn = jax.random.uniform(key, r.shape)
        return r.sum(), r @ r, jnp.pad(r, 1)[::2], jnp.append(r, r[-1]).argmax(), jnp.outer(r, r).sum(1), drawn

    with jax.enable_x64(dtype == jnp.float64), jax.numpy_dtype_promotion("strict"):
        key, row = jax.random.key(0), jnp.ones(600, dtype)
        got = quick_jit(jrg.vmap(f, (None, 0), randomness="same"))(key, jrg.from_lengths(row, np.array([600])))
        for result, want in zip(got, quick_jit(f)(key, row), strict=True):
            assert result.dtype == want.dtype
            assert result.tolist() == [want.tolist()]


def test_a_scan_that_reads_a_whole_row_asks_for_a_bound_under_jit(x):
    with pytest.raises(NotImplementedError, match=r"whole row, at .*test_behaviour.*max_length="):
        jax.eval_shape(jrg.vmap(lambda r: lax.scan(lambda c, a: (c + (a * r).sum(), None), 0.0, r)), x)
