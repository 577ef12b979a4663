// Runs a loop that `jragged/_fuse` has generated. The loop is scalar code on vectors of kAbreast lanes, and this file
// decides what the lanes are and brings them their data. So the generated code never sees an offset into a buffer.
//
// Usually each lane is a row. Rows of about one length are grouped, and their items are transposed into scratch memory.
// If items are wide, the lanes are neighbouring columns of one row, and the loop works in place.
#pragma once

#include "rows.h"

namespace jragged {
namespace {

constexpr int kAbreast = 16;

// An operand, a result or a temporary of the loop. Each has a character in the attribute "roles".
struct Port {
  enum Role : char { kOffsets = 'o', kShared = 's', kRow = 'r', kSpill = 't' };  // An item array has its axis's digit.
  char role = 0;
  bool is_result = false;
  Array array = {};
  const int32_t* offsets = nullptr;  // Of an axis, or of the axis of an item array.
  int64_t* longest = nullptr;        // On that axis, in the group.
  const int32_t* block = nullptr;    // An operand's data, from the block's first row on.
  const int32_t* ahead = nullptr;    // The part of the next block to ask for next.
  Buffer<int32_t> lanes, staged;

  bool has_items() const { return role <= '9'; }
};

template <int kOdd>
struct Unzip {
  static constexpr int From(int i, int) { return 2 * i + kOdd; }
};

// The rows of one lane each. Those that the block lacks repeat its last.
struct Abreast {
  int32_t rows[kAbreast];
};

class Worker {
 public:
  Worker(const Call& call, Loop loop)
      : loop_(loop), limit_(Integer(call, "limit")), columns_(Integer(call, "columns")) {
    const char* roles = Text(call, "roles");
    count_ = int(std::strlen(roles));
    const int arrays = count_ - int(Integer(call, "spills"));
    if (count_ > kMostPorts) throw Garbage();
    for (int i = 0; i < count_; ++i) {
      Port& port = ports_[i];
      port.role = roles[i], port.is_result = i >= call.operands && i < arrays;
      if (i < arrays) port.array = call.in[i];
      const int axis = port.has_items() ? port.role - '0' : i;
      if (port.has_items() || port.role == Port::kOffsets) {
        port.offsets = Elements<int32_t>(call.in[axis]), port.longest = longest_ + axis;
      }
      if (port.array.type == Type::kF32) port.array.type = Type::kI32;  // Floats are moved as their bits.
      if (port.role == Port::kShared) {
        port.array.width *= std::exchange(port.array.rows, 1);
        ReadAs(port.array, 0, port.array.width, port.staged.Reserve(port.array.width));
      }
      axes_ += port.role == Port::kOffsets;
    }
  }

  void Run(int64_t first, int64_t end) {
    first_ = first, end_ = end;
    for (int i = 0; i < count_; ++i) Open(ports_[i]);
    columns_ ? ByColumns() : ByRows();
    for (int i = 0; i < count_; ++i) {
      if (ports_[i].is_result) Close(ports_[i]);
    }
  }

  static constexpr int kMostPorts = 128, kMostRows = 512;

 private:
  static constexpr int L = kLanes<int32_t>;

  // The block's slots in an array, as elements.
  int64_t Begin(const Port& port) const {
    return (port.has_items() ? port.offsets[first_] : first_) * port.array.width;
  }
  int64_t End(const Port& port) const { return (port.has_items() ? port.offsets[end_] : end_) * port.array.width; }
  static bool IsBool(const Port& port) { return port.array.type == Type::kBool; }

  void Open(Port& port) {
    if (port.role == Port::kOffsets) {
      RequireOrdered(port.offsets + first_, end_ - first_, INT32_MAX);
      int32_t most = 0;
      for (int64_t row = first_; row < end_; ++row) most = Most(most, port.offsets[row + 1] - port.offsets[row]);
      if (most > limit_) throw Garbage();  // So a block of narrow items has fewer than 2³¹ elements.
      *port.longest = most;
    }
    if (!port.has_items() && port.role != Port::kRow) return;
    const int64_t begin = Begin(port), size = End(port) - begin, all = port.array.rows * port.array.width;
    if (begin + size > all) throw Garbage();
    if (port.is_result) {
      // A row of a transposed result is written in whole vectors, so each has room after it.
      port.staged.Reserve(size + (end_ - first_ + 1) * L);
    } else if (IsBool(port) || begin + size + L > all) {
      ReadAs(port.array, begin, size, port.staged.Reserve(size + 1));
      port.block = port.staged;
    } else {
      port.block = Elements<int32_t>(port.array) + begin;
    }
    port.ahead = IsBool(port) ? port.staged : Elements<int32_t>(port.array) + begin + size;
  }

  // Whether the loop, or the scatter after it, writes this result where it belongs.
  bool IsDirect(const Port& port) const { return !IsBool(port) && (columns_ || !port.has_items()); }
  int32_t* Target(Port& port) const {
    return IsDirect(port) ? Elements<int32_t>(port.array) + Begin(port) : port.staged;
  }

  void Close(Port& port) {
    if (IsDirect(port)) return;
    int32_t* const staged = port.staged;
    const int64_t begin = Begin(port), size = End(port) - begin, width = port.array.width;
    int32_t* const target = IsBool(port) ? staged : Elements<int32_t>(port.array) + begin;
    for (int64_t row = first_; row < end_ && port.has_items() && !columns_; ++row) {
      const int64_t at = port.offsets[row] * width - begin, stop = port.offsets[row + 1] * width - begin;
      const int32_t* from = staged + (row - first_) * L;
      if (stop + 2 * L > size || target == staged) {
        std::memmove(target + at, from + at, 4 * (stop - at));
        continue;
      }
      int64_t i = at;
      do Store(target + i, Load(from + i)), Store(target + i + L, Load(from + i + L));
      while ((i += 2 * L) < stop);
    }
    if (IsBool(port)) WriteAs<int32_t>(staged, port.array, begin, size);
  }

  // An axis is three vectors: each lane's first slot, its length, and the number of live slots in the whole buffer.
  void Describe(int axis, const Abreast& group) {
    Port& port = ports_[axis];
    int32_t* __restrict to = port.lanes.Reserve(3 * kAbreast);
    const int32_t *offsets = port.offsets, total = offsets[port.array.rows - 1];
    Vec<int32_t> most = Splat(1);  // A loop always takes one step.
    UNROLL for (int lane = 0; lane < kAbreast; lane += L) {
      // A row's start and its end are one load.
      Vec<int64_t> pairs[2];
      UNROLL for (int i = 0; i < L; ++i) {
        int64_t pair;
        std::memcpy(&pair, offsets + group.rows[lane + i], sizeof pair);
        pairs[2 * i / L][i % (L / 2)] = pair;
      }
      const auto low = Vec<int32_t>(pairs[0]), high = Vec<int32_t>(pairs[1]);
      const Vec<int32_t> starts = Shuffle<Unzip<0>>(low, high), lengths = Shuffle<Unzip<1>>(low, high) - starts;
      Store(to + lane, starts), Store(to + kAbreast + lane, lengths), Store(to + 2 * kAbreast + lane, Splat(total));
      most = Most(most, lengths);
    }
    *port.longest = Across<Max>(most)[0], data_[axis] = to;
  }

  void ReserveSpills() {
    int64_t most = 1;
    for (int axis = 0; axis < axes_; ++axis) most = Most(most, longest_[axis]);
    for (int i = count_ - 1; ports_[i].role == Port::kSpill; --i) {
      data_[i] = ports_[i].lanes.Reserve(most * kAbreast), strides_[i] = 4 * kAbreast;
    }
  }

  // Sorts the block's rows into 32 classes of length, longest first.
  void Order(int32_t* order) {
    const int count = int(end_ - first_);
    int32_t keys[kMostRows] = {}, starts[33] = {};
    int64_t most = 0;
    for (int axis = 0; axis < axes_; ++axis) {
      const int32_t* offsets = ports_[axis].offsets + first_;
      for (int i = 0; i < count; ++i) keys[i] += offsets[i + 1] - offsets[i];
      most += longest_[axis];
    }
    int shift = 0;
    while (most >> shift > 31) ++shift;
    for (int i = 0; i < count; ++i) ++starts[1 + (keys[i] = 31 - (keys[i] >> shift))];
    for (int i = 0; i < 32; ++i) starts[i + 1] += starts[i];
    for (int i = 0; i < count; ++i) order[starts[keys[i]]++] = int32_t(first_ + i);
    for (int i = count; i % kAbreast; ++i) order[i] = order[count - 1];
  }

  // Moves a group's items between the block and the lanes, L rows by L elements at a time. A row that has ended stays
  // at its end, which is readable, and in a result is the room after the row.
  template <bool kOut>
  void Transposed(Port& port, int axis, const Abreast& group) {
    const int32_t *described = ports_[axis].lanes, *ahead = port.ahead;
    const int32_t width = int32_t(port.array.width), first = port.offsets[first_];
    int32_t* const block = kOut ? port.staged : const_cast<int32_t*>(port.block);
    for (int lane = 0; lane < kAbreast; lane += L) {
      int32_t* lanes = port.lanes + lane;
      const Vec<int32_t> sizes = Load(described + kAbreast + lane) * width;
      Vec<int32_t> starts = (Load(described + lane) - first) * width;
      if (kOut) starts += (Load(group.rows + lane) - int32_t(first_)) * L;
      for (int32_t at = 0, most = Across<Max>(sizes)[0]; at < most; at += L, lanes += L * kAbreast) {
        uint32_t places[L];
        Store(places, starts + Least(sizes, Splat(at)));
        asm("" : "+m"(places));  // Loading these again is cheaper than taking lanes apart.
        Vec<int32_t> v[L];
        UNROLL for (int i = 0; i < L; ++i) v[i] = Load(kOut ? lanes + i * kAbreast : block + places[i]);
        Transpose(v);
        UNROLL for (int i = 0; i < L; ++i) Store(kOut ? block + places[i] : lanes + i * kAbreast, v[i]);
        if (kOut) continue;
        UNROLL for (int i = 0; i < L * L; i += 16) Fetch(ahead + i);
        ahead += Least(L, most - at) * L;
      }
    }
    port.ahead = ahead;
  }

  void ByRows() {
    int32_t order[kMostRows];
    Order(order);
    for (int64_t done = 0; done < end_ - first_; done += kAbreast) {
      Abreast group;
      std::memcpy(group.rows, order + done, sizeof group.rows);
      for (int axis = 0; axis < axes_; ++axis) Describe(axis, group);
      ReserveSpills();
      for (int i = axes_; i < count_ && ports_[i].role != Port::kSpill; ++i) Bring(i, group);
      loop_(data_, strides_);
      for (int i = axes_; i < count_; ++i) {
        Port& port = ports_[i];
        if (!port.is_result) continue;
        if (port.has_items()) {
          Transposed<true>(port, port.role - '0', group);
          continue;
        }
        int32_t *target = Target(port), *lanes = port.lanes;
        for (int64_t k = 0, width = port.array.width; k < width; ++k, lanes += kAbreast) {
          UNROLL for (int lane = 0; lane < kAbreast; ++lane) target[(group.rows[lane] - first_) * width + k] =
              lanes[lane];
        }
      }
    }
  }

  void Bring(int i, const Abreast& group) {
    Port& port = ports_[i];
    const int64_t width = port.array.width;
    int32_t* lanes = port.lanes.Reserve(((port.has_items() ? *port.longest : 1) * width + L) * kAbreast);
    data_[i] = lanes, strides_[i] = 4 * kAbreast * width;
    if (port.is_result) return;
    if (port.has_items()) return Transposed<false>(port, port.role - '0', group);
    for (int64_t k = 0; k < width; ++k, lanes += kAbreast) {
      if (port.role == Port::kShared) {
        Fill(lanes, port.staged[k]);
      } else {
        UNROLL for (int lane = 0; lane < kAbreast; ++lane) lanes[lane] =
            port.block[(group.rows[lane] - first_) * width + k];
      }
    }
  }

  static INLINE void Fill(int32_t* lanes, int32_t x) {
    UNROLL for (int k = 0; k < kAbreast; k += L) Store(lanes + k, Splat(x));
  }

  // The last columns overlap those before them, so that no lane is idle. An array of width 1 is the same in all lanes.
  void ByColumns() {
    for (int64_t row = first_; row < end_; ++row) {
      Abreast group;
      Fill(group.rows, int32_t(row));
      for (int axis = 0; axis < axes_; ++axis) Describe(axis, group);
      ReserveSpills();
      int32_t* narrow[kMostPorts];  // Where a result of width 1 goes.
      int64_t counts[kMostPorts];
      bool moves[kMostPorts] = {};
      for (int i = axes_; i < count_ && ports_[i].role != Port::kSpill; ++i) {
        Port& port = ports_[i];
        const bool is_shared = port.role == Port::kShared;
        const int64_t width = port.array.width;
        const int64_t count = counts[i] = port.has_items() ? port.offsets[row + 1] - port.offsets[row] : 1;
        int32_t* own = is_shared ? port.staged : port.is_result ? Target(port) : const_cast<int32_t*>(port.block);
        if (!is_shared) own += (port.has_items() ? port.offsets[row] : row) * width - Begin(port);
        if ((moves[i] = width > 1 && count)) {
          data_[i] = own, strides_[i] = 4 * width;
          if (port.has_items()) Lookahead(port.array, port.offsets[row + 1]).Advance(count * width);
          continue;
        }
        data_[i] = port.lanes.Reserve((count + 1) * kAbreast), strides_[i] = 4 * kAbreast, narrow[i] = own;
        for (int64_t j = 0; j < count && !port.is_result; ++j) Fill(data_[i] + j * kAbreast, own[j]);
      }
      for (int64_t column = 0, step = 0; column + kAbreast <= columns_; column += Most<int64_t>(step, 1)) {
        loop_(data_, strides_);
        step = Least<int64_t>(kAbreast, columns_ - kAbreast - column);
        for (int i = axes_; i < count_; ++i) data_[i] += moves[i] ? step : 0;
      }
      for (int i = axes_; i < count_; ++i) {
        for (int64_t j = 0; ports_[i].is_result && !moves[i] && j < counts[i]; ++j)
          narrow[i][j] = data_[i][j * kAbreast];
      }
    }
  }

  const Loop loop_;
  const int64_t limit_;    // The longest row that the caller may bring. Scratch memory is kAbreast times that.
  const int64_t columns_;  // The width of wide items, or 0 if the lanes are rows.
  int count_ = 0, axes_ = 0;
  int64_t first_ = 0, end_ = 0;
  Port ports_[kMostPorts];
  int32_t* data_[kMostPorts];
  int64_t strides_[kMostPorts], longest_[10];
};

// The operands are the offsets of each axis, and then the arrays that the loop reads.
void Generated(const Call& call) {
  const Loop loop = FindLoop(Text(call, "loop"));
  const char* roles = Text(call, "roles");
  const int64_t rows = call.in[0].rows - 1, threads = Most(call.threads, 1);
  int64_t elements = 2 * rows;
  for (int i = 0; roles[i]; ++i) {
    if (roles[i] > '9') continue;
    const int32_t* offsets = Elements<int32_t>(call.in[roles[i] - '0']);
    if (offsets[0] < 0 || offsets[0] > offsets[rows] || offsets[rows] > call.in[i].rows) throw Garbage();
    elements += offsets[rows] * call.in[i].width;
    if (i >= call.operands)
      Zero(call, call.in[i], 0, offsets[0]), Zero(call, call.in[i], offsets[rows], call.in[i].rows);
  }
  // A block should stay in the cache, and still have enough rows for those of one length to find each other.
  const int64_t fitting = Clamp(kTaskElements * rows / elements, 8 * kAbreast, Worker::kMostRows);
  const int64_t block = DivideUp(Clamp(rows / (4 * threads), 1, fitting), kAbreast) * kAbreast;
  const int64_t tasks = Clamp(elements / kTaskElements, 1, 12 * threads);
  ParallelRanges(call, rows, DivideUp(rows, tasks * block) * block, [&](int64_t first, int64_t end) {
    Worker worker(call, loop);
    for (; first < end; first += block) worker.Run(first, Least(first + block, end));
  });
}

}  // namespace
}  // namespace jragged
