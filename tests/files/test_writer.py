"""open_writer: the file that `save` would write, made from pieces, and never half of one."""

import errno
import gc
import os
import signal
import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import pytest
import safetensors.numpy

import jragged as jrg

NESTED = [[[1], [], [2, 3]], [], [[4, 5, 6]], [[]], [[7], [8]]]
RECORDS = [[{"hits": [1, 2], "pt": 0.5}], [], [{"hits": [], "pt": 1.5}, {"hits": [3], "pt": 2.5}], [], []]


def rows(tree, start=0, stop=None):
    return jax.tree.map(lambda x: x[start:stop], tree, is_leaf=lambda x: isinstance(x, jrg.Ragged))


def lists(tree):
    return jax.tree.map(lambda x: x.tolist(), tree, is_leaf=lambda x: isinstance(x, jrg.Ragged))


@pytest.fixture
def path(tmp_path):
    jrg.save(tmp_path / "rows.safetensors", jrg.asarray([[1, 2]]))
    return tmp_path / "rows.safetensors"


def is_as_it_was(path):
    return jrg.load(path).tolist() == [[1, 2]] and os.listdir(path.parent) == [path.name]


def test_pieces_make_the_tensors_that_save_writes(path, tmp_path):
    table = {
        "deep": {"nested": jrg.asarray(NESTED), "records": jrg.asarray(RECORDS)},
        "bytes": jrg.asarray([np.full((n, 301), n, np.uint8) for n in (1, 0, 3, 2, 1)]),
        "complex": np.arange(10, dtype=np.complex64).reshape(5, 2) * 1j,
        "label": np.arange(5),
    }
    with jrg.open_writer(path) as file:
        for start, stop in [(0, 2), (2, 2), (2, 3), (3, 5)]:
            piece = rows(table, start, stop)
            file.append({**piece, "bytes": piece["bytes"].with_capacity(9)})
        assert jrg.load(path).tolist() == [[1, 2]]
    assert os.listdir(tmp_path) == [path.name]
    jrg.save(tmp_path / "whole", table)
    assert lists(jrg.load(path)) == lists(table) == lists(jrg.open_memmap(path, verify=True)[:])
    assert lists(safetensors.numpy.load_file(path)) == lists(safetensors.numpy.load_file(tmp_path / "whole"))
    assert repr(jrg.batches(jrg.open_memmap(path), 2)) == repr(jrg.batches(table, 2))
    with pytest.raises(ValueError, match="is closed"):
        file.append(table)


@pytest.mark.parametrize(
    ("piece", "message"),
    [
        ({"x": jrg.asarray, "z": np.array}, r"has the columns .*'z'.*first had .*'y'"),
        ({"x": np.array, "y": np.array}, "same ragged axes"),
        ({"x": lambda rows: jrg.asarray(rows, dtype=float), "y": np.array}, "holds float32, but .* held int32"),
        ({"x": jrg.asarray, "y": np.ravel}, r"holds int64, but .* shape \(1,\)"),
        ({"x": jrg.asarray, "y": lambda rows: np.array(rows * 2)}, "same number of rows"),
        ({"x": list, "y": np.array}, "is a list"),
    ],
)
def test_another_kind_of_piece_is_refused_and_the_writer_goes_on(path, piece, message):
    good = {"x": jrg.asarray([[1, 2]]), "y": np.array([[3]])}
    with jrg.open_writer(path) as file:
        file.append(good)
        with pytest.raises((TypeError, ValueError), match=message):
            file.append({name: build([[9]]) for name, build in piece.items()})
        file.append({"x": jrg.asarray([[]]), "y": np.array([[4]])})
    assert lists(jrg.load(path)) == {"x": [[1, 2], []], "y": [[3], [4]]}


def test_an_error_or_no_piece_leaves_the_old_file(path):
    with pytest.raises(KeyboardInterrupt), jrg.open_writer(path) as file:
        file.append(jrg.asarray([[3]]))
        raise KeyboardInterrupt
    with pytest.raises(ValueError, match="nothing was appended"), jrg.open_writer(path):
        pass
    assert is_as_it_was(path)


def test_a_full_disk_leaves_the_old_file_or_loses_only_that_piece(path):
    resource = pytest.importorskip("resource")
    small = jrg.asarray([[3]])
    large = jrg.from_lengths(np.arange(2**15), [2**15])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def append_without_room(file):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, limits[1]))
        try:
            file.append(large)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.raises(OSError, match="this piece was not added") as caught, jrg.open_writer(path) as file:
        append_without_room(file)
    assert caught.value.errno == errno.EFBIG and is_as_it_was(path)
    with jrg.open_writer(path) as file:
        file.append(small)
        with pytest.raises(OSError, match="this piece was not added"):
            append_without_room(file)
        file.append(small)
    assert jrg.load(path).tolist() == [[3], [3]]


@pytest.mark.thorough
@pytest.mark.skipif(os.name == "nt", reason="there is no SIGKILL")
def test_a_killed_writer_leaves_the_old_file(path):
    program = f"""
import os, signal, jragged as jrg
with jrg.open_writer({str(path)!r}) as file:
    file.append(jrg.asarray([[3]]))
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == -signal.SIGKILL
    assert jrg.load(path).tolist() == [[1, 2]]


def test_memory_does_not_grow_with_the_file(path, request):
    piece = jrg.from_lengths(np.arange(2**16), np.full(2**14, 4))
    gc.disable()  # No piece may wait for the collector, which some versions of Python run rarely.
    request.addfinalizer(gc.enable)
    tracemalloc.start()
    with jrg.open_writer(path) as file:
        for _ in range(200):
            file.append(piece)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23 < path.stat().st_size / 8


def test_offsets_go_past_int32(path):
    piece = jrg.from_lengths(np.zeros((2**30, 0), np.int8), [2**30 - 2, 2])  # Items of no width take no bytes.
    with jrg.open_writer(path) as file:
        for _ in range(3):
            file.append(piece)
    assert safetensors.numpy.load_file(path)["offsets"][-1] == 3 * 2**30
    assert jrg.open_memmap(path, verify=True)[[5]].lengths.tolist() == [2]
