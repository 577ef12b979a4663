"""save, load and open_memmap: round trips, atomic writes, and files that are not what they should be."""

import errno
import json
import os
import pickle
import stat
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import xxhash

import jragged as jrg

VERSION_1 = Path(__file__).parents[1] / "released" / "version_1.safetensors"
ROWS = [[1, 2, 3], [], [4], [5, 6], []]
NESTED = [[[1], [], [2, 3]], [], [[4, 5, 6]], [[]], [[7], [8]]]
RECORDS = [[{"hits": [1, 2], "pt": 0.5}], [], [{"hits": [], "pt": 1.5}, {"hits": [3], "pt": 2.5}], [], []]


def lists(tree):
    return jax.tree.map(lambda x: x.tolist(), tree, is_leaf=lambda x: isinstance(x, jrg.Ragged))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.safetensors"


@pytest.fixture(scope="module")
def table():
    return {
        "rows": jrg.asarray(ROWS, capacity=9),
        "deep": {"nested": jrg.asarray(NESTED, capacity=(9, 12)), "records": jrg.asarray(RECORDS)},
        "wide": jrg.asarray([np.full((len(row), 300), i, np.float32) for i, row in enumerate(ROWS)]),
        "label": np.arange(10, dtype=np.int32).reshape(5, 2),
    }


def split(path):
    raw = path.read_bytes()
    length = int.from_bytes(raw[:8], "little")
    return json.loads(raw[8 : 8 + length]), raw[8 + length :]


def write(path, header, data):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def sealed(tree, version=1):
    """A manifest, made from the manual's description alone."""
    text = json.dumps({"version": version, "tree": tree})[:-1]
    return {"jragged": f'{text},"checksum":"{xxhash.xxh3_64_hexdigest(text.encode())}"}}'}


def write_rows(path, values, offsets, longest=3):
    tensors = {"v": np.array(values, np.int32), "o": np.array(offsets, np.int64)}
    v, o = (
        {"type": "array", "name": name, "dtype": a.dtype.name, "shape": a.shape, "xxh3": xxhash.xxh3_64_hexdigest(a)}
        for name, a in tensors.items()
    )
    safetensors.numpy.save_file(
        tensors, path, sealed({"type": "ragged", "longest": longest, "offsets": o, "values": v})
    )


def test_the_version_1_file_opens():
    expected = {
        "rows": ROWS,
        "deep": {"nested": NESTED, "records": RECORDS},
        "half": [[[0.5, 1.5]], [], [], [[2.5, -3.5], [4.5, 5.5]], []],
        "complex": [[1 + 2j], [], [], [], [-3j]],
        "float8": [[0.5], [-2.0], [], [], []],
        "flag": [True, False, False, True, True],
    }
    extras = {"stack": [[[1], [2, 3]], [[], [4]]], "step": 7}
    loaded = jrg.load(VERSION_1)
    assert lists(loaded) == {"columns": expected, **extras}
    names = [loaded["columns"][name].dtype.name for name in ("rows", "half", "complex", "float8")]
    assert names == ["int32", "bfloat16", "complex64", "float8_e4m3fn"]
    columns = jrg.open_memmap(VERSION_1)["columns"]
    assert lists(columns[:]) == expected
    assert lists(next(iter(jrg.batches(columns, 5)))[0]) == expected


def test_equal_trees_give_the_version_1_bytes_of_each_tensor(path):
    tree = {**jrg.load(VERSION_1), "step": 7}
    jrg.save(path, tree)
    first = path.read_bytes()
    jrg.save(path, dict(reversed(tree.items())))
    assert path.read_bytes() == first
    assert split(path)[0]["__metadata__"] == split(VERSION_1)[0]["__metadata__"]


def test_round_trip_drops_spare_slots(path, table):
    jrg.save(path, table)
    loaded = jrg.load(path)
    assert lists(loaded) == lists(table)
    assert (loaded["rows"].capacity, loaded["deep"]["nested"].values.capacity) == (6, 8)
    assert all(isinstance(leaf, jax.Array) and not leaf.committed for leaf in jax.tree.leaves(loaded))
    assert loaded["rows"].offsets.dtype == np.int32


DTYPES = "bool int4 uint4 int8 uint16 uint32 int64 uint64 float8_e5m2 bfloat16 float16 float64 complex64 complex128"


@pytest.mark.parametrize("dtype", DTYPES.split())
def test_every_dtype_survives_and_any_reader_opens_it(path, dtype):
    values = np.array([[1, 0], [3, 2], [0, 1]]).astype(jnp.dtype(dtype))
    with jax.enable_x64():
        jrg.save(path, jrg.from_lengths(values, [2, 0, 1]))
        for x in (jrg.load(path), jrg.open_memmap(path)[:]):
            assert (x.dtype, x.offsets.tolist()) == (values.dtype, [0, 2, 2, 3])
            assert np.asarray(x.values).tobytes() == values.tobytes()
    plain = safetensors.numpy.load_file(path)
    assert plain["values"].tobytes() == values.tobytes()
    assert (plain["offsets"].dtype, plain["offsets"].tolist()) == (np.int64, [0, 2, 2, 3])


@pytest.mark.parametrize(
    "make",
    [
        lambda: jrg.asarray([]),
        lambda: jrg.asarray([[], []]),
        lambda: jrg.asarray([np.zeros((2, 0))]),
        lambda: {},
        lambda: np.arange(6, dtype=">i4").reshape(2, 3).T,
        lambda: {"a.b": np.ones(1), "a": {"b": np.zeros(2)}, "__metadata__": np.ones(3), "": np.ones(4), 'é"': {}},
        lambda: jrg.stack([jrg.stack([jrg.asarray(NESTED), jrg.asarray(NESTED[::-1])])] * 3),
    ],
)
def test_odd_trees(path, make):
    jrg.save(path, tree := make())
    assert lists(jrg.load(path)) == lists(tree)


def test_wide_integers_raise_rather_than_wrap(path):
    jrg.save(path, {"id": np.array([1, 2**40]), "small": np.array([1, 2])})
    file = jrg.open_memmap(path)
    for read in (lambda: jrg.load(path), lambda: file[:], lambda: list(jrg.batches(file, 2))):
        with pytest.raises(OverflowError, match="1099511627776"):
            read()
    assert (file["id"][1], file["small"][:].dtype) == (2**40, np.int32)


def test_load_places_every_leaf(path, table, cpus):
    jrg.save(path, table)
    assert {leaf.device for leaf in jax.tree.leaves(jrg.load(path, device=cpus[1]))} == {cpus[1]}
    with pytest.raises(ValueError, match=r"jragged\.shard"):
        jrg.load(path, device=jax.NamedSharding(jax.sharding.Mesh(cpus, "d"), jax.P("d")))


@pytest.mark.parametrize(
    ("tree", "message"),
    [([[1], [2]], "is a list"), ({1: np.ones(1)}, "keys must be str"), ({"a": None}, "'a' is a NoneType"),
     (np.array(["a"]), "strings"), (np.ma.array([1], mask=[True]), "mask")],
)  # fmt: skip
def test_save_refuses(path, tree, message):
    with pytest.raises(TypeError, match=message):
        jrg.save(path, tree)
    assert not os.listdir(path.parent)


def test_save_refuses_tracers_keys_and_bad_paths(path):
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: jrg.save(path, x))(np.ones(2))
    with pytest.raises(TypeError, match="key_data"):
        jrg.save(path, jax.random.key(0))
    with pytest.raises(TypeError, match="path comes first"):
        jrg.save({}, path)
    with pytest.raises(FileNotFoundError):
        jrg.save(path / "x", {})
    with pytest.raises(IsADirectoryError):
        jrg.save(path.parent, {})


@pytest.mark.parametrize("package", ["safetensors", "xxhash"])
def test_a_missing_package_says_how_to_install_it(path, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=r"pip install '\.\[files\]'"):
        jrg.save(path, {})


def test_save_keeps_links_modes_and_open_readers(path):
    (plain := path.with_name("plain")).touch()
    jrg.save(path, jrg.asarray(ROWS))
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    before = jrg.open_memmap(path)
    jrg.save(link, jrg.asarray(NESTED))
    assert (link.is_symlink(), stat.S_IMODE(path.stat().st_mode)) == (True, 0o640)
    assert (before[:].tolist(), jrg.load(path).tolist()) == (ROWS, NESTED)


def test_a_full_disk_leaves_the_old_file(path):
    resource = pytest.importorskip("resource")
    jrg.save(path, jrg.asarray(ROWS))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(OSError, match="nothing was changed") as caught:
            jrg.save(path, np.zeros(2**23, np.uint8))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert (jrg.load(path).tolist(), os.listdir(path.parent)) == (ROWS, [path.name])


KILLED = """
import os, resource, signal, sys
import numpy as np, jragged as jrg

def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)

for point in ("write", "fsync", "replace"):
    if os.fork() == 0:
        if point == "write":
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        else:
            setattr(os, point, die)
        jrg.save(sys.argv[1], np.zeros(2**20, np.uint8))
        os._exit(0)
    assert os.WIFSIGNALED(os.wait()[1]), point
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX signals")
def test_a_killed_save_leaves_the_old_file(path):
    jrg.save(path, jrg.asarray(ROWS))
    subprocess.run([sys.executable, "-c", KILLED, path], check=True, timeout=300)
    assert jrg.load(path).tolist() == ROWS


def test_every_truncation_and_flipped_bit_is_caught(path):
    jrg.save(path, {"x": jrg.asarray(ROWS), "y": np.ones(2, np.float32)})
    whole = path.read_bytes()
    with open(path, "r+b", buffering=0) as file:
        for position, byte in enumerate(whole):
            for mask in (1, 2, 4, 8, 16, 32, 64, 128, 255):
                os.pwrite(file.fileno(), bytes([byte ^ mask]), position)
                with pytest.raises(ValueError, match=r"^jragged\.load: '.*rows\.safetensors'"):
                    jrg.load(path)
            os.pwrite(file.fileno(), bytes([byte]), position)
        assert jrg.load(path)["x"].tolist() == ROWS
        for size in reversed(range(len(whole))):
            file.truncate(size)
            for read in (jrg.load, jrg.open_memmap):
                with pytest.raises(ValueError, match="truncated" if size > 8 else "not a safetensors file"):
                    read(path)


def test_a_file_made_from_the_manual_opens(path):
    write_rows(path, [1, 2, 3], [0, 2, 2, 3])
    assert jrg.load(path).tolist() == [[1, 2], [], [3]]


@pytest.mark.parametrize("offsets", [[0, 2, 1, 3], [1, 2, 3], [0, 2, 4], [0, 2], [0, 2**40, 3], [0, -1, 3], []])
def test_bad_offsets(path, offsets):
    write_rows(path, [1, 2, 3], offsets)
    for read in (jrg.load, lambda p: jrg.open_memmap(p)[0], lambda p: list(jrg.batches(jrg.open_memmap(p), 2))):
        with pytest.raises(ValueError, match="offsets"):
            read(path)


def test_a_wrong_longest_row_stops_batches(path):
    write_rows(path, range(9), [0, 1, 9], longest=1)
    with pytest.raises(ValueError, match="longer than recorded"):
        list(jrg.batches(jrg.open_memmap(path), 1, capacity=1))


@pytest.mark.parametrize("read", [jrg.load, jrg.open_memmap])
def test_foreign_and_newer_files(path, read):
    safetensors.numpy.save_file({"w": np.ones(2)}, path, {"format": "pt"})
    with pytest.raises(ValueError, match="no jragged manifest"):
        read(path)
    safetensors.numpy.save_file({"w": np.ones(2)}, path, {"jragged": '{"version": 2}'})
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        read(path)
    path.write_bytes(pickle.dumps(ROWS))
    with pytest.raises(ValueError, match="not a safetensors file"):
        read(path)


@pytest.mark.parametrize("read", [jrg.load, jrg.open_memmap])
@pytest.mark.parametrize("claim", ["header", "bytes", "shape", "reuse", "stack", "depth"])
def test_large_claims_allocate_nothing(path, read, claim):
    write_rows(path, [], [0], longest=0)
    header, data = split(path)
    tree = json.loads(header["__metadata__"]["jragged"])["tree"]
    if claim in ("bytes", "shape"):
        tree["values"]["shape"] = header["v"]["shape"] = [2**28]
        header["v"]["data_offsets"][1] += 2**30 * (claim == "bytes")
    elif claim == "reuse":
        tree = {"type": "dict", "items": {"a": tree, "b": tree}}
    elif claim == "stack":
        tree = {"type": "stack", "shape": [2**30], "rows": tree}
    metadata = {"jragged": "[" * 10**5} if claim == "depth" else sealed(tree)
    write(path, {**header, "__metadata__": metadata}, data)
    if claim == "header":
        path.write_bytes((9 * 10**7).to_bytes(8, "little") + path.read_bytes()[8:])
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="is damaged"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def test_memmap_selects_rows(path, table):
    jrg.save(path, table)
    file, expected = jrg.open_memmap(path), lists(table)

    def pick(index):
        return jax.tree.map(lambda rows: [rows[i] for i in index], expected, is_leaf=lambda x: isinstance(x, list))

    assert len(file) == 5
    for index in (slice(None), slice(1, 4), slice(None, None, -2), slice(3, 1), slice(2, 99)):
        assert lists(file[index]) == pick(range(5)[index])
    for index in ([4, 0, 0, -2], [], np.array([3, 2], np.uint8), jnp.array([2])):
        assert lists(file[index]) == pick(np.asarray(index, int))
    assert lists(file[np.array([True, False, False, True, False])]) == pick([0, 3])
    assert [row.tolist() for row in file["rows"]] == ROWS
    assert [row.tolist() for row in file["deep"]["nested"]] == NESTED
    row = file[np.int64(-3)]
    assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(row))
    assert (row["label"].tolist(), lists(row["deep"]["records"])) == ([4, 5], {"hits": [[], [3]], "pt": [1.5, 2.5]})
    assert jrg.sum(row["deep"]["nested"], axis=1).tolist() == [15]
    assert set(file[["rows", "label"]][:2]) == {"rows", "label"}


def test_memmap_refuses_bad_indices(path):
    jrg.save(path, {"x": jrg.asarray(ROWS), "vocabulary": np.arange(9), "s": jrg.stack([jrg.asarray(ROWS)])})
    file = jrg.open_memmap(path)
    with pytest.raises(ValueError, match=r"\['vocabulary'\] has 9"):
        len(file[["x", "vocabulary"]])
    with pytest.raises(ValueError, match="holds a stack"):
        file["s"][0]
    with pytest.raises(KeyError, match="the columns are"):
        file["y"]
    for index in (5, -6, [0, 5], 2**70, np.array([2**64 - 1], np.uint64)):
        with pytest.raises(IndexError, match="out of range for 5 rows"):
            file["x"][index]
    for index in (1.5, (0, 1), [[0]], [True], None, True):
        with pytest.raises(TypeError, match="index with an int"):
            file["x"][index]


def test_memmap_pickles_by_name(path, table):
    jrg.save(path, table)
    file = jrg.open_memmap(path)["deep"]["nested"]
    pickled = pickle.dumps(file)
    copy = pickle.loads(pickled)
    assert (copy[:].tolist(), repr(copy)) == (NESTED, repr(file))
    assert len(pickled) < 200 + len(str(path))
    jrg.save(path, {**table, "label": table["label"] + 1})
    with pytest.raises(ValueError, match="has changed"):
        pickle.loads(pickled)


def test_a_file_larger_than_memory_and_than_int32(path):
    """The file is sparse: it claims a tebibyte and takes a few blocks of the disk."""
    length, nrows = 2**24, 2**16
    offsets = np.append(np.arange(nrows) * length, (nrows - 1) * length + 2)
    size, start = int(offsets[-1]), offsets.nbytes
    o = {"type": "array", "name": "o", "dtype": "int64", "shape": [nrows + 1], "xxh3": ""}
    v = {"type": "array", "name": "v", "dtype": "uint8", "shape": [size], "xxh3": ""}
    header = {
        "__metadata__": sealed({"type": "ragged", "longest": length, "offsets": o, "values": v}),
        "o": {"dtype": "I64", "shape": [nrows + 1], "data_offsets": [0, start]},
        "v": {"dtype": "U8", "shape": [size], "data_offsets": [start, start + size]},
    }
    write(path, header, offsets.tobytes())
    try:
        with open(path, "r+b") as file:
            file.seek(size - 2, os.SEEK_END)
            file.write(b"\x07\x09")
        file = jrg.open_memmap(path)
        assert (len(file), file[[-1, -1]].tolist()) == (nrows, [[7, 9], [7, 9]])
        assert next(iter(jrg.batches(file, 1)))[0].capacity == length
        for read in (lambda: jrg.load(path), lambda: file[:]):
            with pytest.raises(OverflowError):
                read()
    finally:
        path.unlink()


def test_open_memmap_verifies_every_array_on_request(path):
    jrg.save(path, {"a": jrg.asarray([[1, 2], [3]]), "b": np.arange(2, dtype=np.int32), "c": np.zeros((2, 0))})
    whole = Path(path).read_bytes()
    assert jrg.open_memmap(path, verify=True)["a"][:].tolist() == [[1, 2], [3]]
    for position in range(8 + int.from_bytes(whole[:8], "little"), len(whole)):
        Path(path).write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        with pytest.raises(ValueError, match=r"^jragged.open_memmap: .* the checksum of '[ab].*' does not match"):
            jrg.open_memmap(path, verify=True)


@pytest.mark.parametrize("lost", [4, 2**16])
def test_a_file_that_is_truncated_while_mapped_is_refused(path, lost):
    jrg.save(path, {"x": jrg.arange([2**12] * 8)})
    file = jrg.open_memmap(path)
    batches = jrg.batches(file["x"], 2)
    running = iter(batches)
    next(running)
    os.truncate(path, os.path.getsize(path) - lost)
    for read in (lambda: file[-1], lambda: jrg.batches(file, 2), lambda: len(batches), lambda: next(running)):
        with pytest.raises(ValueError, match=r"truncated from .* while open"):
            read()


def test_a_path_that_goes_up_from_a_symbolic_link(tmp_path):
    (tmp_path / "real" / "inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "real" / "inner")
    jrg.save(tmp_path / "f", jrg.asarray([[0]]))
    path = tmp_path / "link" / ".." / "f"
    jrg.save(path, jrg.asarray([[1]]))
    assert pickle.loads(pickle.dumps(jrg.open_memmap(path)))[:].tolist() == jrg.load(path).tolist() == [[1]]


def test_a_file_that_may_not_be_replaced_stays_whole(tmp_path, monkeypatch):
    """As on Windows while the file is mapped."""

    def refuse(*_):
        raise PermissionError(13, "Access is denied")

    jrg.save(tmp_path / "a", jrg.asarray([[1], []]))
    monkeypatch.setattr("os.replace", refuse)
    with pytest.raises(PermissionError, match="open_memmap"):
        jrg.save(tmp_path / "a", jrg.asarray([[2]]))
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
    assert jrg.load(tmp_path / "a").tolist() == [[1], []]


def test_floats_that_narrowing_would_destroy_need_a_dtype(path):
    table = {"t": np.array([20000001.0, 20000003.0]), "n": np.arange(2)}
    jrg.save(path, table)
    readers = [
        lambda **dtype: jrg.load(path, **dtype),
        lambda **dtype: pickle.loads(pickle.dumps(jrg.open_memmap(path, **dtype)))[:],
        lambda **dtype: next(iter(jrg.batches(jrg.open_memmap(path, **dtype), 2)))[0],
        lambda **dtype: next(iter(jrg.batches(table, 2, **dtype)))[0],
        lambda **dtype: next(jrg.batches(iter([table]), 2, **dtype))[0],
    ]
    for read in readers:
        with pytest.raises(ValueError, match="float32"):
            read()
        assert jax.tree.map(lambda column: column.dtype.name, read(dtype="float32")) == {"t": "float32", "n": "int32"}
