"""batches: every row once, one shape, few spare slots."""

import collections
import io
import tracemalloc

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jragged as jrg
from jragged._files import packing, shuffle


def shapes(tree):
    return str(jax.tree.map(jax.typeof, tree))


def real_rows(pairs, name):
    return [row for batch, real in pairs for row, keep in zip(batch[name].tolist(), real.tolist(), strict=True) if keep]


nested_rows = st.lists(st.lists(st.lists(st.integers(0, 9), max_size=9), max_size=4), min_size=1, max_size=30)


@hypothesis.given(nested_rows, st.integers(1, 9))
@hypothesis.example([[], [], []], 2)
def test_every_row_comes_once_in_one_shape(rows, batch_size):
    data = {"x": jrg.asarray(rows, ragged_rank=2, dtype=np.int32), "id": np.arange(len(rows))}
    seen = set()
    for key in (None, jax.random.key(0), jax.random.PRNGKey(1)):
        batches = jrg.batches(data, batch_size, key=key)
        pairs = list(iter(batches))
        ids = real_rows(pairs, "id")
        assert (ids if key is None else sorted(ids)) == list(range(len(rows)))
        assert real_rows(pairs, "x") == [rows[i] for i in ids]
        assert (len(batches), real_rows(batches, "id")) == (len(pairs), ids)
        for batch, real in pairs:
            assert batch["x"].nrows == batch_size
            assert batch["x"].tolist() == [rows[i] for i in batch["id"].tolist()]
            for filler in np.asarray(batch["id"])[~np.asarray(real)]:
                assert any(rows[filler]) == any(map(any, [[len(inner) for inner in row] for row in rows]))
            seen.add(shapes((batch, real)))
    assert len(seen) == 1


@hypothesis.given(nested_rows, st.integers(4, 30), st.none() | st.integers(1, 9))
@hypothesis.example([[], [], []], 4, None)
def test_empty_fillers_take_no_slots(rows, capacity, batch_size):
    data = {"x": jrg.asarray(rows, ragged_rank=2, dtype=np.int32), "id": np.arange(len(rows)) + 1}
    seen = set()
    for key in (None, jax.random.key(0)):
        pairs = list(jrg.batches(data, batch_size, key=key, capacity=capacity, filler=batch_size and "empty"))
        assert sorted(real_rows(pairs, "id")) == list(range(1, len(rows) + 1))
        for batch, real in pairs:
            assert batch["x"].tolist() == [rows[i - 1] if i else [] for i in batch["id"].tolist()]
            assert (batch["x"].capacity, real.tolist()) == (capacity, [i > 0 for i in batch["id"].tolist()])
            seen.add(shapes(batch))
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("lengths", "key", "least"),
    [
        (np.random.default_rng(0).integers(60, 301, 5000), jax.random.key(0), 0.97),
        (np.sort(np.random.default_rng(0).integers(60, 301, 5000)), None, 0.97),
        (np.random.default_rng(0).choice([20, 180], 9000), jax.random.key(0), 0.97),
        (np.random.default_rng(0).poisson(0.2, 10**6), None, 0.95),
    ],
    ids=["shuffled", "sorted", "two lengths", "mostly empty"],
)
def test_a_budget_is_filled(lengths, key, least):
    batches = jrg.batches(jrg.from_lengths(np.zeros(lengths.sum(), np.int8), lengths), capacity=8192, key=key)
    assert lengths.sum() / (8192 * len(batches)) >= least
    assert next(iter(batches))[0].nrows <= 3 * 8192 / lengths.mean()


def test_a_budget_on_one_column_and_over_shards():
    data = {"a": jrg.asarray([[1, 2, 3], [4]] * 20), "b": jrg.asarray([[5], [6] * 7] * 20)}
    pairs = list(jrg.batches(data, capacity={"a": 8}))
    assert (len(pairs), real_rows(pairs, "b")) == (10, data["b"].tolist())
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "rows"), jax.P("rows"))
    stacks = [jax.device_get(stack) for stack, _ in jrg.batches(data["a"], capacity=8, device=sharding)]
    assert [stack.offsets[:, -1].tolist() for stack in stacks] == [[8, 8]] * 5


def test_bad_budgets_are_explained():
    x = jrg.asarray([[1, 2, 3], [4]])
    for data in (x, np.ones(3)):
        with pytest.raises(TypeError, match="pass batch_size"):
            jrg.batches(data)
    with pytest.raises(ValueError, match=r"has 3 items, but capacity is 2. Pass capacity=3 or more\.$"):
        jrg.batches(x, capacity=2)
    with pytest.raises(ValueError, match="or filler='empty'"):
        jrg.batches(x, 2, capacity=3)
    with pytest.raises(ValueError, match="filler must be"):
        jrg.batches(x, 2, filler="zeros")


def test_no_rows_give_no_batches():
    assert list(jrg.batches(jrg.asarray([]), capacity=4)) == []
    batches = jrg.batches(jrg.asarray([]), 4, key=jax.random.key(0))
    assert (len(batches), list(batches)) == (0, [])


def test_equal_and_dense_rows_fill_every_batch():
    batches = jrg.batches((jrg.asarray(np.ones((10, 3))), np.ones((10, 2))), 4)
    assert [(x.capacity, y.shape, int(np.sum(np.asarray(real)))) for (x, y), real in batches] == [
        (12, (4, 2), n) for n in (4, 4, 2)
    ]


def test_a_masked_loss_has_finite_gradients():
    [(x, real)] = jrg.batches(jrg.asarray([[1.0, 2.0, 3.0], [4.0]]), 4)
    loss = jax.jit(jax.grad(lambda w: jnp.where(real, (w * x.mean(axis=1)) ** 2, 0).sum()))
    assert (x.tolist()[2:], float(loss(1.0))) == ([[4.0], [4.0]], 40.0)


def test_the_filler_is_found_outside_the_sample():
    lengths = np.zeros(100_000, int)
    lengths[70_001] = 2
    x = jrg.from_lengths(np.array([7, 8]), lengths)
    *_, (last, real) = jrg.batches(x, 30_000)
    assert (last.tolist()[-1], real.tolist()[-1]) == ([7, 8], False)


def test_capacity_by_column_and_axis():
    data = {"a": jrg.asarray([[[1], [2, 3]], [[4]]]), "b": jrg.asarray([[1], [2]])}
    for capacity, expected in [(8, (8, 4, 8)), ((8, 9), (8, 9, 8)), ({"a": (None, 7)}, (3, 7, 2))]:
        [(batch, _)] = jrg.batches(data, 2, capacity=capacity)
        assert (batch["a"].capacity, batch["a"].values.capacity, batch["b"].capacity) == expected


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"capacity": 4}, ValueError, r"longest row of data\['x'\] has 5 items.*capacity is 4.*capacity=6"),
        ({"capacity": 5}, ValueError, "1 filler rows"),
        ({"capacity": (9, 9)}, ValueError, "more entries"),
        ({"capacity": {"y": 9}}, ValueError, "the columns are"),
        ({"batch_size": 0}, ValueError, "at least 1"),
        ({"key": 0}, TypeError, r"jax\.random\.key"),
        ({"key": [1, 2]}, TypeError, r"jax\.random\.key"),
        ({"device": "cpu"}, TypeError, "device must be"),
    ],
)
def test_bad_options_raise_before_the_first_batch(options, error, message):
    with pytest.raises(error, match=message):
        jrg.batches({"x": jrg.asarray([[1], [2], [3], [4] * 5])}, **{"batch_size": 2, **options})


@pytest.mark.parametrize("data", [{"x": np.ones(2), "y": np.ones(3)}, [[1, 2], [3]], {}])
def test_rows_must_agree(data):
    with pytest.raises(ValueError, match="same number of rows"):
        jrg.batches(data, 2)


def test_batches_are_on_the_device_before_they_are_asked_for(cpus, monkeypatch):
    x, puts, put = jrg.asarray([[1], [2], [3], [4]]), [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda *args: puts.append(args) or put(*args))
    with jax.transfer_guard("disallow"):
        first = next(iter(jrg.batches(x, 1, device=cpus[2])))
    leaves = jax.tree.leaves(first)
    assert ({leaf.device for leaf in leaves}, len(puts)) == ({cpus[2]}, 2 * len(leaves))


def test_tqdm_knows_the_total():
    tqdm = pytest.importorskip("tqdm")
    with tqdm.tqdm(jrg.batches(np.ones(10), 4), file=io.StringIO()) as bar:
        assert bar.total == 3


def test_a_file_gives_the_same_batches_without_reading_all_its_offsets(tmp_path):
    lengths = np.random.default_rng(0).integers(0, 4, 1_000_000)
    data = {"x": jrg.from_lengths(np.arange(lengths.sum()), lengths), "y": np.arange(len(lengths))}
    jrg.save(tmp_path / "f", data)
    key = jax.random.key(0)
    expected, _ = next(iter(jrg.batches(data, 64, key=key)))
    tracemalloc.start()
    batch, _ = next(iter(jrg.batches(jrg.open_memmap(tmp_path / "f"), 64, key=key)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (batch["x"].tolist(), shapes(batch)) == (expected["x"].tolist(), shapes(expected))
    assert peak < len(lengths)


@pytest.mark.parametrize("count", [2**16 + 1, 2**18, 300_001])
def test_a_large_order_is_a_well_mixed_permutation(count):
    one, other = (shuffle.order("batches", jax.random.key(seed), count)(0, count) for seed in (0, 1))
    assert np.array_equal(np.sort(one), np.arange(count))
    for a, b in [(one, np.arange(count)), (one, other), (one[1:], one[:-1])]:
        assert abs(np.corrcoef(a, b)[0, 1]) < 5 / count**0.5


def test_a_small_order_is_uniform():
    found = collections.Counter(tuple(shuffle.order("batches", jax.random.key(i), 3)(0, 3)) for i in range(600))
    assert len(found) == 6
    assert min(found.values()) > 70


def test_three_epochs_of_sentences(data):
    papers = pytest.importorskip("pyarrow.parquet").read_table(data / "federalist.parquet")
    sentences = jrg.from_arrow(papers["tokens"]).values
    traces = []

    @jax.jit
    def step(batch, real):
        traces.append(None)
        return jnp.where(real, batch["tokens"].lengths, 0).sum()

    for epoch in range(3):
        pairs = list(jrg.batches({"tokens": sentences, "id": np.arange(5594)}, 64, key=jax.random.key(epoch)))
        assert sorted(real_rows(pairs, "id")) == list(range(5594))
        assert sum(int(step(*pair)) for pair in pairs) >= 0.85 * len(pairs) * pairs[0][0]["tokens"].capacity
    assert len(traces) == 1


@pytest.mark.parametrize("options", [{"batch_size": 7}, {"capacity": 30}, {"batch_size": 5, "capacity": 16}])
def test_start_gives_the_same_batches_from_there_on(options):
    lengths = np.random.default_rng(0).choice([0, 0, 2, 3, 8], 200)
    data = {"x": jrg.from_lengths(np.arange(lengths.sum()), lengths), "id": np.arange(200)}
    for key in (None, jax.random.key(0)):
        whole = [batch["id"].tolist() for batch, _ in jrg.batches(data, key=key, **options)]
        for start in (1, 11, len(whole) - 1, len(whole), len(whole) + 3):
            rest = jrg.batches(data, key=key, start=start, **options)
            assert len(rest) == len(whole[start:])
            assert [batch["id"].tolist() for batch, _ in rest] == whole[start:]


def test_start_reads_no_earlier_values(monkeypatch):
    reads = []
    read = packing.Packing.read
    monkeypatch.setattr(packing.Packing, "read", lambda self, rows: reads.append(rows.tolist()) or read(self, rows))
    [(last, _)] = jrg.batches(jrg.asarray(np.arange(100_000)[:, None]), 2, start=49_999)
    assert last.tolist() == [[99_998], [99_999]]
    assert reads == [[99_998, 99_999]]


@pytest.mark.parametrize("quotas", [[6], [3, 2], [1, 0]])
def test_a_part_takes_as_many_rows_as_fit(quotas):
    rng = np.random.default_rng(0)
    lengths = rng.choice([0, 0, 2, 3, 9], (2, 600))
    tree = jax.device_get([jrg.from_lengths(np.zeros(own.sum(), np.int8), own) for own in lengths])
    plan = packing.plan(tree, [9, 9], quotas[0], None, copies=True)
    begin = 0
    for batch in plan.parts(shuffle.order("batches", None, 600), quotas):
        for rows, quota in zip(batch, quotas, strict=True):
            counts = range(min(quota, 600 - begin) + 1)
            used = [lengths[:, begin : begin + n].sum(1) + (plan.nrows - n) * lengths[:, plan.filler] for n in counts]
            most = max(n for n in counts if (used[n] <= plan.capacities).all())
            assert rows.tolist() == list(range(begin, begin + most))
            begin += most
    assert begin == 600
