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


@loop
def expected_errors(offsets: Any, quality: Any) -> Any:
    out = np.empty(len(offsets) - 1, FLOAT)
    for row in prange(len(offsets) - 1):
        a = quality[offsets[row] : offsets[row + 1]]
        total = FLOAT(0)
        for i in range(len(a)):
            total += np.exp(FLOAT(-np.log(10) / 10) * a[i])
        out[row] = total
    return out


@loop
def drug_exposure(offsets: Any, hours: Any, level: Any) -> Any:
    out = np.empty(len(offsets) - 1, FLOAT)
    for row in prange(len(offsets) - 1):
        a = hours[offsets[row] : offsets[row + 1]]
        b = level[offsets[row] : offsets[row + 1]]
        area, peak = FLOAT(0), b[0]
        for i in range(len(a) - 1):
            area += (a[i + 1] - a[i]) * (b[i + 1] + b[i])
            peak = max(peak, b[i + 1])
        out[row] = FLOAT(0.5) * area / peak
    return out


@loop
def polygon_area(offsets: Any, x: Any, y: Any) -> Any:
    out = np.empty(len(offsets) - 1, FLOAT)
    for row in prange(len(offsets) - 1):
        a = x[offsets[row] : offsets[row + 1]]
        b = y[offsets[row] : offsets[row + 1]]
        total = a[-1] * b[0] - b[-1] * a[0]
        for i in range(len(a) - 1):
            total += a[i] * b[i + 1] - b[i] * a[i + 1]
        out[row] = FLOAT(0.5) * abs(total)
    return out


@loop
def ray_colour(offsets: Any, density: Any, colour: Any) -> Any:
    out = np.empty(len(offsets) - 1, FLOAT)
    for row in prange(len(offsets) - 1):
        a = density[offsets[row] : offsets[row + 1]]
        b = colour[offsets[row] : offsets[row + 1]]
        light, total = FLOAT(1), FLOAT(0)
        for i in range(len(a)):
            passed = np.exp(FLOAT(-0.02) * a[i])
            total += light * (FLOAT(1) - passed) * b[i]
            light *= passed
        out[row] = total
    return out


@loop
def cox_likelihood(offsets: Any, risk: Any, event: Any) -> Any:
    out = np.empty(len(offsets) - 1, FLOAT)
    for row in prange(len(offsets) - 1):
        a = risk[offsets[row] : offsets[row + 1]]
        b = event[offsets[row] : offsets[row + 1]]
        at_risk = total = FLOAT(0)
        for i in range(len(a)):
            at_risk += np.exp(a[i])
            if b[i] > 0:
                total += a[i] - np.log(at_risk)
        out[row] = total
    return out


@loop
def ranking_loss(offsets: Any, score: Any, relevance: Any) -> Any:
    out = np.empty(len(offsets) - 1, FLOAT)
    for row in prange(len(offsets) - 1):
        a = score[offsets[row] : offsets[row + 1]]
        b = relevance[offsets[row] : offsets[row + 1]]
        top_a, top_b = a[0], b[0]
        for i in range(len(a)):
            top_a, top_b = max(top_a, a[i]), max(top_b, b[i])
        sum_a = sum_b = mixed = FLOAT(0)
        for i in range(len(a)):
            weight = np.exp(b[i] - top_b)
            sum_a += np.exp(a[i] - top_a)
            sum_b += weight
            mixed += weight * (a[i] - top_a)
        out[row] = np.log(sum_a) - mixed / sum_b
    return out


@loop
def heart_rate_variability(offsets: Any, intervals: Any) -> Any:
    out = np.empty(len(offsets) - 1, FLOAT)
    for row in prange(len(offsets) - 1):
        a = intervals[offsets[row] : offsets[row + 1]]
        total = FLOAT(0)
        for i in range(len(a) - 1):
            step = a[i + 1] - a[i]
            total += step * step if abs(step) < FLOAT(4) else FLOAT(0)
        out[row] = np.sqrt(total / FLOAT(len(a)) + FLOAT(1e-2))
    return out


@loop
def aftershock_likelihood(offsets: Any, gaps: Any) -> Any:
    out = np.empty(len(offsets) - 1, FLOAT)
    for row in prange(len(offsets) - 1):
        a = gaps[offsets[row] : offsets[row + 1]]
        excited = total = FLOAT(0)
        for i in range(len(a)):
            excited *= np.exp(-a[i])
            total += np.log(FLOAT(0.2) + FLOAT(0.5) * excited) - FLOAT(0.2) * a[i]
            excited += FLOAT(1)
        out[row] = total
    return out


@loop
def runoff(offsets: Any, rain: Any, heat: Any) -> Any:
    out = np.empty_like(rain)
    for row in prange(len(offsets) - 1):
        a = rain[offsets[row] : offsets[row + 1]]
        b = heat[offsets[row] : offsets[row + 1]]
        found, water = out[offsets[row] : offsets[row + 1]], FLOAT(0)
        for i in range(len(a)):
            water = max(water + a[i] - b[i], FLOAT(0))
            found[i] = max(water - FLOAT(5), FLOAT(0))
            water = FLOAT(0.9) * min(water, FLOAT(5))
    return out


@loop
def light_curve_power(offsets: Any, phase: Any, flux: Any, error: Any) -> Any:
    out = np.empty(len(offsets) - 1, FLOAT)
    for row in prange(len(offsets) - 1):
        a = phase[offsets[row] : offsets[row + 1]]
        b = flux[offsets[row] : offsets[row + 1]]
        c = error[offsets[row] : offsets[row + 1]]
        total = mean = even = odd = FLOAT(0)
        for i in range(len(a)):
            total += FLOAT(1) / (c[i] * c[i])
            mean += b[i] / (c[i] * c[i])
        mean /= total
        for i in range(len(a)):
            share = (b[i] - mean) / (c[i] * c[i])
            even += share * np.cos(a[i])
            odd += share * np.sin(a[i])
        out[row] = (even * even + odd * odd) / (total * total)
    return out
