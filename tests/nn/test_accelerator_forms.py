"""The forms that attention and the per-row matmul take on an accelerator, run on the CPU against its own."""

import functools
from unittest import mock

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st
from layer_checks import close, jvp, normal, offsets_of, reverse_over_reverse, value_and_vjp
from platforms import as_on

import jragged as jrg
from jragged._kernels.xla import buckets, matmul
from jragged._kernels.xla.attention import in_whole_rows
from jragged._kernels.xla.tiling import Side

thorough = pytest.mark.thorough

EVEN = [40, 0, 33, 1]
SKEWED = [3, 0, 72, 1, 0, 2, 35, 9, 0, 17, 1, 5, 2, 0, 0, 4, 1, 1, 8, 3]
SHORT = [3, 0, 20, 1, 7, 2]


def on_gpu(transform, layer, *operands):
    # The transforms are compiled for each layer, so each run gets a layer of its own.
    with as_on("gpu"):
        return transform(functools.partial(layer), *operands)


def attention(offsets, q, k, v, slopes, *, has_options=False, **options):
    def with_slopes(score, row, head, i, j):
        return jnp.where(j == 1, -jnp.inf, score * (1 + row / 9) - slopes[head] * abs(i - j) / 9)

    if has_options:
        options |= {"score_mod": with_slopes, "dropout_rate": 0.25, "key": jax.random.key(0)}
    queries = jrg.from_offsets(q, offsets[0])
    keys = jrg.from_offsets(k, offsets[1]) if len(offsets) > 1 else queries.with_values(k)
    return jrg.nn.attention(queries, keys, keys.with_values(v), **options).values


def operands(*lengths, dtype=np.float32):
    """The offsets, and then the primals, their tangents and a cotangent."""
    queries = sum(lengths[0])
    keys = sum(lengths[-1])
    shapes = [((queries + 3, 4, 8), queries), ((keys + 3, 2, 8), keys), ((keys + 3, 2, 5), keys), ((4,), 4)]
    primals, tangents = (tuple(normal(seed + i, *x, dtype) for i, x in enumerate(shapes)) for seed in (0, 4))
    return tuple(map(offsets_of, lengths)), primals, tangents, normal(8, (queries + 3, 4, 5), queries, dtype)


def case(name, lengths, options, transform=value_and_vjp, most_scores=2**20, marks=thorough):
    return pytest.param(lengths, options, transform, most_scores, marks=marks, id=name)


@pytest.mark.parametrize(
    ("lengths", "options", "transform", "most_scores"),
    [
        case("padded", [EVEN], {"is_causal": True}, marks=()),
        case("padded, with options", [EVEN], {"has_options": True}),
        case("in buckets", [SKEWED], {"local_window_size": (30, 2)}),
        case("in steps and tiles", [SKEWED], {"has_options": True, "is_causal": True}, most_scores=2**13),
        case("cross", [SKEWED, SKEWED[::-1]], {"is_causal": True, "align": "end"}),
        case("forward mode", [EVEN], {"has_options": True}, jvp, most_scores=2**12),
        case("second derivative", [EVEN], {}, reverse_over_reverse),
        case("single items", [SHORT], {"has_options": True}),
        case("single items in forward mode", [SHORT], {"is_causal": True}, jvp),
        case("one query a row", [[1, 0, 1, 2], [70, 3, 0, 41]], {"is_causal": True, "align": "end"}),
    ],
)
def test_bounded_attention(monkeypatch, lengths, options, transform, most_scores):
    monkeypatch.setattr(in_whole_rows, "_MOST_SCORES", most_scores)
    layer = functools.partial(attention, max_length=max(map(max, lengths)), **options)
    close(on_gpu(transform, layer, *operands(*lengths)), transform(layer, *operands(*lengths)), 5e-5)


@thorough
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 2**-6), (np.float16, 2**-9), (np.float64, 1e-12)])
def test_bounded_attention_in_other_dtypes(dtype, tolerance):
    layer = functools.partial(attention, max_length=40)
    with jax.enable_x64(dtype == np.float64):
        given = operands(EVEN, dtype=dtype)
        close(on_gpu(value_and_vjp, layer, *given), value_and_vjp(layer, *given), tolerance)


@thorough
@pytest.mark.parametrize("lengths", [SKEWED, SHORT], ids=["in buckets", "single items"])
def test_a_poisoned_row_reaches_no_other(lengths):
    offsets, primals, tangents, cotangent = operands(lengths)
    layer = functools.partial(attention, max_length=max(lengths))
    with as_on("gpu"):
        before = value_and_vjp(layer, offsets, primals, tangents, cotangent)
        for array, poison in zip([*primals[:3], cotangent], [np.nan, np.inf, np.nan, np.inf], strict=True):
            array[:3] = poison
        after = value_and_vjp(layer, offsets, primals, tangents, cotangent)
    for a, b in zip(jax.tree.leaves(after)[:4], jax.tree.leaves(before)[:4], strict=True):
        assert np.isnan(a[:3]).all()
        np.testing.assert_array_equal(a[3:], b[3:])


@hypothesis.settings(max_examples=60)
@hypothesis.given(st.integers(1, 400), st.integers(0, 400), st.booleans(), st.randoms(use_true_random=False))
def test_every_row_fits_its_bucket(longest, count, is_self, random):
    """The tightest rows for a capacity are all of one length, and on two sides those are different rows."""
    lengths = np.zeros((2, 400), int)
    lengths[0, :count] = longest
    lengths[1] = lengths[0] if is_self else np.roll(lengths[0] // random.randint(1, 4), count)
    lengths = lengths[:, np.random.default_rng(count).permutation(400)]
    capacities = tuple(max(int(side.sum()), 1) for side in lengths)
    found = list(buckets._buckets(400, capacities, longest + random.randint(0, 999), is_self))
    sides = [Side([], offsets_of(side), 1) for side in lengths]
    with mock.patch.object(buckets, "jnp", np):
        ranked = lengths[:, np.asarray(buckets._ranked(*sides, found))]
    assert [bucket.start for bucket in found] == [0, *(bucket.stop for bucket in found[:-1])]
    assert not ranked[:, found[-1].stop :].any()
    for start, stop, *widths in found:
        assert (ranked[:, start:stop].max(1) <= widths).all()


@pytest.mark.parametrize("lengths", [[3, 0, 20, 1, 0, 2], pytest.param([30, 0, 70, 1, 9], marks=thorough)], ids=str)
def test_a_matrix_for_each_row(monkeypatch, lengths):
    def layer(offsets, values, matrices):
        return (jrg.from_offsets(values, offsets) @ matrices).values

    monkeypatch.setattr(matmul, "_MOST_GATHERED", 3 * 6 * 5 * 4)
    live = sum(lengths)
    primals = normal(0, (live + 3, 6), live), normal(1, (len(lengths), 6, 5))
    primals[1][1] = np.nan
    given = offsets_of(lengths), primals, (), normal(2, (live + 3, 5), live)
    close(on_gpu(value_and_vjp, layer, *given), value_and_vjp(layer, *given))
