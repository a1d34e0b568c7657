// Sums over rows and over elements, and the digest.

// The output is [groups, runs, width], and neighbouring threads read neighbouring columns. A term is
// multiplied by its factor, which is first normalized if there is a mean and an inverse deviation for its row.
template <int N, typename Term, typename Factor, typename Statistic, typename Y>
KERNEL(sum_columns) {
  Reader read(arguments);
  Index count = read.index(), width = read.index(), per_group = read.index(), run = read.index(), runs = read.index();
  Span<N, Term> terms(read);
  Span<N, Factor> factors(read);
  Span<1, Statistic> statistics(read);
  Span<N, Y> y(read);
  EACH_ELEMENT(at, count) {
    Index line = at / width, column = at - line * width, group = line / runs, within = (line - group * runs) * run;
    Index first = group * per_group + within;
    int rows = per_group - within < run ? per_group - within : run;
    Pack<N> sum = splat<N>(0.f);
    UNROLL_FOUR
    for (int step = 0; step < rows; step++) {
      Index row = first + step;
      Pack<N> term = terms[row * width + column], factor = factors.get(row * width + column, 1.f);
      float mean = statistics.get(2 * row, 0.f)[0], inverse_deviation = statistics.get(2 * row + 1, 1.f)[0];
      EACH_LANE(lane) sum[lane] += term[lane] * ((factor[lane] - mean) * inverse_deviation);
    }
    y.put(at, sum);
  }
}

// A block adds up each piece of `x`, or its squares, into one element.
template <int N, typename X, typename Y>
KERNEL(sum_pieces) {
  Reader read(arguments);
  Index count = read.index(), piece = read.index(), len = read.index();
  bool of_squares = read.index();
  Span<N, X> xs(read);
  Span<1, Y> y(read);
  EACH_ROW(row, count) {
    Index start = row * piece, width = len - start < piece ? len - start : piece;
    float sum = 0.f;
    UNROLL_FOUR
    EACH_COLUMN(at, width) {
      Pack<N> x = xs[start + at];
      EACH_LANE(lane) sum += of_squares ? x[lane] * x[lane] : x[lane];
    }
    sum = across_block(sum, Sum());
    if (threadIdx.x == 0) y.put(row, splat<1>(sum));
  }
}

// The same terms as the CPU's `digest_term`. A wrapping sum of integers is the same in any order.
template <int N, typename X>
KERNEL(digest) {
  Reader read(arguments);
  Index count = read.index(), piece = read.index(), len = read.index();
  Word first_index = read.index();
  Span<N, X> xs(read);
  Word* total = (Word*)read.pointer();
  Word sum = 0;
  EACH_ROW(row, count) {
    Index start = row * piece, width = len - start < piece ? len - start : piece;
    EACH_COLUMN(at, width) {
      Pack<N> x = xs[start + at];
      EACH_LANE(lane) {
        Word term = (first_index + start + at + lane + 1) * 0x9e3779b97f4a7c15ull + __float_as_uint(x[lane]);
        term = (term ^ term >> 30) * 0xbf58476d1ce4e5b9ull;
        term = (term ^ term >> 27) * 0x94d049bb133111ebull;
        sum += term ^ term >> 31;
      }
    }
  }
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(0xffffffffu, sum, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(total, sum);
}

