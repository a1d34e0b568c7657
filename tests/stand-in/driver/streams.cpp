// Streams, events, and the host's waits for them.

#include <condition_variable>
#include <cstdlib>
#include <map>
#include <mutex>
#include <thread>

#include "driver.h"

namespace stand_in {

thread_local Operation* running;

struct Stream {
  size_t index;
  int device;
  // That of its next operation.
  Clock clock;
  std::deque<Operation> queue;
  uint64_t done = 0;
  bool is_destroyed = false;
  std::condition_variable has_work;
  // What `when_seen` was given, each with the stream's tick then.
  std::deque<std::pair<uint64_t, std::function<void()>>> unseen;
};

void Clock::join(const Clock& other) {
  if (ticks.size() < other.ticks.size()) ticks.resize(other.ticks.size());
  for (size_t at = 0; at < other.ticks.size(); at++) ticks[at] = std::max(ticks[at], other.ticks[at]);
}

namespace {

// These are never destroyed, since the streams' threads outlive `main`. The lock guards every stream and event.
std::mutex& lock = *new std::mutex;
std::condition_variable& progress = *new std::condition_variable;
std::vector<Stream*>& streams = *new std::vector<Stream*>;
uint64_t queued;

// What this host thread has waited for. Whatever it queues comes after that.
thread_local Clock seen;
// The event that this thread's last call found unfinished.
thread_local const void* polled;

using Held = std::unique_lock<std::mutex>;

bool has_passed(const Clock& clock, size_t but_for = SIZE_MAX) {
  for (size_t at = 0; at < clock.ticks.size(); at++) {
    if (at != but_for && streams[at]->done < clock.ticks[at]) return false;
  }
  return true;
}

void trace_operation(const Operation& operation) {
  std::string after;
  for (uint64_t tick : operation.clock.ticks) after += text(after.empty() ? "" : ",", tick);
  trace(text(R"("kind":")", operation.kind, R"(","name":")", operation.name, R"(","number":)", operation.number,
             R"(,"stream":)", operation.stream, R"(,"clock":[)", after, R"(],"bytes":)", operation.bytes,
             R"(,"operations":)", operation.operations));
}

void serve(Stream* stream) {
  for (Held held(lock);;) {
    stream->has_work.wait(held, [&] { return !stream->queue.empty() || stream->is_destroyed; });
    if (stream->queue.empty()) return;
    {
      Operation operation = std::move(stream->queue.front());
      stream->queue.pop_front();
      progress.wait(held, [&] { return has_passed(operation.clock, stream->index); });
      held.unlock();
      running = &operation;
      try {
        if (!has_faulted()) operation.run();
      } catch (Abandoned) {
      }
      running = nullptr;
      if (is_traced()) trace_operation(operation);
    }
    held.lock();
    stream->done++;
    progress.notify_all();
  }
}

// Work that is still queued may hold a fault, and belongs in the trace.
void drain() {
  Held held(lock);
  Clock all;
  for (Stream* stream : streams) all.join(stream->clock);
  progress.wait_for(held, std::chrono::seconds(1), [&] { return has_passed(all); });
}

Stream* create() {
  Held held(lock);
  if (streams.empty()) atexit(drain);
  Stream* stream = new Stream{streams.size(), current_device()};
  stream->clock.ticks.resize(stream->index + 1);
  streams.push_back(stream);
  std::thread(serve, stream).detach();
  return stream;
}

// The host has learnt that `clock` has passed.
CUresult learn(const Clock& clock) {
  seen.join(clock);
  for (Stream* stream : streams) {
    for (auto& unseen = stream->unseen; !unseen.empty() && unseen.front().first <= seen.of(stream->index); unseen.pop_front()) {
      unseen.front().second();
    }
  }
  return has_faulted() ? failure() : CUDA_SUCCESS;
}

// It counts as a wait unless this thread already knows that there is nothing to wait for.
CUresult wait(Held& held, Clock clock, const char* why) {
  for (size_t at = 0; at < clock.ticks.size(); at++) {
    if (clock.ticks[at] > seen.of(at)) {
      trace_wait(why);
      break;
    }
  }
  progress.wait(held, [&] { return has_passed(clock); });
  return learn(clock);
}

Clock& clock_of(CUevent event) { return *reinterpret_cast<Clock*>(event); }

}  // namespace

Stream* stream_of(CUstream handle) {
  polled = nullptr;
  if (!has_context()) return nullptr;
  if (handle == CU_STREAM_PER_THREAD) {
    static thread_local std::map<int, Stream*> own;
    Stream*& stream = own[current_device()];
    return stream ? stream : stream = create();
  }
  Stream* stream = reinterpret_cast<Stream*>(handle);
  if (!handle || handle == CU_STREAM_LEGACY) return refuse("the default stream is used, which orders nothing of ours"), nullptr;
  if (stream->is_destroyed) return refuse("a stream is used after it was destroyed"), nullptr;
  if (stream->device != current_device()) return refuse("a stream is used in another device's context"), nullptr;
  return stream;
}

void enqueue(Stream* stream, const char* kind, std::string name, uint64_t operations, std::function<void()> run) {
  Held held(lock);
  stream->clock.join(seen);
  stream->clock.ticks[stream->index]++;
  stream->queue.push_back({queued++, stream->index, stream->device, stream->clock, kind, std::move(name), operations, std::move(run)});
  stream->has_work.notify_one();
}

CUresult synchronize(Stream* stream, const char* why) {
  Held held(lock);
  return wait(held, stream->clock, why);
}

void when_seen(Stream* stream, std::function<void()> then) {
  Held held(lock);
  stream->unseen.emplace_back(stream->clock.of(stream->index), std::move(then));
}

}  // namespace stand_in

using namespace stand_in;

CUresult cuStreamCreate(CUstream* handle, unsigned) {
  return has_context() ? *handle = reinterpret_cast<CUstream>(create()), CUDA_SUCCESS : failure();
}

CUresult cuStreamCreateWithPriority(CUstream* handle, unsigned flags, int) { return cuStreamCreate(handle, flags); }

CUresult cuStreamDestroy(CUstream handle) {
  Stream* stream = stream_of(handle);
  if (!stream) return failure();
  Held held(lock);
  stream->is_destroyed = true;
  stream->has_work.notify_one();
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  return *status = CU_STREAM_CAPTURE_STATUS_NONE, CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream handle) {
  Stream* stream = stream_of(handle);
  return stream ? synchronize(stream, "stream") : failure();
}

CUresult cuCtxSynchronize() {
  if (!has_context()) return failure();
  Held held(lock);
  Clock all;
  for (Stream* stream : streams) {
    if (stream->device == current_device()) all.join(stream->clock);
  }
  return wait(held, all, "context");
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  return *event = reinterpret_cast<CUevent>(new Clock), has_context() ? CUDA_SUCCESS : failure();
}

CUresult cuEventDestroy(CUevent event) { return delete &clock_of(event), CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent event, CUstream handle) {
  Stream* stream = stream_of(handle);
  if (!stream) return failure();
  Held held(lock);
  return clock_of(event) = stream->clock, CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned) {
  Stream* stream = stream_of(handle);
  if (!stream) return failure();
  Held held(lock);
  return stream->clock.join(clock_of(event)), CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
  Held held(lock);
  return wait(held, clock_of(event), "event");
}

// Nothing here is timed, so every kernel seems to take a millisecond.
CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  Held held(lock);
  return *milliseconds = 1, has_passed(clock_of(start)) && has_passed(clock_of(end)) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

// A thread that asks again with no other call between is waiting.
CUresult cuEventQuery(CUevent event) {
  Held held(lock);
  if (polled == event) trace_wait("poll");
  polled = has_passed(clock_of(event)) ? nullptr : event;
  return polled ? CUDA_ERROR_NOT_READY : learn(clock_of(event));
}
