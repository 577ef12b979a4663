// Runs the native kernels for test_arm.py, which sends each call down a pipe.
#include <dlfcn.h>

#include <cstdio>
#include <string>
#include <vector>

#include "call.h"

extern "C" int jragged_run(const char* packed, const jragged::Array* arrays, int operands, int threads);
extern "C" void jragged_add_loop(const char* name, int form, jragged::Loop loop);
extern "C" int jragged_flush_subnormals(int on);

// A message is a length and that many bytes.
std::string Receive() {
  int64_t size = 0;
  if (std::fread(&size, 8, 1, stdin) != 1) std::exit(0);
  std::string bytes(size, 0);
  if (size && std::fread(bytes.data(), size, 1, stdin) != 1) std::exit(1);
  return bytes;
}

int main() {
  if (jragged_flush_subnormals(1) || !jragged_flush_subnormals(1)) return 1;
  for (;;) {
    const std::string attributes = Receive(), name = Receive(), file = Receive(), described = Receive();
    const int operands = std::stoi(Receive());
    if (void* loops = file.empty() ? nullptr : dlopen(file.c_str(), RTLD_NOW)) {
      for (int form = 0; void* loop = dlsym(loops, ("loop" + std::to_string(form)).c_str()); ++form) {
        jragged_add_loop(name.c_str(), form, reinterpret_cast<jragged::Loop>(loop));
      }
    }
    const auto* first = reinterpret_cast<const jragged::Array*>(described.data());
    std::vector<jragged::Array> arrays(first, first + described.size() / sizeof *first);
    std::vector<size_t> sizes;
    for (auto& array : arrays) {
      const std::string bytes = Receive();
      bytes.copy(array.data = static_cast<char*>(jragged::Allocate(bytes.size())), bytes.size());
      sizes.push_back(bytes.size());
    }
    std::putchar(jragged_run(attributes.c_str(), arrays.data(), operands, 2));
    for (size_t i = 0; i < arrays.size(); ++i) {
      if (int(i) >= operands) std::fwrite(arrays[i].data, 1, sizes[i], stdout);
      jragged::Release(arrays[i].data);
    }
    std::fflush(stdout);
  }
}
