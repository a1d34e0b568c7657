// Stands in for cuBLAS, and for the part of cuBLASLt that adds a bias. Matrices are column-major.

#include <cublasLt.h>
#include <cublas_v2.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "stand_in.h"

using namespace stand_in;

struct cublasContext {
  CUstream stream = nullptr;
};

namespace {

struct Operand {
  const void* data;
  cudaDataType type;
  int64_t leading, batch_stride;
  bool is_transposed = false;

  size_t bytes() const { return type == CUDA_R_64F ? 8 : size_of(type); }
  int64_t row_stride() const { return is_transposed ? leading : 1; }
  int64_t column_stride() const { return is_transposed ? 1 : leading; }
  char* at(int64_t batch, int64_t row = 0, int64_t column = 0) const {
    return (char*)data + (batch * batch_stride + row * row_stride() + column * column_stride()) * bytes();
  }
  Strided all(int64_t batch, int64_t rows, int64_t columns) const {
    return {data, bytes(), {batch, rows, columns}, {batch_stride, row_stride(), column_stride()}};
  }
};

// c = alpha · a · b + beta · c + bias, where a is m × k and b is k × n.
struct Product {
  int64_t batch, m, n, k;
  double alpha, beta;
  Operand a, b, c;
  const void* bias = nullptr;

  void run_in_f64(int64_t at) const {
    for (int64_t column = 0; column < n; column++) {
      for (int64_t row = 0; row < m; row++) {
        double sum = 0, &out = *(double*)c.at(at, row, column);
        for (int64_t step = 0; step < k; step++) sum += *(double*)a.at(at, row, step) * *(double*)b.at(at, step, column);
        out = alpha * sum + (beta == 0 ? 0 : beta * out);
      }
    }
  }

  // It makes the transpose, whose rows are contiguous.
  void run_in_f32(int64_t at) const {
    static thread_local std::vector<float> sums;
    sums.assign(m * n, 0.f);
    std::vector<float> before(m), added(m);
    if (bias) widen(bias, c.type, added.data(), m);
    add_product(n, m, k, {b.at(at), b.type, b.column_stride(), b.row_stride()}, {a.at(at), a.type, a.column_stride(), a.row_stride()}, sums.data(), m);
    for (int64_t column = 0; column < n; column++) {
      float* sum = &sums[column * m];
      if (beta != 0) widen(c.at(at, 0, column), c.type, before.data(), m);
      for (int64_t row = 0; row < m; row++) sum[row] = float(alpha) * sum[row] + float(beta) * before[row] + added[row];
      narrow(sum, c.at(at, 0, column), c.type, m);
    }
  }

  void operator()() const {
    reads(a.all(batch, m, k)), reads(b.all(batch, k, n));
    if (bias) reads({bias, c.bytes(), {m}, {1}});
    if (beta != 0) reads(c.all(batch, m, n));
    writes(c.all(batch, m, n));
    for (int64_t at = 0; at < batch; at++) c.type == CUDA_R_64F ? run_in_f64(at) : run_in_f32(at);
  }
};

cublasStatus_t invalid(const std::string& what) { return refuse("cuBLAS: " + what), CUBLAS_STATUS_INVALID_VALUE; }

cublasStatus_t submit(CUstream handle, const Product& product) {
  auto& [batch, m, n, k, alpha, beta, a, b, c, bias] = product;
  if (std::min({batch, m, n, k}) < 0) return invalid("a size is negative");
  if (a.leading < std::max<int64_t>(1, a.is_transposed ? k : m) || b.leading < std::max<int64_t>(1, b.is_transposed ? n : k) ||
      c.leading < std::max<int64_t>(1, m)) {
    return invalid("a leading dimension is too short");
  }
  if (a.type != b.type || (c.type != a.type && (c.type != CUDA_R_32F || a.type == CUDA_R_64F))) return invalid("it has no product of these types");
  Stream* stream = stream_of(handle);
  if (!stream) return CUBLAS_STATUS_EXECUTION_FAILED;
  if (batch * m * n == 0) return CUBLAS_STATUS_SUCCESS;
  const char* type = a.type == CUDA_R_16BF ? "bf16" : a.type == CUDA_R_16F ? "f16" : a.type == CUDA_R_32F ? "f32" : "f64";
  enqueue(stream, "product", text(type, " ", n, "x", k, "x", m, bias ? " with a bias" : ""), 2 * batch * m * n * k, product);
  return CUBLAS_STATUS_SUCCESS;
}

// A descriptor of cuBLASLt. The attributes that are used all fit in a word.
using Attributes = std::map<int, uint64_t>;

struct Layout {
  cudaDataType type;
  int64_t rows, columns, leading;
};

template <typename Ours, typename Theirs>
Ours& as(Theirs descriptor) { return *reinterpret_cast<Ours*>(descriptor); }

cublasStatus_t set(Attributes& attributes, int name, const void* value, size_t bytes, size_t due) {
  if (bytes != due) return invalid(text("attribute ", name, " has ", due, " bytes, not ", bytes));
  return memcpy(&(attributes[name] = 0), value, bytes), CUBLAS_STATUS_SUCCESS;
}

constexpr size_t WORKSPACE = 1 << 10;

}  // namespace

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  return current_device() < 0 ? invalid("a handle is made with no context") : (*handle = new cublasContext, CUBLAS_STATUS_SUCCESS);
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) { return delete handle, CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) { return handle->stream = stream, CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t) { return CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t on_a, cublasOperation_t on_b, int m, int n, int k,
                                          const void* alpha, const void* a, cudaDataType a_type, int a_leading, long long a_stride,
                                          const void* b, cudaDataType b_type, int b_leading, long long b_stride, const void* beta, void* c,
                                          cudaDataType c_type, int c_leading, long long c_stride, int batch, cublasComputeType_t sums,
                                          cublasGemmAlgo_t) {
  if (sums != CUBLAS_COMPUTE_32F) return invalid("the stand-in sums only in f32");
  return submit(handle->stream, {batch, m, n, k, *(const float*)alpha, *(const float*)beta, {a, a_type, a_leading, a_stride, on_a != CUBLAS_OP_N},
                                 {b, b_type, b_leading, b_stride, on_b != CUBLAS_OP_N}, {c, c_type, c_leading, c_stride}});
}

cublasStatus_t cublasDgemmStridedBatched(cublasHandle_t handle, cublasOperation_t on_a, cublasOperation_t on_b, int m, int n, int k,
                                         const double* alpha, const double* a, int a_leading, long long a_stride, const double* b,
                                         int b_leading, long long b_stride, const double* beta, double* c, int c_leading,
                                         long long c_stride, int batch) {
  return submit(handle->stream, {batch, m, n, k, *alpha, *beta, {a, CUDA_R_64F, a_leading, a_stride, on_a != CUBLAS_OP_N},
                                 {b, CUDA_R_64F, b_leading, b_stride, on_b != CUBLAS_OP_N}, {c, CUDA_R_64F, c_leading, c_stride}});
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* product, cublasComputeType_t sums, cudaDataType_t scalars) {
  if (sums != CUBLAS_COMPUTE_32F || scalars != CUDA_R_32F) return invalid("the stand-in sums only in f32");
  return *product = cublasLtMatmulDesc_t(new Attributes), CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t product, cublasLtMatmulDescAttributes_t name, const void* value, size_t bytes) {
  return set(as<Attributes>(product), name, value, bytes, name == CUBLASLT_MATMUL_DESC_BIAS_POINTER ? 8 : 4);
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return *preference = cublasLtMatmulPreference_t(new Attributes), CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference, cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, size_t bytes) {
  return set(as<Attributes>(preference), name, value, bytes, name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES ? 8 : 4);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows, uint64_t columns, int64_t leading) {
  return *layout = cublasLtMatrixLayout_t(new Layout{type, int64_t(rows), int64_t(columns), leading}), CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t product) { return delete &as<Attributes>(product), CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t preference) { return delete &as<Attributes>(preference), CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t layout) { return delete &as<Layout>(layout), CUBLAS_STATUS_SUCCESS; }

// The algorithm relies on all the alignment that it was promised, which by default is 256 bytes. It has none for an
// odd number of rows, so that callers' other way is tested too.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t, cublasLtMatmulPreference_t preference, int,
                                              cublasLtMatmulHeuristicResult_t results[], int* count) {
  Attributes& preferred = as<Attributes>(preference);
  results[0] = {};
  results[0].workspaceSize = std::min<size_t>(WORKSPACE, preferred[CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES]);
  for (int at = 0; at < 4; at++) results[0].algo.data[at] = preferred.emplace(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + at, 256).first->second;
  results[0].algo.data[4] = results[0].workspaceSize;
  return *count = as<Layout>(c).rows % 2 == 0, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t product, const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta, const void* c, cublasLtMatrixLayout_t c_layout,
                              void* d, cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t handle) {
  Attributes& settings = as<Attributes>(product);
  if (c != d || c_layout != d_layout || settings[CUBLASLT_MATMUL_DESC_EPILOGUE] != CUBLASLT_EPILOGUE_BIAS) {
    return invalid("the stand-in only adds a bias, in place");
  }
  const void* addresses[] = {a, b, c, d};
  for (int at = 0; at < 4; at++) {
    if (uintptr_t(addresses[at]) % algorithm->data[at]) return invalid("an operand is less aligned than its algorithm needs");
  }
  if (workspace_bytes < algorithm->data[4] || uintptr_t(workspace) % 256) return invalid("the workspace is too small or misaligned");
  const Layout &of_a = as<Layout>(a_layout), &of_b = as<Layout>(b_layout), &of_c = as<Layout>(c_layout);
  bool turns_a = settings[CUBLASLT_MATMUL_DESC_TRANSA], turns_b = settings[CUBLASLT_MATMUL_DESC_TRANSB];
  int64_t m = of_c.rows, n = of_c.columns, k = turns_a ? of_a.rows : of_a.columns;
  if ((turns_a ? of_a.columns : of_a.rows) != m || of_b.rows != (turns_b ? n : k) || of_b.columns != (turns_b ? k : n)) {
    return invalid("the layouts do not fit each other");
  }
  if (Stream* stream = stream_of(handle)) enqueue(stream, "workspace", "", 0, [=] { clobbers(workspace, workspace_bytes); });
  return submit(handle, {1, m, n, k, *(const float*)alpha, *(const float*)beta, {a, of_a.type, of_a.leading, 0, turns_a},
                         {b, of_b.type, of_b.leading, 0, turns_b}, {c, of_c.type, of_c.leading, 0},
                         (const void*)settings[CUBLASLT_MATMUL_DESC_BIAS_POINTER]});
}
