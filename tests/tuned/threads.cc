// Runs a GPU kernel on the CPU, with a fiber for each thread of a block. emulator.py compiles and calls it.
//
// Blocks, warps and threads take turns in a shuffled order, and each warp runs as far ahead of the others as its
// barriers let it. It models neither weak memory order nor the driver.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

namespace {

constexpr int kThreads = 256, kWarp = 32, kArguments = 16;

enum Fault { kNone, kOutOfBounds, kDivergence, kRace, kUnsupported };
enum Wait { kAtWarp, kAtBarrier, kDone };

struct Thread {
  jmp_buf place;
  Wait wait;
  void* site;
  // A thread may post its next value before its neighbours have read the last, so it has two.
  uint32_t posted[2];
  int turn;
  alignas(16) char stack[1 << 17];
};

// Which threads last wrote and read an element, and after which barrier. Global memory knows of no barrier.
struct Use {
  int64_t written = -1, read = -1, writer, reader, counted = -1;
};
constexpr int64_t kSeveral = -1;

struct Memory {
  char* start;
  int64_t size, element;  // For one member of a stack.
  bool is_shared;
  std::vector<Use> uses;
};

Thread threads[kThreads];
jmp_buf scheduler;
std::vector<Memory> memories;
void* arguments[kArguments];
void (*kernel)(...);
int thread, block, member, fault;
int64_t blocks_begun, barriers_passed, requested;
bool checks_races;

void Pause(Wait wait, void* site) {
  threads[thread].wait = wait;
  threads[thread].site = site;
  if (!_setjmp(threads[thread].place)) _longjmp(scheduler, 1);
}

void Fail(Fault why) {
  fault = why;
  Pause(kDone, nullptr);
}

void RunThread() {
  for (void** a = arguments;; kernel(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12],
                                     a[13], a[14], a[15])) {
    Pause(kDone, nullptr);
  }
}

// Contexts are only used to get onto each stack. Switching by them would cost a system call.
__attribute__((noinline)) void Begin(Thread& own) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {own.stack, 0, sizeof own.stack};
  makecontext(&context, RunThread, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) void Resume(int which) {
  thread = which;
  if (!_setjmp(scheduler)) _longjmp(threads[which].place, 1);
}

// What all these threads wait for. They must have stopped at one place.
Wait Agreed(int first, int count) {
  for (int i = first; i < first + count; ++i) {
    if (!fault && (threads[i].wait != threads[first].wait || threads[i].site != threads[first].site)) fault = kDivergence;
  }
  return fault ? kDone : threads[first].wait;
}

void Post(uint32_t value, void* site) {
  Thread& own = threads[thread];
  own.posted[own.turn ^= 1] = value;
  Pause(kAtWarp, site);
}

uint32_t Posted(int lane) { return threads[thread / kWarp * kWarp + lane].posted[threads[thread].turn]; }

std::vector<int> Shuffled(int count, std::mt19937& random) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  return order;
}

void RunBlock(std::mt19937& random) {
  ++blocks_begun;
  for (Memory& memory : memories) {
    if (memory.is_shared) std::memset(memory.start, 0xFF, memory.size * memory.element);
  }
  const std::vector<int> lanes = Shuffled(kWarp, random);
  do {
    ++barriers_passed;
    for (int warp : Shuffled(kThreads / kWarp, random)) {
      do {
        for (int lane : lanes) {
          if (!fault) Resume(warp * kWarp + lane);
        }
      } while (Agreed(warp * kWarp, kWarp) == kAtWarp);
    }
  } while (Agreed(0, kThreads) == kAtBarrier);
}

}  // namespace

extern "C" {

int emulated_read_ptx_sreg_tid_x() { return thread; }
int emulated_read_ptx_sreg_ctaid_x() { return block; }
int emulated_read_ptx_sreg_ctaid_y() { return member; }
float emulated_ex2_approx_ftz_f(float x) { return x < -126 ? 0 : std::exp2(x); }
float emulated_lg2_approx_ftz_f(float x) { return std::log2(x); }
void emulated_barrier0() { Pause(kAtBarrier, __builtin_return_address(0)); }

uint32_t emulated_shfl_sync_up_i32(int mask, uint32_t value, int distance, int clamp) {
  if (mask != -1 || clamp != 0) Fail(kUnsupported);
  Post(value, __builtin_return_address(0));
  return thread % kWarp >= distance ? Posted(thread % kWarp - distance) : value;
}

uint32_t emulated_vote_ballot_sync(int mask, uint32_t flag) {
  if (mask != -1) Fail(kUnsupported);
  Post(flag & 1, __builtin_return_address(0));
  uint32_t votes = 0;
  for (int lane = 0; lane < kWarp; ++lane) votes |= Posted(lane) << lane;
  return votes;
}

// Comes before each load and store. Two threads race if one writes what the other uses, with no barrier between.
void emulated_access(int which, int index, int is_store) {
  Memory& memory = memories[which];
  const int64_t first = memory.is_shared ? 0 : member * memory.size;
  if (index < first || index >= first + memory.size) Fail(kOutOfBounds);
  Use& use = memory.uses[index];
  const int64_t now = memory.is_shared ? barriers_passed : 0;
  const int64_t me = blocks_begun * kThreads + thread, warp = me / kWarp;
  const bool races = (use.written == now && use.writer != me) || (is_store && use.read == now && use.reader != me);
  if (races && checks_races) Fail(kRace);
  if (is_store) {
    use.written = now, use.writer = me;
  } else {
    use.reader = use.read == now && use.reader != me ? kSeveral : me;
    use.read = now;
  }
  // The threads of a warp make one request for an element that several of them want.
  if (!memory.is_shared && (is_store || use.counted != warp)) requested += memory.element;
  use.counted = warp;
}

// Arguments come first, in their order.
void emulator_add_memory(char* start, int64_t size, int64_t element, int members, int is_shared) {
  if (!is_shared) arguments[memories.size()] = start;
  memories.push_back({start, size, element, bool(is_shared), std::vector<Use>(size * members)});
}

// Returns the bytes of global memory that were requested, or minus the fault.
int64_t emulator_run(void (*function)(...), int blocks, int members, int seed, int with_races_checked) {
  kernel = function, checks_races = with_races_checked, fault = kNone, requested = 0;
  for (thread = 0; thread < kThreads; ++thread) {
    threads[thread].turn = 0;
    Begin(threads[thread]);
  }
  std::mt19937 random(seed);
  for (int index : Shuffled(blocks * members, random)) {
    block = index % blocks, member = index / blocks;
    if (!fault) RunBlock(random);
  }
  memories.clear();
  return fault ? -fault : requested;
}
}
