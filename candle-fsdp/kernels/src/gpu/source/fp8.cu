// To and from fp8, with the same bits as on the CPU.

#define F32_INFINITY 0x7f800000u
#define NAN_CODE 0x7fu

// As `Fp8Run`. Each method takes the words of any number of runs, and an index that counts on through them.
struct Run {
  unsigned fraction_bits;
  Index block, len, blocks, words;

  INLINE Run(Reader& read) {
    fraction_bits = read.index();
    block = read.index(), len = read.index(), blocks = read.index(), words = read.index();
  }

  INLINE bool is_e4m3() const { return fraction_bits == 3; }
  INLINE unsigned rebias() const { return (is_e4m3() ? 120u : 112u) << 23; }
  INLINE float largest() const { return is_e4m3() ? 448.f : 57344.f; }
  INLINE float least_normal() const { return __uint_as_float(rebias() + (1u << 23)); }
  INLINE float least() const { return least_normal() / (1 << fraction_bits); }

  INLINE float scale(Span runs, Index at) const { return fmaxf(runs[at / len * words + at % len / block], 1e-30f) / largest(); }

  INLINE unsigned char& byte(Span runs, Index at) const {
    return ((unsigned char*)((float*)runs.data + at / len * words + blocks))[at % len];
  }

  INLINE void put(Span runs, Index at, float value) const {
    unsigned given = __float_as_uint(fabsf(value)), dropped = 23 - fraction_bits;
    float scaled = fminf(fabsf(value) * (1.f / scale(runs, at)), largest());
    unsigned bits = __float_as_uint(scaled);
    unsigned code = (bits + (1u << (dropped - 1)) - 1 + ((bits >> dropped) & 1) - rebias()) >> dropped;
    if (scaled < least_normal()) code = (unsigned)rintf(scaled / least());
    if (given >= F32_INFINITY) code = given == F32_INFINITY && !is_e4m3() ? 0x7cu : NAN_CODE;
    byte(runs, at) = code | (__float_as_uint(value) >> 24 & 0x80u);
  }

  INLINE float get(Span runs, Index at) const {
    unsigned stored = byte(runs, at), code = stored & 0x7fu, bits = (code << (23 - fraction_bits)) + rebias();
    if (code < 1u << fraction_bits) bits = __float_as_uint(code * least());
    if (code >= (is_e4m3() ? NAN_CODE : 0x7cu)) bits = code == 0x7cu ? F32_INFINITY : 0x7fc00000u;
    return __uint_as_float(bits | (stored & 0x80u) << 24) * scale(runs, at);
  }
};

KERNEL(largest_finite) {
  Reader read{arguments, 0};
  Index count = read.index(), len = read.index(), block = read.index(), blocks = read.index();
  Index stride = read.index(), given = read.index();
  Span x = read.span(), out = read.span();
  EACH_ROW(row, count) {
    Index part = row / blocks, within = row % blocks * block, start = part * len + within;
    Index width = len - within < block ? len - within : block;
    float largest = 0.f;
    EACH_COLUMN(at, width) {
      float magnitude = start + at < given ? fabsf(x[start + at]) : 0.f;
      if (__float_as_uint(magnitude) < F32_INFINITY) largest = fmaxf(largest, magnitude);
    }
    largest = across_block(largest, Max());
    if (threadIdx.x == 0) out.put(part * stride + row % blocks, largest);
  }
}

KERNEL(fp8_encode) {
  Reader read{arguments, 0};
  Index count = read.index();
  Run run(read);
  Index given = read.index();
  Span x = read.span(), runs = read.span();
  EACH_ELEMENT(at, count) run.put(runs, at, at < given ? x[at] : 0.f);
}

KERNEL(fp8_decode) {
  Reader read{arguments, 0};
  Index count = read.index();
  Run run(read);
  Span runs = read.span(), out = read.span();
  EACH_ELEMENT(at, count) out.put(at, run.get(runs, at));
}

KERNEL(fp8_sum) {
  Reader read{arguments, 0};
  Index count = read.index();
  Run run(read);
  Index parts = read.index(), own = read.index(), given = read.index();
  Span runs = read.span(), exact = read.span(), out = read.span();
  EACH_ELEMENT(at, count) {
    float sum = 0.f;
    for (Index part = 0; part < parts; part++) sum += part != own ? run.get(runs, part * count + at) : at < given ? exact[at] : 0.f;
    out.put(at, sum);
  }
}

