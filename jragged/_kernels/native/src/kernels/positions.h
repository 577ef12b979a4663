// The position of each row's first maximum or minimum, where NaN beats any number.
#pragma once

#include "segments.h"

namespace jragged {
namespace {

// Whether a later element takes the place of the best so far.
template <class Op, class V>
INLINE auto Beats(V later, V best) {
  return (std::is_same_v<Op, Max> ? (later <= best) == 0 : (later >= best) == 0) & (best == best);
}

// The position in a row that is longer than a vector. One pass finds the extreme and the first four vectors to hold it.
template <class Op, class T, class Stored>
INLINE int32_t FindInRow(const Stored* row, int64_t length) {
  using M = Vec<Bits<T>>;
  using Plain = OfNumbers<Op>;
  constexpr int L = kLanes<T>;
  constexpr T kIdentity = Op::template kIdentity<T>;
  Vec<T> best = Splat(kIdentity);
  M where = {}, at = {}, is_nan = {};
  auto take = [&](auto load) LAMBDA {
    const Vec<T> a = load(0), b = load(1), c = load(2), d = load(3);
    const Vec<T> next = Plain::Apply(Plain::Apply(Plain::Apply(a, b), Plain::Apply(c, d)), best);
    is_nan |= EitherNan(a, b) | EitherNan(c, d);
    where = Most(where, at & (next != best));
    best = next, at += 4 * L;
  };
  int64_t i = 0;
  for (; i + 4 * L < length; i += 4 * L) {
    __builtin_prefetch(row + i + 1024), __builtin_prefetch(row + i + 1040);
    take([=](int k) LAMBDA { return Load(row + i + k * L); });
  }
  take([=](int k) LAMBDA { return First(length - i - k * L, Load(row + i + k * L), kIdentity); });
  if (__builtin_expect(LaneBits(is_nan) != 0, 0)) {
    for (i = 0; row[i] == row[i];) ++i;
    return i;
  }
  const Vec<T> extreme = Across<Plain>(best);
  const int64_t first = Across<Min>(best == extreme ? where : at)[0];
  uint64_t bits = 0;
  UNROLL for (int k = 0; k < 4; ++k) bits |= LaneBits(Load(row + first + k * L) == extreme) << k * L;
  return first + __builtin_ctzll(bits);
}

// out[r] is the position in row r, or -1 if that is empty. It writes into the slack.
template <class Op, class T, class Stored>
OUTLINE void Find(const Block& block, int64_t width, const Stored* v, int32_t* out) {
  using M = Vec<Bits<T>>;
  constexpr int L = kLanes<T>;
  constexpr T kIdentity = Op::template kIdentity<T>;
  if (width == 1) {
    return ForScalarRows<T>(
        block, v + block.items(),
        [=](int64_t first, const int32_t* starts, const Bits<T>* lengths) LAMBDA {
          // Transposed, each row has a lane, and each position a vector.
          Vec<T> rows[L];
          UNROLL for (int i = 0; i < L; ++i) rows[i] = Load(v + starts[i]);
          Transpose(rows);
          const M count = Load(lengths);
          M where = {}, is_nan = {};
          UNROLL for (int j = 0; j < L; j += 2) is_nan |= EitherNan(rows[j], rows[j + 1]);
          if (__builtin_expect(LaneBits(is_nan) != 0, 0)) {
            // In a row with a NaN, a number takes the place of each NaN, and the worst value that of the rest.
            M has_nan = {};
            UNROLL for (int j = 0; j < L; ++j) has_nan |= (rows[j] != rows[j]) & (count > j);
            UNROLL for (int j = 0; j < L; ++j) rows[j] =
                has_nan ? (rows[j] != rows[j] ? Vec<T>{} : Splat(kIdentity)) : rows[j];
          }
          UNROLL for (int j = 1; j < L; ++j) {
            const Vec<T> best = OfNumbers<Op>::Apply(rows[0], rows[j]);
            where = Most(where, M((best != rows[0]) & (count > j)) & j), rows[0] = best;
          }
          where |= count == 0;
          Store(out + first, __builtin_convertvector(where, Vec<int32_t, L>));
        },
        [=](int64_t r, int64_t start, int64_t length) LAMBDA { out[r] = FindInRow<Op, T>(v + start, length); });
  }
  for (int64_t r = 0; r < block.rows; ++r) {
    const int64_t start = block.offsets[r] - block.begin(), length = block.offsets[r + 1] - block.offsets[r];
    ForColumns<T>(width, [&](auto vectors, int64_t c) LAMBDA {
      constexpr int count = vectors;
      Vec<T> best[count];
      M where[count], at = {};
      UNROLL for (int k = 0; k < count; ++k) best[k] = Splat(kIdentity), where[k] = Splat(Bits<T>(length ? 0 : -1));
      for (const Stored *item = v + start * width + c, *end = item + length * width; item < end;
           item += width, at += 1) {
        UNROLL for (int k = 0; k < count; ++k) {
          if (k % 2 == 0) __builtin_prefetch(item + k * L + 1024);
          const M wins = Beats<Op>(Load(item + k * L), best[k]);
          where[k] = wins ? at : where[k], best[k] = wins ? Load(item + k * L) : best[k];
        }
      }
      UNROLL for (int k = 0; k < count; ++k) {
        Store(out + r * width + c + k * L, __builtin_convertvector(where[k], Vec<int32_t, L>));
      }
    });
  }
}

// `source()` makes something that reads runs of items as a Reader<T> does.
template <class Op, class T, class Source>
void FindRows(const Call& call, Source source) {
  const Array &values = call.in[0], &out = call.out[0];
  const int64_t width = values.width;
  Rows rows(call, call.in[1], values);
  // The pieces of long rows note their extremes too.
  auto run = [&](Task& task, const Array& positions, const PerPiece<T>* extremes) {
    auto in = source();
    Writer<int32_t> writer(positions);
    for (Block block; task.Next(block);) {
      int32_t* found = writer.Open(block.slot, block.slot + block.rows, block.slot_limit);
      in.With(block.begin(), block.end(), [&](const auto* v) {
        Find<Op, T>(block, width, v, found);
        for (int64_t c = 0; extremes && c < width; ++c) (*extremes)[block.slot][c] = v[found[c] * width + c];
      });
      writer.Close();
    }
  };
  rows.ForShort([&](Task& task) { run(task, out, nullptr); });
  PerPiece<T> extremes(rows, width);
  PerPiece<int32_t> found(rows, width);
  rows.ForPieces([&](Task& task) { run(task, found.array, &extremes); });
  for (int64_t i = 0, first = 0; i < rows.pieces(); ++i) {
    if (rows.StartsRow(i)) first = i;
    for (int64_t c = 0; c < width; ++c) {
      if (i > first && !Beats<Op>(extremes[i][c], extremes[first][c])) continue;
      extremes[first][c] = extremes[i][c];
      Elements<int32_t>(out)[rows.piece(i).row * width + c] = rows.piece(i).position + found[i][c];
    }
  }
}

[[maybe_unused]] void ArgReduce(const Call& call) {
  WithCompute(call.in[0].type, true, [&](auto zero) {
    using T = decltype(zero);
    auto source = [&] { return Reader<T>(call.in[0]); };
    Is(Text(call, "op"), "max") ? FindRows<Max, T>(call, source) : FindRows<Min, T>(call, source);
  });
}

}  // namespace
}  // namespace jragged
