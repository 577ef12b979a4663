// The FFI handlers: unpacks XLA's call, lends its threads, and picks the instruction set.
#include <atomic>
#include <cstring>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <new>
#include <set>
#include <string>
#include <system_error>
#include <thread>
#include <variant>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "call.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace jragged {

struct Pool {
  ffi::ThreadPool threads;
};

struct Attributes {
  std::map<std::string, std::variant<int64_t, double, std::string>, std::less<>> values;

  explicit Attributes(const ffi::Dictionary& given) {
    for (std::string_view name : given) {
      if (given.contains<int64_t>(name)) values.emplace(name, *given.get<int64_t>(name));
      if (given.contains<double>(name)) values.emplace(name, *given.get<double>(name));
      if (given.contains<std::string_view>(name)) values.emplace(name, std::string(*given.get<std::string_view>(name)));
    }
  }

  // From direct.py. Each is a letter for its type, a name that ends in a zero, and eight bytes or another such text.
  explicit Attributes(const char* packed) {
    while (const char type = *packed++) {
      const std::string name(packed);
      packed += name.size() + 1;
      if (type == 's') values.emplace(name, std::string(packed));
      if (type == 'i') std::memcpy(&values[name].emplace<int64_t>(), packed, 8);
      if (type == 'd') std::memcpy(&values[name].emplace<double>(), packed, 8);
      packed += type == 's' ? std::strlen(packed) + 1 : 8;
    }
  }

  template <class T>
  const T& Get(std::string_view name) const {
    const auto found = values.find(name);
    if (found == values.end() || !std::holds_alternative<T>(found->second)) {
      throw std::invalid_argument("the attribute '" + std::string(name) + "' is missing or has another type");
    }
    return std::get<T>(found->second);
  }
};

int64_t Integer(const Call& call, const char* name) { return call.attributes->Get<int64_t>(name); }
double Real(const Call& call, const char* name) { return call.attributes->Get<double>(name); }
const char* Text(const Call& call, const char* name) { return call.attributes->Get<std::string>(name).c_str(); }

namespace {

struct Loops {
  std::mutex mutex;
  std::map<std::string, std::map<int, Loop>> forms;  // By a loop's name.
  std::multiset<std::string> in_use;                 // A name for each call in a program that XLA has loaded.
};
// It is never destroyed, because XLA may unload a program while the process exits.
Loops& loops = *new Loops;

}  // namespace

// The state of one call of a loop in a loaded program. While it lives, the loop's code must not be freed.
class LoopUser {
 public:
  explicit LoopUser(std::string_view name) {
    const std::lock_guard lock(loops.mutex);
    entry_ = loops.in_use.emplace(name);
  }
  LoopUser(const LoopUser&) = delete;
  ~LoopUser() {
    const std::lock_guard lock(loops.mutex);
    loops.in_use.erase(entry_);
  }

  static inline ffi::TypeId id = {};  // XLA fills it in when the type is registered.

 private:
  std::multiset<std::string>::iterator entry_;
};

Loop FindLoop(const char* name, int form) {
  const std::lock_guard lock(loops.mutex);
  const auto found = loops.forms.find(name);
  if (found == loops.forms.end() || !found->second.count(form)) {
    throw std::invalid_argument("its loop was generated in another process. Compile it anew");
  }
  return found->second[form];
}

void* Allocate(size_t bytes) { return ::operator new (bytes, std::align_val_t{64}); }
void Release(void* memory) { ::operator delete (memory, std::align_val_t{64}); }

// glibc maps an allocation above kFresh anew.
constexpr uintptr_t kHugePage = 2 << 20, kFresh = 32 << 20;

bool Blank([[maybe_unused]] char* data, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
  // XLA's results are private, anonymous memory, which reads as zeros once its pages are dropped.
  const size_t head = -reinterpret_cast<uintptr_t>(data) % kHugePage, body = (bytes - head) / kHugePage * kHugePage;
  if (bytes > kFresh && madvise(data + head, body, MADV_DONTNEED) == 0) {
    std::memset(data, 0, head);
    std::memset(data + head + body, 0, bytes - head - body);
    return true;
  }
#endif
  return false;
}

// Sets whether this thread treats subnormal numbers as zero. Returns whether it did before.
static bool FlushSubnormals([[maybe_unused]] bool on) {
#if defined(__x86_64__)
  const unsigned bits = 0x8040, state = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(on ? state | bits : state & ~bits);
#elif defined(__aarch64__)
  uint64_t bits = 1 << 24, state;
  asm volatile("mrs %0, fpcr" : "=r"(state));
  asm volatile("msr fpcr, %0" : : "r"(on ? state | bits : state & ~bits));
#else
  const int bits = 0, state = 0;
#endif
  return (state & bits) != 0;
}

void RunTasks(const Call& call, int64_t count, void (*task)(void*, int64_t), void* context) {
  if (count <= 1 || call.threads <= 1) {
    for (int64_t i = 0; i < count; ++i) task(context, i);
    return;
  }
  // Each worker has a run of tasks of its own, and then helps with the others'. Neighbouring tasks on different threads
  // would wait for each other's page faults.
  struct alignas(64) Share {
    std::atomic<int64_t> taken{0};
  };
  struct State {
    explicit State(int64_t workers) : shares(workers) {}
    std::vector<Share> shares;
    std::atomic<int64_t> done{0};
    std::once_flag failed;
    std::exception_ptr error;
  };
  // The caller works too and waits only for tasks that have begun, so a busy pool cannot deadlock it. A helper that
  // starts late finds no task left and touches nothing but the shared state.
  const int64_t workers = std::min<int64_t>(count, call.threads);
  auto state = std::make_shared<State>(workers);
  auto work = [state, workers, count, task, context](int64_t worker) {
    for (int64_t turn = 0; turn < workers; ++turn) {
      const int64_t share = (worker + turn) % workers;
      const int64_t first = count * share / workers, end = count * (share + 1) / workers;
      for (int64_t i; (i = first + state->shares[share].taken.fetch_add(1, std::memory_order_relaxed)) < end;) {
        try {
          task(context, i);
        } catch (...) {
          std::call_once(state->failed, [&] { state->error = std::current_exception(); });
        }
        state->done.fetch_add(1, std::memory_order_release);
      }
    }
  };
  for (int64_t i = 1; i < workers; ++i) {
    if (call.pool) {
      call.pool->threads.Schedule([work, i] { work(i); });
      continue;
    }
    try {
      std::thread([work, i] { FlushSubnormals(true), work(i); }).detach();
    } catch (const std::system_error&) {  // The others do its share.
    }
  }
  work(0);
  while (state->done.load(std::memory_order_acquire) < count) std::this_thread::yield();
  if (state->error) std::rethrow_exception(state->error);
}

namespace {

bool (*run)(const Call&) = RunBaseline;
int thread_limit = 0;

Type TypeOf(ffi::DataType type) {
  switch (type) {
    case ffi::PRED:
      return Type::kBool;
    case ffi::S8:
      return Type::kI8;
    case ffi::S16:
      return Type::kI16;
    case ffi::S32:
      return Type::kI32;
    case ffi::S64:
      return Type::kI64;
    case ffi::U8:
      return Type::kU8;
    case ffi::U16:
      return Type::kU16;
    case ffi::U32:
      return Type::kU32;
    case ffi::U64:
      return Type::kU64;
    case ffi::F16:
      return Type::kF16;
    case ffi::BF16:
      return Type::kBF16;
    case ffi::F32:
      return Type::kF32;
    case ffi::F64:
      return Type::kF64;
    default:
      throw std::invalid_argument("unsupported dtype");
  }
}

Array Member(const ffi::AnyBuffer& buffer, size_t batch, int64_t member) {
  auto dims = buffer.dimensions();
  Array array{static_cast<char*>(buffer.untyped_data()), TypeOf(buffer.element_type()), dims[batch], 1, {1, 1, 1}};
  for (size_t axis = batch + 1; axis < dims.size(); ++axis) {
    array.width *= dims[axis];
    if (axis - batch <= 3) array.dims[axis - batch - 1] = dims[axis];
  }
  array.data += member * array.rows * array.width * ffi::ByteWidth(buffer.element_type());
  return array;
}

// Faulting a fresh result in 4 KiB at a time costs more than computing it. NumPy gives the same advice.
void AdviseHugePages([[maybe_unused]] const ffi::AnyBuffer& buffer) {
#ifdef MADV_HUGEPAGE
  auto begin = reinterpret_cast<uintptr_t>(buffer.untyped_data());
  uintptr_t first = (begin + kHugePage - 1) & ~(kHugePage - 1), last = (begin + buffer.size_bytes()) & ~(kHugePage - 1);
  if (last > first + kHugePage) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
#ifdef MADV_POPULATE_WRITE
  // The ends of a fresh buffer get small pages, which are cheaper in one call.
  if (buffer.size_bytes() > kFresh) {
    madvise(reinterpret_cast<void*>(begin & ~4095), first - (begin & ~4095), MADV_POPULATE_WRITE);
    madvise(reinterpret_cast<void*>(last), begin + buffer.size_bytes() - last, MADV_POPULATE_WRITE);
  }
#endif
}

struct Batch {
  Call call;
  std::vector<ffi::AnyBuffer> buffers;
  size_t axes;
  int64_t members, per_task;

  void Run(int64_t member) const {
    std::vector<Array> arrays;
    for (const auto& buffer : buffers) arrays.push_back(Member(buffer, axes, member));
    Call one = call;
    one.in = arrays.data();
    one.out = one.in + call.operands;
    try {
      if (!run(one)) throw std::invalid_argument("unknown kernel");
    } catch (const Garbage&) {
      if (const char* damage = Text(call, "damage"); *damage) throw std::invalid_argument(damage);
      for (size_t i = call.operands; i < arrays.size(); ++i) {
        std::memset(arrays[i].data, 0, buffers[i].size_bytes() / members);
      }
    }
  }
};

void RunKernel(ffi::ThreadPool threads, ffi::RemainingArgs args, ffi::RemainingRets rets,
               const Attributes& attributes) {
  Pool pool{threads};
  const int count = thread_limit ? thread_limit : int(threads.num_threads());
  const char* kernel = attributes.Get<std::string>("kernel").c_str();
  const Call call{kernel, nullptr, int(args.size()), nullptr, &pool, count, &attributes};
  Batch batch{call, {}, size_t(attributes.Get<int64_t>("batch")), 1, 1};
  size_t bytes = 0;
  for (size_t i = 0; i < args.size(); ++i) batch.buffers.push_back(*args.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < rets.size(); ++i) {
    batch.buffers.push_back(**rets.get<ffi::AnyBuffer>(i));
    AdviseHugePages(batch.buffers.back());
  }
  for (const auto& buffer : batch.buffers) bytes += buffer.size_bytes();
  for (size_t axis = 0; axis < batch.axes; ++axis) batch.members *= batch.buffers[0].dimensions()[axis];
  // Small members are shared out among the threads, and large ones split themselves.
  bool large = bytes / batch.members > (1 << 20) && batch.members < 4 * batch.call.threads;
  batch.per_task = large ? batch.members : 1 + (batch.members << 18) / int64_t(bytes + 1);
  if (batch.per_task < batch.members) batch.call.threads = 1;
  RunTasks(
      call, (batch.members + batch.per_task - 1) / batch.per_task,
      [](void* context, int64_t task) {
        auto& b = *static_cast<const Batch*>(context);
        for (int64_t i = task * b.per_task; i < std::min(b.members, (task + 1) * b.per_task); ++i) b.Run(i);
      },
      &batch);
}

ffi::Error Kernel(ffi::ThreadPool threads, ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary given) {
  try {
    RunKernel(threads, args, rets, Attributes(given));
  } catch (const std::exception& error) {
    const auto name = given.get<std::string_view>("kernel");
    const std::string kernel(name.has_value() ? *name : "unnamed");
    return ffi::Error::Internal("jragged's " + kernel + " kernel failed: " + error.what());
  }
  return ffi::Error::Success();
}

ffi::ErrorOr<std::unique_ptr<LoopUser>> UseLoop(ffi::Dictionary given) {
  const auto name = given.get<std::string_view>("loop");
  return std::make_unique<LoopUser>(name.has_value() ? *name : "");
}

// A failed check. `{0}`, `{1}` and so on in the message stand for numbers[1], numbers[2] and so on.
ffi::Error Raise(ffi::BufferR1<ffi::S32> numbers, ffi::ResultBufferR1<ffi::S32>, std::string_view message) {
  std::string text(message);
  for (size_t i = 1; i < numbers.element_count(); ++i) {
    std::string mark = "{" + std::to_string(i - 1) + "}";
    for (size_t at; (at = text.find(mark)) != std::string::npos;) {
      text.replace(at, mark.size(), std::to_string(numbers.typed_data()[i]));
    }
  }
  return ffi::Error::InvalidArgument(text);
}

}  // namespace
}  // namespace jragged

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jragged_kernel, jragged::Kernel,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jragged_raise, jragged::Raise,
    ffi::Ffi::Bind().Arg<ffi::BufferR1<ffi::S32>>().Ret<ffi::BufferR1<ffi::S32>>().Attr<std::string_view>("message"));

// XLA calls this once for each call of a loop, when it loads the program.
XLA_FFI_DEFINE_HANDLER_SYMBOL(jragged_use_loop, jragged::UseLoop, ffi::Ffi::BindInstantiate().Attrs());
extern "C" void* jragged_loop_user_id() { return &jragged::LoopUser::id; }
extern "C" void* jragged_loop_user_info() {
  static auto info = ffi::MakeTypeInfo<jragged::LoopUser>();
  return &info;
}

// Chooses the named instruction set, or the best for "". Returns its name, or null if this processor lacks it.
extern "C" const char* jragged_select_isa(const char* wanted) {
  struct Choice {
    const char* name;
    bool supported;
    bool (*run)(const jragged::Call&);
  };
#ifdef JRAGGED_X86
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
#endif
  const Choice choices[] = {
#ifdef JRAGGED_X86
      {"avx512",
       has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq"),
       jragged::RunAvx512},
      {"avx2", has_avx2, jragged::RunAvx2},
#endif
      {"baseline", true, jragged::RunBaseline}};
  for (const Choice& choice : choices) {
    if (choice.supported && (!*wanted || !std::strcmp(wanted, choice.name))) {
      jragged::run = choice.run;
      return choice.name;
    }
  }
  return nullptr;
}

// Runs a kernel outside XLA. `arrays` are its operands and then its results. Returns whether it succeeded.
extern "C" int jragged_run(const char* packed, const jragged::Array* arrays, int operands, int threads) {
  try {
    const jragged::Attributes attributes(packed);
    const char* kernel = attributes.Get<std::string>("kernel").c_str();
    return jragged::run({kernel, arrays, operands, arrays + operands, nullptr, threads, &attributes});
  } catch (...) {
    return false;
  }
}

extern "C" int jragged_flush_subnormals(int on) { return jragged::FlushSubnormals(on); }

extern "C" void jragged_add_loop(const char* name, int form, jragged::Loop loop) {
  const std::lock_guard lock(jragged::loops.mutex);
  jragged::loops.forms[name][form] = loop;
}

// Forgets a loop, unless a loaded program calls it. Returns whether it did, and so whether the code may be freed.
extern "C" int jragged_drop_loop(const char* name) {
  const std::lock_guard lock(jragged::loops.mutex);
  if (jragged::loops.in_use.count(name)) return false;
  jragged::loops.forms.erase(name);
  return true;
}

// For tests: splits work as if the pool had this many threads. 0 restores the pool's own number.
extern "C" void jragged_set_threads(int count) { jragged::thread_limit = count; }

#pragma GCC visibility pop
