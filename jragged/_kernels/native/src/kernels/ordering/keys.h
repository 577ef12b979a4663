// Integers that are in the order that jnp gives to values.
#pragma once

#include "../../rows.h"

namespace jragged {
namespace {

// Maps the bits of values to signed keys and back. NaN is the greatest.
//
// XLA's comparisons on a CPU take -0 and the subnormals for 0, so all of these zeros tie in jnp. Stable keys make
// them equal. The others keep them apart, so that they can be decoded.
template <class B>
struct Keys {
  static constexpr B kLeastNormal = B{1} << (sizeof(B) == 4 ? 23 : 52);

  Keys(Type type, bool descending, bool stable)
      : is_float(IsFloat(type)),
        stable(stable),
        flip((descending ? ~B{0} : 0) ^ (type == Type::kU32 || type == Type::kU64 ? kLowest<B> : 0)) {}

  template <class V>
  INLINE V Mirror(V bits) const {
    return is_float ? bits ^ (bits >> (8 * sizeof(B) - 1) & kHighest<B>) : bits;
  }
  template <class V>
  INLINE V Encode(V bits) const {
    if (is_float) {
      const B infinity = BitCast<B>(kHighest<std::conditional_t<sizeof(B) == 4, float, double>>);
      const V size = bits & kHighest<B>;
      bits = size > infinity ? V{} + (infinity | infinity >> 1) : bits;
      if (stable) bits = size < kLeastNormal ? V{} : bits;
    }
    return Mirror(bits) ^ flip;
  }
  template <class V>
  INLINE V Decode(V key) const {
    return Mirror(key ^ flip);
  }
  static INLINE bool IsZero(B key) { return (key >= -kLeastNormal) & (key < kLeastNormal); }

  bool is_float, stable;
  B flip;
};

}  // namespace
}  // namespace jragged
