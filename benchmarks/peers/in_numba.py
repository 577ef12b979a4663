"""The whole jobs as an expert's parallel loops. Each takes offsets and flat arrays of `FLOAT`.

Inner loops run from 0 over views of a row, with constants and sums of that dtype, so that LLVM vectorises them.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numba import prange

from benchmarks.workloads import FLOAT

loop = numba.njit(parallel=True, fastmath=True, error_model="numpy")


@loop
def regression(offsets: Any, x: Any, y: Any) -> Any:
    out = np.empty(len(offsets) - 1, FLOAT)
    for row in prange(len(out)):
        a, b = x[offsets[row] : offsets[row + 1]], y[offsets[row] : offsets[row + 1]]
        mean_a = mean_b = products = squares = FLOAT(0)
        for i in range(len(a)):
            mean_a += a[i]
            mean_b += b[i]
        mean_a, mean_b = mean_a / FLOAT(len(a)), mean_b / FLOAT(len(a))
        for i in range(len(a)):
            products += (a[i] - mean_a) * (b[i] - mean_b)
            squares += (a[i] - mean_a) * (a[i] - mean_a)
        out[row] = products / (squares + FLOAT(1))
    return out


@loop
def entropy(offsets: Any, counts: Any) -> Any:
    out = np.empty(len(offsets) - 1, FLOAT)
    for row in prange(len(out)):
        own = counts[offsets[row] : offsets[row + 1]]
        total = found = FLOAT(0)
        for i in range(len(own)):
            total += own[i]
        for i in range(len(own)):
            found -= own[i] / total * np.log(own[i] / total)
        out[row] = found
    return out


@loop
def track_length(offsets: Any, x: Any, y: Any) -> Any:
    out = np.empty(len(offsets) - 1, FLOAT)
    for row in prange(len(out)):
        a, b = x[offsets[row] : offsets[row + 1]], y[offsets[row] : offsets[row + 1]]
        total = FLOAT(0)
        for i in range(len(a) - 1):
            across, up = a[i + 1] - a[i], b[i + 1] - b[i]
            total += np.sqrt(across * across + up * up)
        out[row] = total
    return out


@loop
def cut_and_sum(offsets: Any, pt: Any, eta: Any) -> Any:
    out = np.empty(len(offsets) - 1, FLOAT)
    for row in prange(len(out)):
        a, b = pt[offsets[row] : offsets[row + 1]], eta[offsets[row] : offsets[row + 1]]
        total = FLOAT(0)
        for i in range(len(a)):
            total += a[i] if (a[i] > FLOAT(1)) & (abs(b[i]) < FLOAT(1.5)) else FLOAT(0)
        out[row] = total
    return out


@loop
def drawdown(offsets: Any, returns: Any) -> Any:
    out = np.empty(len(offsets) - 1, FLOAT)
    for row in prange(len(out)):
        own = returns[offsets[row] : offsets[row + 1]]
        level, peak, worst = FLOAT(0), FLOAT(-1e30), FLOAT(0)
        for i in range(len(own)):
            level += own[i]
            peak = max(peak, level)
            worst = max(worst, peak - level)
        out[row] = worst
    return out


@loop
def discounted_returns(offsets: Any, rewards: Any) -> Any:
    out = np.empty_like(rewards)
    for row in prange(len(offsets) - 1):
        own, found = rewards[offsets[row] : offsets[row + 1]], out[offsets[row] : offsets[row + 1]]
        later = FLOAT(0)
        for i in range(len(own) - 1, -1, -1):
            found[i] = later = own[i] + FLOAT(0.99) * later
    return out


@loop
def kalman_filter(offsets: Any, readings: Any) -> Any:
    out = np.empty_like(readings)
    for row in prange(len(offsets) - 1):
        own, found = readings[offsets[row] : offsets[row + 1]], out[offsets[row] : offsets[row + 1]]
        mean, variance = FLOAT(0), FLOAT(1)
        for i in range(len(own)):
            gain = (variance + FLOAT(0.1)) / (variance + FLOAT(0.6))
            found[i] = mean = mean + gain * (own[i] - mean)
            variance = FLOAT(0.5) * gain
    return out


@loop
def standardising(offsets: Any, x: Any) -> Any:
    out = np.empty_like(x)
    for row in prange(len(offsets) - 1):
        own, found = x[offsets[row] : offsets[row + 1]], out[offsets[row] : offsets[row + 1]]
        mean = squares = FLOAT(0)
        for i in range(len(own)):
            mean += own[i]
        mean /= FLOAT(len(own))
        for i in range(len(own)):
            squares += (own[i] - mean) * (own[i] - mean)
        scale = FLOAT(1) / np.sqrt(squares / FLOAT(len(own)) + FLOAT(1e-2))
        for i in range(len(own)):
            found[i] = (own[i] - mean) * scale
    return out


@loop
def dimuon_masses(offsets: Any, pt: Any, eta: Any, phi: Any) -> Any:
    starts = np.zeros(len(offsets), np.int32)
    for row in range(len(offsets) - 1):
        count = offsets[row + 1] - offsets[row]
        starts[row + 1] = starts[row] + count * (count - 1) // 2
    out, momenta = np.empty(starts[-1], FLOAT), np.empty((4, len(pt)), FLOAT)
    for row in prange(len(offsets) - 1):
        at, stop = starts[row], offsets[row + 1]
        for i in range(offsets[row], stop):
            grown = np.exp(eta[i])
            momenta[0, i], momenta[1, i] = pt[i] * np.cos(phi[i]), pt[i] * np.sin(phi[i])
            momenta[2, i] = FLOAT(0.5) * pt[i] * (grown - FLOAT(1) / grown)
            momenta[3, i] = FLOAT(0.5) * pt[i] * (grown + FLOAT(1) / grown)
        for i in range(offsets[row], stop):
            x, y, z, e = momenta[0, i:stop], momenta[1, i:stop], momenta[2, i:stop], momenta[3, i:stop]
            found = out[at : at + len(x) - 1]
            for j in range(len(found)):
                product = e[0] * e[j + 1] - x[0] * x[j + 1] - y[0] * y[j + 1] - z[0] * z[j + 1]
                found[j] = np.sqrt(max(FLOAT(2) * product, FLOAT(0)))
            at += len(found)
    return out


@loop
def jet_cleaning(offsets: Any, pt: Any, eta: Any, phi: Any, others: Any, their_eta: Any, their_phi: Any) -> Any:
    out = np.empty(len(offsets) - 1, FLOAT)
    for row in prange(len(out)):
        total = FLOAT(0)
        for i in range(offsets[row], offsets[row + 1]):
            nearest = FLOAT(100)
            for j in range(others[row], others[row + 1]):
                along, around = eta[i] - their_eta[j], FLOAT(np.pi) - abs(abs(phi[i] - their_phi[j]) - FLOAT(np.pi))
                nearest = min(nearest, along * along + around * around)
            total += pt[i] if nearest > FLOAT(0.16) else FLOAT(0)
        out[row] = total
    return out
