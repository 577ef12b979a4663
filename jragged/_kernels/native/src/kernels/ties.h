// The derivative of a running maximum or minimum that shares among ties as JAX's does: `scan_as_a_tree` in Python.
#pragma once

#include "../rows.h"

namespace jragged {
namespace {

// Calls meet(earlier, later) for each step of the tree over `count` items.
template <class F>
INLINE void Tree(int64_t count, F meet) {
  int64_t width = 1;
  for (; width < count; width *= 2) {
    for (int64_t i = 2 * width - 1; i < count; i += 2 * width) meet(i - width, i);
  }
  while (width /= 2) {
    for (int64_t i = 3 * width - 1; i < count; i += 2 * width) meet(i - width, i);
  }
}

template <class T>
class Ties {
 public:
  Ties(const Call& call)
      : sign_(Is(Text(call, "op"), "max") ? 1 : -1), back_(Integer(call, "transposed")), stride_(call.in[0].width) {}

  // One column of one row. Without a tie or a NaN, each result has one source.
  void Run(const T* tangents, const T* values, int64_t count, T* out) {
    T* const leads = leads_.Reserve(count + 1);  // 1 where an item takes the lead, and else 0.
    const int64_t stride = stride_;
    const T sign = sign_;
    T best = leads[0] = sign * values[0];
    for (int64_t i = 1; i < count; ++i) leads[i] = best, best = Most(sign * values[i * stride], best);
    int32_t ties = best != best;
    for (int64_t i = 1; i < count; ++i) {
      const T x = sign * values[i * stride];
      ties |= !(x < leads[i]) & !(x > leads[i]), leads[i] = x > leads[i] ? 1 : 0;
    }
    if (ties) return ByTree(tangents, values, count, out);
    leads[0] = leads[count] = 1;
    T held = 0;
    for (int64_t i = 0; i < count && !back_; ++i)
      out[i * stride] = held = held * (1 - leads[i]) + tangents[i * stride] * leads[i];
    for (int64_t i = count - 1; i >= 0 && back_; --i) {
      held = held * (1 - leads[i + 1]) + tangents[i * stride];
      out[i * stride] = held * leads[i];
    }
  }

 private:
  struct Step {
    int32_t earlier, later;
    T of_earlier, of_later;
  };

  OUTLINE void ByTree(const T* tangents, const T* values, int64_t count, T* out) {
    T* const best = best_.Reserve(count);
    Step *const steps = steps_.Reserve(2 * count), *end = steps;
    for (int64_t i = 0; i < count; ++i) best[i] = sign_ * values[i * stride_], out[i * stride_] = tangents[i * stride_];
    Tree(count, [&](int64_t a, int64_t b) {
      const T x = best[a], y = best[b], half = T(x == y) / 2;
      *end++ = {int32_t(a), int32_t(b), T(x > y) + half, T(y > x) + half};
      best[b] = x != x ? x : Most(x, y);
    });
    for (const Step* step = steps; step < end && !back_; ++step) {
      T& later = out[step->later * stride_];
      later = out[step->earlier * stride_] * step->of_earlier + later * step->of_later;
    }
    while (back_ && end-- > steps) {
      T& later = out[end->later * stride_];
      out[end->earlier * stride_] += later * end->of_earlier, later *= end->of_later;
    }
  }

  const T sign_;
  const bool back_;
  const int64_t stride_;
  Buffer<T> leads_, best_;
  Buffer<Step> steps_;
};

// The operands are the tangents or the cotangents, the values, and the offsets.
template <class T>
void TieJvpOf(const Call& call) {
  const T *tangents = Elements<T>(call.in[0]), *values = Elements<T>(call.in[1]);
  const int64_t width = call.in[0].width;
  Rows rows(call, call.in[2], call.in[0]);
  rows.ForWhole([&](Task& task) {
    Ties<T> ties(call);
    for (Block block; task.Next(block);) {
      for (const int32_t* row = block.offsets; row < block.offsets + block.rows; ++row) {
        for (int64_t at = row[0] * width, end = at + width; at < end && row[1] > row[0]; ++at)
          ties.Run(tangents + at, values + at, row[1] - row[0], Elements<T>(call.out[0]) + at);
      }
    }
  });
  rows.ZeroSpares(call.out[0]);
}

void TieJvp(const Call& call) { call.in[0].type == Type::kF64 ? TieJvpOf<double>(call) : TieJvpOf<float>(call); }

}  // namespace
}  // namespace jragged
