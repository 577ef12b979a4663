"""What a failed check does in compiled code: it raises on CPU and GPU, and poisons where nothing can raise."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from faults import IN_DATA, OTHER, X, arguments, from_compiled_code
from jax import lax
from platforms import as_on, text_for

import jragged as jrg

EMPTY_ROW = [[1.0, 2.0, 3.0], [], [5.0, 6.0]]


def too_small(x):
    return jrg.take(x, np.array([0, 0, 2]), 0, capacity=7)


TOO_SMALL = "hold 8 items, but capacity is 7. Pass capacity=8 or more"


@pytest.mark.parametrize("name", IN_DATA)
def test_a_gpu_raises_at_the_end_of_the_op(name):
    _, text, function = IN_DATA[name][:3]
    with as_on("gpu"), from_compiled_code(text):
        jax.jit(lambda *xs: function(*xs).sum())(*arguments(IN_DATA[name])).block_until_ready()


@pytest.mark.parametrize("name", IN_DATA)
def test_a_tpu_poisons_the_result(name):
    error, text, function = IN_DATA[name][:3]
    with as_on("tpu"):
        result = jax.jit(lambda *xs: function(*xs))(*arguments(IN_DATA[name]))
    if isinstance(result, jrg.Ragged):
        with pytest.raises(error, match=re.sub(r"-?\d+", r"(\\-?\\d+|\\?)", re.escape(text).replace("\\-", "-"))):
            result.tolist()
    else:
        assert np.all(np.isnan(result) if result.dtype == np.float32 else result == np.iinfo(result.dtype).min)


@pytest.mark.parametrize(
    "later",
    [
        lambda y: y.sum(1),
        lambda y: y.sum(),
        lambda y: y.values,
        lambda y: (y > 0).mean(1),
        lambda y: jrg.softmax(y)[y > 1].max(1),
        lambda y: jrg.to_padded(y, max_length=3),
        lambda y: jrg.concatenate([y, y]).prod(1),
        lambda y: jrg.nn.embedding_bag(jnp.ones((9, 2)), y.astype(int)),
    ],
)
def test_poison_reaches_every_later_float(later):
    with as_on("tpu"):
        assert np.isnan(jax.jit(lambda x: later(too_small(x)))(jrg.asarray(EMPTY_ROW))).all()


def test_poison_reaches_gradients():
    x, full = jrg.asarray(EMPTY_ROW), jrg.asarray([[1.0], [2.0, 3.0], [4.0, 5.0]])
    with as_on("tpu"):
        assert np.isnan(jax.jit(jax.grad(lambda w, x: (w * x)[:, 0].sum()))(1.0, x))
        assert jax.jit(jax.grad(lambda w, x: (w * x)[:, 0].sum()))(1.0, full) == 7


@pytest.mark.parametrize(
    "use",
    [repr, jrg.Ragged.tolist, lambda y: y + 1, lambda y: y.sum(1), jrg.to_padded, pickle.dumps, jrg.to_arrow, list],
)
def test_a_poisoned_array_raises_on_the_host_and_in_eager_ops(use):
    with as_on("tpu"):
        poisoned = jax.jit(lambda x: jrg.sort(too_small(x)) * 2)(jrg.asarray(EMPTY_ROW))
        with pytest.raises(ValueError, match=TOO_SMALL):
            raise ValueError(repr(poisoned)) if use is repr else use(poisoned)


def test_a_poisoned_array_is_never_saved(tmp_path):
    with as_on("tpu"):
        poisoned = jax.jit(too_small)(jrg.asarray(EMPTY_ROW))
    with pytest.raises(ValueError, match=TOO_SMALL):
        jrg.save(tmp_path / "x.safetensors", poisoned)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_an_eager_call_raises_everywhere(platform):
    with as_on(platform), pytest.raises(IndexError, match="index 0 is out of range for a row of length 0"):
        jrg.asarray(EMPTY_ROW)[:, 0]


def test_an_exported_function_poisons():
    x = jrg.asarray(EMPTY_ROW)
    with jrg.options(kernels="xla"):
        exported = jax.export.export(jax.jit(lambda x: (too_small(x), x[:, 0])), platforms=("cpu", "tpu"))(x)
    call = jax.export.deserialize(exported.serialize()).call
    rows, firsts = call(x)
    assert np.isnan(firsts).all()
    with pytest.raises(ValueError, match=TOO_SMALL):
        rows.tolist()
    rows, firsts = call(jrg.asarray([[1.0, 2.0], [3.0], [4.0, 5.0]]))
    assert (rows.tolist(), firsts.tolist()) == ([[1, 2], [1, 2], [4, 5]], [1, 3, 4])


@pytest.mark.parametrize("part", [lambda y: y.values, lambda y: y.offsets, lambda y: y.values[:0]])
def test_a_check_runs_whichever_part_of_the_result_is_used(part, kernels):
    with from_compiled_code("hold 6 items, but capacity is 4"):
        jax.jit(lambda x: part(x.with_capacity(4)))(jrg.asarray(X)).block_until_ready()


def test_so_it_does_on_several_devices(kernels, cpus):
    mesh = jax.make_mesh((2,), ("data",), devices=cpus[:2])
    stack = jrg.stack([jrg.asarray(X)] * 2).to_device(jax.NamedSharding(mesh, jax.P("data")))
    values = jax.jit(lambda x: x.with_capacity(4).values)
    with from_compiled_code("hold 6 items, but capacity is 4"):
        values(stack).block_until_ready()
    assert values(stack[:, :, :1]).tolist() == [[1, 6, 4, 0]] * 2


def test_a_check_in_a_loop_that_never_runs_stays_silent(kernels):
    @jax.jit
    def add_first_items(x):
        return lax.fori_loop(0, x.lengths.min(), lambda _, total: total + x[:, 0], jnp.zeros(3))

    assert add_first_items(jrg.asarray(EMPTY_ROW)).tolist() == [0, 0, 0]
    assert add_first_items(jrg.asarray(OTHER, dtype=float)).tolist() == [1, 2, 4]


INTEGERS = {
    "a sum": lambda x: too_small(x.astype(int)).sum(1),
    "lengths": lambda x: too_small(x).lengths,
    "flags": lambda x: (too_small(x) > 0).any(1),
    "unsigned": lambda x: too_small(x.astype(jnp.uint8)).max(1),
    "an item": lambda x: x.astype(int)[:, 0],
    "an inner jit": lambda x: (jax.jit(too_small)(x) > 0).any(1),
    "a branch": lambda x: lax.cond(x.values[0] > 0, too_small, lambda x: x.with_capacity(7), x).lengths,
    "jax.vmap": lambda x: jax.vmap(too_small)(jrg.stack([x, x])).argmax(2),
    "floats from integers": lambda x: too_small(x).argmax(1) * 1.0,
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", INTEGERS)
def test_export_refuses_what_it_cannot_mark(name):
    x = jrg.asarray(EMPTY_ROW)
    with jrg.options(kernels="xla"):
        with pytest.raises(ValueError, match=r"Export jragged\.checked\(f\)"):
            jax.export.export(jax.jit(INTEGERS[name]))(x)
        assert jax.export.export(jax.jit(jrg.checked(INTEGERS[name])))(x).call(x)[0].failed


def test_export_takes_integers_that_no_check_precedes_or_that_stay_ragged():
    x = jrg.asarray(X)
    with jrg.options(kernels="xla"):
        exported = jax.export.export(jax.jit(lambda x: (too_small(x) > 0, x.sum(1), (x > 1).lengths)))(x)
    flags, sums, lengths = exported.call(x)
    assert (sums.tolist(), lengths.tolist()) == ([6, 6, 9], [3, 1, 2])
    with pytest.raises(ValueError, match=TOO_SMALL):
        flags.tolist()


@pytest.mark.parametrize(
    ("name", "mark"), [("a sum", -(2**31)), ("lengths", -(2**31)), ("flags", True), ("unsigned", 255)]
)
def test_a_tpu_marks_integers_logs_and_raises_in_the_next_eager_call(name, mark, caplog):
    x = jrg.asarray(EMPTY_ROW)
    good = jrg.asarray([[1.0, 2.0], [3.0], [4.0, 5.0]])
    with as_on("tpu"):
        function = jax.jit(INTEGERS[name])
        assert function(good).tolist() == INTEGERS[name](good).tolist()
        assert not caplog.text
        assert function(x).tolist() == [mark] * 3
        assert TOO_SMALL in caplog.text
        with pytest.raises(ValueError, match=TOO_SMALL):
            good + 1
        assert (good + 1).sum() == 20


def falling(x):
    return jax.tree.map(lambda leaf: leaf.at[1].set(4) if leaf.dtype == np.int32 else leaf, x)


@pytest.mark.parametrize("damage", [lambda a: a * 2, lambda a: a + 1, lambda a: -a])
def test_offsets_damaged_inside_jit_raise_or_poison(damage, kernels):
    function = jax.jit(lambda x: jax.tree.map(damage, x).sum(1))
    with as_on("tpu"):
        assert np.isnan(function(jrg.asarray(EMPTY_ROW))).all()
    with from_compiled_code("the offsets are damaged"):
        function(jrg.asarray(EMPTY_ROW)).block_until_ready()


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.sum(1),
        lambda x: x.lengths,
        lambda x: (x * 2).argmax(1),
        lambda x: jrg.to_padded(x, max_length=6),
        lambda x: x[x > 1].values,
        lambda x: (x.max(1), x.sum(1))[1],
    ],
)
@pytest.mark.parametrize(
    "where", ["default", *(pytest.param(name, marks=pytest.mark.thorough) for name in ("xla", "gpu"))]
)
def test_offsets_that_fall_fail_a_check(use, where):
    bad = falling(jrg.asarray(EMPTY_ROW))
    with as_on("gpu") if where == "gpu" else jrg.options(kernels="xla" if where == "xla" else None):
        with from_compiled_code("the offsets are damaged"):
            jax.jit(use)(bad).block_until_ready()
        if where == "xla":
            assert "the offsets are damaged" in jax.jit(jrg.checked(use))(bad)[0].get()


def test_offsets_are_read_once_for_each_program():
    def many_ops(x):
        kept = x[x > x.mean(1, keepdims=True)]
        return x.sum(1) + x.with_values(-x.values).max(1) + kept.sum(1) + x[:, 0]

    x = jrg.asarray(EMPTY_ROW)
    with jax.checking_leaks():
        assert str(jax.make_jaxpr(many_ops)(x)).count("jragged_damage") == 1
    assert "jragged_damage" not in str(jax.make_jaxpr(lambda x: jrg.exp(x) * 2)(x))
    assert text_for("cuda", jax.jit(lambda x: x.sum(1) + x.max(1)).trace(x)).count("python_gpu_callback") == 1
