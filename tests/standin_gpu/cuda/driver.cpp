// libcuda, as far as Triton uses it.
#include <cuda.h>
#include <elf.h>

#include "device.h"

namespace {

// Triton compiles with -lineinfo, which keeps the PTX in the cubin.
std::string ptx_of(const char* cubin) {
  auto* header = reinterpret_cast<const Elf64_Ehdr*>(cubin);
  auto* sections = reinterpret_cast<const Elf64_Shdr*>(cubin + header->e_shoff);
  const char* names = cubin + sections[header->e_shstrndx].sh_offset;
  for (auto* section = sections; section < sections + header->e_shnum; section++) {
    if (std::string(names + section->sh_name).rfind(".nv_debug_ptx_txt", 0) != 0) continue;
    std::string text(cubin + section->sh_offset, section->sh_size);
    std::replace(text.begin(), text.end(), '\0', '\n');
    return text;
  }
  throw std::runtime_error("the cubin holds no PTX");
}

int device_attribute(CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return card().shared_bytes;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return card().shared_bytes + SHARED_START;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return card().processors;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return card().architecture / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return card().architecture % 10;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return LANES;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
      return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return 1024;
    default:
      return 1;
  }
}

template <class Place, class Value>
CUresult give(Place* place, Value value) {
  *place = Place(value);
  return CUDA_SUCCESS;
}

}  // namespace

extern "C" {

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return give(version, CUDA_13); }
CUresult cuGetErrorString(CUresult error, const char** text) {
  return give(text, cudaGetErrorString(cudaError_t(error)));
}

CUresult cuDeviceGet(CUdevice* device, int number) { return give(device, number); }
CUresult cuDeviceGetCount(int* count) { return give(count, DEVICES); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  return give(value, device_attribute(attribute));
}

// A context is its device's number, plus one so that it is not null.
CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, u64(current_device + 1)); }
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return give(device, current_device); }
CUresult cuCtxGetLimit(size_t* value, CUlimit) { return give(value, 1 << 20); }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return give(context, u64(device + 1));
}
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  return give(is_active, true);
}

// A module and its one function are both a Kernel.
CUresult cuModuleLoadData(CUmodule* module, const void* cubin) {
  try {
    return give(module, new Kernel(parse_ptx(ptx_of(static_cast<const char*>(cubin)))));
  } catch (const std::exception& error) {
    fprintf(stderr, "stand-in GPU: a module cannot be read: %s\n", error.what());
    return CUDA_ERROR_INVALID_IMAGE;
  }
}
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  if (reinterpret_cast<Kernel*>(module)->name != name) return CUDA_ERROR_NOT_FOUND;
  return give(function, module);
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return give(value, 1024);
  return give(value, attribute == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  return give(&reinterpret_cast<Kernel*>(function)->most_shared_bytes, value);
}
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr pointer) {
  if (!is_on_device(reinterpret_cast<void*>(pointer))) return CUDA_ERROR_INVALID_VALUE;
  return give(static_cast<u64*>(value), pointer);
}
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr pointer) {
  bool is_known = is_on_device(reinterpret_cast<void*>(pointer));
  for (unsigned i = 0; i < count; i++) {
    bool wants_type = attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
      give(static_cast<u64*>(values[i]), is_known ? pointer : 0);
    else
      give(static_cast<int*>(values[i]), is_known && wants_type ? CU_MEMORYTYPE_DEVICE : 0);
  }
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void**) {
  Kernel* kernel = reinterpret_cast<Kernel*>(function);
  Launch launch{config->gridDimX, config->blockDimX, config->sharedMemBytes, {}};
  bool is_valid_grid = launch.programs > 0 && launch.programs <= INT32_MAX && config->gridDimY == 1;
  if (!is_valid_grid || launch.threads != kernel->threads ||
      launch.shared_bytes > kernel->most_shared_bytes)
    return CUDA_ERROR_INVALID_VALUE;
  for (int bytes : kernel->parameter_bytes)
    memcpy(&launch.arguments.emplace_back(), *arguments++, bytes);
  void* stream = config->hStream;
  auto run = [=, device = current_device] { run_and_log(*kernel, launch, device, stream); };
  return CUresult(enqueue(stream, run));
}
}
