// Categorical draws: the position of the greatest logit plus Gumbel noise, which is made a block at a time.
#pragma once

#include "positions.h"

namespace jragged {
namespace {

using Words = Vec<uint32_t>;
constexpr int kChains = 4;  // Vectors that are hashed side by side, since each step waits for the one before.

// Threefry-2x32, as in threefry.py.
template <int kBlock = 0>
INLINE void Threefry(const uint32_t* schedule, Words* a, Words* b) {
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  UNROLL for (int k = 0; k < kChains; ++k) a[k] += schedule[kBlock % 3], b[k] += schedule[(kBlock + 1) % 3] + kBlock;
  if constexpr (kBlock < 5) {
    UNROLL for (int step = 0; step < 4 * kChains; ++step) {
      const int k = step % kChains, distance = kRotations[kBlock % 2 * 4 + step / kChains];
      a[k] += b[k];
      b[k] = (b[k] << distance | b[k] >> (32 - distance)) ^ a[k];
    }
    Threefry<kBlock + 1>(schedule, a, b);
  }
}

// log(x) for a positive, normal x. It takes Cephes' polynomial in the order that XLA does, to round alike.
INLINE Vec<float> Log(Vec<float> x) {
  using M = Vec<int32_t>;
  constexpr int32_t kRootOfHalf = 0x3f3504f3;
  const M exponent = (M(x) - kRootOfHalf) >> 23;
  const Vec<float> e = __builtin_convertvector(exponent, Vec<float>), t = Vec<float>(M(x) - (exponent << 23)) - 1.f;
  const Vec<float> square = t * t, cube = square * t;
  const Vec<float> high = (t * 7.0376836292e-2f - 1.1514610310e-1f) * t + 1.1676998740e-1f;
  const Vec<float> middle = (t * -1.2420140846e-1f + 1.4249322787e-1f) * t - 1.6668057665e-1f;
  const Vec<float> low = (t * 2.0000714765e-1f - 2.4999993993e-1f) * t + 3.3333331174e-1f;
  const Vec<float> small = ((high * cube + middle) * cube + low) * cube + e * -2.12194440e-4f;
  return t - 0.5f * square + small + e * 0.693359375f;
}

// With s = f / (2 + f), the logarithm of 1 + f is 2 atanh(s). AVX2 cannot shift or convert a signed int64.
INLINE Vec<double> Log(Vec<double> x) {
  using M = Vec<uint64_t>;
  constexpr uint64_t kRootOfHalf = 0x3fe6a09e667f3bcd, kOne = 0x3ff0000000000000, kWhole = 0x4330000000000000;
  const M biased = (M(x) + (kOne - kRootOfHalf)) >> 52;
  const Vec<double> e = Vec<double>(biased | kWhole) - (0x1p52 + 1023);
  const Vec<double> f = Vec<double>(M(x) + kOne - (biased << 52)) - 1;
  const Vec<double> s = f / (f + 2), square = s * s, fourth = square * square;
  Vec<double> even = Splat(2. / 19), odd = Splat(2. / 21);
  UNROLL for (int k = 15; k > 0; k -= 4) even = even * fourth + 2. / k, odd = odd * fourth + 2. / (k + 2);
  return e * 0.6931471805599453 + (s * (even * square + odd * fourth - f) + f);
}

// Floats from 1 to 2, whose digits are those of `as_uniform` in draws.py.
INLINE void StoreDigits(float* to, Words high, Words low) { Store(to, (high ^ low) >> 9 | 0x3f800000); }

template <int kHalf>
struct Interleaved {  // The lower or the upper half of a and b in turn.
  static constexpr int From(int i, int lanes) { return (kHalf * lanes + i) / 2 + i % 2 * lanes; }
};
INLINE void StoreDigits(double* to, Words high, Words low) {
  Words first = high << 20 | low >> 12, second = high >> 12 | 0x3ff00000;
  Exchange<Interleaved<0>, Interleaved<1>>(first, second);
  Store(to, first), Store(to + kLanes<double>, second);
}

// Reads runs of logits with their noise added.
template <class T>
class NoisyReader {
 public:
  NoisyReader(const Array& logits, const Array& key)
      : array_(logits), logits_(logits), width_(logits.width), key_(Elements<uint32_t>(key)) {}

  template <class F>
  void With(int64_t begin, int64_t end, F f) {
    constexpr int L = kLanes<uint32_t>;
    const int64_t count = (end - begin) * width_;
    T* noise = noise_.Reserve(count + kChains * L);
    Lookahead ahead(array_, begin);
    // An element's counters are its place in its item, and its slot.
    const uint32_t width = width_, schedule[] = {key_[0], key_[1], key_[0] ^ key_[1] ^ 0x1BD11BDA};
    Words within = Iota<uint32_t>() % width, slot = Iota<uint32_t>() / width + uint32_t(begin);
    for (int64_t i = 0; i < count; i += kChains * L) {
      Words a[kChains], b[kChains];
      UNROLL for (int k = 0; k < kChains; ++k) {
        a[k] = within, b[k] = slot;
        within += L % width;
        const auto carry = Words(Vec<int32_t>(within) >= int32_t(width));
        within -= carry & width, slot += L / width - carry;
      }
      ahead.Advance(kChains * L);
      Threefry(schedule, a, b);
      UNROLL for (int k = 0; k < kChains; ++k) StoreDigits(noise + i + k * L, a[k], b[k]);
    }
    const Vec<T> tiny = Splat(std::numeric_limits<T>::min());
    Each(count, noise, [=](int64_t i) { return -Log(Most(Load(noise + i) - 1, tiny)); });
    logits_.With(begin, end, [=](const auto* v) {
      Each(count, noise, [=](int64_t i) { return Load(v + i) - Log(Load(noise + i)); });
    });
    f(noise);
  }

 private:
  const Array& array_;
  Reader<T> logits_;
  int64_t width_;
  const uint32_t* key_;
  Buffer<T> noise_;
};

void Draw(const Call& call) {
  WithFloat(call.in[0].type, [&](auto zero) {
    using T = decltype(zero);
    FindRows<Max, T>(call, [&] { return NoisyReader<T>(call.in[0], call.in[2]); });
  });
}

}  // namespace
}  // namespace jragged
