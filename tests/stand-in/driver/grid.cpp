// Running a kernel on the host.
//
// Blocks run one after another, and so do their threads. A thread that must wait for others keeps the fiber that it
// is on, and the next one gets another. Kernels are built with the compiler's hooks for a thread sanitizer, which
// are defined here, so each access to memory is checked.

#include "grid.h"

#include <setjmp.h>
#include <ucontext.h>

#include <memory>

#include "driver.h"

__thread stand_in::Coordinates threadIdx, blockIdx, blockDim, gridDim;

namespace stand_in {

namespace {

constexpr unsigned MAX_THREADS = 1024;

struct Fiber {
  enum State { IDLE, AT_SHUFFLE, AT_BARRIER } state;
  unsigned thread, shuffles;
  Coordinates index;
  // `_setjmp` and `_longjmp` make no system call, unlike `swapcontext`.
  jmp_buf resume;
  char stack[1 << 16];
};

// The part of one allocation that the kernel has read, and the part that it has written.
struct Touched {
  Extent allocation, parts[2];
};

struct Scheduler {
  std::vector<std::unique_ptr<Fiber>> fibers;
  jmp_buf resume;
  Fiber* current;
  const Kernel* kernel;
  void* const* parameters;
  unsigned started, threads;
  bool has_failed;
  // A thread may be one shuffle ahead of another, so there are two sets.
  unsigned long long offered[2][MAX_THREADS];
  std::vector<Touched> touched;
  uint64_t bytes;
};

__thread Scheduler* scheduler __attribute__((tls_model("initial-exec")));

__attribute__((noinline)) void suspend(Fiber::State state) {
  scheduler->current->state = state;
  if (!_setjmp(scheduler->current->resume)) _longjmp(scheduler->resume, 1);
}

__attribute__((noinline)) void resume(Fiber* fiber) {
  scheduler->current = fiber, threadIdx = fiber->index;
  if (!_setjmp(scheduler->resume)) _longjmp(fiber->resume, 1);
  if (scheduler->has_failed) throw Abandoned();
}

void serve() {
  for (Fiber* self = scheduler->current;;) {
    suspend(Fiber::IDLE);
    while (scheduler->started < scheduler->threads) {
      unsigned thread = self->thread = scheduler->started++;
      self->shuffles = 0;
      threadIdx = self->index = scheduler->threads == blockDim.x
                                    ? Coordinates{thread, 0, 0}
                                    : Coordinates{thread % blockDim.x, thread / blockDim.x % blockDim.y, thread / blockDim.x / blockDim.y};
      scheduler->kernel->run(scheduler->parameters);
    }
  }
}

__attribute__((noinline)) void add_fiber() {
  scheduler->current = scheduler->fibers.emplace_back(new Fiber).get();
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {scheduler->current->stack, 0, sizeof(Fiber::stack)};
  makecontext(&context, serve, 0);
  if (!_setjmp(scheduler->resume)) setcontext(&context);
}

// Returns whether any was in that state.
bool resume_all(size_t count, Fiber::State state) {
  bool any = false;
  for (size_t at = 0; at < count; at++) {
    if (scheduler->fibers[at]->state == state) any = true, resume(scheduler->fibers[at].get());
  }
  return any;
}

void run_block() {
  size_t used = 0;
  for (scheduler->started = 0; scheduler->started < scheduler->threads; used++) {
    if (used == scheduler->fibers.size()) add_fiber();
    resume(scheduler->fibers[used].get());
  }
  while (resume_all(used, Fiber::AT_SHUFFLE) || resume_all(used, Fiber::AT_BARRIER)) {
  }
}

[[noreturn]] void leave_kernel() {
  scheduler->has_failed = true;
  _longjmp(scheduler->resume, 1);
}

__attribute__((noinline)) Touched& first_touch(uintptr_t address, size_t bytes) {
  try {
    return scheduler->touched.emplace_back(Touched{allocation_of(address, bytes), {{UINTPTR_MAX, 0}, {UINTPTR_MAX, 0}}});
  } catch (Abandoned) {
  }
  leave_kernel();
}

// Addresses outside device memory are the kernel's own variables.
template <bool IS_WRITE>
inline void touch(void* pointer, size_t bytes) {
  uintptr_t address = uintptr_t(pointer);
  if (address - ARENA >= ARENA_BYTES) return;
  Touched* found = nullptr;
  for (Touched& touched : scheduler->touched) {
    if (address >= touched.allocation.begin && address + bytes <= touched.allocation.end) {
      found = &touched;
      break;
    }
  }
  Extent& part = (found ? *found : first_touch(address, bytes)).parts[IS_WRITE];
  part = {std::min(part.begin, address), std::max(part.end, address + bytes)};
  scheduler->bytes += bytes;
  if (IS_WRITE) return;
  bool is_unwritten = bytes == 2 && *static_cast<uint16_t*>(pointer) == uint16_t(UNWRITTEN);
  for (size_t word = 0; word < bytes / 4; word++) is_unwritten |= static_cast<uint32_t*>(pointer)[word] == UNWRITTEN;
  if (is_unwritten) fail_kernel("it reads unwritten memory");
}

}  // namespace

void fail_kernel(const char* what) {
  fault(what);
  leave_kernel();
}

void synchronize_block() { suspend(Fiber::AT_BARRIER); }

unsigned long long shuffle(unsigned long long bits, int distance) {
  Fiber* self = scheduler->current;
  unsigned long long* offered = scheduler->offered[self->shuffles++ % 2];
  offered[self->thread] = bits;
  suspend(Fiber::AT_SHUFFLE);
  return offered[self->thread ^ distance];
}

void run_grid(const Kernel& kernel, void* const* parameters, Coordinates grid, Coordinates block) {
  static thread_local Scheduler own;
  scheduler = &own;
  own.kernel = &kernel, own.parameters = parameters, own.threads = block.x * block.y * block.z;
  own.touched.clear(), own.bytes = 0;
  gridDim = grid, blockDim = block;
  for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++) {
    for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++) {
      for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) run_block();
    }
  }
  // A byte that is read again comes from the cache, so it counts once.
  uint64_t spanned = 0;
  for (const Touched& touched : own.touched) {
    for (bool is_write : {false, true}) {
      Extent part = touched.parts[is_write];
      if (part.end > 0) access(part, is_write), spanned += part.end - part.begin;
    }
  }
  running->bytes = std::min(spanned, own.bytes);
}

}  // namespace stand_in

#define HOOKS(bytes)                                                                         \
  extern "C" void __tsan_read##bytes(void* address) { stand_in::touch<false>(address, bytes); } \
  extern "C" void __tsan_write##bytes(void* address) { stand_in::touch<true>(address, bytes); }

HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)

extern "C" void __tsan_read_range(void* address, size_t bytes) { stand_in::touch<false>(address, bytes); }
extern "C" void __tsan_write_range(void* address, size_t bytes) { stand_in::touch<true>(address, bytes); }
extern "C" void __tsan_init() {}

// The compiler calls this for a pointer that is less aligned than its type, such as that to a vector.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) { stand_in::fail_kernel("misaligned address"); }
