// Enough of CUDA C++ for the host's compiler to build one kernel. It includes little, so that it builds quickly.
#pragma once

#include "driver/grid.h"

// Being inline, the kernels that were not asked for are not compiled.
#undef __global__
#undef __device__
#undef __host__
#undef __forceinline__
#undef __shared__
#undef __launch_bounds__
#define __global__ inline
#define __device__
#define __host__
#define __forceinline__ inline
#define __shared__ thread_local
#define __launch_bounds__(...)

extern "C" {
float fabsf(float) noexcept;
float fmaxf(float, float) noexcept;
float fminf(float, float) noexcept;
float logf(float) noexcept;
float rintf(float) noexcept;
float sqrtf(float) noexcept;
float tanhf(float) noexcept;
}

#define __expf __builtin_expf
#define __float_as_uint(value) __builtin_bit_cast(unsigned, float(value))
#define __uint_as_float(bits) __builtin_bit_cast(float, unsigned(bits))
#define __fdividef(a, b) ((a) / (b))
#define __syncthreads stand_in::synchronize_block

inline float widen_f16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short round_to_f16(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }

template <typename T>
T __shfl_xor_sync(unsigned, T value, int distance, int = 32) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = stand_in::shuffle(bits, distance);
  __builtin_memcpy(static_cast<void*>(&value), &bits, sizeof value);
  return value;
}

// Only one thread of a grid runs at a time.
template <typename T, typename Term>
T atomicAdd(T* sum, Term term) {
  T before = *sum;
  return *sum = before + T(term), before;
}

namespace stand_in {

template <auto FUNCTION, typename... Parameters>
struct Entry {
  template <int... AT>
  __attribute__((flatten)) static void run(void* const* parameters) {
    FUNCTION(*static_cast<Parameters*>(parameters[AT])...);
  }
};

template <auto FUNCTION, typename... Parameters>
constexpr Kernel describe(void (*)(Parameters...)) {
  return {sizeof...(Parameters), {sizeof(Parameters)...}, Entry<FUNCTION, Parameters...>::template run<__integer_pack(int(sizeof...(Parameters)))...>};
}

}  // namespace stand_in

#define EXPORT(function) \
  extern "C" __attribute__((visibility("default"))) const stand_in::Kernel stand_in_kernel = stand_in::describe<function>(function);
