"""batches of an iterator: one shape across pieces, in memory that does not grow."""

import itertools
import tracemalloc

import jax
import numpy as np
import pytest

import jragged as jrg

pa = pytest.importorskip("pyarrow")

LENGTHS = np.random.default_rng(0).integers(0, 7, 300)
ROWS = [[i] * n for i, n in enumerate(LENGTHS.tolist())]
BOUNDS = [0, 3, 3, 50, 51, 200, 300]


def pieces(build=lambda rows, ids: {"x": rows, "id": ids}):
    return (build(ROWS[a:b], list(range(a, b))) for a, b in itertools.pairwise(BOUNDS))


def real_rows(pairs):
    found = []
    for batch, is_real in pairs:
        found += itertools.compress(zip(batch["id"].tolist(), batch["x"].tolist(), strict=True), is_real.tolist())
    return found


@pytest.mark.parametrize("batch_size", [None, 8])
def test_every_row_comes_once_in_one_shape_and_start_resumes(batch_size):
    options = {"batch_size": batch_size, "capacity": 24, "window": 64}
    for key in (None, jax.random.key(0)):
        pairs = list(jrg.batches(pieces(), key=key, **options))
        found = real_rows(pairs)
        assert (found == list(enumerate(ROWS))) == (key is None)
        assert sorted(found) == list(enumerate(ROWS))
        assert max(i - place for place, (i, _) in enumerate(found)) < 64 + 24
        assert len({str(jax.tree.map(jax.typeof, pair)) for pair in pairs}) == 1
        assert real_rows(jrg.batches(pieces(), key=key, start=17, **options)) == real_rows(pairs[17:])


def test_the_ends_of_pieces_and_windows_leave_no_batch_short():
    options = {"batch_size": 8, "capacity": 24, "filler": "empty"}
    whole = jrg.batches({"x": jrg.asarray(ROWS), "id": np.arange(300)}, **options)
    assert [real_rows([pair]) for pair in jrg.batches(pieces(), window=5, **options)] == [real_rows([p]) for p in whole]


@pytest.mark.parametrize("library", ["pyarrow", "awkward", "polars", "pandas"])
def test_pieces_of_other_libraries(library):
    module = pytest.importorskip(library)
    build = getattr(module, {"pyarrow": "table", "awkward": "Array"}.get(library, "DataFrame"))
    source = (build(piece) for piece in pieces() if len(piece["id"]))
    assert real_rows(jrg.batches(source, capacity=40)) == list(enumerate(ROWS))


def test_sharded_batches(cpus):
    sharding = jax.NamedSharding(jax.sharding.Mesh(cpus[:2], "rows"), jax.P("rows"))
    found = []
    for stack, is_real in jrg.batches(pieces(), capacity=200, device=sharding, window=128):
        assert stack["x"].values.shape == (2, 200)
        found += np.asarray(stack["id"])[np.asarray(is_real)].tolist()
    assert found == list(range(300))


@pytest.mark.thorough
def test_parquet_compiles_once_in_flat_memory(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    lengths = np.random.default_rng(0).integers(0, 100, 40_000)
    x = jrg.from_lengths(np.ones(lengths.sum(), np.int32), lengths)
    parquet.write_table(jrg.to_arrow({"x": x}), tmp_path / "f", row_group_size=1000)
    step = jax.jit(lambda batch: batch["x"].sum())
    source = parquet.ParquetFile(tmp_path / "f").iter_batches(700)
    batches = jrg.batches(source, capacity=2**14, key=jax.random.key(0), window=1000)
    total = int(step(next(batches)[0]))
    tracemalloc.start()
    total += sum(int(step(batch)) for batch, _ in batches)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (total, step._cache_size()) == (lengths.sum(), 1)
    assert peak < x.values.nbytes / 3


def test_mistakes_are_explained():
    with pytest.raises(TypeError, match=r"needs a capacity, but data\['x'\] lacks one"):
        jrg.batches(pieces(), 4)
    with pytest.raises(TypeError, match="a tuple for nested axes"):
        jrg.batches(iter([[[[1]]]]), capacity=4)
    with pytest.raises(TypeError, match="holds float32, but in the first piece it held int32"):
        jrg.batches(iter([[[1]], [[1.5]]]), capacity=4)
    batches = jrg.batches(iter([[[1, 2], [3, 4]], [[5] * 3]]), capacity=2, window=2)
    with pytest.raises(ValueError, match="has 3 items, but capacity is 2"):
        list(batches)
    batches = jrg.batches(iter([]), capacity=4)
    assert list(batches) == []
    with pytest.raises(ValueError, match="a new iterator"):
        list(batches)
