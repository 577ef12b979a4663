"""A time-series analysis from a flat table and back: the tracks of storms, smoothed, cut at gaps and resampled.

    pip install pyarrow
    python examples/storms.py

The readings are generated.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

import jragged as jrg


def generate() -> Any:
    """Readings six hours apart, in no order, of which some are missing."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(8, 40, 12)
    table = {
        "name": np.repeat([f"storm {letter}" for letter in "ABCDEFGHIJKL"], lengths),
        "hour": np.concatenate([6 * np.arange(n) for n in lengths]),
        "wind": np.concatenate([30 + 70 * np.hanning(n) + rng.normal(0, 5, n) for n in lengths]),
    }
    return pa.table(table).take(rng.permutation(lengths.sum())[: int(0.9 * lengths.sum())])


def analyse(readings: Any) -> Any:
    """For each unbroken leg of each track, the mean wind of the last three readings, at every third hour."""
    names, storms = jrg.group_by(readings, "name", sort_by="hour")
    storms = storms.with_field("wind", jrg.rolling(storms["wind"], 3, "mean", min_items=1))
    legs = jrg.split(storms, storms["hour"] - jrg.shift(storms["hour"], 1, fill_value=0) > 6)
    hours = jrg.repeat(legs["hour"], 2, axis=2)[:, :, :-1]
    hours += 3 * (jrg.positions(hours) % 2)
    columns = {"leg": jrg.positions(legs, 1)[..., None] + 0 * hours, "hour": hours}
    columns["wind"] = jrg.interp(hours, legs["hour"], legs["wind"])
    return jrg.to_table({"name": names} | {name: jrg.flatten(x, 2) for name, x in columns.items()})


if __name__ == "__main__":
    print(analyse(generate()).slice(0, 12))
