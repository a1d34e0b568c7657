// Layer norm and RMS norm, with one block for each row. A row is read from memory once, and from the cache
// after that.

struct Normalizer {
  float mean, inverse_deviation;

  template <int N, typename X>
  INLINE Normalizer(Span<N, X> xs, Index start, Index width, bool remove_mean, float eps) {
    float sum = 0.f, squares = 0.f;
    if (remove_mean) {
      EACH_COLUMN(at, width) {
        Pack<N> x = xs[start + at];
        EACH_LANE(lane) sum += x[lane];
      }
      sum = across_block(sum, Sum());
    }
    mean = sum / width;
    EACH_COLUMN(at, width) {
      Pack<N> x = xs[start + at];
      EACH_LANE(lane) squares += (x[lane] - mean) * (x[lane] - mean);
    }
    inverse_deviation = 1.f / sqrtf(across_block(squares, Sum()) / width + eps);
  }

  INLINE float operator()(float x) const { return (x - mean) * inverse_deviation; }
};

template <int N, typename X, typename Scale, typename Shift, typename Y>
KERNEL(norm_forward) {
  Reader read(arguments);
  Index count = read.index(), width = read.index(), per_group = read.index(), remove_mean = read.index();
  float eps = read.real(), offset = read.real();
  Span<N, X> xs(read);
  Span<N, Scale> scales(read);
  Span<N, Shift> shifts(read);
  Span<N, Y> y(read);
  EACH_ROW(row, count) {
    Index start = row * width, shared = row / per_group * width;
    Normalizer normal(xs, start, width, remove_mean, eps);
    auto output = [=](float x, float scale, float shift) { return normal(x) * (offset + scale) + shift; };
    EACH_COLUMN(at, width) y.put(start + at, map<N>(output, xs[start + at], scales[shared + at], shifts[shared + at]));
  }
}

// The backward pass also writes each row's mean and inverse deviation, from which `sum_columns` makes the
// scale's gradient.
template <int N, typename X, typename Scale, typename Dy, typename Dx, typename Statistic>
KERNEL(norm_backward) {
  Reader read(arguments);
  Index count = read.index(), width = read.index(), per_group = read.index(), remove_mean = read.index();
  float eps = read.real(), offset = read.real();
  Span<N, X> xs(read);
  Span<N, Scale> scales(read);
  Span<N, Dy> dys(read);
  Span<N, Dx> dx(read);
  Span<1, Statistic> statistics(read);
  EACH_ROW(row, count) {
    Index start = row * width, shared = row / per_group * width;
    Normalizer normal(xs, start, width, remove_mean, eps);
    float mean = 0.f, along = 0.f;
    EACH_COLUMN(at, width) {
      Pack<N> x = xs[start + at], scale = scales[shared + at], dy = dys[start + at];
      EACH_LANE(lane) {
        mean += dy[lane] * (offset + scale[lane]);
        along += dy[lane] * (offset + scale[lane]) * normal(x[lane]);
      }
    }
    mean = remove_mean ? across_block(mean, Sum()) / width : 0.f;
    along = across_block(along, Sum()) / width;
    auto gradient = [=](float x, float scale, float dy) { return (dy * (offset + scale) - mean - normal(x) * along) * normal.inverse_deviation; };
    EACH_COLUMN(at, width) dx.put(start + at, map<N>(gradient, xs[start + at], scales[shared + at], dys[start + at]));
    if (threadIdx.x == 0) {
      statistics.put(2 * row, splat<1>(normal.mean));
      statistics.put(2 * row + 1, splat<1>(normal.inverse_deviation));
    }
  }
}

