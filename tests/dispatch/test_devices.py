"""Placement and buffer sharing on four CPU devices, with the faults that users of other libraries met."""

import array
import itertools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from op_table import BY_NAME

import jragged as jrg


def assert_on(result, device):
    assert {(leaf.device, leaf.committed) for leaf in jax.tree.leaves(result)} == {(device, True)}


def aligned(shape=(4, 4), shift=0):
    raw = np.zeros(np.prod(shape) * 4 + 128, np.uint8)
    start = -raw.ctypes.data % 64 + shift
    result = raw[start : start + np.prod(shape) * 4].view(np.float32).reshape(shape)
    result.flat = np.arange(result.size)
    return result


def address(x):
    return x.flat_values.unsafe_buffer_pointer()


def like(put):
    return jrg.from_lengths(put(np.ones(3, np.float32)), [1, 2])


# Each takes a function that puts one input in place, and options.
BUILDERS = {
    "asarray of dense": lambda put, **o: jrg.asarray(put(np.ones((10, 5, 16), np.float32)), **o),
    "asarray of rows": lambda put, **o: jrg.asarray([np.ones(1), put(np.ones(2, np.float32))], **o),
    "asarray of empty rows": lambda put, **o: jrg.asarray([put(np.ones(0, np.float32)), []], **o),
    "asarray of Ragged": lambda put, **o: jrg.asarray(like(put), **o),
    "from_offsets by values": lambda put, **o: jrg.from_offsets(put(np.ones(3, np.float32)), [0, 1, 3], **o),
    "from_offsets by offsets": lambda put, **o: jrg.from_offsets(np.ones(3), put(np.int32([0, 1, 3])), **o),
    "from_lengths by values": lambda put, **o: jrg.from_lengths({"a": put(np.ones(3, np.float32))}, [1, 2], **o),
    "from_lengths by lengths": lambda put, **o: jrg.from_lengths(np.ones(3), put(np.int32([1, 2])), **o),
    "from_segment_ids": lambda put, **o: jrg.from_segment_ids(np.ones(3), put(np.int32([1, 0, 1])), 2, **o),
    "from_padded by lengths": lambda put, **o: jrg.from_padded(put(np.ones((2, 2), np.float32)), lengths=[1, 2], **o),
    "from_padded by mask": lambda put, **o: jrg.from_padded(np.ones((2, 2)), mask=put(np.eye(2, dtype=bool)), **o),
    "frombuffer": lambda put, **o: jrg.frombuffer(bytes(3), put(np.int32([1, 2])), **o),
    "frombuffer with strides": lambda put, **o: jrg.frombuffer(put(np.ones(4, np.float32)), [2], strides=2, **o),
    "arange": lambda put, **o: jrg.arange(put(np.int32([0, 0])), **o),
    "full": lambda put, **o: jrg.full([1, 2], put(np.float32(7)), **o),
    "zeros_like": lambda put, **o: jrg.zeros_like(like(put), **o),
    "ones_like": lambda put, **o: jrg.ones_like(like(put), **o),
    "full_like": lambda put, **o: jrg.full_like(like(put), 7, **o),
    "zip": lambda put, **o: jrg.zip({"a": like(put)}, **o),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_offsets_are_built_on_the_device_of_the_values(name, cpus):
    """pytorch#129647: a dense array on a GPU became a nested tensor whose offsets were on the CPU."""
    build = BUILDERS[name]
    with jax.transfer_guard("disallow"):
        assert_on(build(lambda array: jax.device_put(array, cpus[2])), cpus[2])
        assert_on(build(lambda array: array, device=cpus[2]), cpus[2])
        assert_on(build(lambda array: jax.device_put(array, cpus[1]), device=cpus[2]), cpus[2])
        roomy = build(lambda array: jax.device_put(array, cpus[2]), capacity=64)
    assert_on(roomy, cpus[2])
    assert roomy.capacity == 64


def test_a_dense_array_on_each_device(cpus):
    for device in cpus:
        x = jrg.asarray(jax.device_put(np.ones((10, 5, 16), np.float32), device))
        assert (x.shape, x.device, x.offsets.device, x.values.device) == ((10, None, 16), device, device, device)


def test_a_buffer_and_sizes_are_wrapped_without_a_copy(cpus):
    """pytorch#112509: there was no public way to make a nested tensor over an existing buffer."""
    values = jax.device_put(np.arange(16, dtype=np.float32), cpus[1])
    for x in [
        jrg.from_lengths(values, [3, 0, 2]),
        jrg.from_offsets(values, [0, 3, 3, 5]),
        jrg.frombuffer(values, [3, 0, 2], copy=False),
        jrg.frombuffer(values, [3, 0, 2], starts=[0, 9, 3], strides=[1, 5, 1], copy=False),
    ]:
        assert (x.tolist(), address(x)) == ([[0, 1, 2], [], [3, 4]], values.unsafe_buffer_pointer())
    host = aligned((32,))
    raw = memoryview(host).cast("B")
    assert address(jrg.frombuffer(raw, [3, 2], dtype=np.float32, copy=False)) == host.ctypes.data
    later = jrg.frombuffer(host, [1, 2], starts=[16, 17], copy=False)
    assert (later.tolist(), address(later)) == ([[16], [17, 18]], host.ctypes.data + 64)
    assert jrg.frombuffer(host, [2, 3], starts=[1, 9], strides=[2, -3]).tolist() == [[1, 3], [9, 6, 3]]
    with pytest.raises(ValueError, match="do not lay the rows end to end"):
        jrg.frombuffer(host, [2], strides=2, copy=False)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def make_source(name, cpus):
    """The object, and the address of its values if they can be shared."""
    host = aligned(shift=4 if name == "unaligned" else 0)
    if name in ("jax", "ragged"):
        dense = jax.device_put(host.copy(), cpus[1])
        return (jrg.asarray(dense) if name == "ragged" else dense), dense.unsafe_buffer_pointer()
    if name in ("numpy", "dlpack", "buffer"):
        return {"numpy": host, "dlpack": OnlyDLPack(host), "buffer": memoryview(host)}[name], host.ctypes.data
    return {"lists": host.tolist(), "rows": list(host), "unaligned": host, "transposed": host.T.copy().T}[name], None


@pytest.mark.parametrize(
    "name", ["lists", "rows", "numpy", "unaligned", "transposed", "dlpack", "buffer", "jax", "ragged"]
)
def test_asarray_copies_as_the_array_api_says(name, cpus):
    """pytorch#60627: no one function took every source with `dtype`, `device` and `copy`."""
    source, pointer = make_source(name, cpus)
    is_jax = name in ("jax", "ragged")
    for copy, dtype, device in itertools.product([None, True, False], [None, np.float32, np.int32], [None, *cpus[1:3]]):
        can_share = pointer is not None and dtype != np.int32 and not (is_jax and device == cpus[2])
        if copy is False and not can_share:
            with pytest.raises(ValueError, match="copy=False cannot share the values, because"):
                jrg.asarray(source, copy=copy, dtype=dtype, device=device)
            continue
        x = jrg.asarray(source, copy=copy, dtype=dtype, device=device)
        assert (x.tolist(), x.dtype) == (np.arange(16).reshape(4, 4).tolist(), dtype or np.float32)
        assert {leaf.device for leaf in jax.tree.leaves(x)} == {device or cpus[is_jax]}
        shares = copy is False or (copy is None and is_jax and can_share)
        assert (address(x) == pointer) == shares, (copy, dtype, device)


def test_only_immutable_host_memory_is_shared_by_default():
    blob = bytes(256)
    start = -np.frombuffer(blob, np.uint8).ctypes.data % 64
    view = memoryview(blob)[start:]
    assert address(jrg.frombuffer(view, [4])) == np.frombuffer(view, np.uint8).ctypes.data
    assert jrg.frombuffer(array.array("h", [1, 2, 3]), [1, 2]).tolist() == [[1], [2, 3]]


@pytest.mark.parametrize(
    "build",
    [
        jrg.asarray,
        lambda host: jrg.asarray(list(host)),
        lambda host: jrg.from_lengths(host, [4]),
        lambda host: jrg.from_offsets(host, [0, 4]),
        lambda host: jrg.frombuffer(host, [4]),
        lambda host: jrg.arange([4]).with_values(host),
    ],
)
def test_a_later_write_to_a_host_buffer_changes_nothing(build):
    host = aligned()
    x = build(host)
    host[:] = -1
    assert np.ravel(x.tolist()).tolist() == list(range(16))


@pytest.mark.parametrize("name", ["sum", "argmax", "mean_columns", "softmax", "sort", "filter", "to_padded", "append"])
def test_empty_rows_keep_their_device(name, cpus):
    x = jrg.asarray([[], []], device=cpus[1])
    with jax.transfer_guard("disallow"):
        assert_on(BY_NAME[name].fn(x), cpus[1])


def test_any_committed_input_decides(cpus):
    x = jrg.asarray([[1, 2], [3]])
    column, index = jax.device_put((np.int32([[1], [0]]), np.int32([1, 1])), cpus[3])
    with jax.transfer_guard("disallow"):
        for result in [x * column, x[index], jrg.append(x, index), x.at[index].set(0), jrg.roll(x, index, 1)]:
            assert_on(result, cpus[3])
        assert_on(x.with_values(jax.device_put(x.values, cpus[3])), cpus[3])
        assert_on([x.to_device(cpus[3]).lengths, *x.to_device(cpus[3])], cpus[3])
    assert not any(leaf.committed for leaf in jax.tree.leaves([x + 1, x[0]]))


@pytest.mark.parametrize(
    "function",
    [
        jrg.add,
        jrg.array_equal,
        lambda a, b: a[b],
        lambda a, b: jrg.concatenate([a, b]),
        lambda a, b: jrg.stack([a, b]),
        lambda a, b: jrg.asarray([a.values, b.values]),
        lambda a, b: jrg.from_offsets(a.values, b.offsets),
        lambda a, b: jrg.map_elements(jnp.add, a, b),
        lambda a, b: jrg.random.permutation(jax.device_put(jax.random.key(0), a.device), b),
    ],
)
def test_inputs_on_two_devices_raise_and_name_both(function, cpus):
    a, b = (jrg.asarray([[0, 1], [0]], device=device) for device in cpus[1:3])
    with pytest.raises(ValueError, match=f"one input is on {cpus[1]} and another on {cpus[2]}"):
        function(a, b)


DRAWS = {
    "uniform": jrg.random.uniform,
    "normal": jrg.random.normal,
    "exponential": jrg.random.exponential,
    "gamma": lambda key, x: jrg.random.gamma(key, x, 2.0),
    "poisson": lambda key, x: jrg.random.poisson(key, x, 2.0),
    "randint": lambda key, x: jrg.random.randint(key, x, 0, 5),
    "bernoulli": jrg.random.bernoulli,
    "dropout": lambda key, x: jrg.random.dropout(key, x, 0.5),
    "permutation": jrg.random.permutation,
    "choice": lambda key, x: jrg.random.choice(key, x, 2),
    "categorical": jrg.random.categorical,
}


@pytest.mark.parametrize("name", jrg.random.__all__)
def test_random_numbers_follow_their_key(name, cpus):
    """In Nx, drawing from a key on an accelerator failed, because a helper tensor was made on the CPU."""
    x = jrg.asarray([[1.0, 2.0], [], [3.0]])
    keys = jax.device_put([jax.random.key(0), jax.random.PRNGKey(0)], cpus[3])
    with jax.transfer_guard("disallow"):
        typed, legacy = (DRAWS[name](key, x) for key in keys)
    assert_on([typed, legacy], cpus[3])
    assert typed.tolist() == legacy.tolist()
    for arguments in [(0, x), (None, x), (x,), ()]:
        with pytest.raises(TypeError, match=rf"jragged\.random\.{name}: .*jax\.random\.key"):
            getattr(jrg.random, name)(*arguments)


def test_a_constrained_decode_compiles_once_and_stays_on_its_device(cpus):
    """In Outlines, a sampler made its ancestor indices on the CPU and then indexed tokens on the GPU."""
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "constrained_decode.py"))
    words = ["a", "ab", "abc", "ba", "cab"]
    model = example["build_model"](["ab", "ba", "cab", "a", "bc"])
    keys, *inputs = jax.device_put(
        ([*jax.random.split(jax.random.key(0))], model, example["build_grammar"](words)), cpus[2]
    )
    compiled = []

    def listen(event, *_, **__):
        compiled.append(event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        with jax.transfer_guard("disallow"):
            results = [example["decode"](key, *inputs, particles=4000, steps=4, branching=3) for key in keys]
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert sum(compiled) == 1
    assert_on(results, cpus[2])
    found = [bytes(row).decode() for result in results for row in result.tolist()]
    assert set(found) <= set(words)
    exact = np.exp([sum(model[pair] for pair in itertools.pairwise([0, *word.encode(), 0])) for word in words])
    np.testing.assert_allclose([found.count(word) / len(found) for word in words], exact / exact.sum(), atol=0.04)
