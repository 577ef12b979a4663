// Kernels that make offsets.
#pragma once

#include "../rows.h"

namespace jragged {
namespace {

// Writes the offsets of lengths(begin, end), which points at those lengths, perhaps in place at out + begin + 1. If
// their sum overflows, all offsets but the first are the largest int32.
template <class Lengths>
void OffsetsOf(const Call& call, const Array& result, Lengths lengths) {
  constexpr int L = kLanes<int32_t>;
  constexpr int64_t kPart = kTaskElements / 2;
  int32_t* out = Elements<int32_t>(result);
  const int64_t count = result.rows - 1, parts = DivideUp(count, kPart);
  Buffer<const int32_t*> found(parts);
  Buffer<int64_t> before(parts + 1);
  ParallelRanges(call, count, kPart, [&](int64_t begin, int64_t end) {
    const int32_t* own = found[begin / kPart] = lengths(begin, end);
    uint32_t low = 0, high = 0;  // In halves, which cannot overflow.
    for (int64_t i = 0; i < end - begin; ++i) low += own[i] & 0xffff, high += uint32_t(own[i]) >> 16;
    before[begin / kPart + 1] = (int64_t{high} << 16) + low;
  });
  before[0] = out[0] = 0;
  for (int64_t i = 0; i < parts; ++i) before[i + 1] += before[i];
  ParallelRanges(call, count, kPart, [&, out](int64_t i, int64_t end) {
    const int32_t* own = found[i / kPart];
    Vec<int32_t> carry = Splat(int32_t(before[i / kPart]));
    for (; before[parts] > kHighest<int32_t> && i < end; ++i) out[i + 1] = kHighest<int32_t>;
    for (; i + L <= end; i += L, own += L) {
      const Vec<int32_t> running = Prefix<Sum>(Load(own));
      Store(out + i + 1, carry + running);
      carry += Shuffle<LastLane>(running);
    }
    for (int32_t total = carry[0]; i < end; ++i) out[i + 1] = total += *own++;
  });
}

void PrefixKernel(const Call& call) {
  OffsetsOf(call, call.out[0], [&](int64_t begin, int64_t) { return Elements<int32_t>(call.in[0]) + begin; });
}

// Where each chosen row starts, and the offsets of those rows end to end. One out of range is empty and starts at 0.
void ChooseRows(const Call& call) {
  OffsetsOf(call, call.out[1], [&](int64_t begin, int64_t end) {
    const int32_t* offsets = Elements<int32_t>(call.in[0]);
    const uint32_t *index = Elements<uint32_t>(call.in[1]), rows = call.in[0].rows - 1;
    int32_t *starts = Elements<int32_t>(call.out[0]), *lengths = Elements<int32_t>(call.out[1]) + 1;
    for (int64_t i = begin; i < end; ++i) {
      Fetch(offsets + index[Least(i + 64, end - 1)]);
      const int32_t start = index[i] < rows ? offsets[index[i]] : 0, stop = index[i] < rows ? offsets[index[i] + 1] : 0;
      starts[i] = start, lengths[i] = stop - start;
    }
    return lengths + begin;
  });
}

// The length of the longest row.
void Longest(const Call& call) {
  const int32_t* offsets = Elements<int32_t>(call.in[0]);
  const int64_t rows = call.in[0].rows - 1;
  Vec<int32_t> lanes = {};
  int64_t r = 0;
  for (; r + kLanes<int32_t> <= rows; r += kLanes<int32_t>)
    lanes = Most(lanes, Load(offsets + r + 1) - Load(offsets + r));
  int32_t longest = Across<Max>(lanes)[0];
  for (; r < rows; ++r) longest = Most(longest, offsets[r + 1] - offsets[r]);
  *Elements<int32_t>(call.out[0]) = longest;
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

// Refuses offsets that do not start at 0, or that end outside the capacity.
void RequireEnds(const Call& call) {
  const int32_t* offsets = Elements<int32_t>(call.in[0]);
  const int64_t end = offsets[call.in[0].rows - 1];
  if (offsets[0] != 0 || end < 0 || end > Integer(call, "capacity")) throw Garbage{};
  std::memset(call.out[0].data, 0, call.out[0].rows * sizeof(int32_t));
}

// Refuses those too, and offsets that fall anywhere.
void RequireRows(const Call& call) {
  RequireEnds(call);
  ParallelRanges(call, call.in[0].rows - 1, 4 * kTaskElements, [&](int64_t begin, int64_t end) {
    constexpr int L = kLanes<int32_t>;
    const int32_t* offsets = Elements<int32_t>(call.in[0]);
    Vec<int32_t> falls = {};
    for (; begin + 4 * L <= end; begin += 4 * L) {
      UNROLL for (int k = 0; k < 4 * L; k += L) falls |= Load(offsets + begin + k + 1) < Load(offsets + begin + k);
    }
    if (LaneBits(falls)) throw Garbage();
    RequireOrdered(offsets + begin, end - begin, INT32_MAX);
  });
}

}  // namespace
}  // namespace jragged
