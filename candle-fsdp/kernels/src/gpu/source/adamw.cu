// AdamW, with its moments in f32 or in eight bits.

// The factors of `AdamWStep::coefficients`.
struct AdamW {
  float keep, rate, unbias, new1, beta2, new2, eps, factor;

  INLINE AdamW(Reader& read) {
    keep = read.real(), rate = read.real(), unbias = read.real(), new1 = read.real();
    beta2 = read.real(), new2 = read.real(), eps = read.real(), factor = read.real();
  }

  INLINE void advance(float unscaled, float& first, float& second) const {
    float gradient = unscaled * factor;
    first += (gradient - first) * new1;
    second = second * beta2 + new2 * gradient * gradient;
  }

  INLINE float stepped(float weight, float first, float root) const { return weight * keep - rate * first / (root * unbias + eps); }
};

template <int N, typename Gradient, typename Weight, typename First, typename Second>
KERNEL(adamw) {
  Reader read(arguments);
  Index count = read.index();
  Span<N, Gradient> gradients(read);
  Span<N, Weight> weights(read);
  Span<N, First> firsts(read);
  Span<N, Second> seconds(read);
  AdamW step(read);
  EACH_ELEMENT(at, count) {
    Pack<N> unscaled = gradients[at], weight = weights[at], first = firsts[at], second = seconds[at];
    EACH_LANE(lane) {
      step.advance(unscaled[lane], first[lane], second[lane]);
      weight[lane] = step.stepped(weight[lane], first[lane], sqrtf(second[lane]));
    }
    firsts.put(at, first);
    seconds.put(at, second);
    weights.put(at, weight);
  }
}

// A row is one block of `Moments8`. The first pass steps and finds the largest moments. The second computes
// the moments again, from the cache, and rounds them.
template <int N, typename Gradient, typename Weight, typename Words>
KERNEL(adamw_8bit) {
  Reader read(arguments);
  Index count = read.index(), len = read.index();
  unsigned salt = read.index();
  Span<N, Gradient> gradients(read);
  Span<N, Weight> weights(read);
  Span<1, Words> words(read);
  AdamW step(read);
  EACH_ROW(row, count) {
    Index start = row * 256, width = len - start < 256 ? len - start : 256;
    float* largest = (float*)words.data + row * 130;
    unsigned char *first_codes = (unsigned char*)(largest + 2), *root_codes = first_codes + 256;
    float first_unit = largest[0] / (127.f * 127.f), root_unit = largest[1] / (255.f * 255.f);
    auto advance = [&](Index at, Pack<N>& firsts, Pack<N>& roots) {
      Pack<N> unscaled = gradients[start + at];
      Bytes<N> of_firsts(first_codes + at), of_roots(root_codes + at);
      EACH_LANE(lane) {
        float first = (signed char)of_firsts[lane], root = of_roots[lane];
        firsts[lane] = first * fabsf(first) * first_unit, root = root * root * root_unit;
        float second = root * root;
        step.advance(unscaled[lane], firsts[lane], second);
        roots[lane] = sqrtf(second);
      }
    };
    float most_first = 0.f, most_root = 0.f;
    EACH_COLUMN(at, width) {
      Pack<N> firsts, roots, weight = weights[start + at];
      advance(at, firsts, roots);
      EACH_LANE(lane) {
        weight[lane] = step.stepped(weight[lane], firsts[lane], roots[lane]);
        most_first = fmaxf(most_first, fabsf(firsts[lane])), most_root = fmaxf(most_root, roots[lane]);
      }
      weights.put(start + at, weight);
    }
    // Every thread has read the old maxima by the time that these return.
    most_first = across_block(most_first, Max()), most_root = across_block(most_root, Max());
    if (threadIdx.x == 0) largest[0] = most_first, largest[1] = most_root;
    float per_first = most_first > 1.2e-38f ? 1.f / most_first : 0.f, per_root = most_root > 1.2e-38f ? 1.f / most_root : 0.f;
    EACH_COLUMN(at, width) {
      Pack<N> firsts, roots;
      advance(at, firsts, roots);
      Bytes<N> of_firsts, of_roots;
      EACH_LANE(lane) {
        unsigned noise = scrambled(salt + (unsigned)(start + at + lane));
        int first = (int)fminf(sqrtf(fabsf(firsts[lane]) * per_first) * 127.f + (noise & 0xffffu) / 65536.f, 127.f);
        int root = (int)fminf(sqrtf(roots[lane] * per_root) * 255.f + (noise >> 16) / 65536.f, 255.f);
        of_firsts.set(lane, firsts[lane] < 0.f ? -first : first);
        of_roots.set(lane, root == 0 && roots[lane] > 0.f ? 1 : root);
      }
      of_firsts.store(first_codes + at);
      of_roots.store(root_codes + at);
    }
  }
}

