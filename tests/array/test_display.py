"""`repr` and `_repr_html_`."""

import html.parser
import socket
import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jragged as jrg


class Page(html.parser.HTMLParser):
    """The text and the bars of some HTML, whose tags must be balanced."""

    def __init__(self, x):
        super().__init__()
        self.open, self.tags, self.text, self.bars = [], set(), "", []
        self.feed(x._repr_html_())
        assert not self.open

    def handle_starttag(self, tag, attrs):
        self.open.append(tag)
        self.tags.add(tag)
        self.bars += [int(value) for name, value in attrs if name == "title"]

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        self.text += data


def shows(x, *parts):
    for shown in (repr(x), Page(x).text):
        for part in parts:
            assert part in shown


@pytest.fixture
def x():
    return jrg.from_lengths(np.float32([0.1, 2, 1e30, 4, np.inf, 777]), [3, 0, 2])


def by_leaf(function, *xs):
    return jax.tree.map(function, *jax.device_get(xs))


def test_rows_and_facts(x, cpus):
    assert repr(x.to_device(cpus[2])) == (
        "Ragged([[0.1, 2.0, 1e+30],\n"
        "        [],\n"
        "        [4.0, inf]],\n"
        "       shape=(3, None), dtype=float32, slots=5/6, device=cpu:2)"
    )
    shows(x, "[0.1, 2.0, 1e+30]", "(3, None)", "float32", "5/6", "cpu:0")
    assert Page(x).bars == [3, 0, 2] and "777" not in Page(x).text


@pytest.mark.parametrize(
    ("rows", "options", "parts"),
    [
        ([], {}, ["(0, None)", "0/0"]),
        ([[], []], {}, ["[]", "(2, None)"]),
        ([[True, False]], {}, ["[True, False]", "bool"]),
        ([[1 + 2j]], {}, ["[1+2j]"]),
        ([[0.1]], {"dtype": jnp.bfloat16}, ["[0.1001]", "bfloat16"]),
        ([list(range(50))], {}, ["[0, 1, 2, 3, 4, ..., 45, 46, 47, 48, 49]"]),
        ([[[1], [], [2, 3]]], {"capacity": (4, 8)}, ["[[1], [], [2, 3]]", "(3/4, 3/8)"]),
        ([np.arange(4).reshape(2, 2)], {}, ["[[0, 1], [2, 3]]", "(1, None, 2)"]),
        ([np.zeros((2, 0))], {}, ["[[], []]"]),
        ([[{"b": [1, 2], "a": 0.5}]], {}, ["[{'a': 0.5, 'b': [1, 2]}]", "{'a': float32, 'b': [int32]}"]),
    ],
)
def test_kinds_of_rows(rows, options, parts):
    shows(jrg.asarray(rows, **options), *parts)


def test_wide_and_deep_arrays_stay_short():
    deep = [1, 2, 3]
    for _ in range(7):
        deep = [deep] * 3
    for rows in (deep, [[{f"f{i}": i for i in range(200)}] * 9], [np.zeros((20, 20, 20))]):
        assert len(repr(jrg.asarray(rows))) < 1500


def test_field_names_are_escaped():
    record = jrg.asarray([[{"<script>&amp;\n": 1}]])
    shows(record, "'<script>&amp;\\n'")
    assert "script" not in Page(record).tags


@pytest.mark.parametrize("on_host", [True, False], ids=["cpu", "as on an accelerator"])
def test_a_large_array_is_not_copied(on_host, monkeypatch):
    big = jrg.from_offsets(np.arange(10**7, dtype=np.int32), np.arange(10**6 + 1) * 10).block_until_ready()
    monkeypatch.setattr(jrg._display, "_is_on_host", lambda shard: on_host)
    shows(big, "[0, 1, 2,", "9999999]", "...", "10000000/10000000")
    tracemalloc.start()
    page = Page(big)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6 and page.bars == [10] * 60 and "evenly spaced" in page.text


def test_stacks(x, cpus):
    stack = by_leaf(lambda leaf: np.stack([leaf] * 4), x)
    shows(stack, "(4, 3, None)", "[4.0, inf]", "20/24", "host")
    shows(by_leaf(lambda leaf: np.stack([leaf] * 9), stack), "(9, 4, 3, None)", "[4.0, inf]", "...")
    shows(by_leaf(lambda leaf: leaf[:0], stack), "(0, 3, None)")
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
        sharded = jax.device_put(stack, NamedSharding(mesh, PartitionSpec("a")))
        with jax.set_mesh(mesh), jax.transfer_guard("disallow"):
            shows(sharded, "[4.0, inf]", "20/24", "(cpu:0, cpu:1, cpu:2, cpu:3)")
            assert Page(sharded).bars == [3, 0, 2] * 4


def test_tracers(x):
    jax.jit(lambda y: (shows(y, "<traced>", "(3, None)", "float32"), shows(x, "[4.0, inf]")))(x)
    jax.grad(lambda values: shows(x.with_values(values), "<traced>") or 0.0)(x.values)
    jax.vmap(lambda y: shows(y, "Ragged(offsets="))(jrg.asarray([[1, 2], [3]]))


def test_deleted_buffers(x):
    repr(x)
    jax.jit(lambda values: values + 1, donate_argnums=0)(x.values)
    shows(x, "<deleted>", "(3, None)")


def test_bad_offsets_are_reported_rather_than_followed(x):
    with jrg.options(checks=False):
        shows(jrg.from_offsets(x.values, [0, 2, 99]), "<unreadable: the offsets are damaged: they end at 99")


def test_a_computation_that_failed_is_reported(x, monkeypatch):
    def fail(shard):
        raise jax.errors.JaxRuntimeError("INTERNAL: ValueError: jragged.take: too <small>\nTraceback")

    monkeypatch.setattr(jrg._display, "_is_on_host", fail)
    shows(x, "<unreadable: jragged.take: too <small>>")


class Unprintable:
    def __repr__(self):
        raise RuntimeError


def test_leaves_that_are_not_arrays(x, cpus):
    shows(jax.eval_shape(lambda: x), "<abstract>", "(3, None)", "float32")
    shows(jax.tree.map(lambda _: None, x), "Ragged(offsets=None, values=None)")
    shows(jax.tree.map(lambda _: "<b>", x), "Ragged(offsets='<b>', values='<b>')")
    shows(jax.tree.map(lambda leaf: leaf.sharding, x), "SingleDeviceSharding")
    shows(jax.tree.map(lambda leaf: leaf.shape, x), "Ragged(offsets=(4,), values=(6,))")
    shows(jax.tree.map(lambda _: Unprintable(), x), "Ragged(")
    shows(by_leaf(lambda leaf: leaf > 0, x), "<unreadable")


PROCESS = """
import sys, jax, numpy as np, jragged as jrg
rank, address = int(sys.argv[1]), sys.argv[2]
jax.config.update("jax_cpu_collectives_implementation", None)
jax.distributed.initialize(address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address)
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P("d"))
mine = jax.device_get(jrg.asarray([[rank, 7], [8]]))
x = jax.tree.map(lambda leaf: jax.make_array_from_process_local_data(sharding, leaf[None]), mine)
print(x, x._repr_html_())
"""


def test_a_stack_that_spans_processes_shows_the_local_members(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    commands = [[sys.executable, "-c", PROCESS, str(rank), address] for rank in range(2)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    for rank, output in enumerate(outputs):
        assert output.count(f"[{rank}, 7]") == output.count("in another process") == 2
        assert f"[{1 - rank}, 7]" not in output


def test_digits_are_numpys():
    with jax.enable_x64():
        days = jrg.asarray([[2460310.125, 2460310.635]])
        assert "[2460310.125, 2460310.635]" in repr(days)
        with np.printoptions(precision=1):
            assert "[2460310.1, 2460310.6]" in repr(days)
    assert "[123456.7, 12352.0]" in repr(jrg.asarray([[123456.7, 12352.0]]))
    assert "[12352.0]" in repr(jrg.asarray([[12352.0]], dtype=jnp.bfloat16))
