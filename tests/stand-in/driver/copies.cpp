// Copies and fills, and pinned host memory.
//
// A copy to or from pinned memory is under way until the host has waited for it. The stand-in holds the host to
// that: a download arrives no sooner, and the source of an upload must not have changed by then. Only a later copy
// on the same stream may use the memory sooner.

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>

#include "driver.h"

using namespace stand_in;

namespace {

// For more pageable bytes than this, the driver may wait for the stream.
constexpr size_t MAX_QUEUED_UPLOAD = 64 << 10;

struct Download {
  const Stream* stream;
  const void* to;
  size_t bytes;
  // Its stream fills this when the download runs.
  std::string values;
  std::atomic<bool> has_arrived = false;
};

// Each copy that is under way shares it.
struct Use {
  std::shared_ptr<Download> last_download;
};

struct Pinned {
  size_t bytes;
  std::shared_ptr<Use> users = std::make_shared<Use>();
};

std::mutex& lock = *new std::mutex;
auto& pinned = *new std::map<const char*, Pinned>;

// Null if the memory is pageable.
std::shared_ptr<Use> use_pinned(const void* host, size_t bytes) {
  std::lock_guard held(lock);
  const char* start = static_cast<const char*>(host);
  auto found = pinned.upper_bound(start);
  if (found == pinned.begin() || start >= (--found)->first + found->second.bytes) return nullptr;
  if (start + bytes > found->first + found->second.bytes) fault("out of bounds: a copy passes the end of pinned memory");
  return found->second.users;
}

std::shared_ptr<Download> last_download(const std::shared_ptr<Use>& use) {
  std::lock_guard held(lock);
  return use ? use->last_download : nullptr;
}

}  // namespace

CUresult cuMemHostAlloc(void** host, size_t bytes, unsigned) {
  if (!has_context()) return failure();
  if (bytes == 0) return invalid("no bytes of host memory are pinned");
  trace(text(R"("kind":"pin","bytes":)", bytes));
  std::lock_guard held(lock);
  pinned[static_cast<char*>(*host = malloc(bytes))] = {bytes};
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* host) {
  trace_wait("unpinning");
  std::lock_guard held(lock);
  auto found = pinned.find(static_cast<char*>(host));
  if (found == pinned.end()) return invalid("host memory is freed that is not pinned");
  if (found->second.users.use_count() > 1) return fault("use after free: pinned memory is freed during a copy"), failure();
  pinned.erase(found), free(host);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream handle) {
  Stream* stream = stream_of(handle);
  if (!stream || bytes == 0) return stream ? CUDA_SUCCESS : failure();
  auto in_use = use_pinned(from, bytes);
  if (!in_use && bytes > MAX_QUEUED_UPLOAD && synchronize(stream, "pageable upload")) return failure();
  auto earlier = last_download(in_use);
  if (earlier && !earlier->has_arrived) {
    if (earlier->stream != stream || earlier->to != from || earlier->bytes < bytes) return fault("race: pinned memory is uploaded during a download"), failure();
    enqueue(stream, "upload", "pinned", 0, [=] { writes((void*)to, bytes), memcpy((void*)to, earlier->values.data(), bytes); });
    return when_seen(stream, [in_use] {}), CUDA_SUCCESS;
  }
  auto copy = std::make_shared<std::string>(static_cast<const char*>(from), bytes);
  enqueue(stream, "upload", in_use ? "pinned" : "pageable", 0, [=] { writes((void*)to, bytes), memcpy((void*)to, copy->data(), bytes); });
  if (!in_use) return CUDA_SUCCESS;
  when_seen(stream, [=, hash = std::hash<std::string>()(*copy)] {
    if (auto later = last_download(in_use); later != earlier && later->stream == stream) return;
    if (std::hash<std::string_view>()({static_cast<const char*>(from), bytes}) != hash) fault("race: pinned memory changed during its upload");
  });
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream handle) {
  Stream* stream = stream_of(handle);
  if (!stream || bytes == 0) return stream ? CUDA_SUCCESS : failure();
  auto in_use = use_pinned(to, bytes);
  if (!in_use) {
    enqueue(stream, "download", "pageable", 0, [=] { reads((void*)from, bytes), memcpy(to, (void*)from, bytes); });
    return synchronize(stream, "pageable download");
  }
  // Until it arrives, the host finds NaNs.
  memset(to, 0xff, bytes);
  std::shared_ptr<Download> copy(new Download{stream, to, bytes, {}});
  std::unique_lock held(lock);
  in_use->last_download = copy;
  held.unlock();
  enqueue(stream, "download", "pinned", 0, [=] { reads((void*)from, bytes), copy->values.assign((char*)from, bytes); });
  when_seen(stream, [in_use, to, copy] { memcpy(to, copy->values.data(), copy->bytes), copy->has_arrived = true; });
  return CUDA_SUCCESS;
}

// Unwritten memory may be copied, as it is found where it is used.
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream handle) {
  Stream* stream = stream_of(handle);
  if (!stream || bytes == 0) return stream ? CUDA_SUCCESS : failure();
  if (to < from + bytes && from < to + bytes) return invalid("a copy overlaps its source");
  enqueue(stream, "copy", "", 0, [=] {
    access({from, from + bytes}, false), running->bytes += bytes;
    writes((void*)to, bytes), memcpy((void*)to, (void*)from, bytes);
  });
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream handle) {
  Stream* stream = stream_of(handle);
  if (!stream || bytes == 0) return stream ? CUDA_SUCCESS : failure();
  enqueue(stream, "fill", "", 0, [=] { writes((void*)to, bytes), memset((void*)to, value, bytes); });
  return CUDA_SUCCESS;
}

CUresult cuMemcpyPeerAsync(CUdeviceptr, CUcontext, CUdeviceptr, CUcontext, size_t, CUstream) {
  return invalid("the stand-in copies nothing between devices");
}
