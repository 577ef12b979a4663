// Where queries would go in sorted rows. NaN counts as the largest value.
#pragma once

#include "rows.h"

namespace jragged {
namespace {

// Takes a vector of queries at a time, so it reads and writes into the slack.
template <bool kRight, class T>
INLINE void SearchRow(const T* row, int32_t length, const T* queries, int64_t count, int32_t* out) {
  constexpr int L = kLanes<T>;
  auto precedes = [](Vec<T> x, Vec<T> query) LAMBDA {
    return kRight ? (x <= query) | (query != query) : (x < query) | ((query != query) & (x == x));
  };
  for (int64_t i = 0; i < count; i += L) {
    const Vec<T> query = Load(queries + i);
    Vec<int32_t> found = {};
    int32_t left = length;
    for (; left > 32 || (length > 32 && left > 1); left -= left / 2) {
      Vec<T> middle;
      UNROLL for (int k = 0; k < L; ++k) middle[k] = row[found[k] + left / 2 - 1];
      found += precedes(middle, query) & (left / 2);
    }
    if (length > 32) {
      Vec<T> last;
      UNROLL for (int k = 0; k < L; ++k) last[k] = row[found[k]];
      found -= precedes(last, query);
    } else {
      for (int32_t j = 0; j < length; ++j) found -= precedes(Splat(row[j]), query);
    }
    Store(out + i, found);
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
  if (IsFloat(call.in[0].type)) return is_right ? SearchRows<true, float>(call) : SearchRows<false, float>(call);
  is_right ? SearchRows<true, int32_t>(call) : SearchRows<false, int32_t>(call);
}

}  // namespace
}  // namespace jragged
