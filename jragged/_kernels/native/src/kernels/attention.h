// Attention in tiles with a running softmax, so that no row's full matrix of logits ever exists.
//
// A tile of logits is [key, query]: the softmax then runs down columns, with a query in each lane.
#pragma once

#include "matmul.h"

namespace jragged {
namespace {

constexpr int kQueries = 64, kKeys = 192;

// A run of one row's queries for one head.
struct Queries {
  int64_t row, head, first, count;
};

// The operands that both directions share: q, k and v from `in` on; and from `offsets` on, those of the queries and the
// keys, and then the index and the noise if there are any.
template <class T>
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

  bool IsAlone(int64_t count) const { return count == 1 && !noise; }
  int64_t Group(int64_t head) const { return head / (heads / groups); }
  Matrix<T> Q(const Queries& qs) const { return {q[qs.first] + qs.head * dim, heads * dim, 1}; }

  // One head of a tile of keys or values. Through an index they lie apart, so they are copied to `room`.
  Matrix<T> Tile(const Array& pool, const Floats<T>& whole, const Queries& qs, int64_t key, int64_t keys,
              Buffer<T>& room) const {
    const int64_t size = pool.dims[1], column = Group(qs.head) * size;
    if (!index) return {whole[key] + column, pool.width, 1};
    T* to = room.Reserve(keys * size + 1);
    for (int64_t j = 0; j < keys; ++j)
      ReadAs<T>(pool, Clamp(index[key + j], 0, pool.rows - 1) * pool.width + column, size, to + j * size);
    return {to, size, 1};
  }

  // All the heads of one key or value.
  const T* Item(const Array& pool, const Floats<T>& whole, int64_t key, Buffer<T>& room) const {
    if (!index) return whole[key];
    auto slot = [&](int64_t j) { return Clamp(index[Least<int64_t>(j, k_offsets[rows] - 1)], 0, pool.rows - 1); };
    const int64_t bytes = ItemBytes(pool);
    for (int64_t line = 0, at = slot(key + 4) * bytes; line < bytes; line += 64) Fetch(pool.data + at + line);
    if (pool.type == kTypeOf<T>) return Elements<T>(pool) + slot(key) * pool.width;
    T* to = room.Reserve(pool.width + 1);
    ReadAs<T>(pool, slot(key) * pool.width, pool.width, to);
    return to;
  }

  // The position among its row's keys that a query is level with.
  int64_t Position(int64_t row, int64_t query) const {
    return from_end ? query - q_offsets[row + 1] + k_offsets[row + 1] - k_offsets[row] : query - q_offsets[row];
  }

  // Calls f(first key, keys, k, v) on each tile of keys that the queries can see, after filling `logits` for it.
  template <class F>
  void ForTiles(const Queries& qs, T* logits, F f) const {
    const int64_t start = k_offsets[qs.row], length = k_offsets[qs.row + 1] - start;
    const int64_t position = Position(qs.row, qs.first), end = Least(length, position + qs.count + after);
    Buffer<T> k_room, v_room;
    for (int64_t at = Most<int64_t>(0, position - before); at < end; at += kKeys) {
      const int64_t keys = Least<int64_t>(kKeys, end - at);
      const Matrix<T> k_tile = Tile(in[1], k, qs, start + at, keys, k_room);
      if (IsAlone(qs.count)) {
        // The gradient must round as AttendAlone did, since one bit of a large logit can be worth e^100.
        for (int64_t j = 0; j < keys; ++j)
          Store(logits + j * kQueries, Splat(Dot(Q(qs).data, k_tile.data + j * k_tile.down, dim)));
      } else {
        Multiply(k_tile, Q(qs).Transposed(), keys, qs.count, dim, logits, kQueries, false, true);
      }
      for (int64_t j = 0; j < keys; ++j) {
        // The queries of this run that see key j.
        const Bits<T> low = Clamp(at + j - after - position, 0, kQueries);
        const Bits<T> high = Clamp(at + j + before - position, -1, kQueries);
        for (int32_t i = 0; i < qs.count; i += kLanes<T>) {
          const Vec<Bits<T>> query = Iota<Bits<T>>() + Bits<T>(i);
          T* to = logits + j * kQueries + i;
          Store(to, ((query >= low) & (query <= high)) ? Load(to) * scale : Splat(kLowest<T>));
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
  const T scale;
  const int32_t* index;
  const uint32_t* noise;
  const Floats<T> q, k, v;
};

// Which weights of a run of queries dropout keeps, by the hash of `dropout` in attention.py.
template <class T>
class Dropout {
 public:
  Dropout(const Attention<T>& a, const Queries& qs) : is_on_(a.noise), start_(a.k_offsets[qs.row]) {
    if (!is_on_) return;
    for (int64_t i = 0; i < kQueries; ++i) {
      const uint32_t* own = a.noise + ((qs.first + Least(i, qs.count - 1)) * a.heads + qs.head) * 3;
      for (int word = 0; word < 3; ++word) words_[word][i] = own[word];
      gains_[i] = T(1 << 24) / Most<T>(T(1 << 24) - own[2], 1);
    }
  }

  // `pairs`, which are those of one key with the queries from `i` on, after dropout.
  Vec<T> operator()(Vec<T> pairs, int64_t key, int64_t i) const {
    if (!is_on_) return pairs;
    Words bits = Word(0, i) + uint32_t(key - start_) * 0x9E3779B9u;
    bits = (bits ^ bits >> 16) * 0x21F0AAADu + Word(1, i);
    bits = (bits ^ bits >> 15) * 0x735A2D97u;
    using Signed = Vec<int32_t, kLanes<T>>;
    const auto is_kept = __builtin_convertvector(Signed(bits >> 8) >= Signed(Word(2, i)), Vec<Bits<T>>);
    return is_kept ? pairs * Load(gains_ + i) : Vec<T>{};
  }

 private:
  using Words = Vec<uint32_t, kLanes<T>>;
  INLINE Words Word(int which, int64_t i) const {
    Words words;
    std::memcpy(&words, words_[which] + i, sizeof words);
    return words;
  }

  const bool is_on_;
  const int64_t start_;
  alignas(64) uint32_t words_[3][kQueries];
  alignas(64) T gains_[kQueries];
};

// A normaliser is two numbers, since their sum would lose the logarithm beside a large peak.
template <class T>
void StoreNormaliser(T* to, T peak, T total) {
  to[0] = total == 0 ? 0 : peak;
  to[1] = total == 0 ? 0 : Log(total);
}

template <class T>
void AttendRun(const Attention<T>& a, const Queries& qs, T* out, T* normalisers) {
  alignas(64) T logits[kKeys * kQueries], peaks[kQueries], totals[kQueries], factors[kQueries];
  const bool is_long = a.k_offsets[qs.row + 1] - a.k_offsets[qs.row] > kLongSum;
  const int64_t down = a.heads * a.v_dim;
  for (int i = 0; i < kQueries; ++i) peaks[i] = kLowest<T>, totals[i] = 0;
  auto rescale = [&] {
    for (int64_t i = 0; i < qs.count; ++i) {
      T* __restrict item = out + i * down;
      const T factor = factors[i];
      for (int64_t c = 0, n = a.v_dim; c < n; ++c) item[c] *= factor;
    }
  };
  LongSum long_out(out, is_long ? qs.count : 0, a.v_dim, down), long_totals(totals, is_long ? qs.count : 0, 1, 1);
  bool begun = false;
  const Dropout<T> dropped(a, qs);
  a.ForTiles(qs, logits, [&](int64_t key, int64_t keys, const Matrix<T>&, const Matrix<T>& v) {
    for (int64_t i = 0; i < qs.count; i += kLanes<T>) {
      Vec<T> peak = Load(peaks + i), total = {};
      // A NaN need not win here: it reaches the total anyway.
      for (int64_t j = 0; j < keys; ++j) peak = Most(Load(logits + j * kQueries + i), peak);
      const Vec<T> shift = peak == kLowest<T> ? Vec<T>{} : peak;
      for (int64_t j = 0; j < keys; ++j) {
        const Vec<T> weight = ExpOfNegative(Load(logits + j * kQueries + i) - shift);
        Store(logits + j * kQueries + i, dropped(weight, key + j, i));
        total += weight;
      }
      Store(factors + i, ExpOfNegative(Load(peaks + i) - shift));
      Store(totals + i, Load(totals + i) * Load(factors + i) + total);
      Store(peaks + i, peak);
    }
    if (begun) rescale();
    Multiply<T>({logits, 1, kQueries}, v, qs.count, a.v_dim, keys, out, down, begun);
    begun = !is_long;
    long_out.Take(factors);
    long_totals.Take(factors);
  });
  long_out.Finish();
  long_totals.Finish();
  for (int64_t i = 0; i < qs.count; ++i) {
    if (totals[i] == 0) std::memset(out + i * down, 0, a.v_dim * sizeof(T));
    factors[i] = totals[i] == 0 ? 0 : 1 / totals[i];
    StoreNormaliser(normalisers + 2 * i * a.heads, peaks[i], totals[i]);
  }
  rescale();
}

// A lone query, as in decoding, would leave its tile nearly empty. So here the keys take the lanes, and each is read
// once, where it lies, for all the heads.
template <class T>
void AttendAlone(const Attention<T>& a, int64_t row, int64_t query, T* __restrict out, T* normalisers) {
  constexpr int64_t kRun = 64;
  const int64_t start = a.k_offsets[row], length = a.k_offsets[row + 1] - start, position = a.Position(row, query);
  const int64_t heads = a.heads, share = heads / a.groups, dim = a.dim, v_dim = a.v_dim;
  Buffer<T> scratch(heads * (kRun + 3)), room;
  T *logits = scratch, *peaks = logits + heads * kRun, *totals = peaks + heads, *factors = totals + heads;
  const int64_t long_rows = length > kLongSum ? heads : 0;
  LongSum long_out(out, long_rows, v_dim, v_dim), long_totals(totals, long_rows, 1, 1);
  auto for_heads = [&](auto f) LAMBDA {
    for (int64_t h = 0, g = 0; h < heads; ++g) {
      for (const int64_t last = h + share; h < last; ++h) f(h, g);
    }
  };
  for (int64_t h = 0; h < heads; ++h) peaks[h] = kLowest<T>, totals[h] = 0;
  std::memset(out, 0, heads * v_dim * sizeof(T));
  const int64_t end = start + Least(length, position + 1 + a.after);
  for (int64_t at = start + Most<int64_t>(0, position - a.before); at < end; at += kRun) {
    const int64_t keys = Least(kRun, end - at);
    for (int64_t j = 0; j < keys; ++j) {
      const T *q = a.q[query], *k = a.Item(a.in[1], a.k, at + j, room);
      for_heads([&](int64_t h, int64_t g)
                    LAMBDA { logits[h * kRun + j] = Dot(q + h * dim, k + g * dim, dim) * a.scale; });
    }
    for (int64_t h = 0; h < heads; ++h) {
      T *own = logits + h * kRun, peak = peaks[h];
      for (int64_t j = 0; j < keys; ++j) peak = own[j] > peak ? own[j] : peak;
      const T shift = peak == kLowest<T> ? 0 : peak;
      Vec<T> total = {};
      for (int64_t j = 0; j < keys; j += kLanes<T>) {
        Store(own + j, ExpOfNegative(First(Least<int64_t>(keys - j, kLanes<T>), Load(own + j), kLowest<T>) - shift));
        total += Load(own + j);
      }
      const T factor = factors[h] = Exp(peaks[h] - shift);
      totals[h] = totals[h] * factor + Prefix<Sum>(total)[kLanes<T> - 1], peaks[h] = peak;
      for (int64_t c = 0; c < v_dim; ++c) out[h * v_dim + c] *= factor;
    }
    for (int64_t j = 0; j < keys; ++j) {
      const T* __restrict v = a.Item(a.in[2], a.v, at + j, room);
      for_heads([&](int64_t h, int64_t g) LAMBDA {
        const T weight = logits[h * kRun + j];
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

template <class T>
void AttentionForwardOf(const Call& call) {
  const Attention<T> a(call, call.in, call.in + 3);
  const Floats<T> out(call, call.out[0], false), normalisers(call, call.out[1], false);
  ForRuns(call, a.q_offsets, a.rows, kQueries, [&](int64_t row, int64_t first, int64_t count) {
    if (a.IsAlone(count)) return AttendAlone(a, row, first, out[first], normalisers[first]);
    for (int64_t h = 0; h < a.heads; ++h)
      AttendRun(a, {row, h, first, count}, out[first] + h * a.v_dim, normalisers[first] + 2 * h);
  });
  for (const Floats<T>* result : {&out, &normalisers}) {
    Zero(call, result->array(), a.q_offsets[a.rows], call.out[0].rows);
  }
  out.WriteBack();
}

void AttentionForward(const Call& call) {
  WithFloat(call.in[0].type, [&](auto zero) { AttentionForwardOf<decltype(zero)>(call); });
}

// Operands: the cotangents of the result and the normalisers; q, k and v; the result; the normalisers; both offsets;
// and the noise, if there is any.
template <class T>
void AttentionBackwardOf(const Call& call) {
  const Attention<T> a(call, call.in + 2, call.in + 7);
  const Floats<T> d_out(call, call.in[0], true), d_normalisers(call, call.in[1], true);
  const Floats<T> out(call, call.in[5], true), normalisers(call, call.in[6], true);
  const Floats<T> dq(call, call.out[0], false), dk(call, call.out[1], false), dv(call, call.out[2], false);
  for (const Floats<T>* result : {&dq, &dk, &dv}) Zero(call, result->array(), 0, result->array().rows);
  auto run = [&](const Queries& qs) {
    alignas(64) T weights[kKeys * kQueries], d_dots[kKeys * kQueries];
    alignas(64) T peaks[kQueries] = {}, log_totals[kQueries] = {}, means[kQueries] = {};
    const int64_t group = a.Group(qs.head);
    const Matrix<T> cotangent{d_out[qs.first] + qs.head * a.v_dim, a.heads * a.v_dim, 1};
    for (int64_t i = 0; i < qs.count; ++i) {
      const T *g = cotangent.data + i * cotangent.down, *o = out[qs.first + i] + qs.head * a.v_dim;
      peaks[i] = normalisers[qs.first + i][2 * qs.head];
      log_totals[i] = normalisers[qs.first + i][2 * qs.head + 1];
      means[i] = Dot(g, o, a.v_dim) - d_normalisers[qs.first + i][2 * qs.head + 1];
    }
    const Dropout<T> dropped(a, qs);
    a.ForTiles(qs, weights, [&](int64_t key, int64_t keys, const Matrix<T>& k, const Matrix<T>& v) {
      Multiply(v, cotangent.Transposed(), keys, qs.count, a.v_dim, d_dots, kQueries, false, true);
      for (int64_t j = 0; j < keys; ++j) {
        for (int64_t i = 0, at = j * kQueries; i < qs.count; i += kLanes<T>, at += kLanes<T>) {
          const Vec<T> weight = ExpOfNegative(Load(weights + at) - Load(peaks + i) - Load(log_totals + i));
          Store(weights + at, dropped(weight, key + j, i));
          Store(d_dots + at, weight * (dropped(Load(d_dots + at), key + j, i) - Load(means + i)) * a.scale);
        }
      }
      const Matrix<T> s{d_dots, kQueries, 1};
      Multiply<T>({weights, kQueries, 1}, cotangent, keys, a.v_dim, qs.count, dv[key] + group * a.v_dim,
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
  for (const Floats<T>* result : {&dq, &dk, &dv}) result->WriteBack();
}

void AttentionBackward(const Call& call) {
  WithFloat(call.in[2].type, [&](auto zero) { AttentionBackwardOf<decltype(zero)>(call); });
}

}  // namespace
}  // namespace jragged
