// CUDA's driver, through which Triton loads and launches its kernels.
#include "state.h"

SETS_INT(cuDeviceGet, 0)
SETS_INT(cuCtxGetDevice, 0)
SETS_INT(cuDeviceGetCount, 1)
SETS_INT(cuDriverGetVersion, 13000)
SETS(cuCtxGetCurrent, 64)
SETS(cuDevicePrimaryCtxRetain, 64)
SETS(cuCtxGetLimit, 1 << 20)
SETS(cuModuleLoad, fresh())
SETS(cuModuleLoadData, fresh())
SETS(cuModuleLoadDataEx, fresh())
SETS_INT(cuOccupancyMaxActiveBlocksPerMultiprocessor, 2)
AS(cuDevicePrimaryCtxGetState, int, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return 0;
}
AS(cuDeviceGetAttribute, int* out, int which) {
  *out = attribute(which);
  return 0;
}

AS(cuFuncGetAttribute, int* out, int which) {
  *out = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
         : which == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                          : 0;
  return 0;
}

SETS(cuModuleGetFunction, fresh())
AS(cuGetErrorString, int error, const char** out) {
  *out = cudaGetErrorString((cudaError_t)error);
  return 0;
}

AS(cuPointerGetAttribute, void** out, int, void* pointer) {
  *out = pointer;
  return on_device(pointer) ? 0 : 1;
}

AS(cuPointerGetAttributes, unsigned count, int* which, void** out, void* pointer) {
  for (unsigned i = 0; i < count; i++) {
    if (which[i] == CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
      *(void**)out[i] = on_device(pointer) ? pointer : nullptr;
    if (which[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
      *(int*)out[i] = on_device(pointer) ? CU_MEMORYTYPE_DEVICE : 0;
  }
  return 0;
}

AS(cuLaunchKernel, void* f, unsigned x, unsigned y, unsigned z, unsigned i, unsigned j, unsigned k,
   unsigned, cudaStream_t stream) {
  return launch(stream, {x, y, z}, {i, j, k});
}

AS(cuLaunchKernelEx, CUlaunchConfig* c, void* f) {
  return launch(c->hStream, {c->gridDimX, c->gridDimY, c->gridDimZ},
                {c->blockDimX, c->blockDimY, c->blockDimZ});
}
