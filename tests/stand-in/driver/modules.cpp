// Modules and launches. A module only says which kernels exist; what runs is the same source, built for the host.

#include <dlfcn.h>
#include <elf.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "driver.h"
#include "grid.h"

using namespace stand_in;

namespace {

struct Module {
  // The name of candle's source file, or empty for our own kernels.
  std::string source;
  std::set<std::string> entries;
};

struct Function {
  std::string name;
  const Kernel* kernel;
};

// Each of candle's source files, by a kernel that only it has.
const std::map<std::string, std::string>& CANDLES = *new std::map<std::string, std::string>{
    {"affine_f32", "affine"}, {"badd_f32", "binary"},      {"cast_f32_f32", "cast"},  {"conv1d_f32", "conv"},
    {"fill_f32", "fill"},     {"is_u32_f32", "indexing"},  {"fast_sum_f32", "reduce"}, {"asort_asc_f32", "sort"},
    {"uneg_f32", "unary"},    {"where_u8_f32", "ternary"},
};

CUresult load_ptx(const char* ptx, Module& module) {
  const char* target = strstr(ptx, ".target sm_");
  if (!target) return CUDA_ERROR_INVALID_PTX;
  char* suffix;
  int capability = strtol(target + strlen(".target sm_"), &suffix, 10);
  if (capability > compute_capability() || (*suffix == 'a' && capability != compute_capability())) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  for (const char* at = ptx; (at = strstr(at, ".entry "));) {
    at += strlen(".entry ");
    module.entries.emplace(at, strcspn(at, "( \n"));
  }
  for (auto& [entry, source] : CANDLES) {
    if (module.entries.count(entry)) module.source = source;
  }
  return module.source.empty() ? invalid("the stand-in has no source for a module") : CUDA_SUCCESS;
}

CUresult load_cubin(const char* image, Module& module) {
  auto header = reinterpret_cast<const Elf64_Ehdr*>(image);
  if (int(header->e_flags >> 8 & 0xff) != compute_capability()) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  auto sections = reinterpret_cast<const Elf64_Shdr*>(image + header->e_shoff);
  for (int at = 0; at < header->e_shnum; at++) {
    std::string name = image + sections[header->e_shstrndx].sh_offset + sections[at].sh_name;
    if (name.rfind(".text.", 0) == 0) module.entries.insert(name.substr(strlen(".text.")));
  }
  return CUDA_SUCCESS;
}

// Builds the kernel the first time that any process needs it.
const Kernel* load_kernel(const std::string& source, const std::string& name) {
  std::string folder = text(BUILD, "/kernels/", source.empty() ? "own" : source), path = text(folder, "/", name, ".so");
  if (::access(path.c_str(), F_OK) != 0) {
    const char* arguments[] = {BUILD "/build-kernel", source.c_str(), name.c_str(), path.c_str(), nullptr};
    pid_t child;
    if (posix_spawn(&child, arguments[0], nullptr, nullptr, const_cast<char**>(arguments), environ) == 0) waitpid(child, nullptr, 0);
  }
  void* library = dlopen(path.c_str(), RTLD_NOW);
  if (!library) return refuse(text("kernel ", name, " cannot be built for the host: ", dlerror())), nullptr;
  return static_cast<const Kernel*>(dlsym(library, "stand_in_kernel"));
}

}  // namespace

CUresult cuModuleLoadData(CUmodule* handle, const void* data) {
  if (!has_context()) return failure();
  auto module = std::make_unique<Module>();
  const char* image = static_cast<const char*>(data);
  CUresult loaded = strncmp(image, ELFMAG, SELFMAG) == 0 ? load_cubin(image, *module) : load_ptx(image, *module);
  if (loaded == CUDA_SUCCESS) *handle = reinterpret_cast<CUmodule>(module.release());
  return loaded;
}

CUresult cuModuleLoad(CUmodule*, const char*) { return invalid("the stand-in loads no module from a file"); }
CUresult cuModuleUnload(CUmodule handle) { return delete reinterpret_cast<Module*>(handle), CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* handle, CUmodule of, const char* name) {
  static std::mutex& lock = *new std::mutex;
  static auto& functions = *new std::map<std::string, Function>;
  const Module& module = *reinterpret_cast<Module*>(of);
  if (!module.entries.count(name)) return refuse(text("a module has no kernel ", name)), CUDA_ERROR_NOT_FOUND;
  std::lock_guard held(lock);
  Function& function = functions[name];
  if (!function.kernel) function = {name, load_kernel(module.source, name)};
  *handle = reinterpret_cast<CUfunction>(&function);
  return function.kernel ? CUDA_SUCCESS : CUDA_ERROR_INVALID_SOURCE;
}

CUresult cuLaunchKernel(CUfunction of, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned shared_bytes, CUstream handle, void** parameters, void**) {
  const auto& [name, kernel] = *reinterpret_cast<Function*>(of);
  Stream* stream = stream_of(handle);
  if (!stream) return failure();
  uint64_t threads = uint64_t(block_x) * block_y * block_z;
  if (!grid_x || !grid_y || !grid_z || !threads) return invalid(text("kernel ", name, " is launched with an empty grid"));
  if (grid_x > INT32_MAX || grid_y > 65535 || grid_z > 65535 || threads > 1024 || shared_bytes > 48 << 10) {
    return invalid(text("kernel ", name, " is launched with too large a grid, block or shared memory"));
  }
  // The driver copies the parameters during the call.
  std::vector<std::vector<uint64_t>> copies;
  for (int at = 0; at < kernel->parameter_count; at++) {
    memcpy(copies.emplace_back(kernel->parameter_bytes[at] / 8 + 1).data(), parameters[at], kernel->parameter_bytes[at]);
  }
  enqueue(stream, "kernel", name, 0, [=, kernel = kernel, copies = std::move(copies)]() mutable {
    std::vector<void*> pointers;
    for (auto& copy : copies) pointers.push_back(copy.data());
    run_grid(*kernel, pointers.data(), {grid_x, grid_y, grid_z}, {block_x, block_y, block_z});
  });
  return CUDA_SUCCESS;
}
