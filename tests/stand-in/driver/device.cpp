// Devices and their contexts. A context is its device's ordinal, plus one.

#include <cstdlib>

#include "driver.h"

using namespace stand_in;

namespace {

thread_local int current = -1;
bool is_initialized;

int device_count() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  return visible && !*visible ? 0 : setting("STAND_IN_GPUS", 8);
}

}  // namespace

int stand_in::current_device() { return current; }
int stand_in::compute_capability() { return setting("STAND_IN_COMPUTE_CAP", setting("CUDA_COMPUTE_CAP", 90)); }

bool stand_in::has_context() {
  if (current < 0) refuse("a call came from a thread that has no context");
  return current >= 0 && !has_faulted();
}

CUresult cuInit(unsigned) { return (is_initialized = device_count() > 0) ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuDriverGetVersion(int* version) { return *version = setting("STAND_IN_DRIVER", CUDA_VERSION), CUDA_SUCCESS; }

// NVRTC asks for the driver's cache of compiled code, and does without.
CUresult cuGetExportTable(const void** table, const CUuuid*) { return *table = nullptr, CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuDeviceGetCount(int* count) {
  return *count = device_count(), is_initialized ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  if (!is_initialized) return CUDA_ERROR_NOT_INITIALIZED;
  return *device = ordinal, ordinal >= 0 && ordinal < device_count() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int len, CUdevice) { return snprintf(name, len, "a stand-in, not a GPU"), CUDA_SUCCESS; }

// The figures are an H100's.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: *value = 1; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = compute_capability() / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = compute_capability() % 10; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 132; break;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: *value = 1980000; break;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: *value = 2619000; break;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: *value = 5120; break;
    default: return invalid(text("the stand-in lacks device attribute ", attribute));
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return *context = CUcontext(intptr_t(device + 1)), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = CUcontext(intptr_t(current + 1)), CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = intptr_t(context) - 1, CUDA_SUCCESS; }
CUresult cuCtxDestroy(CUcontext) { return invalid("the stand-in has only primary contexts"); }

CUresult cuGetErrorString(CUresult error, const char** message) {
  switch (error) {
    case CUDA_ERROR_OUT_OF_MEMORY: *message = "out of memory"; break;
    case CUDA_ERROR_NO_DEVICE: *message = "there is no device"; break;
    case CUDA_ERROR_NOT_FOUND: *message = "the module has no such kernel"; break;
    case CUDA_ERROR_NO_BINARY_FOR_GPU: *message = "the module is for another kind of GPU"; break;
    default: *message = "see what the stand-in has reported";
  }
  return CUDA_SUCCESS;
}
