// Gathering wide items by index, and its transpose. An index out of range reads zeros, and is dropped when adding.
#pragma once

#include "../target.h"

namespace jragged {
namespace {

constexpr int64_t kIndicesAhead = 24;

void Gather(const Call& call) {
  const int64_t block = DivideUp(4096, call.out[0].width);
  ParallelRanges(call, call.out[0].rows, 16 * block, [&](int64_t first, int64_t last) {
    const Array values = call.in[0];
    const uint32_t* index = Elements<uint32_t>(call.in[1]);
    Target target(call.out[0]);
    for (int64_t i = first; i < last; target.Close()) {
      const int64_t end = Least(i + block, last);
      for (const Target::View out = target.Open(i, end, last); i < end; ++i) {
        const char* from = values.data + index[i] * out.bytes;
        char* to = out.data + i * out.bytes;
        if (index[i] + out.margin < values.rows && i < out.limit) {
          out.Copy(i, from, 1, values.data + index[Least(i + kIndicesAhead, last - 1)] * out.bytes);
        } else {
          index[i] < values.rows ? std::memcpy(to, from, out.bytes) : std::memset(to, 0, out.bytes);
        }
      }
    }
  });
}

// Each thread owns a part of the result and goes through all the updates in order, so sums are the same in every run.
template <class T>
void ScatterAddOf(const Call& call) {
  const Array &updates = call.in[0], &out = call.out[0];
  const int64_t parts = Clamp(updates.rows * out.width / kTaskElements, 1, Most(call.threads, 1));
  ParallelRanges(call, out.rows, DivideUp(out.rows, parts), [&](int64_t low, int64_t high) {
    constexpr int L = kLanes<T>;
    const uint32_t* index = Elements<uint32_t>(call.in[1]);
    const int64_t width = out.width, count = updates.rows;
    T *const totals = Elements<T>(out), *const items = Elements<T>(updates);
    std::memset(totals + low * width, 0, (high - low) * width * sizeof(T));
    int32_t mine[kBlockRows];
    for (int64_t first = 0; first < count; first += kBlockRows) {
      int64_t found = 0;
      for (int64_t i = first; i < Least(first + kBlockRows, count); ++i) {
        mine[found] = int32_t(i), found += uint64_t(index[i] - low) < uint64_t(high - low);
      }
      for (int64_t k = 0; k < found; ++k) {
        const int64_t later = mine[Least(k + kIndicesAhead, found - 1)];
        T* to = totals + index[mine[k]] * width;
        const T* from = items + mine[k] * width;
        int64_t c = 0;
        for (; c + L <= width; c += L) {
          __builtin_prefetch(totals + index[later] * width + c), __builtin_prefetch(items + later * width + c);
          Store(to + c, Load(to + c) + Load(from + c));
        }
        for (; c < width; ++c) to[c] += from[c];
      }
    }
  });
}

void ScatterAdd(const Call& call) {
  WithFloat(call.in[0].type, [&](auto zero) { ScatterAddOf<decltype(zero)>(call); });
}

}  // namespace
}  // namespace jragged
