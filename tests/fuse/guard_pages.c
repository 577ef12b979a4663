// Preloaded, this ends every aligned allocation at a page that cannot be touched, or begins it at one if GUARD_START
// is set. XLA's buffers and the scratch memory of loops are such allocations. No sanitizer sees into generated code.
#define _GNU_SOURCE
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

void __libc_free(void*);
void* __libc_memalign(size_t, size_t);

static const size_t kPage = 4096, kArena = (size_t)1 << 40;
static char* arena;
static size_t used;
static int at_start;

__attribute__((constructor)) static void reserve(void) {
  arena = mmap(0, kArena, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  at_start = getenv("GUARD_START") != 0;
}

// Each has a page that holds its length, a guard, its own pages, and another guard.
void* aligned_alloc(size_t alignment, size_t size) {
  if (!arena || alignment != 64) return __libc_memalign(alignment, size);
  const size_t rounded = (size + 63) / 64 * 64 + 64 * !size, pages = (rounded + kPage - 1) / kPage * kPage;
  char* head = arena + __atomic_fetch_add(&used, pages + 3 * kPage, __ATOMIC_RELAXED);
  if (mprotect(head, kPage, PROT_READ | PROT_WRITE) || mprotect(head + 2 * kPage, pages, PROT_READ | PROT_WRITE)) abort();
  *(size_t*)head = pages + 3 * kPage;
  return head + 2 * kPage + (at_start ? 0 : pages - rounded);
}

int posix_memalign(void** memory, size_t alignment, size_t size) { return !(*memory = aligned_alloc(alignment, size)); }

void free(void* memory) {
  if (!arena || (char*)memory < arena || (char*)memory >= arena + kArena) return __libc_free(memory);
  char* head = (char*)((uintptr_t)memory / kPage * kPage) - 2 * kPage;
  mmap(head, *(size_t*)head, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
}
