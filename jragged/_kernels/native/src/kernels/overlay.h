// Sums of rows that are laid over one another, aligned at their starts.
#pragma once

#include "segments.h"

namespace jragged {
namespace {

// The operands are the values, their offsets, the offsets that group those rows, and the offsets of the result.
template <class T>
void OverlaySumOf(const Call& call) {
  constexpr int64_t kRun = 256;  // Rows that are added in sequence.
  const Array &values = call.in[0], &out = call.out[0];
  const int64_t width = values.width;
  const int32_t *const offsets = Elements<int32_t>(call.in[1]), *const kept = Elements<int32_t>(call.in[3]);
  const int64_t groups = call.in[3].rows - 1;
  RequireOrdered(kept, groups, out.rows);
  Array rows = call.in[1];
  rows.rows -= 1, rows.width = width;
  Rows(call, call.in[2], rows).ForWhole([&](Task& task) {
    Buffer<Wide<T>> parts, totals;
    for (Block block; task.Next(block);) {
      RequireOrdered(offsets + block.begin(), block.items(), values.rows);
      for (int64_t g = 0; g < block.rows; ++g) {
        const int64_t first = block.offsets[g], end = block.offsets[g + 1], start = kept[block.row + g];
        const int64_t size = (kept[block.row + g + 1] - start) * width;
        Wide<T> *const part = parts.Reserve(size + 1), *const total = totals.Reserve(size + 1);
        for (int64_t i = 0; i < size; ++i) part[i] = total[i] = 0;
        for (int64_t run = first; run < end; run += kRun) {
          int64_t reached = 0;
          for (int64_t r = run, stop = Least(run + kRun, end); r < stop; ++r) {
            const T* const row = Elements<T>(values) + offsets[r] * width;
            const int64_t count = Least((offsets[r + 1] - offsets[r]) * width, size);
            for (int64_t i = 0; i < count; ++i) part[i] += row[i];
            reached = Most(reached, count);
          }
          for (int64_t i = 0; i < reached; ++i) total[i] += std::exchange(part[i], 0);
        }
        for (int64_t i = 0; i < size; ++i) Elements<T>(out)[start * width + i] = T(total[i]);
      }
    }
  });
  Zero(call, out, 0, kept[0]), Zero(call, out, kept[groups], out.rows);
}

// Sums of integers wrap alike whether they have a sign or not.
void OverlaySum(const Call& call) {
  WithCompute(call.in[0].type, false, [&](auto zero) { OverlaySumOf<decltype(zero)>(call); });
}

}  // namespace
}  // namespace jragged
