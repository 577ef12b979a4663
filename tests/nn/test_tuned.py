"""The tuned kernels, as far as a CPU can take them.

Splash attention runs in interpret mode. tokamax's Mosaic kernels cannot, so its reference kernels get their arguments.
benchmarks/tests/test_budgets.py compiles the real ones for an H100.
"""

import contextlib
import functools
import importlib.util
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from layer_checks import close, normal
from platforms import as_on, text_for

import jragged as jrg
from jragged._kernels.tuned import attention as adapter, tpu

HALF, TOLERANCE = jnp.bfloat16, 2e-2
QUERIES, KEYS = [0, 90, 3, 0, 128, 1, 40, 70, 100, 17], [5, 20, 0, 0, 128, 77, 41, 110, 9, 60]
H100 = mock.Mock(platform="gpu", device_kind="NVIDIA H100 80GB HBM3", compute_capability="9.0", core_count=132)
needs_tokamax = pytest.mark.skipif(not importlib.util.find_spec("tokamax"), reason="it needs the tuned extra")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def _default_promotion():
    with jax.numpy_rank_promotion("allow"):
        yield


def with_an_h100():
    """tokamax chooses its kernels by the default device."""
    return mock.patch("jax.extend.backend.get_default_device", lambda: H100)


@contextlib.contextmanager
def on_references():
    import tokamax
    from tokamax._src.ops.attention import base, pallas_mosaic_gpu

    product = tokamax.ragged_dot_general

    def ragged_dot(left, right, lengths, dimensions, implementation):
        found = product(left, right, lengths, dimensions, implementation="xla")
        unwritten = jnp.arange(len(left))[:, None] >= lengths.sum()
        return jnp.where(unwritten, jnp.nan, found) if found.ndim == 2 else found

    with (
        mock.patch("jragged._kernels.tuned.nvidia.backend", mock.Mock(get_default_device=lambda: H100)),
        mock.patch.object(pallas_mosaic_gpu, "PallasMosaicGpuFlashAttention", base.DotProductAttention),
        mock.patch("tokamax.ragged_dot_general", ragged_dot),
    ):
        yield


@contextlib.contextmanager
def interpreted():
    from jax.experimental.pallas.ops.tpu.splash_attention import splash_attention_kernel as splash

    real = splash.SplashAttentionKernel.__init__
    with (
        mock.patch.object(
            splash.SplashAttentionKernel, "__init__", lambda *a, **k: real(*a, **k | {"interpret": True})
        ),
        mock.patch.object(tpu, "TPU_BLOCK", 128),
    ):
        yield


@pytest.fixture(params=[pytest.param("gpu", marks=needs_tokamax), "tpu"])
def tuned(request, caplog):
    """Calls a function on the tuned kernels, and checks that just the kernels `ran` were taken."""

    def call(function, *operands, ran):
        caplog.clear()
        jax.clear_caches()
        stand_in = on_references if request.param == "gpu" else interpreted
        with stand_in(), as_on(request.param, "tuned"), jrg.options(explain=True):
            result = jax.jit(function)(*operands)
        assert set(re.findall(r"(\w+)\(.* runs the tuned", caplog.text)) == set(ran), caplog.text
        return result

    return call


def ragged(seed, lengths, *item, spare=21):
    return jrg.from_lengths(normal(seed, (sum(lengths) + spare, *item), sum(lengths)), np.array(lengths)).astype(HALF)


def with_gradient(function, x, *others):
    """The buffer of a result, and the gradient of the sum of its squares. Spare slots hold zeros."""

    def loss(operands):
        result = function(*operands)
        return (result.astype(float) ** 2).sum(), jrg.to_padded(result, max_length=128)

    def buffers(values):
        operands = [
            y.with_values(v) if isinstance(y, jrg.Ragged) else v for y, v in zip((x, *others), values, strict=True)
        ]
        return loss(operands)

    return jax.grad(buffers, has_aux=True)([getattr(y, "values", y) for y in (x, *others)])


def attend(q, k, v, **options):
    return with_gradient(functools.partial(jrg.nn.attention, **options), q, k, v)


def self_attend(x, k, v, **options):
    return attend(x, x.with_values(k.values), x.with_values(v.values), **options)


def by_definition(function, *operands):
    widened = jax.tree.map(lambda x: x.astype(float) if x.dtype == HALF else x, operands)
    with jrg.options(kernels="xla"):
        return jax.jit(function)(*widened)


ATTENTION, PRODUCTS = ["attention", "attention_backward"], ["matmul", "outer"]


@pytest.mark.parametrize(
    ("is_self", "options"),
    [
        (True, {}),
        (True, {"max_length": 128, "scale": 0.3}),
        (True, {"max_length": 128, "is_causal": True}),
        (True, {"local_window_size": (30, 2)}),
        (False, {"is_causal": True}),
        (False, {"is_causal": True, "align": "end", "local_window_size": 7}),
        (False, {"max_length": 128, "local_window_size": (3, 50), "align": "end"}),
    ],
    ids=str,
)
@pytest.mark.thorough
def test_attention_is_its_definition(tuned, is_self, options):
    # The buffers of the bounded cross-attention are large enough to be cut into windows.
    lengths, spare = QUERIES if is_self else KEYS, 400 if "max_length" in options else 21
    q, k, v = ragged(0, QUERIES, 4, 32, spare=spare), *(ragged(d, lengths, 2, d, spare=spare) for d in (32, 64))
    function = functools.partial(self_attend if is_self else attend, **options)
    close(tuned(function, q, k, v, ran=ATTENTION), by_definition(function, q, k, v), TOLERANCE)


@pytest.mark.parametrize("lengths", [[0, 0], [1], [128, 128]], ids=str)
@pytest.mark.thorough
def test_attention_on_full_and_empty_buffers(tuned, lengths):
    qkv = [ragged(i, lengths, 1, 64, spare=0 if any(lengths) else 3) for i in range(3)]
    close(tuned(self_attend, *qkv, ran=ATTENTION), by_definition(self_attend, *qkv), TOLERANCE)


def test_what_is_not_finite_stays_in_its_row(tuned):
    clean = [ragged(i, [3, 5, 4, 6, 2], 1, 32) for i in range(3)]
    damage = zip(clean, [(0, np.inf), (4, np.nan), (9, 3e38)], strict=True)
    dirty = [x.with_values(x.values.at[slot].set(value)) for x, (slot, value) in damage]
    (gradients, result), (expected_gradients, expected) = (tuned(attend, *xs, ran=ATTENTION) for xs in (dirty, clean))
    assert np.isnan(result[:3, :3].astype(float)).all() and np.array_equal(result[3:], expected[3:])
    for found, wanted in zip(gradients, expected_gradients, strict=True):
        assert np.isnan(found[:12].astype(float)).all() and np.array_equal(found[12:], wanted[12:])


@pytest.mark.thorough
def test_second_derivatives_are_right(tuned):
    def curvature(x):
        def gradient(values):
            return jax.grad(lambda v: (jrg.nn.attention(*[x.with_values(v)] * 3).astype(float) ** 2).sum())(values)

        return jax.grad(lambda values: (gradient(values).astype(float) ** 2).sum())(x.values)

    x = ragged(0, [3, 0, 9], 1, 32) / 2
    close(tuned(curvature, x, ran=["attention"]), by_definition(curvature, x), 2 * TOLERANCE)


def test_products_are_their_definition_and_keep_nan_in_its_row(tuned):
    function = functools.partial(with_gradient, lambda x, w: x @ w)
    x, w = ragged(0, QUERIES, 128), jnp.asarray(normal(1, (len(QUERIES), 128, 256)) / 10, HALF)
    (dx, dw), result = found = tuned(function, x, w, ran=PRODUCTS)
    close(found, by_definition(function, x, w), TOLERANCE)
    (bad_dx, bad_dw), bad = tuned(function, x.with_values(x.values.at[91].set(np.nan)), w, ran=PRODUCTS)
    assert np.isnan(bad_dw[2].astype(float)).all() and np.array_equal(np.delete(bad_dw, 2, 0), np.delete(dw, 2, 0))
    assert np.array_equal(np.delete(bad, 2, 0), np.delete(result, 2, 0))
    assert np.array_equal(np.delete(bad_dx, 91, 0), np.delete(dx, 91, 0))


def layers(x):
    def block(x):
        mixed = jrg.nn.attention(x, x, x, max_length=128)
        return x.with_values(mixed.values.reshape(-1, 128)) @ jnp.ones((x.nrows, 128, 128), x.dtype) / 128

    return with_gradient(block, x)


def stack_on(devices):
    mesh = jax.make_mesh((len(devices),), ("batch",), (jax.sharding.AxisType.Auto,), devices=devices)
    stack = jrg.stack([ragged(i, [3 + i, 0, 9 - i], 2, 64) for i in range(len(devices))])
    spec = PartitionSpec("batch")
    sharded = jax.shard_map(jax.vmap(layers), mesh=mesh, in_specs=spec, out_specs=spec)
    return jax.device_put(stack, NamedSharding(mesh, spec)), sharded


@pytest.mark.thorough
def test_stacks_under_vmap(tuned, cpus):
    stack = jax.device_put(stack_on(cpus[:2])[0], cpus[0])
    found = tuned(jax.vmap(layers), stack, ran=[*ATTENTION, "matmul"])
    close(found, by_definition(jax.vmap(layers), stack), TOLERANCE)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("platform", ["tpu", pytest.param("cuda", marks=needs_tokamax)])
def test_sharded_stacks_lower_with_the_kernels_and_no_collective(cpus, platform, x64):
    stack, sharded = stack_on(cpus)
    with jrg.options(kernels="tuned", checks=False), with_an_h100(), jax.enable_x64(x64):
        text = text_for(platform, jax.jit(sharded).trace(stack))
        assert "tpu_custom_call" in text or "mosaic_gpu" in text
        assert not re.search(r"stablehlo\.(all_|collective_)", text)
        assert not re.search("tpu_custom_call|mosaic_gpu", text_for(platform, jax.jit(jax.vmap(layers)).trace(stack)))


def test_splash_visits_only_the_blocks_that_hold_a_row():
    x = ragged(0, [128] * 6 + [256], 1, 64, spare=0)
    params = {"before": None, "after": None, "from_end": False, "is_self": True, "max_length": None}
    layout = adapter._layout(x.values, x.values, x.offsets, x.offsets, params)
    kernel = "jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_kernel.SplashAttentionKernel"
    with mock.patch(kernel) as made, mock.patch.object(tpu, "TPU_BLOCK", 128):
        made.return_value.return_value = None
        for bound, steps in ((None, 8), (256, 5)):
            tpu._splash(*[x.values] * 3, layout._replace(max_length=bound), 1.0, save_residuals=False)
            assert [(table.block_mask.size, table.block_mask.sum()) for table in made.call_args.args] == [
                (8 * steps, 10)
            ] * 3


X = ragged(0, [3, 1], 2, 64)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: jrg.nn.attention(*[x.astype(float)] * 3), "not float32"),
        (lambda x: jrg.nn.attention(*[x[..., :5]] * 3), "not of 5"),
        (lambda x: jrg.nn.attention(x, x, x, scale=-1.0), "positive scale"),
        (lambda x: jrg.nn.attention(x, x, x, score_mod=lambda score, *_: -score), "score_mod"),
        (lambda x: jrg.nn.attention(x, x, x, dropout_rate=0.5, key=jax.random.key(0)), "dropout"),
        (lambda x: jrg.nn.KVCache.empty(2, 8, 2, 64, dtype=HALF).append(x, x).attend(x), "KVCache"),
        (lambda x: x[:, :, 0] @ jnp.ones((2, 64, 128), HALF), "multiples of 128"),
        (lambda x: attend(*[jrg.asarray(x, capacity=4096)] * 3), "needs max_length"),
        (lambda x: jrg.nn.attention(x, x, x), "needs an NVIDIA GPU"),
    ],
)
def test_what_a_kernel_lacks_falls_to_xla_with_its_reason(caplog, function, reason):
    with jrg.options(kernels="tuned", explain=True, checks=False):
        text_for("cuda", jax.jit(function).trace(X))
    assert re.search(f"runs the xla kernel, and not the tuned kernel: .*{reason}", caplog.text)


@pytest.mark.parametrize(("max_length", "fits"), [(512, True), (2**16, False), (None, False)])
def test_a_loose_bound_does_not_lift_the_limit_on_splashs_tables(caplog, max_length, fits):
    def layer(values):
        return jrg.nn.attention(*[jrg.from_lengths(values, [3, 1])] * 3, max_length=max_length)

    with jrg.options(kernels="tuned", explain=True, checks=False):
        text = text_for("tpu", jax.jit(layer).trace(jax.ShapeDtypeStruct((2**20, 1, 64), HALF)))
    assert ("tpu_custom_call" in text) == fits
    assert ("scalar memory" in caplog.text) != fits


def test_a_missing_extra_names_the_command(monkeypatch):
    monkeypatch.setitem(importlib.sys.modules, "tokamax", None)
    with (
        jrg.options(kernels="tuned"),
        with_an_h100(),
        pytest.warns(UserWarning, match=r"install '\.\[tuned]'"),
    ):
        text_for("cuda", jax.jit(lambda x: jrg.nn.attention(x, x, x, scale=0.7)).trace(X))


def test_on_a_cpu_it_is_the_best_set_there(caplog):
    with jrg.options(kernels="tuned", explain=True):
        best = jrg.kernels()
        assert jrg.nn.attention(X, X, X).shape == X.shape
    assert best == ("xla" if jrg._kernels.native.library.load() is None else "native")
    assert re.search(rf"attention\(bfloat16\[25, 2, 64].* on cpu runs the {best} kernel\.", caplog.text)
    caplog.clear()
    jrg.nn.attention(X, X, X)
    assert not caplog.text
