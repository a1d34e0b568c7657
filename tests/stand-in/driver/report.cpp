// Faults, and the trace.

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "driver.h"

namespace stand_in {

namespace {

std::atomic<bool> faulted;

FILE* trace_file() {
  static FILE* file = [] {
    const char *folder = getenv("STAND_IN_TRACE"), *rank = getenv("RANK");
    return folder ? fopen(text(folder, "/rank-", rank ? rank : "0", ".jsonl").c_str(), "a") : nullptr;
  }();
  return file;
}

}  // namespace

int64_t setting(const char* name, int64_t otherwise) {
  const char* value = getenv(name);
  return value ? atoll(value) : otherwise;
}

// The file outlasts a process that is killed, or that ignores the error.
void refuse(const std::string& what) {
  std::string line = text("stand-in: ", running ? running->describe() + ": " : "", what, "\n");
  fputs(line.c_str(), stderr);
  const char* path = getenv("STAND_IN_FAULTS");
  if (FILE* file = path ? fopen(path, "a") : nullptr) fputs(line.c_str(), file), fclose(file);
}

void fault(const std::string& what) {
  if (!faulted.exchange(true)) refuse(what);
}

bool has_faulted() { return faulted; }

bool is_traced() { return trace_file(); }

void trace(const std::string& members) {
  if (is_traced()) fprintf(trace_file(), "{%s}\n", members.c_str());
}

void trace_wait(const char* why) {
  char thread[16] = "main";
  if (gettid() != getpid()) pthread_getname_np(pthread_self(), thread, sizeof thread);
  trace(text(R"("kind":"wait","name":")", why, R"(","thread":")", thread, '"'));
}

}  // namespace stand_in
