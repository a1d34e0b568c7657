// The softmax of attention that runs in tiles, with one block for each row of scores.

// A tile of scores: [heads, height, stride], of which `width` columns are in use.
struct Tile {
  Index height, width, stride, band_start, band_end, first_row, row_stride, bias_strides[2], first_key;
  unsigned seed[2], threshold;
  float factor, cap;

  INLINE Tile(Reader& read) {
    height = read.index(), width = read.index(), stride = read.index();
    band_start = read.index(), band_end = read.index(), first_row = read.index(), row_stride = read.index();
    bias_strides[0] = read.index(), bias_strides[1] = read.index(), first_key = read.index();
    seed[0] = read.index(), seed[1] = read.index(), threshold = read.index();
    factor = read.real(), cap = read.real();
  }
};

// One query's scores, as its softmax takes them: capped, with their bias, and minus infinity where masked.
template <int N, typename Score, typename Bias>
struct Scores {
  Span<N, Score> products;
  Span<1, Bias> bias;
  // `number` is the row's place in the log sums.
  Index start, number, first_bias, first_key;
  // The columns that the query sees. A tile is narrow enough for 32 bits, which take half the registers.
  unsigned first_seen, count_seen;
  unsigned a, b, threshold;
  float factor, cap;

  INLINE Scores(const Tile& tile, Index row, Span<N, Score> products, Span<1, Bias> bias)
      : products(products), bias(bias), first_key(tile.first_key), threshold(tile.threshold), factor(tile.factor), cap(tile.cap) {
    Index head = row / tile.height, query = row % tile.height;
    start = row * tile.stride, number = tile.first_row + head * tile.row_stride + query;
    first_bias = head * tile.bias_strides[0] + query * tile.bias_strides[1];
    auto column = [&](Index key) { return key < 0 ? 0 : key < tile.width ? key : tile.width; };
    Index first = column(tile.band_start + query), end = column(tile.band_end + query);
    first_seen = first, count_seen = end > first ? end - first : 0;
    a = scrambled(scrambled(tile.seed[0] ^ (unsigned)number) ^ (unsigned)(number >> 32));
    b = scrambled(scrambled(tile.seed[1] ^ (unsigned)number) ^ (unsigned)(number >> 32));
  }

  INLINE bool sees(Index key) const { return (unsigned)key - first_seen < count_seen; }

  // What dropout multiplies a key's weight by. With no dropout the threshold is zero, and the factor one.
  INLINE float kept(Index key) const { return threshold == 0 || scrambled(scrambled((unsigned)(first_key + key) ^ a) + b) >= threshold ? factor : 0.f; }

  INLINE Pack<N> capped(Index at) const {
    return map<N>([=](float product) { return cap > 0.f ? cap * tanhf(product / cap) : product; }, products[start + at]);
  }

  INLINE Pack<N> operator[](Index at) const {
    Pack<N> score = capped(at);
    EACH_LANE(lane) score[lane] = sees(at + lane) ? score[lane] + bias[first_bias + at + lane][0] : __uint_as_float(0xff800000u);
    return score;
  }
};

template <int N, typename LogSum, typename Bias, typename Score, typename Weight>
KERNEL(attention_weights) {
  Reader read(arguments);
  Index count = read.index();
  Tile tile(read);
  Span<1, LogSum> log_sums(read);
  Span<1, Bias> bias(read);
  Span<N, Score> products(read);
  Span<N, Weight> weights(read);
  EACH_ROW(row, count) {
    Scores<N, Score, Bias> scores(tile, row, products, bias);
    Softmax weight(scores, 0, tile.width);
    // A query that sees nothing gets weights of zero, in the backward pass too.
    bool is_blind = weight.sum == 0.f;
    EACH_COLUMN(at, tile.width) {
      Pack<N> score = scores[at];
      EACH_LANE(lane) score[lane] = is_blind ? 0.f : weight(score[lane]) * scores.kept(at + lane);
      weights.put(scores.start + at, score);
    }
    if (threadIdx.x == 0) log_sums.put(scores.number, splat<1>(is_blind ? 0.f : weight.largest + logf(weight.sum)));
  }
}

// The gradient of the bias is added to. No two rows of a tile share an element of it.
template <int N, typename LogSum, typename Bias, typename DBias, typename Score, typename DWeight, typename Weight, typename DScore>
KERNEL(attention_gradients) {
  Reader read(arguments);
  Index count = read.index();
  Tile tile(read);
  Span<1, LogSum> log_sums(read);
  Span<1, Bias> bias(read);
  Span<1, DBias> d_bias(read);
  Span<N, Score> products(read);
  Span<N, DWeight> d_weights(read);
  Span<N, Weight> weights(read);
  Span<N, DScore> d_scores(read);
  EACH_ROW(row, count) {
    Scores<N, Score, Bias> scores(tile, row, products, bias);
    float log_sum = log_sums[scores.number][0], mean = 0.f;
    auto weights_at = [&](Index at) { return map<N>([=](float score) { return __expf(score - log_sum); }, scores[at]); };
    EACH_COLUMN(at, tile.width) {
      Pack<N> weight = weights_at(at), d_weight = d_weights[scores.start + at];
      EACH_LANE(lane) mean += scores.sees(at + lane) ? weight[lane] * scores.kept(at + lane) * d_weight[lane] : 0.f;
    }
    mean = across_block(mean, Sum());
    EACH_COLUMN(at, tile.width) {
      Pack<N> weight = weights_at(at), d_score = d_weights[scores.start + at], capped = scores.capped(at);
      EACH_LANE(lane) {
        float kept = scores.kept(at + lane), gradient = weight[lane] * (kept * d_score[lane] - mean);
        float tanh = tile.cap > 0.f ? capped[lane] / tile.cap : 0.f;
        bool is_seen = scores.sees(at + lane);
        if (is_seen) d_bias.put(scores.first_bias + at + lane, splat<1>(gradient));
        weight[lane] *= kept, d_score[lane] = is_seen ? gradient * (1.f - tanh * tanh) : 0.f;
      }
      weights.put(scores.start + at, weight);
      d_scores.put(scores.start + at, d_score);
    }
  }
}
