// What the stand-in for the driver, libcuda.so.1, offers to the stand-ins for the other libraries.
//
// A device address is an ordinary pointer, which queued work may follow once it has declared the access.
#pragma once

#include <cuda.h>
#include <library_types.h>

#include <cstdint>
#include <functional>
#include <sstream>
#include <string>
#include <vector>

namespace stand_in {

template <typename... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream joined;
  (joined << ... << parts);
  return joined.str();
}

// The number in an environment variable, or `otherwise`.
int64_t setting(const char* name, int64_t otherwise);

// Reports a call that the real library would reject, and fails the run. The caller returns the error code.
void refuse(const std::string& what);
// Reports what would give wrong results on a GPU, and fails the run and all later calls of this process.
// Inside queued work, the report names that work and its stream.
void fault(const std::string& what);
bool has_faulted();

// Adds a JSON object with these members to the trace, if there is one.
void trace(const std::string& members);

// The ordinal of the device whose context the calling thread has, or -1.
int current_device();
// The devices' compute capability, as in 90.
int compute_capability();

struct Stream;
// Null if the thread has no context, the stream is not of that context, or there has been a fault.
Stream* stream_of(CUstream handle);
// Queues `run`. `kind`, `name` and the count of arithmetic `operations` go to the trace.
void enqueue(Stream* stream, const char* kind, std::string name, uint64_t operations, std::function<void()> run);

// An array in device memory. Strides count elements, and may be zero.
struct Strided {
  const void* data;
  size_t element_bytes;
  std::vector<int64_t> sizes, strides;
};

// Queued work declares each access before it makes it, and its reads before its writes. If the memory is out of
// bounds, freed, unwritten or raced for, these report a fault and end the work by throwing `Abandoned`.
struct Abandoned {};
void reads(const Strided& array);
void writes(const Strided& array);
inline void reads(const void* data, size_t bytes) { reads({data, 1, {int64_t(bytes)}, {1}}); }
inline void writes(void* data, size_t bytes) { writes({data, 1, {int64_t(bytes)}, {1}}); }
// Declares a workspace: it is written, and holds nothing that may be read afterwards.
void clobbers(void* data, size_t bytes);

// These take CUDA_R_32F, CUDA_R_16BF and CUDA_R_16F, and round to the nearest even.
inline size_t size_of(cudaDataType type) { return type == CUDA_R_32F ? 4 : 2; }
void widen(const void* from, cudaDataType type, float* to, size_t count);
void narrow(const float* from, void* to, cudaDataType type, size_t count);

struct Matrix {
  const void* data;
  cudaDataType type;
  int64_t row_stride, column_stride;
};

// Adds a · b to c in f32, where a is m × k, b is k × n, and c's rows are contiguous. It checks nothing.
void add_product(int64_t m, int64_t n, int64_t k, Matrix a, Matrix b, float* c, int64_t c_row_stride);

}  // namespace stand_in
