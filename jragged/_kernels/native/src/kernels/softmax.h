// Softmax and its derivative.
#pragma once

#include "segments.h"

namespace jragged {
namespace {

// The softmax of whole rows of scalars. Short rows are transposed, so that each has a lane, and take two passes: in one
// the processor would mostly wait. A longer row takes all its passes at once.
template <class T, class Stored>
void SoftmaxScalars(const Block& block, const Stored* v, T* exps, T* out) {
  constexpr int L = kLanes<T>;
  auto exponentiate = [=](int64_t first, const int32_t* starts, const Bits<T>* lengths) LAMBDA {
    Vec<T> rows[L];
    UNROLL for (int i = 0; i < L; ++i) rows[i] = Load(v + starts[i]);
    Transpose(rows);
    Vec<T> peak = Splat(kLowest<T>);
    UNROLL for (int j = 0; j < L; ++j) {
      rows[j] = Load(lengths) > j ? rows[j] : Splat(kLowest<T>);
      peak = Most(peak, rows[j]);
    }
    UNROLL for (int j = 0; j < L; ++j) Store(exps + (first + j) * L, ExpOfNegative(rows[j] - peak));
  };
  auto divide = [=](int64_t first, const int32_t* starts, const Bits<T>*) LAMBDA {
    Vec<T> rows[L], total = {};
    UNROLL for (int j = 0; j < L; ++j) total += rows[j] = Load(exps + (first + j) * L);
    UNROLL for (int j = 0; j < L; ++j) rows[j] *= T(1) / total;
    Transpose(rows);
    UNROLL for (int i = 0; i < L; ++i) Store(out + starts[i], rows[i]);
  };
  auto many = [=](int64_t, int64_t start, int64_t length) LAMBDA {
    const Stored* row = v + start;
    const Vec<T> peak = Across<Peak>(FoldRow<Peak, T>(length, [=](int64_t i) LAMBDA { return Load(row + i); }));
    auto exp = [=](int64_t i) LAMBDA {
      // Memory is busy with later rows while this pass computes.
      __builtin_prefetch(row + i + 512), __builtin_prefetch(out + start + i + 256, 1);
      const Vec<T> e = ExpOfNegative(Load(row + i) - peak);
      return Store(exps + i, e), e;
    };
    const Vec<T> scale = T(1) / Across<Sum>(FoldRow<Sum, T>(length, exp));
    MapRow(0, length, out + start, [=](int64_t i) LAMBDA { return Load(exps + i) * scale; });
  };
  ForScalarRows<T>(block, v + block.items(), exponentiate, [](auto...) {});
  ForScalarRows<T>(block, out + block.items(), divide, many);
}

// The same for items of whole vectors, with columns in the lanes.
template <class T, class Stored>
void SoftmaxColumns(const Block& block, int64_t width, const Stored* v, T* out) {
  constexpr int L = kLanes<T>;
  for (int64_t r = 0; r < block.rows; ++r) {
    const int64_t start = (block.offsets[r] - block.begin()) * width,
                  stop = (block.offsets[r + 1] - block.begin()) * width;
    ForColumns<T>(width, [&](auto vectors, int64_t c) LAMBDA {
      constexpr int count = vectors;
      auto each = [=](auto f) LAMBDA {
        for (int64_t i = start + c; i < stop; i += width) {
          UNROLL for (int k = 0; k < count; ++k) f(k, i + k * L);
        }
      };
      Vec<T> peaks[count], totals[count];
      UNROLL for (int k = 0; k < count; ++k) peaks[k] = Splat(kLowest<T>), totals[k] = Vec<T>{};
      each([&](int k, int64_t i) LAMBDA { peaks[k] = Most(peaks[k], Load(v + i)); });
      each([&](int k, int64_t i) LAMBDA {
        // The next rows arrive while this pass computes.
        if (k % 2 == 0) __builtin_prefetch(v + i + (stop - start));
        const Vec<T> e = ExpOfNegative(Load(v + i) - peaks[k]);
        Store(out + i, e), totals[k] += e;
      });
      UNROLL for (int k = 0; k < count; ++k) totals[k] = T(1) / totals[k];
      each([&](int k, int64_t i) LAMBDA { Store(out + i, Load(out + i) * totals[k]); });
    });
  }
}

template <class T>
void SoftmaxRows(const Call& call) {
  const Array &values = call.in[0], &out = call.out[0];
  const int64_t width = values.width;
  const bool is_log = Integer(call, "log");
  // A piece brings its row's peak and total. A block of whole rows finds its own.
  auto normalise = [&](const Block& block, const auto* v, T* to, T* gaps, T* own, const T* peak, const T* total) {
    const int64_t count = block.rows * width;
    if (!peak) Fold<Peak, Same, T>(block, width, v, nullptr, own);
    T* exps = is_log ? to : gaps;
    Spread(
        block, width, gaps, [=](int64_t i, auto top) { return Load(v + i) - top; }, peak ? peak : own);
    Each(block.items() * width, exps, [=](int64_t i) {
      __builtin_prefetch(to + i, 1);
      return ExpOfNegative(Load(gaps + i));
    });
    if (total)
      std::memcpy(own, total, count * sizeof(T));
    else
      Fold<Sum, Same, T>(block, width, exps, nullptr, own);
    if (is_log) {
      for (int64_t i = 0; i < count; ++i) own[i] = Log(own[i]);
      Spread(
          block, width, to, [=](int64_t i, auto center) { return Load(gaps + i) - center; }, own);
    } else {
      Each(count, own, [=](int64_t i) { return T(1) / Load(own + i); });
      Spread(
          block, width, to, [=](int64_t i, auto center) { return Load(gaps + i) * center; }, own);
    }
  };
  Rows rows(call, call.in[1], values);
  rows.ForShort([&](Task& task) {
    Buffer<T> exps;
    Transform<T>(task, values, out, [&](const Block& block, const auto* v, T* to, T* gaps, T* own) {
      if (is_log || (width > 1 && width % kLanes<T>)) return normalise(block, v, to, gaps, own, nullptr, nullptr);
      if (width > 1) return SoftmaxColumns(block, width, v, to);
      SoftmaxScalars<T>(block, v, exps.Reserve(Most(block.items(), (block.rows + kLanes<int32_t>)*kLanes<T>)), to);
    });
  });
  auto peaks = Totals<Max>(rows, FoldPieces<Max, Same, T>(rows, values));
  auto totals = Totals<Sum>(rows, FoldPieces<Sum, ExpGap, T>(rows, values, &peaks.array));
  rows.ForPieces([&](Task& task) {
    Transform<T>(task, values, out,
                 [&](const Block& b, auto... xs) { normalise(b, xs..., peaks[b.slot], totals[b.slot]); });
  });
  rows.ZeroSpares(out);
}

// weights * (tangent - the row's sum of weights * tangent).
template <class T>
void SoftmaxJvpRows(const Call& call) {
  const Array &tangent = call.in[0], &out = call.out[0];
  const int64_t width = tangent.width;
  // Blocks of whole rows do both steps at once. Pieces leave their sums in `parts`, and come back for the second.
  auto run = [&](Task& task, const PerPiece<T>* parts, bool sum, bool apply) {
    Reader<T> weights(call.in[1]);
    Transform<T>(task, tangent, out, [&](const Block& block, const auto* t, T* to, T* products, T* own) {
      const T* w = weights.Read(block.begin(), block.end());
      if (sum) {
        Each(block.items() * width, products, [=](int64_t i) { return Load(w + i) * Load(t + i); });
        Fold<Sum, Same, T>(block, width, products, nullptr, own);
        if (parts) std::memcpy((*parts)[block.slot], own, width * sizeof(T));
      }
      if (apply) {
        Spread(
            block, width, to, [=](int64_t i, auto mean) { return Load(w + i) * (Load(t + i) - mean); },
            parts ? (*parts)[block.slot] : own);
      }
    });
  };
  Rows rows(call, call.in[2], tangent);
  rows.ForShort([&](Task& task) { run(task, nullptr, true, true); });
  PerPiece<T> parts(rows, width);
  rows.ForPieces([&](Task& task) { run(task, &parts, true, false); });
  auto means = Totals<Sum>(rows, std::move(parts));
  rows.ForPieces([&](Task& task) { run(task, &means, false, true); });
  rows.ZeroSpares(out);
}

void Softmax(const Call& call) {
  WithFloat(call.in[0].type, [&](auto zero) { SoftmaxRows<decltype(zero)>(call); });
}
void SoftmaxJvp(const Call& call) {
  WithFloat(call.in[0].type, [&](auto zero) { SoftmaxJvpRows<decltype(zero)>(call); });
}

}  // namespace
}  // namespace jragged
