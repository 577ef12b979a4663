"""Element by element against Awkward Array, wherever it has the op."""

import jax
import numpy as np
import pytest
from op_table import BY_NAME, MAX_LENGTH, assert_same, ragged, random_rows

import jragged as jrg

ak = pytest.importorskip("awkward")

NAMESAKES = {
    "sum": lambda a: ak.sum(a, axis=1),
    "prod": lambda a: ak.prod(a, axis=1),
    "max": lambda a: ak.max(a, axis=1, mask_identity=False),
    "argmin": lambda a: ak.fill_none(ak.argmin(a, axis=1), -1),
    "count_nonzero": lambda a: ak.count_nonzero(a, axis=1),
    "softmax": lambda a: ak.softmax(a, axis=1),
    "positions": ak.local_index,
    "sort_descending": lambda a: ak.sort(a, ascending=False),
    "argsort": ak.argsort,
    "top_k_values": lambda a: ak.sort(a, ascending=False)[:, :2],
    "flip": lambda a: a[:, ::-1],
    "getitem[-2:0:-2]": lambda a: a[:, -2:0:-2],
    "filter": lambda a: a[ak.local_index(a) % 3 != 1],
    "take_along_axis": lambda a: a[-1 - ak.local_index(a)],
    "take_rows": lambda a: a[[2, -2, 0]],
    "concatenate": lambda a: ak.concatenate([a, a[:, ::-1]], axis=1),
    "concatenate_rows": lambda a: ak.concatenate([a, a[:, 1:]]),
    "combinations_2_0": lambda a: ak.combinations(a, 2)["0"],
    "combinations_2_1": lambda a: ak.combinations(a, 2)["1"],
    "combinations_3_1": lambda a: ak.combinations(a, 3)["1"],
    "cartesian_0": lambda a: ak.cartesian([a, a])["0"],
    "cartesian_nested": lambda a: ak.cartesian([a, a], nested=True)["1"],
    "unflatten_flatten": lambda a: ak.flatten(ak.unflatten(a, [2, 0, len(a) - 2]), axis=2),
    "to_padded": lambda a: ak.fill_none(ak.pad_none(a[:, ::-1], MAX_LENGTH), 1)[:, ::-1],
}


def test_the_same_elements():
    function = jax.jit(lambda x: {name: BY_NAME[name].fn(x) for name in NAMESAKES})
    for seed, lengths in enumerate([(3, 0, 6, 1, 4, 0), (0, 0, 5, 5, 2, 6)]):
        rows = random_rows(lengths, seed=seed)
        for name, result in function(ragged(rows)).items():
            assert_same(result, NAMESAKES[name](ak.Array([row.tolist() for row in rows])), name)


def test_nested_rows():
    rows = [[[3, 1], [], [2]], [], [[6, 4, 5]]]

    def questions(x, module):
        return [x[x > 2], x[module.sum(x, axis=2) > 2], module.sort(x, axis=2), module.flatten(x, axis=2), x[::-1, :2]]

    assert_same(jax.jit(lambda x: questions(x, jrg))(jrg.asarray(rows)), questions(ak.Array(rows), ak))
    assert_same(jrg.asarray([np.arange(n) for n in (2, 0, 3)]).sum(axis=0), ak.sum([[0, 1], [], [0, 1, 2]], axis=0))
