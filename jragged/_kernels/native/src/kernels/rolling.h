// The standard deviation of the window that ends at each item, by the method of `_ops/along/rolling.py`, in doubles.
//
// A row is cut into blocks as long as a window, so a window is the end of one block and the start of the next. Each of
// the two parts is centered on a number of its own, and nothing is ever subtracted from a sum.
#pragma once

#include "../rows.h"

namespace jragged {
namespace {

// The numbers in one part of a window. The first to be added is their center, and a NaN is left out.
struct Moments {
  double count = 0, center = 0, sum = 0, squares = 0;

  INLINE void Add(double x) {
    if (x != x) return;
    if (count == 0) center = x;
    count += 1, sum += x - center, squares += (x - center) * (x - center);
  }
};

// The sum of the squared deviations of both parts from their common mean.
INLINE double SquaredDeviations(const Moments& a, const Moments& b) {
  const double mean_a = a.sum / Most(a.count, 1.), mean_b = b.sum / Most(b.count, 1.);
  double total = (a.squares - a.sum * mean_a) + (b.squares - b.sum * mean_b);
  if (a.count > 0 && b.count > 0) {
    const double apart = (a.center - b.center) + (mean_a - mean_b);
    total += a.count * b.count / (a.count + b.count) * apart * apart;
  }
  return total < 0 ? 0 : total;
}

// The operands are the values, their offsets, and the result for a window with too few numbers.
template <class T>
void RollingStdOf(const Call& call) {
  const int64_t width = call.in[0].width, size = Most<int64_t>(Integer(call, "size"), 1);
  const double ddof = Integer(call, "ddof"), least = Most<double>(Integer(call, "least"), ddof + 1);
  const T fill = *Elements<T>(call.in[2]);
  // `ends[i]` has the items of the block before that come after its i-th.
  auto column = [=](const T* in, int64_t length, Moments* ends, T* out) {
    for (int64_t first = 0; first < length; first += size) {
      const int64_t count = Least(size, length - first);
      Moments end, start;
      for (int64_t i = size - 1; first && i >= 0; --i) ends[i] = end, end.Add(in[(first - size + i) * width]);
      for (int64_t i = 0; i < count; ++i) {
        start.Add(in[(first + i) * width]);
        const Moments before = first ? ends[i] : Moments();
        const double numbers = start.count + before.count;
        const double variance = SquaredDeviations(start, before) / Most(numbers - ddof, 1.);
        out[(first + i) * width] = numbers >= least ? T(__builtin_sqrt(variance)) : fill;
      }
    }
  };
  Rows rows(call, call.in[1], call.in[0]);
  rows.ForWhole([&](Task& task) {
    Buffer<Moments> scratch;
    for (Block block; task.Next(block);) {
      Moments* const ends = scratch.Reserve(Least(size, block.items()));
      for (const int32_t* row = block.offsets; row < block.offsets + block.rows; ++row) {
        for (int64_t at = row[0] * width, end = at + width; at < end; ++at) {
          column(Elements<T>(call.in[0]) + at, row[1] - row[0], ends, Elements<T>(call.out[0]) + at);
        }
      }
    }
  });
  rows.ZeroSpares(call.out[0]);
}

void RollingStd(const Call& call) {
  WithFloat(call.in[0].type, [&](auto zero) { RollingStdOf<decltype(zero)>(call); });
}

}  // namespace
}  // namespace jragged
