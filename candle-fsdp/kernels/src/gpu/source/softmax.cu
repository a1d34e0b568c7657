// Softmax and what is built on it, with a block a row.

struct Softmax {
  float largest, sum;

  INLINE Softmax(Span x, Index start, Index width) : largest(-3.4028235e38f), sum(0.f) {
    EACH_COLUMN(at, width) largest = fmaxf(largest, x[start + at]);
    largest = across_block(largest, Max());
    EACH_COLUMN(at, width) sum += expf(x[start + at] - largest);
    sum = across_block(sum, Sum());
  }

  INLINE float operator()(float x) const { return expf(x - largest) / sum; }
};

KERNEL(softmax) {
  Reader read{arguments, 0};
  Index count = read.index(), width = read.index();
  Span x = read.span(), y = read.span();
  EACH_ROW(row, count) {
    Softmax weight(x, row * width, width);
    EACH_COLUMN(at, width) y.put(row * width + at, weight(x[row * width + at]));
  }
}

KERNEL(softmax_backward) {
  Reader read{arguments, 0};
  Index count = read.index(), width = read.index();
  Span y = read.span(), dy = read.span(), dx = read.span();
  EACH_ROW(row, count) {
    Index start = row * width;
    float mean = 0.f;
    EACH_COLUMN(at, width) mean += y[start + at] * dy[start + at];
    mean = across_block(mean, Sum());
    EACH_COLUMN(at, width) dx.put(start + at, (dy[start + at] - mean) * y[start + at]);
  }
}

// A class of -1 counts for nothing. Each thread overwrites only the logits that it has read itself.
KERNEL(cross_entropy) {
  Reader read{arguments, 0};
  Index count = read.index(), width = read.index();
  const Index* classes = read.indices();
  Span logits = read.span(), losses = read.span();
  EACH_ROW(row, count) {
    Index start = row * width, target = classes[row];
    Softmax weight(logits, start, width);
    if (target < 0 && threadIdx.x == 0) losses.put(row, 0.f);
    EACH_COLUMN(at, width) {
      float logit = logits[start + at];
      if (at == target) losses.put(row, weight.largest - logit + logf(weight.sum));
      logits.put(start + at, target < 0 ? 0.f : weight(logit) - (at == target ? 1.f : 0.f));
    }
  }
}

// A tile of attention's scores: [heads, height, stride], of which `width` columns are in use.
struct Tile {
  Index height, width, stride, seen_by_first, first_log, log_stride;

  INLINE Tile(Reader& read) {
    height = read.index(), width = read.index(), stride = read.index();
    seen_by_first = read.index(), first_log = read.index(), log_stride = read.index();
  }

  // Without a causal mask the first query already sees them all.
  INLINE Index seen_by(Index row) const { return seen_by_first + row % height < width ? seen_by_first + row % height : width; }
  INLINE Index log_of(Index row) const { return first_log + row / height * log_stride + row % height; }
};

KERNEL(attention_weights) {
  Reader read{arguments, 0};
  Index count = read.index();
  Tile tile(read);
  Span log_sums = read.span(), scores = read.span(), weights = read.span();
  EACH_ROW(row, count) {
    Index start = row * tile.stride, seen = tile.seen_by(row);
    Softmax weight(scores, start, seen);
    EACH_COLUMN(at, tile.width) weights.put(start + at, at < seen ? weight(scores[start + at]) : 0.f);
    if (threadIdx.x == 0) log_sums.put(tile.log_of(row), weight.largest + logf(weight.sum));
  }
}

KERNEL(attention_gradients) {
  Reader read{arguments, 0};
  Index count = read.index();
  Tile tile(read);
  Span log_sums = read.span(), scores = read.span(), d_weights = read.span(), weights = read.span(), d_scores = read.span();
  EACH_ROW(row, count) {
    Index start = row * tile.stride, seen = tile.seen_by(row);
    float log_sum = log_sums[tile.log_of(row)], mean = 0.f;
    EACH_COLUMN(at, seen) mean += expf(scores[start + at] - log_sum) * d_weights[start + at];
    mean = across_block(mean, Sum());
    EACH_COLUMN(at, tile.width) {
      float weight = at < seen ? expf(scores[start + at] - log_sum) : 0.f;
      weights.put(start + at, weight);
      d_scores.put(start + at, weight * (d_weights[start + at] - mean));
    }
  }
}
