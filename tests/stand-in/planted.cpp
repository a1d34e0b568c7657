// Programs with one fault each, which the stand-ins must find: `planted NAME`. With a second argument the fault is
// left out, and then they must find nothing.

#include <cublas_v2.h>
#include <cuda.h>
#include <nccl.h>
#include <pthread.h>

#include <cstdio>
#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr size_t COUNT = 1000, BYTES = COUNT * sizeof(float);
bool is_planted;

// Two streams of a device.
struct Gpu {
  CUstream first, second;

  explicit Gpu(int device = 0) {
    CUcontext context;
    cuInit(0), cuDevicePrimaryCtxRetain(&context, device), cuCtxSetCurrent(context);
    cuStreamCreate(&first, CU_STREAM_NON_BLOCKING), cuStreamCreate(&second, CU_STREAM_NON_BLOCKING);
  }

  ~Gpu() { cuCtxSynchronize(); }

  // Memory of the first stream, of which the first `written` bytes are zeros.
  CUdeviceptr zeros(size_t written = BYTES) {
    CUdeviceptr memory;
    cuMemAllocAsync(&memory, BYTES, first), cuMemsetD8Async(memory, 0, written, first);
    return memory;
  }
};

void follow(CUstream later, CUstream earlier) {
  CUevent event;
  cuEventCreate(&event, 0), cuEventRecord(event, earlier), cuStreamWaitEvent(later, event, 0);
}

// Runs candle's kernel for `y = 2 * x + 1`.
void affine(CUstream stream, CUdeviceptr x, CUdeviceptr y, size_t count = COUNT, unsigned blocks = 4) {
  CUmodule module;
  CUfunction function;
  // After a fault, every call fails.
  if (cuModuleLoadData(&module, ".target sm_80\n.entry affine_f32(") || cuModuleGetFunction(&function, module, "affine_f32")) return;
  size_t rank = 1, no_layout = 0;
  float factor = 2, term = 1;
  void* parameters[] = {&count, &rank, &no_layout, &x, &y, &factor, &term};
  cuLaunchKernel(function, blocks, 1, 1, 256, 1, 1, 0, stream, parameters, nullptr);
}

void multiply(CUstream stream, CUdeviceptr a, int leading, CUdeviceptr c) {
  cublasHandle_t handle;
  cublasCreate(&handle), cublasSetStream(handle, stream);
  float one = 1, zero = 0;
  cublasGemmStridedBatchedEx(handle, CUBLAS_OP_N, CUBLAS_OP_N, 10, 10, 10, &one, (void*)a, CUDA_R_32F, leading, 0, (void*)a, CUDA_R_32F, leading, 0,
                             &zero, (void*)c, CUDA_R_32F, 10, 0, 1, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
}

void settle(ncclComm_t comm) {
  for (ncclResult_t state = ncclInProgress; state == ncclInProgress;) ncclCommGetAsyncError(comm, &state);
}

// Runs `work` as two ranks, each with a GPU and some zeros on it. It is inside a group.
void on_two_ranks(std::function<void(int, Gpu&, ncclComm_t, float*)> work, bool settles = true) {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  auto run = [&](int rank) {
    Gpu gpu(rank);
    ncclComm_t comm;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclCommInitRankConfig(&comm, 2, id, rank, &config), settle(comm);
    CUdeviceptr values = gpu.zeros();
    follow(gpu.second, gpu.first);
    ncclGroupStart(), work(rank, gpu, comm, (float*)values), ncclGroupEnd();
    if (settles) settle(comm);
    follow(gpu.first, gpu.second);
    settle(comm);
    affine(gpu.first, values, values);
    // A rank whose peer has faulted would wait for ever.
    CUevent end;
    cuEventCreate(&end, 0), cuEventRecord(end, gpu.first);
    for (int tries = 0; tries < 200 && cuEventQuery(end) == CUDA_ERROR_NOT_READY; tries++) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    cuStreamSynchronize(gpu.second), ncclCommAbort(comm);
  };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes), pthread_attr_setstacksize(&attributes, 8 << 20), pthread_setattr_default_np(&attributes);
  std::thread first(run, 0), second(run, 1);
  first.join(), second.join();
}

void all_reduce(int, Gpu& gpu, ncclComm_t comm, float* values) { ncclAllReduce(values, values, COUNT, ncclFloat32, ncclSum, comm, gpu.second); }

const std::map<std::string, std::function<void()>> PROGRAMS = {
    {"read-before-write", [] {
       Gpu gpu;
       CUdeviceptr x = gpu.zeros(), y = gpu.zeros();
       follow(gpu.second, gpu.first);
       affine(gpu.first, x, x);
       if (!is_planted) follow(gpu.second, gpu.first);
       // On a GPU this might well be late enough, and it is here.
       std::this_thread::sleep_for(std::chrono::milliseconds(100));
       affine(gpu.second, x, y);
     }},
    {"write-during-read", [] {
       Gpu gpu;
       CUdeviceptr x = gpu.zeros(), y = gpu.zeros();
       follow(gpu.second, gpu.first);
       affine(gpu.second, x, y, COUNT / 2);
       // Disjoint parts of a buffer may be used at once.
       cuMemsetD8Async(x + BYTES / 2 - (is_planted ? 4 : 0), 0, 8, gpu.first);
     }},
    {"early-free", [] {
       Gpu gpu;
       CUdeviceptr x = gpu.zeros(), y = gpu.zeros();
       follow(gpu.second, gpu.first);
       multiply(gpu.second, x, 10, y);
       if (!is_planted) follow(gpu.first, gpu.second);
       cuMemFreeAsync(x, gpu.first);
     }},
    {"use-after-free", [] {
       Gpu gpu;
       CUdeviceptr x = gpu.zeros();
       if (is_planted) cuMemFreeAsync(x, gpu.first);
       affine(gpu.first, x, gpu.zeros());
     }},
    {"unwritten-in-a-kernel", [] {
       Gpu gpu;
       affine(gpu.first, gpu.zeros(is_planted ? BYTES - 4 : BYTES), gpu.zeros(0));
     }},
    {"unwritten-in-a-product", [] {
       Gpu gpu;
       multiply(gpu.first, gpu.zeros(is_planted ? 396 : 400), 10, gpu.zeros(0));
     }},
    {"out-of-bounds", [] {
       Gpu gpu;
       affine(gpu.first, gpu.zeros(), gpu.zeros() + (is_planted ? 4 : 0));
     }},
    {"misaligned", [] {
       Gpu gpu;
       affine(gpu.first, gpu.zeros() + (is_planted ? 2 : 4), gpu.zeros(), 8);
     }},
    {"empty-grid", [] {
       Gpu gpu;
       affine(gpu.first, gpu.zeros(), gpu.zeros(), 0, !is_planted);
     }},
    {"no-context", [] {
       Gpu gpu;
       CUdeviceptr x = gpu.zeros();
       auto clear = [&] { cuMemsetD8Async(x, 0, BYTES, gpu.first); };
       is_planted ? std::thread(clear).join() : clear();
     }},
    {"short-stride", [] {
       Gpu gpu;
       multiply(gpu.first, gpu.zeros(), is_planted ? 9 : 10, gpu.zeros());
     }},
    {"pinned-memory-reused", [] {
       Gpu gpu;
       float* host;
       cuMemHostAlloc((void**)&host, sizeof *host, 0);
       *host = 1;
       cuMemcpyHtoDAsync(gpu.zeros(), host, sizeof *host, gpu.first);
       if (!is_planted) cuStreamSynchronize(gpu.first);
       *host = 2;
     }},
    {"upload-during-download", [] {
       Gpu gpu;
       float* host;
       cuMemHostAlloc((void**)&host, sizeof *host, 0);
       CUdeviceptr from = gpu.zeros(), to = gpu.zeros();
       follow(gpu.second, gpu.first);
       cuMemcpyDtoHAsync(host, from, sizeof *host, gpu.first);
       cuMemcpyHtoDAsync(to, host, sizeof *host, is_planted ? gpu.second : gpu.first);
     }},
    {"other-count", [] {
       on_two_ranks([](int rank, Gpu& gpu, ncclComm_t comm, float* values) {
         ncclAllReduce(values, values, COUNT - (is_planted ? rank : 0), ncclFloat32, ncclSum, comm, gpu.second);
       });
     }},
    {"other-collective", [] {
       on_two_ranks([](int rank, Gpu& gpu, ncclComm_t comm, float* values) {
         is_planted && rank == 1 ? void(ncclBroadcast(values, values, COUNT, ncclFloat32, 0, comm, gpu.second)) : all_reduce(rank, gpu, comm, values);
       });
     }},
    {"event-before-collective", [] { on_two_ranks(all_reduce, !is_planted); }},
};

}  // namespace

int main(int count, char** arguments) {
  is_planted = count == 2;
  PROGRAMS.at(arguments[1])();
}
