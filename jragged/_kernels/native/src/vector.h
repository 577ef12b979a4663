// Vectors of the compiler's own, as wide as the instruction set allows, and their shuffles and masks.
#pragma once

#include <cstring>
#include <initializer_list>
#include <limits>
#include <type_traits>
#include <utility>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "call.h"

#define INLINE inline __attribute__((always_inline))
#define OUTLINE __attribute__((noinline))
#define LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace jragged {
namespace {

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T>
constexpr int kLanes = kBytes / sizeof(T);
template <class T, int N = kLanes<T>>
using Vec = typename VectorOf<T, N>::type;
template <class V>
using Lane = std::remove_cv_t<std::remove_reference_t<decltype(std::declval<V>()[0])>>;
template <class T>
using Bits = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;

template <class T>
INLINE T Least(T a, T b) {
  return a < b ? a : b;
}
template <class T>
INLINE T Most(T a, T b) {
  return a > b ? a : b;
}
INLINE int64_t Clamp(int64_t x, int64_t low, int64_t high) { return Least(Most(x, low), high); }
INLINE int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class To, class From>
INLINE To BitCast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Asks for a line that lies far ahead or at random. The second-level cache can wait for many more at once than the
// first.
INLINE void Fetch(const void* address) { __builtin_prefetch(address, 0, 2); }

template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
INLINE Vec<T> Load(const T* from) {
  Vec<T> v;
  std::memcpy(&v, from, sizeof v);
  return v;
}
template <class V>
INLINE void Store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

template <class T, int... I>
INLINE Vec<T> Splat(T x, std::integer_sequence<int, I...>) {
  return Vec<T>{(void(I), x)...};
}
template <class T>
INLINE Vec<T> Splat(T x) {
  return Splat(x, std::make_integer_sequence<int, kLanes<T>>());
}

template <class T, int... I>
INLINE Vec<T> Iota(std::integer_sequence<int, I...>) {
  return Vec<T>{T(I)...};
}
template <class T>
INLINE Vec<T> Iota() {
  return Iota<T>(std::make_integer_sequence<int, kLanes<T>>());
}

// Lane i of the result is lane P::From(i, lanes) of a and b side by side.
template <class P, class V, int... I>
INLINE V Shuffle(V a, V b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, P::From(I, sizeof...(I))...);
#else
  return __builtin_shuffle(a, b, Vec<Bits<Lane<V>>>{P::From(I, sizeof...(I))...});
#endif
}
template <class P, class V>
INLINE V Shuffle(V a, V b) {
  return Shuffle<P>(a, b, std::make_integer_sequence<int, kLanes<Lane<V>>>());
}
template <class P, class V>
INLINE V Shuffle(V a) {
  return Shuffle<P>(a, a);
}

// Replaces a and b by the shuffles First and Second of both.
template <class First, class Second, class V>
INLINE void Exchange(V& a, V& b) {
  const V first = Shuffle<First>(a, b);
  b = Shuffle<Second>(a, b);
  a = first;
}

template <int kMask>
struct Partner {  // Swaps each lane with the one whose number differs in these bits.
  static constexpr int From(int i, int) { return i ^ kMask; }
};
template <int kBit>
struct SecondWhere {  // Takes b in the lanes whose number has this bit, and a in the others.
  static constexpr int From(int i, int lanes) { return i & kBit ? i + lanes : i; }
};
template <int kSize>
struct EndOfLowerHalf {  // Within each group of 2 * kSize lanes.
  static constexpr int From(int i, int) { return (i & ~(2 * kSize - 1)) + kSize - 1; }
};
template <int kSize, int kOdd>
struct Alternate {  // Takes every other group of kSize lanes, from a and b in turn.
  static constexpr int From(int i, int lanes) { return (i & ~kSize) + kOdd * kSize + (i & kSize ? lanes : 0); }
};
template <int kOdd>
struct EveryOther {  // Within each four lanes, two from a and then two from b. It is one instruction on x86 and Arm.
  static constexpr int From(int i, int lanes) { return (i & ~3) + 2 * (i & 1) + kOdd + (i & 2 ? lanes : 0); }
};
template <int kHalf>
struct Zip {  // Within each four lanes, the lower or the upper two of a and b in turn.
  static constexpr int From(int i, int lanes) { return (i & ~3) + 2 * kHalf + (i >> 1 & 1) + (i & 1 ? lanes : 0); }
};
struct LastLane {
  static constexpr int From(int, int lanes) { return lanes - 1; }
};

// One step of a transposition, for vectors that are kSize apart. The steps go from 1 upwards.
template <int kSize, class V>
INLINE void TransposeStep(V& a, V& b) {
  if constexpr (kSize < 4 && sizeof(a[0]) == 4) {
    Exchange<EveryOther<0>, EveryOther<1>>(a, b);
  } else {
    Exchange<Alternate<kSize, 0>, Alternate<kSize, 1>>(a, b);
  }
}

// A window slid over this table is the mask of a vector's first lanes.
template <class T>
struct MaskTable {
  alignas(64) Bits<T> bits[8 * kLanes<T>];
  constexpr MaskTable() : bits() {
    for (int i = 0; i < 4 * kLanes<T>; ++i) bits[i] = -1;
  }
};
template <class T>
constexpr MaskTable<T> kMasks;

// `v` in the first `count` lanes and `fill` in the rest. `count` lies between -3 and 4 vectors' worth.
template <class V>
INLINE V First(int64_t count, V v, Lane<V> fill) {
  using T = Lane<V>;
  using M = Vec<Bits<T>>;
  const M mask = Load(kMasks<T>.bits + 4 * kLanes<T> - count);
  return V((M(v) & mask) | (M(Splat(fill)) & ~mask));
}

// Bit i of the result is lane i of a comparison.
template <class M>
INLINE uint64_t LaneBits(M flags) {
  [[maybe_unused]] constexpr bool kNarrow = sizeof(Lane<M>) == 4;
#ifdef __AVX512F__
  if constexpr (kBytes == 64)
    return kNarrow ? _mm512_movepi32_mask(__m512i(flags)) : _mm512_movepi64_mask(__m512i(flags));
#endif
#ifdef __AVX2__
  if constexpr (sizeof flags == 32)
    return kNarrow ? _mm256_movemask_ps(__m256(flags)) : _mm256_movemask_pd(__m256d(flags));
#endif
#ifdef __SSE2__
  if constexpr (sizeof flags == 16) return kNarrow ? _mm_movemask_ps(__m128(flags)) : _mm_movemask_pd(__m128d(flags));
#endif
  uint64_t bits = 0;
  UNROLL for (int i = 0; i < kLanes<Lane<M>>; ++i) bits |= flags[i] & 1 << i;
  return bits;
}

template <class T>
constexpr T kHighest = std::is_floating_point_v<T> ? std::numeric_limits<T>::infinity() : std::numeric_limits<T>::max();
template <class T>
constexpr T kLowest = std::is_floating_point_v<T> ? -kHighest<T> : std::numeric_limits<T>::min();

// Lane i of the result is lane index[i] of v.
INLINE Vec<int32_t> Permute(Vec<int32_t> v, Vec<int32_t> index) {
#if defined(__GNUC__) && !defined(__clang__)
  return __builtin_shuffle(v, index);
#else
  Vec<int32_t> result;
  UNROLL for (int i = 0; i < kLanes<int32_t>; ++i) result[i] = v[index[i] & (kLanes<int32_t> - 1)];
  return result;
#endif
}

// Transposes as many vectors as each has lanes.
template <int kSize = 1, class V>
INLINE void Transpose(V* v) {
  constexpr int L = kLanes<Lane<V>>;
  if constexpr (kSize < L) {
    UNROLL for (int i = 0; i < L; ++i) {
      if (i & kSize) continue;
      TransposeStep<kSize>(v[i], v[i + kSize]);
    }
    Transpose<2 * kSize>(v);
  }
}

}  // namespace
}  // namespace jragged
