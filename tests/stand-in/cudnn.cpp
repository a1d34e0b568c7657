// Stands in for cuDNN's backend API. It knows nothing of attention: it evaluates a graph operation by operation, so a
// wrong graph, stride or address gives wrong numbers. Whether cuDNN takes the graph is checked with the real one.

#include <cudnn_graph.h>
#include <cudnn_version.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <map>
#include <memory>
#include <random>

#include "stand_in.h"

using namespace stand_in;

struct cudnnContext {
  CUstream stream = nullptr;
};

namespace {

using Dims = std::array<int64_t, 4>;
constexpr size_t WORKSPACE = 1 << 10;

// The descriptors that one refers to are copied into it, so a plan keeps its whole graph.
struct Descriptor {
  cudnnBackendDescriptorType_t kind;
  bool is_finalized = false;
  std::map<int, std::vector<int64_t>> numbers;
  std::map<int, std::vector<Descriptor>> parts;

  int64_t number(int name) const { return numbers.at(name).at(0); }
  const Descriptor& part(int name) const { return parts.at(name).at(0); }
  Dims four(int name) const { return {numbers.at(name).at(0), numbers.at(name).at(1), numbers.at(name).at(2), numbers.at(name).at(3)}; }

  // These are for a tensor.
  int64_t id() const { return number(CUDNN_ATTR_TENSOR_UNIQUE_ID); }
  int64_t type() const { return number(CUDNN_ATTR_TENSOR_DATA_TYPE); }
  Dims dims() const { return four(CUDNN_ATTR_TENSOR_DIMENSIONS); }
  Dims strides() const { return four(CUDNN_ATTR_TENSOR_STRIDES); }
  bool is_virtual() const { return number(CUDNN_ATTR_TENSOR_IS_VIRTUAL); }
  bool is_by_value() const { return number(CUDNN_ATTR_TENSOR_IS_BY_VALUE); }
  cudaDataType float_type() const { return type() == CUDNN_DATA_BFLOAT16 ? CUDA_R_16BF : type() == CUDNN_DATA_HALF ? CUDA_R_16F : CUDA_R_32F; }
};

// Values of any type as packed f32, which holds the indices and lengths exactly. Those that are not set are NaN.
struct Dense {
  Dims dims;
  std::vector<float> values;

  explicit Dense(Dims dims) : dims(dims), values(dims[0] * dims[1] * dims[2] * dims[3], NAN) {}

  // An axis of one element is broadcast.
  float* row(int64_t sample, int64_t head, int64_t row) { return &values[((sample % dims[0] * dims[1] + head % dims[1]) * dims[2] + row % dims[2]) * dims[3]]; }
};

template <typename Work>
void for_each_row(Dims dims, Work work) {
  for (int64_t sample = 0; sample < dims[0]; sample++) {
    for (int64_t head = 0; head < dims[1]; head++) {
      for (int64_t row = 0; row < dims[2]; row++) work(sample, head, row);
    }
  }
}

[[noreturn]] void abandon(const std::string& what) {
  fault("cuDNN: " + what);
  throw Abandoned();
}

float apply(int64_t mode, float x, float b, float t) {
  switch (mode) {
    case CUDNN_POINTWISE_ADD: return x + b;
    case CUDNN_POINTWISE_SUB: return x - b;
    case CUDNN_POINTWISE_MUL: return x * b;
    case CUDNN_POINTWISE_DIV: return x / b;
    case CUDNN_POINTWISE_EXP: return expf(x);
    case CUDNN_POINTWISE_LOG: return logf(x);
    case CUDNN_POINTWISE_TANH_FWD: return tanhf(x);
    case CUDNN_POINTWISE_IDENTITY: return x;
    case CUDNN_POINTWISE_CMP_GT: return x > b;
    case CUDNN_POINTWISE_CMP_GE: return x >= b;
    case CUDNN_POINTWISE_CMP_LT: return x < b;
    case CUDNN_POINTWISE_LOGICAL_AND: return x != 0 && b != 0;
    case CUDNN_POINTWISE_BINARY_SELECT: return t != 0 ? x : b;
    default: abandon(text("the stand-in lacks pointwise mode ", mode));
  }
}

Dense rounded(Dense dense, cudaDataType type) {
  if (type == CUDA_R_32F) return dense;
  std::vector<uint16_t> bits(dense.values.size());
  narrow(dense.values.data(), bits.data(), type, bits.size()), widen(bits.data(), type, dense.values.data(), bits.size());
  return dense;
}

// One run of a graph.
struct Run {
  std::map<int64_t, char*> addresses;
  // By id. The scalars are there from the start, since cuDNN reads them during the call.
  std::map<int64_t, Dense> known;

  Strided memory_of(const Descriptor& tensor) {
    return {addresses.at(tensor.id()), size_of(tensor.float_type()), tensor.numbers.at(CUDNN_ATTR_TENSOR_DIMENSIONS), tensor.numbers.at(CUDNN_ATTR_TENSOR_STRIDES)};
  }

  // Calls `work` with the address and the values of each contiguous run of a tensor in memory.
  template <typename Work>
  void for_each_run(const Descriptor& tensor, Dense& dense, Work work) {
    Dims strides = tensor.strides();
    int64_t run = strides[3] == 1 ? dense.dims[3] : 1, bytes = size_of(tensor.float_type());
    char* start = addresses.at(tensor.id());
    for_each_row(dense.dims, [&](int64_t sample, int64_t head, int64_t row) {
      for (int64_t column = 0; column < dense.dims[3]; column += run) {
        work(start + (sample * strides[0] + head * strides[1] + row * strides[2] + column * strides[3]) * bytes, dense.row(sample, head, row) + column, run);
      }
    });
  }

  Dense& get(const Descriptor& tensor) {
    if (known.count(tensor.id())) return known.at(tensor.id());
    if (tensor.is_virtual()) abandon("a virtual tensor is used before it is made");
    reads(memory_of(tensor));
    Dense dense(tensor.dims());
    cudaDataType type = tensor.float_type();
    bool is_integer = tensor.type() == CUDNN_DATA_INT32;
    for_each_run(tensor, dense, [&](char* from, float* to, int64_t count) {
      is_integer ? void(std::copy_n((int32_t*)from, count, to)) : widen(from, type, to, count);
    });
    return known.emplace(tensor.id(), std::move(dense)).first->second;
  }

  void put(const Descriptor& tensor, Dense dense, bool is_rounded = false) {
    cudaDataType type = tensor.float_type();
    if (dense.dims != tensor.dims()) abandon("an operation's output has other dimensions than its tensor");
    if (!tensor.is_virtual()) {
      writes(memory_of(tensor));
      for_each_run(tensor, dense, [&](char* to, float* from, int64_t count) { narrow(from, to, type, count); });
    }
    if (!is_rounded) dense = rounded(std::move(dense), type);
    if (!known.emplace(tensor.id(), std::move(dense)).second) abandon("a tensor is made twice");
  }

  void pointwise(const Descriptor& operation) {
    const Descriptor &settings = operation.part(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR), &y = operation.part(CUDNN_ATTR_OPERATION_POINTWISE_YDESC);
    int64_t mode = settings.number(CUDNN_ATTR_POINTWISE_MODE);
    auto operand = [&](int name) { return &get(operation.part(operation.parts.count(name) ? name : CUDNN_ATTR_OPERATION_POINTWISE_XDESC)); };
    Dense *x = operand(CUDNN_ATTR_OPERATION_POINTWISE_XDESC), *b = operand(CUDNN_ATTR_OPERATION_POINTWISE_BDESC), *t = operand(CUDNN_ATTR_OPERATION_POINTWISE_TDESC);
    // A fused kernel knows a softmax's denominator only at the end of its row. So it rounds the numerators for the
    // tensor cores, and divides their product.
    bool is_deferred = mode == CUDNN_POINTWISE_DIV && y.is_virtual();
    Dense out = is_deferred ? rounded(*x, y.float_type()) : Dense(x->dims);
    if (is_deferred) x = &out;
    int64_t axis = mode == CUDNN_POINTWISE_GEN_INDEX ? settings.number(CUDNN_ATTR_POINTWISE_AXIS) : -1;
    for_each_row(out.dims, [&](int64_t sample, int64_t head, int64_t row) {
      float *ys = out.row(sample, head, row), *xs = x->row(sample, head, row), *bs = b->row(sample, head, row), *ts = t->row(sample, head, row);
      for (int64_t at = 0; at < out.dims[3]; at++) {
        ys[at] = axis >= 0 ? Dims{sample, head, row, at}[axis] : apply(mode, xs[at], bs[b->dims[3] > 1 ? at : 0], ts[t->dims[3] > 1 ? at : 0]);
      }
    });
    put(y, std::move(out), is_deferred);
  }

  // Each head of the second operand serves a run of the first's.
  void matmul(const Descriptor& operation) {
    Dense &a = get(operation.part(CUDNN_ATTR_OPERATION_MATMUL_ADESC)), &b = get(operation.part(CUDNN_ATTR_OPERATION_MATMUL_BDESC));
    if (a.dims[3] != b.dims[2] || a.dims[1] % b.dims[1]) abandon("the operands of a product do not fit each other");
    Dense c({a.dims[0], a.dims[1], a.dims[2], b.dims[3]});
    for_each_row({c.dims[0], c.dims[1], 1}, [&](int64_t sample, int64_t head, int64_t) {
      auto length = [&](int name, int64_t all) {
        int64_t used = operation.parts.count(name) ? *get(operation.part(name)).row(sample, 0, 0) : all;
        return used >= 0 && used <= all ? used : (abandon("a length is out of range"), 0);
      };
      int64_t m = length(CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC, c.dims[2]), n = length(CUDNN_ATTR_OPERATION_MATMUL_GEMM_N_OVERRIDE_DESC, c.dims[3]);
      for (int64_t row = 0; row < m; row++) std::fill_n(c.row(sample, head, row), n, 0.f);
      add_product(m, n, length(CUDNN_ATTR_OPERATION_MATMUL_GEMM_K_OVERRIDE_DESC, a.dims[3]), {a.row(sample, head, 0), CUDA_R_32F, a.dims[3], 1},
                  {b.row(sample, head / (a.dims[1] / b.dims[1]), 0), CUDA_R_32F, b.dims[3], 1}, c.row(sample, head, 0), c.dims[3]);
    });
    put(operation.part(CUDNN_ATTR_OPERATION_MATMUL_CDESC), std::move(c));
  }

  void reduce(const Descriptor& operation) {
    bool is_max = operation.part(CUDNN_ATTR_OPERATION_REDUCTION_DESC).number(CUDNN_ATTR_REDUCTION_OPERATOR) == CUDNN_REDUCE_TENSOR_MAX;
    const Descriptor& y = operation.part(CUDNN_ATTR_OPERATION_REDUCTION_YDESC);
    Dense &x = get(operation.part(CUDNN_ATTR_OPERATION_REDUCTION_XDESC)), out(y.dims());
    std::fill(out.values.begin(), out.values.end(), is_max ? -INFINITY : 0.f);
    for_each_row(x.dims, [&](int64_t sample, int64_t head, int64_t row) {
      float *terms = x.row(sample, head, row), *totals = out.row(sample, head / (x.dims[1] / out.dims[1]), row);
      for (int64_t at = 0; at < x.dims[3]; at++) {
        float& total = totals[out.dims[3] > 1 ? at : 0];
        total = is_max ? std::max(total, terms[at]) : total + terms[at];
      }
    });
    put(y, std::move(out));
  }

  void reshape(const Descriptor& operation) {
    const Descriptor &from = operation.part(CUDNN_ATTR_OPERATION_RESHAPE_XDESC), &to = operation.part(CUDNN_ATTR_OPERATION_RESHAPE_YDESC);
    auto swapped = [](Dims dims) { return Dims{dims[0], dims[1], dims[3], dims[2]}; };
    if (to.strides() != swapped(from.strides())) abandon("the stand-in's only reshape is a transpose");
    Dense &x = get(from), out(swapped(x.dims));
    for_each_row(out.dims, [&](int64_t sample, int64_t head, int64_t row) {
      float *to = out.row(sample, head, row), *column = x.row(sample, head, 0) + row;
      for (int64_t at = 0; at < out.dims[3]; at++) to[at] = column[at * x.dims[3]];
    });
    put(to, std::move(out));
  }

  // Like cuDNN's, the draws depend on the seed, the offset and the tensor's sizes. They are not cuDNN's draws.
  void draw(const Descriptor& operation) {
    auto word = [&](int name) {
      const Descriptor& tensor = operation.part(name);
      if (tensor.type() != CUDNN_DATA_INT64) abandon("a seed or an offset is not an int64");
      char* address = addresses.at(tensor.id());
      return reads(Strided{address, sizeof(uint64_t), {1}, {1}}), *(uint64_t*)address;
    };
    std::mt19937_64 random(word(CUDNN_ATTR_OPERATION_RNG_SEED));
    random.discard(word(CUDNN_ATTR_OPERATION_RNG_OFFSET_DESC));
    double probability;
    memcpy(&probability, operation.part(CUDNN_ATTR_OPERATION_RNG_DESC).numbers.at(CUDNN_ATTR_RNG_BERNOULLI_DIST_PROBABILITY).data(), sizeof probability);
    const Descriptor& y = operation.part(CUDNN_ATTR_OPERATION_RNG_YDESC);
    Dense out(y.dims());
    for (float& value : out.values) value = std::bernoulli_distribution(probability)(random);
    put(y, std::move(out));
  }

  void evaluate(const Descriptor& operation) {
    switch (operation.kind) {
      case CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR: return pointwise(operation);
      case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR: return matmul(operation);
      case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR: return reduce(operation);
      case CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR: return reshape(operation);
      case CUDNN_BACKEND_OPERATION_RNG_DESCRIPTOR: return draw(operation);
      default: abandon(text("the stand-in lacks operation ", operation.kind));
    }
  }
};

cudnnStatus_t invalid(const std::string& what) { return refuse("cuDNN: " + what), CUDNN_STATUS_BAD_PARAM; }
Descriptor& descriptor(cudnnBackendDescriptor_t handle) { return *static_cast<Descriptor*>(handle); }

}  // namespace

size_t cudnnGetVersion() { return setting("STAND_IN_CUDNN", CUDNN_VERSION); }
void cudnnGetLastErrorString(char* message, size_t room) { snprintf(message, room, "the stand-in refuses it"); }

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  return current_device() < 0 ? invalid("a handle is made with no context") : (*handle = new cudnnContext, CUDNN_STATUS_SUCCESS);
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) { return delete handle, CUDNN_STATUS_SUCCESS; }
cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) { return handle->stream = stream, CUDNN_STATUS_SUCCESS; }

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t kind, cudnnBackendDescriptor_t* handle) {
  return *handle = new Descriptor{kind}, CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t handle) { return delete &descriptor(handle), CUDNN_STATUS_SUCCESS; }

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t handle, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                                       int64_t count, const void* values) {
  Descriptor& self = descriptor(handle);
  if (self.is_finalized) return invalid("a finalized descriptor is changed");
  for (int64_t at = 0; at < count; at++) {
    if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
      const Descriptor& part = descriptor(((const cudnnBackendDescriptor_t*)values)[at]);
      if (!part.is_finalized) return invalid("a descriptor is used before it is finalized");
      self.parts[name].push_back(part);
    } else {
      bool is_word = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_DOUBLE || type == CUDNN_TYPE_VOID_PTR || type == CUDNN_TYPE_HANDLE;
      self.numbers[name].push_back(is_word ? ((const int64_t*)values)[at] : type == CUDNN_TYPE_BOOLEAN ? ((const bool*)values)[at] : ((const int*)values)[at]);
    }
  }
  return CUDNN_STATUS_SUCCESS;
}

// STAND_IN_CUDNN_ENGINES=0 makes it refuse every graph.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const handle, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t,
                                       int64_t, int64_t* count, void* values) {
  if (!descriptor(handle).is_finalized) return invalid("a descriptor is read before it is finalized");
  if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) return *count = 1, *(int64_t*)values = WORKSPACE, CUDNN_STATUS_SUCCESS;
  if (name != CUDNN_ATTR_ENGINEHEUR_RESULTS) return invalid(text("the stand-in lacks attribute ", name));
  descriptor(*(cudnnBackendDescriptor_t*)values) = descriptor(handle).part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
  return *count = setting("STAND_IN_CUDNN_ENGINES", 1), CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t handle) {
  if (descriptor(handle).kind == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) trace(R"("kind":"plan")");
  return descriptor(handle).is_finalized = true, CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan, cudnnBackendDescriptor_t variant_pack) {
  const Descriptor& pack = descriptor(variant_pack);
  if (!descriptor(plan).is_finalized || !pack.is_finalized) return invalid("a descriptor is used before it is finalized");
  auto operations = descriptor(plan).part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG).parts.at(CUDNN_ATTR_OPERATIONGRAPH_OPS);
  auto run = std::make_shared<Run>();
  std::map<int64_t, char*> given;
  const auto& ids = pack.numbers.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  for (size_t at = 0; at < ids.size(); at++) given[ids[at]] = (char*)pack.numbers.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS).at(at);

  // For the trace: the products' arithmetic, of which a causal mask spares half, and whether one sums in memory.
  uint64_t arithmetic = 0, products = 0;
  bool is_causal = false, sums_in_memory = false;
  for (const Descriptor& operation : operations) {
    for (auto& [name, parts] : operation.parts) {
      const Descriptor& part = parts[0];
      if (part.kind == CUDNN_BACKEND_POINTWISE_DESCRIPTOR) is_causal |= part.number(CUDNN_ATTR_POINTWISE_MODE) == CUDNN_POINTWISE_CMP_GE;
      if (name == CUDNN_ATTR_OPERATION_MATMUL_CDESC) {
        Dims dims = part.dims();
        products++, arithmetic += 2 * dims[0] * dims[1] * dims[2] * dims[3] * operation.part(CUDNN_ATTR_OPERATION_MATMUL_ADESC).dims()[3];
        sums_in_memory |= !part.is_virtual() && part.type() == CUDNN_DATA_FLOAT;
      }
      if (part.kind != CUDNN_BACKEND_TENSOR_DESCRIPTOR || part.is_virtual()) continue;
      if (!given.count(part.id())) return invalid(text("tensor ", part.id(), " has no address"));
      char* address = run->addresses[part.id()] = given[part.id()];
      if (uintptr_t(address) % part.number(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT)) return invalid(text("tensor ", part.id(), " is misaligned"));
      if (!part.is_by_value()) continue;
      Dense& scalar = run->known.emplace(part.id(), Dims{1, 1, 1, 1}).first->second;
      scalar.values[0] = part.type() == CUDNN_DATA_INT32 ? *(int32_t*)address : *(float*)address;
    }
  }
  if (run->addresses.size() != ids.size()) return invalid("an address is given twice, or for no tensor");
  Stream* stream = stream_of(handle->stream);
  if (!stream) return CUDNN_STATUS_EXECUTION_FAILED;
  const char* pass = products == 2 ? "forward" : sums_in_memory ? "backward" : "deterministic backward";
  enqueue(stream, "attention", pass, arithmetic / (is_causal ? 2 : 1), [=, workspace = pack.number(CUDNN_ATTR_VARIANT_PACK_WORKSPACE)] {
    clobbers((void*)workspace, WORKSPACE);
    for (const Descriptor& operation : operations) run->evaluate(operation);
  });
  return CUDNN_STATUS_SUCCESS;
}
