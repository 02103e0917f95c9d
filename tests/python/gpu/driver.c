// A CUDA driver with no GPU behind it, whose kernels do nothing.
//
// Each call of interest adds a line to the file STAND_IN_LOG, with its kind, a size in bytes, and a kernel's name:
//   upload, download, copy  a transfer, with its size
//   kernel                  a launch by the host, with its dynamic shared memory
//   wait                    the host waits for work that no earlier wait has seen finish
//   graph                   a graph's launch. The calls that it captured follow, with each launch as a graph-kernel
//
// Each kernel's PTX is saved in the folder STAND_IN_PTX. STAND_IN_ARCH is the compute capability, STAND_IN_FREE the
// bytes that are said to be free, and STAND_IN_LARGEST the largest allocation that is granted.

#include <cuda.h>
#include <limits.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ACCEPT(name) CUresult accept_##name(void) __asm__(#name); CUresult accept_##name(void) { return CUDA_SUCCESS; }
#define GIVE(place, value) return *(place) = (value), CUDA_SUCCESS

static void *const HANDLE = (void *)16;

static size_t setting(const char *name, size_t usual) { return getenv(name) ? strtoull(getenv(name), NULL, 10) : usual; }

// While a stream is being captured, its calls go to `capture` instead of the log. A graph is the text of those lines.
static FILE *capture;
static char *captured_lines;
static size_t captured_size;

static CUresult append_to_log(const char *lines) {
    FILE *log = fopen(getenv("STAND_IN_LOG"), "a");
    fputs(lines, log);
    fclose(log);
    return CUDA_SUCCESS;
}

// How many calls have been given to the GPU, and how many of those the host has seen finish.
static _Atomic size_t submitted, finished;

static CUresult submit(const char *kind, size_t bytes, const char *kernel) {
    submitted++;
    char line[512];
    snprintf(line, sizeof line, "%s %zu %s\n", kind, bytes, kernel);
    if (!capture) return append_to_log(line);
    fputs(line, capture);
    return CUDA_SUCCESS;
}

ACCEPT(cuInit) ACCEPT(cuCtxSetCurrent) ACCEPT(cuDevicePrimaryCtxRelease_v2) ACCEPT(cuFuncSetAttribute)
ACCEPT(cuStreamWaitEvent) ACCEPT(cuStreamDestroy_v2) ACCEPT(cuModuleUnload)
ACCEPT(cuEventQuery)
ACCEPT(cuGraphUpload) ACCEPT(cuGraphDestroy) ACCEPT(cuGraphExecDestroy)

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
    return submit("upload", bytes, "");
}
// Every word reads as 64, which passes for a count of the best logits and for each of their tokens.
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
    for (size_t word = 0; word < bytes / 4; word++) ((uint32_t *)to)[word] = 64;
    return submit("download", bytes, "");
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) { return submit("copy", bytes, ""); }
CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D *copy, CUstream stream) { return submit("copy", copy->WidthInBytes * copy->Height, ""); }

static CUresult wait_for(size_t calls) {
    if (calls <= finished) return CUDA_SUCCESS;
    finished = calls;
    return append_to_log("wait 0 \n");
}

// An event is the number of calls that had been submitted when it was recorded.
CUresult cuEventCreate(CUevent *event, unsigned flags) { GIVE(event, calloc(1, sizeof(size_t))); }
CUresult cuEventDestroy(CUevent event) { return free(event), CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent event, CUstream stream) { GIVE((size_t *)event, submitted); }
CUresult cuEventSynchronize(CUevent event) { return wait_for(*(size_t *)event); }
CUresult cuStreamSynchronize(CUstream stream) { return wait_for(submitted); }

// A module is its PTX, and a function is its name.
CUresult cuModuleLoadData(CUmodule *module, const void *ptx) { GIVE(module, (CUmodule)strdup(ptx)); }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s.ptx", getenv("STAND_IN_PTX"), name);
    FILE *file = fopen(path, "w");
    fputs((const char *)module, file);
    fclose(file);
    GIVE(function, (CUfunction)strdup(name));
}
CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned width, unsigned height, unsigned depth,
                        unsigned shared, CUstream stream, void **arguments, void **extra) {
    return submit(capture ? "graph-kernel" : "kernel", shared, (const char *)function);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    capture = open_memstream(&captured_lines, &captured_size);
    return CUDA_SUCCESS;
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
    fclose(capture);
    capture = NULL;
    GIVE(graph, (CUgraph)captured_lines);
}
CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) { GIVE(count, 0); }
CUresult cuGraphInstantiateWithFlags(CUgraphExec *ready, CUgraph graph, unsigned long long flags) { GIVE(ready, (CUgraphExec)graph); }
CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
    submit("graph", 0, "");
    return append_to_log((const char *)graph);
}
