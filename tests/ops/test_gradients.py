"""Derivatives of every op against central differences of its NumPy oracle, with NaN in the spare slots."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from op_table import BY_NAME, CAPACITY, LENGTHS, OPS, as_lists, assert_same, ragged, random_rows

import jragged as jrg

SMOOTH = [op for op in OPS if op.differentiable]
SOME = [
    BY_NAME[name]
    for name in [
        "subtract_row_mean", "map_elements", "prod", "max", "std_ddof_fill", "logsumexp", "softmax", "log_softmax",
        "cumprod", "cummax", "associative_scan", "sort", "filter", "take_rows", "combinations_2_1",
    ]
]  # fmt: skip


def loss(op, x, values):
    """A sum in which each finite element of the result has its own weight and curvature."""
    result = op.fn(x.with_values(values))
    flat = (result.flat_values if isinstance(result, jrg.Ragged) else result).ravel()
    counts = jnp.isfinite(flat)
    if isinstance(result, jrg.Ragged):
        counts = jnp.arange(len(flat)) < jrg.ones_like(result, dtype=int).sum()
    return jnp.where(counts, jnp.sin(jnp.where(counts, flat, 0) / 4 + jnp.arange(len(flat))), 0).sum()


def reference_loss(op, lengths, flat):
    result = np.array(jax.tree.leaves(as_lists(op.oracle(np.split(flat, np.cumsum(lengths)[:-1])))), float)
    counts = np.isfinite(result)
    return np.sin(result[counts] / 4 + np.arange(len(result))[counts]).sum()


def slope(function, point, direction, step):
    return (function(point + step * direction) - function(point - step * direction)) / (2 * step)


def reference_gradient(op, lengths, flat):
    directions = np.eye(flat.size).reshape(flat.size, *flat.shape)
    function = functools.partial(reference_loss, op, lengths)
    return np.reshape([slope(function, flat, direction, 1e-6) for direction in directions], flat.shape)


def assert_gradient(found, expected, name, tolerance=1e-3):
    np.testing.assert_allclose(found[: len(expected)], expected, tolerance, tolerance, err_msg=name)
    np.testing.assert_array_equal(found[len(expected) :], 0, err_msg=f"{name}: the spare slots")


def gradients(ops):
    return lambda x: {op.name: jax.grad(functools.partial(loss, op, x))(x.values) for op in ops}


def test_first_order(kernels):
    function = jax.jit(gradients(SMOOTH))
    for lengths in [LENGTHS, (1, 2, 0, 6, 6, 5), (0,) * 6]:
        rows = random_rows(lengths)
        for name, found in function(ragged(rows)).items():
            assert_gradient(found, reference_gradient(BY_NAME[name], lengths, np.concatenate(rows)), name)


def test_item_axes_under_vmap(kernels):
    members = [random_rows(lengths, (2,)) for lengths in [LENGTHS, (2, 2, 0, 0, 1, 3)]]
    for name, found in jax.jit(jax.vmap(gradients(SOME)))(jrg.stack([ragged(rows) for rows in members])).items():
        for one, rows in zip(np.asarray(found), members, strict=True):
            assert_gradient(one, reference_gradient(BY_NAME[name], [*map(len, rows)], np.concatenate(rows)), name)


@pytest.mark.parametrize("name", ["softmax", "median", "map_elements", "take_rows", "append", "from_padded"])
def test_without_jit(name):
    rows = random_rows()
    found = gradients([BY_NAME[name]])(ragged(rows))[name]
    assert_gradient(found, reference_gradient(BY_NAME[name], LENGTHS, np.concatenate(rows)), name)


def test_forward_mode_and_second_order(kernels):
    rows = random_rows()
    x, flat = ragged(rows), np.concatenate(rows)
    direction = np.cos(np.arange(len(flat)))
    tangent = np.append(direction, [np.nan] * (CAPACITY - len(flat))).astype(np.float32)

    def derivatives(op, x):
        function = functools.partial(loss, op, x)
        twice = jax.grad(lambda values: jax.grad(function)(values)[: len(flat)] @ direction)
        return jax.jvp(function, [x.values], [tangent])[1], twice(x.values)

    for name, (first, second) in jax.jit(lambda x: {op.name: derivatives(op, x) for op in SOME})(x).items():
        gradient = functools.partial(reference_gradient, BY_NAME[name], LENGTHS)
        np.testing.assert_allclose(first, gradient(flat) @ direction, 1e-3, 1e-3, err_msg=name)
        assert_gradient(second, slope(gradient, flat, direction, 1e-4), name, 1e-2)


def test_scan_and_remat():
    members = [random_rows(lengths) for lengths in [LENGTHS, (2, 2, 0, 0, 1, 3)]]
    stack = jrg.stack([ragged(rows) for rows in members])
    ops = SOME[::2]

    def total(values, stack):
        step = jax.checkpoint(lambda total, x: (total + sum(loss(op, x, x.values) for op in ops), None))
        return lax.scan(step, 0.0, stack.with_values(values))[0]

    for found, rows in zip(jax.jit(jax.grad(total))(stack.values, stack), members, strict=True):
        expected = sum(reference_gradient(op, [*map(len, rows)], np.concatenate(rows)) for op in ops)
        assert_gradient(found, expected, "scan")


PARAMETRISED = {
    "multiply": lambda w, x: (w * x).sum(),
    "pow": lambda w, x: (x**w).sum(),
    "sqrt": lambda w, x: jrg.sqrt(w * (x - 1)).sum(),
    "per row": lambda w, x: (x / (w * jnp.ones((2, 1)))).sum(),
    "map_elements": lambda w, x: jrg.map_elements(lambda v: jnp.sqrt(w * (v - 1)), x).sum(),
    "associative_scan": lambda w, x: jrg.associative_scan(lambda a, b: a + b + w * jnp.log(a * b), x, 1).sum(),
}
BY_HAND = {
    "multiply": lambda w: w * 9,
    "pow": lambda w: 2**w + 3**w + 4**w,
    "sqrt": lambda w: jnp.sqrt(w) * (1 + 2**0.5 + 3**0.5),
    "per row": lambda w: 9 / w,
    "map_elements": lambda w: jnp.sqrt(w) * (1 + 2**0.5 + 3**0.5),
    "associative_scan": lambda w: 11 + w * np.log(6),
}


@pytest.mark.parametrize("name", PARAMETRISED)
def test_spare_slots_never_reach_a_shared_parameter(name):
    def both(function):
        return jax.jit(lambda *x: (jax.grad(function)(1.5, *x), jax.grad(jax.grad(function))(1.5, *x)))

    function, values = both(PARAMETRISED[name]), np.array([2, 3, 4, np.nan, np.nan], np.float32)
    assert_same(function(jrg.from_lengths(values, [2, 1])), both(BY_HAND[name])())
    assert_same(function(jrg.from_lengths(values * np.nan, [0, 0])), [0, 0])


def test_a_nan_row_leaves_the_gradients_of_other_rows_alone(kernels):
    ops = [op for op in SOME if op.inside_rows]
    rows = random_rows()
    clean = jax.jit(gradients(ops))
    poisoned = [np.full_like(row, np.nan) if i == 2 else row for i, row in enumerate(rows)]
    others = np.repeat(np.arange(6), LENGTHS) != 2
    before, after = clean(ragged(rows)), clean(ragged(poisoned))
    for op in ops:
        found, expected = (np.asarray(result[op.name])[: len(others)][others] for result in (after, before))
        np.testing.assert_array_equal(found, expected, err_msg=op.name)


def test_std_is_flat_on_a_constant_row(kernels):
    x = jrg.asarray([[2.0, 2.0], [], [1.0, 3.0]])
    assert_same(jax.grad(lambda v: x.with_values(v).std(1, fill_value=0).sum())(x.values), [0, 0, -0.5, 0.5])
