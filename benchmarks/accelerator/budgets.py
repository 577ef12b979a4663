"""What each job may cost on a GPU, and the measurement that is held against it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import jragged as jrg
from benchmarks.accelerator import h100
from benchmarks.accelerator.cases import Case
from benchmarks.accelerator.lowered import Lowered, Product
from benchmarks.workloads import NAMES


@dataclasses.dataclass(frozen=True)
class Budget:
    """The most that a job may take under `jragged.checked`. None sets no limit.

    Attributes:
        launches: Kernel launches.
        waits: Waits for the host. Zero also forbids every loop of unknown length.
        traffic: Bytes moved, over those of the inputs and outputs.
        temporary: Scratch memory, over the same.
        flops: The arithmetic of products, over what the real items need.
        gigabytes: Scratch memory in all.
        padding: Bytes moved, over those of padded JAX. Where padding would triple the tokens, they must be fewer.
        by_radix: Rows of scalars take no comparison sort.
        in_bfloat16: Every product takes bfloat16 and sums in float32.
    """

    launches: int | None
    waits: int = 0
    traffic: float | None = None
    temporary: float | None = None
    flops: float | None = None
    gigabytes: float | None = None
    padding: float | None = None
    by_radix: bool = False
    in_bfloat16: bool = False


ONCE_A_PROGRAM = 2
"""The launches that check the offsets of a program's arguments. They come on top of its ops' budgets."""

BUDGETS = {
    **dict.fromkeys(["sum", "max", "mean"], Budget(14, traffic=4)),
    **dict.fromkeys(["cumsum", "filter"], Budget(14)),
    **dict.fromkeys(["argmax", "categorical", "embedding_bag"], Budget(20)),
    **dict.fromkeys(["take", "concatenate", "to_padded", "combinations"], Budget(25, temporary=1)),
    **dict.fromkeys(["sort", "argsort", "top_k"], Budget(25, by_radix=True)),
    "softmax": Budget(30),
    "softmax and gradient": Budget(50),
    "per-row matmul": Budget(25, flops=2, gigabytes=1),
    "attention": Budget(120, gigabytes=1, padding=1.2, in_bfloat16=True),
    "attention and gradient": Budget(350, gigabytes=2, padding=1.2, in_bfloat16=True),
    "attention with dropout and ALiBi, and gradient": Budget(400, gigabytes=2, in_bfloat16=True),
    "decoding step": Budget(120, gigabytes=1, padding=1.2, in_bfloat16=True),
    "attention with no bound": Budget(None, waits=8, in_bfloat16=True),
    "transformer block's gradient": Budget(500),
    **dict.fromkeys(["tuned attention", "tuned attention with no bound"], Budget(25)),
    "tuned attention and gradient": Budget(50),
    "tuned per-row matmul": Budget(12),
    "tuned per-row matmul and gradients": Budget(36),
}

CELLS = [*((job, name) for name in NAMES for job in BUDGETS), *((job, "experts") for job in BUDGETS if "matmul" in job)]
"""Each job and the name of its workload."""


@dataclasses.dataclass(frozen=True)
class Cost:
    """What a job takes under `jragged.checked`."""

    counts: h100.Counts
    waits: int
    products: list[Product]


def cost(case: Case) -> Cost:
    """Compiles jragged's program. Loops of unknown length count with the trips that they make on the workload."""
    function, operands = jrg.checked(case.ours[0]), case.ours[1:]
    with h100.as_default_device():
        lowered = Lowered(function, *operands)
    trips = lowered.trips()
    counts = h100.count(function, *operands, trips=max(trips, default=1))
    # The host reads a loop's condition before each trip, and once more to learn that it is over.
    waits = counts.work.conditionals + counts.work.dynamic_loops + sum(trips)
    if counts.work.dynamic_loops > len(trips):
        raise ValueError("XLA made a loop of unknown length of its own, whose trips cannot be counted.")
    return Cost(counts, waits, lowered.products())


def overruns(job: str, name: str, case: Case, cost: Cost) -> Iterator[str]:
    """A phrase for each way in which `job` passes its budget on the workload `name`."""
    budget, counts, work = BUDGETS[job], cost.counts, cost.counts.work
    flops = sum(product.flops for product in cost.products)
    limits = {
        "launches": (work.launches, budget.launches and budget.launches + ONCE_A_PROGRAM),
        "host waits": (cost.waits, budget.waits),
        "conditionals": (work.conditionals, 0),
        "callbacks": (work.callbacks, 0),
        "times the least bytes": (work.bytes / counts.least, budget.traffic),
        "times the inputs and outputs in temporaries": (counts.temporary / counts.least, budget.temporary),
        "times the real FLOPs": (flops / max(case.flops, 1), budget.flops),
        "GB of temporaries": (counts.temporary / 1e9, budget.gigabytes),
        "comparison sorts": (work.comparison_sorts, 0 if budget.by_radix and name != "wide" else None),
    }
    if budget.padding is not None:
        ratio = work.bytes / h100.count(*case.plain).work.bytes
        limits["times the bytes of padding"] = ratio, 1 if case.padding >= 3 else budget.padding
    for what, (found, limit) in limits.items():
        if limit is not None and found > limit:
            yield f"{round(found, 2)} {what}, over {limit}"
    types = {product.types for product in cost.products}
    if budget.in_bfloat16 and types != {("bf16", "bf16", "f32")}:
        yield f"products of the types {sorted(types)}"
