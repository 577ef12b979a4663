// What runtime.cc, which talks to XLA, shares with kernels.cc, which is compiled once for each instruction set.
//
// Nothing here is inline: the linker would be free to keep an AVX-512 copy of it for every caller.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jragged {

enum class Type { kBool, kI8, kI16, kI32, kI64, kU8, kU16, kU32, kU64, kF16, kBF16, kF32, kF64 };

// One batch member of an operand or result: `rows` items of `width` elements.
struct Array {
  char* data;
  Type type;
  int64_t rows, width;
  int64_t dims[3];  // The first item axes, padded with ones.
};

struct Pool;
struct Attributes;

struct Call {
  const char* kernel;
  const Array* in;
  int operands;
  const Array* out;
  Pool* pool;
  int threads;
  const Attributes* attributes;
};

// The kernel's parameters, by the names that they have in Python. One that is missing, or of another type, throws.
// A lookup compares strings, so read each once, outside the loops.
int64_t Integer(const Call& call, const char* name);
double Real(const Call& call, const char* name);
const char* Text(const Call& call, const char* name);

// Thrown on meeting offsets that are out of order or out of bounds. The call then fails with its attribute
// "damage", or if that is empty, fills the results with zeros.
struct Garbage {};

// Runs task(context, i) for each i below count, on this thread and XLA's, or new ones if there is no pool, and
// waits. Calls may nest.
void RunTasks(const Call& call, int64_t count, void (*task)(void*, int64_t), void* context);

// Memory aligned to a cache line. Throws std::bad_alloc.
void* Allocate(size_t bytes);
void Release(void* memory);

// Zeros a result without touching most of its pages, if it is so large that those are fresh. Otherwise returns false.
bool Blank(char* data, size_t bytes);

// Generated code. For each of its arrays it takes the address of position 0, and if the lanes are columns, the
// bytes from one position to the next.
using Loop = void (*)(int32_t* const* data, const int64_t* strides);
// One form of the loop that this process has compiled under `name`. Throws if there is none.
Loop FindLoop(const char* name, int form);

// Each returns false if it has no such kernel.
bool RunBaseline(const Call& call);
bool RunAvx2(const Call& call);
bool RunAvx512(const Call& call);

}  // namespace jragged
