// Splits rows among threads by their elements.
//
// Short rows are handed out whole, in blocks that fit the cache. A long row is cut into pieces at fixed distances from
// its start, which any thread may take. So no result depends on the number of threads, or on where its row lies.
#pragma once

#include "staging.h"
#include "stream.h"

namespace jragged {
namespace {

constexpr int64_t kBlockRows = 1024;
constexpr int64_t kTaskElements = 1 << 16;

template <class F>
void ParallelFor(const Call& call, int64_t count, F f) {
  RunTasks(
      call, count, [](void* context, int64_t i) { (*static_cast<F*>(context))(i), FinishStreaming(); }, &f);
}

// Calls f(begin, end) on consecutive parts of [0, count).
template <class F>
void ParallelRanges(const Call& call, int64_t count, int64_t size, F f) {
  ParallelFor(call, DivideUp(count, size), [&](int64_t i) { f(i * size, Least(count, (i + 1) * size)); });
}

// The first row from `low` to `high` before which the rows cost at least `least`.
template <class F>
int64_t FirstToCost(int64_t least, int64_t low, int64_t high, F cost_before) {
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    cost_before(middle) < least ? low = middle + 1 : high = middle;
  }
  return low;
}

void Zero(const Call& call, const Array& array, int64_t begin, int64_t end) {
  const int64_t bytes = ItemBytes(array);
  if (Blank(array.data + begin * bytes, (end - begin) * bytes)) return;
  const bool streams = IsWorthStreaming(array.rows * bytes);
  ParallelRanges(call, (end - begin) * bytes, 1 << 20, [&](int64_t from, int64_t to) {
    char* const first = array.data + begin * bytes + from;
    streams ? Stream(first, nullptr, to - from) : void(std::memset(first, 0, to - from));
  });
}

void RequireOrdered(const int32_t* offsets, int64_t rows, int64_t capacity) {
  int32_t bad = offsets[0] < 0 || offsets[rows] > capacity;
  for (int64_t i = 0; i < rows; ++i) bad |= offsets[i + 1] < offsets[i];
  if (bad) throw Garbage();
}

// How many of `most` rows end by `reach`. It checks those, and the first in any case, as RequireOrdered does.
INLINE int64_t RowsThatFit(const int32_t* offsets, int64_t most, int64_t reach, int64_t capacity) {
  constexpr int L = kLanes<int32_t>;
  Vec<int32_t> falls = {};
  int64_t count = 0;
  for (; count + 4 * L <= most && offsets[count + 4 * L] <= reach; count += 4 * L) {
    Fetch(offsets + count + kBlockRows), Fetch(offsets + count + kBlockRows + 2 * L);
    UNROLL for (int k = 0; k < 4; ++k) falls |= Load(offsets + count + k * L + 1) < Load(offsets + count + k * L);
  }
  const int64_t checked = count;
  UNROLL for (int step = 2 * L; step; step /= 2) {
    const int64_t more = Least(count + step, most);
    count = offsets[more] <= reach ? more : count;
  }
  if (offsets[0] < 0 || LaneBits(falls)) throw Garbage();
  RequireOrdered(offsets + checked, Most<int64_t>(count, 1) - checked, capacity);
  return count;
}

// Whole rows, or one piece of a long row, which then looks like a single row.
struct Block {
  const int32_t* offsets;  // rows + 1 of them.
  int64_t rows;
  int64_t row;         // The first row's number.
  int64_t slot;        // Where per-row results go: the row's number, or the piece's.
  int64_t position;    // Where in its row a piece starts.
  int64_t slot_limit;  // This thread owns the slots, and the items, from this block's up to these.
  int64_t item_limit;

  INLINE int64_t begin() const { return offsets[0]; }
  INLINE int64_t end() const { return offsets[rows]; }
  INLINE int64_t items() const { return end() - begin(); }
};

class Rows;

// The blocks that one thread works through: for (Block block; task.Next(block);).
class Task {
 public:
  Task(Rows& rows, int64_t next, int64_t end, bool pieces) : rows_(rows), next_(next), end_(end), pieces_(pieces) {}
  bool Next(Block& block);

 private:
  Rows& rows_;
  int64_t next_, end_;
  bool pieces_;
};

class Rows {
 public:
  struct Piece {
    int32_t offsets[2], row, position;
  };

  // `values` gives the capacity and the width.
  Rows(const Call& call, const Array& offsets, const Array& values)
      : call_(call),
        offsets_(Elements<int32_t>(offsets)),
        count_(offsets.rows - 1),
        capacity_(values.rows),
        width_(values.width),
        limit_(width_ == 1 ? 4096 : Clamp(65536 / width_, 16, 256)),
        long_(capacity_ / limit_ + 1) {
    if (begin() < 0 || begin() > end() || end() > capacity_) throw Garbage();
  }

  int64_t begin() const { return offsets_[0]; }
  int64_t end() const { return offsets_[count_]; }
  int64_t pieces() const { return piece_count_; }
  const Piece& piece(int64_t i) const { return pieces_[i]; }
  bool StartsRow(int64_t piece) const { return pieces_[piece].position == 0; }
  bool EndsRow(int64_t piece) const { return piece + 1 == piece_count_ || StartsRow(piece + 1); }

  // Runs body(task) over all short rows, and notes the long ones. Call it first.
  template <class F>
  void ForShort(F body) {
    Split([](void* context, Task& task) { (*static_cast<F*>(context))(task); }, &body);
  }

  // Runs body(task) over the pieces of all long rows.
  template <class F>
  void ForPieces(F body) {
    ParallelRanges(call_, piece_count_, Most<int64_t>(1, kTaskElements / (limit_ * width_)), [&](int64_t a, int64_t b) {
      Task task(*this, a, b, true);
      body(task);
    });
  }

  // Runs body(task) over all rows, and never cuts one.
  template <class F>
  void ForWhole(F body) {
    whole_ = true;
    ForShort(body);
  }

  // Zeros the slots of a result that belong to no row.
  void ZeroSpares(const Array& out) const {
    Zero(call_, out, 0, begin());
    Zero(call_, out, end(), out.rows);
  }

 private:
  friend class Task;

  int64_t Cost(int64_t row) const { return (int64_t{offsets_[row]} - begin() + 2 * row) * width_; }

  void Split(void (*body)(void*, Task&), void* context) {
    // Sorting and the like do more for each element, so smaller tasks repay a thread.
    const int64_t total = Cost(count_), size = whole_ ? kTaskElements / 4 : kTaskElements;
    const int64_t tasks = Clamp(total / size, 1, 24 * Most(call_.threads, 1));
    auto cost = [this](int64_t row) { return Cost(row); };
    Buffer<int64_t> bounds(tasks + 1);
    bounds[0] = 0;
    for (int64_t i = 1; i <= tasks; ++i) {
      bounds[i] = i == tasks ? count_ : FirstToCost(total / tasks * i, bounds[i - 1], count_, cost);
      if (offsets_[bounds[i]] < offsets_[bounds[i - 1]]) throw Garbage();
    }
    ParallelFor(call_, tasks, [&](int64_t i) {
      Task task(*this, bounds[i], bounds[i + 1], false);
      body(context, task);
    });
    pieces_.Reserve(long_count_ ? capacity_ / limit_ + long_count_ : 0);
    for (int64_t i = 0; i < long_count_; ++i) {
      const int64_t row = long_[i], start = offsets_[row], stop = offsets_[row + 1];
      for (int64_t at = start; at < stop; at += limit_) {
        pieces_[piece_count_++] = {{int32_t(at), int32_t(Least(at + limit_, stop))}, int32_t(row), int32_t(at - start)};
      }
    }
  }

  const Call& call_;
  const int32_t* offsets_;
  int64_t count_, capacity_, width_;
  int64_t limit_;  // The most items in a block or piece. It also bounds how many are summed in sequence.
  bool whole_ = false;
  Buffer<int32_t> long_;
  int64_t long_count_ = 0;
  Buffer<Piece> pieces_;
  int64_t piece_count_ = 0;
};

bool Task::Next(Block& block) {
  if (pieces_) {
    if (next_ == end_) return false;
    const Rows::Piece& piece = rows_.pieces_[next_];
    block = {piece.offsets, 1, piece.row, next_, piece.position, end_, piece.offsets[1]};
    // The rest of this row that this task will write is its own too.
    if (next_ + 1 < end_ && !rows_.EndsRow(next_)) block.item_limit = rows_.pieces_[next_ + 1].offsets[1];
    ++next_;
    return true;
  }
  const int64_t item_limit = rows_.offsets_[end_];
  while (next_ < end_) {
    const int32_t* offsets = rows_.offsets_ + next_;
    const int64_t count = RowsThatFit(offsets, Least(kBlockRows, end_ - next_), offsets[0] + rows_.limit_, item_limit);
    if (count == 0 && !rows_.whole_) {
      rows_.long_[__atomic_fetch_add(&rows_.long_count_, 1, __ATOMIC_RELAXED)] = int32_t(next_++);
      continue;
    }
    block = {offsets, Most<int64_t>(count, 1), next_, next_, 0, end_, item_limit};
    next_ += block.rows;
    return true;
  }
  return false;
}

}  // namespace
}  // namespace jragged
