"""What the table of ops does not show of the everyday verbs: other arguments, outer axes, accuracy and refusals."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from op_table import assert_same

import jragged as jrg

NAN = np.nan
KEY = jax.random.key(0)
DEEP = [[[[1.0, 2.0], [3.0]], [[4.0], [], [5.0, 9.0, 6.0]]], [], [[[8.0]], [], [[0.0, 7.0], [2.0]]]]


def rows(*given):
    return jrg.asarray(list(given))


def overlaid(node, axes, function):
    """The reduction of nested lists, by the path to each number with the reduced axes left out."""

    def merged(nodes, axis):
        if axis == 4:
            return function(nodes)
        if axis in axes:
            return merged([child for own in nodes for child in own], axis + 1)
        return [
            merged([own[i] for own in nodes if len(own) > i], axis + 1) for i in range(max(map(len, nodes), default=0))
        ]

    return merged([node], 0)


def test_reductions_over_any_axes():
    choices = [axes for count in (1, 2, 3) for axes in itertools.combinations(range(4), count)]
    longest = {axes: 3 for axes in choices if 0 in axes}
    found = jax.jit(lambda x: [x.sum(axes, max_length=longest.get(axes)) for axes in choices])(jrg.asarray(DEEP))
    for axes, result in zip(choices, found, strict=True):
        assert_same(result, overlaid(DEEP, axes, sum), str(axes))
    assert rows([[1, 9], [5], [2, 3, 4]], [], [[7]]).argmax(1).tolist() == [[1, 0, 2], [], [0]]
    assert rows([[1], [5, 6]], [[2, 3]]).max(0).tolist() == [[2, 3], [5, 6]]
    with pytest.raises(ValueError, match="keepdims would put a dense axis before a ragged one"):
        jrg.asarray(DEEP).sum(1, keepdims=True)


def test_reductions_over_a_stack():
    x = rows([1.0, 2.0], [], [6.0])
    stack = jrg.stack([x, 10 - x, x * x])
    assert stack.sum(0).tolist() == [[11, 14], [], [46]]
    assert stack.argmax(0, keepdims=True).tolist() == [[[1, 1], [], [2]]]
    assert stack.max((0, 2), initial=0).tolist() == [9, 0, 36]
    assert jax.jit(lambda s: s.mean(0, where=s > 1))(stack).tolist()[0] == pytest.approx([9, 14 / 3])
    assert jrg.nansum(jrg.where(stack > 5, NAN, stack)) == 12
    with pytest.raises(ValueError, match="members with equal row lengths"):
        jrg.stack([x, x[::-1]]).sum(0)


@pytest.mark.parametrize("name", ["sum", "mean", "min", "max", "var", "std", "median"])
def test_without_nan_is_jnp_on_every_axis(name):
    dense = np.random.default_rng(0).normal(size=(3, 4, 2)).astype(np.float32)
    dense[0, :, 0] = dense[1, 2] = dense[2, 0, 1] = NAN
    axes = [None, 0, 1, 2, (1, 2)]

    def each(module, x):
        more = {"max_length": 4} if module is jrg else {}
        return [getattr(module, f"nan{name}")(x, axis, **more) for axis in axes]

    assert_same(*jax.jit(lambda x, dense: (each(jrg, x), each(jnp, dense)))(jrg.asarray(dense), dense))


def test_where_broadcasts_and_must_be_boolean():
    x = rows([1.0, 2.0], [6.0])
    assert x.max(1, where=jnp.array([[True], [False]]), initial=jnp.array([0.0, -1.0])).tolist() == [2, -1]
    with pytest.raises(TypeError, match="where must be boolean"):
        x.sum(1, where=x)
    with pytest.raises(ValueError, match="different row lengths"):
        x.sum(1, where=x[::-1] > 0)


def test_rolling_keeps_its_digits_and_forgets_what_has_left_the_window():
    row = np.float32(1e4 + np.random.default_rng(0).normal(size=3000))
    row[5], row[1000] = 1e12, np.inf
    found = jax.jit(lambda x: [jrg.rolling(x, 70, name).values for name in ("std", "mean")])(rows(row))
    windows = np.lib.stride_tricks.sliding_window_view(np.float64(row), 70)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(found[0][69:], windows.std(1), rtol=1e-4)
    np.testing.assert_allclose(found[1][69:], windows.mean(1), rtol=1e-6)
    assert_same(jrg.rolling(rows([1.0, NAN, 3.0]), 10**9, "sum", min_items=2), [[NAN, NAN, 4]])


def test_records_and_inner_rows_move_whole():
    x = jrg.zip({"n": rows([1, 2], [3]), "hits": rows([[7], [8, 9]], [[5]])})
    assert jrg.shift(x, -1, fill_value=0).tolist() == [
        [{"hits": [8, 9], "n": 2}, {"hits": [], "n": 0}],
        [{"hits": [], "n": 0}],
    ]
    assert jrg.pick(x, [1, 0])["hits"].tolist() == [[8, 9], [5]]
    assert jrg.where(x["n"] > 1, x, x[:, ::-1])["hits"].tolist() == [[[8, 9], [8, 9]], [[5]]]
    assert jrg.where(x["n"] > 1, {"n": -1, "hits": 0}, x).tolist()[0] == [{"hits": [7], "n": 1}, {"hits": [], "n": -1}]
    assert jax.jit(lambda x: jrg.repeat(x, 3, 1))(x)["hits"].tolist()[1] == [[5]] * 3
    assert {name: field.tolist() for name, field in jrg.ravel(x).items()} == {"hits": [7, 8, 9, 5], "n": [1, 2, 3]}


def test_values_for_each_row_are_broadcast():
    x, each, nested = rows([1, 2], [], [3]), np.array([10, 20, 30]), rows([[1], [2, 3]], [], [[4, 5, 6]])
    assert jrg.zip({"x": x, "row": each, "all": 1.5}).tolist()[2] == [{"all": 1.5, "row": 30, "x": 3}]
    assert jrg.zip({"x": x}).with_field("v", each[:, None, None] * np.array([[[1, 2]]]))["v"].tolist()[2] == [[30, 60]]
    found = jrg.map_elements(lambda a, b, c, d: a + b + c + d, each, nested, 100 * x, 1000)
    assert found.tolist() == [[[1111], [1212, 1213]], [], [[1334, 1335, 1336]]]
    assert nested[:, :, : np.array([1, 0, 2])].tolist() == [[[1], [2]], [], [[4, 5]]]
    assert jrg.repeat(x, np.array([2, 9, 0]), 1).tolist() == [[1, 1, 2, 2], [], []]
    assert jrg.repeat(x, [0, 2, 1], 0).tolist() == [[], [], [3]]


def test_tables_that_all_rows_share():
    x = rows([0.5, NAN, 3.0], [], [-1.0])
    assert jrg.searchsorted([0, 1, 3], x, side="right").tolist() == [[1, 3, 3], [], [0]]
    assert_same(jrg.interp(x, [0, 2], [10, 20], left=0), [[12.5, NAN, 20], [], [0]])
    assert_same(jrg.interp(1.0, rows([0, 2], [], [5]), rows([0, 8], [], [3])), [4, NAN, 3])
    assert jrg.isin(x, {3, NAN}, invert=True).tolist() == [[True, True, False], [], [True]]
    assert jrg.isin(x, []).tolist() == [[False] * 3, [], [False]]
    assert jrg.isin(3, x).tolist() == [True, False, False]
    assert jrg.histogram(x, [-1, 0, 3]).tolist() == [1, 2]


def test_at_get_and_multiply():
    x = rows([1.0, 2.0], [], [3.0])
    assert x.at[:, 1].get(fill_value=0).tolist() == [2, 0, 0]
    assert x.at[rows([5], [], [0])].get(fill_value=-1).tolist() == [[-1], [], [3]]
    assert x.at[x > 1].get().tolist() == [[2], [], [3]]
    assert jax.grad(lambda by: x.at[rows([1, 1], [], [])].multiply(by).sum())(3.0) == 12


@pytest.mark.parametrize(
    ("draw", "mean", "variance"),
    [
        (jrg.random.exponential, 1, 1),
        (lambda key, x: jrg.random.gamma(key, x, 2.5), 2.5, 2.5),
        (lambda key, x: jrg.random.poisson(key, x, jnp.full((3, 1), 12.0)), 12, 12),
    ],
    ids=["exponential", "gamma", "poisson"],
)
def test_draws_have_their_moments_at_any_capacity(draw, mean, variance):
    x = jrg.arange([4000, 0, 4000])
    exact, spare = jax.jit(lambda *xs: [draw(KEY, x) for x in xs])(x, x.with_capacity(9000))
    assert exact.tolist() == spare.tolist()
    np.testing.assert_allclose([np.mean(exact.values), np.var(exact.values)], [mean, variance], rtol=0.08)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: jrg.repeat(x, x - 2, 1), ValueError, "counts must not be negative"),
        (lambda x: jrg.repeat(x, x * 1.0, 1), TypeError, "counts must hold integers"),
        (lambda x: jax.jit(lambda x: jrg.repeat(x, x, 1))(x), TypeError, "Pass capacity="),
        (lambda x: jrg.repeat(x, x, 1, capacity=2), ValueError, "Pass capacity=6"),
        (lambda x: jrg.repeat(x, x * 2**29, 1), OverflowError, "too many"),
        (lambda x: jrg.split(x, x), TypeError, "boolean Ragged.*unflatten"),
        (lambda x: jrg.unflatten(x, x), ValueError, "lengths of row 0 add up to 3, but it has 2"),
        (lambda x: jrg.shift(x, 1), ValueError, "int32 cannot hold NaN. Pass fill_value"),
        (lambda x: jrg.rolling(x, 2, "median"), ValueError, "jragged.windows"),
        (lambda x: jrg.rolling(x, 2, "sum", min_items=3), ValueError, "min_items is 3"),
        (lambda x: jrg.histogram(x, 10), ValueError, "jnp.linspace"),
        (lambda x: jrg.histogram(x, [0, 2, 1]), ValueError, r"edges\[1\] is followed by a smaller"),
        (lambda x: jrg.pick(x, [0, 1]), IndexError, "out of range.*fill_value"),
        (lambda x: jrg.top_k(x, [1, -1]), ValueError, "k must not be negative"),
        (lambda x: jrg.zip({"x": x, "y": np.ones(3)}), ValueError, "field 'y' has shape .3,.*an entry for each row"),
        (lambda x: x.reshape(3), ValueError, "Only the item axes can change"),
        (lambda x: x.reshape(1, None), ValueError, r"must begin with \(2, None\)"),
    ],
)
def test_refusals(call, error, text):
    with pytest.raises(error, match=text):
        call(rows([1, 2], [3]))
