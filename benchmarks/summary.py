"""The few figures that a user reads: one narrow table, and the headlines. Each is against the fastest peer."""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Iterator, Sequence

from benchmarks.results import Result, Results, fastest_peer, measured_on, milliseconds, number, speedup, table

# A row's label, and then its cell's group, its op and a part of its workload's name.
_JOBS = (
    ("Attention on 128 sentences", "layers", "attention", ""),
    ("The same, with its gradient", "layers", "attention and gradient", ""),
    ("MiniLM on 256 sentences", "minilm", "embed", ""),
    ("Attention with ALiBi, with gradient", "sequences", "attention with ALiBi, and gradient", ""),
    ("Two training steps of distilgpt2", "language_model", "train", ""),
    ("distilgpt2 continues 32 prompts", "language_model", "decode", ""),
    ("A GRU by `jrg.vmap`, with gradient", "sequences", "GRU, and gradient", ""),
    ("Equinox attention by `jrg.vmap`, with gradient", "row_functions", "MultiheadAttention, against padding", ""),
    ("Graph attention, with gradient", "jobs", "graph attention, 8 heads of 8, and gradient", ""),
    ("Dimuon masses of a million events", "jobs", "dimuon masses", ""),
    ("`embedding_bag`, sum", "layers", "embedding_bag, sum", ""),
    ("8,192 items times one matrix a row", "layers", "x @ w, one matrix a row", ""),
    ("`asarray` of 10,000 int64 rows", "layers", "build", "int64"),
    ("`load` of 10,000 token rows", "files", "load", ""),
    ("`save` of the same", "files", "save", ""),
    ("A notebook on 1,000 events, with a new sample", "exploration", "another sample", ""),
    ("The same on a million, with a new cut", "exploration", "another cut", "1,000,000"),
    ("1,000 small eager sums", "latency", "sum", "warm"),
)
_MEANS = {
    "ops in float64": ("cells of ops in float64", "each one's own"),
    "fusion": ("cells of fused jobs", "Numba"),
    "fusion in float64": ("such cells in float64", "Numba"),
    "models": ("models, with gradients", "padded JAX"),
}
_HEADLINE_OPS = ("attention", "load", "another sample", "another cut")


def _cells(results: Results, group: str) -> list[Result]:
    """The group's cells that some peer did."""
    return [cell for cell in results.get(group, {}).get("cells", []) if fastest_peer(cell)]


def _jobs(results: Results) -> Iterator[tuple[str, Result]]:
    for label, group, op, workload in _JOBS:
        yield from ((label, c) for c in _cells(results, group) if c["op"] == op and workload in c["workload"])


def _losses(results: Results) -> list[Result]:
    """The cells that another library wins. The groups left out compare jragged with dense arrays or with itself."""
    cells = [cell for group in results if group not in ("latency", "scaling") for cell in _cells(results, group)]
    return [cell for cell in cells if speedup(cell) < 1 and not fastest_peer(cell).startswith("jragged")]


def _mean_speedup(cells: Sequence[Result], name: str = "jragged") -> str:
    ratios = [ratio for cell in cells if not math.isnan(ratio := speedup(cell, name))]
    return f"{number(statistics.geometric_mean(ratios))}×" if ratios else "–"


def _row(label: str, cell: Result) -> list[str]:
    return [label, milliseconds(cell, "jragged"), fastest_peer(cell), f"{number(speedup(cell))}×"]


def narrow_table(results: Results) -> str:
    """The ops in a few rows, and then whole jobs."""
    rows = []
    if ops := _cells(results, "ops"):
        worst = min(ops, key=speedup)
        rows += [
            [f"Geometric mean of the chart's {len(ops)} points", "", "each point's own", _mean_speedup(ops)],
            ['The same, with `kernels="xla"`', "", "each point's own", _mean_speedup(ops, "jragged xla")],
            _row(f"The worst point: `{worst['op']}` on *{worst['workload']}*", worst),
        ]
    for group, (what, peer) in _MEANS.items():
        if cells := _cells(results, group):
            rows += [
                [f"Geometric mean of {len(cells)} {what}", "", peer, _mean_speedup(cells)],
                _row(f"The worst: {(worst := min(cells, key=speedup))['op']}, {worst['workload']}", worst),
            ]
    rows += [_row(label, cell) for label, cell in _jobs(results)]
    return table(["job", "jragged, ms", "fastest peer", "speed-up"], rows)


def _against(cell: Result) -> str:
    peer = fastest_peer(cell)
    times = f"{milliseconds(cell, 'jragged')} ms against {milliseconds(cell, peer)} ms"
    return f"{cell['op']} ({cell['workload']}): {number(speedup(cell))}× the speed of {peer}, {times}"


def headlines(results: Results) -> str:
    """The figures that the README repeats."""
    lines = []
    if ops := _cells(results, "ops"):
        winners = collections.Counter(map(fastest_peer, ops)).most_common()
        lines += [
            f"Geometric mean of {len(ops)} cells of ops: {_mean_speedup(ops)}",
            f'The same with kernels="xla": {_mean_speedup(ops, "jragged xla")}',
            f"The fastest peer in those cells: {', '.join(f'{name} in {count}' for name, count in winners)}",
            f"The worst of them is {_against(min(ops, key=speedup))}",
        ]
    for group, (what, _) in _MEANS.items():
        if cells := _cells(results, group):
            lines.append(f"Geometric mean of {len(cells)} {what}: {_mean_speedup(cells)}")
    lines += [_against(cell) for _, cell in _jobs(results) if cell["op"] in _HEADLINE_OPS]
    lines += [f"A peer wins {_against(cell)}" for cell in _losses(results)]
    return "\n".join(["### Headlines for the README", "", measured_on(results), "", *(f"- {line}" for line in lines)])
