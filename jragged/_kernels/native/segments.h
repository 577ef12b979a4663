// Reductions, scans and softmax. Short rows take all their passes within one block; long rows take them piece by piece.
#pragma once

#include "loops.h"

namespace jragged {
namespace {

template <class T>
using Wide = std::conditional_t<std::is_floating_point_v<T>, double, int64_t>;

bool Is(const char* name, const char* other) { return !std::strcmp(name, other); }

template <class F>
INLINE void WithOp(const char* op, F&& f) {
  return Is(op, "sum") ? f(Sum{}) : Is(op, "prod") ? f(Product{}) : Is(op, "max") ? f(Max{}) : f(Min{});
}
template <class F>
INLINE void WithFloat(Type type, F&& f) {
  return type == Type::kF64 ? f(double{}) : f(float{});
}

// Folds the task's blocks into `out`, by slot. `centers` is read by row, or with `by_slot` by slot.
template <class Op, class Map, class T>
void FoldTask(Task& task, const Array& values, const Array* centers, bool by_slot, const Array& out) {
  Reader<T> in(values), center(centers ? *centers : values);
  Writer<T> writer(out);
  for (Block block; task.Next(block);) {
    const int64_t first = by_slot ? block.slot : block.row;
    Fold<Op, Map, T>(block, values.width, in.Read(block.begin(), block.end()),
                     Map::kCentered ? center.Read(first, first + block.rows) : nullptr,
                     writer.Open(block.slot, block.slot + block.rows, block.slot_limit));
    writer.Close();
  }
}

// One item for each piece of the long rows.
template <class T>
struct PerPiece {
  PerPiece(const Rows& rows, int64_t width)
      : data(rows.pieces() * width), array(ArrayOver<T>(data, rows.pieces(), width)) {}
  T* operator[](int64_t piece) const { return data + piece * array.width; }
  Buffer<T> data;
  Array array;
};

template <class Op, class Map, class T>
PerPiece<T> FoldPieces(Rows& rows, const Array& values, const Array* centers = nullptr, bool by_slot = true) {
  PerPiece<T> parts(rows, values.width);
  rows.ForPieces([&](Task& task) { FoldTask<Op, Map, T>(task, values, centers, by_slot, parts.array); });
  return parts;
}

// Combines the parts of each long row in order and in 64 bits, calling seen(piece, the total before it) on the way and
// done(first piece, last piece, total) at the row's end.
template <class Op, class T, class Seen, class Done>
void CombinePieces(const Rows& rows, const PerPiece<T>& parts, Seen seen, Done done) {
  const int64_t width = parts.array.width;
  Buffer<Wide<T>> total(rows.pieces() ? 2 * width : 0);
  for (int64_t i = 0, first = 0; i < rows.pieces(); ++i) {
    Wide<T>* before = total + width;
    if (rows.StartsRow(i)) first = i;
    for (int64_t c = 0; c < width; ++c) {
      before[c] = i == first ? Op::template kIdentity<T> : total[c];
      total[c] = Op::Apply(before[c], Wide<T>(parts[i][c]));
    }
    seen(i, before);
    if (rows.EndsRow(i)) done(first, i, static_cast<Wide<T>*>(total));
  }
}

// Replaces each part by its row's total.
template <class Op, class T>
PerPiece<T> Totals(const Rows& rows, PerPiece<T> parts) {
  const int64_t width = parts.array.width;
  CombinePieces<Op>(
      rows, parts, [](auto...) {},
      [&](int64_t first, int64_t last, Wide<T>* total) {
        for (int64_t i = first; i <= last; ++i) WriteAs(total, parts.array, i * width, width);
      });
  return parts;
}

template <class Op, class Map, class T>
void ReduceRows(const Call& call, const Array& values, const Array* centers, const Array& offsets) {
  const Array& out = call.out[0];
  Rows rows(call, offsets, values);
  rows.ForShort([&](Task& task) { FoldTask<Op, Map, T>(task, values, centers, false, out); });
  CombinePieces<Op>(
      rows, FoldPieces<Op, Map, T>(rows, values, centers, false), [](auto...) {},
      [&](int64_t first, int64_t, Wide<T>* total) {
        WriteAs(total, out, rows.piece(first).row * out.width, out.width);
      });
}

// Empty rows got the identity of the type computed in, which a narrower integer does not hold.
void MendIdentities(const Array& offsets, const Array& out, bool is_max) {
  const int bits = out.type == Type::kBool ? 1 : 8 * SizeOf(out.type);
  if (IsFloat(out.type) || bits == 64 || out.type == Type::kI32) return;
  const bool is_signed = out.type == Type::kI8 || out.type == Type::kI16;
  const int64_t low = is_signed ? -(int64_t{1} << (bits - 1)) : 0;
  Buffer<int64_t> item(out.width);
  for (int64_t c = 0; c < out.width; ++c) item[c] = is_max ? low : low + (int64_t{1} << bits) - 1;
  const int32_t* o = Elements<int32_t>(offsets);
  for (int64_t r = 0; r < out.rows; ++r) {
    if (o[r] == o[r + 1]) WriteAs<int64_t>(item, out, r * out.width, out.width);
  }
}

void Reduce(const Call& call) {
  const Array &values = call.in[0], &offsets = call.in[1];
  if (Is(call.op, "count")) {
    return WithCompute(values.type, false,
                       [&](auto zero) { ReduceRows<Sum, IsNonzero, decltype(zero)>(call, values, nullptr, offsets); });
  }
  const bool ordered = Is(call.op, "max") || Is(call.op, "min");
  WithOp(call.op, [&](auto op) {
    WithCompute(call.out[0].type, ordered,
                [&](auto zero) { ReduceRows<decltype(op), Same, decltype(zero)>(call, values, nullptr, offsets); });
  });
  if (ordered) MendIdentities(offsets, call.out[0], Is(call.op, "max"));
}

void Centered(const Call& call) {
  WithFloat(call.in[1].type, [&](auto zero) {
    using T = decltype(zero);
    if (Is(call.op, "exp")) return ReduceRows<Sum, ExpGap, T>(call, call.in[0], &call.in[1], call.in[2]);
    ReduceRows<Sum, SquaredGap, T>(call, call.in[0], &call.in[1], call.in[2]);
  });
}

template <class Op, class T>
void ArgReduceRows(const Call& call) {
  constexpr T kNone = MinOfNumbers::kIdentity<T>;
  const Array& values = call.in[0];
  const int64_t width = values.width;
  int32_t* out = Elements<int32_t>(call.out[0]);
  Rows rows(call, call.in[1], values);
  rows.ForShort([&](Task& task) {
    Reader<T> in(values);
    Buffer<T> extremes, found;
    for (Block block; task.Next(block);) {
      const int64_t count = block.rows * width;
      const T* v = in.Read(block.begin(), block.end());
      Fold<Op, Same, T>(block, width, v, nullptr, extremes.Reserve(count));
      Fold<MinOfNumbers, PositionIfEqual, T>(block, width, v, extremes, found.Reserve(count));
      const T* __restrict from = found;
      int32_t* __restrict to = out + block.row * width;
      for (int64_t i = 0; i < count; ++i) to[i] = int32_t(from[i]) | -int32_t(from[i] == kNone);
    }
  });
  auto extremes = Totals<Op>(rows, FoldPieces<Op, Same, T>(rows, values));
  auto found = FoldPieces<MinOfNumbers, PositionIfEqual, T>(rows, values, &extremes.array);
  for (int64_t i = rows.pieces() - 1; i >= 0; --i) {
    for (int64_t c = 0; c < width; ++c) {
      if (found[i][c] != kNone) out[rows.piece(i).row * width + c] = rows.piece(i).position + int32_t(found[i][c]);
    }
  }
}

void ArgReduce(const Call& call) {
  WithCompute(call.in[0].type, true, [&](auto zero) {
    Is(call.op, "max") ? ArgReduceRows<Max, decltype(zero)>(call) : ArgReduceRows<Min, decltype(zero)>(call);
  });
}

// Calls body(block, its values, where its results go, scratch for its elements, scratch for its rows) on each block.
template <class T, class F>
void Transform(Task& task, const Array& values, const Array& out, F body) {
  Reader<T> in(values);
  Writer<T> writer(out);
  Buffer<T> elements, items;
  for (Block block; task.Next(block);) {
    body(block, in.Read(block.begin(), block.end()), writer.Open(block.begin(), block.end(), block.item_limit),
         elements.Reserve(block.items() * values.width + 1), items.Reserve(block.rows * values.width));
    writer.Close();
  }
}

template <class Op, class T>
void ScanRows(const Call& call) {
  const Array &values = call.in[0], &out = call.out[0];
  const int64_t width = values.width;
  Rows rows(call, call.in[1], values);
  rows.ForShort([&](Task& task) {
    Transform<T>(task, values, out,
                 [&](const Block& block, const T* v, T* to, T*, T*) { Scan<Op>(block, width, v, to); });
  });
  auto carries = FoldPieces<Op, Same, T>(rows, values);
  CombinePieces<Op>(
      rows, carries, [&](int64_t i, Wide<T>* before) { WriteAs(before, carries.array, i * width, width); },
      [](auto...) {});
  rows.ForPieces([&](Task& task) {
    Transform<T>(task, values, out, [&](const Block& block, const T* v, T* to, T* own, T*) {
      Scan<Op>(block, width, v, own);
      Spread(block, width, carries[block.slot], to,
             [=](int64_t i, auto carry) { return Op::Apply(carry, Load(own + i)); });
    });
  });
  rows.ZeroSpares(out);
}

void ScanKernel(const Call& call) {
  WithOp(call.op, [&](auto op) {
    WithCompute(call.in[0].type, call.op[0] == 'm', [&](auto zero) { ScanRows<decltype(op), decltype(zero)>(call); });
  });
}

// A maximum that may lose a NaN, for softmax, where the NaN reaches the total anyway.
struct Peak : Max {
  template <class V>
  static INLINE V Apply(V a, V b) {
    return Most(a, b);
  }
};

template <class T>
void SoftmaxRows(const Call& call) {
  const Array &values = call.in[0], &out = call.out[0];
  const int64_t width = values.width;
  // A piece brings its row's peak and total. A block of whole rows finds its own.
  auto normalise = [&](const Block& block, const T* v, T* to, T* gaps, T* own, const T* peak, const T* total) {
    const int64_t count = block.rows * width;
    if (!peak) Fold<Peak, Same, T>(block, width, v, nullptr, own);
    T* exps = call.log ? to : gaps;
    if (!call.log && block.items() * width >= 8 * kLanes<T> * block.rows) {
      Spread(block, width, peak ? peak : own, exps,
             [=](int64_t i, auto top) { return ExpOfNegative(Load(v + i) - top); });
    } else {
      // Short rows would leave most lanes of the exponential idle, so it gets a pass of its own.
      Spread(block, width, peak ? peak : own, gaps, [=](int64_t i, auto top) { return Load(v + i) - top; });
      Each(block.items() * width, exps, [=](int64_t i) { return ExpOfNegative(Load(gaps + i)); });
    }
    if (total)
      std::memcpy(own, total, count * sizeof(T));
    else
      Fold<Sum, Same, T>(block, width, exps, nullptr, own);
    if (call.log) {
      for (int64_t i = 0; i < count; ++i) own[i] = sizeof(T) == 4 ? __builtin_logf(own[i]) : __builtin_log(own[i]);
      Spread(block, width, own, to, [=](int64_t i, auto center) { return Load(gaps + i) - center; });
    } else {
      Each(count, own, [=](int64_t i) { return T(1) / Load(own + i); });
      Spread(block, width, own, to, [=](int64_t i, auto center) { return Load(gaps + i) * center; });
    }
  };
  Rows rows(call, call.in[1], values);
  rows.ForShort([&](Task& task) {
    Transform<T>(task, values, out, [&](const Block& block, auto... xs) { normalise(block, xs..., nullptr, nullptr); });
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
void SoftmaxSlopeRows(const Call& call) {
  const Array &tangent = call.in[0], &out = call.out[0];
  const int64_t width = tangent.width;
  // Blocks of whole rows do both steps at once. Pieces leave their sums in `parts`, and come back for the second.
  auto run = [&](Task& task, const PerPiece<T>* parts, bool sum, bool apply) {
    Reader<T> weights(call.in[1]);
    Transform<T>(task, tangent, out, [&](const Block& block, const T* t, T* to, T* products, T* own) {
      const T* w = weights.Read(block.begin(), block.end());
      if (sum) {
        Each(block.items() * width, products, [=](int64_t i) { return Load(w + i) * Load(t + i); });
        Fold<Sum, Same, T>(block, width, products, nullptr, own);
        if (parts) std::memcpy((*parts)[block.slot], own, width * sizeof(T));
      }
      if (apply) {
        Spread(block, width, parts ? (*parts)[block.slot] : own, to,
               [=](int64_t i, auto mean) { return Load(w + i) * (Load(t + i) - mean); });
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
void SoftmaxSlope(const Call& call) {
  WithFloat(call.in[0].type, [&](auto zero) { SoftmaxSlopeRows<decltype(zero)>(call); });
}

}  // namespace
}  // namespace jragged
