// Kernels whose every output element depends on the input elements at its own index.

// The fast intrinsics are good to a few units in the last place. The exact functions would not keep up with
// memory.
INLINE float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }

// GELU's tanh form is x * sigmoid(x * (LINEAR + CUBIC * x^2)).
#define LINEAR 1.5957691216057308f
#define CUBIC (LINEAR * 0.044715f)

INLINE float gelu_of(float x) { return x * sigmoid(x * (LINEAR + CUBIC * x * x)); }

INLINE float gelu_gradient(float x, float dy) {
  float gate = sigmoid(x * (LINEAR + CUBIC * x * x));
  return dy * gate * (1.f + x * (LINEAR + 3.f * CUBIC * x * x) * (1.f - gate));
}

// The standard normal distribution's density at x, and its probability below x, by the CPU's formula.
struct Normal {
  float density, below;

  INLINE Normal(float x) {
    density = 0.3989423f * __expf(-0.5f * x * x);
    float t = __fdividef(1.f, 1.f + 0.2316419f * fabsf(x));
    float tail = density * t * (0.31938153f + t * (-0.35656378f + t * (1.7814779f + t * (-1.8212559f + t * 1.3302745f))));
    below = x < 0.f ? tail : 1.f - tail;
  }
};

template <int N, typename X, typename Y>
KERNEL(scale) {
  Reader read(arguments);
  Index count = read.index();
  Span<N, X> xs(read);
  Span<N, Y> y(read);
  float factor = read.real();
  EACH_ELEMENT(at, count) y.put(at, map<N>([=](float x) { return x * factor; }, xs[at]));
}

template <int N, typename Y>
KERNEL(clear) {
  Reader read(arguments);
  Index count = read.index();
  Span<N, Y> y(read);
  EACH_ELEMENT(at, count) y.put(at, splat<N>(0.f));
}

template <int N, typename Y, typename Factor>
KERNEL(scale_in_place) {
  Reader read(arguments);
  Index count = read.index();
  Span<N, Y> values(read);
  float factor = Span<1, Factor>(read)[0][0];
  EACH_ELEMENT(at, count) values.put(at, map<N>([=](float x) { return x * factor; }, values[at]));
}

template <int N, typename A, typename B, typename Y>
KERNEL(add) {
  Reader read(arguments);
  Index count = read.index();
  Span<N, A> a(read);
  Span<N, B> b(read);
  Span<N, Y> y(read);
  EACH_ELEMENT(at, count) y.put(at, map<N>(Sum(), a[at], b[at]));
}

template <int N, typename X, typename Y>
KERNEL(gelu) {
  Reader read(arguments);
  Index count = read.index();
  Span<N, X> xs(read);
  Span<N, Y> y(read);
  EACH_ELEMENT(at, count) y.put(at, map<N>([](float x) { return gelu_of(x); }, xs[at]));
}

template <int N, typename X, typename Gradient>
KERNEL(gelu_backward) {
  Reader read(arguments);
  Index count = read.index();
  Span<N, X> xs(read);
  Span<N, Gradient> gradients(read);
  EACH_ELEMENT(at, count) gradients.put(at, map<N>([](float x, float dy) { return gelu_gradient(x, dy); }, xs[at], gradients[at]));
}

template <int N, typename X, typename Y>
KERNEL(gelu_erf) {
  Reader read(arguments);
  Index count = read.index();
  Span<N, X> xs(read);
  Span<N, Y> y(read);
  EACH_ELEMENT(at, count) y.put(at, map<N>([](float x) { return x * Normal(x).below; }, xs[at]));
}

template <int N, typename X, typename Gradient>
KERNEL(gelu_erf_backward) {
  Reader read(arguments);
  Index count = read.index();
  Span<N, X> xs(read);
  Span<N, Gradient> gradients(read);
  auto gradient = [](float x, float dy) {
    Normal normal(x);
    return dy * (normal.below + x * normal.density);
  };
  EACH_ELEMENT(at, count) gradients.put(at, map<N>(gradient, xs[at], gradients[at]));
}

template <int N, typename Gate, typename Up, typename Y>
KERNEL(gelu_mul) {
  Reader read(arguments);
  Index count = read.index();
  Span<N, Gate> gates(read);
  Span<N, Up> ups(read);
  Span<N, Y> y(read);
  EACH_ELEMENT(at, count) y.put(at, map<N>([](float gate, float up) { return gelu_of(gate) * up; }, gates[at], ups[at]));
}

template <int N, typename Gate, typename Up, typename Gradient, typename DUp>
KERNEL(gelu_mul_backward) {
  Reader read(arguments);
  Index count = read.index();
  Span<N, Gate> gates(read);
  Span<N, Up> ups(read);
  Span<N, Gradient> gradients(read);
  Span<N, DUp> d_up(read);
  auto gradient = [](float gate, float up, float dy) { return gelu_gradient(gate, dy * up); };
  EACH_ELEMENT(at, count) {
    auto gate = gates[at], up = ups[at], dy = gradients[at];
    d_up.put(at, map<N>([](float gate, float dy) { return gelu_of(gate) * dy; }, gate, dy));
    gradients.put(at, map<N>(gradient, gate, up, dy));
  }
}

template <int N, typename Gate, typename Up, typename Y>
KERNEL(silu_mul) {
  Reader read(arguments);
  Index count = read.index();
  Span<N, Gate> gates(read);
  Span<N, Up> ups(read);
  Span<N, Y> y(read);
  EACH_ELEMENT(at, count) y.put(at, map<N>([](float gate, float up) { return gate * sigmoid(gate) * up; }, gates[at], ups[at]));
}

template <int N, typename Gate, typename Up, typename Gradient, typename DUp>
KERNEL(silu_mul_backward) {
  Reader read(arguments);
  Index count = read.index();
  Span<N, Gate> gates(read);
  Span<N, Up> ups(read);
  Span<N, Gradient> gradients(read);
  Span<N, DUp> d_up(read);
  auto gradient = [](float gate, float up, float dy) {
    float open = sigmoid(gate);
    return dy * up * open * (1.f + gate * (1.f - open));
  };
  EACH_ELEMENT(at, count) {
    auto gate = gates[at], up = ups[at], dy = gradients[at];
    d_up.put(at, map<N>([](float gate, float dy) { return gate * sigmoid(gate) * dy; }, gate, dy));
    gradients.put(at, map<N>(gradient, gate, up, dy));
  }
}

