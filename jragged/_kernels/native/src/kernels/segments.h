// Reductions, scans and arithmetic with rows. Short rows take all their passes within one block; long rows take them
// piece by piece.
#pragma once

#include "../loops.h"

namespace jragged {
namespace {

template <class T>
using Wide = std::conditional_t<std::is_floating_point_v<T>, double, int64_t>;

bool Is(const char* name, const char* other) { return !std::strcmp(name, other); }

template <class F>
INLINE void WithOp(const char* op, F&& f) {
  return Is(op, "sum") ? f(Sum{}) : Is(op, "prod") ? f(Product{}) : Is(op, "max") ? f(Max{}) : f(Min{});
}

// Folds the task's blocks into `out`, by slot. `centers` is read by row, or with `by_slot` by slot.
template <class Op, class Map, class T>
OUTLINE void FoldTask(Task& task, const Array& values, const Array* centers, bool by_slot, const Array& out) {
  Reader<T> in(values), center(centers ? *centers : values);
  Writer<T> writer(out);
  for (Block block; task.Next(block);) {
    const int64_t first = by_slot ? block.slot : block.row;
    auto fold = [&](const auto* v) {
      Fold<Op, Map, T>(block, values.width, v, Map::kCentered ? center.Read(first, first + block.rows) : nullptr,
                       writer.Open(block.slot, block.slot + block.rows, block.slot_limit));
    };
    if constexpr (std::is_same_v<Map, Same> && !std::is_same_v<Op, Product>) {
      in.With(block.begin(), block.end(), fold);
    } else {
      fold(in.Read(block.begin(), block.end()));
    }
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
  // Only -0.0 leaves every float as it is when added.
  constexpr T kStart = std::is_same_v<Op, Sum> ? -T{0} : Op::template kIdentity<T>;
  Buffer<Wide<T>> total(rows.pieces() ? 2 * width : 0);
  for (int64_t i = 0, first = 0; i < rows.pieces(); ++i) {
    Wide<T>* before = total + width;
    if (rows.StartsRow(i)) first = i;
    for (int64_t c = 0; c < width; ++c) {
      before[c] = i == first ? kStart : total[c];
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

[[maybe_unused]] void Reduce(const Call& call) {
  const Array &values = call.in[0], &offsets = call.in[1];
  const char* const name = Text(call, "op");
  if (Is(name, "count")) {
    return WithCompute(values.type, false,
                       [&](auto zero) { ReduceRows<Sum, IsNonzero, decltype(zero)>(call, values, nullptr, offsets); });
  }
  const bool ordered = Is(name, "max") || Is(name, "min");
  WithOp(name, [&](auto op) {
    WithCompute(call.out[0].type, ordered,
                [&](auto zero) { ReduceRows<decltype(op), Same, decltype(zero)>(call, values, nullptr, offsets); });
  });
  if (ordered) MendIdentities(offsets, call.out[0], Is(name, "max"));
}

[[maybe_unused]] void Centered(const Call& call) {
  WithFloat(call.in[1].type, [&](auto zero) {
    using T = decltype(zero);
    if (Is(Text(call, "op"), "exp")) return ReduceRows<Sum, ExpGap, T>(call, call.in[0], &call.in[1], call.in[2]);
    ReduceRows<Sum, SquaredGap, T>(call, call.in[0], &call.in[1], call.in[2]);
  });
}

// Calls body(block, its values, where its results go, scratch for its elements, scratch for its rows) on each block.
template <class T, class F>
void Transform(Task& task, const Array& values, const Array& out, F body) {
  Reader<T> in(values);
  Writer<T> writer(out);
  Buffer<T> elements, items;
  for (Block block; task.Next(block);) {
    T* const to = writer.Open(block.begin(), block.end(), block.item_limit);
    T* const for_elements = elements.Reserve(block.items() * values.width + 1);
    T* const for_rows = items.Reserve(block.rows * values.width);
    in.With(block.begin(), block.end(), [&](const auto* v) { body(block, v, to, for_elements, for_rows); });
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
                 [&](const Block& block, const auto* v, T* to, T*, T*) { Scan<Op>(block, width, v, to); });
  });
  auto carries = FoldPieces<Op, Same, T>(rows, values);
  CombinePieces<Op>(
      rows, carries, [&](int64_t i, Wide<T>* before) { WriteAs(before, carries.array, i * width, width); },
      [](auto...) {});
  rows.ForPieces([&](Task& task) {
    Transform<T>(task, values, out, [&](const Block& block, const auto* v, T* to, T* own, T*) {
      Scan<Op>(block, width, v, own);
      const T* carry = carries[block.slot];
      if (width == 1)
        return Each(block.items(), to, [=](int64_t i) { return Op::Apply(Splat(*carry), Load(own + i)); });
      for (const T* end = own + block.items() * width; own < end; own += width, to += width) {
        Each(width, to, [=](int64_t c) { return Op::Apply(Load(carry + c), Load(own + c)); });
      }
    });
  });
  rows.ZeroSpares(out);
}

[[maybe_unused]] void ScanKernel(const Call& call) {
  const char* const name = Text(call, "op");
  WithOp(name, [&](auto op) {
    WithCompute(call.in[0].type, name[0] == 'm', [&](auto zero) { ScanRows<decltype(op), decltype(zero)>(call); });
  });
}

// Each element added to, less, times or over its row's item. The op starts with "r" if that item comes first. A fourth
// operand has an item for each row too, which is subtracted before multiplying or dividing.
template <class T>
void WithRowOf(const Call& call) {
  const Array &values = call.in[0], &out = call.out[0];
  const char* const name = Text(call, "op");
  const bool is_reversed = name[0] == 'r';
  const char op = name[is_reversed];
  auto body = [&](Task& task) {
    Reader<T> items(call.in[1]);
    Transform<T>(task, values, out, [&](const Block& block, const auto* v, T* to, T*, T*) {
      auto spread = [&](auto f) { Spread(block, values.width, to, f, items.Read(block.row, block.row + block.rows)); };
      auto load = [=](int64_t i) LAMBDA { return __builtin_prefetch(v + i + 1024), Load(v + i); };
      // Signs of 1 and -1 change no digit.
      const T own = op == 's' && is_reversed ? -1 : 1, other = op == 's' && !is_reversed ? -1 : 1;
      if (op == 'm') return spread([=](int64_t i, auto item) LAMBDA { return load(i) * item; });
      if (op != 'd') return spread([=](int64_t i, auto item) LAMBDA { return load(i) * own + item * other; });
      spread([=](int64_t i, auto item) LAMBDA { return is_reversed ? item / load(i) : load(i) / item; });
    });
  };
  Rows rows(call, call.in[2], values);
  rows.ForShort(body);
  rows.ForPieces(body);
  rows.ZeroSpares(out);
}

[[maybe_unused]] void WithRow(const Call& call) {
  WithFloat(call.in[0].type, [&](auto zero) { WithRowOf<decltype(zero)>(call); });
}

}  // namespace
}  // namespace jragged
