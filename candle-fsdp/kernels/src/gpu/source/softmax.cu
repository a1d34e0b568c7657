// Softmax and what is built on it, with one block for each row.

// The softmax of the first `width` elements of a row. One pass finds both the maximum and the sum, since a
// row of logits is too long for the cache: each thread rescales its sum whenever it meets a larger element.
struct Softmax {
  float largest, sum, inverse_sum;

  // `xs` is a span, or anything that is indexed like one.
  template <template <int, typename...> class Row, int N, typename... Dtypes>
  INLINE Softmax(const Row<N, Dtypes...>& xs, Index start, Index width) {
    float own_largest = -3.4028235e38f, own_sum = 0.f;
    EACH_COLUMN(at, width) {
      Pack<N> x = xs[start + at];
      float before = own_largest;
      int lanes = width - at < N ? width - at : N;
      EACH_LANE(lane) own_largest = lane < lanes ? fmaxf(own_largest, x[lane]) : own_largest;
      own_sum *= __expf(before - own_largest);
      EACH_LANE(lane) own_sum += lane < lanes ? __expf(x[lane] - own_largest) : 0.f;
    }
    largest = across_block(own_largest, Max());
    sum = across_block(own_sum * __expf(own_largest - largest), Sum());
    inverse_sum = 1.f / sum;
  }

  INLINE float operator()(float x) const { return __expf(x - largest) * inverse_sum; }
};

template <int N, typename X, typename Y>
KERNEL(softmax) {
  Reader read(arguments);
  Index count = read.index(), width = read.index();
  Span<N, X> x(read);
  Span<N, Y> y(read);
  EACH_ROW(row, count) {
    Softmax weight(x, row * width, width);
    EACH_COLUMN(at, width) y.put(row * width + at, map<N>(weight, x[row * width + at]));
  }
}

template <int N, typename Y, typename Dy, typename Dx>
KERNEL(softmax_backward) {
  Reader read(arguments);
  Index count = read.index(), width = read.index();
  Span<N, Y> ys(read);
  Span<N, Dy> dys(read);
  Span<N, Dx> dx(read);
  EACH_ROW(row, count) {
    Index start = row * width;
    float mean = 0.f;
    EACH_COLUMN(at, width) {
      Pack<N> y = ys[start + at], dy = dys[start + at];
      EACH_LANE(lane) mean += y[lane] * dy[lane];
    }
    mean = across_block(mean, Sum());
    EACH_COLUMN(at, width) dx.put(start + at, map<N>([=](float y, float dy) { return (dy - mean) * y; }, ys[start + at], dys[start + at]));
  }
}

// A class of -1 counts for nothing, and a cap of 0 is none. Each thread reads and overwrites only its own logits.
template <int N, typename Logit, typename Loss>
KERNEL(cross_entropy) {
  Reader read(arguments);
  Index count = read.index(), width = read.index();
  float factor = read.real(), cap = read.real(), inverse_cap = cap > 0.f ? __fdividef(1.f, cap) : 0.f;
  auto rescaled = [=](float x) { return cap > 0.f ? cap * tanhf(x * factor * inverse_cap) : x * factor; };
  const Index* classes = (const Index*)read.pointer();
  Span<N, Logit> logits(read);
  Span<1, Loss> losses(read);
  EACH_ROW(row, count) {
    Index start = row * width, target = classes[row];
    if (factor != 1.f || cap > 0.f) EACH_COLUMN(at, width) logits.put(start + at, map<N>(rescaled, logits[start + at]));
    Softmax weight(logits, start, width);
    float log_sum = logf(weight.sum);
    if (target < 0 && threadIdx.x == 0) losses.put(row, splat<1>(0.f));
    EACH_COLUMN(at, width) {
      Pack<N> logit = logits[start + at], gradient;
      EACH_LANE(lane) {
        if (at + lane == target) losses.put(row, splat<1>(weight.largest - logit[lane] + log_sum));
        gradient[lane] = target < 0 ? 0.f : weight(logit[lane]) - (at + lane == target ? 1.f : 0.f);
        float squashed = logit[lane] * inverse_cap;
        gradient[lane] *= cap > 0.f ? factor * (1.f - squashed * squashed) : factor;
      }
      logits.put(start + at, gradient);
    }
  }
}
