// What the driver and a kernel that is built for the host know of each other.
#pragma once

namespace stand_in {

struct Coordinates {
  unsigned x, y, z;
};

// A kernel's library has one of these, as `stand_in_kernel`.
struct Kernel {
  int parameter_count;
  unsigned parameter_bytes[32];
  // Runs one thread.
  void (*run)(void* const* parameters);
};

// Runs every thread of a grid, for the operation that this thread is running.
void run_grid(const Kernel& kernel, void* const* parameters, Coordinates grid, Coordinates block);

void synchronize_block();
// Returns the bits that the thread at this thread's index, xor `distance`, has passed.
unsigned long long shuffle(unsigned long long bits, int distance);
[[noreturn]] void fail_kernel(const char* what);

}  // namespace stand_in

// The driver is loaded when the program starts, so its variables are quick to reach.
extern __thread stand_in::Coordinates threadIdx __attribute__((tls_model("initial-exec"))),
    blockIdx __attribute__((tls_model("initial-exec"))), blockDim __attribute__((tls_model("initial-exec"))),
    gridDim __attribute__((tls_model("initial-exec")));
