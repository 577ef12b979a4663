// Attention in tiles with a running softmax, so that no row's full matrix of logits ever exists.
//
// A tile of logits is [key, query]: the softmax then runs down columns, with a query in each lane.
#pragma once

#include "matmul.h"

namespace jragged {
namespace {

constexpr int kQueries = 64, kKeys = 192;

// The operands that both directions share: q, k and v from `in` on; and from `offsets` on, those of the queries and the
// keys, and then the index and the noise if there are any.
struct Attention {
  Attention(const Call& call, const Array* in, const Array* offsets)
      : call(call),
        in(in),
        q_offsets(OrderedOffsets(offsets[0], in[0])),
        k_offsets(OrderedOffsets(offsets[1], in[1])),
        rows(offsets[0].rows - 1),
        heads(in[0].dims[0]),
        groups(in[1].dims[0]),
        dim(in[0].dims[1]),
        v_dim(in[2].dims[1]),
        before(Integer(call, "before")),
        after(Integer(call, "after")),
        from_end(Integer(call, "from_end")),
        scale(Real(call, "scale")),
        index(Integer(call, "has_index") ? Elements<int32_t>(offsets[2]) : nullptr),
        noise(Integer(call, "has_noise") ? Elements<uint32_t>(offsets[index ? 3 : 2]) : nullptr),
        q(call, in[0], true),
        k(call, in[1], !index),
        v(call, in[2], !index) {}

  // A run of one row's queries for one head.
  struct Queries {
    int64_t row, head, first, count;
  };

  bool IsAlone(int64_t count) const { return count == 1 && !noise; }
  int64_t Group(int64_t head) const { return head / (heads / groups); }
  Matrix Q(const Queries& qs) const { return {q[qs.first] + qs.head * dim, heads * dim, 1}; }

  // One head of a tile of keys or values. Through an index they lie apart, so they are copied to `room`.
  Matrix Tile(const Array& pool, const Floats& whole, const Queries& qs, int64_t key, int64_t keys,
              Buffer<float>& room) const {
    const int64_t size = pool.dims[1], column = Group(qs.head) * size;
    if (!index) return {whole[key] + column, pool.width, 1};
    float* to = room.Reserve(keys * size + 1);
    for (int64_t j = 0; j < keys; ++j)
      ReadAs<float>(pool, Clamp(index[key + j], 0, pool.rows - 1) * pool.width + column, size, to + j * size);
    return {to, size, 1};
  }

  // All the heads of one key or value.
  const float* Item(const Array& pool, const Floats& whole, int64_t key, Buffer<float>& room) const {
    if (!index) return whole[key];
    auto slot = [&](int64_t j) { return Clamp(index[Least<int64_t>(j, k_offsets[rows] - 1)], 0, pool.rows - 1); };
    const int64_t bytes = ItemBytes(pool);
    for (int64_t line = 0, at = slot(key + 4) * bytes; line < bytes; line += 64) Fetch(pool.data + at + line);
    if (pool.type == Type::kF32) return Elements<float>(pool) + slot(key) * pool.width;
    float* to = room.Reserve(pool.width + 1);
    ReadAs<float>(pool, slot(key) * pool.width, pool.width, to);
    return to;
  }

  // The position among its row's keys that a query is level with.
  int64_t Position(int64_t row, int64_t query) const {
    return from_end ? query - q_offsets[row + 1] + k_offsets[row + 1] - k_offsets[row] : query - q_offsets[row];
  }

  // Calls f(first key, keys, k, v) on each tile of keys that the queries can see, after filling `logits` for it.
  template <class F>
  void ForTiles(const Queries& qs, float* logits, F f) const {
    const int64_t start = k_offsets[qs.row], length = k_offsets[qs.row + 1] - start;
    const int64_t position = Position(qs.row, qs.first), end = Least(length, position + qs.count + after);
    Buffer<float> k_room, v_room;
    for (int64_t at = Most<int64_t>(0, position - before); at < end; at += kKeys) {
      const int64_t keys = Least<int64_t>(kKeys, end - at);
      const Matrix k_tile = Tile(in[1], k, qs, start + at, keys, k_room);
      if (IsAlone(qs.count)) {
        // The gradient must round as AttendAlone did, since one bit of a large logit can be worth e^100.
        for (int64_t j = 0; j < keys; ++j)
          Store(logits + j * kQueries, Splat(Dot(Q(qs).data, k_tile.data + j * k_tile.down, dim)));
      } else {
        Multiply(k_tile, Q(qs).Transposed(), keys, qs.count, dim, logits, kQueries, false, true);
      }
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
      f(start + at, keys, k_tile, Tile(in[2], v, qs, start + at, keys, v_room));
    }
  }

  const Call& call;
  const Array* in;
  const int32_t *q_offsets, *k_offsets;
  const int64_t rows, heads, groups, dim, v_dim;
  const int64_t before, after;
  const bool from_end;
  const float scale;
  const int32_t* index;
  const uint32_t* noise;
  const Floats q, k, v;
};

// Which weights of a run of queries dropout keeps, by the hash of `dropout` in attention.py.
class Dropout {
 public:
  Dropout(const Attention& a, const Attention::Queries& qs) : is_on_(a.noise), start_(a.k_offsets[qs.row]) {
    if (!is_on_) return;
    for (int64_t i = 0; i < kQueries; ++i) {
      const uint32_t* own = a.noise + ((qs.first + Least(i, qs.count - 1)) * a.heads + qs.head) * 3;
      for (int word = 0; word < 3; ++word) words_[word][i] = own[word];
      gains_[i] = 0x1p24f / Most(0x1p24f - own[2], 1.f);
    }
  }

  // `pairs`, which are those of one key with the queries from `i` on, after dropout.
  Vec<float> operator()(Vec<float> pairs, int64_t key, int64_t i) const {
    if (!is_on_) return pairs;
    Vec<uint32_t> bits = Load(words_[0] + i) + uint32_t(key - start_) * 0x9E3779B9u;
    bits = (bits ^ bits >> 16) * 0x21F0AAADu + Load(words_[1] + i);
    bits = (bits ^ bits >> 15) * 0x735A2D97u;
    return Vec<int32_t>(bits >> 8) >= Vec<int32_t>(Load(words_[2] + i)) ? pairs * Load(gains_ + i) : Vec<float>{};
  }

 private:
  const bool is_on_;
  const int64_t start_;
  alignas(64) uint32_t words_[3][kQueries];
  alignas(64) float gains_[kQueries];
};

// A normaliser is two numbers, since their sum would lose the logarithm beside a large peak.
void StoreNormaliser(float* to, float peak, float total) {
  to[0] = total == 0 ? 0 : peak;
  to[1] = total == 0 ? 0 : __builtin_logf(total);
}

void AttendRun(const Attention& a, const Attention::Queries& qs, float* out, float* normalisers) {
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
  const Dropout dropped(a, qs);
  a.ForTiles(qs, logits, [&](int64_t key, int64_t keys, const Matrix&, const Matrix& v) {
    for (int64_t i = 0; i < qs.count; i += kFloats) {
      Vec<float> peak = Load(peaks + i), total = {};
      // A NaN need not win here: it reaches the total anyway.
      for (int64_t j = 0; j < keys; ++j) peak = Most(Load(logits + j * kQueries + i), peak);
      const Vec<float> shift = peak == kLowest<float> ? Vec<float>{} : peak;
      for (int64_t j = 0; j < keys; ++j) {
        const Vec<float> weight = ExpOfNegative(Load(logits + j * kQueries + i) - shift);
        Store(logits + j * kQueries + i, dropped(weight, key + j, i));
        total += weight;
      }
      Store(factors + i, ExpOfNegative(Load(peaks + i) - shift));
      Store(totals + i, Load(totals + i) * Load(factors + i) + total);
      Store(peaks + i, peak);
    }
    if (begun) rescale();
    Multiply({logits, 1, kQueries}, v, qs.count, a.v_dim, keys, out, down, begun);
    begun = !is_long;
    long_out.Take(factors);
    long_totals.Take(factors);
  });
  long_out.Finish();
  long_totals.Finish();
  for (int64_t i = 0; i < qs.count; ++i) {
    if (totals[i] == 0) std::memset(out + i * down, 0, a.v_dim * sizeof(float));
    factors[i] = totals[i] == 0 ? 0 : 1 / totals[i];
    StoreNormaliser(normalisers + 2 * i * a.heads, peaks[i], totals[i]);
  }
  rescale();
}

// A lone query, as in decoding, would leave its tile nearly empty. So here the keys take the lanes, and each is read
// once, where it lies, for all the heads.
void AttendAlone(const Attention& a, int64_t row, int64_t query, float* __restrict out, float* normalisers) {
  constexpr int64_t kRun = 64;
  const int64_t start = a.k_offsets[row], length = a.k_offsets[row + 1] - start, position = a.Position(row, query);
  const int64_t heads = a.heads, share = heads / a.groups, dim = a.dim, v_dim = a.v_dim;
  Buffer<float> scratch(heads * (kRun + 3)), room;
  float *logits = scratch, *peaks = logits + heads * kRun, *totals = peaks + heads, *factors = totals + heads;
  const int64_t long_rows = length > kLongSum ? heads : 0;
  LongSum long_out(out, long_rows, v_dim, v_dim), long_totals(totals, long_rows, 1, 1);
  auto for_heads = [&](auto f) LAMBDA {
    for (int64_t h = 0, g = 0; h < heads; ++g) {
      for (const int64_t last = h + share; h < last; ++h) f(h, g);
    }
  };
  for (int64_t h = 0; h < heads; ++h) peaks[h] = kLowest<float>, totals[h] = 0;
  std::memset(out, 0, heads * v_dim * sizeof(float));
  const int64_t end = start + Least(length, position + 1 + a.after);
  for (int64_t at = start + Most<int64_t>(0, position - a.before); at < end; at += kRun) {
    const int64_t keys = Least(kRun, end - at);
    for (int64_t j = 0; j < keys; ++j) {
      const float *q = a.q[query], *k = a.Item(a.in[1], a.k, at + j, room);
      for_heads([&](int64_t h, int64_t g)
                    LAMBDA { logits[h * kRun + j] = Dot(q + h * dim, k + g * dim, dim) * a.scale; });
    }
    for (int64_t h = 0; h < heads; ++h) {
      float *own = logits + h * kRun, peak = peaks[h];
      for (int64_t j = 0; j < keys; ++j) peak = own[j] > peak ? own[j] : peak;
      const float shift = peak == kLowest<float> ? 0 : peak;
      Vec<float> total = {};
      for (int64_t j = 0; j < keys; j += kFloats) {
        Store(own + j, ExpOfNegative(First(Least<int64_t>(keys - j, kFloats), Load(own + j), kLowest<float>) - shift));
        total += Load(own + j);
      }
      const float factor = factors[h] = __builtin_expf(peaks[h] - shift);
      totals[h] = totals[h] * factor + Prefix<Sum>(total)[kFloats - 1], peaks[h] = peak;
      for (int64_t c = 0; c < v_dim; ++c) out[h * v_dim + c] *= factor;
    }
    for (int64_t j = 0; j < keys; ++j) {
      const float* __restrict v = a.Item(a.in[2], a.v, at + j, room);
      for_heads([&](int64_t h, int64_t g) LAMBDA {
        const float weight = logits[h * kRun + j];
        for (int64_t c = 0; c < v_dim; ++c) out[h * v_dim + c] += weight * v[g * v_dim + c];
      });
    }
    long_out.Take(factors);
    long_totals.Take(factors);
  }
  long_out.Finish();
  long_totals.Finish();
  for (int64_t h = 0; h < heads; ++h) {
    for (int64_t c = h * v_dim; c < (h + 1) * v_dim; ++c) out[c] = totals[h] == 0 ? 0 : out[c] / totals[h];
    StoreNormaliser(normalisers + 2 * h, peaks[h], totals[h]);
  }
}

void AttentionForward(const Call& call) {
  const Attention a(call, call.in, call.in + 3);
  const Floats out(call, call.out[0], false), normalisers(call, call.out[1], false);
  ForRuns(call, a.q_offsets, a.rows, kQueries, [&](int64_t row, int64_t first, int64_t count) {
    if (a.IsAlone(count)) return AttendAlone(a, row, first, out[first], normalisers[first]);
    for (int64_t h = 0; h < a.heads; ++h)
      AttendRun(a, {row, h, first, count}, out[first] + h * a.v_dim, normalisers[first] + 2 * h);
  });
  for (const Floats* result : {&out, &normalisers}) Zero(call, result->array(), a.q_offsets[a.rows], call.out[0].rows);
  out.WriteBack();
}

// Operands: the cotangents of the result and the normalisers; q, k and v; the result; the normalisers; both offsets;
// and the noise, if there is any.
void AttentionBackward(const Call& call) {
  const Attention a(call, call.in + 2, call.in + 7);
  const Floats d_out(call, call.in[0], true), d_normalisers(call, call.in[1], true);
  const Floats out(call, call.in[5], true), normalisers(call, call.in[6], true);
  const Floats dq(call, call.out[0], false), dk(call, call.out[1], false), dv(call, call.out[2], false);
  for (const Floats* result : {&dq, &dk, &dv}) Zero(call, result->array(), 0, result->array().rows);
  auto run = [&](const Attention::Queries& qs) {
    alignas(64) float weights[kKeys * kQueries], d_dots[kKeys * kQueries];
    alignas(64) float peaks[kQueries] = {}, log_totals[kQueries] = {}, means[kQueries] = {};
    const int64_t group = a.Group(qs.head);
    const Matrix cotangent{d_out[qs.first] + qs.head * a.v_dim, a.heads * a.v_dim, 1};
    for (int64_t i = 0; i < qs.count; ++i) {
      const float *g = cotangent.data + i * cotangent.down, *o = out[qs.first + i] + qs.head * a.v_dim;
      peaks[i] = normalisers[qs.first + i][2 * qs.head];
      log_totals[i] = normalisers[qs.first + i][2 * qs.head + 1];
      means[i] = Dot(g, o, a.v_dim) - d_normalisers[qs.first + i][2 * qs.head + 1];
    }
    const Dropout dropped(a, qs);
    a.ForTiles(qs, weights, [&](int64_t key, int64_t keys, const Matrix& k, const Matrix& v) {
      Multiply(v, cotangent.Transposed(), keys, qs.count, a.v_dim, d_dots, kQueries, false, true);
      for (int64_t j = 0; j < keys; ++j) {
        for (int64_t i = 0, at = j * kQueries; i < qs.count; i += kFloats, at += kFloats) {
          const Vec<float> weight = ExpOfNegative(Load(weights + at) - Load(peaks + i) - Load(log_totals + i));
          Store(weights + at, dropped(weight, key + j, i));
          Store(d_dots + at, weight * (dropped(Load(d_dots + at), key + j, i) - Load(means + i)) * a.scale);
        }
      }
      const Matrix s{d_dots, kQueries, 1};
      Multiply({weights, kQueries, 1}, cotangent, keys, a.v_dim, qs.count, dv[key] + group * a.v_dim,
               a.groups * a.v_dim, true);
      Multiply(s, a.Q(qs), keys, a.dim, qs.count, dk[key] + group * a.dim, a.groups * a.dim, true);
      Multiply(s.Transposed(), k, qs.count, a.dim, keys, dq[qs.first] + qs.head * a.dim, a.heads * a.dim, true);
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
