// What the kernels of dense products share: whole operands as float or double, and rows in runs.
#pragma once

#include "../rows.h"

namespace jragged {
namespace {

// A whole operand or result as T. A 16-bit one is converted, which costs little beside a product.
template <class T>
class Floats {
 public:
  Floats(const Call& call, const Array& array, bool read)
      : call_(call), array_(array), size_(array.type == kTypeOf<T> ? 0 : array.rows * array.width), copy_(size_) {
    ParallelRanges(call, read ? size_ : 0, 4 * kTaskElements,
                   [&](int64_t begin, int64_t end) { ReadAs<T>(array, begin, end - begin, copy_ + begin); });
  }
  T* operator[](int64_t item) const { return (size_ ? copy_ : Elements<T>(array_)) + item * array_.width; }
  Array array() const { return ArrayOver((*this)[0], array_.rows, array_.width); }
  void WriteBack() const {
    ParallelRanges(call_, size_, 4 * kTaskElements,
                   [&](int64_t begin, int64_t end) { WriteAs<T>(copy_ + begin, array_, begin, end - begin); });
  }

 private:
  const Call& call_;
  const Array& array_;
  int64_t size_;
  Buffer<T> copy_;
};

// Calls f(row, first item, items) in parallel on runs of at most `size` items of one row.
template <class F>
void ForRuns(const Call& call, const int32_t* offsets, int64_t rows, int64_t size, F f) {
  struct Run {
    int32_t row, first;
  };
  Buffer<Run> runs(rows + offsets[rows] / size + 1);
  int64_t count = 0;
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t at = offsets[r]; at < offsets[r + 1]; at += size) runs[count++] = {int32_t(r), int32_t(at)};
  }
  ParallelRanges(call, count, 1 + count / 1024, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      f(runs[i].row, runs[i].first, Least<int64_t>(size, offsets[runs[i].row + 1] - runs[i].first));
    }
  });
}

const int32_t* OrderedOffsets(const Array& offsets, const Array& values) {
  RequireOrdered(Elements<int32_t>(offsets), offsets.rows - 1, values.rows);
  return Elements<int32_t>(offsets);
}

}  // namespace
}  // namespace jragged
