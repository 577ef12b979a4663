// Writing past the cache. An ordinary store first reads its cache line from memory, which is wasted on a result that is
// too large to stay in the cache.
#pragma once

#include "vector.h"

namespace jragged {
namespace {

constexpr int64_t kLine = 64;

INLINE bool IsWorthStreaming([[maybe_unused]] int64_t bytes) {
#ifdef __AVX2__
  return bytes >= (12 << 20);
#else
  return false;
#endif
}

// `to` starts a cache line.
INLINE void StreamLine(char* to, const char* from) {
#ifdef __AVX2__
  UNROLL for (int k = 0; k < 2; ++k)
      _mm256_stream_si256((__m256i*)to + k, _mm256_loadu_si256((const __m256i*)from + k));
#else
  std::memcpy(to, from, kLine);
#endif
}

// Other threads may not see streamed lines before this.
INLINE void FinishStreaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

// Copies, or with a null `from` zeros.
OUTLINE void Stream(char* to, const char* from, int64_t size) {
  static constexpr char kZeros[kLine] = {};
  const int64_t head = Least<int64_t>(-reinterpret_cast<uintptr_t>(to) % kLine, size), step = from != nullptr;
  int64_t i = head;
  from = from ? from : kZeros;
  std::memcpy(to, from, head);
  for (; i + kLine <= size; i += kLine) StreamLine(to + i, from + i * step);
  std::memcpy(to + i, from + i * step, size - i);
}

}  // namespace
}  // namespace jragged
