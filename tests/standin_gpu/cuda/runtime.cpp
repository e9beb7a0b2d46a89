// libcudart, as far as torch uses it. The build makes its other functions do nothing.
#include <cuda.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <utility>

#include "device.h"

namespace {

constexpr size_t MEMORY_BYTES = 80ull << 30;
constexpr size_t LARGEST_FILLED = 1 << 30;  // a larger allocation takes no memory until it is used

template <class Place, class Value>
cudaError_t answer(Place* place, Value value) {
  if (place) *place = Place(value);
  return cudaSuccess;
}

u64 new_handle() {
  static u64 last = 0x1000;
  return last += 0x100;
}

// Filled as torch loads, which may be before this library's globals are made.
auto& aten_kernel_names() {
  static auto* names = new std::unordered_map<const void*, const char*>;
  return *names;
}

}  // namespace

extern "C" {

// Errors and versions.

const char* cudaGetErrorString(cudaError_t error) {
  static thread_local char text[64];
  snprintf(text, sizeof text, "error %d on the stand-in GPU", error);
  return text;
}
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDA_13); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDA_13); }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  return answer(result,
                *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound);
}

// Devices.

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, DEVICES); }
cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
cudaError_t cudaSetDevice(int device) { return answer(&current_device, device); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return cudaError_t(cuDeviceGetAttribute(value, CUdevice_attribute(attribute), device));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  sprintf(properties->name, "stand-in sm_%d", card().architecture);
  properties->major = card().architecture / 10;
  properties->minor = card().architecture % 10;
  properties->multiProcessorCount = card().processors;
  properties->totalGlobalMem = MEMORY_BYTES;
  properties->l2CacheSize = 50 << 20;
  properties->sharedMemPerBlock = 48 << 10;
  properties->sharedMemPerBlockOptin = properties->sharedMemPerMultiprocessor = card().shared_bytes;
  properties->regsPerBlock = properties->regsPerMultiprocessor = 65536;
  properties->warpSize = LANES;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  for (int i = 0; i < 3; i++) {
    properties->maxGridSize[i] = i == 0 ? INT32_MAX : 65535;
    properties->maxThreadsDim[i] = 1024;
  }
  return cudaSuccess;
}

// Memory. It starts as NaNs, so that reading what was never written shows.

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  if (bytes == 0) return answer(pointer, nullptr);
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *pointer = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, flags, -1, 0);  // never adjacent
  if (*pointer == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  if (bytes <= LARGEST_FILLED) memset(*pointer, 0xff, bytes);
  allocations[u64(*pointer)] = bytes;
  return cudaSuccess;
}
cudaError_t cudaFree(void* pointer) {
  if (auto freed = allocations.extract(u64(pointer))) munmap(pointer, freed.mapped() + 1);
  return cudaSuccess;
}
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return answer(pointer, aligned_alloc(512, (bytes + 511) / 512 * 512));
}
cudaError_t cudaFreeHost(void* pointer) {
  free(pointer);
  return cudaSuccess;
}
cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  return answer(available, *total = MEMORY_BYTES);
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  attributes->type = is_on_device(pointer) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  memmove(to, from, bytes);
  return synchronise(capture.stream);
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return enqueue(stream, [=] { memmove(to, from, bytes); });
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return enqueue(stream, [=] { memset(to, value, bytes); });
}

// Streams and events. The stand-in knows nothing of time.

cudaError_t cudaDeviceSynchronize() { return synchronise(capture.stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return synchronise(stream); }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  answer(least, 0);
  return answer(greatest, -5);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return answer(stream, new_handle());
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return answer(event, new_handle());
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  return answer(milliseconds, 25);
}

// Graphs.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  if (!stream || capture.stream) return fail(cudaErrorStreamCaptureUnsupported);
  capture = {stream, new Graph, false, capture.number + 1};
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  if (!capture.is_on(stream)) return fail(cudaErrorIllegalState);
  capture.stream = nullptr;
  answer(graph, capture.is_broken ? nullptr : capture.graph);
  return capture.is_broken ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  if (!capture.is_on(stream)) return answer(status, cudaStreamCaptureStatusNone);
  return answer(status, capture.is_broken ? cudaStreamCaptureStatusInvalidated
                                          : cudaStreamCaptureStatusActive);
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* number, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  answer(number, capture.number);
  answer(graph, capture.graph);
  answer(dependencies, 0);
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return answer(count, reinterpret_cast<Graph*>(graph)->size());
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  return answer(executable, graph);
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t) {
  for (Work& work : *reinterpret_cast<Graph*>(executable)) work();
  return cudaSuccess;
}

// ATen's own kernels cannot run. operators.py replaces them, and one that it missed is named.

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
void __cudaRegisterFunction(void**, const char* function, char* name) {
  aten_kernel_names()[function] = name;
}
cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  return answer(kernel, function);
}
cudaError_t __cudaLaunchKernel(const void* function) {
  fprintf(stderr, "stand-in GPU: this did not run: %.150s\n", aten_kernel_names()[function]);
  return cudaSuccess;
}
cudaError_t cudaLaunchKernel(const void* function, dim3, dim3, void**, size_t, cudaStream_t) {
  return __cudaLaunchKernel(function);
}
}
