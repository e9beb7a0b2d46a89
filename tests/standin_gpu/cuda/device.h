// What the driver and the runtime share: two devices, their streams, and the capture of a graph.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

#include "../ptx/block.h"

constexpr int DEVICES = 2;
constexpr int CUDA_13 = 13000;

struct Card {
  int architecture, processors, shared_bytes;
};

// An H100, or with STANDIN_ARCH=80 an A100.
inline Card card() {
  const char* wanted = getenv("STANDIN_ARCH");
  return wanted && atoi(wanted) == 80 ? Card{80, 108, 163 << 10} : Card{90, 132, 227 << 10};
}

using Work = std::function<void()>;
using Graph = std::vector<Work>;

struct Capture {
  void* stream = nullptr;
  Graph* graph = nullptr;
  bool is_broken = false;
  u64 number = 0;

  bool is_on(void* other) const { return stream && stream == other; }
};

inline thread_local int current_device;
inline thread_local cudaError_t last_error;
inline cudaError_t kernel_error;  // it lasts, as on a GPU
inline Capture capture;
inline u64 synchronisations;

inline cudaError_t fail(cudaError_t error) { return last_error = error; }

// Work runs at once, unless its stream is being captured.
inline cudaError_t enqueue(void* stream, Work work) {
  if (!capture.is_on(stream))
    work();
  else if (capture.is_broken)
    return fail(cudaErrorStreamCaptureInvalidated);
  else
    capture.graph->push_back(std::move(work));
  return cudaSuccess;
}

inline cudaError_t synchronise(void* stream) {
  synchronisations++;
  if (capture.is_on(stream)) {
    capture.is_broken = true;
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  return kernel_error ? fail(kernel_error) : cudaSuccess;
}

inline bool is_on_device(const void* pointer) { return allocation_around(u64(pointer)).first != 0; }

// Runs a kernel, and keeps its counts or its fault for the tests.
void run_and_log(Kernel& kernel, const Launch& launch, int device, void* stream);
