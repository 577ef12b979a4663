"""What comes in keeps its meaning or is refused, and no argument is ignored."""

import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest

import jragged as jrg
from jragged._core.dtypes import aligned_empty

ROWS = [[1.0, 2.0, 3.0], [4.0], [5.0, 6.0]]


def peer(name):
    return pytest.importorskip(name, exc_type=ImportError)


@pytest.fixture(scope="module")
def x():
    return jrg.asarray(ROWS)


@pytest.fixture
def pa():
    return peer("pyarrow")


@pytest.fixture
def torch():
    return peer("torch")


def masked(*items):
    return np.ma.array(items, mask=np.arange(len(items)) == 1)


FLOATS, INTS, FLAGS = masked(1.0, 2.0, 3.0), masked(1, 0, 0), masked(True, True, False)
WITH_A_MASK = {
    "asarray": lambda x: jrg.asarray(FLOATS[None]),
    "rows": lambda x: jrg.asarray([FLOATS]),
    "rows beside lists": lambda x: jrg.asarray([[1.0], FLOATS]),
    "rows beside tracers": lambda x: jax.eval_shape(lambda v: jrg.asarray([v, FLOATS]), x.values),
    "inner rows": lambda x: jrg.asarray([[FLOATS]]),
    "an item": lambda x: jrg.asarray([list(FLOATS)]),
    "a field": lambda x: jrg.asarray([[{"a": FLOATS}]]),
    "values": lambda x: jrg.from_lengths(FLOATS, [3]),
    "a list of values": lambda x: jrg.from_lengths([FLOATS], [1]),
    "lengths": lambda x: jrg.from_lengths(x.values, INTS),
    "offsets": lambda x: jrg.from_offsets(x.values, masked(0, 1, 2)),
    "ids": lambda x: jrg.from_segment_ids(np.ones(3), INTS, 2),
    "padded": lambda x: jrg.from_padded(FLOATS[None], lengths=[3]),
    "padding mask": lambda x: jrg.from_padded(np.ones((1, 3)), mask=FLAGS[None]),
    "buffer": lambda x: jrg.frombuffer(FLOATS, [3]),
    "full": lambda x: jrg.full([1], FLOATS),
    "with_values": lambda x: x.with_values(np.ma.concatenate([FLOATS, FLOATS])),
    "right operand": lambda x: x + FLOATS[:, None],
    "left operand": lambda x: FLOATS[:, None] * x,
    "the constant": lambda x: x + np.ma.masked,
    "where": lambda x: jrg.where(x > 1, x, FLOATS[:, None]),
    "matmul": lambda x: (x[..., None] * np.ones((1, 1, 3))) @ FLOATS,
    "row index": lambda x: x[INTS],
    "row mask": lambda x: x[FLAGS],
    "slice bound": lambda x: x[:, :INTS],
    "table": lambda x: jrg.take(FLOATS, jrg.asarray([[1]]), 0),
    "update": lambda x: x.at[:, 0].set(FLOATS),
    "append": lambda x: jrg.append(x, FLOATS),
    "concatenate": lambda x: jrg.concatenate([x, FLOATS[:, None]], axis=1),
    "roll": lambda x: jrg.roll(x, INTS, axis=1),
    "searchsorted": lambda x: jrg.searchsorted(x, FLOATS),
    "quantile": lambda x: x.quantile(FLOATS / 4, 1),
    "fill_value": lambda x: jrg.to_padded(x, fill_value=np.ma.masked),
    "initial": lambda x: x.max(1, initial=np.ma.masked),
    "probability": lambda x: jrg.random.bernoulli(jax.random.key(0), x, p=FLOATS[:, None] / 4),
    "embedding_bag": lambda x: jrg.nn.embedding_bag(FLOATS[:, None], jrg.asarray([[1]])),
    "vmap": lambda x: jrg.vmap(lambda row, a: row.sum() + a)(x, FLOATS),
    "batches": lambda x: jrg.batches((x, FLOATS), 2),
    "assert_allclose": lambda x: jrg.testing.assert_allclose(x, [FLOATS, *ROWS[1:]]),
}


@pytest.mark.parametrize("name", WITH_A_MASK)
def test_a_masked_item_is_refused(x, name):
    with pytest.raises(TypeError, match=r"^jragged.*mask would be lost"):
        WITH_A_MASK[name](x)


def test_the_advice_for_masks_works_and_a_mask_that_hides_nothing_is_no_fault(x):
    assert (x + FLOATS[:, None].filled(0)).tolist() == [[2, 3, 4], [4], [8, 9]]
    assert jrg.from_padded(FLOATS[None].data, mask=~FLOATS[None].mask).tolist() == [[1, 3]]
    assert jrg.asarray([FLOATS.compressed(), np.ma.array([5.0])]).tolist() == [[1, 3], [5]]
    assert (x + np.ma.array([[1], [1], [1]])).tolist() == (x + 1).tolist()


@pytest.mark.parametrize("library", ["pyarrow", "polars", "pandas"])
def test_columns_as_rows_masks_and_operands(x, library):
    module = peer(library)
    column = {"pyarrow": "array", "polars": "Series", "pandas": "Series"}[library]

    def make(items):
        made = getattr(module, column)(items)
        return made.convert_dtypes() if library == "pandas" else made

    assert jrg.asarray([make([1, 2]), make([3]), []]).tolist() == [[1, 2], [3], []]
    assert x[make([True, False, True])].tolist() == x[make([0, 2])].tolist() == [ROWS[0], ROWS[2]]
    assert x.at[make([False, True, False])].set(0).tolist() == [ROWS[0], [0], ROWS[2]]
    assert jrg.from_lengths(make([1, 2, 3]), make([2, 1])).tolist() == [[1, 2], [3]]
    for use in (lambda c: jrg.asarray([c]), lambda c: jrg.from_lengths(c, [2]), lambda c: x[c], jrg.arange):
        with pytest.raises(ValueError, match=r"^jragged.*1 null items"):
            use(make([1, None]))


def test_lists_of_nested_columns(pa):
    for make in (pa.array, peer("polars").Series):
        assert jrg.asarray([make([[1, 2], []]), make([[3]])]).tolist() == [[[1, 2], []], [[3]]]
        assert jrg.asarray([make([{"a": 1}]), make([{"a": 2}])]).tolist() == [[{"a": 1}], [{"a": 2}]]


def test_bool8_is_boolean(x, pa):
    flags = pa.ExtensionArray.from_storage(pa.bool8(), pa.array([1, 0, 2, 0, 0, 1], pa.int8()))
    mask = jrg.asarray(pa.ListArray.from_arrays([0, 3, 4, 6], flags))
    assert x[mask].tolist() == [[1, 3], [], [6]]
    assert x[flags[:3]].tolist() == x[jrg.from_arrow(flags[:3])].tolist() == [ROWS[0], ROWS[2]]


def test_any_byte_but_zero_is_true(x):
    raw = bytes([1, 0, 2, 0, 0, 255])
    for buffer in (raw, np.frombuffer(raw, bool).copy()):
        assert x[jrg.frombuffer(buffer, x.lengths, dtype=bool)].tolist() == [[1, 3], [], [6]]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1), (0, 3, 2, 1)])
def test_fixed_shape_tensors_keep_their_shape(pa, axes):
    stored = np.arange(48, dtype=np.int32).reshape(2, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.int32(), stored.shape[1:], permutation=[axis - 1 for axis in axes[1:]])
    column = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(stored.ravel(), 24))
    expected = stored.transpose(axes).tolist()
    assert jrg.asarray(column).tolist() == jrg.from_arrow(pa.table({"a": column}))["a"].tolist() == expected
    assert jrg.asarray([column[1:]]).tolist() == [expected[1:]]
    assert jrg.from_arrow(column.take([1, None]), null_rows="empty").tolist() == [expected[1], []]


def test_other_extension_types_are_refused_whether_registered_or_not(pa):
    pd = peer("pandas")
    periods = pd.Series(pd.period_range("2020-01", periods=2, freq="M"))
    column = pa.array(periods)
    field = pa.field("t", pa.int64(), metadata={"ARROW:extension:name": "unknown.instant"})
    for source in (
        periods,
        periods.to_frame("t"),
        pa.ListArray.from_arrays([0, 2], column),
        pa.array(pd.Series(pd.interval_range(0, 2))),
        pa.table([[1]], schema=pa.schema([field])),
        pa.array([[1]], pa.list_(field)),
    ):
        with pytest.raises(TypeError, match=r"^jragged.from_arrow: .*extension type"):
            jrg.from_arrow(source)
    for use in (lambda c: jrg.asarray([c]), lambda c: jrg.from_lengths(c, [2])):
        for source in (periods, column):
            with pytest.raises(TypeError, match=r"^jragged"):
                use(source)
    assert jrg.from_arrow(column.cast(column.type.storage_type)).tolist() == [600, 601]


def test_awkwards_own_extension_type_is_read():
    ak = peer("awkward")
    assert jrg.from_arrow(ak.to_arrow_table(ak.Array({"a": [[1], []]})))["a"].tolist() == [[1], []]


def test_categories_are_refused_as_strings(pa):
    pl = peer("polars")
    with pytest.raises(TypeError, match=r"^jragged.asarray: .*string.*Encode"):
        jrg.asarray(pl.Series([["a", "b"], ["a"]], dtype=pl.List(pl.Categorical)))


def test_pending_conjugation_and_negation(torch):
    conjugate = torch.tensor([[1 + 2j]]).conj()
    for tensor, expected in ((conjugate, 1 - 2j), (conjugate.imag, -2)):
        assert jrg.asarray(tensor).tolist() == jrg.asarray(list(tensor)).tolist() == [[expected]]
        assert jrg.frombuffer(tensor[0], [1]).tolist() == jrg.from_lengths(tensor[0], [1]).tolist() == [[expected]]
        assert jrg.add(jrg.asarray([[0]]), tensor).tolist() == [[expected]]
        nested = torch.nested.nested_tensor_from_jagged(tensor[0], torch.tensor([0, 1]))
        assert jrg.asarray(nested).tolist() == [[expected]]
        for source in (tensor, nested):
            with pytest.raises(ValueError, match="copy=False cannot share"):
                jrg.asarray(source, copy=False)


def test_lists_of_tensors(torch):
    for options in ({"dtype": torch.bfloat16}, {"requires_grad": True}):
        tensors = [torch.tensor(row, **options) for row in ROWS]
        for found in (jrg.asarray(tensors), jrg.asarray([list(row) for row in tensors])):
            assert found.tolist() == ROWS and f"torch.{found.dtype}" == str(tensors[0].dtype)
    with pytest.raises(TypeError, match=r"to_dense\(\)"):
        jrg.asarray(torch.eye(2).to_sparse())


def test_to_torch_under_another_default_device(x, torch):
    with torch.device("meta"):
        nested = jrg.to_torch(x)
    assert [row.tolist() for row in nested.unbind()] == ROWS


def test_hugging_face_formats_are_followed_or_refused():
    datasets = peer("datasets")
    data = datasets.Dataset.from_dict({"v": ROWS, "n": [3, 1, 2], "text": list("abc"), "s": [{"v": r} for r in ROWS]})
    data, rows = data.select([2, 0]), [ROWS[2], ROWS[0]]
    assert list(jrg.from_arrow(data.with_format("numpy", columns=["v"]))) == ["v"]
    for column in (data["v"], data["s"]["v"], data.with_format("numpy")["v"]):
        assert jrg.asarray(column).tolist() == jrg.from_arrow(column).tolist() == rows
    assert jrg.arange(data["n"]).lengths.tolist() == [2, 3]

    def transform(batch):
        return {"v": [row[:1] for row in batch["v"]]}

    data = data.select_columns("v")
    assert jrg.asarray(data.with_transform(transform)["v"]).tolist() == [[5], [1]]
    for converted in (data.with_transform(transform), data.with_format("numpy", dtype=np.int8)):
        with pytest.raises(ValueError, match=r"with_format\(None\).map\(transform, batched=True\)"):
            jrg.from_arrow(converted)
    assert jrg.from_arrow(converted.with_format(None).map(transform, batched=True))["v"].tolist() == [[5], [1]]


@pytest.mark.parametrize("kind", ["dok_array", "dok_matrix", "lil_array", "coo_array"])
def test_every_sparse_format(kind):
    rows = jrg.asarray(getattr(peer("scipy.sparse"), kind)(np.array([[0, 2], [3, 0]])))
    assert rows.tolist() == [[{"data": 2, "indices": 1}], [{"data": 3, "indices": 0}]]


@pytest.mark.parametrize("dtype", [">i4", ">i8", ">f4", ">u2"])
def test_big_endian_buffers(dtype):
    array = np.array([1, 2, 300], dtype)
    for found in (jrg.frombuffer(array.tobytes(), [1, 2], dtype=dtype), jrg.frombuffer(array, [1, 2])):
        assert found.tolist() == [[1], [2, 300]]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, dtype: jrg.asarray(ROWS, dtype=dtype),
        lambda x, dtype: jrg.frombuffer(bytes(8), [1], dtype=dtype),
        lambda x, dtype: jrg.full([1], 1, dtype=dtype),
        lambda x, dtype: jrg.arange([1], dtype=dtype),
        lambda x, dtype: jrg.ones_like(x, dtype=dtype),
        lambda x, dtype: x.astype(dtype),
        lambda x, dtype: x.sum(dtype=dtype),
        lambda x, dtype: jrg.cumsum(x, 1, dtype=dtype),
        lambda x, dtype: jrg.random.uniform(jax.random.key(0), x, dtype=dtype),
    ],
)
def test_an_explicit_float64_warns_at_the_callers_line_and_pythons_float_does_not(x, call):
    with pytest.warns(UserWarning, match="float64 is not available") as caught:
        assert call(x, "float64").dtype == np.float32
    assert [warning.filename for warning in caught] == [__file__]
    assert call(x, float).dtype == np.float32


def test_float64_under_x64():
    with jax.enable_x64():
        assert jrg.asarray([[1.7e9, 1.7e9 + 30]], dtype="float64").tolist() == [[1.7e9, 1.7e9 + 30]]


def test_copy_false_needs_a_view():
    class Source:
        def __init__(self, copies):
            self.copies, self.own = copies, aligned_empty((2, 2), np.float32)

        def __array__(self, dtype=None, copy=None):
            return aligned_empty((2, 2), np.float32) if self.copies else self.own

    for build in (jrg.asarray, lambda source, copy: jrg.frombuffer(source, [2], copy=copy)):
        with pytest.raises(ValueError, match="gives only copies"):
            build(Source(copies=True), copy=False)
        source = Source(copies=False)
        assert build(source, copy=False).values.unsafe_buffer_pointer() == source.own.ctypes.data


def test_flatten_without_an_axis_removes_every_ragged_one():
    assert jrg.flatten(jrg.asarray([[[1], [2, 3]], [[4]]]), axis=None).tolist() == [1, 2, 3, 4]
    deep = jrg.asarray([[[[1], []], [[2, 3]]], [[[4]]]])
    assert jrg.flatten(deep[deep != 2], axis=None).tolist() == [1, 3, 4]
    assert jrg.flatten(jrg.asarray([np.ones((2, 5)), np.ones((1, 5))]), axis=None).shape == (3, 5)


def test_dict_of_records_gives_the_fields(x):
    fields = dict(jrg.asarray([[{"a": 1, "b": 2}, {"a": 3, "b": 4}]]))
    assert {name: field.tolist() for name, field in fields.items()} == {"a": [[1, 3]], "b": [[2, 4]]}
    assert not hasattr(x, "keys")


def test_arrays_in_pinned_host_memory(x):
    pinned = jax.device_put(x, x.offsets.sharding.with_memory_kind("pinned_host"))

    def work(y):
        return (y + x)[y > 1]

    assert work(pinned).tolist() == jax.jit(work)(pinned).tolist() == [[4, 6], [8], [10, 12]]
    assert jrg.from_lengths(pinned.values, [1, 2]).tolist() == [[1], [2, 3]]
    assert pinned.to_device(x.device).tolist() == pickle.loads(pickle.dumps(pinned)).tolist() == ROWS


@pytest.mark.parametrize("impl", ["philox2x32", "philox4x32"])
def test_philox_keys(x, impl):
    try:
        keys = jax.random.split(jax.random.key(0, impl=impl), 3)
    except ValueError:
        pytest.skip("this JAX has no Philox")
    first, second, by_row = (jrg.random.uniform(key, x) for key in (keys[0], keys[1], keys))
    assert len({*first.values.tolist(), *second.values.tolist()}) == 12
    assert jrg.random.uniform(keys[2:], x[2:]).tolist() == by_row.tolist()[2:]


def test_a_compiled_executable_runs_in_a_fresh_process(x, tmp_path):
    from jax.experimental.serialize_executable import serialize

    (tmp_path / "blob").write_bytes(pickle.dumps(serialize(jax.jit(lambda x: x.sum(1)).lower(x).compile())))
    code = f"""
import pickle, sys, jax, jragged as jrg
from jax.experimental.serialize_executable import deserialize_and_load
jrg.kernels()
with open(sys.argv[1], "rb") as file:
    function = deserialize_and_load(*pickle.load(file), execution_devices=jax.devices()[:1])
assert function(jrg.asarray({ROWS})).tolist() == [6, 4, 11]
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "blob"], check=True)
