// What the stand-in for cuBLASLt needs of the one for the driver.
#pragma once

#include <cuda.h>

#include <functional>

using Work = std::function<CUresult()>;

// Runs it now, or adds it to the graph that the stream is captured in.
CUresult enqueue(CUstream stream, Work work);
bool is_device_memory(CUdeviceptr address, size_t bytes);
bool has_context();
extern "C" long long emulator_products;
