"""Arrow, pandas, Polars, Awkward, PyTorch and SciPy; pickle, jax.export and Orbax."""

import copy
import pickle
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jragged as jrg
from jragged._core.dtypes import aligned_empty

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

ROWS = [[9, 9], [1], [], [2, 3], [8]]
NESTED = [[[1], [], [2, 3]], [], [[4, 5, 6]]]
RECORDS = [[{"hits": [1, 2], "pt": 0.5}], [], [{"hits": [], "pt": 1.5}, {"hits": [3], "pt": 2.5}]]
LISTS = [pa.list_, pa.large_list, pa.list_view, pa.large_list_view]


def samples():
    wide = [np.arange(n * 6, dtype=np.float32).reshape(n, 2, 3) for n in (2, 0, 1)]
    rows = [ROWS, NESTED, RECORDS, wide, [[True], [], [False, True]], [[], []], []]
    return [jrg.asarray(one) for one in rows] + [jrg.from_lengths(np.arange(9), [2, 0, 1])]


def aligned(count):
    values = aligned_empty((count,), np.float32)
    values[:] = np.arange(count)
    return values


def test_importing_jragged_imports_none_of_them():
    names = ["pyarrow", "pandas", "polars", "awkward", "torch", "scipy", "safetensors", "xxhash", "flatbuffers"]
    code = (
        f"import sys, jax; old = set(sys.modules); import jragged; assert not {set(names)} & sys.modules.keys() - old"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "awkward", None)
    with pytest.raises(ImportError, match="pip install awkward"):
        jrg.to_awkward(jrg.asarray(ROWS))


@pytest.mark.parametrize("kind", LISTS)
@pytest.mark.parametrize("read", [jrg.from_arrow, jrg.asarray])
def test_arrow_lists_sliced_and_chunked(kind, read):
    array = pa.array(ROWS, kind(pa.int16()))
    nested = pa.array(NESTED, kind(kind(pa.int16())))
    chunked = pa.chunked_array([array[3:], array[:0], array[1:4]])
    for source in (array, array[1:4], array[5:], chunked, chunked[1:3], pa.chunked_array([], array.type), nested[1:]):
        x = read(source)
        assert (x.tolist(), x.dtype, x.offsets.dtype) == (source.to_pylist(), np.int16, np.int32)


def test_arrow_list_views_may_overlap():
    view = pa.ListViewArray.from_arrays([3, 0, 1], [1, 3, 2], [1, 2, 3, 4])
    assert jrg.from_arrow(view).tolist() == [[4], [1, 2, 3], [2, 3]]


def test_arrow_fixed_size_lists():
    pairs = pa.array([[0, 0], [1, 2], None, [3, 4]], pa.list_(pa.int32(), 2))[1:]
    assert jrg.from_arrow(pairs, null_rows="empty").tolist() == [[1, 2], [], [3, 4]]
    assert jrg.from_arrow(pa.table({"p": pairs}), fill_value=7)["p"].tolist() == [[1, 2], [7, 7], [3, 4]]
    inner = pa.array([[[0, 0]], [[1, 2], [3, 4]], []], pa.list_(pairs.type))[1:]
    assert (jrg.asarray(inner).shape, jrg.asarray(inner).tolist()) == ((2, None, 2), inner.to_pylist())
    outer = pa.array([[[1], []], [[2, 3], [4]]], pa.list_(pa.list_(pa.int32()), 2))
    assert jrg.from_arrow(pa.table({"o": outer}))["o"].tolist() == outer.to_pylist()


def test_arrow_encodings():
    cube = np.arange(48, dtype=np.int32).reshape(2, 2, 3, 4)
    storage = pa.FixedSizeListArray.from_arrays(cube.ravel(), 24)
    for order, dense in [(None, cube), ([2, 0, 1], cube.transpose(0, 3, 1, 2))]:
        tensors = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.int32(), [2, 3, 4], None, order), storage)
        assert jrg.from_arrow(pa.table({"t": tensors}))["t"].tolist() == dense.tolist()
    for items in (pa.array([5, 5, 7]).dictionary_encode(), pa.RunEndEncodedArray.from_arrays([2, 3], [5, 7])):
        assert jrg.asarray(pa.ListArray.from_arrays([0, 1, 3], items)).tolist() == [[5], [5, 7]]


def test_arrow_tables_structs_and_capsules():
    table = pa.table({"r": RECORDS, "s": [{"a": i, "b": [i] * i} for i in range(3)], "y": [True, False, True]})

    class Stream:
        def __arrow_c_stream__(self, requested_schema=None):
            return pa.concat_tables([table[1:2], table[2:]]).__arrow_c_stream__()

    class Array:
        def __arrow_c_array__(self, requested_schema=None):
            return table.to_struct_array().chunk(0)[1:].__arrow_c_array__()

    for source in (table[1:], table.to_batches()[0][1:], table.to_struct_array()[1:], Stream(), Array()):
        columns = jrg.from_arrow(source)
        assert (columns["r"].tolist(), columns["s"]["b"].tolist()) == (RECORDS[1:], [[1], [2, 2]])
        assert jrg.to_arrow(columns).to_pylist() == table[1:].to_pylist()
    with pytest.raises(TypeError, match="from_arrow"):
        jrg.asarray(table)


def test_arrow_nulls_need_a_policy():
    # The null row has items behind it, which must not come back.
    rows = pa.ListArray.from_arrays([0, 2, 4, 5], pa.array([1, None, 8, 9, 3]), mask=pa.array([False, True, False]))
    table = pa.table({"hits": rows})
    with pytest.raises(ValueError, match=r"column 'hits' has 1 null rows.*null_rows='empty'"):
        jrg.from_arrow(table, fill_value=0)
    with pytest.raises(ValueError, match=r"column 'hits' has 1 null items.*fill_value="):
        jrg.from_arrow(table, null_rows="empty")
    with pytest.raises(ValueError, match="null"):
        jrg.asarray(rows)
    assert jrg.from_arrow(rows, null_rows="empty", fill_value=-1).tolist() == [[1, -1], [], [3]]
    assert str(jrg.from_arrow(rows, null_rows="empty", fill_value=np.nan, dtype=float).tolist()[0]) == "[1.0, nan]"
    for fill in (np.nan, 0.5, 2**63):
        with pytest.raises(ValueError, match="cannot hold"):
            jrg.from_arrow(rows, null_rows="empty", fill_value=fill)
    records = pa.array([[{"a": 1, "b": [2]}, None]])
    assert jrg.from_arrow(records, null_rows="empty", fill_value=0).tolist() == [
        [{"a": 1, "b": [2]}, {"a": 0, "b": []}]
    ]
    assert jrg.from_arrow(pa.array([[None], []]), fill_value=2).tolist() == [[2.0], []]


@pytest.mark.parametrize(
    "column",
    [["a"], [["a"]], [[{"ok": 1, "text": b"a"}]], pa.array([[(1, 2)]], pa.map_(pa.int8(), pa.int8())),
     pa.array([[1]], pa.list_(pa.timestamp("s"))), pa.array(["a"]).dictionary_encode()],
)  # fmt: skip
def test_arrow_refuses_a_column_by_name(column):
    with pytest.raises(TypeError, match="column 'bad"):
        jrg.from_arrow(pa.table({"fine": [[1]], "bad": column}))


def test_arrow_bad_calls():
    with pytest.raises(OverflowError, match=r"4294967301.*column 'id'"):
        jrg.from_arrow(pa.table({"id": [[4294967301]]}))
    with pytest.raises(TypeError, match="not Arrow data"):
        jrg.from_arrow(ROWS)
    with pytest.raises(ValueError, match="null_rows must be"):
        jrg.from_arrow(pa.array(ROWS), null_rows="drop")
    with pytest.raises(ValueError, match="from_lengths"):
        jrg.asarray(pa.array([1, 2]))
    with pytest.raises(ValueError, match="ragged_rank"):
        jrg.asarray(pa.array(ROWS), ragged_rank=2)
    with pytest.raises(ValueError, match="stack"):
        jrg.to_arrow(jrg.stack([jrg.asarray(ROWS)]))


@pytest.mark.parametrize("write", [jrg.to_arrow, jrg.to_awkward])
def test_round_trips(write):
    pytest.importorskip("awkward")
    for x in samples():
        out = write(x)
        back = jrg.asarray(out)
        assert out.tolist() == back.tolist() == x.tolist()
        assert (back.shape, back.dtype) == (x.shape, x.dtype)
    with pytest.raises(TypeError, match="has no bfloat16"):
        write(jrg.asarray(ROWS, dtype=jnp.bfloat16))


def library_rows(library, values, offsets):
    module = pytest.importorskip(library)
    if library == "pyarrow":
        return pa.ListArray.from_arrays(offsets, values)
    if library == "awkward":
        return module.unflatten(values, np.diff(offsets))
    if library == "torch":
        return module.nested.nested_tensor_from_jagged(module.from_numpy(values), module.tensor(offsets))
    matrix = module.csr_array((values, np.arange(len(values)), offsets))
    matrix.data = values  # The constructor copies a view.
    return matrix


@pytest.mark.parametrize("library", ["pyarrow", "awkward", "torch", "scipy.sparse"])
def test_memory_is_shared_only_when_asked(library, cpus):
    values = aligned(4)
    source = library_rows(library, values, [0, 1, 4])
    shared, copied = (jrg.asarray(source, copy=copy, device=cpus[1]) for copy in (False, None))
    assert {leaf.device for leaf in jax.tree.leaves((shared, copied))} == {cpus[1]}
    shared, copied = (x["data"] if x.fields else x for x in (shared, copied))
    assert shared.values.unsafe_buffer_pointer() == values.ctypes.data
    values[:] = -1
    assert copied.tolist() == [[0], [1, 2, 3]]
    with pytest.raises(ValueError, match="aligned"):
        jrg.asarray(library_rows(library, aligned(5)[1:], [0, 1, 4]), copy=False)


def test_arrow_says_why_it_cannot_share():
    rows = pa.ListArray.from_arrays([0, 1, 4], aligned(4))
    for source in (pa.chunked_array([rows, rows]), pa.array([[True]])):
        with pytest.raises(ValueError, match="copy=False cannot share"):
            jrg.from_arrow(source, copy=False)
    x = jrg.from_arrow(rows, device=jax.devices("cpu")[0])
    assert jrg.to_arrow(x).values.buffers()[1].address == x.values.unsafe_buffer_pointer()


def numeric_lists(array, name):
    """The list columns in `array`, and inside its structs, that hold only numbers."""
    kind = array.type
    if pa.types.is_struct(kind):
        for field, inner in zip(kind, array.flatten(), strict=True):
            yield from numeric_lists(inner, f"{name}.{field.name}")
    elif pa.types.is_list(kind) and not any(word in str(kind) for word in ("string", "map")):
        yield name, array


def without_nulls(value, kind):
    if pa.types.is_list(kind):
        return [without_nulls(item, kind.value_type) for item in value or []]
    return -7 if value is None else value


def test_every_numeric_list_column_of_the_real_data(data, tmp_path):
    seen = []
    for path in sorted(data.rglob("*.parquet")):
        table = pq.read_table(path)
        for name, column in (found for n in table.column_names for found in numeric_lists(table[n], n)):
            expected = [without_nulls(row, column.type) for row in column.to_pylist()]
            x = jrg.from_arrow(column, null_rows="empty", fill_value=-7)
            jrg.save(tmp_path / "f", x)
            for found in (x.tolist(), jrg.to_arrow(x).to_pylist(), jrg.load(tmp_path / "f").tolist()):
                assert str(found) == str(expected), (path.name, name)
            if str(expected) != str(column.to_pylist()):
                with pytest.raises(ValueError, match="null"):
                    jrg.from_arrow(column)
            seen.append(name)
    assert {"Muon_pt", "tokens", "category", "int_array_Array", "emptylist", "nested_struct.b"} <= set(seen)


def test_pandas():
    pd = pytest.importorskip("pandas")
    arrays = pd.Series([np.ones((2, 3)), np.ones((0, 3))], index=[5, 2])
    assert jrg.asarray(arrays).shape == (2, None, 3)
    assert str(jrg.asarray(pd.Series([[1.0, np.nan], []])).tolist()) == "[[1.0, nan], []]"
    for column in (pd.Series(ROWS), pd.Series(ROWS, dtype=pd.ArrowDtype(pa.list_(pa.int32())))):
        assert jrg.asarray(column[1:]).tolist() == jrg.from_arrow(column[1:]).tolist() == ROWS[1:]
    columns = jrg.from_arrow(pd.DataFrame({"x": ROWS, "y": range(5)}, index=list("abcde")))
    assert {name: x.tolist() for name, x in columns.items()} == {"x": ROWS, "y": [0, 1, 2, 3, 4]}
    with pytest.raises(TypeError, match="None"):
        jrg.asarray(pd.Series([[1], None]))


def test_polars():
    pl = pytest.importorskip("polars")
    frame = pl.DataFrame({"x": ROWS, "name": list("abcde")})
    assert jrg.asarray(pl.concat([frame, frame], rechunk=False)["x"][3:7]).tolist() == (ROWS * 2)[3:7]
    with pytest.raises(TypeError, match="column 'name'"):
        jrg.from_arrow(frame)
    assert pl.DataFrame(jrg.to_arrow(jrg.from_arrow(frame.drop("name"))))["x"].to_list() == ROWS


def test_hugging_face_data_sets():
    datasets = pytest.importorskip("datasets")
    columns = jrg.from_arrow(datasets.Dataset.from_dict({"ids": ROWS, "label": list(range(5))}).select([3, 0, 2]))
    assert (columns["ids"].tolist(), columns["label"].tolist()) == ([[2, 3], [9, 9], []], [3, 0, 2])


def test_awkward_layouts():
    ak = pytest.importorskip("awkward")
    rows, records = ak.Array(ROWS), ak.Array(RECORDS)
    masked = ak.Array([[1, None], [2]])
    sources = [
        rows[1:4], rows[[3, 0, 3]], rows[:, 1:], rows[::-1], records[1:], records[[2, 0]], records[records.pt > 1],
        ak.Array(NESTED)[:, ::-1], ak.Array(np.arange(12).reshape(2, 3, 2)), ak.to_regular(ak.Array([[[1], []]])),
        masked[1:], ak.Array([[], []]),
    ]  # fmt: skip
    for source in sources:
        assert jrg.asarray(source).tolist() == source.tolist()
    assert jrg.asarray(ak.combinations(rows[3:], 2)).tolist() == [[{"0": 2, "1": 3}], []]
    assert jrg.to_awkward({"x": jrg.asarray(ROWS), "y": np.arange(5)})[1].tolist() == {"x": [1], "y": 1}
    for source, message in [(masked, "missing values"), ([[1], None], "missing values"), ([[{"s": "a"}]], "'s' holds"),
                            ([[1, [2]]], "union"), ([{"x": [1]}], "Choose one")]:  # fmt: skip
        with pytest.raises((TypeError, ValueError), match=message):
            jrg.asarray(ak.Array(source))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", ["jagged", "strided"])
@pytest.mark.parametrize("dtype", ["int32", "bfloat16", "bool"])
def test_torch_round_trip(layout, dtype):
    torch = pytest.importorskip("torch")
    for rows in (ROWS, [np.ones((n, 2)) for n in (1, 0, 3)], [[], []]):
        x = jrg.asarray(rows, dtype=jnp.dtype(dtype), capacity=8)
        nested = jrg.to_torch(x, layout=getattr(torch, layout))
        assert (nested.layout, nested.dtype) == (getattr(torch, layout), getattr(torch, dtype))
        assert [row.tolist() for row in nested.unbind()] == x.tolist()
        back = jrg.asarray(nested)
        assert (back.tolist(), back.dtype, back.shape) == (x.tolist(), x.dtype, x.shape)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torch_views_gradients_and_records():
    torch = pytest.importorskip("torch")
    padded = torch.arange(8.0, requires_grad=True).reshape(2, 4)
    holes = torch.nested.narrow(padded, 1, torch.tensor([1, 0]), torch.tensor([2, 3]), layout=torch.jagged)
    assert jrg.asarray(holes).tolist() == [[1, 2], [4, 5, 6]]
    with pytest.raises(ValueError, match="copy=False"):
        jrg.asarray(holes, copy=False)
    images = torch.nested.nested_tensor([torch.ones(1, 2, 3), torch.ones(2, 1, 3)])
    assert jrg.asarray(images).shape == (2, None, None, 3)
    wide = jrg.asarray([np.arange(6.0).reshape(3, 2), np.ones((1, 2))])
    turned = jrg.to_torch(wide, layout=torch.strided).transpose(1, 2)
    assert jrg.asarray(turned).tolist() == [row.tolist() for row in turned.unbind()]
    with pytest.raises(ValueError, match="Transpose it back"):
        jrg.asarray(jrg.to_torch(wide).transpose(1, 2))
    with pytest.raises(ValueError, match="one ragged axis"):
        jrg.to_torch(jrg.asarray(NESTED))
    x = jrg.asarray([[{"a": 1, "b": 2}], []])
    fields = jrg.to_torch(x)
    assert (fields["a"] + fields["b"]).values().tolist() == [3]
    fields["a"].values().zero_()
    assert x["a"].tolist() == [[1], []]


def test_scipy_rows():
    sparse = pytest.importorskip("scipy.sparse")
    dense = np.array([[0, 2.5, 1], [0, 0, 0], [4, 0, 0], [0, 0, 0]])
    for kind in (sparse.csr_array, sparse.csr_matrix, sparse.coo_array, sparse.csc_array):
        x = jrg.asarray(kind(dense), dtype=np.float16)
        assert (x["data"].tolist(), x["indices"].tolist()) == ([[2.5, 1], [], [4], []], [[1, 2], [], [0], []])
        assert x.dtype == {"data": np.float16, "indices": np.int32}


def test_pickle_and_copy():
    for x in [*samples(), jrg.asarray(ROWS, dtype=jnp.bfloat16), jrg.stack([jrg.asarray(ROWS)] * 2)]:
        for back in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x)):
            assert (back.tolist(), back.dtype, back.capacity) == (x.tolist(), x.dtype, x.capacity)
            assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(back))


def test_export_serializes():
    pytest.importorskip("flatbuffers")
    x, other = jrg.asarray(RECORDS), jrg.asarray(RECORDS[::-1])
    with jrg.options(checks=False, kernels="xla"):
        exported = jax.export.export(jax.jit(lambda x: x.with_field("sum", jrg.cumsum(x["pt"], axis=1))))(x)
    result = jax.export.deserialize(exported.serialize()).call(other)
    assert (result["sum"].tolist(), result["hits"].tolist()) == ([[1.5, 4.0], [], [0.5]], other["hits"].tolist())


def test_orbax_round_trip(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Orbax's own deprecations.
        ocp = pytest.importorskip("orbax.checkpoint")
        state = {"records": jrg.asarray(RECORDS), "half": jrg.asarray(ROWS, dtype=jnp.bfloat16, capacity=8)}
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "state", state)
            checkpointer.wait_until_finished()
            target = jax.tree.map(ocp.utils.to_shape_dtype_struct, state)
            back = checkpointer.restore(tmp_path / "state", target)
    assert (back["records"].tolist(), back["half"].tolist(), back["half"].dtype) == (RECORDS, ROWS, jnp.bfloat16)
