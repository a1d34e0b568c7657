// What the parts of the stand-in for the driver share.
//
// Each stream is a thread. Beside that, the stand-in keeps vector clocks, which follow from the order of the
// calls alone. So two accesses that nothing orders are a race in every run, however the threads were scheduled.
#pragma once

#include <deque>

#include "../stand_in.h"

namespace stand_in {

// For each stream, how many of its operations are known to come before.
struct Clock {
  std::vector<uint64_t> ticks;

  uint64_t of(size_t stream) const { return stream < ticks.size() ? ticks[stream] : 0; }
  void join(const Clock& other);
};

struct Operation {
  // Its place among all that the process has queued.
  uint64_t number;
  size_t stream;
  int device;
  // It includes the operation itself.
  Clock clock;
  const char* kind;
  std::string name;
  uint64_t operations;
  std::function<void()> run;
  // Those that it has read and written so far.
  uint64_t bytes = 0;

  std::string describe() const { return text(kind, " ", name, " on stream ", stream); }
};

// The operation that this thread is running, if it is a stream's.
extern thread_local Operation* running;

// What a call returns if it has been refused, or if there has been a fault.
inline CUresult failure() { return has_faulted() ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_ERROR_INVALID_CONTEXT; }
inline CUresult invalid(const std::string& what) { return refuse(what), CUDA_ERROR_INVALID_VALUE; }
// Refuses a thread that has no context.
bool has_context();

// Holds back the host until the stream has run all that is queued on it.
CUresult synchronize(Stream* stream, const char* why);
// Runs `then` on the first host thread that learns that all that is now queued on the stream has run.
void when_seen(Stream* stream, std::function<void()> then);

bool is_traced();
void trace_wait(const char* why);

// Device memory is one range of addresses, of which none is used twice.
constexpr uintptr_t ARENA_BYTES = uintptr_t(1) << 43;
extern const uintptr_t ARENA;
// New memory is full of this, which is a NaN in f32, and in each half in bf16 and f16.
constexpr uint32_t UNWRITTEN = 0xffc5ffc5;

struct Extent {
  uintptr_t begin, end;
};

// The live allocation that holds these bytes. If there is none, it reports a fault and throws `Abandoned`.
Extent allocation_of(uintptr_t address, size_t bytes);
// Checks an access of the running operation against the earlier ones, and notes it.
void access(Extent extent, bool is_write);

}  // namespace stand_in
