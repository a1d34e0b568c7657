// What all kernels share. A block has a multiple of 32 threads, and a grid has any number of blocks.

typedef long long Index;
typedef unsigned long long Word;

#define KERNEL(name) extern "C" __global__ void kernel_##name(Arguments arguments)
#define INLINE __device__ __forceinline__
#define EACH_ELEMENT(at, count) \
  for (Index at = (Index)blockIdx.x * blockDim.x + threadIdx.x; at < count; at += (Index)gridDim.x * blockDim.x)
#define EACH_ROW(row, count) for (Index row = blockIdx.x; row < count; row += gridDim.x)
#define EACH_COLUMN(column, width) for (Index column = threadIdx.x; column < width; column += blockDim.x)

#ifdef __CUDACC__
INLINE float widen_f16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

INLINE unsigned short round_to_f16(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

INLINE unsigned short round_to_bf16(float value) {
  unsigned bits = __float_as_uint(value);
  return (value != value ? bits | 0x400000u : bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
}

// Elements of a type that is known only at run time. All threads take the same branch.
struct Span {
  enum { F32, BF16, F16 };
  void* data;
  int type;
  bool add;

  INLINE float operator[](Index at) const {
    if (type == F32) return ((const float*)data)[at];
    unsigned short bits = ((const unsigned short*)data)[at];
    return type == BF16 ? __uint_as_float((unsigned)bits << 16) : widen_f16(bits);
  }

  // For an input that may be left out.
  INLINE float get(Index at, float otherwise) const { return data ? (*this)[at] : otherwise; }

  INLINE void put(Index at, float value) const {
    if (add) value += (*this)[at];
    if (type == F32) ((float*)data)[at] = value;
    else ((unsigned short*)data)[at] = type == BF16 ? round_to_bf16(value) : round_to_f16(value);
  }
};

struct Arguments {
  Word words[24];
};

// Takes the arguments in the order that `launch` packed them in.
struct Reader {
  const Arguments& arguments;
  int next;

  INLINE Index index() { return (Index)arguments.words[next++]; }
  INLINE float real() { return __uint_as_float((unsigned)index()); }
  INLINE Span span() {
    Index address = index(), kind = index();
    return Span{(void*)address, (int)(kind & 3), (kind & 4) != 0};
  }
  INLINE const Index* indices() { return (const Index*)span().data; }
};

struct Sum {
  INLINE float operator()(float a, float b) const { return a + b; }
};

struct Max {
  INLINE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Every thread of the block must call it, and every one gets the result.
template <typename Join>
INLINE float across_block(float value, Join join) {
  __shared__ float of_warps[32];
  for (int distance = 16; distance > 0; distance /= 2) value = join(value, __shfl_xor_sync(0xffffffffu, value, distance));
  // Threads may still be reading the last call's results.
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_warps[0];
  for (unsigned warp = 1; warp < blockDim.x / 32; warp++) value = join(value, of_warps[warp]);
  return value;
}

