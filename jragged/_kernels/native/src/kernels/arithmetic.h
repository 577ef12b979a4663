// The four ways to combine numbers, along the lanes and across them, and the exponential.
#pragma once

#include "../vector.h"

namespace jragged {
namespace {

template <class V>
INLINE auto EitherNan(V a, V b) {
#ifdef __AVX2__
  if constexpr (std::is_same_v<V, Vec<float, 8>>)
    return Vec<int32_t, 8>(_mm256_cmp_ps(a, b, _CMP_UNORD_Q));
  else
#endif
    return (a != a) | (b != b);
}

// The greater or the lesser of two numbers or vectors, as in XLA: a NaN wins, and 0.0 is greater than -0.0.
//
// The processor's instruction gives its second operand for a tie or a NaN. So it is used both ways round, and the bits
// of the two results are merged: a maximum is negative if both are, and a minimum if either is. Setting further bits
// in a NaN leaves a NaN.
template <bool kMax, class V>
INLINE V Extreme(V a, V b) {
  if constexpr (std::is_floating_point_v<V>) {
    return Extreme<kMax>(Splat(a), Splat(b))[0];
  } else if constexpr (std::is_integral_v<V>) {
    return kMax ? Most(a, b) : Least(a, b);
  } else if constexpr (std::is_integral_v<Lane<V>>) {
    return kMax ? Most(a, b) : Least(a, b);
  } else {
    using M = Vec<Bits<Lane<V>>>;
    if constexpr (kMax) return V((M(Most(a, b)) & M(Most(b, a))) | M(EitherNan(a, b)));
    return V(M(Least(a, b)) | M(Least(b, a)));
  }
}

struct Sum {
  template <class T>
  static constexpr T kIdentity = 0;
  template <class V>
  static INLINE V Apply(V a, V b) {
    return a + b;
  }
};
struct Product {
  template <class T>
  static constexpr T kIdentity = 1;
  template <class V>
  static INLINE V Apply(V a, V b) {
    return a * b;
  }
};
struct Max {
  template <class T>
  static constexpr T kIdentity = kLowest<T>;
  template <class V>
  static INLINE V Apply(V a, V b) {
    return Extreme<true>(a, b);
  }
};
struct Min {
  template <class T>
  static constexpr T kIdentity = kHighest<T>;
  template <class V>
  static INLINE V Apply(V a, V b) {
    return Extreme<false>(a, b);
  }
};

// An extreme that may lose a NaN, where there is none or it is found another way.
template <class Op>
struct OfNumbers : Op {
  template <class V>
  static INLINE V Apply(V a, V b) {
    return std::is_same_v<Op, Max> ? Most(a, b) : Least(a, b);
  }
};
using Peak = OfNumbers<Max>;

// All the lanes combined, in every lane.
template <class Op, int kDistance = 1, class V>
INLINE V Across(V v) {
  if constexpr (kDistance == kLanes<Lane<V>>) {
    return v;
  } else {
    return Across<Op, 2 * kDistance>(Op::Apply(v, Shuffle<Partner<kDistance>>(v)));
  }
}

// Each lane combined with all the lanes before it.
template <class Op, int kSize = 1, class V>
INLINE V Prefix(V v) {
  if constexpr (kSize == kLanes<Lane<V>>) {
    return v;
  } else {
    return Prefix<Op, 2 * kSize>(Shuffle<SecondWhere<kSize>>(v, Op::Apply(Shuffle<EndOfLowerHalf<kSize>>(v), v)));
  }
}

// Lane i of the result combines the lanes of part(first + i), for kCount parts; one tree of shuffles serves them all.
template <class Op, int kCount, class Part>
INLINE auto FoldEach(Part&& part, int64_t first) {
  if constexpr (kCount == 1) {
    return part(first);
  } else {
    constexpr int kHalf = kCount / 2;
    auto a = FoldEach<Op, kHalf>(part, first);
    auto b = FoldEach<Op, kHalf>(part, first + kHalf);
    TransposeStep<kHalf>(a, b);
    return Op::Apply(a, b);
  }
}

template <class T>
INLINE T Dot(const T* a, const T* b, int64_t count) {
  Vec<T> sums = {};
  int64_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) sums += Load(a + i) * Load(b + i);
  T total = Prefix<Sum>(sums)[kLanes<T> - 1];
  for (; i < count; ++i) total += a[i] * b[i];
  return total;
}

// exp(x) for x <= 0 or NaN, to about two ulps. Results below the normal range are 0, as in XLA.
INLINE Vec<float> ExpOfNegative(Vec<float> x) {
  using M = Vec<int32_t>;
  constexpr float kRound = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  Vec<float> shifted = x * 0x1.715476p0f + kRound, n = shifted - kRound;
  Vec<float> r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;
  // A minimax fit of exp(r) - 1, in halves that do not wait for each other.
  const Vec<float> square = r * r, high = r * 0.008312525f + 0.041890115f, low = r * 0.16667114f + 0.4999923f;
  const Vec<float> p = (high * square + low) * square + r;
  auto power = Vec<float>((Vec<uint32_t>(shifted) << 23) + 0x3f800000u);
  return Vec<float>(M(p * power + power) & ~M(x < -87.3f));
}
INLINE Vec<double> ExpOfNegative(Vec<double> x) {
  using M = Vec<int64_t>;
  constexpr double kRound = 0x1.8p52;
  const Vec<double> shifted = x * 0x1.71547652b82fep0 + kRound, n = shifted - kRound;
  const Vec<double> r = x - n * 0x1.62e42feep-1 - n * 0x1.a39ef35793c76p-33, square = r * r;
  // Taylor's series of exp(r) - 1 up to the 13th power, with the even and the odd powers apart.
  Vec<double> even = Splat(1. / 479001600), odd = Splat(1. / 6227020800);
  UNROLL for (const double factorial : {3628800., 40320., 720., 24., 2.}) even = even * square + 1 / factorial;
  UNROLL for (const double factorial : {39916800., 362880., 5040., 120., 6.}) odd = odd * square + 1 / factorial;
  const Vec<double> p = (odd * r + even) * square + r;
  const auto power = Vec<double>((Vec<uint64_t>(shifted) << 52) + (uint64_t{1023} << 52));
  return Vec<double>(M(p * power + power) & ~M(x < -708.39));
}

INLINE float Exp(float x) { return __builtin_expf(x); }
INLINE double Exp(double x) { return __builtin_exp(x); }
INLINE float Log(float x) { return __builtin_logf(x); }
INLINE double Log(double x) { return __builtin_log(x); }

}  // namespace
}  // namespace jragged
