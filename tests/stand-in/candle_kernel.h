// What candle's kernels need besides: the toolkit's 16-bit and 8-bit floats, and CUDA's own functions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <math.h>

#include <cuda/std/limits>
#include <type_traits>

#include "kernel.h"

// These come after the toolkit's headers, which would otherwise use the GPU's instructions.
#define __CUDA_ARCH__ 900
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0

#undef assert
#define assert(condition) ((condition) ? void() : stand_in::fail_kernel("assertion failed: " #condition))

#define __float_as_int(value) __builtin_bit_cast(int, float(value))
#define __int_as_float(bits) __builtin_bit_cast(float, int(bits))
#define __double_as_longlong(value) __builtin_bit_cast(long long, double(value))
#define __longlong_as_double(bits) __builtin_bit_cast(double, (long long)(bits))

// The dynamic shared memory of the sort.
inline thread_local int dst_row[12 << 10];

template <typename A, typename B>
std::common_type_t<A, B> min(A a, B b) { return a < b ? a : b; }

template <typename A, typename B>
std::common_type_t<A, B> max(A a, B b) { return a > b ? a : b; }

template <typename T>
T atomicCAS(T* place, std::common_type_t<T> expected, std::common_type_t<T> value) {
  T before = *place;
  return *place = before == expected ? value : before, before;
}

template <typename T>
T atomicMin(T* place, std::common_type_t<T> value) { return atomicCAS(place, *place, min(*place, value)); }

template <typename T>
T atomicMax(T* place, std::common_type_t<T> value) { return atomicCAS(place, *place, max(*place, value)); }

inline double normcdf(double x) { return 0.5 * erfc(-x * M_SQRT1_2); }
inline float normcdff(float x) { return normcdf(x); }
inline float rsqrtf(float x) { return 1.f / sqrtf(x); }

#define THROUGH_F32(name, function) \
  template <typename T>             \
  T name(T x) { return T(function(float(x))); }

THROUGH_F32(hcos, cosf) THROUGH_F32(hexp, expf) THROUGH_F32(hlog, logf) THROUGH_F32(hsin, sinf) THROUGH_F32(hsqrt, sqrtf)
