"""The forms that kernels take on a GPU or TPU: they lower everywhere, and give the right results when a CPU runs them.

Nothing here runs on an accelerator.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from op_table import BY_NAME, OPS, assert_same, ragged, random_rows
from platforms import as_on, text_for
from sharded_ops import LAYERS, ONE_KEY, TABLE, shared_operands, with_gradient

import jragged as jrg

CALLS = {**{op.name: lambda x, axis, shared, op=op: op.fn(x, axis) for op in OPS}, **LAYERS, **ONE_KEY}
HOST_CALLS = re.compile(r"stablehlo\.(?:send|recv|infeed|outfeed)\b|callback")


def branchings(text):
    """The choices made at run time. `lax.platform_dependent` leaves one on a constant, which the compiler removes."""
    return len(re.findall(r"\n *\}, \{\n", text)) - text.count('"stablehlo.case"(%c')


def everything(x, shared):
    return {name: with_gradient(call, 1)(x, shared) for name, call in CALLS.items()}


@pytest.fixture(scope="module")
def traced():
    # The default settings, so that the native kernels are seen to stay on the CPU.
    return jax.jit(everything).trace(ragged(random_rows()), shared_operands())


@pytest.mark.parametrize("platform", ["tpu", "METAL"])
@pytest.mark.thorough
def test_where_nothing_raises_nothing_waits(traced, platform):
    if platform == "tpu":
        traced = jax.jit(jrg.checked(everything)).trace(ragged(random_rows()), shared_operands())
    text = text_for(platform, traced)
    assert not HOST_CALLS.search(text)
    assert not branchings(text)
    assert "jragged_" not in "".join(re.findall(r"custom_call @([\w.]+)", text))


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
@pytest.mark.thorough
def test_on_a_gpu_the_only_custom_calls_are_the_checks(traced, platform):
    calls = set(re.findall(r"custom_call @([\w.]+)", text_for(platform, traced)))
    assert {call for call in calls if "threefry" not in call} == {"xla_ffi_python_gpu_callback"}


@pytest.mark.thorough
def test_a_sharded_stack_lowers_for_tpu(cpus):
    mesh = jax.make_mesh((2,), ("data",), devices=cpus[:2])
    stack = jrg.stack([ragged(random_rows())] * 2).to_device(jax.NamedSharding(mesh, jax.P("data")))
    calls = {**TABLE, **LAYERS, **ONE_KEY}.values()
    function = jax.jit(jrg.checked(lambda x, shared: [with_gradient(call, 2)(x, shared) for call in calls]))
    text = text_for("tpu", function.trace(stack, shared_operands()))
    assert not HOST_CALLS.search(text)
    assert not branchings(text)


@pytest.mark.thorough
def test_everything_can_be_exported():
    with jrg.options(kernels="xla"):
        export = jax.export.export(jax.jit(jrg.checked(everything)), platforms=("cpu", "cuda"))
        assert export(ragged(random_rows()), shared_operands()).serialize()


def test_no_op_waits_twice_on_a_gpu():
    x = jrg.asarray([[1.0, 2.0], [3.0]])
    y, index, key = x + 0, jnp.array([1, 0]), jax.random.key(0)
    calls = {
        "take": lambda x, y, index: jrg.take(x, index, 0, capacity=3),
        "getitem": lambda x, y, index: x[..., None][index, :, index[0]],
        "at": lambda x, y, index: x.at[index, 0].set(1.0),
        "where": lambda x, y, index: jrg.where(x.with_values(y.values > 0), x, y),
        "choice": lambda x, y, index: jrg.random.choice(key, x, 2, p=y),
        "from_lengths": lambda x, y, index: jrg.from_lengths(x.values, index),
        "attention": lambda x, y, index: jrg.nn.attention(*(a[..., None, None] for a in (x, y, x)), max_length=2),
    }
    waits = {name: branchings(text_for("cuda", jax.jit(call).trace(x, y, index))) for name, call in calls.items()}
    assert waits == dict.fromkeys(calls, 1)


@pytest.mark.parametrize("item", [(), (2, 3)])
@pytest.mark.thorough
def test_the_gpu_forms_against_the_oracles(item):
    ops = [op for op in OPS if op.items or not item]
    with as_on("gpu"):
        function = jax.jit(lambda x: {op.name: op.fn(x) for op in ops})
        for lengths in [(3, 0, 6, 1, 4, 0), (0,) * 6, (6, 6, 6, 2, 0, 0)]:
            rows = random_rows(lengths, item)
            for name, result in function(ragged(rows)).items():
                assert_same(result, BY_NAME[name].oracle(rows, item), name, 1e-4)


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_layers_and_their_gradients_agree_with_the_cpu(platform):
    names = ["attention", "matmul_a_row", "embedding_bag", "embedding_bag_max", "take_weights", "vmap_pairs"]

    def run():
        function = jax.jit(lambda x, shared: [with_gradient(LAYERS[name], 1)(x, shared) for name in names])
        return function(ragged(random_rows()), shared_operands())

    with as_on(platform):
        found = run()
    assert_same(found, run(), tolerance=1e-4)


def skewed(dtype, seed=0):
    """Rows that span no tile, one tile and several levels of tiles, with junk in the spare slots."""
    rng = np.random.default_rng(seed)
    lengths = rng.permutation([0] * 40 + [*rng.integers(1, 40, 300), 16, 256, 4096, 9000])
    flat = (rng.normal(size=lengths.sum()) * 20).astype(dtype)
    rows = np.split(flat, np.cumsum(lengths)[:-1])
    return rows, ragged(rows, len(flat) + 77, dtype)


def test_long_and_short_rows_together():
    rows, x = skewed(np.float32)
    with as_on("gpu"):
        found = jax.jit(lambda x: (x.sum(1), x.argmax(1), jrg.cumsum(x, 1), jrg.softmax(x), jrg.top_k(x, 3)[0]))(x)
    wide = [row.astype(float) for row in rows]
    np.testing.assert_allclose(found[0], [row.sum() for row in wide], atol=2e-3)
    assert found[1].tolist() == [row.argmax() if len(row) else -1 for row in rows]
    np.testing.assert_allclose(jrg.flatten(found[2], 1), np.concatenate([row.cumsum() for row in wide]), atol=2e-3)
    weights = np.concatenate([np.exp(row) / np.exp(row).sum() for row in wide])
    np.testing.assert_allclose(jrg.flatten(found[3], 1), weights, 1e-4, 1e-30)
    assert found[4].tolist() == [np.sort(row)[::-1][:3].tolist() for row in rows]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "uint32", "bool"])
def test_the_radix_sort_orders_as_jnp_does(dtype):
    special = [0.0, -0.0, np.nan, 1.0, -np.nan, -np.inf, -0.0, np.inf, -1.0, 1e-40, 0.0, -1e-40, 1.0]
    row = jnp.array(special if "float" in dtype else [3, -128, 0, 127, -1, 3, 0, 1]).astype(dtype)
    x = jrg.asarray([row[:3], row[:0], row])
    for descending in (False, True):
        with as_on("gpu"):
            order, ordered = jrg.argsort(x, descending=descending), jrg.sort(x, descending=descending)
        wanted = jnp.argsort(row, descending=descending)
        assert order[2].tolist() == wanted.tolist()
        in_order = np.asarray(row)[jnp.argsort(row)]
        assert np.asarray(ordered[2]).tobytes() == in_order[:: -1 if descending else 1].tobytes()


def test_softmax_in_one_fold_treats_infinities_as_jax_does():
    rows = [[-np.inf, 0.0, -np.inf], [np.inf, 1.0], [-np.inf] * 2, [np.nan, 1.0], [], [1e30, -1e30]]
    with as_on("gpu"):
        found = jrg.softmax(jrg.asarray(rows)), jrg.log_softmax(jrg.asarray(rows))
    assert_same(found, [[f(jnp.array(row)) for row in rows] for f in (jax.nn.softmax, jax.nn.log_softmax)])


def test_pairs_by_formula_in_a_row_of_millions():
    with as_on("gpu"):
        first, second = jrg.combinations(jrg.arange([3, 3000]), 2)
    wanted = np.concatenate([np.triu_indices(n, 1) for n in (3, 3000)], axis=1)
    np.testing.assert_array_equal([first.values, second.values], wanted)


@pytest.mark.parametrize(
    "options", [{}, {"max_length": 300}, {"max_length": 300, "is_causal": True}, {"local_window_size": (5, 9)}], ids=str
)
def test_attention_over_several_tiles(options):
    lengths = [0, 300, 1, 17, 0, 65, 64, *[5] * 13]
    q, k, v = (jrg.from_lengths(a, lengths) for a in jax.random.normal(jax.random.key(0), (3, 520, 2, 4)))

    def run():
        result, pullback = jax.vjp(
            lambda *xs: jrg.nn.attention(*map(q.with_values, xs), **options).values, q.values, k.values, v.values
        )
        return result, pullback(jnp.cos(result))

    with as_on("gpu"):
        found = jax.jit(run)()
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(jax.jit(run)()), strict=True):
        np.testing.assert_allclose(a[:512], b[:512], atol=2e-5)


def test_a_row_longer_than_max_length_raises():
    x = jrg.asarray([np.ones((3, 1, 2)), np.ones((1, 1, 2))])
    with pytest.raises(ValueError, match="the longest row has 3 items, but max_length is 2"):
        jrg.nn.attention(x[:, :1], x, x, max_length=2)


PRODUCTS = {
    "attention": lambda x, w: jrg.nn.attention(*[x[:, :, None]] * 3),
    "bounded attention": lambda x, w: jrg.nn.attention(*[x[:, :, None]] * 3, max_length=40),
    "a matrix for each row": lambda x, w: x @ w,
    "one matrix": lambda x, w: x @ w[0],
}


def products_of(name, dtype):
    def loss(values, w, x):
        return PRODUCTS[name](x.with_values(values), w).sum().astype(np.float32)

    x = jrg.from_lengths(jnp.ones((50, 8), dtype), [40, 10])
    return loss, (x.values, jnp.ones((2, 8, 8), dtype), x)


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_default_precision_inside_jit_reaches_every_product(name):
    loss, operands = products_of(name, np.float32)
    exact = jax.default_matmul_precision("highest")(loss)
    text = text_for("cuda", jax.jit(jax.value_and_grad(exact, (0, 1))).trace(*operands))
    dots = re.findall(r"stablehlo\.dot_general.*", text)
    assert len(dots) >= 3
    assert all("[HIGHEST, HIGHEST]" in dot for dot in dots)


@pytest.mark.parametrize("name", list(PRODUCTS)[:3])
def test_bfloat16_products_stay_bfloat16_and_sum_in_float32(name):
    loss, operands = products_of(name, jnp.bfloat16)
    text = text_for("cuda", jax.jit(jax.value_and_grad(loss, (0, 1))).trace(*operands))
    types = re.findall(
        r"stablehlo\.dot_general.*\(tensor<\S*?(b?f\d+)>, tensor<\S*?(b?f\d+)>\) -> tensor<\S*?(b?f\d+)>", text
    )
    assert set(types) == {("bf16", "bf16", "f32")}


def test_a_tpu_gets_ragged_dot():
    loss, operands = products_of("a matrix for each row", np.float32)
    assert "ragged_dot" in text_for("tpu", jax.jit(loss).trace(*operands))
