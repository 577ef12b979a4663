// How the kernels that move items write them.
#pragma once

#include "rows.h"

namespace jragged {
namespace {

// Copies in steps of a fixed size, so it reads and writes up to kOvershoot bytes too many. `next` is only prefetched.
constexpr int64_t kOvershoot = 128;
INLINE void CopyLoosely(char* to, const char* from, int64_t size, const char* next) {
  constexpr int kFirst = 32;
  auto copy = [=](int64_t at, int64_t bytes)
                  LAMBDA { UNROLL for (int k = 0; k < bytes; k += kBytes) Store(to + at + k, Load(from + at + k)); };
  Fetch(next), Fetch(next + kFirst - 1);
  copy(0, kFirst);
  for (int64_t i = kFirst; __builtin_expect(i < size, 0); i += kOvershoot) {
    Fetch(next + i + 63), Fetch(next + i + 127);
    __builtin_prefetch(to + i + 1024), __builtin_prefetch(to + i + 1088);
    copy(i, kOvershoot);
  }
}

// Where copies go. A large result is streamed: at once if its items are whole cache lines, and else a block at a time.
class Target {
 public:
  explicit Target(const Array& out, bool may_stream = true) : data_(out.data), bytes_(ItemBytes(out)) {
    const bool streams = may_stream && IsWorthStreaming(out.rows * bytes_);
    in_lines_ = streams && (bytes_ | reinterpret_cast<uintptr_t>(data_)) % kLine == 0;
    is_staged_ = streams && !in_lines_;
  }

  struct View {
    char* data;      // Of slot 0.
    int64_t bytes;   // Of an item.
    int64_t limit;   // A copy may end at this slot or before.
    int64_t margin;  // It may read this many items past its source.
    bool in_lines;
    INLINE void Copy(int64_t slot, const char* from, int64_t items, const char* next) const {
      char* const to = data + slot * bytes;
      if (!in_lines) return CopyLoosely(to, from, items * bytes, next);
      for (int64_t i = 0; i < items * bytes; i += kLine) Fetch(next + i), StreamLine(to + i, from + i);
    }
  };

  // The slots from `begin` to `end` are to be written, and those before `limit` may be.
  View Open(int64_t begin, int64_t end, int64_t limit) {
    const int64_t margin = in_lines_ ? 0 : DivideUp(kOvershoot, bytes_);
    first_ = begin * bytes_, size_ = (end - begin) * bytes_;
    if (!is_staged_) return {data_, bytes_, limit - margin, margin, in_lines_};
    return {stage_.Reserve(size_ + kOvershoot) - first_, bytes_, end, margin, false};
  }
  void Close() {
    if (is_staged_) Stream(data_ + first_, stage_, size_);
  }

 private:
  char* data_;
  int64_t bytes_, first_ = 0, size_ = 0;
  bool in_lines_, is_staged_;
  Buffer<char> stage_;
};

}  // namespace
}  // namespace jragged
