// CUDA's runtime: launches, the device, its memory, streams, events and captures.
#include "state.h"

// The clock reads these, to learn what an operation launched and whether it waited.
extern "C" long sim_kernels() { return s().kernels; }
extern "C" long sim_waits() { return s().waits; }

extern "C" void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
AS(__cudaInitModule) { return 1; }

AS(__cudaPushCallConfiguration, dim3 grid, dim3 block, size_t shared, void* stream) {
  pushed = {grid, block, shared, stream};
  return 0;
}

AS(__cudaPopCallConfiguration, dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared = pushed.shared;
  *stream = pushed.stream;
  return 0;
}

AS(__cudaGetKernel, const void** out, const void* host) {
  *out = host;
  return 0;
}

AS(__cudaLaunchKernel, void* f, dim3 grid, dim3 block, void**, size_t, cudaStream_t stream) {
  return launch(stream, grid, block);
}

AS(cudaLaunchKernel, void* f, dim3 grid, dim3 block, void**, size_t, cudaStream_t stream) {
  return launch(stream, grid, block);
}

AS(cudaLaunchKernelExC, cudaLaunchConfig_t* c, void* f) {
  return launch(c->stream, c->gridDim, c->blockDim);
}

AS(cudaFuncGetAttributes, cudaFuncAttributes* out) {
  *out = {};
  out->maxThreadsPerBlock = 1024;
  out->numRegs = 32;
  out->ptxVersion = out->binaryVersion = capability();
  return 0;
}

SETS_INT(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)
SETS_INT(cudaGetDeviceCount, 1)
SETS_INT(cudaGetDevice, 0)
SETS_INT(cudaDriverGetVersion, 13000)
SETS_INT(cudaRuntimeGetVersion, 13000)
AS(cudaSetDevice, int device) { return device ? fail(cudaErrorInvalidDevice) : 0; }

AS(cudaDeviceGetAttribute, int* out, int which) {
  *out = attribute(which);
  return 0;
}

AS(cudaDeviceGetStreamPriorityRange, int* least, int* most) {
  *least = 0;
  *most = -5;
  return 0;
}
AS(cudaGetDeviceProperties, cudaDeviceProp* p) {
  *p = {};
  strcpy(p->name, "Simulated A100");
  p->totalGlobalMem = capacity();
  p->major = capability() / 10;
  p->minor = capability() % 10;
  p->multiProcessorCount = 108;
  p->warpSize = 32;
  p->l2CacheSize = 40 << 20;
  p->memoryBusWidth = 5120;
  p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024;
  p->maxThreadsDim[2] = 64;
  p->maxGridSize[0] = 2147483647;
  p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->maxThreadsPerMultiProcessor = 2048;
  p->maxBlocksPerMultiProcessor = 32;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  p->sharedMemPerBlock = 49152;
  p->sharedMemPerBlockOptin = 166912;
  p->sharedMemPerMultiprocessor = 167936;
  p->unifiedAddressing = 1;
  return 0;
}

AS(cudaGetLastError) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

AS(cudaPeekAtLastError) { return last_error; }

AS(cudaGetDriverEntryPointByVersion, const char* name, void** out, unsigned, unsigned long long,
   int* status) {
  *out = dlsym(RTLD_DEFAULT, name);
  if (!*out) *out = (void*)+[] { return 801; };  // "not supported"
  if (status) *status = 0;
  return 0;
}

AS(cudaMalloc, void** out, size_t size) {
  LOCK;
  if (capture_mode != cudaStreamCaptureModeRelaxed && forbidden())
    return fail(cudaErrorStreamCaptureUnsupported);
  if (s().used + size > capacity()) return fail(cudaErrorMemoryAllocation);
  *out = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
              -1, 0);
  s().blocks[(char*)*out] = size;
  s().used += size;
  return 0;
}

AS(cudaFree, char* pointer) {
  LOCK;
  if (!pointer) return 0;
  if (capture_mode != cudaStreamCaptureModeRelaxed && forbidden())
    return fail(cudaErrorStreamCaptureUnsupported);
  munmap(pointer, s().blocks[pointer]);
  s().used -= s().blocks[pointer];
  s().blocks.erase(pointer);
  return 0;
}

AS(cudaMemGetInfo, size_t* free, size_t* total) {
  *free = capacity() - s().used;
  *total = capacity();
  return 0;
}
AS(cudaHostAlloc, void** out, size_t size) { return posix_memalign(out, 4096, size); }

AS(cudaFreeHost, void* pointer) {
  free(pointer);
  return 0;
}

AS(cudaPointerGetAttributes, cudaPointerAttributes* out, void* pointer) {
  *out = {};
  if (on_device(pointer)) {
    out->type = cudaMemoryTypeDevice;
    out->devicePointer = pointer;
  }
  return 0;
}

AS(cudaMemcpyAsync, void* to, void* from, size_t size, int, cudaStream_t stream) {
  bool within = on_device(to) && on_device(from);  // `values.py` makes those copies
  if (!within && !capture_of(stream)) memcpy(to, from, size);
  return launch(stream);
}

AS(cudaMemcpy, void* to, void* from, size_t size) {
  memcpy(to, from, size);
  return wait(false);
}

AS(cudaMemsetAsync, void*, int, size_t, cudaStream_t stream) { return launch(stream); }

SETS(cudaStreamCreate, fresh())
SETS(cudaStreamCreateWithFlags, fresh())
SETS(cudaStreamCreateWithPriority, fresh())
AS(cudaStreamGetPriority, void*, int* out) {
  *out = 0;
  return 0;
}

AS(cudaStreamSynchronize, cudaStream_t stream) { return wait(capture_of(stream)); }

AS(cudaDeviceSynchronize) { return wait(true); }

AS(cudaEventSynchronize) { return wait(false); }

SETS(cudaEventCreate, new double)
SETS(cudaEventCreateWithFlags, new double)
AS(cudaEventRecord, cudaEvent_t event, cudaStream_t stream) {
  LOCK;
  *(double*)event = now();
  s().joins[event] = capture_of(stream);
  return 0;
}

AS(cudaEventRecordWithFlags, cudaEvent_t event, cudaStream_t stream) {
  return sim_cudaEventRecord(event, stream);
}

AS(cudaEventDestroy, cudaEvent_t event) {
  LOCK;
  s().joins.erase(event);
  delete (double*)event;
  return 0;
}

AS(cudaEventElapsedTime, float* out, double* start, double* end) {
  *out = *end - *start;
  return 0;
}

AS(cudaStreamWaitEvent, cudaStream_t stream, cudaEvent_t event) {
  LOCK;
  Graph* theirs = s().joins[event];
  Graph* ours = capture_of(stream);
  bool is_live = false;
  for (auto& [other, graph] : s().capturing) is_live |= graph == theirs;
  if (is_live && !stream) return forbidden(), fail(cudaErrorStreamCaptureImplicit);
  if (ours && theirs != ours) return forbidden(), fail(cudaErrorStreamCaptureIsolation);
  if (is_live) s().capturing[stream] = theirs;
  return 0;
}

AS(cudaThreadExchangeStreamCaptureMode, cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return 0;
}

AS(cudaStreamBeginCapture, cudaStream_t stream) {
  LOCK;
  if (!stream || capture_of(stream)) return fail(cudaErrorIllegalState);
  (s().capturing[stream] = new Graph)->id = ++s().captures;
  return 0;
}

AS(cudaStreamEndCapture, cudaStream_t stream, Graph** out) {
  LOCK;
  Graph* graph = capture_of(stream);
  if (!graph) return fail(cudaErrorIllegalState);
  std::erase_if(s().capturing, [&](auto& entry) { return entry.second == graph; });
  *out = graph->spoilt ? nullptr : graph;
  return graph->spoilt ? fail(cudaErrorStreamCaptureInvalidated) : 0;
}

AS(cudaStreamIsCapturing, cudaStream_t stream, int* status) {
  Graph* g = capture_of(stream);
  *status = !g ? 0 : g->spoilt ? 2 : 1;
  return 0;
}

AS(cudaStreamGetCaptureInfo, cudaStream_t stream, int* status, long* id, Graph** graph,
   void** nodes, void** edges, size_t* count) {
  Graph* g = capture_of(stream);
  if (g && id) *id = g->id;
  if (g && graph) *graph = g;
  if (count) *count = 0;
  return sim_cudaStreamIsCapturing(stream, status);
}

AS(cudaGraphGetNodes, Graph* graph, void*, size_t* count) {
  *count = graph->nodes;
  return 0;
}

AS(cudaGraphInstantiateWithFlags, Graph** out, Graph* graph) {
  *out = graph;
  return 0;
}

AS(cudaGraphLaunch, Graph* graph, cudaStream_t stream) {
  return launch(stream, std::max(1L, graph->nodes));
}

SETS(cudaUserObjectCreate, fresh())
