// A CUDA driver with no GPU behind it. Kernels do nothing, and each transfer and launch is logged to STAND_IN_LOG.
// STAND_IN_ARCH is its compute capability, STAND_IN_FREE the bytes that it says are free, and STAND_IN_LARGEST the
// largest allocation that it grants.

#include <cuda.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ACCEPT(name) CUresult accept_##name(void) __asm__(#name); CUresult accept_##name(void) { return CUDA_SUCCESS; }
#define GIVE(place, value) return *(place) = (value), CUDA_SUCCESS

static void *const HANDLE = (void *)16;

static size_t setting(const char *name, size_t usual) { return getenv(name) ? strtoull(getenv(name), NULL, 10) : usual; }

static CUresult note(const char *what, size_t bytes) {
    FILE *log = fopen(getenv("STAND_IN_LOG"), "a");
    fprintf(log, "%s %zu\n", what, bytes);
    fclose(log);
    return CUDA_SUCCESS;
}

ACCEPT(cuInit) ACCEPT(cuCtxSetCurrent) ACCEPT(cuDevicePrimaryCtxRelease_v2) ACCEPT(cuFuncSetAttribute)
ACCEPT(cuStreamSynchronize) ACCEPT(cuStreamWaitEvent) ACCEPT(cuStreamDestroy_v2) ACCEPT(cuModuleUnload)
ACCEPT(cuEventRecord) ACCEPT(cuEventSynchronize) ACCEPT(cuEventQuery) ACCEPT(cuEventDestroy_v2)
ACCEPT(cuStreamBeginCapture_v2) ACCEPT(cuGraphUpload) ACCEPT(cuGraphDestroy) ACCEPT(cuGraphExecDestroy)

CUresult cuDriverGetVersion(int *version) { GIVE(version, CUDA_VERSION); }
CUresult cuDeviceGetCount(int *count) { GIVE(count, 1); }
CUresult cuDeviceGet(CUdevice *device, int index) { GIVE(device, index); }
CUresult cuDeviceGetName(char *name, int len, CUdevice device) { return snprintf(name, len, "Stand-in"), CUDA_SUCCESS; }
CUresult cuDeviceGetPCIBusId(char *id, int len, CUdevice device) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) { GIVE(bytes, 16ull << 30); }
CUresult cuMemGetInfo(size_t *free, size_t *total) { *total = 16ull << 30; GIVE(free, setting("STAND_IN_FREE", *total)); }
CUresult cuGetErrorName(CUresult error, const char **text) { GIVE(text, "error"); }
CUresult cuGetErrorString(CUresult error, const char **text) { GIVE(text, error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "error"); }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { GIVE(context, HANDLE); }
CUresult cuCtxGetCurrent(CUcontext *context) { GIVE(context, HANDLE); }
CUresult cuStreamCreate(CUstream *stream, unsigned flags) { GIVE(stream, HANDLE); }
CUresult cuEventCreate(CUevent *event, unsigned flags) { GIVE(event, HANDLE); }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) { GIVE(function, HANDLE); }
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) { GIVE(graph, HANDLE); }
CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) { GIVE(count, 0); }
CUresult cuGraphInstantiateWithFlags(CUgraphExec *ready, CUgraph graph, unsigned long long flags) { GIVE(ready, HANDLE); }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: GIVE(value, setting("STAND_IN_ARCH", 90) / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: GIVE(value, setting("STAND_IN_ARCH", 90) % 10);
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: GIVE(value, 32);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: GIVE(value, 132);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: GIVE(value, setting("STAND_IN_ARCH", 90) == 90 ? 227 << 10 : 99 << 10);
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: GIVE(value, INT32_MAX);
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y: GIVE(value, UINT16_MAX);
    default: GIVE(value, 1024);
    }
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
    if (bytes > setting("STAND_IN_LARGEST", SIZE_MAX)) return CUDA_ERROR_OUT_OF_MEMORY;
    GIVE(address, (CUdeviceptr)calloc(bytes, 1));
}
CUresult cuMemAllocAsync(CUdeviceptr *address, size_t bytes, CUstream stream) { return cuMemAlloc(address, bytes); }
CUresult cuMemAllocHost(void **address, size_t bytes) { GIVE(address, aligned_alloc(4096, bytes)); }
CUresult cuMemFreeHost(void *address) { return free(address), CUDA_SUCCESS; }
CUresult cuMemFree(CUdeviceptr address) { return cuMemFreeHost((void *)address); }
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) { return cuMemFree(address); }

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
    return note("upload", bytes);
}
// Every word reads as 64, which passes for a count of the best logits and for each of their tokens.
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    for (size_t word = 0; word < bytes / 4; word++) ((uint32_t *)to)[word] = 64;
    return note("download", bytes);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) { return note("copy", bytes); }
CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *copy, CUstream stream) { return note("copy", copy->WidthInBytes * copy->Height); }
CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) { return note("graph", 0); }
CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned width, unsigned height, unsigned depth,
                        unsigned shared, CUstream stream, void **arguments, void **extra) {
    return note("kernel", shared);
}
CUresult cuModuleLoadData(CUmodule *module, const void *ptx) {
    *module = HANDLE;
    return note(strstr(ptx, "wgmma") ? "compiled-for-warpgroups" : strstr(ptx, "mma.sync") ? "compiled-for-warps" : "compiled", 0);
}
