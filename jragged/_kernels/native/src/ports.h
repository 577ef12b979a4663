// The arrays of a generated loop, a block of rows at a time, with the room around them that the loop needs.
//
// Sizes and positions here count words of 32 bits. An element of the loop is one word, or two if it is wide. A dtype
// that a loop does not compute in is converted a block at a time: to float, to int32, or for uint32 to int64.
#pragma once

#include "rows.h"

namespace jragged {
namespace {

constexpr int kAbreast = 16;  // The lanes of a generated loop.

// An operand, a result or a temporary. Each has a character in the attribute "roles".
struct Port {
  enum Role : char { kOffsets = 'o', kShared = 's', kRow = 'r', kSpill = 't' };  // An item array has its axis's digit.
  static constexpr int L = kLanes<int32_t>;

  char role = 0;
  bool is_result = false;
  Array array = {};
  const int32_t* offsets = nullptr;  // Of an axis, or of the axis of an item array.
  int words = 1;                     // In an element.
  int64_t begin = 0, size = 0;       // The block's words.
  int32_t* block = nullptr;          // Where those are read, or should end up.
  const int32_t* ahead = nullptr;    // The part of the next block to ask for next.
  int placed = 0;                    // How many of the block's first rows a transposed result has written in place.
  Buffer<int32_t> lanes, staged;

  bool has_items() const { return role <= '9'; }
  bool is_converted() const { return SizeOf(array.type) != 4 * words; }
  int64_t pitch() const { return array.width * words; }
  int64_t Start(int64_t row) const { return (has_items() ? offsets[row] : row) * pitch(); }
  int32_t* Of(int64_t row) const { return role == kShared ? staged : block + (Start(row) - begin); }

  bool HasRoomAfter(int64_t row) const { return Start(row + 1) + L <= begin + size; }

  // An operand can then be read `margin` words past either end of the block.
  void Open(int64_t first, int64_t end, int64_t margin) {
    const int64_t all = array.rows * pitch();
    begin = Start(first), size = Start(end) - begin, block = Elements<int32_t>(array) + begin, ahead = block + size;
    if (begin + size > all) throw Garbage();
    if (is_result) {
      // A row of a transposed result is staged in whole vectors, so each has room after it.
      staged.Reserve(size + (end - first + 1) * L);
      placed = 0;
      if (is_converted()) block = staged;
    } else if (is_converted() || begin < margin || begin + size + margin > all) {
      Read(begin, size, block = staged.Reserve(size + 2 * margin + 1) + margin);
    }
    if (is_converted()) ahead = staged;
  }

  // Moves the rest of these rows of a transposed result to their places. It may write over any later row of the block.
  void Pack(int64_t first, const int32_t* rows, int count) const {
    for (const int32_t* row = rows + placed; row < rows + count; ++row) {
      const int64_t at = Start(*row) - begin, stop = Start(*row + 1) - begin;
      const int32_t* from = staged + (*row - first) * L;
      if (stop + 2 * L > size || is_converted()) {
        std::memmove(block + at, from + at, 4 * (stop - at));
        continue;
      }
      int32_t* const to = block;
      int64_t i = at;
      do Store(to + i, Load(from + i)), Store(to + i + L, Load(from + i + L));
      while ((i += 2 * L) < stop);
    }
  }

  void Close() const {
    if (!is_result || !is_converted()) return;
    WithCompute(array.type, true, [&](auto zero) {
      WriteAs(reinterpret_cast<decltype(zero)*>(block), array, begin / words, size / words);
    });
  }

  void Read(int64_t first, int64_t count, int32_t* to) const {
    WithCompute(array.type, true, [&](auto zero) {
      ReadAs(array, first / words, count / words, reinterpret_cast<decltype(zero)*>(to));
    });
  }

  // Calls f with a zero of an integer type that is as large as an element.
  template <class F>
  INLINE void WithElement(F f) const {
    words == 2 ? f(int64_t{}) : f(int32_t{});
  }
};

}  // namespace
}  // namespace jragged
