// Kernels compute in float, double, int32 or int64. Other dtypes are converted a cache-sized block at a time, which
// keeps to one loop for each kernel and allocates nothing of the size of the values.
#pragma once

#include "kernels/arithmetic.h"

namespace jragged {
namespace {

// Loops read and write whole vectors, so they run this many elements past their data.
constexpr int64_t kSlack = 4 * kBytes / 4;

// Uninitialised memory with slack at its end.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t size = 0) { Reserve(size); }
  Buffer(Buffer&& other) noexcept : data_(other.data_), size_(other.size_) { other.data_ = nullptr; }
  ~Buffer() {
    if (data_) Release(data_);
  }

  // Growing loses the contents.
  T* Reserve(int64_t size) {
    if (size > size_) Grow(Most(size, 2 * size_));
    return data_;
  }
  operator T*() const { return data_; }

 private:
  OUTLINE void Grow(int64_t size) {
    T* fresh = static_cast<T*>(Allocate((size + kSlack) * sizeof(T)));
    Release(data_);
    data_ = fresh, size_ = size;
  }

  T* data_ = nullptr;
  int64_t size_ = 0;
};

struct BFloat16 {
  uint16_t bits;
  explicit INLINE BFloat16(float x) {
    auto wide = BitCast<uint32_t>(x);
    bits = (x != x ? 0x7fc00000u : wide + 0x7fffu + (wide >> 16 & 1)) >> 16;
  }
  INLINE operator float() const { return BitCast<float>(uint32_t{bits} << 16); }
};

INLINE Vec<float> Load(const BFloat16* from) {
#if defined(__AVX512F__)
  return Vec<float>(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)from)), 16));
#elif defined(__AVX2__)
  return Vec<float>(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from)), 16));
#else
  Vec<uint16_t, kLanes<float> > bits;
  std::memcpy(&bits, from, sizeof bits);
  return Vec<float>(__builtin_convertvector(bits, Vec<uint32_t>) << 16);
#endif
}

struct Float16 {
  uint16_t bits;
  explicit INLINE Float16(float x) {
    uint32_t sign = BitCast<uint32_t>(x) & 0x80000000u, size = BitCast<uint32_t>(x) ^ sign;
    // Adding a half rounds a subnormal result into the low bits.
    uint32_t subnormal = BitCast<uint32_t>(BitCast<float>(size) + 0.5f) - 0x3f000000u;
    uint32_t normal = (size - 0x38000000u + 0xfffu + (size >> 13 & 1)) >> 13;
    bits = sign >> 16 | (size > 0x7f800000u    ? 0x7e00
                         : size >= 0x47800000u ? 0x7c00
                         : size < 0x38800000u  ? subnormal
                                               : normal);
  }
  INLINE operator float() const {
    int32_t size = bits & 0x7fff;
    int32_t normal = (size << 13) + (size >= 0x7c00 ? 0x70000000 : 0x38000000);
    return BitCast<float>((size < 0x400 ? BitCast<int32_t>(size * 0x1p-24f) : normal) | uint32_t(bits & 0x8000) << 16);
  }
};

struct Bool {
  uint8_t bits;
  template <class T>
  explicit INLINE Bool(T x) : bits(x != 0) {}
  INLINE operator int() const { return bits; }
};

// Calls f with a null pointer to the C++ type that stores `type`.
template <class F>
INLINE auto WithStorage(Type type, F&& f) {
  switch (type) {
    case Type::kBool:
      return f((Bool*)nullptr);
    case Type::kI8:
      return f((int8_t*)nullptr);
    case Type::kI16:
      return f((int16_t*)nullptr);
    case Type::kI32:
      return f((int32_t*)nullptr);
    case Type::kI64:
      return f((int64_t*)nullptr);
    case Type::kU8:
      return f((uint8_t*)nullptr);
    case Type::kU16:
      return f((uint16_t*)nullptr);
    case Type::kU32:
      return f((uint32_t*)nullptr);
    case Type::kU64:
      return f((uint64_t*)nullptr);
    case Type::kF16:
      return f((Float16*)nullptr);
    case Type::kBF16:
      return f((BFloat16*)nullptr);
    case Type::kF32:
      return f((float*)nullptr);
    default:
      return f((double*)nullptr);
  }
}

int64_t SizeOf(Type type) {
  return WithStorage(type, [](auto* p) { return int64_t{sizeof *p}; });
}
int64_t ItemBytes(const Array& array) { return array.width * SizeOf(array.type); }
bool IsFloat(Type type) { return type >= Type::kF16; }

template <class T>
constexpr Type kTypeOf = std::is_same_v<T, float>    ? Type::kF32
                         : std::is_same_v<T, double> ? Type::kF64
                         : sizeof(T) == 4            ? Type::kI32
                                                     : Type::kI64;

template <class T>
Array ArrayOver(T* data, int64_t rows, int64_t width) {
  return {reinterpret_cast<char*>(data), kTypeOf<T>, rows, width, {width, 1, 1}};
}
template <class T>
INLINE T* Elements(const Array& array) {
  return reinterpret_cast<T*>(array.data);
}

// Calls f with a zero of the type that floats are computed in.
template <class F>
INLINE void WithFloat(Type type, F&& f) {
  return type == Type::kF64 ? f(double{}) : f(float{});
}

// Calls f with a zero of the type to compute in. Only an `ordered` kernel needs more than int32 for uint32.
template <class F>
INLINE void WithCompute(Type type, bool ordered, F&& f) {
  if (IsFloat(type)) return type == Type::kF64 ? f(double{}) : f(float{});
  return SizeOf(type) == 8 || (ordered && type == Type::kU32) ? f(int64_t{}) : f(int32_t{});
}

template <class T>
void ReadAs(const Array& from, int64_t first, int64_t count, T* __restrict to) {
  WithStorage(from.type, [&](auto* type) {
    const auto* __restrict source = reinterpret_cast<decltype(type)>(from.data) + first;
    int64_t i = 0;
    if constexpr (std::is_same_v<decltype(type), BFloat16*> && std::is_same_v<T, float>) {
      for (; i + 32 <= count; i += 32) {
        Fetch(source + i + count);
        UNROLL for (int k = 0; k < 32; k += kLanes<T>) Store(to + i + k, Load(source + i + k));
      }
    }
    for (const int64_t n = count; i < n; ++i) to[i] = static_cast<T>(source[i]);
  });
}

// Rounds sixteen at a time, as their upper and lower halves, until it meets a NaN. Returns how many it has done.
INLINE int64_t RoundMany([[maybe_unused]] const float* from, [[maybe_unused]] BFloat16* to,
                         [[maybe_unused]] int64_t count) {
  int64_t i = 0;
#ifdef __AVX2__
  using Halves = Vec<uint16_t, 16>;
  const __m256i apart =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
  for (; i + 16 <= count; i += 16) {
    const __m256 x = _mm256_loadu_ps(from + i), y = _mm256_loadu_ps(from + i + 8);
    if (__builtin_expect(_mm256_movemask_ps(_mm256_cmp_ps(x, y, _CMP_UNORD_Q)), 0)) break;
    const __m256i a = _mm256_shuffle_epi8(__m256i(x), apart), b = _mm256_shuffle_epi8(__m256i(y), apart);
    const auto upper = Halves(_mm256_unpackhi_epi64(a, b));
    const auto carry = Halves(_mm256_avg_epu16(_mm256_unpacklo_epi64(a, b), __m256i((upper & 1) | 0x7ffe))) >> 15;
    Fetch(to + i + count);
    Store(to + i, _mm256_permute4x64_epi64(__m256i(upper + carry), 0xd8));
  }
#endif
  return i;
}

template <class T>
void WriteAs(const T* __restrict from, const Array& to, int64_t first, int64_t count) {
  int64_t done = 0;
  if constexpr (std::is_same_v<T, float>) {
    if (to.type == Type::kBF16) done = RoundMany(from, Elements<BFloat16>(to) + first, count);
  }
  WithStorage(to.type, [&](auto* type) {
    auto* __restrict target = reinterpret_cast<decltype(type)>(to.data) + first;
    for (int64_t i = done, n = count; i < n; ++i) target[i] = std::remove_pointer_t<decltype(type)>(from[i]);
  });
}

// Asks for the items of an array from some slot on, a little at a time, so that they arrive while the processor
// computes.
class Lookahead {
 public:
  Lookahead(const Array& array, int64_t slot)
      : element_(SizeOf(array.type)), next_(array.data + slot * array.width * element_), wanted_(next_) {}
  INLINE void Advance(int64_t elements) {
    for (wanted_ += Least<int64_t>(elements, 4096) * element_; next_ < wanted_; next_ += 128) {
      Fetch(next_), Fetch(next_ + 64);
    }
  }
  // For ForScalarRows, which fetches at its own pace.
  const void* next() const { return next_; }

 private:
  int64_t element_;
  const char *next_, *wanted_;
};

// A sum over more items than this drifts in float32, even in blocks, so its blocks are added up in a LongSum.
constexpr int64_t kLongSum = 8192;

// Running totals in double for a matrix of floats whose rows are `down` apart.
template <class T>
class LongSum {
 public:
  LongSum(T* data, int64_t rows, int64_t columns, int64_t down)
      : data_(data), rows_(rows), columns_(columns), down_(down), totals_(rows * columns) {
    for (int64_t i = 0; i < rows * columns; ++i) totals_[i] = 0;
  }
  // Moves the floats into the totals, after multiplying each row of those by its factor.
  void Take(const T* factors = nullptr) {
    Visit([=](T& x, double& total, int64_t row) { total = total * (factors ? factors[row] : 1) + x, x = 0; });
  }
  void Finish() {
    Visit([](T& x, double& total, int64_t) { x = T(total); });
  }

 private:
  template <class F>
  INLINE void Visit(F f) {
    for (int64_t i = 0; i < rows_; ++i) {
      T* __restrict x = data_ + i * down_;
      double* __restrict total = totals_ + i * columns_;
      for (int64_t j = 0, n = columns_; j < n; ++j) f(x[j], total[j], i);
    }
  }

  T* data_;
  int64_t rows_, columns_, down_;
  Buffer<double> totals_;
};

// Gives runs of items as T, with readable slack after them: in place if it can, and converted if it must.
template <class T>
class Reader {
 public:
  explicit Reader(const Array& array) : array_(array) {}
  OUTLINE const T* Read(int64_t begin, int64_t end) {
    const int64_t width = array_.width;
    if (array_.type == kTypeOf<T> && (array_.rows - end) * width >= kSlack) return Elements<T>(array_) + begin * width;
    ReadAs<T>(array_, begin * width, (end - begin) * width, scratch_.Reserve((end - begin) * width + 1));
    return scratch_;
  }
  // Calls f on what Read gives, or on bfloat16 in place, for loops that convert that as they load it.
  template <class F>
  INLINE void With(int64_t begin, int64_t end, F f) {
    if constexpr (std::is_same_v<T, float>) {
      if (array_.type == Type::kBF16 && (array_.rows - end) * array_.width >= kSlack)
        return f(Elements<const BFloat16>(array_) + begin * array_.width);
    }
    f(Read(begin, end));
  }

 private:
  const Array& array_;
  Buffer<T> scratch_;
};

// Takes runs of items as T, with writable slack after them. Items before `limit` may be overwritten.
template <class T>
class Writer {
 public:
  explicit Writer(const Array& array) : array_(array) {}
  OUTLINE T* Open(int64_t begin, int64_t end, int64_t limit) {
    first_ = begin * array_.width;
    count_ = (end - begin) * array_.width;
    direct_ = array_.type == kTypeOf<T> && (limit - end) * array_.width >= kSlack;
    return direct_ ? Elements<T>(array_) + first_ : scratch_.Reserve(count_ + 1);
  }
  OUTLINE void Close() {
    if (!direct_) WriteAs<T>(scratch_, array_, first_, count_);
  }

 private:
  const Array& array_;
  Buffer<T> scratch_;
  int64_t first_ = 0, count_ = 0;
  bool direct_ = true;
};

}  // namespace
}  // namespace jragged
