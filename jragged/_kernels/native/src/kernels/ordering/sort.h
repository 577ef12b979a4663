// Sorting rows. Values of up to 32 bits become int32 keys that order as jnp does, for the network.
#pragma once

#include "../../loops.h"
#include "network.h"
#include "selection.h"

namespace jragged {
namespace {

// What the network sorts: the keys alone, or each key above its position. The pair is laid out as a positive, normal
// double, because AVX2 has a minimum for those and none for int64.
template <class K>
struct Plain {
  using T = K;
  static INLINE Vec<T> Pack(const K* keys, Vec<Bits<T>>) { return Load(keys); }
  static INLINE Vec<T> Unpack(Vec<T> v) { return v; }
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
template <class Form, class Key>
INLINE void SortRow(const Call& call, const Key* keys, int64_t length, Buffer<Vec<typename Form::T>>& work, Key* out) {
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

// Rows this short are sorted across rows: each in a lane, with a vector for each position.
constexpr int kShortRow = kLanes<int32_t>;

// A vector for each position of as many short rows as it has lanes. Past a row's end is the greatest key.
template <class Key>
INLINE void LoadShortRows(const Key* keys, const int32_t* starts, const Bits<Key>* lengths, Vec<Key>* v) {
  constexpr int L = kLanes<Key>;
  UNROLL for (int j = 0; j < kShortRow; j += L) {
    UNROLL for (int i = 0; i < L; ++i) v[j + i] = Load(keys + starts[i] + j);
    Transpose(v + j);
  }
  UNROLL for (int j = 0; j < kShortRow; ++j) {
    if constexpr (std::is_integral_v<Key>) {
      v[j] = Most(v[j], (Load(lengths) > j) ^ kHighest<Key>);
    } else {
      v[j] = Load(lengths) > j ? v[j] : Splat(kHighest<Key>);
    }
  }
}

// Sorts such rows. Each is written past its end, over the start of the next.
template <class Key>
INLINE void SortShortRows(const Key* keys, const int32_t* starts, const Bits<Key>* lengths, Key* out) {
  constexpr int L = kLanes<Key>;
  Vec<Key> v[kShortRow];
  LoadShortRows(keys, starts, lengths, v);
  SortFew<false, kShortRow>(v);
  UNROLL for (int j = 0; j < kShortRow; j += L) Transpose(v + j);
  UNROLL for (int i = 0; i < L; ++i) {
    UNROLL for (int j = 0; j < kShortRow; j += L) Store(out + starts[i] + j, v[j + i]);
  }
}

// Calls done(i, the positions that put row i in order) for each such row in turn.
template <class Done>
INLINE void RankShortRows(const int32_t* keys, const int32_t* starts, const int32_t* lengths, Done done) {
  using V = Vec<int32_t>;
  constexpr int L = kLanes<int32_t>;
  V v[kShortRow];
  LoadShortRows(keys, starts, lengths, v);
  // A key's rank is a count of comparisons. Each row's order is collected in one word, four bits for each rank.
  V ranks[kShortRow], order = {};
  UNROLL for (int j = 0; j < kShortRow; ++j) ranks[j] = Splat(j);
  UNROLL for (int j = 0; j < kShortRow; ++j) {
    UNROLL for (int k = j + 1; k < kShortRow; ++k) ranks[j] -= v[k] < v[j], ranks[k] += v[k] < v[j];
    order |= Splat(j) << (ranks[j] << 2);
  }
  int32_t words[L];
  Store(words, order);
  asm("" : "+m"(words));
  UNROLL for (int i = 0; i < L; ++i) done(i, Splat(words[i]) >> (Iota<int32_t>() * 4 & 31) & 7);
}

template <class Form, class Key>
void SortScalars(const Call& call, const Block& block, const Key* keys, Buffer<Vec<typename Form::T>>& work, Key* out) {
  Lookahead values(call.in[0], block.end()), results(call.out[0], block.end());
  ForScalarRows<Key, kShortRow>(
      block, values.next(),
      [=](int64_t, const int32_t* starts, const Bits<Key>* lengths) LAMBDA {
        if constexpr (std::is_same_v<Form, Ranked>) {
          RankShortRows(keys, starts, lengths, [=](int i, Vec<int32_t> row) LAMBDA { Store(out + starts[i], row); });
        } else {
          SortShortRows(keys, starts, lengths, out);
        }
      },
      [&](int64_t, int64_t start, int64_t length) LAMBDA {
        values.Advance(length), results.Advance(length);
        const Vec<Key> later = Load(out + start + length);
        SortRow<Form>(call, keys + start, length, work, out + start);
        Store(out + start + length, later);
      });
}

// Sorts each column of one row of wide keys, and writes its first `wanted` items.
template <class Form, class Key, class... Lookaheads>
void SortColumns(const Call& call, const Key* keys, int64_t length, int64_t width, int64_t wanted,
                 Buffer<Vec<typename Form::T>>& work, Key* out, Lookaheads&... ahead) {
  using T = typename Form::T;
  Vec<T>* v = work.Reserve(length + 1);
  // Last columns first: their vectors spill into the next item's first columns, which are written later.
  for (int64_t c = (width - 1) / kLanes<T> * kLanes<T>; c >= 0; c -= kLanes<T>) {
    for (int64_t j = 0; j < length; ++j) v[j] = Form::Pack(keys + j * width + c, Splat(Bits<T>(j)));
    (ahead.Advance(length * kLanes<T>), ...);
    SortVectors<false>(call, v, length);
    for (int64_t j = 0; j < wanted; ++j) Store(out + j * width + c, Form::Unpack(v[j]));
  }
}

// Sorts each row of a block of keys of any width, and writes into the slack.
template <class Form, class Key>
void SortBlock(const Call& call, const Block& block, const Key* keys, Buffer<Vec<typename Form::T>>& work, Key* out) {
  const int64_t width = call.in[0].width;
  if (width == 1) return SortScalars<Form>(call, block, keys, work, out);
  Lookahead next_values(call.in[0], block.end()), next_results(call.out[0], block.end());
  for (int64_t r = 0; r < block.rows; ++r) {
    const int64_t at = (block.offsets[r] - block.begin()) * width, length = block.offsets[r + 1] - block.offsets[r];
    SortColumns<Form>(call, keys + at, length, width, length, work, out + at, next_values, next_results);
  }
}

// Reads blocks as keys, and writes keys back as values.
class KeyStage {
 public:
  KeyStage(const Array& values, const Array& out, const Keys<int32_t>& keys)
      : keys_(keys),
        array_(AsSigned(values)),
        out_(AsSigned(out)),
        floats_(array_),
        integers_(array_),
        float_results_(out_),
        integer_results_(out_) {}
  static Array AsSigned(Array array) {
    if (array.type == Type::kU32) array.type = Type::kI32;
    return array;
  }
  const int32_t* Read(const Block& block) {
    const int64_t count = block.items() * array_.width;
    auto encode = [this, count, to = scratch_.Reserve(count + 1), keys = keys_](const auto* v) {
      Vec<int32_t> zeros = {};
      Each(count, to, [&zeros, v, keys](int64_t i) {
        const auto bits = Vec<int32_t>(Load(v + i));
        zeros |= bits & ((bits & kHighest<int32_t>) < keys.kLeastNormal);
        return keys.Encode(bits);
      });
      has_odd_zeros_ = keys.is_float && LaneBits(zeros != 0);
    };
    keys_.is_float ? floats_.With(block.begin(), block.end(), encode)
                   : encode(integers_.Read(block.begin(), block.end()));
    return scratch_;
  }
  // Whether the last block that was read, or its slack, holds -0 or a subnormal.
  bool has_odd_zeros() const { return has_odd_zeros_; }
  // Slots before `limit` may be overwritten.
  void Write(const int32_t* sorted, int64_t begin, int64_t end, int64_t limit) {
    auto through = [&](auto& writer) {
      Each((end - begin) * array_.width, reinterpret_cast<int32_t*>(writer.Open(begin, end, limit)),
           [sorted, keys = keys_](int64_t i) { return keys.Decode(Load(sorted + i)); });
      writer.Close();
    };
    keys_.is_float ? through(float_results_) : through(integer_results_);
  }

 private:
  Keys<int32_t> keys_;
  Array array_, out_;
  Reader<float> floats_;
  Reader<int32_t> integers_;
  Writer<float> float_results_;
  Writer<int32_t> integer_results_;
  Buffer<int32_t> scratch_;
  bool has_odd_zeros_ = false;
};

// The network has ordered the zeros by their bits. This puts them back in the order that they came in, or as jnp does
// for a descending sort, in the reverse of it.
OUTLINE void RestoreZeros(const Block& block, int64_t width, bool descending, const int32_t* keys, int32_t* sorted) {
  for (int64_t r = 0; r < block.rows; ++r) {
    const int64_t start = (block.offsets[r] - block.begin()) * width;
    const int64_t size = (block.offsets[r + 1] - block.offsets[r]) * width;
    for (int64_t first = start; first < start + Least(width, size); ++first) {
      int64_t to = first;
      for (int64_t i = 0; i < size; i += width) to += keys[first + i] < -Keys<int32_t>::kLeastNormal ? width : 0;
      for (int64_t i = 0; i < size; i += width) {
        const int32_t key = keys[first + (descending ? size - width - i : i)];
        if (Keys<int32_t>::IsZero(key)) sorted[to] = key, to += width;
      }
    }
  }
}

template <class Form>
void SortRows(const Call& call) {
  constexpr bool kPositions = std::is_same_v<Form, Ranked>;
  const Array &values = call.in[0], &out = call.out[0];
  const int64_t width = values.width;
  const bool descending = Integer(call, "descending");
  Rows rows(call, call.in[1], values);
  rows.ForWhole([&](Task& task) {
    KeyStage stage(values, out, {values.type, descending, kPositions});
    Writer<int32_t> writer(out);
    Buffer<int32_t> sorted;
    Buffer<Vec<typename Form::T>> work;
    for (Block b; task.Next(b);) {
      const Block block = b;
      if (Selected<int32_t>(call, block)) continue;
      const int32_t* keys = stage.Read(block);
      const int64_t count = block.items() * width, begin = block.begin();
      int32_t* to = kPositions ? writer.Open(begin, block.end(), block.item_limit) : sorted.Reserve(count + 1);
      SortBlock<Form>(call, block, keys, work, to);
      if (!kPositions && stage.has_odd_zeros()) RestoreZeros(block, width, descending, keys, to);
      kPositions ? writer.Close() : stage.Write(to, begin, block.end(), block.item_limit);
    }
  });
  rows.ZeroSpares(out);
}

}  // namespace
}  // namespace jragged
