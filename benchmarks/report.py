"""The full tables of results, with our aims, as Markdown."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks.groups.ops import SEGMENT_OPS, SELECTION_OPS
from benchmarks.results import Result, Results, measured_on, milliseconds, number, peers, seconds, speedup, table

IN_FLOAT64 = " in float64"
TITLES = {
    "ops": "Ops",
    "ops" + IN_FLOAT64: "Ops in float64",
    "widths": "Other widths",
    "gradients": "Forward and backward",
    "fusion": "Fused jobs",
    "fusion" + IN_FLOAT64: "Fused jobs in float64",
    "verbs": "Everyday verbs",
    "jobs": "Whole jobs",
    "layers": "Layers and building",
    "row_functions": "`jrg.vmap`",
    "models": "Models, with their gradients",
    "sequences": "Sequence models",
    "minilm": "MiniLM",
    "language_model": "distilgpt2",
    "files": "Files",
    "exploration": "A notebook's exploration",
    "latency": "Latency",
    "scaling": "Skew and size",
}


def _verdict(cell: Result) -> str:
    text = f"{number(speedup(cell))}×"
    return f"**{text}, missed**" if speedup(cell) < cell["target"] else text


def _over_limit(cell: Result) -> str:
    ratio, aim = seconds(cell, "jragged") / seconds(cell, "limit"), 2 if cell["workload"] in ("medium", "wide") else 5
    text = f"{number(ratio)}×"
    return f"**{text}, missed**" if cell["op"] in SEGMENT_OPS and ratio > aim else text


def _aim(cell: Result) -> str:
    return f"{round(cell['target'], 2):g}×"


def _summary(label: str, cells: Sequence[Result], ratio: Any, worst: Any) -> list[str]:
    found = [(value, cell) for cell in cells if not math.isnan(value := ratio(cell))]
    if not found:
        return []
    value, cell = worst(found, key=lambda pair: pair[0])
    mean = statistics.geometric_mean(value for value, _ in found)
    return [label, f"{number(mean)}×", f"{number(value)}× ({cell['op']}, {cell['workload']})"]


def _ops(cells: Sequence[Result]) -> Iterator[str]:
    def over(name: str, base: str = "jragged") -> Any:
        return lambda cell: seconds(cell, name) / seconds(cell, base)

    core = [cell for cell in cells if cell["op"] in SEGMENT_OPS]
    rows = [
        _summary("Speed-up over the fastest peer, all cells", cells, speedup, min),
        _summary("… reductions, softmax and cumsum", core, speedup, min),
        _summary("… the other ops", [cell for cell in cells if cell["op"] in SELECTION_OPS], speedup, min),
        *(
            _summary(
                f"Time over the limit: reductions, softmax and cumsum on {' and '.join(names)}",
                [cell for cell in core if cell["workload"] in names],
                over("jragged", "limit"),
                max,
            )
            for names in (("medium", "wide"), ("short", "skewed"))
        ),
        _summary("Time of bfloat16 over float32", cells, over("jragged bfloat16"), max),
        _summary("Time with checks over without", cells, over("jragged", "jragged unchecked"), max),
        _summary(
            'Time of `kernels="xla"` over `jax.ops` from offsets',
            cells,
            over("jragged xla", "jax.ops from offsets"),
            max,
        ),
    ]
    yield table(["", "geometric mean", "worst cell"], filter(None, rows))
    names = list(
        dict.fromkeys(n for cell in cells for n, timing in cell["timings"].items() if timing["role"] == "peer")
    )
    shown = ["limit", *names, "jragged xla", "jax.ops from offsets"]
    yield table(
        ["op", "workload", "jragged", "speed-up", "over the limit", *shown, "first call"],
        (
            [
                cell["op"],
                cell["workload"],
                milliseconds(cell, "jragged"),
                _verdict(cell),
                _over_limit(cell),
                *(milliseconds(cell, name) for name in shown),
                number(cell["timings"]["jragged"]["first"] * 1e3),
            ]
            for cell in sorted(cells, key=lambda cell: (*SEGMENT_OPS, *SELECTION_OPS).index(cell["op"]))
        ),
    )


def _overview(cells: Sequence[Result]) -> Iterator[str]:
    """The ratios that have an aim, for a group of fused jobs, of models or in float64."""

    def over(name: str, base: str) -> Any:
        return lambda cell: seconds(cell, name) / seconds(cell, base)

    def building(cell: Result) -> float:
        mine, theirs = (cell["timings"][name] for name in ("jragged", peers(cell)[0]))
        return (mine["first"] - mine["best"]) / (theirs["first"] - theirs["best"])

    is_models = all(peers(cell) == ["padded JAX"] for cell in cells)
    rows = [
        _summary("Speed-up over the fastest peer", cells, speedup, min),
        _summary("Time of float64 over float32", cells, over("jragged", "jragged float32"), max),
        _summary("Time with the gradient over without", cells, over("its gradient", "jragged"), max),
        _summary("Time fused over unfused", cells, over("jragged", "unfused"), max),
        _summary("Time to trace and compile, over padding", cells if is_models else [], building, max),
    ]
    yield table(["", "geometric mean", "worst cell"], filter(None, rows))
    if is_models:
        each = "; ".join(f"{cell['op']} {number(building(cell))}×" for cell in cells)
        yield f"Tracing and compiling, over padding: {each}."


def _others(cell: Result) -> str:
    shown = [*peers(cell), *(name for name, timing in cell["timings"].items() if timing["role"] == "reference")]
    return "; ".join(f"{name} {milliseconds(cell, name)}" for name in shown)


def progress(cell: Result) -> str:
    """One line for a finished cell."""
    mine = milliseconds(cell, "jragged")
    return f"{cell['op']}, {cell['workload']}: {mine} ms, {_verdict(cell)} [{_others(cell)}]"


def tables(results: Results) -> str:
    """All results as Markdown."""
    parts = [f"{measured_on(results)} Times are in milliseconds."]
    for group, result in results.items():
        parts.append(f"### {TITLES[group]}")
        if group == "ops":
            parts += _ops(result["cells"])
        else:
            parts += _overview(result["cells"]) if group in ("fusion", "models") or IN_FLOAT64 in group else []
            rows = (
                [c["op"], c["workload"], milliseconds(c, "jragged"), _verdict(c), _aim(c), _others(c)]
                for c in result["cells"]
            )
            parts.append(table(["job", "workload", "jragged", "speed-up", "aim", "others, fastest peer first"], rows))
        parts += ["\n".join(result["notes"])] if result["notes"] else []
    return "\n\n".join(parts)
