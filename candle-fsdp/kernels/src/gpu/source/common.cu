// What all kernels share.
//
// A kernel is a template over N, the elements that a thread takes at a time, and the dtype of each of its
// spans. N is 8 or 4 where that makes every access 16 bytes, and 1 where a size or an address is odd.
// A block has a multiple of 32 threads, up to 256. Every kernel loops, so a grid may have any size.

typedef long long Index;
typedef unsigned long long Word;

#define INLINE __device__ __forceinline__
#define KERNEL(name) INLINE void name(const Arguments& arguments)

#define EACH_LANE(lane) for (int lane = 0; lane < N; lane++)
#define EACH_STEP(at, count, step) \
  for (Index at = ((Index)blockIdx.x * blockDim.x + threadIdx.x) * step; at < count; at += (Index)gridDim.x * blockDim.x * step)
#define EACH_ELEMENT(at, count) EACH_STEP(at, count, N)
#define EACH_ROW(row, count) for (Index row = blockIdx.x; row < count; row += gridDim.x)
#define EACH_COLUMN(column, width) for (Index column = threadIdx.x * N; column < width; column += blockDim.x * N)

#ifdef __CUDACC_RTC__
// Unrolling lets a thread have several loads in flight.
#define UNROLL_FOUR _Pragma("unroll 4")

// When it is told that the memory is global, the compiler uses its quicker loads and stores.
INLINE void* pointer_to(Word address) { return __cvta_global_to_generic(address); }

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
#else
#define UNROLL_FOUR
INLINE void* pointer_to(Word address) { return (void*)address; }
#endif

// The dtypes. The 16-bit ones convert a word of two elements at a time, the first in its low half.
struct F32 {
  enum { SIZE = 4 };
};

struct Bf16 {
  enum { SIZE = 2 };
  static INLINE float low(unsigned word) { return __uint_as_float(word << 16); }
  static INLINE float high(unsigned word) { return __uint_as_float(word & 0xffff0000u); }

#if defined(__CUDACC_RTC__) && __CUDA_ARCH__ >= 800
  static INLINE unsigned word(float low, float high) {
    unsigned both;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
  }
#else
  static INLINE unsigned round(float value) {
    unsigned bits = __float_as_uint(value);
    return (value != value ? bits | 0x400000u : bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
  }
  static INLINE unsigned word(float low, float high) { return round(low) | round(high) << 16; }
#endif
};

struct F16 {
  enum { SIZE = 2 };
  static INLINE float low(unsigned word) { return widen_f16(word & 0xffffu); }
  static INLINE float high(unsigned word) { return widen_f16(word >> 16); }
  static INLINE unsigned word(float low, float high) { return round_to_f16(low) | (unsigned)round_to_f16(high) << 16; }
};

// The dtype of an empty span, which stands for an operand that is left out.
struct Absent {
  enum { SIZE = 0 };
};

// N neighbouring elements, in registers.
template <int N>
struct Pack {
  float lanes[N];

  // Copies go lane by lane. With the implicit ones, NVRTC 13.0 may never end on a choice between two packs.
  Pack() = default;
  INLINE Pack(const Pack& other) { *this = other; }
  INLINE void operator=(const Pack& other) { EACH_LANE(lane) lanes[lane] = other.lanes[lane]; }

  INLINE float& operator[](int lane) { return lanes[lane]; }
  INLINE float operator[](int lane) const { return lanes[lane]; }
};

// Applies `function` lane by lane.
template <int N, typename Function, typename... Packs>
INLINE Pack<N> map(Function function, const Packs&... packs) {
  Pack<N> result;
  EACH_LANE(lane) result[lane] = function(packs[lane]...);
  return result;
}

template <int N>
INLINE Pack<N> splat(float value) {
  return map<N>([=] { return value; });
}

struct Arguments {
  Word words[32];
};

// Takes the arguments in the order that `launch` packed them in.
struct Reader {
  const Arguments& arguments;
  int next;

  INLINE Reader(const Arguments& arguments) : arguments(arguments), next(0) {}
  INLINE Index index() { return (Index)arguments.words[next++]; }
  INLINE float real() { return __uint_as_float((unsigned)index()); }
  INLINE void* pointer() { return pointer_to(index()); }
};

// What one 128-bit load or store moves.
struct alignas(16) Vector {
  unsigned words[4];
};

// Elements of dtype T in memory. Every index into it is a multiple of N.
template <int N, typename T>
struct Span {
  enum { VECTORS = N * T::SIZE / 16 };
  char* data;
  // Whether `put` adds to what is there.
  bool add;

  INLINE Span(Reader& read) {
    data = (char*)read.pointer();
    add = read.index();
  }

  // An absent span reads as `otherwise`.
  INLINE Pack<N> get(Index at, float otherwise) const {
    Pack<N> pack = splat<N>(otherwise);
    if constexpr (N == 1 && T::SIZE == 4) pack[0] = ((const float*)data)[at];
    if constexpr (N == 1 && T::SIZE == 2) pack[0] = T::low(((const unsigned short*)data)[at]);
    if constexpr (VECTORS > 0) {
      for (int part = 0; part < VECTORS; part++) {
        Vector vector = ((const Vector*)(data + at * T::SIZE))[part];
        for (int word = 0; word < 4; word++) {
          if constexpr (T::SIZE == 4) pack[4 * part + word] = __uint_as_float(vector.words[word]);
          else pack[2 * word] = T::low(vector.words[word]), pack[2 * word + 1] = T::high(vector.words[word]);
        }
      }
    }
    return pack;
  }

  INLINE Pack<N> operator[](Index at) const { return get(at, 0.f); }

  INLINE void put(Index at, Pack<N> pack) const {
    if (add) pack = map<N>([](float term, float sum) { return term + sum; }, pack, (*this)[at]);
    if constexpr (N == 1 && T::SIZE == 4) ((float*)data)[at] = pack[0];
    if constexpr (N == 1 && T::SIZE == 2) ((unsigned short*)data)[at] = (unsigned short)T::word(pack[0], 0.f);
    if constexpr (VECTORS > 0) {
      for (int part = 0; part < VECTORS; part++) {
        Vector vector;
        for (int word = 0; word < 4; word++) {
          if constexpr (T::SIZE == 4) vector.words[word] = __float_as_uint(pack[4 * part + word]);
          else vector.words[word] = T::word(pack[2 * word], pack[2 * word + 1]);
        }
        ((Vector*)(data + at * T::SIZE))[part] = vector;
      }
    }
  }
};

// N neighbouring bytes, in registers. Unless N is 1, their address is a multiple of four.
template <int N>
struct Bytes {
  unsigned packed[2] = {};

  Bytes() = default;
  INLINE Bytes(const unsigned char* from) {
    if (N == 1) packed[0] = *from;
    for (int word = 0; word < N / 4; word++) packed[word] = ((const unsigned*)from)[word];
  }

  INLINE unsigned operator[](int lane) const { return packed[lane / 4] >> lane % 4 * 8 & 0xffu; }
  // The lane must still be zero.
  INLINE void set(int lane, unsigned byte) { packed[lane / 4] |= (byte & 0xffu) << lane % 4 * 8; }

  INLINE void store(unsigned char* to) const {
    if (N == 1) *to = packed[0];
    for (int word = 0; word < N / 4; word++) ((unsigned*)to)[word] = packed[word];
  }
};

// A hash of consecutive numbers that passes for random. The CPU's kernels have the same.
INLINE unsigned scrambled(unsigned bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return bits ^ bits >> 16;
}

struct Sum {
  INLINE float operator()(float a, float b) const { return a + b; }
};

struct Max {
  INLINE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Every thread of the block must call it, and every one gets the result.
template <typename Join>
INLINE float across_block(float value, Join join) {
  __shared__ float of_warps[8];
  for (int distance = 16; distance > 0; distance /= 2) value = join(value, __shfl_xor_sync(0xffffffffu, value, distance));
  if (blockDim.x == 32) return value;
  // Threads may still be reading the last call's results.
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_warps[0];
  for (unsigned warp = 1; warp < blockDim.x / 32; warp++) value = join(value, of_warps[warp]);
  return value;
}

