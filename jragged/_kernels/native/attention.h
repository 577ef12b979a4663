// Attention in tiles with a running softmax, so that no row's full matrix of logits ever exists.
//
// A tile of logits is [key, query]: the softmax then runs down columns, with a query in each lane.
#pragma once

#include "matmul.h"

namespace jragged {
namespace {

constexpr int kQueries = 64, kKeys = 192;

// The operands that both directions share, from `in` on: q, k and v.
struct Attention {
  Attention(const Call& call, const Array* in, const Array* offsets)
      : call(call),
        q_offsets(OrderedOffsets(offsets[0], in[0])),
        k_offsets(OrderedOffsets(offsets[1], in[1])),
        rows(offsets[0].rows - 1),
        heads(in[0].dims[0]),
        groups(in[1].dims[0]),
        dim(in[0].dims[1]),
        v_dim(in[2].dims[1]),
        before(Integer(call, "before")),
        after(Integer(call, "after")),
        scale(Real(call, "scale")),
        q(call, in[0], true),
        k(call, in[1], true),
        v(call, in[2], true) {}

  // A run of one row's queries for one head.
  struct Queries {
    int64_t row, head, first, count;
  };

  int64_t Group(int64_t head) const { return head / (heads / groups); }
  Matrix Q(const Queries& qs) const { return {q[qs.first] + qs.head * dim, heads * dim, 1}; }
  Matrix K(const Queries& qs, int64_t key) const { return {k[key] + Group(qs.head) * dim, groups * dim, 1}; }
  Matrix V(const Queries& qs, int64_t key) const { return {v[key] + Group(qs.head) * v_dim, groups * v_dim, 1}; }

  // Calls f(first key, keys) on each tile of keys that the queries can see, after filling `logits` for it.
  template <class F>
  void ForTiles(const Queries& qs, float* logits, F f) const {
    const int64_t start = k_offsets[qs.row], position = qs.first - q_offsets[qs.row];
    const int64_t end = Least(k_offsets[qs.row + 1] - start, position + qs.count + after);
    for (int64_t at = Most<int64_t>(0, position - before); at < end; at += kKeys) {
      const int64_t keys = Least<int64_t>(kKeys, end - at);
      Multiply(K(qs, start + at), Q(qs).Transposed(), keys, qs.count, dim, logits, kQueries, false, true);
      for (int64_t j = 0; j < keys; ++j) {
        // The queries of this run that see key j.
        const int32_t low = Clamp(at + j - after - position, 0, kQueries);
        const int32_t high = Clamp(at + j + before - position, -1, kQueries);
        for (int32_t i = 0; i < qs.count; i += kFloats) {
          const Vec<int32_t> query = Iota<int32_t>() + i;
          float* to = logits + j * kQueries + i;
          Store(to, ((query >= low) & (query <= high)) ? Load(to) * scale : Splat(kLowest<float>));
        }
      }
      f(start + at, keys);
    }
  }

  const Call& call;
  const int32_t *q_offsets, *k_offsets;
  const int64_t rows, heads, groups, dim, v_dim;
  const int64_t before, after;
  const float scale;
  const Floats q, k, v;
};

void AttendRun(const Attention& a, const Attention::Queries& qs, float* out, float* log_totals) {
  alignas(64) float logits[kKeys * kQueries], peaks[kQueries], totals[kQueries], factors[kQueries];
  const bool is_long = a.k_offsets[qs.row + 1] - a.k_offsets[qs.row] > kLongSum;
  const int64_t down = a.heads * a.v_dim;
  for (int i = 0; i < kQueries; ++i) peaks[i] = kLowest<float>, totals[i] = 0;
  auto rescale = [&] {
    for (int64_t i = 0; i < qs.count; ++i) {
      float* __restrict item = out + i * down;
      const float factor = factors[i];
      for (int64_t c = 0, n = a.v_dim; c < n; ++c) item[c] *= factor;
    }
  };
  LongSum long_out(out, is_long ? qs.count : 0, a.v_dim, down), long_totals(totals, is_long ? qs.count : 0, 1, 1);
  bool begun = false;
  a.ForTiles(qs, logits, [&](int64_t key, int64_t keys) {
    for (int64_t i = 0; i < qs.count; i += kFloats) {
      Vec<float> peak = Load(peaks + i), total = {};
      // A NaN need not win here: it reaches the total anyway.
      for (int64_t j = 0; j < keys; ++j) peak = Most(Load(logits + j * kQueries + i), peak);
      const Vec<float> shift = peak == kLowest<float> ? Vec<float>{} : peak;
      for (int64_t j = 0; j < keys; ++j) {
        const Vec<float> weight = ExpOfNegative(Load(logits + j * kQueries + i) - shift);
        Store(logits + j * kQueries + i, weight);
        total += weight;
      }
      Store(factors + i, ExpOfNegative(Load(peaks + i) - shift));
      Store(totals + i, Load(totals + i) * Load(factors + i) + total);
      Store(peaks + i, peak);
    }
    if (begun) rescale();
    Multiply({logits, 1, kQueries}, a.V(qs, key), qs.count, a.v_dim, keys, out, down, begun);
    begun = !is_long;
    long_out.Take(factors);
    long_totals.Take(factors);
  });
  long_out.Finish();
  long_totals.Finish();
  for (int64_t i = 0; i < qs.count; ++i) {
    if (totals[i] == 0) std::memset(out + i * down, 0, a.v_dim * sizeof(float));
    factors[i] = totals[i] == 0 ? 0 : 1 / totals[i];
    log_totals[i * a.heads] = totals[i] == 0 ? 0 : peaks[i] + __builtin_logf(totals[i]);
  }
  rescale();
}

void AttentionForward(const Call& call) {
  const Attention a(call, call.in, call.in + 3);
  const Floats out(call, call.out[0], false), log_totals(call, call.out[1], false);
  ForRuns(call, a.q_offsets, a.rows, kQueries, [&](int64_t row, int64_t first, int64_t count) {
    for (int64_t h = 0; h < a.heads; ++h)
      AttendRun(a, {row, h, first, count}, out[first] + h * a.v_dim, log_totals[first] + h);
  });
  for (const Floats* result : {&out, &log_totals}) Zero(call, result->array(), a.q_offsets[a.rows], call.out[0].rows);
  out.WriteBack();
}

// Operands: the cotangents of the result and the log totals; q, k and v; the result; the log totals; both offsets.
void AttentionBackward(const Call& call) {
  const Attention a(call, call.in + 2, call.in + 7);
  const Floats d_out(call, call.in[0], true), d_log_totals(call, call.in[1], true);
  const Floats out(call, call.in[5], true), log_totals(call, call.in[6], true);
  const Floats dq(call, call.out[0], false), dk(call, call.out[1], false), dv(call, call.out[2], false);
  for (const Floats* result : {&dq, &dk, &dv}) Zero(call, result->array(), 0, result->array().rows);
  auto run = [&](const Attention::Queries& qs) {
    alignas(64) float weights[kKeys * kQueries], slopes[kKeys * kQueries], shifts[kQueries] = {}, means[kQueries] = {};
    const int64_t group = a.Group(qs.head);
    const Matrix cotangent{d_out[qs.first] + qs.head * a.v_dim, a.heads * a.v_dim, 1};
    for (int64_t i = 0; i < qs.count; ++i) {
      const float *g = cotangent.data + i * cotangent.down, *o = out[qs.first + i] + qs.head * a.v_dim;
      shifts[i] = log_totals[qs.first + i][qs.head];
      means[i] = Dot(g, o, a.v_dim) - d_log_totals[qs.first + i][qs.head];
    }
    a.ForTiles(qs, weights, [&](int64_t key, int64_t keys) {
      Multiply(a.V(qs, key), cotangent.Transposed(), keys, qs.count, a.v_dim, slopes, kQueries, false, true);
      for (int64_t j = 0; j < keys * kQueries; j += kQueries) {
        for (int64_t i = 0; i < qs.count; i += kFloats) {
          const Vec<float> weight = ExpOfNegative(Load(weights + j + i) - Load(shifts + i));
          Store(weights + j + i, weight);
          Store(slopes + j + i, weight * (Load(slopes + j + i) - Load(means + i)) * a.scale);
        }
      }
      const Matrix s{slopes, kQueries, 1};
      Multiply({weights, kQueries, 1}, cotangent, keys, a.v_dim, qs.count, dv[key] + group * a.v_dim,
               a.groups * a.v_dim, true);
      Multiply(s, a.Q(qs), keys, a.dim, qs.count, dk[key] + group * a.dim, a.groups * a.dim, true);
      Multiply(s.Transposed(), a.K(qs, key), qs.count, a.dim, keys, dq[qs.first] + qs.head * a.dim, a.heads * a.dim,
               true);
    });
  };
  // One thread takes all that adds to one row's keys of one head, so the sums have a fixed order.
  const int64_t jobs = a.rows * a.groups, share = a.heads / a.groups;
  ParallelRanges(call, jobs, 1 + jobs / 65536, [&](int64_t begin, int64_t end) {
    for (int64_t job = begin; job < end; ++job) {
      const int64_t row = job / a.groups, stop = a.q_offsets[row + 1];
      for (int64_t head = job % a.groups * share, last = head + share; head < last; ++head) {
        for (int64_t at = a.q_offsets[row]; at < stop; at += kQueries)
          run({row, head, at, Least<int64_t>(kQueries, stop - at)});
      }
    }
  });
  for (const Floats* result : {&dq, &dk, &dv}) result->WriteBack();
}

}  // namespace
}  // namespace jragged
