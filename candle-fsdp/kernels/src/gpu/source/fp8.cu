// Conversions to and from fp8, with the same bits as on the CPU.

#define F32_INFINITY 0x7f800000u
#define NAN_CODE 0x7fu

struct Fp8Format {
  unsigned fraction_bits;

  INLINE bool is_e4m3() const { return fraction_bits == 3; }
  INLINE unsigned rebias() const { return (is_e4m3() ? 120u : 112u) << 23; }
  INLINE float largest() const { return is_e4m3() ? 448.f : 57344.f; }
  INLINE float least_normal() const { return __uint_as_float(rebias() + (1u << 23)); }
  // The smallest number above zero, and its inverse. Both are powers of two, so products with them are exact.
  INLINE float least() const { return __uint_as_float(rebias() + (1u << 23) - (fraction_bits << 23)); }
  INLINE float inverse_least() const { return __uint_as_float((254u << 23) - __float_as_uint(least())); }

  INLINE unsigned encode(float value, float inverse_scale) const {
    unsigned given = __float_as_uint(fabsf(value)), dropped = 23 - fraction_bits;
    float scaled = fminf(fabsf(value) * inverse_scale, largest());
    unsigned bits = __float_as_uint(scaled);
    unsigned code = (bits + (1u << (dropped - 1)) - 1 + ((bits >> dropped) & 1) - rebias()) >> dropped;
    if (scaled < least_normal()) code = (unsigned)rintf(scaled * inverse_least());
    if (given >= F32_INFINITY) code = given == F32_INFINITY && !is_e4m3() ? 0x7cu : NAN_CODE;
    return code | (__float_as_uint(value) >> 24 & 0x80u);
  }

  INLINE float decode(unsigned stored) const {
    unsigned code = stored & 0x7fu, bits = (code << (23 - fraction_bits)) + rebias();
    if (code < 1u << fraction_bits) bits = __float_as_uint(code * least());
    if (code >= (is_e4m3() ? NAN_CODE : 0x7cu)) bits = code == 0x7cu ? F32_INFINITY : 0x7fc00000u;
    return __uint_as_float(bits | (stored & 0x80u) << 24);
  }
};

// Any number of `Fp8Run`s, one after another. The N elements of a pack share a run and a scale.
struct Runs : Fp8Format {
  Index block, len, blocks, words;
  float* data;

  INLINE Runs(Reader& read) {
    fraction_bits = read.index();
    block = read.index(), len = read.index(), blocks = read.index(), words = read.index();
    data = (float*)read.pointer();
  }

  INLINE float scale(Index run, Index at) const { return fmaxf(data[run * words + at / block], 1e-30f) / largest(); }

  // The codes follow the scales, so they are aligned only to four bytes.
  INLINE unsigned char* codes(Index run, Index at) const { return (unsigned char*)(data + run * words + blocks) + at; }

  template <int N>
  INLINE void put(Index run, Index at, Pack<N> values) const {
    float inverse_scale = 1.f / scale(run, at);
    Bytes<N> bytes;
    EACH_LANE(lane) bytes.set(lane, encode(values[lane], inverse_scale));
    bytes.store(codes(run, at));
  }

  template <int N>
  INLINE Pack<N> get(Index run, Index at) const {
    Bytes<N> bytes(codes(run, at));
    Pack<N> values;
    float factor = scale(run, at);
    EACH_LANE(lane) values[lane] = decode(bytes[lane]) * factor;
    return values;
  }
};

template <int N, typename X, typename Y>
KERNEL(largest_finite) {
  Reader read(arguments);
  Index count = read.index(), len = read.index(), block = read.index(), blocks = read.index();
  Index stride = read.index(), given = read.index();
  Span<N, X> xs(read);
  Span<1, Y> y(read);
  EACH_ROW(row, count) {
    Index part = row / blocks, within = row % blocks * block, start = part * len + within;
    Index width = len - within < block ? len - within : block;
    float largest = 0.f;
    EACH_COLUMN(at, width) {
      Pack<N> x = start + at < given ? xs[start + at] : splat<N>(0.f);
      EACH_LANE(lane) largest = __float_as_uint(fabsf(x[lane])) < F32_INFINITY ? fmaxf(largest, fabsf(x[lane])) : largest;
    }
    largest = across_block(largest, Max());
    if (threadIdx.x == 0) y.put(part * stride + row % blocks, splat<1>(largest));
  }
}

template <int N, typename X>
KERNEL(fp8_encode) {
  Reader read(arguments);
  Index count = read.index();
  Runs runs(read);
  Index given = read.index();
  Span<N, X> x(read);
  EACH_ELEMENT(at, count) runs.put(at / runs.len, at % runs.len, at < given ? x[at] : splat<N>(0.f));
}

template <int N, typename Y>
KERNEL(fp8_decode) {
  Reader read(arguments);
  Index count = read.index();
  Runs runs(read);
  Span<N, Y> y(read);
  EACH_ELEMENT(at, count) y.put(at, runs.get<N>(at / runs.len, at % runs.len));
}

template <int N, typename Exact, typename Y>
KERNEL(fp8_sum) {
  Reader read(arguments);
  Index count = read.index();
  Runs runs(read);
  Index parts = read.index(), own = read.index(), given = read.index();
  Span<N, Exact> exact(read);
  Span<N, Y> y(read);
  EACH_ELEMENT(at, count) {
    Pack<N> sum = splat<N>(0.f);
    for (Index part = 0; part < parts; part++) {
      sum = map<N>(Sum(), sum, part != own ? runs.get<N>(part, at) : at < given ? exact[at] : splat<N>(0.f));
    }
    y.put(at, sum);
  }
}

// Each block of a `Code` is its scale and then 64 bytes. With no fraction bits they are integers.
template <int N, typename Words, typename Y>
KERNEL(dequantize) {
  Reader read(arguments);
  Index count = read.index();
  Fp8Format format = {(unsigned)read.index()};
  Span<1, Words> words(read);
  Span<N, Y> y(read);
  EACH_ELEMENT(at, count) {
    const float* block = (const float*)words.data + at / 64 * 17;
    Bytes<N> bytes((const unsigned char*)(block + 1) + at % 64);
    Pack<N> values;
    EACH_LANE(lane) values[lane] = (format.fraction_bits ? format.decode(bytes[lane]) : (float)(signed char)bytes[lane]) * *block;
    y.put(at, values);
  }
}

