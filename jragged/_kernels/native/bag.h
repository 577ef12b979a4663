// Gather-reduce: rows of a table are combined in registers as they are read.
#pragma once

#include "loops.h"

namespace jragged {
namespace {

constexpr int64_t kBagRun = 128;  // Items that are summed in sequence.

// Gives a run of ids as pointers to float32 rows with slack after them. Ids out of range are clamped.
class TableRows {
 public:
  TableRows(const Array& table, const Array& ids)
      : table_(table), ids_(ids), bytes_(ItemBytes(table)),
        direct_(table.type == Type::kF32 ? table.rows - DivideUp(kLanes<float>, table.width) : 0) {}

  const float* const* Read(int64_t begin, int64_t end) {
    const int64_t width = table_.width;
    for (int64_t j = begin; j < end; ++j) {
      const int64_t id = Id(j);
      if (id < direct_) {
        rows_[j - begin] = Elements<float>(table_) + id * width;
      } else {
        float* copy = scratch_.Reserve(kBagRun * width) + (j - begin) * width;
        if (table_.type != Type::kF32) Prefetch(j);
        ReadAs(table_, id * width, width, copy);
        rows_[j - begin] = copy;
      }
    }
    return rows_;
  }

  // Starts to fetch the row that will be needed a little after item j, from byte `from` on.
  INLINE void Prefetch(int64_t j, int64_t from = 0, int64_t size = 256) const {
    const char* row = table_.data + Id(Least(j + 12, ids_.rows - 1)) * bytes_ + from;
    UNROLL for (int64_t line = 0; line < size; line += 64) __builtin_prefetch(row + line);
  }

 private:
  INLINE int64_t Id(int64_t j) const { return Least<int64_t>(Elements<uint32_t>(ids_)[j], table_.rows - 1); }

  const Array table_, ids_;
  const int64_t bytes_;
  const int64_t direct_;  // The rows before this one are read in place.
  const float* rows_[kBagRun];
  Buffer<float> scratch_;
};

// Calls body(the table, row, its first item, its end, scratch for an item of floats and one of int32) for each row.
template <class Body>
void ForBags(const Call& call, Body body) {
  Array items = call.in[2];
  items.width = call.in[0].width;
  const int64_t padded = items.width + call.in[0].dims[0] * kLanes<float>;
  Rows(call, call.in[3], items).ForWhole([&](Task& task) {
    TableRows table(call.in[0], call.in[2]);
    Buffer<float> values(padded);
    Buffer<int32_t> slots(padded);
    for (Block block; task.Next(block);) {
      for (int64_t r = 0; r < block.rows; ++r) {
        body(table, block.row + r, block.offsets[r], block.offsets[r + 1], values, slots);
      }
    }
  });
}

// The accumulators pad each head to whole vectors, so that a vector has one weight.
template <bool kMax, bool kHeads>
void BagOf(const Call& call) {
  constexpr int L = kLanes<float>;
  const int64_t heads = call.in[0].dims[0], dim = call.in[0].dims[1], span = DivideUp(dim, L) * L;
  const float* weights = Elements<float>(call.in[1]);
  Buffer<int32_t> head_of(heads * span / L), column_of(heads * span / L);
  for (int64_t c = 0; c < heads * span; c += L) head_of[c / L] = c / span, column_of[c / L] = c / span * dim + c % span;
  ForBags(call, [&](TableRows& table, int64_t row, int64_t start, int64_t stop, float* values, int32_t* slots) {
    Each(heads * span, values, [](int64_t) { return Splat(kMax ? kLowest<float> : 0.f); });
    if (kMax) Each(heads * span, slots, [=](int64_t) { return Splat(int32_t(start < stop ? start : -1)); });
    LongSum sum(values, !kMax && stop - start > kLongSum, heads * span, 0);
    for (int64_t first = start; first < stop; first += kBagRun) {
      const int64_t items = Least(kBagRun, stop - first);
      const float* const* rows = table.Read(first, first + items);
      ForColumns<float>(heads * span, [&](auto vectors, int64_t c) {
        constexpr int count = vectors;
        const int32_t *head = head_of + c / L, *column = column_of + c / L;
        Vec<float> own[count];
        Vec<int32_t> slot[count];
        UNROLL for (int k = 0; k < count; ++k) {
          own[k] = kMax ? Load(values + c + k * L) : Vec<float>{};
          if (kMax) slot[k] = Load(slots + c + k * L);
        }
        for (int64_t j = 0; j < items; ++j) {
          table.Prefetch(first + j, column[0] * sizeof(float), count * kBytes);
          const float* weight = weights + (first + j) * heads;
          UNROLL for (int k = 0; k < count; ++k) {
            const Vec<float> x = Load(rows[j] + (kHeads ? column[k] : c + k * L)) * weight[kHeads ? head[k] : 0];
            if (kMax) {
              const auto wins = ~(x <= own[k]) & (own[k] == own[k]);
              own[k] = wins ? x : own[k];
              slot[k] = wins ? Splat(int32_t(first + j)) : slot[k];
            } else {
              own[k] += x;
            }
          }
        }
        UNROLL for (int k = 0; k < count; ++k) {
          Store(values + c + k * L, kMax ? own[k] : Load(values + c + k * L) + own[k]);
          if (kMax) Store(slots + c + k * L, slot[k]);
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
void Bag(const Call& call) { call.in[0].dims[0] > 1 ? BagOf<kMax, true>(call) : BagOf<kMax, false>(call); }

// For each item and head, the dot product of its table row with its bag's row of the second operand.
void BagDots(const Call& call) {
  constexpr int L = kLanes<float>;
  const int64_t width = call.in[0].width, heads = call.in[0].dims[0], dim = call.in[0].dims[1];
  float* out = Elements<float>(call.out[0]);
  ForBags(call, [&](TableRows& table, int64_t row, int64_t start, int64_t stop, float* values, int32_t*) {
    if (start < stop) ReadAs(call.in[1], row * width, width, values);
    for (int64_t first = start; first < stop; first += kBagRun) {
      const float* const* rows = table.Read(first, Least(first + kBagRun, stop));
      for (int64_t j = first; j < Least(first + kBagRun, stop); ++j) {
        table.Prefetch(j);
        const float* item = rows[j - first];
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

}  // namespace
}  // namespace jragged
