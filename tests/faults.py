"""Calls whose fault is in the data, so that only a run-time check can find it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jragged as jrg

X = [[1, 2, 3], [6], [4, 5]]
OTHER = [[1], [2, 3, 6], [4, 5]]
NESTED = [[[1], [2, 3]], [], [[4, 5, 6], []]]


def ints(*numbers):
    return np.array(numbers, np.int32)


# Faults in the data: the error, its text, a call, and its arguments, in which lists are Ragged.
IN_DATA = {
    "decreasing offsets": (
        ValueError,
        "offsets[1] is 2 and the next is 1",
        jrg.from_offsets,
        ints(1, 2, 3),
        ints(0, 2, 1, 3),
    ),
    "negative offsets": (
        ValueError,
        "must start at 0, but start at -1",
        jrg.from_offsets,
        ints(1, 2, 3),
        ints(-1, 0, 1, 3),
    ),
    "offsets past the buffer": (
        ValueError,
        "end at 4, but values has only 3",
        jrg.from_offsets,
        ints(1, 2, 3),
        ints(0, 0, 1, 4),
    ),
    "negative lengths": (ValueError, "lengths[1] is -1", jrg.from_lengths, ints(1, 2, 3), ints(1, -1, 0, 0)),
    "lengths past the buffer": (
        ValueError,
        "add up to 4, but values has only 3",
        jrg.from_lengths,
        ints(1, 2, 3),
        ints(1, 1, 1, 1),
    ),
    "lengths that wrap": (
        OverflowError,
        "too many items for int32",
        jrg.from_lengths,
        ints(1, 2, 3),
        ints(*[2**30] * 4),
    ),
    "an id past the rows": (
        IndexError,
        "ids[1] is 5, but there are 2 rows",
        lambda v, i: jrg.from_segment_ids(v, i, 2),
        ints(1, 2),
        ints(0, 5),
    ),
    "lengths past the padding": (
        ValueError,
        "lengths[0] is 3, but the padded rows have only 2",
        lambda d, n: jrg.from_padded(d, lengths=n, capacity=9),
        np.ones((1, 2)),
        ints(3),
    ),
    "a stride past the buffer": (
        ValueError,
        "length 3 and stride 2, leaves the buffer of 4",
        lambda v, n: jrg.frombuffer(v, n, strides=2, capacity=9),
        ints(1, 2, 3, 4),
        ints(3),
    ),
    "equal totals, other rows": (ValueError, "row 0 has 3 items in one and 1 in the other", jrg.add, X, OTHER),
    "a mask with other rows": (ValueError, "different row lengths", lambda x, y: x[y > 1], X, OTHER),
    "fields with other rows": (
        ValueError,
        "different row lengths",
        lambda x, y: jrg.zip({"x": x, "y": y})["y"],
        X,
        OTHER,
    ),
    "a row out of range": (IndexError, "index -4 is out of range for 3 rows", lambda x, i: x[i], X, ints(0, -4)),
    "reading the next row": (IndexError, "index 1 is out of range for a row of length 1", lambda x: x[:, 1], X),
    "a position out of range": (IndexError, "index 3 is out of range for a row of length 3", lambda x: x[x], X),
    "writing the next row": (IndexError, "index 1 is out of range", lambda x: x.at[:, 1].set(0), X),
    "past the table": (
        IndexError,
        "index 6 is out of range for a table of 6",
        lambda t, x: jrg.take(t, x, 0),
        np.ones(6),
        X,
    ),
    "take's capacity": (
        ValueError,
        "hold 9 items, but capacity is 8. Pass capacity=9 or more",
        lambda x, i: jrg.take(x, i, 0, capacity=8),
        X,
        ints(0, 0, 0),
    ),
    "an inner capacity": (
        ValueError,
        "ragged axis 2 is 5. Pass capacity=(None, 6) or more",
        lambda x: x.with_capacity((4, 5)),
        NESTED,
    ),
    "an outer capacity": (ValueError, "hold 4 items, but capacity is 3", lambda x: x.with_capacity(3), NESTED),
    "more rows than there are": (ValueError, "add up to 4, but values has only 3", jrg.from_lengths, X, ints(2, 2)),
    "no capacity at all": (ValueError, "hold 6 items, but capacity is 0", lambda x: x.with_capacity(0), X),
    "concatenate's capacity": (
        ValueError,
        "12 items, but capacity is 11",
        lambda x: jrg.concatenate([x, x], 1, capacity=11),
        X,
    ),
    "combinations' capacity": (
        ValueError,
        "4 items, but capacity is 3",
        lambda x: jrg.combinations(x, 2, capacity=3)[1],
        X,
    ),
    "cartesian's capacity": (
        ValueError,
        "14 items, but capacity is 3",
        lambda x: jrg.cartesian(x, x, capacity=3)[0],
        X,
    ),
    "max_length": (
        ValueError,
        "has 3 items, but max_length is 2. Pass max_length=3",
        lambda x: jrg.to_padded(x, max_length=2),
        X,
    ),
    "too few columns": (ValueError, "max_length is 2", lambda x: x.sum(0, max_length=2), X),
    "groups that leave rows out": (ValueError, "add up to 2, but x has 3 rows", jrg.unflatten, X, ints(1, 1)),
    "a percentile": (ValueError, "between 0 and 1", lambda x, q: x.quantile(q, 1), X, np.float32(50)),
}


def from_compiled_code(text):
    # JAX wraps what a running program raises, in one type or the other.
    return pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=re.escape(text))


def arguments(case):
    return [jrg.asarray(given) if isinstance(given, list) else jnp.asarray(given) for given in case[3:]]
