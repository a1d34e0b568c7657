// The transforms of Winograd's F(4x4, 3x3), which conv3d.rs describes. A thread takes one channel of a tile, or
// one filter. Its loops are unrolled, so that its arrays stay in registers.

#ifdef __CUDACC_RTC__
#define UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < count; index++)
#else
#define UNROLLED(index, count) for (int index = 0; index < count; index++)
#endif

struct Conv3d {
  int height, width, inputs, outputs, taps, repeats, stride, tiles_across;
  // The points along an axis are 0, a, -a, b, -b and infinity.
  float a, b;

  INLINE Conv3d(Reader& read) {
    height = read.index(), width = read.index(), inputs = read.index(), outputs = read.index();
    taps = read.index(), repeats = read.index(), stride = read.index(), tiles_across = read.index();
    a = read.real(), b = read.real();
  }

  // Each transform works in place along one axis, on elements that are `step` apart.
  INLINE void of_inputs(float* d, int step) const {
    float d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step], d4 = d[4 * step], d5 = d[5 * step];
    float aa = a * a, bb = b * b;
    d[0] = aa * bb * d0 + (d4 - (aa + bb) * d2);
    d[step] = (d4 - bb * d2) + a * (d3 - bb * d1), d[2 * step] = (d4 - bb * d2) - a * (d3 - bb * d1);
    d[3 * step] = (d4 - aa * d2) + b * (d3 - aa * d1), d[4 * step] = (d4 - aa * d2) - b * (d3 - aa * d1);
    d[5 * step] = aa * bb * d1 + (d5 - (aa + bb) * d3);
  }

  INLINE void of_weights(float* g, int step) const {
    float g0 = g[0], g1 = g[step], g2 = g[2 * step];
    g[step] = g0 + a * a * g2 + a * g1, g[2 * step] = g0 + a * a * g2 - a * g1;
    g[3 * step] = g0 + b * b * g2 + b * g1, g[4 * step] = g0 + b * b * g2 - b * g1;
    g[5 * step] = g2;
  }

  INLINE void to_outputs(float* m, int step) const {
    float aa = a * a, bb = b * b, by_a = 0.5f / (aa * (aa - bb)), by_b = 0.5f / (bb * (bb - aa));
    float a_even = by_a * (m[step] + m[2 * step]), a_odd = by_a * a * (m[step] - m[2 * step]);
    float b_even = by_b * (m[3 * step] + m[4 * step]), b_odd = by_b * b * (m[3 * step] - m[4 * step]);
    m[0] = m[0] * (1.f / (aa * bb)) + b_even + a_even;
    m[step] = a_odd + b_odd;
    m[2 * step] = aa * a_even + bb * b_even;
    m[3 * step] = aa * a_odd + bb * b_odd + m[5 * step];
  }
};

// Writes `[point][frame][input][output]`, for the last `frames` taps.
template <int N, typename Filter, typename Point>
KERNEL(filter_points) {
  Reader read(arguments);
  Index count = read.index();
  Conv3d conv(read);
  int frames = read.index();
  Span<1, Filter> filters(read);
  Span<1, Point> points(read);
  EACH_STEP(at, count, 1) {
    int row = at / conv.outputs, output = at - (Index)row * conv.outputs;
    int tap = conv.taps - frames + row / conv.inputs;
    Index first = (((Index)(output / 16) * conv.inputs + row % conv.inputs) * conv.taps + tap) * 9 * 16 + output % 16;
    float g[36];
    UNROLLED(y, 3) {
      UNROLLED(x, 3) g[6 * y + x] = filters[first + (3 * y + x) * 16][0];
      conv.of_weights(g + 6 * y, 1);
    }
    UNROLLED(x, 6) conv.of_weights(g + x, 6);
    UNROLLED(point, 36) points.put(point * count + at, splat<1>(g[point]));
  }
}

// Writes one frame's part of `[point][tile][frame][input]`.
template <int N, typename X, typename Point>
KERNEL(input_points) {
  Reader read(arguments);
  Index count = read.index();
  Conv3d conv(read);
  int first_tile = read.index(), frames = read.index(), frame = read.index();
  Span<1, X> xs(read);
  Span<1, Point> points(read);
  int shift = conv.repeats - 1;
  EACH_STEP(at, count, 1) {
    int tile = at / conv.inputs, channel = at - (Index)tile * conv.inputs;
    int top = (first_tile + tile) / conv.tiles_across * 4 - 1, left = (first_tile + tile) % conv.tiles_across * 4 - 1;
    float d[36];
    UNROLLED(down, 6) {
      UNROLLED(across, 6) {
        int y = (top + down) >> shift, x = (left + across) >> shift;
        bool inside = y >= 0 && y < conv.height && x >= 0 && x < conv.width;
        d[6 * down + across] = inside ? xs[((Index)y * conv.width + x) * conv.inputs + channel][0] : 0.f;
      }
      conv.of_inputs(d + 6 * down, 1);
    }
    UNROLLED(x, 6) conv.of_inputs(d + x, 6);
    Index place = ((Index)tile * frames + frame) * conv.inputs + channel;
    UNROLLED(point, 36) points.put(point * count * frames + place, splat<1>(d[point]));
  }
}

// Reads `[point][tile][output]`.
template <int N, typename Point, typename Bias, typename Residual, typename Y>
KERNEL(tile_outputs) {
  Reader read(arguments);
  Index count = read.index();
  Conv3d conv(read);
  int first_tile = read.index();
  Span<1, Point> points(read);
  Span<1, Bias> biases(read);
  Span<1, Residual> residuals(read);
  Span<1, Y> ys(read);
  int shift = conv.stride - 1, height = conv.height * conv.repeats >> shift, width = conv.width * conv.repeats >> shift;
  EACH_STEP(at, count, 1) {
    int tile = at / conv.outputs, channel = at - (Index)tile * conv.outputs;
    int top = (first_tile + tile) / conv.tiles_across * 4, left = (first_tile + tile) % conv.tiles_across * 4;
    float m[36], bias = biases[channel][0];
    UNROLLED(y, 6) {
      UNROLLED(x, 6) m[6 * y + x] = points[(6 * y + x) * count + at][0];
      conv.to_outputs(m + 6 * y, 1);
    }
    UNROLLED(across, 4) {
      conv.to_outputs(m + across, 6);
      UNROLLED(down, 4) {
        int y = (top + down) >> shift, x = (left + across) >> shift;
        Index place = ((Index)y * width + x) * conv.outputs + channel;
        bool is_kept = y < height && x < width && (down & across & shift) == shift;
        if (is_kept) ys.put(place, splat<1>(m[6 * down + across] + bias + residuals[place][0]));
      }
    }
  }
}

template <int N, typename X, typename Scale, typename Y>
KERNEL(norm_silu) {
  Reader read(arguments);
  Index count = read.index(), width = read.index();
  Span<N, X> xs(read);
  Span<N, Scale> scales(read);
  Span<N, Y> y(read);
  EACH_ROW(row, count) {
    float squares = 0.f;
    EACH_COLUMN(at, width) {
      Pack<N> x = xs[row * width + at];
      EACH_LANE(lane) squares += x[lane] * x[lane];
    }
    float factor = sqrtf((float)width) / fmaxf(sqrtf(across_block(squares, Sum())), 1e-12f);
    auto output = [=](float x, float scale) { return x * factor * scale * sigmoid(x * factor * scale); };
    EACH_COLUMN(at, width) y.put(row * width + at, map<N>(output, xs[row * width + at], scales[at]));
  }
}

