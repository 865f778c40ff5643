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
#include "driver.h"
#include "threads.h"

struct CUfunc_st { Kernel kernel; unsigned most_shared_bytes; };
struct CUmod_st { void* library; std::map<std::string, CUfunc_st> functions; };
struct CUgraph_st { std::vector<Work> nodes; };
struct CUgraphExec_st { std::vector<Work> nodes; };
struct CUstream_st { CUgraph capture; bool is_global; };
struct CUevent_st { std::chrono::steady_clock::time_point time; };

// For tests to set and to read.
extern "C" {
long long emulator_reversed, emulator_allocated_bytes, emulator_waiting_stream;
long long emulator_launches, emulator_graph_launches, emulator_downloads, emulator_uploaded_bytes;
long long emulator_captures, emulator_graph_nodes, emulator_stalls, emulator_products;
}

namespace {

constexpr size_t kMemoryBytes = size_t(4) << 30;
constexpr int kSharedBytes = 227 << 10, kDefaultSharedBytes = 48 << 10;
std::recursive_mutex lock;
std::map<CUdeviceptr, size_t> allocations, pinned;
thread_local int contexts;
thread_local CUstreamCaptureMode own_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
int global_captures;  // during one, calls that cannot be captured are refused

bool lies_in(const std::map<CUdeviceptr, size_t>& blocks, CUdeviceptr address, size_t bytes) {
  auto after = blocks.upper_bound(address);
  return after != blocks.begin() && (--after, address + bytes <= after->first + after->second);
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

#define UNCAPTURED \
  if (global_captures && own_mode != CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED

bool is_device_memory(CUdeviceptr address, size_t bytes) { return lies_in(allocations, address, bytes); }

bool has_context() { return contexts; }

CUresult enqueue(CUstream stream, Work work) {
  std::lock_guard<std::recursive_mutex> held(lock);
  if (stream && stream->capture) return stream->capture->nodes.push_back(work), CUDA_SUCCESS;
  // Work that belongs in another library's graph would run once, now, and never again.
  return global_captures ? CUDA_ERROR_STREAM_CAPTURE_IMPLICIT : work();
}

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

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  REQUIRE(properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED && !properties->handleTypes);
  REQUIRE(properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE && properties->location.id == 0);
  return give(pool, &allocations);
}

CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, void*) { return CUDA_SUCCESS; }

CUresult cuMemGetInfo(size_t* unused, size_t* total) {
  IN_CONTEXT;
  *total = kMemoryBytes;
  return give(unused, kMemoryBytes - emulator_allocated_bytes);
}

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned) {
  IN_CONTEXT;
  UNCAPTURED;
  pinned[(CUdeviceptr)(*address = malloc(bytes))] = bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t bytes, CUmemoryPool pool, CUstream) {
  IN_CONTEXT;
  REQUIRE(pool == (CUmemoryPool)&allocations);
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

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  IN_CONTEXT;
  REQUIRE(is_device_memory(to, bytes) && !is_device_memory((CUdeviceptr)from, bytes));
  emulator_uploaded_bytes += bytes;
  if (!lies_in(pinned, (CUdeviceptr)from, bytes)) {
    REQUIRE(!stream || !stream->capture);
    ++emulator_stalls;
  }
  return enqueue(stream, [=] { return memcpy((void*)to, from, bytes), CUDA_SUCCESS; });
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  IN_CONTEXT;
  REQUIRE(is_device_memory(from, bytes) && !is_device_memory((CUdeviceptr)to, bytes));
  if (global_captures) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  ++emulator_downloads;
  return memcpy(to, (void*)from, bytes), CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  IN_CONTEXT;
  REQUIRE(is_device_memory(to, bytes) && is_device_memory(from, bytes));
  return enqueue(stream, [=] { return memcpy((void*)to, (void*)from, bytes), CUDA_SUCCESS; });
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
  REQUIRE(blocks_y >= 1 && blocks_y < 1 << 16);
  REQUIRE(blocks_z * threads_y * threads_z == 1 && shared_bytes <= function->most_shared_bytes);
  const Launch launch = {function->kernel, *(long long**)parameters[0], blocks, blocks_y, threads, shared_bytes};
  REQUIRE(is_device_memory((CUdeviceptr)launch.table, sizeof *launch.table));
  emulator_launches += !(stream && stream->capture);
  return enqueue(stream, [=] { return execute(launch); });
}

CUresult cuStreamCreate(CUstream* stream, unsigned) { IN_CONTEXT; return give(stream, new CUstream_st{}); }
CUresult cuStreamDestroy(CUstream stream) { return destroy(stream); }
CUresult cuStreamSynchronize(CUstream) { IN_CONTEXT; return ++emulator_stalls, CUDA_SUCCESS; }
CUresult cuStreamWaitEvent(CUstream stream, CUevent, unsigned) { return give(&emulator_waiting_stream, stream); }

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) { return std::swap(*mode, own_mode), CUDA_SUCCESS; }

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  if (!stream) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  global_captures += stream->is_global = mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  ++emulator_captures;
  return give(&stream->capture, new CUgraph_st);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  global_captures -= stream->is_global;
  *graph = stream->capture;
  return give(&stream->capture, nullptr);
}

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  return give(executable, new CUgraphExec_st{graph->nodes});
}

CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return destroy(executable); }

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  IN_CONTEXT;
  if (stream && stream->capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  ++emulator_graph_launches;
  emulator_graph_nodes += executable->nodes.size();
  for (const Work& work : executable->nodes)
    if (CUresult failure = enqueue(stream, work)) return failure;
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
