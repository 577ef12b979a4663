// The sort, argsort and top kernels, and how values of 64 bits use the code for 32.
//
// Most such values are doubles as they stand, or can be made to order as doubles, and the network sorts those. But they
// leave no room for a position. So positions are found from coarse keys, which are the leading 32 bits in which a
// block's keys differ, and the few values whose coarse keys tie are then compared in full.
#pragma once

#include <algorithm>

#include "top.h"

namespace jragged {
namespace {

// Calls f(k, vector) for the vector at each element k below `count`. Its lanes past the end repeat the first element.
template <class F>
INLINE void ForVectors(const int64_t* from, int64_t count, F f) {
  constexpr int L = kLanes<int64_t>;
  int64_t k = 0;
  for (; k + L <= count; k += L) __builtin_prefetch(from + k + 512), f(k, Load(from + k));
  if (k == count) return;
  Vec<int64_t> last = Splat(from[0]);
  for (int i = 0; k + i < count; ++i) last[i] = from[k + i];
  f(k, last);
}

// Sorts blocks as doubles.
class AsDoubles {
 public:
  AsDoubles(const Call& call, bool descending)
      : call_(call),
        is_float_(IsFloat(call.in[0].type)),
        flip_(!descending ? 0 : is_float_ ? kLowest<int64_t> : ~int64_t{0}),
        bias_(is_float_ ? 0 : int64_t{1} << 62) {}

  // Returns false if a minimum of doubles would change or misplace a value: NaN, -0, a subnormal or a huge integer.
  bool Sort(const Block& block) {
    const int64_t width = call_.in[0].width, first = block.begin() * width, count = block.items() * width;
    double *const keys = keys_.Reserve(count + 1), *const sorted = sorted_.Reserve(count + 1);
    if (!Encode(Elements<int64_t>(call_.in[0]) + first, count, keys)) return false;
    SortBlock<Plain<double>>(call_, block, keys, work_, sorted);
    int64_t* __restrict out = Elements<int64_t>(call_.out[0]) + first;
    const int64_t bias = bias_, flip = flip_;
    for (int64_t i = 0; i < count; ++i) out[i] = (BitCast<int64_t>(sorted[i]) - bias) ^ flip;
    return true;
  }

 private:
  bool Encode(const int64_t* values, int64_t count, double* keys) const {
    constexpr int64_t kBound = int64_t{1} << 61;
    const int64_t least = call_.in[0].type == Type::kU64 ? 0 : -kBound, infinity = BitCast<int64_t>(kHighest<double>);
    Vec<int64_t> is_odd = {};
    ForVectors(values, count, [&, is_float = is_float_, flip = flip_, bias = bias_](int64_t k, Vec<int64_t> bits) {
      const Vec<int64_t> size = bits & kHighest<int64_t>;
      is_odd |= is_float ? (size > infinity) | ((size < Keys<int64_t>::kLeastNormal) & (bits != 0))
                         : (bits < least) | (bits > kBound);
      Store(keys + k, (bits ^ flip) + bias);
    });
    return !LaneBits(is_odd);
  }

  const Call& call_;
  const bool is_float_;
  const int64_t flip_, bias_;  // The bias makes an integer's bits those of a positive, normal double.
  Buffer<double> keys_, sorted_;
  Buffer<Vec<double>> work_;
};

// The full and the coarse keys of a block.
class CoarseKeys {
 public:
  CoarseKeys(const Array& values, bool descending) : values_(values), keys_(values.type, descending, true) {}

  const int32_t* Read(const Block& block) {
    const int64_t count = block.items() * values_.width;
    int64_t* const full = full_.Reserve(count + 1);
    int32_t* const coarse = coarse_.Reserve(count + kLanes<int32_t> + kShortRow);
    const int64_t* const values = Elements<int64_t>(values_) + block.begin() * values_.width;
    Vec<int64_t> lows = Splat(kHighest<int64_t>), highs = Splat(kLowest<int64_t>);
    ForVectors(values, count, [&, keys = keys_](int64_t k, Vec<int64_t> bits) {
      const Vec<int64_t> key = keys.Encode(bits);
      Store(full + k, key), lows = Least(lows, key), highs = Most(highs, key);
    });
    const uint64_t low = Across<Min>(lows)[0], range = Across<Max>(highs)[0] - low;
    const int shift = range >> 32 ? 32 - __builtin_clzll(range) : 0;
    for (int64_t k = 0; k < count; k += kLanes<int64_t>) {
      const Vec<uint64_t> leading = (Vec<uint64_t>(Load(full + k)) - low) >> shift;
      Store(coarse + k, __builtin_convertvector(leading, Ranked::Half) ^ kLowest<int32_t>);
    }
    is_exact_ = shift == 0;
    return coarse;
  }

  // `order` has the first `kept` positions of each row by the coarse keys. This makes them those by the full keys.
  void Refine(const Block& block, const int32_t* kept, int32_t* order) {
    if (is_exact_) return;
    // A branch on the length of each short row would cost more than sorting it.
    const bool is_short = values_.width == 1 && block.items() < 2 * kShortRow * block.rows;
    const int64_t safe = is_short && !HasTiesNearby(block.items()) ? kShortRow : 0;
    const auto run = [&](auto width) LAMBDA {
      for (int64_t r = 0; r < block.rows; ++r) {
        if (block.offsets[r + 1] - block.offsets[r] <= safe) continue;
        const int64_t start = (block.offsets[r] - block.begin()) * width, at = (kept[r] - kept[0]) * width;
        const int64_t length = block.offsets[r + 1] - block.offsets[r], wanted = kept[r + 1] - kept[r];
        for (int64_t c = 0; c < width && wanted; ++c) RefineColumn(start + c, length, wanted, width, order + at + c);
      }
    };
    values_.width == 1 ? run(std::integral_constant<int64_t, 1>()) : run(values_.width);
  }

 private:
  struct Entry {
    int64_t key;
    int32_t position;
    bool operator<(const Entry& other) const {
      return key < other.key || (key == other.key && position < other.position);
    }
  };

  // Whether two equal coarse keys lie so close that they could share a short row.
  bool HasTiesNearby(int64_t count) {
    constexpr int L = kLanes<int32_t>;
    int32_t* const coarse = coarse_;
    for (int i = 0; i < L + kShortRow; ++i) coarse[count + i] = i;
    Vec<int32_t> ties = {};
    for (int64_t k = 0; k < count; k += L) {
      UNROLL for (int distance = 1; distance < kShortRow; ++distance) {
        ties |= Load(coarse + k) == Load(coarse + k + distance);
      }
    }
    return LaneBits(ties);
  }

  template <class Width>
  INLINE void RefineColumn(int64_t start, int64_t length, int64_t wanted, Width width, int32_t* order) {
    const int64_t* const full = full_ + start;
    for (int64_t j = 1, last = full[order[0] * width]; j < wanted; ++j) {
      if (__builtin_expect(full[order[j * width] * width] < last, 0)) j = SortTies(start, j, wanted, order) - 1;
      last = full[order[j * width] * width];
    }
    if (wanted == length) return;
    // One that was left out may tie with the last that was chosen, and be less in full.
    const int64_t worst = full[order[(wanted - 1) * width] * width];
    int64_t missed = 0;
    for (int64_t j = 0; j < length; ++j) missed += full[j * width] < worst;
    for (int64_t j = 0; j < wanted; ++j) missed -= full[order[j * width] * width] < worst;
    if (missed) ChooseAnew(start, length, wanted, order);
  }

  // Sorts the positions whose coarse keys equal that of the one at `inside`. Returns where those end.
  OUTLINE int64_t SortTies(int64_t start, int64_t inside, int64_t wanted, int32_t* order) {
    const int64_t width = values_.width;
    const auto place = [=](int64_t j) { return start + order[j * width] * width; };
    int64_t first = inside, end = inside;
    while (first > 0 && coarse_[place(first - 1)] == coarse_[place(inside)]) --first;
    while (end < wanted && coarse_[place(end)] == coarse_[place(inside)]) ++end;
    Entry* const entries = entries_.Reserve(end - first);
    for (int64_t j = first; j < end; ++j) entries[j - first] = {full_[place(j)], order[j * width]};
    std::sort(entries, entries + (end - first));
    for (int64_t j = first; j < end; ++j) order[j * width] = entries[j - first].position;
    return end;
  }

  OUTLINE void ChooseAnew(int64_t start, int64_t length, int64_t wanted, int32_t* order) {
    const int64_t width = values_.width;
    Entry* const entries = entries_.Reserve(length);
    for (int64_t j = 0; j < length; ++j) entries[j] = {full_[start + j * width], int32_t(j)};
    std::partial_sort(entries, entries + wanted, entries + length);
    for (int64_t j = 0; j < wanted; ++j) order[j * width] = entries[j].position;
  }

  const Array& values_;
  const Keys<int64_t> keys_;
  bool is_exact_ = false;
  Buffer<int64_t> full_;
  Buffer<int32_t> coarse_;
  Buffer<Entry> entries_;
};

// Turns each row of a block of the result round.
void ReverseRows(const Block& block, const Array& out) {
  for (int64_t r = 0; r < block.rows; ++r) {
    for (int64_t i = block.offsets[r], j = block.offsets[r + 1] - 1; i < j; ++i, --j) {
      int64_t *const a = Elements<int64_t>(out) + i * out.width, *const b = Elements<int64_t>(out) + j * out.width;
      for (int64_t c = 0; c < out.width; ++c) std::swap(a[c], b[c]);
    }
  }
}

void SortWideRows(const Call& call, bool gives_positions) {
  const Array &values = call.in[0], &out = call.out[0];
  const bool descending = Integer(call, "descending");
  Rows rows(call, call.in[1], values);
  rows.ForWhole([&](Task& task) {
    AsDoubles as_doubles(call, descending);
    // jnp's descending sort is the ascending one backwards, ties included.
    CoarseKeys keys(values, descending && gives_positions);
    Writer<int32_t> writer(out);
    Buffer<int32_t> positions;
    Buffer<Vec<double>> work;
    for (Block block; task.Next(block);) {
      if (Selected<int64_t>(call, block) || (!gives_positions && as_doubles.Sort(block))) continue;
      int32_t* const order = gives_positions ? writer.Open(block.begin(), block.end(), block.item_limit)
                                             : positions.Reserve(block.items() * values.width + 1);
      SortBlock<Ranked>(call, block, keys.Read(block), work, order);
      keys.Refine(block, block.offsets, order);
      gives_positions ? writer.Close() : CopyChosen(call, block, block.offsets, order);
      if (!gives_positions && descending) ReverseRows(block, out);
    }
  });
  rows.ZeroSpares(out);
}

void TopOfWideRows(const Call& call) {
  Rows(call, call.in[1], call.in[0]).ForWhole([&](Task& task) {
    CoarseKeys keys(call.in[0], true);
    Writer<int32_t> writer(call.out[1]);
    Buffer<int32_t> best;
    TopScratch scratch;
    for (Block block; task.Next(block); writer.Close()) {
      const int32_t* kept = KeptOffsets(call, block);
      const int64_t begin = kept[0], end = kept[block.rows];
      int32_t* const order = writer.Open(begin, end, KeptLimit(call, block, kept));
      TopBlock(call, block, keys.Read(block), kept, scratch, best.Reserve((end - begin) * call.in[0].width + 1), order);
      keys.Refine(block, kept, order);
      CopyChosen(call, block, kept, order);
    }
  });
  ZeroAfterKept(call);
}

bool IsWide(const Call& call) { return SizeOf(call.in[0].type) == 8; }
void Sort(const Call& call) { IsWide(call) ? SortWideRows(call, false) : SortRows<Plain<int32_t>>(call); }
void ArgSort(const Call& call) { IsWide(call) ? SortWideRows(call, true) : SortRows<Ranked>(call); }
void Top(const Call& call) { IsWide(call) ? TopOfWideRows(call) : TopRows(call); }

}  // namespace
}  // namespace jragged
