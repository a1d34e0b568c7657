// Stands in for NCCL, over a Unix socket between each two ranks.
//
// Communicators are non-blocking, and as late as NCCL allows: a group reaches its stream only when the communicator
// has been polled twice. A collective whose peer is lost waits until it is aborted, as NCCL's may.

#include <nccl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <thread>
#include <utility>

#include "stand_in.h"

using namespace stand_in;

// It is never freed, so that a use after its abort is found.
struct ncclComm {
  int rank, size;
  std::vector<int> sockets;
  std::thread connecting;
  std::atomic<ncclResult_t> state{ncclInProgress};
  std::atomic<bool> is_aborted{false};
  // Held during each call, which no other thread may make meanwhile.
  std::mutex busy;
  // Puts the last group on its stream.
  std::function<void()> launch;
  int polls = 0, groups = 0;
  // Each group that has not run yet shares it.
  std::shared_ptr<char> users = std::make_shared<char>();
};

namespace {

struct Aborted {};

// Bytes to send or receive.
struct Leg {
  int peer;
  bool is_send;
  char* data;
  size_t bytes;
};

enum class Kind { ALL_GATHER, BROADCAST, REDUCE_SCATTER, ALL_REDUCE, SEND, RECEIVE };

struct Call {
  Kind kind;
  const void* input;
  void* output;
  size_t count;
  ncclDataType_t type;
  // Or the root.
  int peer;

  bool is_collective() const { return kind < Kind::SEND; }
  size_t element_bytes() const { return type == ncclUint8 ? 1 : type == ncclFloat32 ? 4 : 2; }
  size_t bytes() const { return count * element_bytes(); }
  size_t input_parts(int size) const { return kind == Kind::REDUCE_SCATTER ? size : 1; }
  size_t output_parts(int size) const { return kind == Kind::ALL_GATHER ? size : kind != Kind::SEND; }
  const char* name() const {
    static const char* NAMES[] = {"all-gather", "broadcast", "reduce-scatter", "all-reduce", "send", "send"};
    return NAMES[int(kind)];
  }

  // What the peer's side of it must have too.
  std::string header() const {
    std::string header = text(name(), " of ", count, " elements of type ", type, kind == Kind::BROADCAST ? text(" from ", peer) : "");
    return header.resize(80), header;
  }
};

struct Group {
  int depth = 0;
  ncclComm* comm = nullptr;
  Stream* stream = nullptr;
  std::vector<Call> calls;
};

thread_local Group group;
std::mutex& last_error_lock = *new std::mutex;
char last_error[256];

ncclResult_t fail(ncclResult_t result, const std::string& what) {
  std::lock_guard held(last_error_lock);
  return snprintf(last_error, sizeof last_error, "%s", what.c_str()), result;
}

ncclResult_t invalid(const std::string& what) { return refuse("NCCL: " + what), fail(ncclInvalidUsage, what); }

void nap(ncclComm* comm, pollfd* awaited = nullptr, size_t count = 0) {
  if (comm->is_aborted) throw Aborted();
  poll(awaited, count, 10);
}

// Legs to one peer in one direction go in their order, and all others at once.
void move(ncclComm* comm, std::vector<Leg> legs) {
  for (;;) {
    std::vector<pollfd> awaited;
    std::set<std::pair<int, bool>> blocked;
    for (Leg& leg : legs) {
      if (leg.bytes == 0 || blocked.count({leg.peer, leg.is_send})) continue;
      int socket = comm->sockets[leg.peer];
      ssize_t moved = leg.is_send ? send(socket, leg.data, leg.bytes, MSG_DONTWAIT | MSG_NOSIGNAL) : recv(socket, leg.data, leg.bytes, MSG_DONTWAIT);
      bool is_lost = moved == 0 || (moved < 0 && errno != EAGAIN && errno != EINTR);
      if (moved > 0) leg.data += moved, leg.bytes -= moved;
      if (leg.bytes > 0) blocked.insert({leg.peer, leg.is_send}), awaited.push_back({is_lost ? -1 : socket, short(leg.is_send ? POLLOUT : POLLIN)});
    }
    if (awaited.empty()) return;
    nap(comm, awaited.data(), awaited.size());
  }
}

// Returns what each rank has passed, which must be equally long.
std::vector<std::string> swap_with_all(ncclComm* comm, const std::string& own) {
  std::vector<std::string> all(comm->size, own);
  std::vector<Leg> legs;
  for (int peer = 0; peer < comm->size; peer++) {
    if (peer != comm->rank) legs.push_back({peer, true, (char*)own.data(), own.size()}), legs.push_back({peer, false, all[peer].data(), own.size()});
  }
  return move(comm, legs), all;
}

void compare(const std::string& own, int peer, const std::string& theirs) {
  if (own == theirs) return;
  fault(text("mismatched collectives: this rank has the ", own.c_str(), ", and rank ", peer, " the ", theirs.c_str()));
  throw Abandoned();
}

void read_input(const Call& call, int size) { reads({call.input, call.element_bytes(), {int64_t(call.count * call.input_parts(size))}, {1}}); }

// Each addition is rounded to the type, as on NCCL's ring.
void add_up(const Call& call, const std::vector<const char*>& terms) {
  cudaDataType type = call.type == ncclFloat32 ? CUDA_R_32F : call.type == ncclBfloat16 ? CUDA_R_16BF : CUDA_R_16F;
  constexpr size_t PIECE = 4096;
  float sum[PIECE], term[PIECE], rounded[PIECE];
  for (size_t start = 0; start < call.count; start += PIECE) {
    size_t count = std::min(PIECE, call.count - start), offset = start * size_of(type);
    widen(terms[0] + offset, type, sum, count);
    for (size_t rank = 1; rank < terms.size(); rank++) {
      widen(terms[rank] + offset, type, term, count);
      for (size_t at = 0; at < count; at++) sum[at] += term[at];
      narrow(sum, rounded, type, count), widen(rounded, type, sum, count);
    }
    narrow(sum, (char*)call.output + offset, type, count);
  }
}

void run_collective(ncclComm* comm, const Call& call) {
  auto headers = swap_with_all(comm, call.header());
  for (int peer = 0; peer < comm->size; peer++) compare(call.header(), peer, headers[peer]);
  auto sends = [&](int rank) { return call.kind != Kind::BROADCAST || rank == call.peer; };
  bool sums = call.kind >= Kind::REDUCE_SCATTER;
  size_t bytes = call.bytes();
  if (sends(comm->rank)) read_input(call, comm->size);
  writes(call.output, bytes * call.output_parts(comm->size));

  std::unique_ptr<char[]> arrived(new char[sums ? comm->size * bytes : 0]);
  std::vector<const char*> terms;
  std::vector<Leg> legs;
  for (int peer = 0; peer < comm->size; peer++) {
    char* from = (char*)call.input + (call.kind == Kind::REDUCE_SCATTER ? peer * bytes : 0);
    char* to = sums ? &arrived[peer * bytes] : (char*)call.output + (call.kind == Kind::ALL_GATHER ? peer * bytes : 0);
    terms.push_back(peer == comm->rank ? from : to);
    if (peer == comm->rank && sends(peer) && !sums) memmove(to, from, bytes);
    if (peer != comm->rank && sends(comm->rank)) legs.push_back({peer, true, from, bytes});
    if (peer != comm->rank && sends(peer)) legs.push_back({peer, false, to, bytes});
  }
  move(comm, legs);
  if (sums) add_up(call, terms);
}

// A rank's sends to itself go through a socket like any other.
void run_sends_and_receives(ncclComm* comm, const std::vector<Call>& calls) {
  std::vector<std::string> headers;
  std::vector<Leg> of_headers, of_data;
  headers.reserve(calls.size());
  for (const Call& call : calls) {
    bool is_send = call.kind == Kind::SEND;
    int socket = call.peer == comm->rank && is_send ? comm->size : call.peer;
    is_send ? read_input(call, 1) : writes(call.output, call.bytes());
    std::string& header = headers.emplace_back(call.header());
    of_headers.push_back({socket, is_send, header.data(), header.size()});
    of_data.push_back({socket, is_send, is_send ? (char*)call.input : (char*)call.output, call.bytes()});
  }
  move(comm, of_headers);
  for (size_t at = 0; at < calls.size(); at++) compare(calls[at].header(), calls[at].peer, headers[at]);
  move(comm, of_data);
}

void run(ncclComm* comm, const std::vector<Call>& calls, int number) {
  try {
    if (comm->rank == 1 && number == setting("STAND_IN_NCCL_FAILS", -1)) comm->state = fail(ncclRemoteError, "the stand-in's link broke");
    while (comm->is_aborted || (comm->rank == 1 && (comm->state == ncclRemoteError || number == setting("STAND_IN_NCCL_STALLS", -1)))) nap(comm);
    std::vector<Call> rest;
    for (const Call& call : calls) call.is_collective() ? run_collective(comm, call) : rest.push_back(call);
    run_sends_and_receives(comm, rest);
  } catch (Aborted) {
    // An aborted collective leaves anything in its output. Zeros are the hardest to notice.
    for (const Call& call : calls) {
      size_t bytes = call.bytes() * call.output_parts(comm->size);
      if (bytes > 0) writes(call.output, bytes), memset(call.output, 0, bytes);
    }
  }
}

// Each rank listens at an abstract address, and calls those below it.
void connect_ranks(ncclComm* comm, std::string id, int device) {
  auto address_of = [&](int rank) {
    sockaddr_un address{AF_UNIX};
    return snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%s-%d", id.c_str(), rank), address;
  };
  auto open = [] { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); };
  int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), to_itself[2];
  sockaddr_un own = address_of(comm->rank);
  bind(listener, (sockaddr*)&own, sizeof own), listen(listener, comm->size);
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, to_itself);
  comm->sockets[comm->rank] = to_itself[0], comm->sockets[comm->size] = to_itself[1];
  try {
    for (int peer = 0; peer < comm->rank; peer++) {
      sockaddr_un address = address_of(peer);
      for (comm->sockets[peer] = open(); connect(comm->sockets[peer], (sockaddr*)&address, sizeof address) != 0;) nap(comm);
      send(comm->sockets[peer], &comm->rank, sizeof comm->rank, MSG_NOSIGNAL);
    }
    for (int missing = comm->size - 1 - comm->rank, peer; missing > 0;) {
      pollfd awaited{listener, POLLIN};
      nap(comm, &awaited, 1);
      int caller = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
      if (caller >= 0 && recv(caller, &peer, sizeof peer, MSG_WAITALL) == sizeof peer) comm->sockets.at(peer) = caller, missing--;
    }
    const char* host = getenv("NCCL_HOSTID");
    std::string gpu = text(device, " of host ", host ? host : "");
    auto gpus = swap_with_all(comm, (gpu.resize(64), gpu));
    bool is_shared = std::set(gpus.begin(), gpus.end()).size() < gpus.size();
    comm->state = is_shared ? fail(ncclInvalidUsage, "Duplicate GPU detected") : ncclSuccess;
  } catch (Aborted) {
  }
  close(listener);
}

// Runs a call of the API on a communicator that must be alive, and that no other thread is using.
template <typename Work>
ncclResult_t using_alone(ncclComm* comm, Work work) {
  std::unique_lock held(comm->busy, std::try_to_lock);
  if (!held) return invalid("two threads use one communicator at once");
  return comm->is_aborted ? invalid("a communicator is used after its abort") : work();
}

ncclResult_t add(ncclComm* comm, cudaStream_t handle, Call call, ncclRedOp_t operation = ncclSum) {
  return using_alone(comm, [&] {
    if (comm->state == ncclInProgress || comm->launch) return invalid("a call comes while the last one is in progress");
    if (comm->state != ncclSuccess) return comm->state.load();
    Stream* stream = stream_of(handle);
    if (!stream) return fail(ncclUnhandledCudaError, "its stream cannot be used");
    if (group.depth == 0 || (group.comm && (group.comm != comm || group.stream != stream))) return invalid("the stand-in needs a group of one communicator and stream");
    bool is_float = call.type == ncclFloat32 || call.type == ncclBfloat16 || call.type == ncclFloat16;
    bool sums = call.kind == Kind::REDUCE_SCATTER || call.kind == Kind::ALL_REDUCE;
    if (operation != ncclSum || !(is_float || (call.type == ncclUint8 && !sums))) return invalid("the stand-in lacks this type or operation");
    if (call.peer < 0 || call.peer >= comm->size) return invalid("a peer is not in the communicator");
    // In place, the shorter buffer must be this rank's part of the longer.
    const char *input = (const char*)call.input, *output = (const char*)call.output;
    ptrdiff_t own = comm->rank * call.bytes(), due = call.kind == Kind::ALL_GATHER ? own : call.kind == Kind::REDUCE_SCATTER ? -own : 0;
    bool overlaps = input < output + call.bytes() * call.output_parts(comm->size) && output < input + call.bytes() * call.input_parts(comm->size);
    bool reads_input = call.is_collective() && (call.kind != Kind::BROADCAST || call.peer == comm->rank);
    if (reads_input && overlaps && input - output != due) return invalid("the buffers overlap, but not in place");
    group.comm = comm, group.stream = stream, group.calls.push_back(call);
    return ncclSuccess;
  });
}

size_t stack_bytes() {
  pthread_attr_t attributes;
  size_t bytes = 0;
  pthread_getattr_np(pthread_self(), &attributes), pthread_attr_getstacksize(&attributes, &bytes), pthread_attr_destroy(&attributes);
  return bytes;
}

}  // namespace

const char* ncclGetErrorString(ncclResult_t result) { return result == ncclRemoteError ? "remote error" : "invalid usage"; }
const char* ncclGetLastError(ncclComm_t) { return last_error; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  return snprintf(id->internal, sizeof id->internal, "stand-in-nccl-%d-%x%x", getpid(), random(), random()), ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  if (config->magic != NCCL_API_MAGIC || config->version > 23000) return invalid("the config has a wrong magic number or version");
  if (config->blocking != 0) return invalid("a blocking communicator cannot be aborted safely");
  if (stack_bytes() < 7 << 20) return invalid("it is called on a stack of less than 8 MiB");
  if (current_device() < 0 || rank < 0 || rank >= size) return invalid("a communicator is made with no context, or a wrong rank");
  ncclComm* comm = *made = new ncclComm{rank, size, std::vector(size + 1, -1)};
  comm->connecting = std::thread(connect_ranks, comm, std::string(id.internal), current_device());
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  return using_alone(comm, [&] {
    if (comm->launch && ++comm->polls == 2) comm->launch(), comm->launch = nullptr;
    return *state = comm->launch ? ncclInProgress : comm->state.load(), ncclSuccess;
  });
}

// Like NCCL's, it returns only when the communicator's work has left the stream.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return using_alone(comm, [&] {
    comm->is_aborted = true, comm->launch = nullptr;
    comm->connecting.join();
    while (comm->users.use_count() > 1) usleep(1000);
    for (int socket : comm->sockets) close(socket);
    return ncclSuccess;
  });
}

ncclResult_t ncclGroupStart() { return group.depth++, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  if (group.depth == 0) return invalid("a group is ended that was not started");
  if (--group.depth > 0 || !group.comm) return ncclSuccess;
  auto [depth, comm, stream, calls] = std::exchange(group, {});
  comm->polls = 0;
  comm->launch = [comm = comm, stream = stream, calls = calls] {
    enqueue(stream, "collective", calls[0].name(), 0, [=, number = ++comm->groups, user = comm->users] { run(comm, calls, number); });
  };
  return ncclInProgress;
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  return add(comm, stream, {Kind::ALL_GATHER, input, output, count, type, 0});
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return add(comm, stream, {Kind::BROADCAST, input, output, count, type, root});
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t operation, ncclComm_t comm,
                               cudaStream_t stream) {
  return add(comm, stream, {Kind::REDUCE_SCATTER, input, output, count, type, 0}, operation);
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t operation, ncclComm_t comm,
                           cudaStream_t stream) {
  return add(comm, stream, {Kind::ALL_REDUCE, input, output, count, type, 0}, operation);
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return add(comm, stream, {Kind::SEND, input, nullptr, count, type, peer});
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  return add(comm, stream, {Kind::RECEIVE, nullptr, output, count, type, peer});
}
