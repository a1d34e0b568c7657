// Device memory, and the checks of every access to it.

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "driver.h"

namespace stand_in {

// The kernel chooses the range, since any fixed one may be taken.
const uintptr_t ARENA = uintptr_t(mmap(nullptr, ARENA_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));

namespace {

constexpr uintptr_t ALIGNMENT = 256, PAGE = 4096, HUGE_PAGE = 2 << 20;

struct Access {
  Extent extent;
  size_t stream;
  uint64_t tick;
  bool is_write;
  std::string by;
};

struct Allocation {
  size_t bytes;
  int device;
  // The stream has not come to the allocation yet, or has come to the free.
  enum { QUEUED, LIVE, FREED } state = QUEUED;
  bool is_free_queued = false;
  // Those that a later one could race with. The allocation counts as a write.
  std::vector<Access> accesses;
};

std::mutex& lock = *new std::mutex;
auto& allocations = *new std::map<uintptr_t, Allocation>;
// By device, in the order of the host's calls, as the driver's pool sees it.
auto& in_use = *new std::map<int, size_t>;
uintptr_t untouched = ARENA;

uintptr_t round_up(uintptr_t value, uintptr_t step) { return (value + step - 1) / step * step; }
size_t capacity() { return setting("STAND_IN_MEMORY", int64_t(80) << 30); }

[[noreturn]] void abandon(const std::string& what) {
  fault(what);
  throw Abandoned();
}

std::map<uintptr_t, Allocation>::iterator find(uintptr_t address, size_t bytes) {
  auto found = allocations.upper_bound(address);
  if (found == allocations.begin() || address >= untouched) abandon("it uses an address that is not device memory");
  auto& [start, allocation] = *--found;
  if (address + bytes > start + allocation.bytes) {
    abandon(text("out of bounds: it uses bytes ", address - start, " to ", address - start + bytes, " of ", allocation.bytes));
  }
  if (allocation.state == Allocation::FREED) abandon(text("use after free, of ", allocation.bytes, " bytes"));
  if (allocation.state == Allocation::QUEUED) abandon("race: nothing orders it after the memory's allocation");
  if (allocation.device != running->device) abandon("it uses another device's memory");
  return found;
}

void note(Allocation& allocation, Extent extent, bool is_write, const char* fault = "race") {
  auto& accesses = allocation.accesses;
  for (const Access& other : accesses) {
    bool conflicts = (is_write || other.is_write) && other.extent.begin < extent.end && extent.begin < other.extent.end;
    if (conflicts && running->clock.of(other.stream) < other.tick) {
      abandon(text(fault, ": nothing orders it and ", other.by, " on stream ", other.stream));
    }
  }
  // What races with an access that this one covers and follows, races with this one too.
  auto is_covered = [&](const Access& other) {
    return extent.begin <= other.extent.begin && other.extent.end <= extent.end &&
           (is_write || (!other.is_write && other.stream == running->stream));
  };
  accesses.erase(std::remove_if(accesses.begin(), accesses.end(), is_covered), accesses.end());
  accesses.push_back({extent, running->stream, running->clock.of(running->stream), is_write, text(running->kind, " ", running->name)});
}

void fill_as_unwritten(uintptr_t address, size_t bytes) {
  std::fill_n(reinterpret_cast<uint16_t*>(address), bytes / 2, uint16_t(UNWRITTEN));
}

// Two bytes of anything but 16-bit floats could have the pattern by chance, so there it takes four.
bool has_unwritten(uintptr_t address, size_t bytes, size_t element_bytes) {
  int found = 0;
  if (element_bytes == 2) {
    const uint16_t* halves = reinterpret_cast<const uint16_t*>(address);
    for (size_t at = 0; at < bytes / 2; at++) found |= halves[at] == uint16_t(UNWRITTEN);
  } else {
    const uint32_t *word = reinterpret_cast<const uint32_t*>(round_up(address, 4));
    for (auto end = reinterpret_cast<const uint32_t*>((address + bytes) / 4 * 4); word < end; word++) found |= *word == UNWRITTEN;
  }
  return found;
}

// The axis `along` is contiguous, and is taken in one go.
void check_written(const Strided& array, size_t axis, size_t along, uintptr_t address) {
  if (axis == array.sizes.size()) {
    size_t bytes = (along < axis ? array.sizes[along] : 1) * array.element_bytes;
    if (has_unwritten(address, bytes, array.element_bytes)) abandon("it reads unwritten memory");
    return;
  }
  for (int64_t at = 0; at < (axis == along || array.strides[axis] == 0 ? 1 : array.sizes[axis]); at++) {
    check_written(array, axis + 1, along, address + at * array.strides[axis] * array.element_bytes);
  }
}

// False if the array is empty.
bool declare(const Strided& array, bool is_write) {
  uintptr_t begin = uintptr_t(array.data), last = 0, count = 1;
  for (size_t axis = 0; axis < array.sizes.size(); axis++) {
    last += (array.sizes[axis] - 1) * array.strides[axis], count *= array.sizes[axis];
  }
  if (count == 0) return false;
  if (begin % array.element_bytes) abandon("misaligned address");
  access({begin, begin + (last + 1) * array.element_bytes}, is_write);
  running->bytes += count * array.element_bytes;
  return true;
}

}  // namespace

Extent allocation_of(uintptr_t address, size_t bytes) {
  std::lock_guard held(lock);
  auto& [start, allocation] = *find(address, bytes);
  return {start, start + allocation.bytes};
}

void access(Extent extent, bool is_write) {
  std::lock_guard held(lock);
  note(find(extent.begin, extent.end - extent.begin)->second, extent, is_write);
}

void reads(const Strided& array) {
  size_t along = array.sizes.size();
  for (size_t axis = 0; axis < array.sizes.size(); axis++) {
    if (array.strides[axis] == 1 && array.sizes[axis] > 1) along = axis;
  }
  if (declare(array, false)) check_written(array, 0, along, uintptr_t(array.data));
}

void writes(const Strided& array) { declare(array, true); }

void clobbers(void* data, size_t bytes) {
  if (bytes > 0) access({uintptr_t(data), uintptr_t(data) + bytes}, true), fill_as_unwritten(uintptr_t(data), bytes);
}

}  // namespace stand_in

using namespace stand_in;

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream handle) {
  Stream* stream = stream_of(handle);
  if (!stream) return failure();
  if (*address = 0, bytes == 0) return CUDA_SUCCESS;
  std::unique_lock held(lock);
  if (ARENA == uintptr_t(MAP_FAILED)) return invalid("it cannot reserve addresses");
  size_t& used = in_use[current_device()];
  if (used + bytes > capacity()) return CUDA_ERROR_OUT_OF_MEMORY;
  size_t total = used += bytes;
  // A gap follows each allocation. A large one has pages of its own, so that they can be given back.
  uintptr_t step = bytes >= HUGE_PAGE ? HUGE_PAGE : bytes >= PAGE ? PAGE : ALIGNMENT, start = round_up(untouched, step);
  untouched = round_up(start + bytes + ALIGNMENT, step);
  Allocation& allocation = allocations[start] = {bytes, current_device()};
  held.unlock();
  enqueue(stream, "allocation", text(total), 0, [=, &allocation] {
    if (step == HUGE_PAGE) madvise((void*)start, bytes, MADV_HUGEPAGE);
    fill_as_unwritten(start, round_up(bytes, 4));
    std::lock_guard held(lock);
    allocation.state = Allocation::LIVE;
    note(allocation, {start, start + bytes}, true);
  });
  return *address = start, CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream handle) {
  Stream* stream = stream_of(handle);
  if (!stream) return failure();
  if (address == 0) return CUDA_SUCCESS;
  std::unique_lock held(lock);
  auto found = allocations.find(address);
  if (found == allocations.end() || found->second.is_free_queued) return invalid("memory is freed that is not allocated");
  Allocation& allocation = found->second;
  allocation.is_free_queued = true;
  in_use[allocation.device] -= allocation.bytes;
  held.unlock();
  enqueue(stream, "free", "", 0, [=, &allocation] {
    std::lock_guard held(lock);
    note(find(address, allocation.bytes)->second, {address, address + allocation.bytes}, true, "use after free");
    allocation.state = Allocation::FREED;
    allocation.accesses = std::vector<Access>();
    // Mapping the pages anew also undoes the advice, so the mappings merge and do not run out.
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
    if (allocation.bytes >= PAGE) mmap((void*)address, round_up(allocation.bytes, PAGE), PROT_READ | PROT_WRITE, flags, -1, 0);
  });
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice) { return *pool = CUmemoryPool(&in_use), CUDA_SUCCESS; }
CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, void*) { return CUDA_SUCCESS; }
CUresult cuMemAlloc(CUdeviceptr*, size_t) { return invalid("the stand-in allocates only in a stream's order"); }
CUresult cuMemFree(CUdeviceptr) { return invalid("the stand-in frees only in a stream's order"); }
