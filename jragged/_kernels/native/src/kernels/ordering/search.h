// Where queries would go in sorted rows. NaN counts as the largest value.
#pragma once

#include "../../rows.h"

namespace jragged {
namespace {

// Takes a vector of queries at a time, so it reads and writes into the slack.
template <bool kRight, class T>
INLINE void SearchRow(const T* row, int32_t length, const T* queries, int64_t count, int32_t* out) {
  constexpr int L = kLanes<T>;
  auto precedes = [](auto x, auto query) LAMBDA { return kRight ? x <= query : x < query; };
  for (int64_t i = 0; i < count; i += L) {
    const Vec<T> query = Load(queries + i);
    if (length <= 32) {
      Vec<Bits<T>> found = {};
      for (int32_t j = 0; j < length; ++j) found -= precedes(Splat(row[j]), query);
      Store(out + i, __builtin_convertvector(found, Vec<int32_t, L>));
    } else {
      // The lanes' searches go side by side, so that each waits for memory while the others work.
      int64_t found[L] = {};
      for (int64_t left = length, half; (half = left / 2); left -= half) {
        UNROLL for (int k = 0; k < L; ++k) found[k] +=
            half & -int64_t{precedes(row[found[k] + half - 1], queries[i + k])};
      }
      UNROLL for (int k = 0; k < L; ++k) out[i + k] = int32_t(found[k] + precedes(row[found[k]], queries[i + k]));
    }
    for (uint64_t nans = LaneBits(query != query); nans; nans &= nans - 1) {
      const int64_t numbers = FirstToCost(1, 0, length, [=](int64_t j) { return row[j] != row[j]; });
      out[i + __builtin_ctzll(nans)] = int32_t(kRight ? length : numbers);
    }
  }
}

// The operands are the sorted values, their offsets, the queries, and theirs.
template <bool kRight, class T>
void SearchRows(const Call& call) {
  const int64_t width = call.in[2].width;
  auto body = [&](Task& task) {
    Reader<T> reader(call.in[2]);
    Writer<int32_t> writer(call.out[0]);
    for (Block block; task.Next(block); writer.Close()) {
      const int32_t* offsets = Elements<int32_t>(call.in[1]) + block.row;
      RequireOrdered(offsets, block.rows, call.in[0].rows);
      const T* queries = reader.Read(block.begin(), block.end());
      int32_t* out = writer.Open(block.begin(), block.end(), block.item_limit);
      for (int64_t r = 0; r < block.rows; ++r) {
        const int64_t at = (block.offsets[r] - block.begin()) * width;
        SearchRow<kRight>(Elements<T>(call.in[0]) + offsets[r], offsets[r + 1] - offsets[r], queries + at,
                          (block.offsets[r + 1] - block.offsets[r]) * width, out + at);
      }
    }
  };
  Rows rows(call, call.in[3], call.in[2]);
  rows.ForShort(body);
  rows.ForPieces(body);
  rows.ZeroSpares(call.out[0]);
}

void Search(const Call& call) {
  const bool is_right = Is(Text(call, "side"), "right");
  WithCompute(call.in[0].type, true, [&](auto zero) {
    using T = decltype(zero);
    is_right ? SearchRows<true, T>(call) : SearchRows<false, T>(call);
  });
}

}  // namespace
}  // namespace jragged
