"""Each refusal names its cause and the user's line, and its advice works."""

import math
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from row_oracle import assert_close, quick_jit

import jragged as jrg

pytestmark = pytest.mark.both_jax

ROWS = [np.array(row, np.float32) for row in ([1, 2, 6], [4, 5])]


@pytest.fixture(scope="module")
def x():
    return jrg.asarray(ROWS)


class Refusal(NamedTuple):
    """`f` is refused with `text`, and `mended` follows that advice. On a plain row they give the same."""

    f: object
    text: str
    mended: object


def doubling(r):
    k = 1
    while k < r.shape[0]:
        k *= 2
    return k


REFUSALS = {
    "len": Refusal(lambda r: r / len(r), r"Write row.shape\[0\] instead of len\(row\)\.", lambda r: r / r.shape[0]),
    "range": Refusal(lambda r: jnp.array(range(r.size)), "Write jnp.arange", lambda r: jnp.arange(r.size)),
    "math": Refusal(lambda r: math.sqrt(r.size), "Write the function of jnp", lambda r: jnp.sqrt(r.size)),
    "numpy": Refusal(lambda r: np.ones(r.shape), "Write the function of jnp", lambda r: jnp.ones(r.shape)),
    "float": Refusal(lambda r: float(r.size), r"jnp.asarray\(n, float\)", lambda r: jnp.asarray(r.size, float)),
    "list": Refusal(lambda r: [7, 8, 9, 5][r.size], "Write an array", lambda r: jnp.array([7, 8, 9, 5])[r.size]),
    "for": Refusal(lambda r: sum(v for v in r), "loops over a row in Python.*jnp.sum", jnp.sum),
    "set": Refusal(lambda r: r.size in {1, 2}, r"set or a dict.*n in \(1, 2\)", lambda r: r.size in (1, 2)),
    "ratio": Refusal(lambda r: 1 if r.size / 2 > 1 else 0, "Compare integers", lambda r: 1 if r.size > 2 else 0),
    "branch": Refusal(lambda r: 1 if r[0] > 2 else 0, "branches in Python.*where", lambda r: jnp.where(r[0] > 2, 1, 0)),
    "mask": Refusal(lambda r: r.at[r > 1].set(0), "by a mask.*jnp.where", lambda r: jnp.where(r > 1, 0, r)),
    "while": Refusal(
        doubling,
        "too many times.*lax.while_loop",
        lambda r: lax.while_loop(lambda k: k < r.shape[0], lambda k: 2 * k, 1),
    ),
    "squeeze": Refusal(lambda r: r[None].squeeze(), "squeeze with axis=", lambda r: r[None].squeeze(axis=0)),
    "product": Refusal(
        lambda r: (r[:, None] + r[None]).prod(1),
        "Sum logarithms",
        lambda r: jnp.exp(jnp.log(r[:, None] + r[None]).sum(1)),
    ),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_the_advice_works(x, name):
    f, text, mended = REFUSALS[name]
    with pytest.raises((TypeError, NotImplementedError), match=f"^jragged.vmap: .*{text}") as caught:
        jax.eval_shape(jrg.vmap(f), x)
    line = int(re.search(r"test_refusals.py:(\d+)", str(caught.value))[1])
    assert line in {number for _, _, number in f.__code__.co_lines()}
    for got, row in zip(quick_jit(jrg.vmap(mended))(x).tolist(), ROWS, strict=True):
        assert_close(got, f(jnp.asarray(row)))


def test_groups_that_do_not_divide_the_row(x):
    with pytest.raises(TypeError, match=r"test_refusals.py.*pad the row"):
        jax.eval_shape(jrg.vmap(lambda r: r.reshape(-1, 2)), x)
    assert jrg.vmap(lambda r: jnp.pad(r, (0, -r.size % 2)).reshape(-1, 2).sum(1))(x).tolist() == [[3, 6], [9]]


def test_padded_rows_are_the_way_out(x):
    with pytest.raises(TypeError, match=r"hanning, which f calls at .*test_refusals.py.*to_padded.*padding_mask"):
        jrg.vmap(lambda r: r @ jnp.hanning(r.size))(x)

    def padded(row, mask):
        return jnp.where(mask, row * jnp.sin(jnp.pi * jnp.arange(len(row)) / (mask.sum() - 1)) ** 2, 0).sum()

    got = quick_jit(jax.vmap(padded))(jrg.to_padded(x), jrg.padding_mask(x))
    assert_close(got, [row @ np.hanning(len(row)) for row in ROWS])


def test_a_library_is_named_rather_than_its_inside():
    rotary = pytest.importorskip("equinox", exc_type=ImportError).nn.RotaryPositionalEmbedding(2)
    with pytest.raises(TypeError, match=r"RotaryPositionalEmbedding, which f calls at .*test_refusals.py.*to_padded"):
        jrg.vmap(rotary)(jrg.asarray([np.ones((3, 2), np.float32)]))


def test_an_index_is_named_as_it_was_written(x):
    with pytest.raises(IndexError, match=r"position -3 of row 1, where that axis has 2 items.*min_length="):
        jrg.vmap(lambda r: r[-3])(x)
    assert jrg.vmap(lambda r: r[-3], min_length=3, fill_value=0)(x).tolist() == [1, 0]


def test_rows_that_f_rejects_raise_when_they_occur(x):
    def f(r):
        assert r.shape[0] > 2, "too short"
        return r.sum()

    with pytest.raises(ValueError, match=r"row 1, which has 2 items: .*too short, at .*test_refusals.py.*min_length="):
        jrg.vmap(f)(x)
    assert jrg.vmap(f, min_length=3, fill_value=0)(x).tolist() == [9, 0]


def test_rows_that_are_too_long_are_not_sent_to_min_length(x):
    mapped = jrg.vmap(lambda r: r @ jnp.ones(2)[: r.size])
    with pytest.raises(ValueError, match=r"row 0, which has 3 items: .*cut them first, as in x\[:, :k\]"):
        mapped(x)
    assert mapped(x[:, :2]).tolist() == [3, 9]


def test_the_length_of_an_outer_row_is_not_taken_for_an_inner_one(x):
    def scaled_sums(n):
        return jrg.vmap(lambda inner: inner.sum() * n)(x)

    with pytest.raises(TypeError, match=r"test_refusals.py.*from outside it.*jnp.asarray"):
        jrg.vmap(lambda r: scaled_sums(r.size))(x)
    assert jrg.vmap(lambda r: scaled_sums(jnp.asarray(r.size)))(x).tolist() == [[27, 27], [18, 18]]


def test_an_error_of_the_users_own_is_left_as_it_is(x):
    with pytest.raises(KeyError, match="gain"):
        jrg.vmap(lambda r: r * {}["gain"])(x)
