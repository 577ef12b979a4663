"""Public ops on the tuned set as it is on a GPU, with the PTX kernels in the emulator and XLA in place of cuDNN."""

import contextlib
import functools
import re
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from emulator import COMPILER, emulating
from jax.sharding import NamedSharding, PartitionSpec
from op_table import assert_same
from platforms import as_on, text_for

import jragged as jrg
from jragged._kernels.tuned import cudnn, trial
from jragged._kernels.tuned.ptx import table

needs_emulator = pytest.mark.skipif(COMPILER is None, reason="the emulator needs g++")
TARGET = "__gpu$xla.gpu.ptx"


def ragged(lengths, *item, seed=0, dtype=np.float32):
    values = np.random.default_rng(seed).standard_normal((sum(lengths) + 7, *item), np.float32)
    values[sum(lengths) :] = np.nan
    return jrg.from_lengths(values, np.array(lengths)).astype(dtype)


def with_gradient(function):
    def both(x):
        def loss(values):
            result = function(x.with_values(values))
            return ((result.astype(float) + 1) ** 2).sum(), result

        return jax.grad(loss, has_aux=True)(x.values)

    return both


def bag(x):
    ids = x.with_values(jnp.arange(x.capacity) * 7 % 40)
    return jrg.nn.embedding_bag(x.values[:40], ids, weights=x[..., 0], mode="mean")


@needs_emulator
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (lambda x: x.mean(1, fill_value=0), {"reduce", "expand"}),
        (lambda x: x.max(1, initial=0), {"reduce", "expand"}),
        (lambda x: x - x.sum(1, keepdims=True) / 100, {"reduce", "expand"}),
        (lambda x: jrg.cumsum(x, 1), {"scan", "scan_back"}),
        (lambda x: jrg.cummax(x, 1), {"scan", "hold_back"}),
        (lambda x: jrg.softmax(x, 1), {"softmax", "softmax_jvp"}),
        (lambda x: jrg.nn.embedding_bag(x.values[:9], x.with_values(jnp.arange(x.capacity) % 9)), {"bag_sum"}),
        (bag, {"bag_sum", "row_ids"}),
    ],
)
def test_ops_and_their_gradients_run_on_the_kernels(caplog, function, kernels):
    x = ragged([3, 0, 700, 1, 40], 5)
    with emulating(), as_on("gpu", "tuned"), jrg.options(explain=True):
        found = jax.block_until_ready(jax.jit(with_gradient(function))(x))
    assert set(re.findall(r"(\w+)\(.* runs the tuned", caplog.text)) >= kernels
    assert "not the tuned" not in caplog.text
    assert_same(found, jax.jit(with_gradient(function))(x), tolerance=1e-3)


@needs_emulator
@pytest.mark.thorough
def test_a_mean_is_one_fold():
    x = jrg.asarray([[1, 2], [], [6]])
    with emulating() as emulator, as_on("gpu", "tuned"), jrg.options(checks=False):
        assert jax.jit(lambda x: x.mean(1, fill_value=-1))(x).tolist() == [1.5, -1, 6]
    assert len(emulator.requested) == 2 and "fdiv" in emulator.programs[0]
    with jrg.options(kernels="tuned"):
        assert_same(x.mean(1), [1.5, np.nan, 6])


@needs_emulator
@pytest.mark.thorough
@pytest.mark.parametrize("x64", [False, True])
def test_a_stack_takes_no_more_launches_than_one_member(x64):
    stack = jrg.stack([jrg.stack([ragged([300 + i, 0, 9 - j], 9, seed=i + j) for i in range(3)]) for j in range(2)])
    function = jax.vmap(jax.vmap(lambda x: (x.argmax(1), jrg.cumsum(x, 1))))
    with jax.enable_x64(x64):
        with emulating() as emulator, as_on("gpu", "tuned"):
            found = jax.block_until_ready(jax.jit(function)(stack))
        assert len(emulator.requested) == 2 + 3
        assert_same(found, function(stack), tolerance=1e-4)


@pytest.fixture
def passed_trial():
    with (
        mock.patch.object(table, "why_unusable", lambda: None),
        jrg.options(kernels="tuned", explain=True, checks=False),
    ):
        yield


@pytest.mark.both_jax
def test_under_shard_map_each_device_launches_its_own(passed_trial, cpus, caplog):
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,), devices=cpus[:2])
    spec = PartitionSpec("batch")
    stack = jax.device_put(jrg.stack([ragged([3, 4])] * 2), NamedSharding(mesh, spec))
    sums = jax.vmap(lambda x: x.sum(1))
    text = text_for("cuda", jax.jit(jax.shard_map(sums, mesh=mesh, in_specs=spec, out_specs=spec)).trace(stack))
    assert text.count(TARGET) == 2 and not re.search(r"stablehlo\.(all_|collective_|while)", text)
    assert TARGET not in text_for("cuda", jax.jit(sums).trace(stack))
    assert "needs a shard_map" in caplog.text


@pytest.mark.parametrize(
    ("platform", "shape", "dtype", "reason"),
    [
        ("tpu", (9,), np.float32, "NVIDIA"),
        ("cuda", (9,), np.float16, "not float16"),
        ("cuda", (9, 0), np.float32, "empty"),
        ("cuda", (2**21, 2**10), np.float32, "at most 1,073,741,824 elements"),
    ],
)
def test_what_the_kernels_lack_falls_to_xla(passed_trial, caplog, platform, shape, dtype, reason):
    traced = jax.jit(lambda values: jrg.from_lengths(values, [2, 3]).sum(1)).trace(jax.ShapeDtypeStruct(shape, dtype))
    assert TARGET not in text_for(platform, traced)
    assert re.search(f"runs the xla kernel, and not the tuned kernel: .*{reason}", caplog.text)


@pytest.mark.both_jax
def test_an_exported_program_holds_no_ptx(passed_trial):
    function = jax.jit(lambda values: jrg.from_lengths(values, [2, 3]).sum(1))
    assert TARGET in text_for("cuda", function.trace(np.ones(5)))
    assert TARGET not in jax.export.export(function, platforms=["cuda"])(np.ones(5, np.float32)).mlir_module()


@contextlib.contextmanager
def first_use():
    """The kernels have not been tried yet, and the CPU is taken for a GPU."""
    with (
        mock.patch.object(trial, "nvidia_gpu", lambda: jax.devices("cpu")[0]),
        mock.patch.object(table, "why_unusable", trial.on_first_use("segment kernels", table._try_out)),
        as_on("gpu", "tuned"),
    ):
        yield


@pytest.mark.thorough
def test_where_xla_lacks_the_target_the_set_falls_back_with_one_message():
    x = jrg.asarray([[1.0, 2.0], [], [4.0]])
    with first_use(), pytest.warns(RuntimeWarning, match=r"does without its segment kernels.*xla\.gpu\.ptx") as caught:
        assert jax.jit(lambda x: x.sum(1))(x).tolist() == [3, 0, 4]
        assert jax.jit(lambda x: jrg.cumsum(x, 1))(x).tolist() == [[1, 3], [], [4]]
    assert len(caught) == 1


@needs_emulator
@pytest.mark.thorough
def test_the_trial_passes_right_kernels_and_refuses_wrong_ones():
    with emulating() as emulator, first_use():
        assert table.why_unusable() is None
    with emulating() as emulator, first_use(), pytest.warns(RuntimeWarning, match="failed its trial"):
        emulator.edit = lambda assembly: assembly.replace("fadd", "fsub")
        assert "AssertionError" in table.why_unusable()


@pytest.mark.parametrize(("capability", "is_taken"), [("7.5", False), ("8.0", True), ("12.0", True)])
def test_only_ampere_and_later_are_tried(capability, is_taken):
    with mock.patch.object(
        jax, "local_devices", lambda backend: [types.SimpleNamespace(compute_capability=capability)]
    ):
        assert (trial.nvidia_gpu() is not None) == is_taken


@pytest.fixture
def in_place_of_cudnn():
    """JAX's other implementation of the same call. Like cuDNN, it leaves junk in the padding of its result."""

    def attend(*arrays, query_seq_lengths, **options):
        result = jax.nn.dot_product_attention(*arrays, query_seq_lengths=query_seq_lengths, **options)
        return jnp.where((jnp.arange(result.shape[1]) < query_seq_lengths[:, None])[..., None, None], result, jnp.nan)

    with (
        mock.patch.object(cudnn, "_attend", mock.Mock(side_effect=attend)) as spy,
        mock.patch.object(cudnn, "why_unusable", lambda: None),
        jax.numpy_rank_promotion("allow"),
    ):
        yield spy


def attention(keys, x, **options):
    keys = x[:, :, :2] if keys is None else keys
    return jrg.nn.attention(x, keys, keys * 2, max_length=16, **options)


@pytest.mark.thorough
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("key_lengths", [None, [16, 16, 0, 3, 16]])
def test_cudnn_gets_sealed_rows_and_gives_the_definition(in_place_of_cudnn, key_lengths, is_causal):
    x = ragged([13, 0, 16, 1, 9], 4, 8, dtype=jnp.bfloat16)
    keys = key_lengths and ragged(key_lengths, 2, 8, seed=1, dtype=jnp.bfloat16)
    function = with_gradient(functools.partial(attention, keys, is_causal=is_causal))
    with as_on("gpu", "tuned"):
        tuned = jax.jit(function)
        gradient, result = tuned(x)
        bad_gradient, bad_result = tuned(x.with_values(x.values.at[2].set(np.nan)))
    assert in_place_of_cudnn.call_count == 2
    for found, wanted in zip((gradient, result.values), jax.tree.leaves(function(x))[::2], strict=True):
        found, wanted = (np.asarray(array, float) for array in (found, wanted))
        np.testing.assert_allclose(found, wanted, atol=0.03 * np.abs(wanted).max(), equal_nan=False)
    assert np.array_equal(bad_gradient[13:], gradient[13:]) and np.array_equal(
        bad_result.values[13:], result.values[13:]
    )


@pytest.mark.parametrize(
    ("lengths", "options", "reason"),
    [([16, 1, 1, 1], {}, "more than double"), ([16, 9], {"local_window_size": 2}, "no window")],
)
def test_cudnn_is_left_out_where_it_does_not_suit(in_place_of_cudnn, caplog, lengths, options, reason):
    with jrg.options(kernels="tuned", explain=True, checks=False):
        traced = jax.jit(functools.partial(attention, None, **options)).trace(ragged(lengths, 4, 8, dtype=jnp.bfloat16))
        text_for("cuda", traced)
    assert not in_place_of_cudnn.called
    assert re.search(f"for cuDNN, .*{reason}", caplog.text)


@pytest.mark.thorough
def test_cudnns_trial_passes_a_right_library(in_place_of_cudnn):
    cudnn._try_out()
    in_place_of_cudnn.side_effect = lambda *arrays, is_causal, **options: jax.nn.dot_product_attention(
        *arrays, **options
    )
    with pytest.raises(AssertionError):
        cudnn._try_out()
