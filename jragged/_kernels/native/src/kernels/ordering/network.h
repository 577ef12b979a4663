// A bitonic sorting network over vectors. It has no branch that depends on the data.
//
// With kAcross the keys of all lanes form one sequence. Without, each lane is a sequence of its own.
#pragma once

#include "../../rows.h"

namespace jragged {
namespace {

constexpr int kGroup = 8;  // Vectors that are sorted in registers. Longer sequences are padded to a multiple.

template <class V>
INLINE void Order(V& a, V& b) {
  const V low = Least(a, b);
  b = Most(a, b);
  a = low;
}

// Orders each lane with the one whose number differs in kMask; the lane with kBit gets the greater.
template <int kMask, int kBit, class V>
INLINE V OrderLanes(V v) {
  const V other = Shuffle<Partner<kMask>>(v);
  return Shuffle<SecondWhere<kBit>>(Least(v, other), Most(v, other));
}

template <int kDistance, class V>
INLINE V MergeLanes(V v) {
  if constexpr (kDistance == 0)
    return v;
  else
    return MergeLanes<kDistance / 2>(OrderLanes<kDistance, kDistance>(v));
}

// MergeLanes on two vectors. The lanes to compare are moved into different vectors, so no comparison is made twice.
template <int kDistance, class V>
INLINE void MergeLanesOfBoth(V& a, V& b) {
  if constexpr (kDistance == 2 && sizeof(a[0]) == 4) {
    UNROLL for (int step = 0; step < 2; ++step) Exchange<Zip<0>, Zip<1>>(a, b), Order(a, b);
    Exchange<Zip<0>, Zip<1>>(a, b);
  } else if constexpr (kDistance > 0) {
    Exchange<Alternate<kDistance, 0>, Alternate<kDistance, 1>>(a, b);
    Order(a, b);
    MergeLanesOfBoth<kDistance / 2>(a, b);
    Exchange<Alternate<kDistance, 0>, Alternate<kDistance, 1>>(a, b);
  }
}

template <int kSize, class V>
INLINE V SortLanes(V v) {
  if constexpr (kSize == 1)
    return v;
  else
    return MergeLanes<kSize / 4>(OrderLanes<kSize - 1, kSize / 2>(SortLanes<kSize / 2>(v)));
}

// Compares one sorted half with the mirror image of the other, which leaves two bitonic halves.
template <bool kAcross, class V>
INLINE void OrderMirrored(V& a, V& b) {
  if constexpr (kAcross) b = Shuffle<Partner<kLanes<Lane<V>> - 1>>(b);
  Order(a, b);
}

template <bool kAcross, int N, class V>
INLINE void MergeFew(V* v) {
  if constexpr (N > 1) {
    UNROLL for (int i = 0; i < N / 2; ++i) Order(v[i], v[i + N / 2]);
    if constexpr (kAcross && N == 2) return MergeLanesOfBoth<kLanes<Lane<V>> / 2>(v[0], v[1]);
    MergeFew<kAcross, N / 2>(v);
    MergeFew<kAcross, N / 2>(v + N / 2);
  } else if constexpr (kAcross) {
    *v = MergeLanes<kLanes<Lane<V>> / 2>(*v);
  }
}

// With kSorted, each vector is in order already.
template <bool kAcross, int N, bool kSorted = false, class V>
INLINE void SortFew(V* v) {
  if constexpr (kAcross && !kSorted && N == kLanes<Lane<V>>) {
    SortFew<false, N>(v);
    Transpose(v);
    SortFew<true, N, true>(v);
  } else if constexpr (N > 1) {
    SortFew<kAcross, N / 2, kSorted>(v);
    SortFew<kAcross, N / 2, kSorted>(v + N / 2);
    UNROLL for (int i = 0; i < N / 2; ++i) OrderMirrored<kAcross>(v[i], v[N - 1 - i]);
    if constexpr (kAcross && N == 2) return MergeLanesOfBoth<kLanes<Lane<V>> / 2>(v[0], v[1]);
    MergeFew<kAcross, N / 2>(v);
    MergeFew<kAcross, N / 2>(v + N / 2);
  } else if constexpr (kAcross && !kSorted) {
    *v = SortLanes<kLanes<Lane<V>>>(*v);
  }
}

template <bool kAcross, bool kSort, int N, class V>
OUTLINE void InRegisters(V* memory) {
  V v[N];
  UNROLL for (int i = 0; i < N; ++i) v[i] = memory[i];
  if constexpr (kSort)
    SortFew<kAcross, N>(v);
  else
    MergeFew<kAcross, N>(v);
  UNROLL for (int i = 0; i < N; ++i) memory[i] = v[i];
}

// Calls f(v, count) on both halves of a power of two, of which only `count` vectors exist; the rest stand for +inf.
template <class V, class F>
INLINE void OnHalves(const Call& call, V* v, int64_t count, int64_t half, F f) {
  if (count >= 4096) return ParallelFor(call, 2, [&](int64_t i) { f(v + i * half, i ? count - half : half); });
  f(v, half);
  f(v + half, count - half);
}

INLINE int64_t HalfOf(int64_t count) { return int64_t{1} << (63 - __builtin_clzll(count - 1)); }

template <bool kAcross, class V>
void MergeMany(const Call& call, V* v, int64_t count) {
  if (count == kGroup) return InRegisters<kAcross, false, kGroup>(v);
  const int64_t half = HalfOf(count);
  for (int64_t i = 0; i < count - half; i += kGroup) {
    UNROLL for (int k = 0; k < kGroup; ++k) Order(v[i + k], v[i + k + half]);
  }
  OnHalves(call, v, count, half, [&](V* part, int64_t size) { MergeMany<kAcross>(call, part, size); });
}

template <bool kAcross, class V>
void SortMany(const Call& call, V* v, int64_t count) {
  if (count == kGroup) return InRegisters<kAcross, true, kGroup>(v);
  const int64_t half = HalfOf(count);
  OnHalves(call, v, count, half, [&](V* part, int64_t size) { SortMany<kAcross>(call, part, size); });
  for (int64_t i = 0; i < count - half; i += kGroup) {
    UNROLL for (int k = 0; k < kGroup; ++k) OrderMirrored<kAcross>(v[half - 1 - i - k], v[half + i + k]);
  }
  OnHalves(call, v, count, half, [&](V* part, int64_t size) { MergeMany<kAcross>(call, part, size); });
}

// Sorts `count` vectors. There must be room for kGroup more after them.
template <bool kAcross, class V>
INLINE void SortVectors(const Call& call, V* v, int64_t count) {
  UNROLL for (int i = 0; i < kGroup - 1; ++i) v[count + i] = Splat(kHighest<Lane<V>>);
  if (count <= 2) return InRegisters<kAcross, true, 2>(v);
  if (count <= 4) return InRegisters<kAcross, true, 4>(v);
  SortMany<kAcross>(call, v, DivideUp(count, kGroup) * kGroup);
}

}  // namespace
}  // namespace jragged
