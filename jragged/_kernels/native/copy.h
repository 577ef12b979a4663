// Kernels that move items without looking at them, and the index arithmetic that serves them.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "loops.h"

namespace jragged {
namespace {

// The same bytes as integers: 32 bits wide if they divide so, or one for each item if that is 64 bits.
Array AsIntegers(Array array) {
  const int64_t bytes = ItemBytes(array), size = bytes == 8 ? 8 : bytes % 4 == 0 ? 4 : bytes % 2 == 0 ? 2 : 1;
  array.type = size == 8 ? Type::kI64 : size == 4 ? Type::kI32 : size == 2 ? Type::kU16 : Type::kU8;
  array.width = bytes / size;
  return array;
}

template <class T>
void ExpandRows(const Call& call, const Array& items, const Array& out) {
  auto body = [&](Task& task) {
    Reader<T> in(items);
    Writer<T> writer(out);
    for (Block block; task.Next(block);) {
      Spread(block, out.width, in.Read(block.row, block.row + block.rows),
             writer.Open(block.begin(), block.end(), block.item_limit), [](int64_t, auto item) { return item; });
      writer.Close();
    }
  };
  Rows rows(call, call.in[1], out);
  rows.ForShort(body);
  rows.ForPieces(body);
  rows.ZeroSpares(out);
}

void Expand(const Call& call) {
  const Array items = AsIntegers(call.in[0]), out = AsIntegers(call.out[0]);
  out.type == Type::kI64 ? ExpandRows<int64_t>(call, items, out) : ExpandRows<int32_t>(call, items, out);
}

// Calls f with the item's size in bytes, as a constant if it is one of the usual.
template <class F>
INLINE void WithItemSize(int64_t bytes, F&& f) {
  switch (bytes) {
    case 1:
      return f(std::integral_constant<int64_t, 1>());
    case 2:
      return f(std::integral_constant<int64_t, 2>());
    case 4:
      return f(std::integral_constant<int64_t, 4>());
    case 8:
      return f(std::integral_constant<int64_t, 8>());
    default:
      return f(bytes);
  }
}

// How many items of each range come from the pool. Null means all.
INLINE const int32_t* Counts(const Call& call, int64_t first) {
  return call.in[1].rows == call.in[0].rows ? Elements<int32_t>(call.in[1]) + first : nullptr;
}

INLINE bool IsInside(int64_t start, int64_t count, int64_t step, int64_t size) {
  return uint64_t(start) < uint64_t(size) && uint64_t(start + (count - 1) * step) < uint64_t(size);
}

// One range with no shortcuts: `span` items at `to`, of which the first `count` come from the pool and the rest are
// zeros.
__attribute__((noinline)) void CopyRange(const Call& call, int64_t start, int64_t skip, int64_t count, int64_t span,
                                         int64_t bytes, char* to) {
  const Array* source = call.in + 3;
  for (; source + 1 < call.in + call.operands && start >= source->rows; ++source) start -= source->rows;
  const int64_t step = call.step;
  start += skip * step;
  count = Clamp(count - skip, 0, span);
  if (!IsInside(start, count, step, source->rows)) {
    count = 0;
  } else if (step == 1) {
    std::memcpy(to, source->data + start * bytes, count * bytes);
  } else {
    WithItemSize(bytes, [to, count, step, from = source->data + start * bytes](auto size) {
      for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * size, from + i * step * size, size);
    });
  }
  if (count < span) std::memset(to + count * bytes, 0, (span - count) * bytes);
}

// Short forward ranges from the first two sources are copied as a fixed number of bytes, with no branch on the count.
template <class Size>
void CopyBlock(const Call& call, const Block block, Size bytes) {
  constexpr int64_t kShort = 64;
  const int32_t *starts = Elements<int32_t>(call.in[0]) + block.row, *counts = Counts(call, block.row);
  const Array first = call.in[3], second = call.in[Least(4, call.operands - 1)];
  const uint64_t few = kShort / bytes, margin = DivideUp(kShort, bytes);
  const bool is_quick = call.step == 1 && block.position == 0 && (block.item_limit - block.end()) * bytes >= 2 * kShort;
  const uint64_t first_end = is_quick ? Most<int64_t>(first.rows - margin, 0) : 0;
  const uint64_t second_end = is_quick && call.operands > 4 ? Most<int64_t>(second.rows - margin, 0) : 0;
  const int64_t ahead = Least<int64_t>(16, call.in[0].rows - block.row - block.rows);
  char* const out = call.out[0].data;
  for (int64_t r = 0; r < block.rows; ++r) {
    const uint64_t start = starts[r], span = block.offsets[r + 1] - block.offsets[r], count = counts ? counts[r] : span;
    char* const to = out + block.offsets[r] * bytes;
    const uintptr_t next = uintptr_t(first.data) + starts[r + ahead] * bytes;
    __builtin_prefetch(reinterpret_cast<char*>(next));
    __builtin_prefetch(reinterpret_cast<char*>(next + kShort - 1));
    if (__builtin_expect(count <= span && span <= few && (start < first_end || start - first.rows < second_end), 1)) {
      std::memcpy(to, start < first_end ? first.data + start * bytes : second.data + (start - first.rows) * bytes,
                  kShort);
      if (count < span) std::memset(to + count * bytes, 0, kShort);
    } else {
      CopyRange(call, starts[r], block.position, counts ? counts[r] : kHighest<int32_t>, span, bytes, to);
    }
  }
}

void Ranges(const Call& call) {
  auto body = [&](Task& task) {
    WithItemSize(ItemBytes(call.out[0]), [&](auto bytes) {
      for (Block block; task.Next(block);) CopyBlock(call, block, bytes);
    });
  };
  Rows rows(call, call.in[2], call.out[0]);
  rows.ForShort(body);
  rows.ForPieces(body);
  rows.ZeroSpares(call.out[0]);
}

// Each thread owns a part of the result and goes through all the ranges in order, so sums are the same in every run.
template <class T>
void AddRangesOf(const Call& call) {
  const Array &values = call.in[3], &out = call.out[0];
  const int32_t *starts = Elements<int32_t>(call.in[0]), *counts = Counts(call, 0);
  const int32_t* offsets = Elements<int32_t>(call.in[2]);
  auto count_of = [=](int64_t r) { return Least(counts ? counts[r] : kHighest<int32_t>, offsets[r + 1] - offsets[r]); };
  const int64_t ranges = call.in[0].rows, width = out.width, step = call.step;
  RequireOrdered(offsets, ranges, values.rows);
  const int64_t parts = Clamp(values.rows * width / kTaskElements, 1, Most(call.threads, 1));
  ParallelRanges(call, out.rows, DivideUp(out.rows, parts), [&](int64_t low, int64_t high) {
    T* const base = Elements<T>(out);
    std::memset(base + low * width, 0, (high - low) * width * sizeof(T));
    auto add = [&](int64_t to, int64_t from, int64_t items) {
      T* target = base + to * width;
      const T* source = Elements<T>(values) + from * width;
      int64_t left = items * width;
      for (; left > kLanes<T>; left -= kLanes<T>, target += kLanes<T>, source += kLanes<T>) {
        Store(target, Load(target) + Load(source));
      }
      if (base + high * width - target >= kLanes<T> &&
          Elements<T>(values) + values.rows * width - source >= kLanes<T>) {
        return Store(target, Load(target) + First(left, Load(source), 0));
      }
      for (int64_t i = 0; i < left; ++i) target[i] += source[i];
    };
    int32_t mine[kBlockRows];
    for (int64_t first = 0; first < ranges; first += kBlockRows) {
      // Choosing without a branch first, and fetching ahead, matters when the ranges are shuffled.
      int64_t found = 0;
      for (int64_t r = first; r < Least(first + kBlockRows, ranges); ++r) {
        mine[found] = int32_t(r);
        found += (count_of(r) > 0) & ((step != 1) | ((starts[r] < high) & (int64_t{starts[r]} + count_of(r) > low)));
      }
      for (int64_t i = 0; i < found; ++i) {
        const int64_t r = mine[i], start = starts[r], count = count_of(r);
        __builtin_prefetch(base + Clamp(starts[mine[Least(i + 12, found - 1)]], low, high) * width, 1);
        if (step == 1) {
          const int64_t a = Most(start, low), b = Least(start + count, high);
          if (a < b) add(a, offsets[r] + a - start, b - a);
          continue;
        }
        for (int64_t p = 0, to = start; p < count; ++p, to += step) {
          if (to >= low && to < high) add(to, offsets[r] + p, 1);
        }
      }
    }
  });
}

void AddRanges(const Call& call) {
  call.out[0].type == Type::kF64 ? AddRangesOf<double>(call) : AddRangesOf<float>(call);
}

#ifdef __AVX2__
// For each mask of eight bits, the numbers of its set bits, a byte each.
constexpr struct SetBits {
  uint64_t of[256];
  constexpr SetBits() : of() {
    for (int mask = 0; mask < 256; ++mask) {
      for (int bit = 7; bit >= 0; --bit) of[mask] = mask >> bit & 1 ? of[mask] << 8 | bit : of[mask];
    }
  }
} kSetBits;
#endif

// Compresses four-byte items eight at a time, while a whole vector still fits before `limit`.
INLINE void CompressEights([[maybe_unused]] const char* from, [[maybe_unused]] const uint8_t* mask,
                           [[maybe_unused]] int64_t& i, [[maybe_unused]] int64_t stop, [[maybe_unused]] char*& to,
                           [[maybe_unused]] const char* limit) {
#ifdef __AVX2__
  for (uint64_t flags; i + 8 <= stop && limit - to >= 32; i += 8) {
    std::memcpy(&flags, mask + i, 8);
    const unsigned bits = (flags & 0x0101010101010101) * 0x0102040810204080 >> 56;
    const __m256i items = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + 4 * i));
    Store(to, _mm256_permutevar8x32_epi32(items, _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kSetBits.of[bits]))));
    to += 4 * __builtin_popcount(bits);
  }
#endif
}

void Compress(const Call& call) {
  const Array &values = call.in[0], &out = call.out[0];
  const uint8_t* mask = Elements<uint8_t>(call.in[1]);
  const int64_t size = Most<int64_t>(1, 2 * kTaskElements / values.width), parts = DivideUp(values.rows, size);
  Buffer<int64_t> kept(parts + 1);
  ParallelRanges(call, values.rows, size, [&](int64_t begin, int64_t end) {
    int32_t count = 0;
    for (int64_t i = begin; i < end; ++i) count += mask[i] & 1;
    kept[begin / size + 1] = count;
  });
  kept[0] = 0;
  for (int64_t i = 0; i < parts; ++i) kept[i + 1] += kept[i];
  ParallelRanges(call, values.rows, size, [&](int64_t begin, int64_t end) {
    WithItemSize(ItemBytes(values), [&, mask](auto bytes) {
      const char* from = values.data;
      char* to = out.data + kept[begin / size] * bytes;
      int64_t stop = end;
      while (stop > begin && !(mask[stop - 1] & 1)) --stop;
      if (bytes == 4) CompressEights(from, mask, begin, stop, to, out.data + kept[begin / size + 1] * 4);
      // Small items are all copied, and the unwanted overwritten: a random mask would defeat a branch.
      _Pragma("GCC unroll 4") for (int64_t i = begin; i < stop; ++i) {
        const int64_t wanted = mask[i] & 1;
        if (bytes <= 8 || wanted) std::memcpy(to, from + i * bytes, bytes);
        to += wanted * bytes;
      }
    });
  });
  Zero(call, out, kept[parts], out.rows);
}

void PrefixKernel(const Call& call) {
  constexpr int L = kLanes<int32_t>;
  const int32_t* lengths = Elements<int32_t>(call.in[0]);
  int32_t* out = Elements<int32_t>(call.out[0]);
  const int64_t count = call.in[0].rows;
  Vec<int32_t> carry = {}, signs = {};
  int64_t i = 0;
  for (; i + L <= count; i += L) {
    const Vec<int32_t> running = Prefix<Sum>(Load(lengths + i));
    Store(out + i + 1, carry + running);
    signs |= carry + running;
    carry += Shuffle<LastLane>(running);
  }
  int32_t sign = out[0] = 0;
  for (; i < count; ++i) sign |= out[i + 1] = out[i] + lengths[i];
  for (int lane = 0; lane < L; ++lane) sign |= signs[lane];
  for (i = 0; sign < 0 && i < count; ++i) out[i + 1] = kHighest<int32_t>;
}

// A counting sort.
void Group(const Call& call) {
  const uint32_t* ids = Elements<uint32_t>(call.in[0]);
  int32_t *order = Elements<int32_t>(call.out[0]), *offsets = Elements<int32_t>(call.out[1]);
  const int32_t count = call.in[0].rows;
  const uint32_t rows = call.out[1].rows - 1;
  std::memset(offsets, 0, (rows + size_t{1}) * sizeof(int32_t));
  for (int32_t i = 0; i < count; ++i) ++offsets[Least(ids[i], rows)];
  for (uint32_t r = 0; r < rows; ++r) offsets[r + 1] += offsets[r];
  for (int32_t i = count - 1; i >= 0; --i) order[--offsets[Least(ids[i], rows)]] = i;
}

}  // namespace
}  // namespace jragged
