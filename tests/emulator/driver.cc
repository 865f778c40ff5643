// A stand-in for libcuda with one GPU, shaped like an H100. It is compiled against NVIDIA's own
// header, and refuses what the real driver would: no context, a host pointer, a launch past a limit.
// A module's image is the path of a shared library.
#include <cuda.h>
#include <dlfcn.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#define EMULATOR_ITSELF
#include "cuda_on_cpu.h"
#include "threads.h"

struct CUfunc_st { Kernel kernel; unsigned most_shared_bytes; };
struct CUmod_st { void* library; std::map<std::string, CUfunc_st> functions; };
struct CUgraph_st { std::vector<Launch> launches; };
struct CUgraphExec_st { std::vector<Launch> launches; };
struct CUstream_st { CUgraph capture; };
struct CUevent_st { std::chrono::steady_clock::time_point time; };

// For tests to set and to read.
extern "C" {
long long emulator_reversed, emulator_allocated_bytes, emulator_waiting_stream;
long long emulator_launches, emulator_graph_launches, emulator_downloads, emulator_uploaded_bytes;
}

namespace {

constexpr size_t kMemoryBytes = size_t(4) << 30;
constexpr int kSharedBytes = 227 << 10, kDefaultSharedBytes = 48 << 10;
std::recursive_mutex lock;
std::map<CUdeviceptr, size_t> allocations;
thread_local int contexts;

bool is_device_memory(CUdeviceptr address, size_t bytes) {
  auto after = allocations.upper_bound(address);
  return after != allocations.begin() && (--after, address + bytes <= after->first + after->second);
}

CUresult execute(const Launch& launch) {
  const char* failure = run(launch, emulator_reversed);
  if (failure) fprintf(stderr, "emulator: %s\n", failure);
  return failure ? CUDA_ERROR_LAUNCH_FAILED : CUDA_SUCCESS;
}

template <class T, class V> CUresult give(T* result, V value) {
  *result = (T)value;
  return CUDA_SUCCESS;
}

template <class T> CUresult destroy(T* object) {
  delete object;
  return CUDA_SUCCESS;
}

}  // namespace

#define IN_CONTEXT                                    \
  std::lock_guard<std::recursive_mutex> held(lock);   \
  if (!contexts) return CUDA_ERROR_INVALID_CONTEXT
#define REQUIRE(condition) if (!(condition)) return CUDA_ERROR_INVALID_VALUE

void emulator_require_device_memory(long long address) {
  if (!is_device_memory(address, 0)) emulator_fail("a kernel was given an address that is not the GPU's");
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return give(version, 13000); }
CUresult cuDeviceGetCount(int* count) { return give(count, 1); }
CUresult cuDeviceGet(CUdevice* device, int number) { return give(device, number); }
CUresult cuDeviceGetName(char* name, int size, CUdevice) { return snprintf(name, size, "emulated GPU"), CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return give(value, 9);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return give(value, 0);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return give(value, 132);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return give(value, kSharedBytes);
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return give(context, &lock); }
CUresult cuCtxPushCurrent(CUcontext) { return ++contexts, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext* context) { return --contexts, give(context, &lock); }
CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice) { return give(pool, &allocations); }
CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, void*) { return CUDA_SUCCESS; }

CUresult cuMemGetInfo(size_t* unused, size_t* total) {
  IN_CONTEXT;
  *total = kMemoryBytes;
  return give(unused, kMemoryBytes - emulator_allocated_bytes);
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream) {
  IN_CONTEXT;
  void* memory;
  if (emulator_allocated_bytes + bytes > kMemoryBytes || posix_memalign(&memory, 256, bytes))
    return CUDA_ERROR_OUT_OF_MEMORY;
  memset(memory, 0xff, bytes);  // NaN, so that a read of what was never written shows
  emulator_allocated_bytes += allocations[(CUdeviceptr)memory] = bytes;
  return give(address, memory);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream) {
  IN_CONTEXT;
  REQUIRE(allocations.count(address));
  emulator_allocated_bytes -= allocations.extract(address).mapped();
  return free((void*)address), CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream) {
  IN_CONTEXT;
  REQUIRE(is_device_memory(to, bytes) && !is_device_memory((CUdeviceptr)from, bytes));
  emulator_uploaded_bytes += bytes;
  return memcpy((void*)to, from, bytes), CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  IN_CONTEXT;
  REQUIRE(is_device_memory(from, bytes) && !is_device_memory((CUdeviceptr)to, bytes));
  ++emulator_downloads;
  return memcpy(to, (void*)from, bytes), CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream) {
  IN_CONTEXT;
  REQUIRE(is_device_memory(to, bytes) && is_device_memory(from, bytes));
  return memcpy((void*)to, (void*)from, bytes), CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* path) {
  IN_CONTEXT;
  void* library = dlopen(static_cast<const char*>(path), RTLD_NOW);
  if (!library) return fprintf(stderr, "emulator: %s\n", dlerror()), CUDA_ERROR_INVALID_IMAGE;
  return give(module, new CUmod_st{library});
}

CUresult cuModuleUnload(CUmodule module) {
  IN_CONTEXT;
  dlclose(module->library);
  return destroy(module);
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  IN_CONTEXT;
  Kernel kernel = (Kernel)dlsym(module->library, name);
  if (!kernel) return CUDA_ERROR_NOT_FOUND;
  return give(function, &(module->functions[name] = {kernel, kDefaultSharedBytes}));
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= kSharedBytes);
  return give(&function->most_shared_bytes, value);
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
  IN_CONTEXT;
  REQUIRE(blocks >= 1 && blocks < 1u << 31 && threads >= 1 && threads <= 1024 && !extra);
  REQUIRE(blocks_y * blocks_z * threads_y * threads_z == 1 && shared_bytes <= function->most_shared_bytes);
  const Launch launch = {function->kernel, *(long long**)parameters[0], blocks, threads, shared_bytes};
  REQUIRE(is_device_memory((CUdeviceptr)launch.table, sizeof *launch.table));
  if (stream && stream->capture) return stream->capture->launches.push_back(launch), CUDA_SUCCESS;
  ++emulator_launches;
  return execute(launch);
}

CUresult cuStreamCreate(CUstream* stream, unsigned) { IN_CONTEXT; return give(stream, new CUstream_st{}); }
CUresult cuStreamDestroy(CUstream stream) { return destroy(stream); }
CUresult cuStreamSynchronize(CUstream) { IN_CONTEXT; return CUDA_SUCCESS; }
CUresult cuStreamWaitEvent(CUstream stream, CUevent, unsigned) { return give(&emulator_waiting_stream, stream); }

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  return stream ? give(&stream->capture, new CUgraph_st) : CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  *graph = stream->capture;
  return give(&stream->capture, nullptr);
}

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return give(executable, new CUgraphExec_st{graph->launches});
}

CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return destroy(executable); }

CUresult cuGraphLaunch(CUgraphExec executable, CUstream) {
  IN_CONTEXT;
  ++emulator_graph_launches;
  for (const Launch& launch : executable->launches)
    if (CUresult failure = execute(launch)) return failure;
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) { IN_CONTEXT; return give(event, new CUevent_st); }
CUresult cuEventDestroy(CUevent event) { return destroy(event); }
CUresult cuEventSynchronize(CUevent) { return CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream) { return give(&event->time, std::chrono::steady_clock::now()); }

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return give(milliseconds, std::chrono::duration<float, std::milli>(end->time - start->time).count());
}

// The bindings ask for each function by its plain name; the header gives ours its versioned one.
CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t, CUdriverProcAddressQueryResult*) {
  *function = nullptr;
  if (!strcmp(name, "cuGraphInstantiate")) return CUDA_SUCCESS;  // its older forms take other arguments
  void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  for (const char* suffix : {"", "_v2"})
    if (void* found = dlsym(self, (std::string(name) + suffix).c_str())) *function = found;
  return CUDA_SUCCESS;
}
