// Runs a loop that `jragged/_fuse` has generated. The loop is scalar code on vectors of kAbreast lanes, and this file
// decides what the lanes are and brings them their data. So the generated code never sees an offset into a buffer.
//
// Usually each lane is a row. Rows of about one length are grouped, and their items are transposed into scratch memory.
// If items are wide, the lanes are neighbouring columns of one row, and the loop works in place. So does a loop's
// second form, whose lanes are neighbouring positions. A row's own lengths choose the form, so no other row changes its
// result.
#pragma once

#include "ports.h"

namespace jragged {
namespace {

// The rows of one lane each. Those that the block lacks repeat its last.
struct Abreast {
  int32_t rows[kAbreast];
  bool in_order = false;  // They follow each other.

  // The entries of `array` for a vector of lanes.
  template <class T>
  INLINE Vec<T> Of(const T* array, int lane, int64_t stride = 1) const {
    if (in_order && stride == 1) return Load(array + rows[lane]);
    return Picked(array, rows + lane, stride, std::make_integer_sequence<int, kLanes<T>>());
  }
  template <class T, int... I>
  static INLINE Vec<T> Picked(const T* array, const int32_t* at, int64_t stride, std::integer_sequence<int, I...>) {
    return Vec<T>{array[at[I] * stride]...};
  }
};

class Worker {
 public:
  Worker(const Call& call, Loop loop, Loop along)
      : loop_(loop),
        along_(along),
        limit_(Integer(call, "limit")),
        columns_(Integer(call, "columns")),
        idle_(Integer(call, "idle")) {
    const char* roles = Text(call, "roles");
    count_ = int(std::strlen(roles));
    arrays_ = count_ - int(Integer(call, "spills"));
    if (count_ > kMostPorts) throw Garbage();
    for (int i = 0; i < count_; ++i) {
      Port& port = ports_[i];
      port.role = roles[i], port.is_result = i >= call.operands && i < arrays_;
      if (i < arrays_) port.array = call.in[i];
      const int axis = port.has_items() ? port.role - '0' : i;
      if (port.has_items() || port.role == Port::kOffsets) port.offsets = Elements<int32_t>(call.in[axis]);
      WithCompute(port.array.type, true, [&](auto zero) { port.words = sizeof zero / 4; });
      if (port.role == Port::kShared) {
        port.array.width *= std::exchange(port.array.rows, 1);
        port.Read(0, port.pitch(), port.staged.Reserve(port.pitch()));
      }
      axes_ += port.role == Port::kOffsets;
    }
  }

  void Run(int64_t first, int64_t end) {
    first_ = first, end_ = end;
    Measure();
    for (int i = axes_; i < arrays_; ++i) {
      Port& port = ports_[i];
      if (port.role != Port::kShared) port.Open(first, end, along_ ? kAbreast * port.pitch() : L);
    }
    if (columns_) {
      ByColumns();
    } else {
      int32_t shorts[kMostRows], longs[kMostRows];
      const int32_t bound = along_ ? kAlongFrom * axes_ : INT32_MAX;
      int few = 0, many = 0;
      if (most_ < bound) {
        for (few = 0; few < end - first; ++few) shorts[few] = int32_t(first + few);
      }
      for (int i = few; i < end - first; ++i) {
        shorts[few] = longs[many] = int32_t(first + i), few += sizes_[i] < bound, many += sizes_[i] >= bound;
      }
      if (few) ByRows(shorts, few, Least(most_, bound - 1));
      if (many) ByPositions(longs, many);
    }
    for (int i = axes_; i < arrays_; ++i) ports_[i].Close();
  }

  static constexpr int kMostPorts = 128, kMostRows = 512, kMostAxes = 10;

 private:
  static constexpr int L = kLanes<int32_t>;
  static constexpr int kMostWords = 2;   // In an element. A spill has room for either size.
  static constexpr int kAlongFrom = 32;  // The mean length of a row's axes.

  // Checks the block's offsets, and sums each row's lengths.
  void Measure() {
    const int count = int(end_ - first_);
    int32_t* __restrict sizes = sizes_;
    std::memset(sizes, 0, count * sizeof *sizes), most_ = total_ = 0;
    for (int axis = 0; axis < axes_; ++axis) {
      const int32_t* offsets = ports_[axis].offsets + first_;
      RequireOrdered(offsets, count, INT32_MAX);
      int32_t most = 0;
      for (int i = 0; i < count; ++i) {
        const int32_t length = offsets[i + 1] - offsets[i];
        sizes[i] += length, most = Most(most, length);
      }
      if (most > limit_) throw Garbage();  // So a block of narrow items has fewer than 2³¹ words.
      most_ += most, total_ += offsets[count] - offsets[0];
    }
  }

  // An axis is three vectors: each lane's first slot, its length, and the number of live slots in the whole buffer.
  void Describe(int axis, const Abreast& group) {
    Port& port = ports_[axis];
    int32_t* __restrict to = port.lanes.Reserve(3 * kAbreast);
    const int32_t *offsets = port.offsets, total = offsets[port.array.rows - 1];
    Vec<int32_t> most = Splat(1);  // A loop always takes one step.
    UNROLL for (int lane = 0; lane < kAbreast; lane += L) {
      const Vec<int32_t> starts = group.Of(offsets, lane), lengths = group.Of(offsets + 1, lane) - starts;
      Store(to + lane, starts), Store(to + kAbreast + lane, lengths), Store(to + 2 * kAbreast + lane, Splat(total));
      most = Most(most, lengths);
    }
    longest_[axis] = Across<Max>(most)[0], data_[axis] = to;
  }

  void ReserveSpills() {
    int64_t most = 1;
    for (int axis = 0; axis < axes_; ++axis) most = Most(most, longest_[axis]);
    for (int i = arrays_; i < count_; ++i) data_[i] = ports_[i].lanes.Reserve(kMostWords * most * kAbreast);
  }

  // Sorts rows whose sizes are at most `most` into 32 classes, longest first.
  void Order(const int32_t* rows, int count, int32_t most, int32_t* order) {
    int32_t keys[kMostRows], starts[33] = {};
    int shift = 0;
    while (most >> shift > 31) ++shift;
    for (int i = 0; i < count; ++i) ++starts[1 + (keys[i] = 31 - (sizes_[rows[i] - first_] >> shift))];
    for (int i = 0; i < 32; ++i) starts[i + 1] += starts[i];
    for (int i = 0; i < count; ++i) order[starts[keys[i]]++] = rows[i];
  }

  // Moves a group's items between the block and the lanes, a vector from each of L rows at a time. A row that has
  // ended stays at its end, which is readable. In a result that is the room after the row, or else the first L words of
  // later rows, which are therefore written last.
  template <bool kOut, class T>
  void Transposed(Port& port, const Abreast& group) {
    constexpr int N = kLanes<T>, kWords = L / N;
    const int32_t *described = ports_[port.role - '0'].lanes, *ahead = port.ahead;
    const int32_t width = int32_t(port.pitch()), first = port.offsets[first_];
    const bool is_staged = kOut && !(group.in_order && port.HasRoomAfter(group.rows[kAbreast - 1]));
    int32_t* const block = is_staged ? port.staged : port.block;
    if (kOut && !is_staged) port.placed += kAbreast;
    for (int lane = 0; lane < kAbreast; lane += L) {
      const Vec<int32_t> sizes = Load(described + kAbreast + lane) * width;
      Vec<int32_t> starts = (Load(described + lane) - first) * width;
      if (is_staged) starts += (Load(group.rows + lane) - int32_t(first_)) * L;
      for (int32_t done = 0, most = Across<Max>(sizes)[0]; done < most; done += L) {
        const int32_t at = kOut ? ((most - 1) & -L) - done : done;
        uint32_t places[L];
        Store(places, starts + Least(sizes, Splat(at)));
        asm("" : "+m"(places));  // Loading these again is cheaper than taking lanes apart.
        UNROLL for (int part = 0; part < L; part += N) {
          T* const lanes = reinterpret_cast<T*>(port.lanes + (lane + part) * kWords + int64_t{at} * kAbreast);
          const auto in_row = [&](int i) LAMBDA { return reinterpret_cast<T*>(block + places[part + i]); };
          Vec<T> v[N];
          UNROLL for (int i = 0; i < N; ++i) v[i] = Load(kOut ? lanes + i * kAbreast : in_row(i));
          Transpose(v);
          UNROLL for (int i = 0; i < N; ++i) Store(kOut ? in_row(i) : lanes + i * kAbreast, v[i]);
        }
        if (kOut) continue;
        UNROLL for (int i = 0; i < L * L; i += 16) Fetch(ahead + i);
        ahead += Least(L, most - at) * L;
      }
    }
    port.ahead = ahead;
  }

  void ByRows(const int32_t* rows, int count, int32_t most) {
    int32_t order[kMostRows];
    const bool sorts = count < end_ - first_ || int64_t{most} * count - total_ > idle_ * axes_ * count;
    sorts ? Order(rows, count, most, order) : void(std::memcpy(order, rows, count * sizeof *rows));
    for (int i = count; i % kAbreast; ++i) order[i] = order[count - 1];
    for (int done = 0; done < count; done += kAbreast) {
      Abreast group;
      std::memcpy(group.rows, order + done, sizeof group.rows);
      group.in_order = !sorts && done + kAbreast <= count;
      for (int axis = 0; axis < axes_; ++axis) Describe(axis, group);
      ReserveSpills();
      for (int i = axes_; i < arrays_; ++i) {
        ports_[i].WithElement([&](auto zero) LAMBDA { Bring<decltype(zero)>(i, group); });
      }
      loop_(data_, strides_);
      for (Port* port = ports_ + axes_; port < ports_ + arrays_; ++port) {
        if (port->is_result) port->WithElement([&](auto zero) LAMBDA { Deliver<decltype(zero)>(*port, group); });
      }
    }
    for (int i = axes_; i < arrays_; ++i) {
      if (ports_[i].is_result && ports_[i].has_items()) ports_[i].Pack(first_, rows, count);
    }
  }

  // Makes room for a port's lanes, and fills those of an operand.
  template <class T>
  void Bring(int i, const Abreast& group) {
    Port& port = ports_[i];
    const int64_t width = port.array.width, positions = port.has_items() ? longest_[port.role - '0'] : 1;
    data_[i] = port.lanes.Reserve((positions * port.pitch() + L) * kAbreast);
    if (port.is_result) return;
    if (port.has_items()) return Transposed<false, T>(port, group);
    T* lanes = reinterpret_cast<T*>(data_[i]);
    const T* const entries = reinterpret_cast<T*>(port.role == Port::kShared ? port.staged : port.block - port.begin);
    for (int64_t k = 0; k < width; ++k, lanes += kAbreast) {
      if (port.role == Port::kShared) {
        Fill(lanes, entries[k]);
      } else {
        UNROLL for (int lane = 0; lane < kAbreast; lane += kLanes<T>)
            Store(lanes + lane, group.Of(entries + k, lane, width));
      }
    }
  }

  // Takes a result from its lanes to its rows.
  template <class T>
  void Deliver(Port& port, const Abreast& group) {
    if (port.has_items()) return Transposed<true, T>(port, group);
    const int64_t width = port.array.width;
    const T* lanes = reinterpret_cast<T*>(static_cast<int32_t*>(port.lanes));
    if (group.in_order && width == 1) return void(std::memcpy(port.Of(group.rows[0]), lanes, sizeof(T) * kAbreast));
    T* const target = reinterpret_cast<T*>(port.block);
    for (int64_t k = 0; k < width; ++k, lanes += kAbreast) {
      UNROLL for (int lane = 0; lane < kAbreast; ++lane) target[(group.rows[lane] - first_) * width + k] = lanes[lane];
    }
  }

  template <class T>
  static INLINE void Fill(T* lanes, T x) {
    UNROLL for (int k = 0; k < kAbreast; k += kLanes<T>) Store(lanes + k, Splat(x));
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
      for (int i = axes_; i < arrays_; ++i) {
        Port& port = ports_[i];
        const int64_t width = port.array.width;
        const int64_t count = counts[i] = port.has_items() ? port.offsets[row + 1] - port.offsets[row] : 1;
        int32_t* own = port.Of(row);
        if ((moves[i] = width > 1 && count)) {
          data_[i] = own, strides_[i] = 4 * port.pitch();
          if (port.has_items()) Lookahead(port.array, port.offsets[row + 1]).Advance(count * width);
          continue;
        }
        data_[i] = port.lanes.Reserve((count + 1) * kAbreast * port.words);
        strides_[i] = 4 * kAbreast * port.words, narrow[i] = own;
        port.WithElement([&](auto zero) LAMBDA {
          using T = decltype(zero);
          T *const lanes = reinterpret_cast<T*>(data_[i]), *const entries = reinterpret_cast<T*>(own);
          for (int64_t j = 0; j < count && !port.is_result; ++j) Fill(lanes + j * kAbreast, entries[j]);
        });
      }
      for (int64_t column = 0, step = 0; column + kAbreast <= columns_; column += Most<int64_t>(step, 1)) {
        loop_(data_, strides_);
        step = Least<int64_t>(kAbreast, columns_ - kAbreast - column);
        for (int i = axes_; i < count_; ++i) data_[i] += moves[i] ? step * ports_[i].words : 0;
      }
      for (int i = axes_; i < arrays_; ++i) {
        if (!ports_[i].is_result || moves[i]) continue;
        ports_[i].WithElement([&](auto zero) LAMBDA {
          using T = decltype(zero);
          T *const lanes = reinterpret_cast<T*>(data_[i]), *const entries = reinterpret_cast<T*>(narrow[i]);
          for (int64_t j = 0; j < counts[i]; ++j) entries[j] = lanes[j * kAbreast];
        });
      }
    }
  }

  void ByPositions(const int32_t* rows, int count) {
    int32_t described[kMostAxes][3];
    for (int axis = 0; axis < axes_; ++axis) {
      data_[axis] = described[axis], described[axis][2] = ports_[axis].offsets[ports_[axis].array.rows - 1];
    }
    for (int i = arrays_; i < count_; ++i) {
      data_[i] = ports_[i].lanes.Reserve(kMostWords * (most_ + 2 * kAbreast)) + kMostWords * kAbreast;
    }
    for (const int32_t* row = rows; row < rows + count; ++row) {
      for (int axis = 0; axis < axes_; ++axis) {
        const int32_t* offsets = ports_[axis].offsets + *row;
        described[axis][0] = offsets[0], described[axis][1] = offsets[1] - offsets[0];
      }
      for (int i = axes_; i < arrays_; ++i) data_[i] = ports_[i].Of(*row);
      along_(data_, strides_);
    }
  }

  const Loop loop_, along_;  // The second is null if the loop has one form.
  const int64_t limit_;      // The longest row that the caller may bring. Scratch memory is kAbreast times that.
  const int64_t columns_;    // The width of wide items, or 0 if the lanes are rows.
  const int64_t idle_;       // Sorting pays if the longest row exceeds the mean by more.
  int axes_ = 0, arrays_ = 0, count_ = 0;    // Where the ports of the axes, of the arrays and of the spills end.
  int64_t first_ = 0, end_ = 0, total_ = 0;  // The block's rows, and the sum of their sizes.
  int32_t sizes_[kMostRows], most_ = 0;      // For each row of the block, the sum of its lengths; and a bound on those.
  Port ports_[kMostPorts];
  int32_t* data_[kMostPorts];
  int64_t strides_[kMostPorts], longest_[kMostAxes];  // The latter are of the group.
};

// The operands are the offsets of each axis, and then the arrays that the loop reads.
void Generated(const Call& call) {
  const Loop loop = FindLoop(Text(call, "loop"), 0);
  const Loop along = Integer(call, "forms") > 1 ? FindLoop(Text(call, "loop"), 1) : nullptr;
  const char* roles = Text(call, "roles");
  const int64_t rows = call.in[0].rows - 1, threads = Most(call.threads, 1);
  int64_t widths[Worker::kMostAxes] = {};
  for (int i = 0; roles[i]; ++i) {
    if (roles[i] > '9') continue;
    const int32_t* offsets = Elements<int32_t>(call.in[roles[i] - '0']);
    if (offsets[0] < 0 || offsets[0] > offsets[rows] || offsets[rows] > call.in[i].rows) throw Garbage();
    widths[roles[i] - '0'] += call.in[i].width;
    if (i >= call.operands)
      Zero(call, call.in[i], 0, offsets[0]), Zero(call, call.in[i], offsets[rows], call.in[i].rows);
  }
  auto cost = [&](int64_t row) {
    int64_t elements = 2 * row;
    for (int axis = 0; roles[axis] == Port::kOffsets; ++axis)
      elements += Elements<int32_t>(call.in[axis])[row] * widths[axis];
    return elements;
  };
  // A block should stay in the cache, and still have enough rows for those of one length to find each other.
  const int64_t elements = Most<int64_t>(cost(rows), 1), fitting = kTaskElements * rows / elements;
  const int64_t unit = along || Integer(call, "columns") ? 1 : kAbreast;
  const int64_t block = DivideUp(Clamp(fitting, 8 * unit, Worker::kMostRows), kAbreast) * kAbreast;
  const int64_t tasks = Clamp(elements / kTaskElements, 1, 12 * threads);
  Buffer<int64_t> bounds(tasks + 1);
  bounds[0] = 0, bounds[tasks] = rows;
  for (int64_t i = 1; i < tasks; ++i) {
    const int64_t row = FirstToCost(elements / tasks * i, bounds[i - 1], rows, cost);
    bounds[i] = Least(DivideUp(row, unit) * unit, rows);
  }
  ParallelFor(call, tasks, [&](int64_t i) {
    Worker worker(call, loop, along);
    for (int64_t first = bounds[i]; first < bounds[i + 1]; first += block)
      worker.Run(first, Least(first + block, bounds[i + 1]));
  });
}

}  // namespace
}  // namespace jragged
