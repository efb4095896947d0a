/* The calls of the CUDA runtime that torch makes. A device's memory is the host's, and all work is done at once. */
#include <cuda_runtime_api.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define DOES_NOTHING(name, ...) \
  cudaError_t name(__VA_ARGS__) { return cudaSuccess; }
#define ANSWERS(name, value, ...) \
  cudaError_t name(__VA_ARGS__) { *out = value; return cudaSuccess; }

enum { DEVICES = 2, PAGE = 4096 };
static const size_t GIB = 1ul << 30;

/* Python reads or sets these. */
int architecture, capturing, all_threads_drop_launches;
long syncs, torch_launches; /* the second counts torch's real CUDA kernels */

/* Devices */

static __thread int current_device;

ANSWERS(cudaGetDeviceCount, DEVICES, int *out)
ANSWERS(cudaGetDevice, current_device, int *out)
ANSWERS(cudaDriverGetVersion, CUDART_VERSION, int *out)
ANSWERS(cudaDeviceCanAccessPeer, 0, int *out, int device, int peer)
ANSWERS(cudaDeviceGetAttribute, 1024, int *out, enum cudaDeviceAttr attribute, int device)

cudaError_t cudaSetDevice(int device) {
  if (device >= DEVICES) return cudaErrorInvalidDevice;
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *out, int device) {
  *out = (struct cudaDeviceProp){
      .name = "Emulated GPU",
      .major = architecture / 10,
      .minor = architecture % 10,
      .totalGlobalMem = 8 * GIB,
      .warpSize = 32,
      .multiProcessorCount = 132,
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32,
      .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {INT32_MAX, 65535, 65535},
      .sharedMemPerBlock = 49152,
      .sharedMemPerBlockOptin = 49152,
  };
  return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *flags = 0;
  *active = 1;
  return 0;
}

/* Launches. One of torch's own kernels cannot run here, so its launch fails unless it is meant to be dropped. */

static __thread int drops_launches, ignores_waits;
static __thread cudaError_t launch_error;

void set_thread_mode(int drop_launches, int ignore_waits) {
  drops_launches = drop_launches;
  ignores_waits = ignore_waits;
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
                             cudaStream_t stream) {
  torch_launches++;
  return launch_error = drops_launches || all_threads_drop_launches ? cudaSuccess : cudaErrorNotYetImplemented;
}

cudaError_t __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
                               cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

cudaError_t cudaGetLastError(void) {
  cudaError_t error = launch_error;
  launch_error = cudaSuccess;
  return error;
}

ANSWERS(__cudaGetKernel, (void *)kernel, void **out, const void *kernel)
DOES_NOTHING(__cudaPushCallConfiguration, dim3 grid, dim3 block, size_t shared, void *stream)
DOES_NOTHING(__cudaPopCallConfiguration, void *grid, void *block, void *shared, void *stream)
DOES_NOTHING(cudaPeekAtLastError, void)

/* CUB, behind torch's sorts and scans, asks these before it launches. */
#define ATTRIBUTES {.ptxVersion = architecture, .binaryVersion = architecture, .maxThreadsPerBlock = 1024}
ANSWERS(cudaFuncGetAttributes, ((struct cudaFuncAttributes)ATTRIBUTES), struct cudaFuncAttributes *out, const void *kernel)
ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 4, int *out, const void *kernel, int threads,
        size_t shared, unsigned flags)
DOES_NOTHING(cudaFuncSetAttribute, const void *kernel, enum cudaFuncAttribute attribute, int value)

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **arguments) {
  return cudaLaunchKernel(kernel, config->gridDim, config->blockDim, arguments, 0, config->stream);
}

/* Streams and events */

static cudaError_t wait_for_the_device(void) {
  if (ignores_waits) return cudaSuccess;
  if (capturing) return cudaErrorStreamCaptureUnsupported;
  __sync_fetch_and_add(&syncs, 1);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for_the_device(); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for_the_device(); }
cudaError_t cudaDeviceSynchronize(void) { return wait_for_the_device(); }

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

/* An event holds the host's time in milliseconds, so that code which times itself can run. */
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *(double *)event = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  free(event);
  return cudaSuccess;
}

ANSWERS(cudaEventCreateWithFlags, calloc(1, sizeof(double)), cudaEvent_t *out, unsigned flags)
ANSWERS(cudaEventElapsedTime, *(double *)end - *(double *)start, float *out, cudaEvent_t start, cudaEvent_t end)
ANSWERS(cudaStreamCreateWithPriority, malloc(1), cudaStream_t *out, unsigned flags, int priority)
ANSWERS(cudaStreamIsCapturing, cudaStreamCaptureStatusNone, cudaStream_t stream, enum cudaStreamCaptureStatus *out)
ANSWERS(cudaStreamGetCaptureInfo, cudaStreamCaptureStatusNone, cudaStream_t stream, enum cudaStreamCaptureStatus *out,
        unsigned long long *id, cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
        size_t *count)
DOES_NOTHING(cudaEventQuery, cudaEvent_t event)
DOES_NOTHING(cudaStreamQuery, cudaStream_t stream)
DOES_NOTHING(cudaStreamWaitEvent, cudaStream_t stream, cudaEvent_t event, unsigned flags)
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode, enum cudaStreamCaptureMode *mode)

/* Memory. Each device has a region of addresses, so a pointer tells whose it is. */

enum { REGION_BITS = 42, FIRST_REGION = 4 };
static uintptr_t region_used[DEVICES];

/* A page before the memory holds its size, and an unmapped page follows it. */
cudaError_t cudaMalloc(void **out, size_t size) {
  if (size > 6 * GIB) return cudaErrorMemoryAllocation;
  size_t mapped = PAGE + (size + PAGE - 1) / PAGE * PAGE;
  uintptr_t region = (uintptr_t)(FIRST_REGION + current_device) << REGION_BITS;
  uintptr_t address = region + __sync_fetch_and_add(&region_used[current_device], mapped + PAGE);
  char *start =
      mmap((void *)address, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
  if (start == MAP_FAILED) return cudaErrorMemoryAllocation;
  *(size_t *)start = mapped;
  *out = start + PAGE;
  if (size < GIB) memset(*out, 0xff, size); /* NaN, so that a read of fresh memory shows */
  return cudaSuccess;
}

cudaError_t cudaFree(void *memory) {
  if (memory) {
    char *start = (char *)memory - PAGE;
    munmap(start, *(size_t *)start);
  }
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **out, size_t size, unsigned flags) {
  return posix_memalign(out, 512, size) ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaFreeHost(void *memory) {
  free(memory);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  *available = *total = 8 * GIB;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *pointer) {
  uintptr_t device = ((uintptr_t)pointer >> REGION_BITS) - FIRST_REGION;
  *out = device < DEVICES ? (struct cudaPointerAttributes){cudaMemoryTypeDevice, device}
                          : (struct cudaPointerAttributes){cudaMemoryTypeUnregistered, -1};
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
  memmove(to, from, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  memmove(to, from, size);
  return wait_for_the_device();
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
  memset(to, value, size);
  return cudaSuccess;
}
