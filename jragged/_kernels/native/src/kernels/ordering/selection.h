// Finds the items of one rank in a long row without sorting it, for `sort_at`.
//
// A sample of the row gives two bounds that lie close around the rank. One pass counts the keys below them and collects
// those between, and the rank is then found among those few. Whenever that fails, the row is sorted after all.
#pragma once

#include <algorithm>

#include "keys.h"

namespace jragged {
namespace {

constexpr int64_t kSelectFrom = 16384;  // A shorter row is sorted as quickly.

template <class B>
bool SelectInRow(const B* row, int64_t length, int64_t rank, const Keys<B> keys, B* out) {
  // The margin is four times the greatest standard deviation of the rank's place in the sample.
  constexpr int64_t kSample = 1024, kMargin = 64;
  B sample[kSample];
  for (int64_t i = 0; i < kSample; ++i) sample[i] = keys.Encode(row[i * length / kSample]);
  std::sort(sample, sample + kSample);
  const int64_t place = rank * kSample / length, next = Least(rank + 1, length - 1);
  const B low = place < kMargin ? kLowest<B> : sample[place - kMargin];
  const B high = place + kMargin >= kSample ? kHighest<B> : sample[place + kMargin];

  Buffer<B> collected(length + 1);
  B* const between = collected;
  int64_t count = 0, below = 0, i = 0;
  Vec<B> greatest = Splat(kLowest<B>);
  for (; i + kLanes<B> <= length; i += kLanes<B>) {
    const Vec<B> v = keys.Encode(Load(row + i));
    B lanes[kLanes<B>];
    Store(lanes, v), greatest = Most(greatest, v), below += __builtin_popcountll(LaneBits(v < low));
    const uint64_t inside = LaneBits((v >= low) & (v <= high));
    UNROLL for (int k = 0; k < kLanes<B>; ++k) between[count] = lanes[k], count += inside >> k & 1;
  }
  B last = Across<Max>(greatest)[0];
  for (; i < length; ++i) {
    const B key = between[count] = keys.Encode(row[i]);
    count += key >= low && key <= high, below += key < low, last = Most(last, key);
  }
  if (rank < below || next >= below + count) return false;

  std::nth_element(between, between + (rank - below), between + count);
  const B own = between[rank - below], following = *std::min_element(between + (next - below), between + count);
  // Which of several zeros has a rank depends on their order in the row.
  if (keys.is_float && (keys.IsZero(own) || keys.IsZero(following) || keys.IsZero(last))) return false;
  std::memset(out, 0, length * sizeof(B));
  out[length - 1] = keys.Decode(last), out[next] = keys.Decode(following), out[rank] = keys.Decode(own);
  return true;
}

// Does a block of `sort_at`, whose third operand is the ranks, if it is one long row. Returns whether it has.
template <class B>
bool Selected(const Call& call, const Block& block) {
  const Array& values = call.in[0];
  const bool is_plain = values.width == 1 && SizeOf(values.type) == sizeof(B);
  if (call.operands < 3 || !is_plain || block.rows > 1 || block.items() < kSelectFrom) return false;
  const int64_t rank = Clamp(Elements<int32_t>(call.in[2])[block.row], 0, block.items() - 1);
  return SelectInRow(Elements<B>(values) + block.begin(), block.items(), rank, Keys<B>(values.type, false, false),
                     Elements<B>(call.out[0]) + block.begin());
}

}  // namespace
}  // namespace jragged
