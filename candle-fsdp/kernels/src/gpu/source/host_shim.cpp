// Enough of CUDA for the host's C++ compiler to build the kernels. A block's threads are fibers that take
// turns, from one barrier to the next; blocks run one after another.

#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#include <memory>

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static thread_local

namespace shim {

// Two warps and three blocks: few, but enough for every loop and reduction to go round.
const unsigned THREADS = 64, BLOCKS = 3;

struct Packed {
  unsigned long long words[24];
};

struct Fiber {
  jmp_buf resume;
  bool finished;
  char stack[1 << 15];
};

struct Coordinate {
  unsigned x;
};

thread_local Coordinate threadIdx, blockIdx, gridDim;
const Coordinate blockDim{THREADS};
thread_local std::unique_ptr<Fiber[]> fibers;
thread_local jmp_buf scheduler;
thread_local void (*kernel)(Packed);
thread_local const Packed* arguments;

// `_setjmp` and `_longjmp` make no system call, unlike `swapcontext`.
__attribute__((noinline)) void __syncthreads() {
  if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

__attribute__((noinline)) void resume(unsigned thread) {
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) _longjmp(fibers[thread].resume, 1);
}

void serve() {
  for (;;) {
    __syncthreads();
    kernel(*arguments);
    fibers[threadIdx.x].finished = true;
  }
}

__attribute__((noinline)) void start(unsigned thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fibers[thread].stack;
  context.uc_stack.ss_size = sizeof(Fiber::stack);
  makecontext(&context, serve, 0);
  threadIdx.x = thread;
  if (!_setjmp(scheduler)) setcontext(&context);
}

template <typename T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  static thread_local T offered[THREADS];
  offered[threadIdx.x] = value;
  __syncthreads();
  value = offered[threadIdx.x ^ distance];
  __syncthreads();
  return value;
}

// Only one thread of a grid runs at a time.
void atomicAdd(unsigned long long* sum, unsigned long long term) { *sum += term; }

template <typename To, typename From>
To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }

// The emulator lends its own, since not every compiler has a 16-bit float.
thread_local float (*widen_f16)(unsigned short);
thread_local unsigned short (*round_to_f16)(float);

extern "C" void run_grid(void (*body)(Packed), const Packed* packed, unsigned long long blocks, float (*widen)(unsigned short),
                         unsigned short (*round)(float)) {
  if (!fibers) {
    fibers.reset(new Fiber[THREADS]);
    for (unsigned thread = 0; thread < THREADS; thread++) start(thread);
  }
  kernel = body, arguments = packed, widen_f16 = widen, round_to_f16 = round;
  gridDim.x = blocks < BLOCKS ? blocks : BLOCKS;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
    for (unsigned thread = 0; thread < THREADS; thread++) fibers[thread].finished = false;
    for (bool running = true; running;) {
      running = false;
      for (unsigned thread = 0; thread < THREADS; thread++) {
        if (!fibers[thread].finished) resume(thread);
        running |= !fibers[thread].finished;
      }
    }
  }
}

}  // namespace shim

using namespace shim;

