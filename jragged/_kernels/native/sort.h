// sort, argsort and top. Values of up to 32 bits become int32 keys that order as jnp does, for the network.
#pragma once

#include <algorithm>

#include "loops.h"
#include "network.h"

namespace jragged {
namespace {

// Maps the bits of values to signed keys and back. NaN is the greatest.
template <class B>
struct Keys {
  Keys(Type type, bool descending, bool stable)
      : is_float(IsFloat(type)),
        stable(stable),
        flip((descending ? ~B{0} : 0) ^ (type == Type::kU32 || type == Type::kU64 ? kLowest<B> : 0)) {}

  template <class V>
  INLINE V Mirror(V bits) const {
    return is_float ? bits ^ (bits >> (8 * sizeof(B) - 1) & kHighest<B>) : bits;
  }
  template <class V>
  INLINE V Encode(V bits) const {
    if (is_float) {
      const B infinity = BitCast<B>(kHighest<std::conditional_t<sizeof(B) == 4, float, double>>);
      const V size = bits & kHighest<B>;
      bits = size > infinity ? V{} + (infinity | infinity >> 1) : bits;
      if (stable) bits = size == 0 ? size : bits;  // -0 ties with 0.
    }
    return Mirror(bits) ^ flip;
  }
  template <class V>
  INLINE V Decode(V key) const {
    return Mirror(key ^ flip);
  }

  bool is_float, stable;
  B flip;
};

// What the network sorts: the keys alone, or each key above its position. The pair is laid out as a positive, normal
// double, because AVX2 has a minimum for those and none for int64.
struct Plain {
  using T = int32_t;
  static INLINE Vec<T> Pack(const int32_t* keys, Vec<int32_t>) { return Load(keys); }
  static INLINE Vec<int32_t> Unpack(Vec<T> v) { return v; }
};
struct Ranked {
  using T = double;
  using Half = Vec<int32_t, kLanes<T>>;
  static INLINE Vec<T> Pack(const int32_t* keys, Vec<int64_t> positions) {
    Vec<int64_t> wide;
    UNROLL for (int i = 0; i < kLanes<T>; ++i) wide[i] = keys[i];
    return Vec<T>(Vec<int64_t>(Vec<uint64_t>(wide) << 29) + (positions + (int64_t{3} << 60)));
  }
  static INLINE Half Unpack(Vec<T> v) { return __builtin_convertvector(Vec<int64_t>(v), Half) & ((1 << 29) - 1); }
};

// Sorts one row of scalar keys into `out`, and writes into the slack.
template <class Form>
INLINE void SortRow(const Call& call, const int32_t* keys, int64_t length, Buffer<Vec<typename Form::T>>& work, int32_t* out) {
  using T = typename Form::T;
  constexpr int L = kLanes<T>, kFew = L >= 8 ? 1 : 2;
  auto pack = [&](int64_t i) { return Form::Pack(keys + i, Iota<Bits<T>>() + Bits<T>(i)); };
  if (length <= kFew * L) {
    Vec<T> v[kFew];
    UNROLL for (int k = 0; k < kFew; ++k) v[k] = First(length - k * L, pack(k * L), kHighest<T>);
    SortFew<true, kFew>(v);
    UNROLL for (int k = 0; k < kFew; ++k) Store(out + k * L, Form::Unpack(v[k]));
    return;
  }
  const int64_t count = DivideUp(length, L);
  Vec<T>* v = work.Reserve(count);
  for (int64_t i = 0; i < count; ++i) v[i] = pack(i * L);
  v[count - 1] = First(length - (count - 1) * L, v[count - 1], kHighest<T>);
  SortVectors<true>(call, v, count);
  for (int64_t i = 0; i < count; ++i) Store(out + i * L, Form::Unpack(v[i]));
}

// Sorts each column of one row of wide keys, and writes its first `wanted` items.
template <class Form>
void SortColumns(const Call& call, const int32_t* keys, int64_t length, int64_t width, int64_t wanted,
                 Buffer<Vec<typename Form::T>>& work, int32_t* out) {
  using T = typename Form::T;
  Vec<T>* v = work.Reserve(length + 1);
  // Last columns first: their vectors spill into the next item's first columns, which are written later.
  for (int64_t c = (width - 1) / kLanes<T> * kLanes<T>; c >= 0; c -= kLanes<T>) {
    for (int64_t j = 0; j < length; ++j) v[j] = Form::Pack(keys + j * width + c, Splat(Bits<T>(j)));
    SortVectors<false>(call, v, length);
    for (int64_t j = 0; j < wanted; ++j) Store(out + j * width + c, Form::Unpack(v[j]));
  }
}

// Reads blocks as keys, and writes keys back as values.
class KeyStage {
 public:
  KeyStage(const Array& values, const Keys<int32_t>& keys)
      : keys_(keys), array_(AsSigned(values)), floats_(array_), integers_(array_) {}
  static Array AsSigned(Array array) {
    if (array.type == Type::kU32) array.type = Type::kI32;
    return array;
  }
  const int32_t* Read(const Block& block) {
    const int32_t* bits = keys_.is_float ? reinterpret_cast<const int32_t*>(floats_.Read(block.begin(), block.end()))
                                         : integers_.Read(block.begin(), block.end());
    const int64_t count = block.items() * array_.width;
    Each(count, scratch_.Reserve(count + 1), [bits, keys = keys_](int64_t i) { return keys.Encode(Load(bits + i)); });
    return scratch_;
  }
  void Write(int32_t* sorted, int64_t count, const Array& out, int64_t first) const {
    Each(count, sorted, [sorted, keys = keys_](int64_t i) { return keys.Decode(Load(sorted + i)); });
    if (keys_.is_float) return WriteAs(reinterpret_cast<const float*>(sorted), out, first, count);
    WriteAs(sorted, AsSigned(out), first, count);
  }

 private:
  Keys<int32_t> keys_;
  Array array_;
  Reader<float> floats_;
  Reader<int32_t> integers_;
  Buffer<int32_t> scratch_;
};

template <class Form>
void SortRows(const Call& call) {
  constexpr bool kPositions = std::is_same_v<Form, Ranked>;
  const Array &values = call.in[0], &out = call.out[0];
  const int64_t width = values.width;
  Rows rows(call, call.in[1], values);
  rows.ForWhole([&](Task& task) {
    KeyStage stage(values, {values.type, call.descending != 0, kPositions});
    Writer<int32_t> writer(out);
    Buffer<int32_t> sorted;
    Buffer<Vec<typename Form::T>> work;
    for (Block b; task.Next(b);) {
      const Block block = b;
      const int32_t* keys = stage.Read(block);
      const int64_t count = block.items() * width, begin = block.begin();
      int32_t* to = kPositions ? writer.Open(begin, block.end(), block.item_limit) : sorted.Reserve(count + 1);
      for (int64_t r = 0; r < block.rows; ++r) {
        const int64_t at = (block.offsets[r] - begin) * width, length = block.offsets[r + 1] - block.offsets[r];
        if (width == 1) SortRow<Form>(call, keys + at, length, work, to + at);
        else SortColumns<Form>(call, keys + at, length, width, length, work, to + at);
      }
      kPositions ? writer.Close() : stage.Write(to, count, out, begin * width);
    }
  });
  rows.ZeroSpares(out);
}

// The positions, in order, of a few keys among which are the `wanted` least: all that do not exceed the wanted-th
// least of 16 minima over disjoint parts of the row.
constexpr int kParts = 16;
int64_t Shortlist(const int32_t* keys, int64_t length, int64_t wanted, int32_t* positions) {
  constexpr int L = kLanes<int32_t>, N = kParts / L;
  Vec<int32_t> least[N];
  UNROLL for (int k = 0; k < N; ++k) least[k] = Load(keys + k * L);
  for (int64_t i = kParts; i + kParts <= length; i += kParts) {
    UNROLL for (int k = 0; k < N; ++k) least[k] = Least(least[k], Load(keys + i + k * L));
  }
  SortFew<true, N>(least);
  const int32_t bound = least[(wanted - 1) / L][(wanted - 1) % L];
  int64_t count = 0;
  _Pragma("GCC unroll 4") for (int32_t i = 0; i < length; ++i) {
    positions[count] = i;
    count += keys[i] <= bound;
  }
  return count;
}

// The rows that `top` writes, which must be no longer than those it reads.
const int32_t* KeptOffsets(const Call& call, const Block& block) {
  const int32_t* kept = Elements<int32_t>(call.in[2]) + block.row;
  RequireOrdered(kept, block.rows, call.out[0].rows);
  int32_t bad = 0;
  for (int64_t r = 0; r < block.rows; ++r) bad |= kept[r + 1] - kept[r] > block.offsets[r + 1] - block.offsets[r];
  if (bad) throw Garbage();
  return kept;
}

void ZeroAfterKept(const Call& call) {
  const int64_t end = Clamp(Elements<int32_t>(call.in[2])[call.in[2].rows - 1], 0, call.out[0].rows);
  for (int i = 0; i < 2; ++i) Zero(call, call.out[i], end, call.out[i].rows);
}

void TopRows(const Call& call) {
  const Array& values = call.in[0];
  const int64_t width = values.width;
  Rows(call, call.in[1], values).ForWhole([&](Task& task) {
    KeyStage stage(values, {values.type, true, true});
    Buffer<int32_t> found, chosen, positions, few;
    Buffer<Vec<double>> work;
    for (Block b; task.Next(b);) {
      const Block block = b;
      const int32_t *keys = stage.Read(block), *kept = KeptOffsets(call, block);
      int32_t* const order = found.Reserve(block.items() * width + 1);
      int32_t* const best = chosen.Reserve(block.items() * width + 1);
      for (int64_t r = 0; r < block.rows; ++r) {
        const int64_t length = block.offsets[r + 1] - block.offsets[r], wanted = kept[r + 1] - kept[r];
        const int32_t* row = keys + (block.offsets[r] - block.begin()) * width;
        const int64_t at = (kept[r] - kept[0]) * width;
        if (width > 1) {
          SortColumns<Ranked>(call, row, length, width, wanted, work, order + at);
          for (int64_t i = at; i < at + wanted * width; i += width) {
            for (int64_t c = 0; c < width; ++c) best[i + c] = row[order[i + c] * width + c];
          }
          continue;
        }
        if (length > 2 * kParts && wanted > 0 && wanted <= kParts) {
          const int64_t count = Shortlist(row, length, wanted, positions.Reserve(length));
          few.Reserve(count);
          for (int64_t i = 0; i < count; ++i) few[i] = row[positions[i]];
          SortRow<Ranked>(call, few, count, work, order + at);
          for (int64_t i = at; i < at + wanted; ++i) order[i] = positions[order[i]];
        } else {
          SortRow<Ranked>(call, row, length, work, order + at);
        }
        // Four at a time, so that short rows agree on the count. Padding sorts last and unpacks to position 0.
        int64_t i = at;
        do {
          UNROLL for (int k = 0; k < 4; ++k) best[i + k] = row[Least<uint32_t>(order[i + k], length)];
        } while ((i += 4) < at + wanted);
      }
      const int64_t count = (kept[block.rows] - kept[0]) * width;
      std::memcpy(Elements<int32_t>(call.out[1]) + kept[0] * width, order, count * sizeof(int32_t));
      stage.Write(best, count, call.out[0], kept[0] * width);
    }
  });
  ZeroAfterKept(call);
}

// 64-bit values leave no room for a position, so they take a comparison sort. Either result may be null.
void SortWideValues(const Call& call, const Array* sorted, const Array* order, bool is_top) {
  struct Entry {
    int64_t key, position;
    bool operator<(const Entry& other) const { return key < other.key || (key == other.key && position < other.position); }
  };
  const Array& values = call.in[0];
  const int64_t width = values.width;
  const Keys<int64_t> keys(values.type, is_top || call.descending, true);
  Rows rows(call, call.in[1], values);
  rows.ForWhole([&](Task& task) {
    Buffer<Entry> scratch;
    for (Block block; task.Next(block);) {
      const int32_t* kept = is_top ? KeptOffsets(call, block) : block.offsets;
      Entry* entries = scratch.Reserve(block.items() + 1);
      for (int64_t i = 0; i < block.rows * width; ++i) {
        const int64_t r = i / width, c = i % width, length = block.offsets[r + 1] - block.offsets[r];
        const int64_t* column = Elements<int64_t>(values) + block.offsets[r] * width + c;
        for (int64_t j = 0; j < length; ++j) entries[j] = {keys.Encode(column[j * width]), j};
        std::sort(entries, entries + length);
        for (int64_t j = 0; j < kept[r + 1] - kept[r]; ++j) {
          if (sorted) Elements<int64_t>(*sorted)[(kept[r] + j) * width + c] = column[entries[j].position * width];
          if (order) Elements<int32_t>(*order)[(kept[r] + j) * width + c] = int32_t(entries[j].position);
        }
      }
    }
  });
  is_top ? ZeroAfterKept(call) : rows.ZeroSpares(call.out[0]);
}

bool IsWide(const Call& call) { return SizeOf(call.in[0].type) == 8; }
void Sort(const Call& call) { IsWide(call) ? SortWideValues(call, call.out, nullptr, false) : SortRows<Plain>(call); }
void ArgSort(const Call& call) { IsWide(call) ? SortWideValues(call, nullptr, call.out, false) : SortRows<Ranked>(call); }
void Top(const Call& call) { IsWide(call) ? SortWideValues(call, call.out, call.out + 1, true) : TopRows(call); }

}  // namespace
}  // namespace jragged
