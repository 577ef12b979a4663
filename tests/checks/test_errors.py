"""Bad input raises, with the same text eagerly and from compiled code."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from faults import IN_DATA, OTHER, X, arguments, from_compiled_code
from jax import lax

import jragged as jrg

RECORDS = [[{"a": 1, "b": 2.0}], []]


@pytest.mark.parametrize("name", IN_DATA)
def test_a_fault_in_the_data_raises_eagerly(name):
    error, text, function = IN_DATA[name][:3]
    with pytest.raises(error, match=rf"^jragged\.[\w.]+: .*{re.escape(text)}"):
        function(*arguments(IN_DATA[name]))


@pytest.mark.parametrize("name", IN_DATA)
def test_it_raises_under_jit_when_only_a_sum_is_returned(name):
    _, text, function = IN_DATA[name][:3]
    with from_compiled_code(text):
        jax.jit(lambda *xs: function(*xs).sum())(*arguments(IN_DATA[name])).block_until_ready()


def test_it_raises_under_grad_and_vmap(kernels):
    x, other = (jrg.asarray(rows, dtype=float) for rows in (X, OTHER))
    with from_compiled_code("different row lengths"):
        jax.jit(jax.grad(lambda v, x, y: (x.with_values(v) + y).sum()))(x.values, x, other).block_until_ready()
    add = jax.jit(jax.vmap(lambda a, b: (a + b).sum()))
    assert add(jrg.stack([x, other]), jrg.stack([x, other])).tolist() == [42, 42]
    with from_compiled_code("row 0 has 1 items in one and 3"):
        add(jrg.stack([x, other]), jrg.stack([x, x])).block_until_ready()


def test_running_out_of_room_at_step_40_of_a_scan(kernels):
    @jax.jit
    def grow(x, going):
        return lax.scan(lambda x, go: (jrg.append(x, 1, where=go), None), x, going)[0].sum()

    x = jrg.asarray([[], []], dtype=int, capacity=78)
    assert grow(x, np.arange(50) < 39) == 78
    with from_compiled_code("the rows would hold 80 items, but capacity is 78"):
        grow(x, np.arange(50) < 40).block_until_ready()


@pytest.mark.parametrize("k", [2, 3, "cartesian"])
def test_a_count_beyond_int32_raises_before_allocating(k):
    x = jrg.from_lengths(np.zeros(70_000, bool), [70_000])

    def tuples(x, **options):
        return (jrg.cartesian(x, x, **options) if k == "cartesian" else jrg.combinations(x, k, **options))[0]

    with pytest.raises(OverflowError, match="too many for int32"):
        tuples(x)
    with from_compiled_code("too many for int32"):
        jax.jit(lambda x: tuples(x, capacity=8).sum())(x).block_until_ready()


def test_checks_can_be_turned_off():
    x, other = jrg.asarray(X), jrg.asarray(OTHER)
    add = jax.jit(jrg.add)
    with jrg.options(checks=False):
        assert add(x, other).shape == (3, None)
    with from_compiled_code("different row lengths"):
        add(x, other).block_until_ready()


def test_a_check_that_tracing_can_prove_costs_nothing():
    def checks(function, *xs):
        return str(jax.make_jaxpr(function)(*xs)).count("role=check_early")

    x = jrg.asarray(X)
    assert checks(lambda x: (jrg.softmax(x) * x)[x > 1], x) == 0
    assert checks(lambda a, b: (a + b) * b - a, x, jrg.asarray(X)) == 1


def self_containing():
    rows = [[]]
    rows[0].append(rows)
    return rows


def deep(depth):
    rows = [1]
    for _ in range(depth):
        rows = [rows]
    return rows


@pytest.mark.parametrize(
    ("rows", "error", "text"),
    [
        ([[1], 2], ValueError, "mixed depths"),
        ([[1], [[2]]], ValueError, "mixed depths"),
        ([1, 2], ValueError, "a sequence of rows"),
        ([["a"]], TypeError, "strings"),
        ([np.array(["a"])], TypeError, "strings"),
        ("ab", TypeError, "strings"),
        ([[None]], TypeError, "None"),
        ([[1], None], TypeError, "None"),
        (None, TypeError, "NoneType"),
        ([[2**31]], OverflowError, "2147483648 does not fit in int32"),
        ([[2**70]], OverflowError, "does not fit in int32"),
        (np.array([[4294967301], [7]]), OverflowError, "4294967301 does not fit"),
        ([np.array([4294967301]), np.array([7])], OverflowError, "4294967301 does not fit"),
        (self_containing(), ValueError, "contains itself"),
        (deep(5000), ValueError, "nested more than 32 deep"),
        ([[{"a": 1}, {"b": 1}]], ValueError, "the same one or more fields"),
        ([np.ones((2, 3)), np.ones((1, 2))], ValueError, "ragged_rank"),
        ([np.ma.array([1, 2], mask=[0, 1])], TypeError, "mask would be lost"),
        (np.ones(3), ValueError, "from_lengths"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_rows(rows, error, text):
    with pytest.raises(error, match=f"^jragged.asarray: .*{text}"):
        jrg.asarray(rows)


# Faults in the call, which need no data to be seen.
IN_THE_CALL = [
    (ValueError, "a[:, None]", lambda x: x + jnp.ones(3)),
    (ValueError, "a[..., None]", lambda x: x[..., None] + x),
    (ValueError, "item axes differ", lambda x: (x[..., None] + jnp.ones(2)) + jnp.ones(3)),
    (ValueError, "3 rows and another 1", lambda x: x + jrg.asarray([[1]])),
    (ValueError, "step cannot be zero", lambda x: x[:, ::0]),
    (ValueError, "step cannot be zero", lambda x: x[::0]),
    (IndexError, "take_along_axis", lambda x: x[np.zeros((3, 1), int)]),
    (IndexError, "too many indices", lambda x: x[0, 0, 0]),
    (IndexError, "Indices are integers", lambda x: x[1.0]),
    (IndexError, "Use a Ragged one", lambda x: x[:, np.array([True])]),
    (IndexError, "a mask of size 2 meets an axis of size 1", lambda x: x[..., None][..., np.array([True, False])]),
    (IndexError, "one entry a row", lambda x: x[np.array([True, False])]),
    (KeyError, "no field 'a'", lambda x: x["a"]),
    (ValueError, "does not fit the selection", lambda x: x.at[:, 0].set(np.ones(2))),
    (ValueError, "has 3 items, but max_length is 0", lambda x: jrg.to_padded(x, max_length=0)),
    (ValueError, "axis 2 is out of range", lambda x: x.sum(2)),
    (ValueError, "innermost ragged axis", lambda x: jrg.sort(x, 0)),
    (ValueError, "innermost ragged axis", lambda x: jrg.random.categorical(jax.random.key(0), x, 0)),
    (ValueError, "cannot hold the fill value nan", lambda x: jrg.to_padded(x, fill_value=np.nan)),
    (ValueError, "has the fields ()", lambda x: jrg.to_padded(x, fill_value={"a": 0})),
    (OverflowError, "300 does not fit in int8", lambda x: jrg.append(x.astype(np.int8), 300)),
    (OverflowError, "capacity is 2147483648", lambda x: x.with_capacity(2**31)),
    (OverflowError, "too many for int32", lambda x: jrg.arange([2**30] * 4)),
    (TypeError, "strings", lambda x: jrg.asarray([[1]], dtype=str)),
    (TypeError, "strings", lambda x: x.astype("U3")),
    (TypeError, "ints or None as bounds", lambda x: x[0.5:]),
    (TypeError, "a number or an array", lambda x: jrg.full([1], None)),
    (TypeError, "a list of arrays", lambda x: jrg.concatenate([x, None])),
    (ValueError, "a vector for each member", lambda x: jrg.unflatten(jrg.stack([x, x]), [1, 2])),
    (OverflowError, "even with x64 on", lambda x: jrg.arange([2**31])),
    (TypeError, "not a constructor", lambda x: jrg.Ragged(x.values, x.offsets)),
    (TypeError, "to_padded", np.asarray),
    (ValueError, "jragged.any(x)", bool),
    (TypeError, "x.at[index].set", lambda x: x.__setitem__(0, 1)),
    (AttributeError, "immutable", lambda x: setattr(x, "values", None)),
    (TypeError, "max_length=", jax.jit(jrg.to_padded)),
    (TypeError, "max_length=", jax.jit(lambda x: x.sum(0))),
    (TypeError, "capacity=", jax.jit(lambda x: jrg.combinations(x, 2))),
    (TypeError, "capacity=", jax.jit(lambda x: jrg.arange(x.lengths))),
    (TypeError, "stays ragged", jax.jit(lambda x: x[0])),
    (TypeError, "Flatten outside jit", jax.jit(lambda x: jrg.flatten(x, 1))),
    (TypeError, "static_argnames", lambda x: jax.jit(jrg.combinations)(x, 2)),
]


@pytest.mark.parametrize(("error", "text", "function"), IN_THE_CALL, ids=[case[1] for case in IN_THE_CALL])
def test_a_wrong_call_shows_the_fix(error, text, function):
    with pytest.raises(error, match=f"jragged.*{re.escape(text)}"):
        function(jrg.asarray(X))


@pytest.mark.parametrize("function", [jrg.sum, jrg.sort, jrg.exp, lambda x: x + 1, lambda x: jrg.cumsum(x, 1)])
def test_records_have_no_arithmetic(function):
    with pytest.raises(TypeError, match="holds records"):
        function(jrg.asarray(RECORDS))


@pytest.mark.parametrize("function", [jrg.sum, lambda x: x * 2, lambda x: x.values])
def test_jax_vmap_over_rows_gives_no_result(function):
    # Three offsets and three values, so JAX itself sees nothing wrong.
    with pytest.raises(TypeError, match=r"Use jragged\.vmap"):
        jax.vmap(function)(jrg.asarray([[1], [2, 3]]))


def test_a_pair_that_was_not_unpacked():
    with pytest.raises(TypeError, match="Unpack it"):
        jrg.sum(jrg.top_k(jrg.asarray([[1.0]]), 1))
