// cuBLAS and cuDNN. Every request is granted, and each product counts as one launch.
#include "state.h"

#define RUNS(name) \
  AS(name, void* handle) { return library_call(handle); }
#define NO_SPACE(name, ...)            \
  AS(name, __VA_ARGS__, size_t* out) { \
    *out = 0;                          \
    return 0;                          \
  }
using P = void*;
SETS(cublasCreate_v2, fresh())
SETS(cublasLtCreate, fresh())
SETS(cudnnCreate, fresh())
SETS(cusolverDnCreate, fresh())
AS(cublasSetStream_v2, void* handle, cudaStream_t stream) {
  LOCK;
  s().handles[handle] = stream;
  return 0;
}

AS(cudnnSetStream, void* handle, cudaStream_t stream) {
  LOCK;
  s().handles[handle] = stream;
  return 0;
}

AS(cudnnGetStream, void* handle, cudaStream_t* out) {
  LOCK;
  *out = s().handles[handle];
  return 0;
}

RUNS(cublasGemmEx)
RUNS(cublasSgemmEx)
RUNS(cublasGemmStridedBatchedEx)
RUNS(cublasSgemm_v2)
RUNS(cublasDgemm_v2)
RUNS(cublasSgemv_v2)
RUNS(cublasSgemmStridedBatched)
RUNS(cublasDgemmStridedBatched)
RUNS(cublasSdot_v2)
RUNS(cudnnBackendExecute)
RUNS(cudnnBatchNormalizationForwardTrainingEx)
RUNS(cudnnBatchNormalizationBackwardEx)
RUNS(cudnnBatchNormalizationForwardInference)
AS(cublasLtMatmul, P, P, P, P, P, P, P, P, P, P, P, P, P, P, P, cudaStream_t stream) {
  return launch(stream) ? 13 : 0;
}

AS(cublasLtMatmulAlgoGetHeuristic, P, P, P, P, P, P, P, int, void* results, int* count) {
  memset(results, 0, 96);
  *count = 1;
  return 0;
}

NO_SPACE(cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize, P, int, int, P, P, P, P, P)
NO_SPACE(cudnnGetBatchNormalizationBackwardExWorkspaceSize, P, int, int, P, P, P, P, P, P, P)
NO_SPACE(cudnnGetBatchNormalizationTrainingExReserveSpaceSize, P, int, int, P, P)
AS(cudnnBackendCreateDescriptor, int, void** out) {
  *out = fresh();
  return 0;
}

AS(cudnnBackendGetAttribute, P, int, int type, long asked, long* count, void* out) {
  enum { INT64 = 3, DOUBLE = 4, DESCRIPTOR = 15 };  // of cudnnBackendAttributeType_t
  bool is_number = type == INT64;
  if (count)
    *count = is_number || type == DESCRIPTOR;  // one engine, with no notes and no workspace
  if (is_number && asked && out) *(long*)out = 0;
  return 0;
}
