// Dropout with the CPU's masks: element i is kept if word i of a ChaCha8 stream reaches the threshold.

INLINE unsigned rotate_left(unsigned word, int bits) { return word << bits | word >> (32 - bits); }

INLINE void quarter_round(unsigned& a, unsigned& b, unsigned& c, unsigned& d) {
  a += b, d = rotate_left(d ^ a, 16);
  c += d, b = rotate_left(b ^ c, 12);
  a += b, d = rotate_left(d ^ a, 8);
  c += d, b = rotate_left(b ^ c, 7);
}

// A thread takes the 16 elements of one block of the stream, and the grid counts those blocks.
template <int N, typename X, typename Y>
KERNEL(dropout) {
  Reader read(arguments);
  Index blocks = read.index(), len = read.index();
  unsigned start[16] = {0x61707865u, 0x3320646eu, 0x79622d32u, 0x6b206574u};
  for (int word = 4; word < 12; word++) start[word] = read.index();
  unsigned threshold = read.index();
  float factor = read.real();
  Span<N, X> xs(read);
  Span<N, Y> y(read);
  EACH_STEP(block, blocks, 1) {
    start[12] = (unsigned)block, start[13] = (unsigned)(block >> 32);
    unsigned state[16], kept = 0;
    for (int word = 0; word < 16; word++) state[word] = start[word];
    for (int twice = 0; twice < 4; twice++) {
      for (int at = 0; at < 4; at++) quarter_round(state[at], state[4 + at], state[8 + at], state[12 + at]);
      for (int at = 0; at < 4; at++) quarter_round(state[at], state[4 + (at + 1) % 4], state[8 + (at + 2) % 4], state[12 + (at + 3) % 4]);
    }
    for (int word = 0; word < 16; word++) kept |= (unsigned)(state[word] + start[word] >= threshold) << word;
    for (Index at = 16 * block; at < 16 * (block + 1) && at < len; at += N, kept >>= N) {
      Pack<N> x = xs[at];
      EACH_LANE(lane) x[lane] *= kept >> lane & 1 ? factor : 0.f;
      y.put(at, x);
    }
  }
}

