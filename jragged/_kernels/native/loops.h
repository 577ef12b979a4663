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

// Calls f(count of vectors as a constant, first column) over a width, in rising order.
template <class T, class F>
INLINE void ForColumns(int64_t width, F&& f) {
  int64_t c = 0;
  for (; c + kColumns * kLanes<T> <= width; c += kColumns * kLanes<T>) f(std::integral_constant<int, kColumns>(), c);
  for (; c < width; c += kLanes<T>) f(std::integral_constant<int, 1>(), c);
}

// What a fold applies to each element first: Map::Apply(element, its row's center, its position).
struct Same {
  static constexpr bool kCentered = false;
  template <class V>
  static INLINE V Apply(V v, V, V) {
    return v;
  }
};
struct IsNonzero {
  static constexpr bool kCentered = false;
  template <class V>
  static INLINE V Apply(V v, V, V) {
    return v != 0 ? V{} + 1 : V{};
  }
};
struct SquaredGap {
  static constexpr bool kCentered = true;
  template <class V>
  static INLINE V Apply(V v, V center, V) {
    return (v - center) * (v - center);
  }
};
struct ExpGap {  // The center is the row's maximum, or 0 if that is not finite; the sum is then not finite either.
  static constexpr bool kCentered = true;
  template <class V>
  static INLINE V Apply(V v, V center, V) {
    return v > center ? v : ExpOfNegative(v - center);
  }
};
struct PositionIfEqual {
  static constexpr bool kCentered = true;
  template <class V>
  static INLINE V Apply(V v, V center, V position) {
    return ((v == center) | (v != v)) ? position : Splat(Lane<V>(1 << 20));
  }
};
struct MinOfNumbers {
  template <class T>
  static constexpr T kIdentity = 1 << 20;
  template <class V>
  static INLINE V Apply(V a, V b) {
    return Least(a, b);
  }
};

template <class Op, class Map, class T>
__attribute__((noinline)) Vec<T> FoldLongRow(const T* v, int64_t length, Vec<T> center) {
  constexpr int L = kLanes<T>;
  constexpr T kIdentity = Op::template kIdentity<T>;
  Vec<T> sums[4], position = Iota<T>();
  UNROLL for (int k = 0; k < 4; ++k) sums[k] = Splat(kIdentity);
  for (; length > 4 * L; length -= 4 * L, v += 4 * L, position += T(4 * L)) {
    UNROLL for (int k = 0; k < 4; ++k) {
      sums[k] = Op::Apply(sums[k], Map::Apply(Load(v + k * L), center, position + T(k * L)));
    }
  }
  UNROLL for (int k = 0; k < 4; ++k) {
    Vec<T> last = Map::Apply(Load(v + k * L), center, position + T(k * L));
    sums[k] = Op::Apply(sums[k], First(length - k * L, last, kIdentity));
  }
  return Op::Apply(Op::Apply(sums[0], sums[1]), Op::Apply(sums[2], sums[3]));
}

// out[r] = Op over row r of Map(element, centers[r]).
template <class Op, class Map, class T>
void Fold(const Block& block, int64_t width, const T* v, const T* centers, T* out) {
  constexpr int L = kLanes<T>;
  constexpr T kIdentity = Op::template kIdentity<T>;
  const int64_t rows = block.rows, begin = block.begin();
  if (width == 1) {
    // A row that fits one vector costs a load and a mask. The rows of a group then share one tree of shuffles.
    int32_t last[L + 1];
    for (int64_t first = 0; first < rows; first += L) {
      const int32_t* offsets = block.offsets + first;
      if (first + L > rows) {
        for (int i = 0; i <= L; ++i) last[i] = offsets[Least<int64_t>(i, rows - first)];
        offsets = last;
      }
      Vec<T> parts[L];
      UNROLL for (int i = 0; i < L; ++i) {
        const T* row = v + (offsets[i] - begin);
        const int64_t length = int64_t{offsets[i + 1]} - offsets[i];
        const Vec<T> center = Map::kCentered ? Splat(centers[first + i]) : Vec<T>{};
        parts[i] = __builtin_expect(length <= L, 1) ? First(length, Map::Apply(Load(row), center, Iota<T>()), kIdentity)
                                                    : FoldLongRow<Op, Map>(row, length, center);
      }
      Store(out + first, FoldEach<Op, L>([&](int64_t i) { return parts[i]; }, 0));
    }
    return;
  }
  for (int64_t r = 0; r < rows; ++r) {
    const int64_t start = block.offsets[r] - begin, length = block.offsets[r + 1] - block.offsets[r];
    ForColumns<T>(width, [&](auto vectors, int64_t c) {
      constexpr int count = vectors;
      Vec<T> sums[count], position = {};
      UNROLL for (int k = 0; k < count; ++k) sums[k] = Splat(kIdentity);
      const T* item = v + start * width + c;
      for (int64_t j = 0; j < length; ++j, item += width, position += 1) {
        UNROLL for (int k = 0; k < count; ++k) {
          const Vec<T> center = Map::kCentered ? Load(centers + r * width + c + k * L) : Vec<T>{};
          sums[k] = Op::Apply(sums[k], Map::Apply(Load(item + k * L), center, position));
        }
      }
      UNROLL for (int k = 0; k < count; ++k) Store(out + r * width + c + k * L, sums[k]);
    });
  }
}

// out[i] = f(i, centers[row of i]), a vector at a time, where i counts the block's elements. `out` is no input of f.
template <class T, class F>
void Spread(const Block& block, int64_t width, const T* centers, T* out, F f) {
  constexpr int L = kLanes<T>;
  const int32_t* offsets = block.offsets;
  const int64_t rows = block.rows, begin = block.begin();
  if (width == 1) {
    for (int64_t r = 0, i = 0; r < rows; ++r) {
      const int64_t stop = offsets[r + 1] - begin;
      const Vec<T> center = Splat(centers[r]);
      Store(out + i, f(i, center));
      for (i += L; __builtin_expect(i < stop, 0); i += 3 * L) {
        UNROLL for (int k = 0; k < 3; ++k) Store(out + i + k * L, f(i + k * L, center));
      }
      i = stop;
    }
    return;
  }
  for (int64_t r = 0; r < rows; ++r) {
    const T* center = centers + r * width;
    for (int64_t i = (offsets[r] - begin) * width, stop = (offsets[r + 1] - begin) * width; i < stop; i += width) {
      ForColumns<T>(width, [&](auto vectors, int64_t c) {
        constexpr int count = vectors;
        UNROLL for (int k = 0; k < count; ++k) Store(out + i + c + k * L, f(i + c + k * L, Load(center + c + k * L)));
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
template <class Op, class T>
void Scan(const Block& block, int64_t width, const T* v, T* out) {
  constexpr int L = kLanes<T>;
  const int32_t* offsets = block.offsets;
  const int64_t rows = block.rows, begin = block.begin();
  for (int64_t r = 0; r < rows; ++r) {
    int64_t i = (offsets[r] - begin) * width;
    const int64_t stop = (offsets[r + 1] - begin) * width;
    if (width == 1) {
      // Lanes past the row's end hold later rows, but a prefix never looks that way.
      Vec<T> running = Prefix<Op>(Load(v + i));
      Store(out + i, running);
      if (__builtin_expect(i + L >= stop, 1)) continue;
      Vec<T> carry = Shuffle<LastLane>(running);
      for (i += L; i < stop; i += 2 * L) {
        UNROLL for (int k = 0; k < 2; ++k) {
          running = Prefix<Op>(Load(v + i + k * L));
          Store(out + i + k * L, Op::Apply(carry, running));
          carry = Op::Apply(carry, Shuffle<LastLane>(running));
        }
      }
    } else if (i < stop) {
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
