// Kernels with a block a row.

KERNEL(gated_add) {
  Reader read{arguments, 0};
  Index count = read.index(), width = read.index(), per_group = read.index();
  Span residual = read.span(), x = read.span(), gate = read.span(), y = read.span();
  EACH_ROW(row, count) {
    Index start = row * width, shared = row / per_group * width;
    EACH_COLUMN(at, width) y.put(start + at, residual.get(start + at, 0.f) + x.get(start + at, 1.f) * gate[shared + at]);
  }
}

KERNEL(sum_of_squares) {
  Reader read{arguments, 0};
  Index count = read.index(), piece = read.index(), len = read.index();
  Span x = read.span(), out = read.span();
  EACH_ROW(row, count) {
    Index start = row * piece, width = len - start < piece ? len - start : piece;
    float sum = 0.f;
    EACH_COLUMN(at, width) sum += x[start + at] * x[start + at];
    sum = across_block(sum, Sum());
    if (threadIdx.x == 0) out.put(row, sum);
  }
}

struct Normalizer {
  float mean, inverse_deviation;

  INLINE Normalizer(Span x, Index start, Index width, bool remove_mean, float eps) {
    float sum = 0.f, squares = 0.f;
    if (remove_mean) {
      EACH_COLUMN(at, width) sum += x[start + at];
      sum = across_block(sum, Sum());
    }
    mean = sum / width;
    EACH_COLUMN(at, width) squares += (x[start + at] - mean) * (x[start + at] - mean);
    inverse_deviation = 1.f / sqrtf(across_block(squares, Sum()) / width + eps);
  }

  INLINE float operator()(float x) const { return (x - mean) * inverse_deviation; }
};

KERNEL(norm_forward) {
  Reader read{arguments, 0};
  Index count = read.index(), width = read.index(), per_group = read.index(), remove_mean = read.index();
  float eps = read.real();
  Span x = read.span(), scales = read.span(), shifts = read.span(), y = read.span();
  EACH_ROW(row, count) {
    Index start = row * width, shared = row / per_group * width;
    Normalizer normal(x, start, width, remove_mean, eps);
    EACH_COLUMN(at, width) y.put(start + at, normal(x[start + at]) * scales[shared + at] + shifts.get(shared + at, 0.f));
  }
}

KERNEL(norm_backward) {
  Reader read{arguments, 0};
  Index count = read.index(), width = read.index(), per_group = read.index(), remove_mean = read.index();
  float eps = read.real();
  Span x = read.span(), scales = read.span(), dy = read.span(), dx = read.span(), statistics = read.span();
  EACH_ROW(row, count) {
    Index start = row * width, shared = row / per_group * width;
    Normalizer normal(x, start, width, remove_mean, eps);
    float mean = 0.f, along = 0.f;
    EACH_COLUMN(at, width) {
      float gradient = dy[start + at] * scales[shared + at];
      mean += gradient;
      along += gradient * normal(x[start + at]);
    }
    mean = remove_mean ? across_block(mean, Sum()) / width : 0.f;
    along = across_block(along, Sum()) / width;
    EACH_COLUMN(at, width) {
      float gradient = dy[start + at] * scales[shared + at];
      dx.put(start + at, (gradient - mean - normal(x[start + at]) * along) * normal.inverse_deviation);
    }
    if (threadIdx.x == 0) {
      statistics.put(2 * row, normal.mean);
      statistics.put(2 * row + 1, normal.inverse_deviation);
    }
  }
}

KERNEL(rope) {
  Reader read{arguments, 0};
  Index count = read.index(), width = read.index(), half_head = read.index(), tokens = read.index();
  Index per_sample = read.index(), table_stride = read.index(), interleaved = read.index(), backwards = read.index();
  Span x = read.span(), cosines = read.span(), sines = read.span(), y = read.span();
  EACH_ROW(row, count) {
    Index angles = row / per_sample * table_stride + row % tokens * half_head;
    EACH_COLUMN(pair, width / 2) {
      // In 32 bits: a division in 64 would cost more than the memory traffic.
      Index within = (unsigned)pair % (unsigned)half_head;
      Index first = row * width + (interleaved ? 2 * pair : 2 * pair - within), second = first + (interleaved ? 1 : half_head);
      float a = x[first], b = x[second], cosine = cosines[angles + within];
      float sine = backwards ? -sines[angles + within] : sines[angles + within];
      y.put(first, a * cosine - b * sine);
      y.put(second, a * sine + b * cosine);
    }
  }
}

KERNEL(take_rows) {
  Reader read{arguments, 0};
  Index count = read.index(), width = read.index();
  const Index* rows = read.indices();
  Span table = read.span(), out = read.span();
  EACH_ROW(row, count) EACH_COLUMN(at, width) out.put(row * width + at, table[rows[row] * width + at]);
}

// `moves` is pairs of a row of the table and a row of the source, sorted.
KERNEL(spread_rows) {
  Reader read{arguments, 0};
  Index count = read.index(), width = read.index();
  const Index* moves = read.indices();
  Span source = read.span(), table = read.span();
  EACH_ROW(first, count) {
    Index row = moves[2 * first];
    if (first > 0 && moves[2 * first - 2] == row) continue;
    EACH_COLUMN(at, width) {
      float sum = 0.f;
      for (Index move = first; move < count && moves[2 * move] == row; move++) sum += source[moves[2 * move + 1] * width + at];
      table.put(row * width + at, sum);
    }
  }
}

