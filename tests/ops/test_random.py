"""Seeded statistical tests, and what random bits must not depend on."""

import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from op_table import assert_same, ragged, random_rows
from scipy import stats

import jragged as jrg

N = 6000
LEVEL = 1e-3
WEIGHTS = [[1.0, 2.0, 0.0, 5.0], [], [3.0, 1.0]]


@pytest.fixture
def key():
    return jax.random.key(0)


def assert_frequencies(outcomes, weights):
    """`outcomes` look like draws from a dict of weights."""
    counts = collections.Counter(outcomes)
    weights = {outcome: weight for outcome, weight in weights.items() if weight}
    assert counts.keys() <= weights.keys()
    expected = np.array([*weights.values()]) * counts.total() / sum(weights.values())
    assert stats.chisquare([counts[outcome] for outcome in weights], expected).pvalue > LEVEL


def test_continuous_distributions(key):
    like = jrg.asarray(WEIGHTS * N)
    uniform, normal = jrg.random.uniform(key, like, minval=-1, maxval=3), jrg.random.normal(key, like)
    assert stats.kstest(uniform.values, "uniform", (-1, 4)).pvalue > LEVEL
    assert stats.kstest(normal.values, "norm").pvalue > LEVEL
    assert stats.pearsonr(np.asarray(normal.values)[1:], np.asarray(normal.values)[:-1]).pvalue > LEVEL


def test_discrete_distributions(key):
    like = jrg.asarray(WEIGHTS * N)
    assert_frequencies(jrg.random.randint(key, like, -2, 3).values.tolist(), dict.fromkeys(range(-2, 3), 1))
    assert_frequencies(jrg.random.bernoulli(key, like, 0.2).values.tolist(), {True: 1, False: 4})
    assert_frequencies(jrg.random.dropout(key, jrg.ones_like(like), 0.75).values.tolist(), {0: 3, 4: 1})


def test_categorical_matches_its_probabilities(key):
    drawn = jrg.random.categorical(key, jrg.log(jrg.asarray(WEIGHTS * N))).tolist()
    for row in (0, 2):
        assert_frequencies(drawn[row::3], dict(enumerate(WEIGHTS[row])))
    assert set(drawn[1::3]) == {-1}


@pytest.mark.parametrize("replace", [True, False])
@pytest.mark.parametrize("weighted", [True, False])
def test_choice_matches_its_probabilities(replace, weighted, key):
    p = jrg.asarray(WEIGHTS * N)
    drawn = jrg.random.choice(key, jrg.positions(p), 2, replace=replace, p=p if weighted else None).tolist()
    assert not any(drawn[1::3])
    for row in (0, 2):
        w = WEIGHTS[row] if weighted else [1] * len(WEIGHTS[row])
        pairs = itertools.product(range(len(w)), repeat=2)
        expected = {(i, j): w[i] * w[j] * (1 if replace else (i != j) / (sum(w) - w[i])) for i, j in pairs}
        assert_frequencies(map(tuple, drawn[row::3]), expected)


def test_permutations_are_uniform_and_independent_between_rows(key):
    rows = [*map(tuple, jrg.random.permutation(key, jrg.arange([3] * N)).tolist())]
    orders = [*itertools.permutations(range(3))]
    assert_frequencies(rows, dict.fromkeys(orders, 1))
    assert_frequencies(zip(rows[::2], rows[1::2], strict=True), dict.fromkeys(itertools.product(orders, orders), 1))


def test_equal_rows_and_members_are_shuffled_differently(key):
    shuffled = jrg.random.permutation(key, jrg.stack([jrg.arange([6] * 3)] * 2)).tolist()
    assert len({tuple(row) for member in shuffled for row in member}) == 6


@jax.jit
def everything(key, x):
    return [
        jrg.random.uniform(key, x),
        jrg.random.normal(key, x),
        jrg.random.randint(key, x, 0, 100),
        jrg.random.bernoulli(key, x),
        jrg.random.dropout(key, x, 0.5),
        jrg.random.permutation(key, x),
        jrg.random.choice(key, x, 3, p=abs(x)),
        jrg.random.choice(key, x, 3, replace=False, p=abs(x)),
        jrg.random.categorical(key, x),
    ]


def test_draws_do_not_depend_on_capacity_device_or_kernels(key, cpus):
    rows = random_rows((3, 0, 70, 1))
    expected = [result.tolist() for result in everything(key, ragged(rows, 74))]
    with jrg.options(kernels="xla"):
        found = everything(key, ragged(rows, 200).to_device(cpus[1]))
    assert [result.tolist() for result in found] == expected


def test_with_one_key_a_row_draws_do_not_depend_on_other_rows(key):
    rows, keys, order = random_rows((3, 0, 6, 4)), jax.random.split(key, 4), np.array([3, 1, 0, 2])
    before, after = everything(keys, ragged(rows)), everything(keys[order], ragged([rows[i] for i in order]))
    for a, b in zip(before, after, strict=True):
        assert [a.tolist()[i] for i in order] == b.tolist()


def test_gradients_follow_the_items_drawn(key):
    x = ragged(random_rows())

    @jax.jit
    def run(x):
        draws = [lambda x: jrg.random.permutation(key, x), lambda x: jrg.random.choice(key, x, 4)]
        draws.append(lambda x: jrg.random.dropout(key, x, 0.5))
        return [(f(x), jax.grad(lambda v, f=f: f(x.with_values(v)).sum())(x.values)) for f in draws]

    for (drawn, gradient), scale in zip(run(x), [1, 1, 2], strict=True):
        counts = [
            [got.count(v * scale) * scale for v in row] for row, got in zip(x.tolist(), drawn.tolist(), strict=True)
        ]
        assert_same(gradient, [*itertools.chain(*counts), *[0] * 6])


def test_inner_rows_and_records_are_drawn_whole(key):
    rows = [[{"a": 1, "b": [1, 2, 3]}], [], [{"a": 2, "b": []}, {"a": 3, "b": [4]}]]
    x = jrg.asarray(rows)
    drawn = jrg.random.choice(key, x, 4).tolist()
    assert [len(row) for row in drawn] == [4, 0, 4]
    assert all(item in row for row, items in zip(rows, drawn, strict=True) for item in items)
    assert jax.jit(lambda x: jrg.random.choice(key, x, 4, capacity=(12, 16)))(x).tolist() == drawn


def test_parameters_broadcast_by_row(key):
    u = jrg.random.uniform(key, jrg.arange([50, 50]), minval=jnp.array([[0], [10]]), maxval=jnp.array([[1], [11]]))
    assert jrg.floor(u).tolist() == [[0] * 50, [10] * 50]


@pytest.mark.parametrize("weights", [[1.0, -1.0], [0.0, 0.0], [1.0, np.nan]])
def test_bad_weights_raise(weights, key):
    with pytest.raises(ValueError, match="but row 0 is not"):
        jrg.random.choice(key, jrg.asarray([[1, 2]]), 1, p=jrg.asarray([weights]))
