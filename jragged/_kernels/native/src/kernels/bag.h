// Gather-reduce: rows of a table are combined as they are read.
#pragma once

#include "../loops.h"

namespace jragged {
namespace {

constexpr int64_t kBagRun = 128;  // Items that are summed in sequence.

// Gives a run of ids as pointers to rows of T, with slack after them. Ids out of range are clamped.
template <class T>
class TableRows {
 public:
  TableRows(const Array& table, const Array& ids)
      : table_(table),
        ids_(ids),
        bytes_(ItemBytes(table)),
        distance_(Clamp(32768 / Most<int64_t>(bytes_, 1), 4, 64)),
        direct_(table.type == kTypeOf<T> ? table.rows - DivideUp(kLanes<T>, table.width) : 0) {}

  // Whether a table of whole vectors can be read by `InPlace`, which keeps more reads under way than `Read` does.
  bool is_plain() const { return table_.type == kTypeOf<T> && table_.dims[1] % kLanes<T> == 0; }
  INLINE const T* InPlace(int64_t j) const { return Elements<T>(table_) + Id(j) * table_.width; }

  const T* const* Read(int64_t begin, int64_t end) {
    const int64_t width = table_.width;
    for (int64_t j = begin; j < end; ++j) {
      const int64_t id = Id(j);
      if (id < direct_) {
        rows_[j - begin] = Elements<T>(table_) + id * width;
      } else {
        T* copy = scratch_.Reserve(kBagRun * width) + (j - begin) * width;
        if (table_.type != kTypeOf<T>) Prefetch(j);
        ReadAs(table_, id * width, width, copy);
        rows_[j - begin] = copy;
      }
    }
    return rows_;
  }

  // The row that will be needed a little after item j. It is only good for prefetching.
  INLINE const T* Ahead(int64_t j) const {
    return reinterpret_cast<const T*>(table_.data + Id(Least(j + distance_, ids_.rows - 1)) * bytes_);
  }
  INLINE void Prefetch(int64_t j) const {
    const char* row = reinterpret_cast<const char*>(Ahead(j));
    for (int64_t line = 0, size = Least<int64_t>(bytes_, 1024); line < size; line += 64) Fetch(row + line);
  }

 private:
  INLINE int64_t Id(int64_t j) const { return Least<int64_t>(Elements<uint32_t>(ids_)[j], table_.rows - 1); }

  const Array table_, ids_;
  const int64_t bytes_, distance_;
  const int64_t direct_;  // The rows before this one are read in place.
  const T* rows_[kBagRun];
  Buffer<T> scratch_;
};

// Calls body(the table, row, its first item, its end, scratch for an item of floats and one of slots) for each row.
template <class T, class Body>
void ForBags(const Call& call, Body body) {
  Array items = call.in[2];
  items.width = call.in[0].width;
  const int64_t padded = items.width + call.in[0].dims[0] * kLanes<T>;
  Rows(call, call.in[3], items).ForWhole([&](Task& task) {
    TableRows<T> table(call.in[0], call.in[2]);
    Buffer<T> values(padded);
    Buffer<Bits<T>> slots(padded);
    for (Block block; task.Next(block);) {
      for (int64_t r = 0; r < block.rows; ++r) {
        body(table, block.row + r, block.offsets[r], block.offsets[r + 1], values, slots);
      }
    }
  });
}

// The accumulators pad each head to whole vectors, so that a vector has one weight.
template <bool kMax, bool kHeads, class T>
void BagOf(const Call& call) {
  constexpr int L = kLanes<T>;
  const int64_t heads = call.in[0].dims[0], dim = call.in[0].dims[1], span = DivideUp(dim, L) * L;
  const T* weights = Elements<T>(call.in[1]);
  Buffer<int32_t> head_of(heads * span / L), column_of(heads * span / L);
  for (int64_t c = 0; c < heads * span; c += L) head_of[c / L] = c / span, column_of[c / L] = c / span * dim + c % span;
  ForBags<T>(call, [&](TableRows<T>& table, int64_t row, int64_t start, int64_t stop, T* values, Bits<T>* slots) {
    Each(heads * span, values, [](int64_t) { return Splat(kMax ? kLowest<T> : T{0}); });
    if (kMax) Each(heads * span, slots, [=](int64_t) { return Splat(Bits<T>(start < stop ? start : -1)); });
    LongSum sum(values, !kMax && stop - start > kBagRun, heads * span, 0);
    const int32_t *head = head_of, *column = column_of;
    for (int64_t first = start, size = heads * span; first < stop; first += kBagRun) {
      const int64_t end = Least(first + kBagRun, stop);
      const T* const* rows = table.is_plain() ? nullptr : table.Read(first, end);
      ForColumns<T, kMax ? 4 : 8, 4, 2>(size, [&](auto vectors, int64_t c) LAMBDA {
        constexpr int count = vectors;
        Vec<T> own[count];
        Vec<Bits<T>> where[count];
        UNROLL for (int k = 0; k < count; ++k) own[k] = Load(values + c + k * L), where[k] = Load(slots + c + k * L);
        for (int64_t j = first; j < end; ++j) {
          const T *item = rows ? rows[j - first] : table.InPlace(j), *weight = weights + j * heads;
          const T* ahead = table.Ahead(j);
          UNROLL for (int k = 0; k < count * L; k += 64 / sizeof(T)) Fetch(ahead + c + k);
          UNROLL for (int k = 0; k < count; ++k) {
            const Vec<T> x =
                kHeads ? Load(item + column[c / L + k]) * weight[head[c / L + k]] : Load(item + c + k * L) * *weight;
            const auto wins = ~(x <= own[k]) & (own[k] == own[k]);
            if (kMax) where[k] = wins ? Splat(Bits<T>(j)) : where[k];
            own[k] = kMax ? (wins ? x : own[k]) : own[k] + x;
          }
        }
        UNROLL for (int k = 0; k < count; ++k) {
          Store(values + c + k * L, own[k]);
          if (kMax) Store(slots + c + k * L, where[k]);
        }
      });
      sum.Take();
    }
    sum.Finish();
    const int64_t runs = span == dim ? 1 : heads, size = heads * dim / runs;
    for (int64_t h = 0; h < runs; ++h) {
      WriteAs(values + h * span, call.out[0], (row * runs + h) * size, size);
      if (kMax) WriteAs(slots + h * span, call.out[1], (row * runs + h) * size, size);
    }
  });
}

template <bool kMax>
void Bag(const Call& call) {
  WithFloat(call.in[0].type, [&](auto zero) {
    using T = decltype(zero);
    call.in[0].dims[0] > 1 ? BagOf<kMax, true, T>(call) : BagOf<kMax, false, T>(call);
  });
}

// For each item and head, the dot product of its table row with its bag's row of the second operand.
template <class T>
void BagDotsOf(const Call& call) {
  constexpr int L = kLanes<T>;
  const int64_t width = call.in[0].width, heads = call.in[0].dims[0], dim = call.in[0].dims[1];
  T* out = Elements<T>(call.out[0]);
  ForBags<T>(call, [&](TableRows<T>& table, int64_t row, int64_t start, int64_t stop, T* values, Bits<T>*) {
    if (start < stop) ReadAs(call.in[1], row * width, width, values);
    for (int64_t first = start; first < stop; first += kBagRun) {
      const T* const* rows = table.Read(first, Least(first + kBagRun, stop));
      for (int64_t j = first; j < Least(first + kBagRun, stop); ++j) {
        table.Prefetch(j);
        const T* item = rows[j - first];
        int64_t h = 0;
        for (; dim <= L && h + L <= heads; h += L) {
          auto product = [&](int64_t i) { return First(dim, Load(item + i * dim) * Load(values + i * dim), 0); };
          Store(out + j * heads + h, FoldEach<Sum, L>(product, h));
        }
        for (; h < heads; ++h) out[j * heads + h] = Dot(item + h * dim, values + h * dim, dim);
      }
    }
  });
  Zero(call, call.out[0], Elements<int32_t>(call.in[3])[call.in[3].rows - 1], call.out[0].rows);
}

[[maybe_unused]] void BagDots(const Call& call) {
  WithFloat(call.in[0].type, [&](auto zero) { BagDotsOf<decltype(zero)>(call); });
}

}  // namespace
}  // namespace jragged
