// Kernels that choose items: by a mask, and in pairs.
#pragma once

#include "copy.h"

namespace jragged {
namespace {

// A mask as bits, and how many are set before each word of them.
class PackedMask {
 public:
  struct Entry {
    uint64_t bits;
    int64_t before;
  };

  PackedMask(const Call& call, const Array& mask) : entries_(mask.rows / 64 + 1) {
    Entry* const entries = entries_;
    const int64_t whole = mask.rows / 64;
    ParallelRanges(call, whole, kTaskElements / 16, [entries, flags = mask.data](int64_t begin, int64_t end) {
      for (int64_t w = begin; w < end; ++w)
        __builtin_prefetch(flags + 64 * w + 2048), entries[w].bits = Pack(flags + 64 * w);
    });
    char last[64] = {};
    std::memcpy(last, mask.data + 64 * whole, mask.rows % 64);
    entries[whole].bits = Pack(last);
    for (int64_t w = 0, total = 0; w <= whole; ++w)
      entries[w].before = total, total += __builtin_popcountll(entries[w].bits);
  }

  const Entry* entries() const { return entries_; }
  // How many flags are set before a slot, which is at most the mask's length.
  static INLINE int64_t Rank(const Entry* entries, uint64_t slot) {
    return entries[slot / 64].before + __builtin_popcountll(entries[slot / 64].bits & ((uint64_t{1} << slot % 64) - 1));
  }
  int64_t Rank(uint64_t slot) const { return Rank(entries_, slot); }

 private:
  static INLINE uint64_t Pack(const char* flags) {
    uint64_t word = 0;
#ifdef __SSE2__
    UNROLL for (int i = 0; i < 64; i += 16) {
      word |= uint64_t(_mm_movemask_epi8(_mm_slli_epi16(_mm_loadu_si128((const __m128i*)(flags + i)), 7))) << i;
    }
#else
    UNROLL for (int i = 0; i < 64; i += 8) {
      uint64_t eight;
      std::memcpy(&eight, flags + i, 8);
      word |= (eight & 0x0101010101010101) * 0x0102040810204080 >> 56 << i;
    }
#endif
    return word;
  }

  Buffer<Entry> entries_;
};

void Any(const Call& call) { *call.out[0].data = std::memchr(call.in[0].data, 1, call.in[0].rows) != nullptr; }

void Ranks(const Call& call) {
  const PackedMask mask(call, call.in[0]);
  ParallelRanges(call, call.in[1].rows, kTaskElements, [&](int64_t begin, int64_t end) {
    const uint32_t *slots = Elements<uint32_t>(call.in[1]), size = call.in[0].rows;
    int32_t* __restrict out = Elements<int32_t>(call.out[0]);
    const auto* entries = mask.entries();
    _Pragma("GCC unroll 4") for (int64_t i = begin; i < end; ++i) out[i] =
        PackedMask::Rank(entries, Least(slots[i], size));
  });
}

// Whether Rearrange takes items of this size, which WithItemSize gave.
template <class Size>
constexpr bool kRearranges = false;

// Writes the items at eight positions below 8, given as bytes. It reads eight items.
template <int64_t kSize>
void Rearrange(char* to, const char* from, const uint8_t* positions, std::integral_constant<int64_t, kSize>);

#ifdef __AVX2__
template <int64_t kSize>
constexpr bool kRearranges<std::integral_constant<int64_t, kSize>> = kSize <= 4;

template <int64_t kSize>
INLINE void Rearrange(char* to, const char* from, const uint8_t* positions, std::integral_constant<int64_t, kSize>) {
  const __m128i bytes = _mm_loadl_epi64((const __m128i*)positions);
  if constexpr (kSize == 4) {
    Store(to, _mm256_permutevar8x32_epi32(_mm256_loadu_si256((const __m256i*)from), _mm256_cvtepu8_epi32(bytes)));
  } else if constexpr (kSize == 2) {
    const auto halves = Vec<uint16_t, 8>(_mm_cvtepu8_epi16(bytes)) * 0x0202 + 0x0100;
    Store(to, _mm_shuffle_epi8(_mm_loadu_si128((const __m128i*)from), __m128i(halves)));
  } else {
    _mm_storel_epi64((__m128i*)to, _mm_shuffle_epi8(_mm_loadl_epi64((const __m128i*)from), bytes));
  }
}
#endif

constexpr struct Positions {
  uint8_t set_bits[256][8];  // For each mask of eight bits.
  uint8_t pairs[9][2][32];   // For each length up to 8, the first and the second members.
  constexpr Positions() : set_bits(), pairs() {
    for (int mask = 0; mask < 256; ++mask) {
      for (int bit = 0, n = 0; bit < 8; ++bit) {
        if (mask >> bit & 1) set_bits[mask][n++] = bit;
      }
    }
    for (int length = 0; length <= 8; ++length) {
      for (int i = 0, n = 0; i < length; ++i) {
        for (int j = i + 1; j < length; ++j, ++n) pairs[length][0][n] = i, pairs[length][1][n] = j;
      }
    }
  }
} kPositions;

// Moves the flagged items from `i`, a multiple of 64, to `end`.
template <class Size>
void CompressPart(const Array values, const PackedMask::Entry* entries, int64_t i, int64_t end, const Target::View out,
                  Size bytes) {
  int64_t at = entries[i / 64].before;
  for (const char* from = values.data + i * bytes; i < end; i += 64, from += 64 * bytes) {
    uint64_t bits = entries[i / 64].bits;
    if constexpr (kRearranges<Size>) {
      if (i + 64 <= end && at + __builtin_popcountll(bits) <= out.limit) {
        UNROLL for (int k = 0; k < 64 * bytes; k += kLine) __builtin_prefetch(from + k + 2048);
        UNROLL for (int k = 0; k < 64; k += 8, bits >>= 8) {
          Rearrange(out.data + at * bytes, from + k * bytes, kPositions.set_bits[bits & 255], bytes);
          at += __builtin_popcount(bits & 255);
        }
        continue;
      }
    }
    for (; bits; bits &= bits - 1, ++at) {
      const int64_t j = __builtin_ctzll(bits);
      if (bytes > 8 && at < out.limit && i + j + out.margin < values.rows) {
        // The item to prefetch is the sixth flagged one from here.
        uint64_t later = bits >> j | (i + 64 < values.rows ? entries[i / 64 + 1].bits << 1 << (63 - j) : 0);
        UNROLL for (int k = 0; k < 6; ++k) later &= later - 1;
        out.Copy(at, from + j * bytes, 1, from + (j + __builtin_ctzll(later | uint64_t{1} << 63)) * bytes);
      } else {
        std::memcpy(out.data + at * bytes, from + j * bytes, bytes);
      }
    }
  }
}

void Compress(const Call& call) {
  const Array &values = call.in[0], &out = call.out[0];
  const PackedMask mask(call, call.in[1]);
  const int64_t block = DivideUp(8192 / values.width + 1, 64) * 64;
  ParallelRanges(call, values.rows, 16 * block, [&](int64_t first, int64_t last) {
    Target target(out);
    for (int64_t i = first, end; i < last; i = end, target.Close()) {
      end = Least(i + block, last);
      const Target::View view = target.Open(mask.Rank(i), mask.Rank(end), mask.Rank(last));
      WithItemSize(view.bytes, [&](auto bytes) { CompressPart(values, mask.entries(), i, end, view, bytes); });
    }
  });
  Zero(call, out, mask.Rank(values.rows), out.rows);
}

// The first and the second members of every pair of items in a row. The operands are the values, their offsets and the
// results' offsets. A piece of a long row looks for the pair that it starts with.
template <class Size>
void PairBlock(const Call& call, const Block block, Size bytes) {
  const Array values = call.in[0];
  const int32_t* offsets = Elements<int32_t>(call.in[1]) + block.row;
  RequireOrdered(offsets, block.rows, values.rows);
  char *const firsts = call.out[0].data, *const seconds = call.out[1].data;
  for (int64_t r = 0; r < block.rows; ++r) {
    const int64_t length = offsets[r + 1] - offsets[r], stop = block.offsets[r + 1];
    const char* row = values.data + offsets[r] * bytes;
    int64_t at = block.offsets[r];
    if constexpr (kRearranges<Size>) {
      if (__builtin_expect(length <= 8 && offsets[r] + int64_t{8} <= values.rows && at + 32 <= block.item_limit, 1)) {
        UNROLL for (int k = 0; k < 32; k += 8) {
          if (k == 16 && __builtin_expect(length <= 6, 1)) break;
          Rearrange(firsts + (at + k) * bytes, row, kPositions.pairs[length][0] + k, bytes);
          Rearrange(seconds + (at + k) * bytes, row, kPositions.pairs[length][1] + k, bytes);
        }
        continue;
      }
    }
    for (int64_t i = 0, skip = block.position; i < length && at < stop; ++i) {
      const int64_t j = i + 1 + skip, count = Clamp(length - j, 0, stop - at);
      skip = Most<int64_t>(j - length, 0);
      if constexpr (kRearranges<Size>) {
        if (offsets[r] + length + 8 <= values.rows && at + count + 8 <= block.item_limit) {
          for (int64_t k = 0; k < count; k += 8) {
            Rearrange(firsts + (at + k) * bytes, row + i * bytes, kPositions.set_bits[0], bytes);
            std::memcpy(seconds + (at + k) * bytes, row + (j + k) * bytes, 8 * bytes);
          }
          at += count;
          continue;
        }
      }
      for (int64_t k = 0; k < count; ++k, ++at) {
        std::memcpy(firsts + at * bytes, row + i * bytes, bytes);
        std::memcpy(seconds + at * bytes, row + (j + k) * bytes, bytes);
      }
    }
  }
}

void Pairs(const Call& call) {
  auto body = [&](Task& task) {
    WithItemSize(ItemBytes(call.in[0]), [&](auto bytes) {
      for (Block block; task.Next(block);) PairBlock(call, block, bytes);
    });
  };
  Rows rows(call, call.in[2], call.out[0]);
  rows.ForShort(body);
  rows.ForPieces(body);
  for (int i = 0; i < 2; ++i) rows.ZeroSpares(call.out[i]);
}

// Its transpose: each item gets what its pairs have for it. The operands are those two arrays and the two offsets.
template <class T>
void PairSumsOf(const Call& call) {
  const Array& out = call.out[0];
  const int64_t width = out.width;
  Rows rows(call, call.in[3], call.in[0]);
  Zero(call, out, 0, out.rows);
  rows.ForWhole([&](Task& task) {
    for (Block block; task.Next(block);) {
      const int32_t* offsets = Elements<int32_t>(call.in[2]) + block.row;
      RequireOrdered(offsets, block.rows, out.rows);
      for (int64_t r = 0; r < block.rows; ++r) {
        for (int64_t i = offsets[r], at = block.offsets[r]; i + 1 < offsets[r + 1]; ++i) {
          const int64_t count = Least(offsets[r + 1] - i - 1, block.offsets[r + 1] - at);
          const T *firsts = Elements<T>(call.in[0]) + at * width,
                      *seconds = Elements<T>(call.in[1]) + at * width;
          T* const own = Elements<T>(out) + i * width;
          for (int64_t k = 0; k < count * width; ++k) own[width + k] += seconds[k];
          for (int64_t c = 0; c < width; ++c) {
            T sums[2] = {};
            int64_t k = 0;
            for (; k + 1 < count; k += 2) sums[0] += firsts[k * width + c], sums[1] += firsts[(k + 1) * width + c];
            own[c] += sums[0] + sums[1] + (k < count ? firsts[k * width + c] : 0);
          }
          at += count;
        }
      }
    }
  });
}

void PairSums(const Call& call) {
  WithFloat(call.in[0].type, [&](auto zero) { PairSumsOf<decltype(zero)>(call); });
}

}  // namespace
}  // namespace jragged
