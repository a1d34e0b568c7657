// Gates, padding, rope and look-ups, which work on rows.

template <int N, typename Residual, typename X, typename Gate, typename Y>
KERNEL(gated_add) {
  Reader read(arguments);
  Index count = read.index(), width = read.index(), per_group = read.index();
  Span<N, Residual> residuals(read);
  Span<N, X> xs(read);
  Span<N, Gate> gates(read);
  Span<N, Y> y(read);
  auto output = [](float residual, float x, float gate) { return residual + x * gate; };
  EACH_ROW(row, count) {
    Index start = row * width, shared = row / per_group * width;
    EACH_COLUMN(at, width) y.put(start + at, map<N>(output, residuals[start + at], xs.get(start + at, 1.f), gates[shared + at]));
  }
}

// Copies rows of `from_width` elements to rows of `to_width`, cut short or filled up with zeros. Unless `unit`
// is zero, only the first `lengths[row] * unit` elements of a row are read.
template <int N, typename X, typename Y>
KERNEL(resize_rows) {
  Reader read(arguments);
  Index count = read.index(), from_width = read.index(), to_width = read.index(), unit = read.index();
  const int* lengths = (const int*)read.pointer();
  Span<N, X> x(read);
  Span<N, Y> y(read);
  EACH_ELEMENT(at, count) {
    Index row = at / to_width, column = at - row * to_width;
    Index width = unit ? lengths[row] * unit : from_width;
    y.put(at, column < width ? x[row * from_width + column] : splat<N>(0.f));
  }
}

// A thread turns N pairs, which lie in two packs: side by side if pairs are interleaved, or `turning` apart.
// The channels past the pairs that turn are copied, also two packs at a time.
template <int N, typename X, typename Cos, typename Sin, typename Y>
KERNEL(rope) {
  Reader read(arguments);
  Index count = read.index(), width = read.index(), half_head = read.index(), turning = read.index(), tokens = read.index();
  Index per_sample = read.index(), table_stride = read.index();
  bool interleaved = read.index();
  float direction = read.real();
  Span<N, X> xs(read);
  Span<N, Cos> cosines(read);
  Span<N, Sin> sines(read);
  Span<N, Y> y(read);
  EACH_ROW(row, count) {
    Index angles = row / per_sample * table_stride + row % tokens * turning;
    EACH_COLUMN(pair, width / 2) {
      // The division is in 32 bits: one in 64 bits would cost more than the memory traffic.
      Index within = (unsigned)pair % (unsigned)half_head;
      bool is_copied = within >= turning, is_adjacent = interleaved || is_copied;
      Index first = row * width + (is_adjacent ? 2 * pair : 2 * pair - within), second = first + (is_adjacent ? N : turning);
      if (is_copied) {
        y.put(first, xs[first]);
        y.put(second, xs[second]);
        continue;
      }
      Pack<N> packs[2] = {xs[first], xs[second]}, cosine = cosines[angles + within], sine = sines[angles + within];
      auto turn = [&](int lane, float& a, float& b) {
        float turned = a * cosine[lane] - b * (direction * sine[lane]);
        b = a * (direction * sine[lane]) + b * cosine[lane];
        a = turned;
      };
      if (interleaved) {
        EACH_LANE(lane) turn(lane, packs[2 * lane / N][2 * lane % N], packs[(2 * lane + 1) / N][(2 * lane + 1) % N]);
      } else {
        EACH_LANE(lane) turn(lane, packs[0][lane], packs[1][lane]);
      }
      y.put(first, packs[0]);
      y.put(second, packs[1]);
    }
  }
}

template <int N, typename Table, typename Y>
KERNEL(take_rows) {
  Reader read(arguments);
  Index count = read.index(), width = read.index();
  const Index* rows = (const Index*)read.pointer();
  Span<N, Table> table(read);
  Span<N, Y> y(read);
  EACH_ROW(row, count) EACH_COLUMN(at, width) y.put(row * width + at, table[rows[row] * width + at]);
}

template <int N, typename X, typename Y>
KERNEL(copy_strided) {
  Reader read(arguments);
  Index count = read.index(), width = read.index(), from_stride = read.index(), to_stride = read.index();
  Span<N, X> x(read);
  Span<N, Y> y(read);
  EACH_ELEMENT(at, count) {
    Index row = at / width, column = at - row * width;
    y.put(row * to_stride + column, x[row * from_stride + column]);
  }
}

// `moves` holds pairs of a row of the table and a row of the source, sorted.
template <int N, typename Source, typename Table>
KERNEL(spread_rows) {
  Reader read(arguments);
  Index count = read.index(), width = read.index();
  const Index* moves = (const Index*)read.pointer();
  Span<N, Source> source(read);
  Span<N, Table> table(read);
  EACH_ROW(first, count) {
    Index row = moves[2 * first];
    if (first > 0 && moves[2 * first - 2] == row) continue;
    EACH_COLUMN(at, width) {
      Pack<N> sum = splat<N>(0.f);
      for (Index move = first; move < count && moves[2 * move] == row; move++) sum = map<N>(Sum(), sum, source[moves[2 * move + 1] * width + at]);
      table.put(row * width + at, sum);
    }
  }
}

