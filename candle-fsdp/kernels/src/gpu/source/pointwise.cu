// Kernels with a thread an element.

INLINE float sigmoid(float x) { return 1.f / (1.f + expf(-x)); }

// GELU's tanh form is x * sigmoid(x * (LINEAR + CUBIC * x^2)).
#define LINEAR 1.5957691216057308f
#define CUBIC (LINEAR * 0.044715f)

KERNEL(scale) {
  Reader read{arguments, 0};
  Index count = read.index();
  Span x = read.span(), out = read.span();
  float factor = read.real();
  EACH_ELEMENT(at, count) out.put(at, x[at] * factor);
}

KERNEL(clear) {
  Reader read{arguments, 0};
  Index count = read.index();
  Span out = read.span();
  EACH_ELEMENT(at, count) out.put(at, 0.f);
}

KERNEL(scale_in_place) {
  Reader read{arguments, 0};
  Index count = read.index();
  Span values = read.span();
  float factor = read.span()[0];
  EACH_ELEMENT(at, count) values.put(at, values[at] * factor);
}

KERNEL(add) {
  Reader read{arguments, 0};
  Index count = read.index();
  Span a = read.span(), b = read.span(), out = read.span();
  EACH_ELEMENT(at, count) out.put(at, a[at] + b[at]);
}

KERNEL(gelu) {
  Reader read{arguments, 0};
  Index count = read.index();
  Span xs = read.span(), y = read.span();
  EACH_ELEMENT(at, count) {
    float x = xs[at];
    y.put(at, x * sigmoid(x * (LINEAR + CUBIC * x * x)));
  }
}

KERNEL(gelu_backward) {
  Reader read{arguments, 0};
  Index count = read.index();
  Span xs = read.span(), dy = read.span(), dx = read.span();
  EACH_ELEMENT(at, count) {
    float x = xs[at], gate = sigmoid(x * (LINEAR + CUBIC * x * x));
    dx.put(at, dy[at] * gate * (1.f + x * (LINEAR + 3.f * CUBIC * x * x) * (1.f - gate)));
  }
}

KERNEL(silu_mul) {
  Reader read{arguments, 0};
  Index count = read.index();
  Span gates = read.span(), up = read.span(), y = read.span();
  EACH_ELEMENT(at, count) {
    float gate = gates[at];
    y.put(at, gate * sigmoid(gate) * up[at]);
  }
}

KERNEL(silu_mul_backward) {
  Reader read{arguments, 0};
  Index count = read.index();
  Span gates = read.span(), up = read.span(), dy = read.span(), d_gate = read.span();
  EACH_ELEMENT(at, count) {
    float gate = gates[at], open = sigmoid(gate);
    d_gate.put(at, dy[at] * up[at] * open * (1.f + gate * (1.f - open)));
  }
}

KERNEL(adamw) {
  Reader read{arguments, 0};
  Index count = read.index();
  Span gradients = read.span(), weights = read.span(), firsts = read.span(), seconds = read.span();
  float keep = read.real(), rate = read.real(), unbias = read.real(), new1 = read.real();
  float beta2 = read.real(), new2 = read.real(), eps = read.real(), factor = read.real();
  EACH_ELEMENT(at, count) {
    float gradient = gradients[at] * factor, first = firsts[at], weight = weights[at];
    float second = seconds[at] * beta2 + new2 * gradient * gradient;
    first += (gradient - first) * new1;
    firsts.put(at, first);
    seconds.put(at, second);
    weights.put(at, weight * keep - rate * first / (sqrtf(second) * unbias + eps));
  }
}

// The output is [groups, runs, width]. Neighbouring threads read neighbouring columns.
KERNEL(sum_columns) {
  Reader read{arguments, 0};
  Index count = read.index(), width = read.index(), per_group = read.index(), run = read.index(), runs = read.index();
  Span terms = read.span(), factors = read.span(), statistics = read.span(), out = read.span();
  EACH_ELEMENT(at, count) {
    Index column = at % width, first = at / width % runs * run, group = at / width / runs;
    float sum = 0.f;
    for (Index within = first; within < first + run && within < per_group; within++) {
      Index row = group * per_group + within;
      float factor = (factors.get(row * width + column, 1.f) - statistics.get(2 * row, 0.f)) * statistics.get(2 * row + 1, 1.f);
      sum += terms[row * width + column] * factor;
    }
    out.put(at, sum);
  }
}

