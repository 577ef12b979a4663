// The arrays of a generated loop, a block of rows at a time, with the room around them that the loop needs.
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
  int64_t begin = 0, size = 0;       // The block's elements.
  int32_t* block = nullptr;          // Where those are read, or should end up.
  const int32_t* ahead = nullptr;    // The part of the next block to ask for next.
  int placed = 0;                    // How many of the block's first rows a transposed result has written in place.
  Buffer<int32_t> lanes, staged;

  bool has_items() const { return role <= '9'; }
  bool is_bool() const { return array.type == Type::kBool; }
  int64_t Start(int64_t row) const { return (has_items() ? offsets[row] : row) * array.width; }
  int32_t* Of(int64_t row) const { return role == kShared ? staged : block + (Start(row) - begin); }

  bool HasRoomAfter(int64_t row) const { return Start(row + 1) + L <= begin + size; }

  // An operand can then be read `margin` elements past either end of the block.
  void Open(int64_t first, int64_t end, int64_t margin) {
    const int64_t all = array.rows * array.width;
    begin = Start(first), size = Start(end) - begin, block = Elements<int32_t>(array) + begin, ahead = block + size;
    if (begin + size > all) throw Garbage();
    if (is_result) {
      // A row of a transposed result is staged in whole vectors, so each has room after it.
      staged.Reserve(size + (end - first + 1) * L);
      placed = 0;
      if (is_bool()) block = staged;
    } else if (is_bool() || begin < margin || begin + size + margin > all) {
      ReadAs(array, begin, size, block = staged.Reserve(size + 2 * margin + 1) + margin);
    }
    if (is_bool()) ahead = staged;
  }

  // Moves the rest of these rows of a transposed result to their places. It may write over any later row of the block.
  void Pack(int64_t first, const int32_t* rows, int count) const {
    for (const int32_t* row = rows + placed; row < rows + count; ++row) {
      const int64_t at = offsets[*row] * array.width - begin, stop = offsets[*row + 1] * array.width - begin;
      const int32_t* from = staged + (*row - first) * L;
      if (stop + 2 * L > size || is_bool()) {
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
    if (is_result && is_bool()) WriteAs<int32_t>(staged, array, begin, size);
  }
};

}  // namespace
}  // namespace jragged
