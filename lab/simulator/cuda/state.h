// The state of an A100 that computes nothing, and the rules of a launch and of a capture.
// The files beside this answer for CUDA's libraries, so that PyTorch's own CUDA code runs.
// The GPU's memory is the host's, and values.py does the arithmetic there.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

struct Graph {
  long nodes = 0;
  long id = 0;
  bool spoilt = false;
};

struct State {
  std::recursive_mutex lock;
  std::map<char*, size_t> blocks;  // of device memory
  std::map<cudaStream_t, Graph*> capturing;
  std::map<cudaEvent_t, Graph*> joins;    // events that were recorded in a capture
  std::map<void*, cudaStream_t> handles;  // the stream of each cuBLAS or cuDNN handle
  size_t used = 0;                        // bytes of device memory
  long kernels = 0;                       // launched or captured
  long waits = 0;
  long captures = 0;
  long next = 4096;  // the last handle that was given out
};

// It is never destroyed, since PyTorch still calls at exit.
inline State& s() {
  static State* state = new State;
  return *state;
}
#define LOCK std::lock_guard<std::recursive_mutex> guard(s().lock)

inline thread_local cudaError_t last_error = cudaSuccess;
inline thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
struct Launch {
  dim3 grid, block;
  size_t shared;
  void* stream;
};
inline thread_local Launch pushed;

inline long setting(const char* name, long otherwise) {
  return getenv(name) ? atol(getenv(name)) : otherwise;
}
inline size_t capacity() { return setting("SIM_GIB", 40) << 30; }
inline int capability() { return setting("SIM_SM", 80); }
inline void* fresh() {
  LOCK;
  return reinterpret_cast<void*>(s().next += 64);
}
inline cudaError_t fail(cudaError_t error) { return last_error = error; }
inline Graph* capture_of(cudaStream_t stream) {
  LOCK;
  return s().capturing.count(stream) ? s().capturing[stream] : nullptr;
}

inline bool on_device(const void* pointer) {
  LOCK;
  auto after = s().blocks.upper_bound((char*)pointer);
  return after != s().blocks.begin() &&
         (char*)pointer < std::prev(after)->first + std::prev(after)->second;
}

// A call that is not allowed during a capture spoils it, as on a real card.
inline bool forbidden() {
  LOCK;
  for (auto& [stream, graph] : s().capturing) graph->spoilt = true;
  return !s().capturing.empty();
}

inline cudaError_t wait(bool is_captured) {
  LOCK;
  if ((is_captured || capture_mode != cudaStreamCaptureModeRelaxed) && forbidden())
    return fail(cudaErrorStreamCaptureUnsupported);
  s().waits++;
  return cudaSuccess;
}

inline cudaError_t launch(cudaStream_t stream, dim3 grid = 1, dim3 block = 1) {
  LOCK;
  size_t blocks = size_t(grid.x) * grid.y * grid.z;
  size_t threads = size_t(block.x) * block.y * block.z;
  if (!blocks || !threads || threads > 1024 || grid.y > 65535 || grid.z > 65535 || block.z > 64)
    return fail(cudaErrorInvalidConfiguration);
  s().kernels++;
  if (Graph* graph = capture_of(stream)) {
    graph->nodes++;
    return graph->spoilt ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
  }
  return cudaSuccess;
}

inline int library_call(void* handle) {
  LOCK;
  return launch(s().handles[handle]) ? 13 : 0;
}
inline double now() {
  return std::chrono::duration<double, std::milli>(
             std::chrono::steady_clock::now().time_since_epoch())
      .count();
}

inline int attribute(int which) {
  switch (which) {  // the runtime and the driver number these alike
    case cudaDevAttrComputeCapabilityMajor: return capability() / 10;
    case cudaDevAttrComputeCapabilityMinor: return capability() % 10;
    case cudaDevAttrMultiProcessorCount: return 108;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxRegistersPerBlock: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 166912;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 167936;
    case cudaDevAttrClockRate: return 1410000;
    case cudaDevAttrMemoryClockRate: return 1215000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    default: return 0;
  }
}

// Only the names matter to the linker, so each function is declared with just the arguments that it
// reads.
#define AS(name, ...)                                \
  extern "C" int sim_##name(__VA_ARGS__) asm(#name); \
  int sim_##name(__VA_ARGS__)
#define SETS(name, value)  \
  AS(name, void** out) {   \
    *out = (void*)(value); \
    return 0;              \
  }
#define SETS_INT(name, value) \
  AS(name, int* out) {        \
    *out = (value);           \
    return 0;                 \
  }
