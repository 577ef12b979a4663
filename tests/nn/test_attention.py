"""`nn.attention` against dense attention under a block mask, and against `jax.nn.dot_product_attention`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layer_checks import agree, close, each_transform, normal, offsets_of, rows_of, value_and_vjp

import jragged as jrg

Q_SLOTS, K_SLOTS, HEADS, KEY_HEADS, DIM, V_DIM = 330, 300, 4, 2, 8, 5

# The lengths of the query rows and of the key rows.
LAYOUTS = [
    ([3, 0, 150, 32, 1, 33], [3, 0, 150, 32, 1, 33]),
    ([5, 70, 0, 140, 9, 0], [0, 3, 40, 200, 0, 0]),
    ([0, 0, 330, 0, 0, 0], [0, 0, 300, 0, 0, 0]),
    ([1, 1, 1, 1, 1, 1], [64, 65, 1, 2, 97, 31]),
    ([0, 0, 0, 0, 0, 0], [4, 0, 0, 0, 0, 1]),
    ([4, 0, 0, 0, 0, 1], [0, 0, 0, 0, 0, 0]),
]


@functools.cache
def layer(**options):
    def run(offsets, q, k, v):
        keys = jrg.from_offsets(k, offsets[1])
        return jrg.nn.attention(jrg.from_offsets(q, offsets[0]), keys, keys.with_values(v), **options).values

    return run


def oracle(visible, q, k, v):
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    logits = jnp.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1]).astype(np.float32)
    weights = jax.nn.softmax(jnp.where(visible[None], logits, -1e30)) * visible[None]
    return jnp.einsum("hqk,khd->qhd", weights, v)


def visibility(layout, before=10**6, after=10**6):
    rows = [rows_of(lengths, size) for lengths, size in zip(layout, (Q_SLOTS, K_SLOTS), strict=True)]
    i, j = (np.arange(len(row)) - offsets_of(lengths)[row] for row, lengths in zip(rows, layout, strict=True))
    ahead = j[None] - i[:, None]
    return (rows[0][:, None] == rows[1]) & (rows[1] >= 0) & (-before <= ahead) & (ahead <= after)


def arrays(layout, dtype=np.float32, seed=0):
    n, m = map(sum, layout)
    shapes = [((Q_SLOTS, HEADS, DIM), n), ((K_SLOTS, KEY_HEADS, DIM), m), ((K_SLOTS, KEY_HEADS, V_DIM), m)]
    primals, tangents = (tuple(normal(seed + s + i, *x, dtype) for i, x in enumerate(shapes)) for s in (0, 3))
    return primals, tangents, normal(seed + 6, (Q_SLOTS, HEADS, V_DIM), n, dtype)


def offsets(layout):
    return tuple(map(offsets_of, layout))


@each_transform
def test_values_and_derivatives(kernels, transform):
    for layout in LAYOUTS:
        agree(transform, layer(), offsets(layout), oracle, visibility(layout), arrays(layout))


@pytest.mark.parametrize(
    ("options", "band"),
    [({"is_causal": True}, {"after": 0}), ({"local_window_size": (40, 2)}, {"before": 40, "after": 2})],
    ids=["causal", "window"],
)
def test_masks(kernels, options, band):
    for layout in LAYOUTS:
        agree(value_and_vjp, layer(**options), offsets(layout), oracle, visibility(layout, **band), arrays(layout))


def test_bfloat16_is_rounded_only_at_the_ends(kernels):
    layout = LAYOUTS[0]
    given = arrays(layout, jnp.bfloat16)
    found = value_and_vjp(layer(), offsets(layout), *given)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(found)} == {"bfloat16"}
    agree(value_and_vjp, layer(), offsets(layout), oracle, visibility(layout), given, tolerance=2**-7)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("operand", range(4), ids=["q", "k", "v", "cotangent"])
def test_a_poisoned_row_reaches_no_other(kernels, operand, poison):
    layout = LAYOUTS[0]
    primals, tangents, cotangent = arrays(layout)
    before = value_and_vjp(layer(), offsets(layout), primals, tangents, cotangent)
    [*primals, cotangent][operand][3:153] = poison
    after = value_and_vjp(layer(), offsets(layout), primals, tangents, cotangent)
    assert not all(np.isfinite(leaf[3:153]).all() for leaf in jax.tree.leaves(after))
    for a, b in zip(jax.tree.leaves(after), jax.tree.leaves(before), strict=True):
        np.testing.assert_array_equal(np.delete(a, slice(3, 153), 0), np.delete(b, slice(3, 153), 0))


def test_large_logits_do_not_overflow(kernels):
    layout = LAYOUTS[0]
    (q, k, v), tangents, cotangent = arrays(layout)
    given = (np.round(q * 30), np.round(k * 30), v), tangents, cotangent
    found, gradients = value_and_vjp(layer(), offsets(layout), *given)
    close(found, oracle(visibility(layout), *map(np.nan_to_num, given[0])), 1e-3)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.parametrize(
    "options",
    [{"scale": 0.7, "local_window_size": 1}, {"is_causal": True, "local_window_size": (2, 5), "scale": -1}],
    ids=["window", "causal window"],
)
def test_options_mean_what_they_do_in_jax(options):
    q, k, v = normal(0, (2, 6, 4, 8)), normal(1, (2, 6, 2, 8)), normal(2, (2, 6, 2, 8))
    found = jrg.nn.attention(*map(jrg.asarray, (q, k, v)), **options)
    close(found.values.reshape(q.shape), jax.jit(functools.partial(jax.nn.dot_product_attention, **options))(q, k, v))


def test_a_learned_scale_gets_no_gradient_from_spare_slots():
    x = normal(0, (9, 1, 4), 6)
    rows = jrg.from_lengths(x, [3, 3])
    found = jax.jit(jax.grad(lambda s: jrg.nn.attention(rows, rows, rows, scale=s).sum()))(0.3)
    dense = x[:6].reshape(2, 3, 1, 4)
    close(found, jax.jit(jax.grad(lambda s: jax.nn.dot_product_attention(dense * s, dense, dense, scale=1).sum()))(0.3))


def test_vmap_over_values_and_offsets(kernels):
    layouts = LAYOUTS[:3]
    members = [(offsets(layout), *arrays(layout, seed=i)) for i, layout in enumerate(layouts)]
    found = jax.vmap(functools.partial(value_and_vjp, layer()))(*jax.tree.map(lambda *xs: np.stack(xs), *members))
    for i, member in enumerate(members):
        close(jax.tree.map(lambda leaf, i=i: np.asarray(leaf)[i], found), value_and_vjp(layer(), *member))


def dense_self_attention(row, keys=None):
    keys = row if keys is None else keys
    weights = np.exp(np.einsum("qhd,khd->hqk", row, keys) / np.sqrt(row.shape[-1]))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), keys)


def test_a_stack_of_queries_shares_its_keys():
    members = [[normal(i + n, (n, 1, 4)) for n in lengths] for i, lengths in enumerate([(2, 3), (4, 1)])]
    keys = [normal(7, (3, 1, 4)), normal(8, (2, 1, 4))]
    found = jrg.nn.attention(jrg.stack([jrg.asarray(m) for m in members]), jrg.asarray(keys), jrg.asarray(keys))
    assert found.shape == (2, 2, None, 1, 4)
    for values, member in zip(np.asarray(found.values), members, strict=True):
        close(values, np.concatenate([*map(dense_self_attention, member, keys)]))


def test_a_sharded_stack_is_not_gathered(kernels):
    rows = [normal(n, (n, 1, 4)) for n in (40, 3, 1, 7, 2)]
    mesh = jax.make_mesh((4,), ("data",))
    stack, is_real_row = jrg.shard(jrg.asarray(rows), jax.NamedSharding(mesh, jax.P("data")))
    program = jax.jit(lambda x: jrg.nn.attention(x, x, x)).lower(stack).compile()
    assert "all-gather" not in program.as_text()
    close(jrg.unshard(program(stack), is_real_row).values, np.concatenate([*map(dense_self_attention, rows)]))


def test_nested_rows_attend_inside_the_innermost_axis():
    rows = [normal(n, (n, 1, 4)) for n in (2, 3, 1)]
    x = jrg.from_lengths(jrg.asarray(rows), [1, 0, 2])
    found = jrg.nn.attention(x, x, x)
    assert found.shape == (3, None, None, 1, 4)
    close(found.flat_values, np.concatenate([*map(dense_self_attention, rows)]))


@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=["no rows", "no slots"])
def test_zero_sizes(kernels, lengths):
    x = jrg.from_lengths(np.zeros((0, 2, 4), np.float32), lengths)
    loss = jax.value_and_grad(lambda v: jrg.nn.attention(*[x.with_values(v)] * 3).sum())
    value, gradient = jax.jit(loss)(x.values)
    assert value == 0 and gradient.shape == (0, 2, 4)


def test_a_very_long_row_needs_under_a_gigabyte(kernels):
    values = jax.ShapeDtypeStruct((16_384 + 1_000 * 32, 2, 64), jnp.float32)
    bounds = jax.ShapeDtypeStruct((1_002,), jnp.int32)
    program = value_and_vjp.lower(layer(), (bounds, bounds), (values,) * 3, (), values).compile()
    assert program.memory_analysis().temp_size_in_bytes < 10**9


def ones(*item, lengths=(2, 1)):
    return jrg.from_lengths(np.ones((sum(lengths), *item), np.float32), lengths)


@pytest.mark.parametrize(
    "items",
    [
        [(4,), (4,), (4,)],
        [(2, 4), (2, 3), (2, 4)],
        [(3, 4), (2, 4), (2, 4)],
        [(2, 4), (2, 4), (1, 4)],
        [(2, 4), (0, 4), (0, 4)],
        [(2, 0), (2, 0), (2, 4)],
    ],
)
def test_bad_shapes(items):
    with pytest.raises(ValueError, match=r"jragged.nn.attention: got the shapes \(2, None"):
        jrg.nn.attention(*(ones(*item) for item in items))


def test_bad_rows():
    x = ones(2, 4)
    with pytest.raises(ValueError, match="got the shapes"):
        jrg.nn.attention(x, *[ones(2, 4, lengths=[3])] * 2)
    with pytest.raises(ValueError, match="different row lengths: row 0 has 2 items in one and 1"):
        jrg.nn.attention(x, x, ones(2, 4, lengths=[1, 2]))


def test_bad_operands_and_options():
    x = ones(2, 4)
    with pytest.raises(TypeError, match="q must be a Ragged"):
        jrg.nn.attention(x.values, x, x)
    with pytest.raises(TypeError, match="v must be a Ragged"):
        jrg.nn.attention(x, x, x.values)
    with pytest.raises(TypeError, match="holds records"):
        jrg.nn.attention(x, x.with_values({"a": x.values}), x)
    with pytest.raises(TypeError, match="must be real"):
        jrg.nn.attention(x, x.with_values(np.ones((3, 2, 4), np.complex64)), x)
    with pytest.raises(ValueError, match="local_window_size is -1"):
        jrg.nn.attention(x, x, x, local_window_size=(-1, 0))
    with pytest.raises(ValueError, match="one int or two"):
        jrg.nn.attention(x, x, x, local_window_size=(1, 2, 3))
    with pytest.raises(ValueError, match="scale must be a scalar"):
        jrg.nn.attention(x, x, x, scale=np.ones(4))
