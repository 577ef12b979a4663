// Kernels that move items without looking at them.
#pragma once

#include "../loops.h"
#include "../target.h"

namespace jragged {
namespace {

// The same bytes as integers: 32 bits wide if they divide so, or one for each item if that is 64 bits.
Array AsIntegers(Array array) {
  const int64_t bytes = ItemBytes(array), size = bytes == 8 ? 8 : bytes % 4 == 0 ? 4 : bytes % 2 == 0 ? 2 : 1;
  array.type = size == 8 ? Type::kI64 : size == 4 ? Type::kI32 : size == 2 ? Type::kU16 : Type::kU8;
  array.width = bytes / size;
  return array;
}

template <class T>
void ExpandRows(const Call& call, const Array& items, const Array& out) {
  auto body = [&](Task& task) {
    Reader<T> in(items);
    Writer<T> writer(out);
    for (Block block; task.Next(block);) {
      Spread(
          block, out.width, writer.Open(block.begin(), block.end(), block.item_limit),
          [](int64_t, auto item) { return item; }, in.Read(block.row, block.row + block.rows));
      writer.Close();
    }
  };
  Rows rows(call, call.in[1], out);
  rows.ForShort(body);
  rows.ForPieces(body);
  rows.ZeroSpares(out);
}

void Expand(const Call& call) {
  const Array items = AsIntegers(call.in[0]), out = AsIntegers(call.out[0]);
  out.type == Type::kI64 ? ExpandRows<int64_t>(call, items, out) : ExpandRows<int32_t>(call, items, out);
}

// Calls f with the item's size in bytes, as a constant if it is one of the usual.
template <class F>
INLINE void WithItemSize(int64_t bytes, F&& f) {
  switch (bytes) {
    case 1:
      return f(std::integral_constant<int64_t, 1>());
    case 2:
      return f(std::integral_constant<int64_t, 2>());
    case 4:
      return f(std::integral_constant<int64_t, 4>());
    case 8:
      return f(std::integral_constant<int64_t, 8>());
    default:
      return f(bytes);
  }
}

// How many items of each range come from the pool. Null means all.
INLINE const int32_t* Counts(const Call& call, int64_t first) {
  return call.in[1].rows == call.in[0].rows ? Elements<int32_t>(call.in[1]) + first : nullptr;
}

INLINE bool IsInside(int64_t start, int64_t count, int64_t step, int64_t size) {
  return uint64_t(start) < uint64_t(size) && uint64_t(start + (count - 1) * step) < uint64_t(size);
}

// One range with no shortcuts: `span` items at `to`, of which the first `count` come from the pool and the rest are
// zeros.
OUTLINE void CopyRange(const Call& call, int64_t step, int64_t start, int64_t skip, int64_t count, int64_t span,
                       int64_t bytes, char* to) {
  const Array* source = call.in + 3;
  for (; source + 1 < call.in + call.operands && start >= source->rows; ++source) start -= source->rows;
  start += skip * step;
  count = Clamp(count - skip, 0, span);
  if (!IsInside(start, count, step, source->rows)) {
    count = 0;
  } else if (step == 1) {
    std::memcpy(to, source->data + start * bytes, count * bytes);
  } else {
    WithItemSize(bytes, [to, count, step, from = source->data + start * bytes](auto size) {
      for (int64_t i = 0; i < count; ++i) std::memcpy(to + i * size, from + i * step * size, size);
    });
  }
  if (count < span) std::memset(to + count * bytes, 0, (span - count) * bytes);
}

// Calls f(block, view) on every block and piece of the result's rows, and zeros its spare slots.
template <class F>
void ForCopies(const Call& call, const Array& offsets, bool may_stream, F f) {
  auto body = [&](Task& task) {
    Target target(call.out[0], may_stream);
    for (Block block; task.Next(block); target.Close())
      f(block, target.Open(block.begin(), block.end(), block.item_limit));
  };
  Rows rows(call, offsets, call.out[0]);
  rows.ForShort(body);
  rows.ForPieces(body);
  rows.ZeroSpares(call.out[0]);
}

// Forward ranges from the first source are copied loosely. With `is_blank`, the result is all zeros to begin with.
template <bool kCounts>
void CopyBlock(const Call& call, const int64_t step, const Block block, const Target::View out, bool is_blank) {
  const int32_t *starts = Elements<int32_t>(call.in[0]) + block.row, *counts = Counts(call, block.row);
  const int64_t bytes = out.bytes;
  const int64_t source_end = step == 1 && block.position == 0 ? call.in[3].rows - out.margin : -1;
  // About 2 KB ahead, which is a few long ranges or many short ones.
  const int64_t ahead =
      Least(Clamp(2048 * block.rows / (block.items() * bytes + 1), 1, 64), call.in[0].rows - block.row - block.rows);
  const char* const source = call.in[3].data;
  for (int64_t r = 0; r < block.rows; ++r) {
    const int64_t start = uint32_t(starts[r]), span = block.offsets[r + 1] - block.offsets[r];
    const int64_t count = kCounts ? Clamp(counts[r], 0, span) : span;
    char* const to = out.data + block.offsets[r] * bytes;
    if (__builtin_expect(start + count > source_end || block.offsets[r + 1] > out.limit, 0)) {
      CopyRange(call, step, starts[r], block.position, kCounts ? counts[r] : kHighest<int32_t>, span, bytes, to);
      continue;
    }
    out.Copy(block.offsets[r], source + start * bytes, count, source + starts[r + ahead] * bytes);
    if (!kCounts) continue;
    if (out.in_lines) {
      Stream(to + count * bytes, nullptr, (span - count) * bytes);
      continue;
    }
    UNROLL for (int k = 0; k < kOvershoot; k += kBytes) Store(to + count * bytes + k, Vec<char>{});
    if (!is_blank && (span - count) * bytes > kOvershoot) std::memset(to + count * bytes, 0, (span - count) * bytes);
  }
}

void Ranges(const Call& call) {
  const Array& out = call.out[0];
  const int64_t step = Integer(call, "step");
  const bool is_blank = Counts(call, 0) && Blank(out.data, out.rows * ItemBytes(out));
  ForCopies(call, call.in[2], !is_blank, [&](const Block& block, const Target::View& view) {
    (Counts(call, 0) ? CopyBlock<true> : CopyBlock<false>)(call, step, block, view, is_blank);
  });
}

// Each row of the result is the same row of every source in turn. The operands are the result's offsets, and then each
// source's values and offsets.
template <int kSources>
void JoinBlock(const Call& call, const Block block, const Target::View out) {
  const int sources = kSources ? kSources : call.operands / 2;
  const int64_t bytes = out.bytes;
  Array few[2 * kSources + 1];
  UNROLL for (int i = 0; i < 2 * kSources; ++i) few[i] = call.in[i + 1];
  const Array* in = kSources ? few : call.in + 1;
  for (int64_t r = 0; r < block.rows; ++r) {
    // A piece of a long row takes its own part of each source's row.
    const int64_t low = block.offsets[r], high = block.offsets[r + 1];
    int64_t at = low - block.position;
    _Pragma("GCC unroll 2") for (int s = 0; s < sources; ++s) {
      const Array& values = in[2 * s];
      const int32_t* own = Elements<int32_t>(in[2 * s + 1]) + block.row + r;
      const int64_t start = uint32_t(own[0]), count = uint32_t(own[1] - own[0]);
      const char* from = values.data + start * bytes;
      if (__builtin_expect(
              at >= low && at + count <= Least(high, out.limit) && start + count + out.margin <= values.rows, 1)) {
        out.Copy(at, from, count, from + 2048);
      } else if (start + count > values.rows) {
        throw Garbage();
      } else if (const int64_t a = Most(at, low), b = Least(at + count, high); a < b) {
        std::memcpy(out.data + a * bytes, from + (a - at) * bytes, (b - a) * bytes);
      }
      at += count;
    }
  }
}

void Join(const Call& call) {
  ForCopies(call, call.in[0], true,
            [&](auto... xs) { (call.operands == 5 ? JoinBlock<2> : JoinBlock<0>)(call, xs...); });
}

// Each thread owns a part of the result and goes through all the ranges in order, so sums are the same in every run.
template <class T>
void AddRangesOf(const Call& call) {
  const Array &values = call.in[3], &out = call.out[0];
  const int32_t *starts = Elements<int32_t>(call.in[0]), *counts = Counts(call, 0);
  const int32_t* offsets = Elements<int32_t>(call.in[2]);
  auto count_of = [=](int64_t r) { return Least(counts ? counts[r] : kHighest<int32_t>, offsets[r + 1] - offsets[r]); };
  const int64_t ranges = call.in[0].rows, width = out.width, step = Integer(call, "step");
  RequireOrdered(offsets, ranges, values.rows);
  const int64_t parts = Clamp(values.rows * width / kTaskElements, 1, Most(call.threads, 1));
  ParallelRanges(call, out.rows, DivideUp(out.rows, parts), [&](int64_t low, int64_t high) {
    T* const base = Elements<T>(out);
    std::memset(base + low * width, 0, (high - low) * width * sizeof(T));
    auto add = [&](int64_t to, int64_t from, int64_t items) {
      T* target = base + to * width;
      const T* source = Elements<T>(values) + from * width;
      int64_t left = items * width;
      for (; left > kLanes<T>; left -= kLanes<T>, target += kLanes<T>, source += kLanes<T>) {
        Store(target, Load(target) + Load(source));
      }
      if (base + high * width - target >= kLanes<T> &&
          Elements<T>(values) + values.rows * width - source >= kLanes<T>) {
        return Store(target, Load(target) + First(left, Load(source), 0));
      }
      for (int64_t i = 0; i < left; ++i) target[i] += source[i];
    };
    int32_t mine[kBlockRows];
    for (int64_t first = 0; first < ranges; first += kBlockRows) {
      // Choosing without a branch first, and fetching ahead, matters when the ranges are shuffled.
      int64_t found = 0;
      for (int64_t r = first; r < Least(first + kBlockRows, ranges); ++r) {
        mine[found] = int32_t(r);
        // Bitwise operators, because a branch here would be mispredicted.
        const bool has_items = count_of(r) > 0, ends_past_low = int64_t{starts[r]} + count_of(r) > low;
        found += has_items & ((step != 1) | ((starts[r] < high) & ends_past_low));
      }
      for (int64_t i = 0; i < found; ++i) {
        const int64_t r = mine[i], start = starts[r], count = count_of(r);
        __builtin_prefetch(base + Clamp(starts[mine[Least(i + 12, found - 1)]], low, high) * width, 1);
        if (step == 1) {
          const int64_t a = Most(start, low), b = Least(start + count, high);
          if (a < b) add(a, offsets[r] + a - start, b - a);
          continue;
        }
        for (int64_t p = 0, to = start; p < count; ++p, to += step) {
          if (to >= low && to < high) add(to, offsets[r] + p, 1);
        }
      }
    }
  });
}

void AddRanges(const Call& call) {
  call.out[0].type == Type::kF64 ? AddRangesOf<double>(call) : AddRangesOf<float>(call);
}

}  // namespace
}  // namespace jragged
