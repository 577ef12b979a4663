// The three loop shapes over a block: fold each row, map each element with its row's value, and scan each row.
//
// `v` points at the block's first item. Each loop has a form for scalar items, which puts a row's elements in the
// lanes, and one for wider items, which puts columns there. All read and write into the slack.
#pragma once

#include "rows.h"

namespace jragged {
namespace {

// Vectors that a loop over wide items holds at once: four cache lines, if the registers allow.
constexpr int kColumns = kBytes == 64 ? 4 : 8;

// Calls f(count of vectors as a constant, first column) over a width, in rising order. The counts are kMost, then
// each of kFewer, and then 1.
template <class T, int kMost = kColumns, int... kFewer, class F>
INLINE void ForColumns(int64_t width, F&& f) {
  int64_t c = 0;
  auto take = [&](auto count) LAMBDA {
    for (; c + count * kLanes<T> <= width; c += count * kLanes<T>) f(count, c);
  };
  take(std::integral_constant<int, kMost>()), (take(std::integral_constant<int, kFewer>()), ...);
  for (; c < width; c += kLanes<T>) f(std::integral_constant<int, 1>(), c);
}

// The offsets of the last few rows, with empty rows after them to fill a vector.
OUTLINE const int32_t* PadOffsets(const int32_t* offsets, int64_t rows, int32_t* padded) {
  for (int i = 0; i <= kLanes<int32_t>; ++i) padded[i] = offsets[Least<int64_t>(i, rows)];
  return padded;
}

// Visits rows of scalar items without a branch on any one row's length, which short rows would mispredict.
//
// few(first row, starts, lengths) takes kLanes<T> rows at a time, and one vector of each; rows past the block are
// empty. Then many(row, start, length) takes each row of over kShort. It must leave later rows' results as they are.
template <class T, int kShort = kLanes<T>, class Few, class Many>
INLINE void ForScalarRows(const Block& block, const void* next, Few&& few, Many&& many) {
  constexpr int L = kLanes<T>, N = kLanes<int32_t>;
  const int64_t rows = block.rows;
  const int32_t *offsets = block.offsets, begin = offsets[0];
  // Skipping about defeats the processor's prefetching, so memory from `next` on is asked for at an even pace.
  const char* ahead = static_cast<const char*>(next);
  const int64_t lines = Least<uint32_t>(uint32_t(block.items() * sizeof(T) * N / 64) / uint32_t(rows) + 1, 12);
  int32_t starts[N], last[N + 1];
  Bits<T> lengths[N];
  uint64_t is_long[kBlockRows / 64];
  for (int64_t first = 0; first < rows; first += 64) {
    uint64_t bits = 0;
    for (int64_t r = first; r < Least(first + 64, rows); r += N) {
      const int32_t* own = offsets + r;
      if (__builtin_expect(r + N > rows, 0)) own = PadOffsets(own, rows - r, last);
      const Vec<int32_t> sizes = Load(own + 1) - Load(own);
      const uint64_t over = LaneBits(sizes > kShort);
      bits |= over << (r - first);
      if (over == (uint64_t{1} << Least<int64_t>(N, rows - r)) - 1) continue;
      for (int64_t i = 0; i < lines; ++i, ahead += 64) Fetch(ahead);
      Store(starts, Load(own) - begin);
      UNROLL for (int i = 0; i < N; ++i) lengths[i] = sizes[i];
      asm("" : "+m"(starts), "+m"(lengths));  // Loading these again is cheaper than taking lanes apart.
      _Pragma("GCC unroll 1") for (int i = 0; i < N; i += L) few(r + i, starts + i, lengths + i);
    }
    is_long[first / 64] = bits;
  }
  for (int64_t first = 0; first < rows; first += 64) {
    for (uint64_t bits = is_long[first / 64]; bits; bits &= bits - 1) {
      const int64_t r = first + __builtin_ctzll(bits);
      many(r, int64_t{offsets[r] - begin}, int64_t{offsets[r + 1] - offsets[r]});
    }
  }
}

// `v` in the lanes below `length`, which may be any number, and `fill` in the others.
template <class V>
INLINE V Below(Bits<Lane<V>> length, V v, Lane<V> fill) {
  using M = Vec<Bits<Lane<V>>>;
  const M mask = Iota<Lane<M>>() < length;
  return V((M(v) & mask) | (M(Splat(fill)) & ~mask));
}

// What a fold applies to each element first: Map::Apply(element, its row's center).
struct Same {
  static constexpr bool kCentered = false;
  template <class V>
  static INLINE V Apply(V v, V) {
    return v;
  }
};
struct IsNonzero {
  static constexpr bool kCentered = false;
  template <class V>
  static INLINE V Apply(V v, V) {
    return v != 0 ? V{} + 1 : V{};
  }
};
struct SquaredGap {
  static constexpr bool kCentered = true;
  template <class V>
  static INLINE V Apply(V v, V center) {
    return (v - center) * (v - center);
  }
};
struct ExpGap {  // The center is the row's maximum, or 0 if that is not finite; the sum is then not finite either.
  static constexpr bool kCentered = true;
  template <class V>
  static INLINE V Apply(V v, V center) {
    return v > center ? v : ExpOfNegative(v - center);
  }
};

// Op over f(i) for i below `length`, a vector at a time. The lanes of the result are still to be combined.
template <class Op, class T, class F>
INLINE Vec<T> FoldRow(int64_t length, F&& f) {
  constexpr int L = kLanes<T>;
  constexpr T kIdentity = Op::template kIdentity<T>;
  Vec<T> sums[4];
  UNROLL for (int k = 0; k < 4; ++k) sums[k] = Splat(kIdentity);
  int64_t i = 0;
  for (; i + 4 * L < length; i += 4 * L) {
    UNROLL for (int k = 0; k < 4; ++k) sums[k] = Op::Apply(sums[k], f(i + k * L));
  }
  UNROLL for (int k = 0; k < 4; ++k) sums[k] = Op::Apply(sums[k], First(length - i - k * L, f(i + k * L), kIdentity));
  return Op::Apply(Op::Apply(sums[0], sums[1]), Op::Apply(sums[2], sums[3]));
}

// out[i] = f(i) from `start` to `stop`, which are over a vector apart, and no further. f must not read `out`.
template <class T, class F>
INLINE void MapRow(int64_t start, int64_t stop, T* out, F&& f) {
  constexpr int L = kLanes<T>;
  for (; start + 4 * L < stop; start += 4 * L) {
    UNROLL for (int k = 0; k < 4; ++k) Store(out + start + k * L, f(start + k * L));
  }
  // The last vectors overlap rather than branch.
  UNROLL for (int k = 0; k < 4; ++k) {
    const int64_t i = k < 3 ? Least(start + k * L, stop - L) : stop - L;
    Store(out + i, f(i));
  }
}

// out[r] = Op over row r of Map(element, centers[r]).
template <class Op, class Map, class T, class Stored>
OUTLINE void Fold(const Block& block, int64_t width, const Stored* v, const T* centers, T* out) {
  constexpr int L = kLanes<T>;
  constexpr T kIdentity = Op::template kIdentity<T>;
  const int64_t rows = block.rows, begin = block.begin();
  if (width == 1) {
    auto center_of = [=](int64_t r) { return Map::kCentered ? Splat(centers[r]) : Vec<T>{}; };
    constexpr int kParts = sizeof(T) / 4;  // So a short row has as many items in either width.
    return ForScalarRows<T, kParts * L>(
        block, v + block.items(),
        [=](int64_t first, const int32_t* starts, const Bits<T>* lengths) LAMBDA {
          auto row = [=](int64_t i) LAMBDA {
            auto part = [=](int at) LAMBDA {
              return Below(lengths[i] - at, Map::Apply(Load(v + starts[i] + at), center_of(first + i)), kIdentity);
            };
            return kParts == 1 ? part(0) : Op::Apply(part(0), part(L));
          };
          // Every other sum starts from 0.0, so one of a whole vector of -0.0 must too.
          const Vec<T> folded = FoldEach<Op, L>(row, 0);
          Store(out + first, std::is_same_v<Op, Sum> ? folded + 0 : folded);
        },
        [=](int64_t r, int64_t start, int64_t length) LAMBDA {
          auto mapped = [row = v + start, center = center_of(r)](int64_t i) LAMBDA {
            __builtin_prefetch(row + i + 1024);
            return Map::Apply(Load(row + i), center);
          };
          out[r] = Across<Op>(FoldRow<Op, T>(length, mapped))[0];
        });
  }
  for (int64_t r = 0; r < rows; ++r) {
    const int64_t start = block.offsets[r] - begin, length = block.offsets[r + 1] - block.offsets[r];
    ForColumns<T, kColumns, 6, 4, 3, 2>(width, [&](auto vectors, int64_t c) {
      constexpr int count = vectors;
      Vec<T> sums[count];
      UNROLL for (int k = 0; k < count; ++k) sums[k] = Splat(kIdentity);
      const Stored* item = v + start * width + c;
      for (int64_t j = 0; j < length; ++j, item += width) {
        UNROLL for (int k = 0; k < count; ++k) {
          const Vec<T> center = Map::kCentered ? Load(centers + r * width + c + k * L) : Vec<T>{};
          sums[k] = Op::Apply(sums[k], Map::Apply(Load(item + k * L), center));
        }
      }
      UNROLL for (int k = 0; k < count; ++k) Store(out + r * width + c + k * L, sums[k]);
    });
  }
}

// out[i] = f(i, centers[row of i]...), a vector at a time, where i counts the block's elements. f must not read `out`.
template <class T, class F, class... Center>
void Spread(const Block& block, int64_t width, T* out, F f, const Center*... centers) {
  constexpr int L = kLanes<T>;
  const int32_t* offsets = block.offsets;
  const int64_t rows = block.rows, begin = block.begin();
  if (width == 1) {
    return ForScalarRows<T>(
        block, out + block.items(),
        [=](int64_t first, const int32_t* starts, const Bits<T>*) LAMBDA {
          UNROLL for (int i = 0; i < L; ++i) Store(out + starts[i], f(starts[i], Splat(centers[first + i])...));
        },
        [=](int64_t r, int64_t start, int64_t length) LAMBDA {
          auto fill = [=](auto... own) LAMBDA {
            MapRow(start, start + length, out, [=](int64_t i) LAMBDA { return f(i, own...); });
          };
          fill(Splat(centers[r])...);
        });
  }
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t i = (offsets[r] - begin) * width, stop = (offsets[r + 1] - begin) * width; i < stop; i += width) {
      ForColumns<T>(width, [&](auto vectors, int64_t c) {
        constexpr int count = vectors;
        UNROLL for (int k = 0; k < count; ++k)
            Store(out + i + c + k * L, f(i + c + k * L, Load(centers + r * width + c + k * L)...));
      });
    }
  }
}

// out[i] = f(i) for a run of elements, whatever their rows.
template <class T, class F>
INLINE void Each(int64_t count, T* out, F f) {
  _Pragma("GCC unroll 2") for (int64_t i = 0; i < count; i += kLanes<T>) Store(out + i, f(i));
}

// The running Op of each row.
template <class Op, class T, class Stored>
OUTLINE void Scan(const Block& block, int64_t width, const Stored* v, T* out) {
  constexpr int L = kLanes<T>;
  const int32_t* offsets = block.offsets;
  const int64_t rows = block.rows, begin = block.begin();
  if (width == 1) {
    return ForScalarRows<T>(
        block, v + block.items(),
        [=](int64_t, const int32_t* starts, const Bits<T>*) LAMBDA {
          // Lanes past the row's end hold later rows, but a prefix never looks that way.
          UNROLL for (int i = 0; i < L; ++i) Store(out + starts[i], Prefix<Op>(Load(v + starts[i])));
        },
        [=](int64_t, int64_t i, int64_t length) LAMBDA {
          const int64_t last = i + length - L;
          Vec<T> running = Prefix<Op>(Load(v + i)), carry = Shuffle<LastLane>(running);
          Store(out + i, running);
          for (i += L; i < last; i += L) {
            __builtin_prefetch(v + i + 1024), __builtin_prefetch(out + i + 512);
            running = Prefix<Op>(Load(v + i));
            Store(out + i, Op::Apply(carry, running));
            carry = Op::Apply(carry, Shuffle<LastLane>(running));
          }
          Store(out + last, Op::Apply(Splat(out[last - 1]), Prefix<Op>(Load(v + last))));
        });
  }
  for (int64_t r = 0; r < rows; ++r) {
    int64_t i = (offsets[r] - begin) * width;
    const int64_t stop = (offsets[r + 1] - begin) * width;
    if (i < stop) {
      for (int64_t c = 0; c < width; c += L) Store(out + i + c, Load(v + i + c));
      for (i += width; i < stop; i += width) {
        ForColumns<T>(width, [&](auto vectors, int64_t c) {
          constexpr int count = vectors;
          UNROLL for (int k = 0; k < count; ++k) {
            Store(out + i + c + k * L, Op::Apply(Load(out + i - width + c + k * L), Load(v + i + c + k * L)));
          }
        });
      }
    }
  }
}

}  // namespace
}  // namespace jragged
