"""Each case makes a call fail, finds the advice in the error, and follows it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jragged as jrg

pytestmark = pytest.mark.both_jax

ROWS = [[1, 2, 3], [4], [5, 6]]
MASK = np.array([True, False, True])


def records(x):
    return jrg.zip({"a": x, "b": x})


def nested(x):
    return jrg.unflatten(x, [2, 1])


def keys(x):
    return x.with_values(jax.random.split(jax.random.key(0), x.capacity))


def halve(tree):
    return jax.tree.map(lambda leaf: leaf / 2, tree)


def emptied(x, mask):
    return x[:, : jnp.where(mask, x.lengths, 0)]


def padded_sum(x):
    return jnp.sum(jrg.to_padded(x, max_length=3), where=jrg.padding_mask(x, max_length=3))


def loaded(x):
    jrg.save("x.safetensors", x)
    return jrg.load("x.safetensors")


# The advice, the call that fails, the call that follows the advice, and what that gives.
CASES = [
    (
        "jragged.flatten(x, axis=None)",
        lambda x: np.asarray(x[x > 2]),
        lambda x: jrg.flatten(x[x > 2], None),
        [3, 4, 5, 6],
    ),
    ("jragged.padding_mask", jax.jit(lambda x: jrg.flatten(x, 1)), lambda x: jax.jit(padded_sum)(x[x > 2]), 18),
    ("x.astype(dtype)", lambda x: halve(records(x))["a"], lambda x: (records(x).astype(float)["a"] / 2)[1], [2.0]),
    ("map_elements(f, x)", lambda x: halve(nested(x))[1], lambda x: jrg.map_elements(halve, nested(x))[1], [[2.5, 3]]),
    (
        "at each level",
        lambda x: halve(nested(x))[1],
        lambda x: nested(x).with_values(x.with_values(halve(x.values)))[1],
        [[2.5, 3]],
    ),
    (
        "x[:, :jnp.where(mask, x.lengths, 0)]",
        lambda x: jax.jit(jrg.filter)(records(x), MASK),
        lambda x: jax.jit(emptied)(records(x), MASK)["a"],
        [[1, 2, 3], [], [5, 6]],
    ),
    (
        "x[:, :jnp.where(mask, x.lengths, 0)]",
        lambda x: jax.jit(jrg.filter)(nested(x), MASK[1:]),
        lambda x: jax.jit(emptied)(nested(x), MASK[1:]),
        [[], [[5, 6]]],
    ),
    ("fill_value= to jragged.take", lambda x: x[:, 1], lambda x: jrg.take(x, 1, 1, fill_value=0), [2, 0, 6]),
    (
        "fill_value= to jragged.take",
        lambda x: x[[0, 3]],
        lambda x: jrg.take(x, [0, 3], 0, fill_value=0),
        [[1, 2, 3], []],
    ),
    (
        "jragged.take_along_axis",
        lambda x: x[x],
        lambda x: jrg.take_along_axis(x, x, 1, fill_value=0),
        [[2, 3, 0], [0], [0, 0]],
    ),
    ("x[jnp.array([i])]", jax.jit(lambda x: x[1]), jax.jit(lambda x: x[jnp.array([1])]), [[4]]),
    (
        "x[start + jnp.arange(n)]",
        lambda x: jax.jit(lambda i: x[i : i + 2])(1),
        lambda x: jax.jit(lambda i: x[i + jnp.arange(2)])(1),
        ROWS[1:],
    ),
    (
        "jragged.take(x, jnp.arange(nrows), 0, fill_value=0)",
        lambda x: jrg.stack([x[2:], x]),
        lambda x: jrg.stack([jrg.take(x[2:], jnp.arange(3), 0, fill_value=0), x]),
        [[[5, 6], [], []], ROWS],
    ),
    ("a[:, None]", lambda x: x * MASK, lambda x: x * MASK[:, None], [[1, 2, 3], [0], [5, 6]]),
    (
        "x.astype(float)",
        lambda x: jrg.to_padded(records(x), fill_value=np.inf),
        lambda x: jrg.to_padded(records(x).astype(float), fill_value=np.inf)["a"][1],
        [4, np.inf, np.inf],
    ),
    (
        "dtype=float",
        lambda x: jrg.full([1], np.inf, dtype=int),
        lambda x: jrg.full([1], np.inf, dtype=float),
        [[np.inf]],
    ),
    (
        "x.with_values(jax.random.key_data(x.values))",
        lambda x: loaded(keys(x)),
        lambda x: loaded(keys(x).with_values(jax.random.key_data(keys(x).values))).lengths,
        [3, 1, 2],
    ),
    (
        "jragged.from_offsets(values, x.offsets)",
        lambda x: x.with_values(np.arange(8)),
        lambda x: jrg.from_offsets(np.arange(8), x.offsets),
        [[0, 1, 2], [3], [4, 5]],
    ),
    (
        "subtract offsets[0]",
        lambda x: jrg.from_offsets(x.values, x.offsets[1:]),
        lambda x: jrg.from_offsets(x.values[3:], x.offsets[1:] - 3),
        ROWS[1:],
    ),
    ("from_lengths leaves", lambda x: jrg.unflatten(x, [1]), lambda x: jrg.from_lengths(x, [1]), [ROWS[:1]]),
    (
        "a larger ragged_rank",
        lambda x: jrg.asarray([np.ones((1, 2)), np.ones((1, 1))]),
        lambda x: jrg.asarray([np.ones((1, 2)), np.ones((1, 1))], ragged_rank=2),
        [[[1, 1]], [[1]]],
    ),
    (
        "Pass capacity=(None, 6)",
        lambda x: nested(x).with_capacity((None, 2)),
        lambda x: nested(x).with_capacity((None, 6)),
        [ROWS[:2], ROWS[2:]],
    ),
]


@pytest.mark.parametrize(("advice", "fails", "follows", "expected"), CASES, ids=[case[0] for case in CASES])
def test_following_the_advice(advice, fails, follows, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = jrg.asarray(ROWS)
    with pytest.raises((TypeError, ValueError, IndexError), match=f"^jragged.*{re.escape(advice)}"):
        fails(x)
    assert follows(x).tolist() == expected


def test_the_advice_of_exports():
    pytest.importorskip("pyarrow", exc_type=ImportError)
    x = jrg.asarray(ROWS)
    narrow = records(x).astype(jnp.bfloat16)
    with pytest.raises(TypeError, match=re.escape("x.astype(float)")):
        jrg.to_arrow(narrow)
    assert jrg.to_arrow(narrow.astype(float)).to_pylist() == records(x).tolist()
    with pytest.raises(TypeError, match=re.escape("jragged.imag(x)")):
        jrg.to_arrow(x * 1j)
    assert jrg.to_arrow(jrg.imag(x * 1j)).to_pylist() == ROWS


def test_records_take_one_dtype_and_a_fill_for_each_field():
    x = jrg.asarray([[{"a": 1, "b": [2], "c": {"d": 3}}], []])
    assert jax.tree.leaves(x.astype(jnp.float16).dtype) == [jnp.float16] * 3
    assert jrg.full_like(x, {"a": 7, "b": 8, "c": 9}).tolist() == [[{"a": 7, "b": [8], "c": {"d": 9}}], []]
