// Stands in for cuRAND. It has the distributions, but not the same numbers.

#include <curand.h>

#include <random>

#include "stand_in.h"

using namespace stand_in;

struct curandGenerator_st {
  CUstream stream = nullptr;
  std::mt19937_64 seeds;
};

namespace {

template <typename T, typename Draw>
curandStatus_t generate(curandGenerator_t generator, T* out, size_t count, Draw draw) {
  Stream* stream = stream_of(generator->stream);
  if (!stream) return CURAND_STATUS_LAUNCH_FAILURE;
  enqueue(stream, "kernel", "random", 0, [=, random = std::mt19937_64(generator->seeds())]() mutable {
    writes(out, count * sizeof(T));
    for (size_t at = 0; at < count; at++) out[at] = draw(random);
  });
  return CURAND_STATUS_SUCCESS;
}

// cuRAND leaves out zero, and includes one.
template <typename T>
curandStatus_t uniform(curandGenerator_t generator, T* out, size_t count) {
  return generate(generator, out, count, [](auto& random) { return 1 - std::uniform_real_distribution<T>()(random); });
}

template <typename T>
curandStatus_t normal(curandGenerator_t generator, T* out, size_t count, T mean, T deviation) {
  if (count % 2) return refuse("cuRAND draws normal numbers only in pairs"), CURAND_STATUS_LENGTH_NOT_MULTIPLE;
  return generate(generator, out, count, std::normal_distribution<T>(mean, deviation));
}

}  // namespace

curandStatus_t curandCreateGenerator(curandGenerator_t* generator, curandRngType_t) { return *generator = new curandGenerator_st, CURAND_STATUS_SUCCESS; }
curandStatus_t curandDestroyGenerator(curandGenerator_t generator) { return delete generator, CURAND_STATUS_SUCCESS; }
curandStatus_t curandSetStream(curandGenerator_t generator, cudaStream_t stream) { return generator->stream = stream, CURAND_STATUS_SUCCESS; }

curandStatus_t curandSetPseudoRandomGeneratorSeed(curandGenerator_t generator, unsigned long long seed) {
  return generator->seeds.seed(seed), CURAND_STATUS_SUCCESS;
}

curandStatus_t curandGenerateUniform(curandGenerator_t generator, float* out, size_t count) { return uniform(generator, out, count); }
curandStatus_t curandGenerateUniformDouble(curandGenerator_t generator, double* out, size_t count) { return uniform(generator, out, count); }

curandStatus_t curandGenerateNormal(curandGenerator_t generator, float* out, size_t count, float mean, float deviation) {
  return normal(generator, out, count, mean, deviation);
}

curandStatus_t curandGenerateNormalDouble(curandGenerator_t generator, double* out, size_t count, double mean, double deviation) {
  return normal(generator, out, count, mean, deviation);
}
