// Lets g++ compile the host half of gpu.cu. A launch goes to `on_launch` with the kernel's address.
#pragma once

#include <cstddef>

#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x;
  explicit dim3(unsigned value = 0) : x(value) {}
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;
inline void __syncthreads() { __builtin_trap(); }
template <class T>
T __shfl_down_sync(unsigned, T, int) { __builtin_trap(); }

enum cudaError_t { cudaSuccess, cudaFailed };
using cudaStream_t = void*;
struct cudaFuncAttributes {};

extern "C" {
int (*on_launch)(const void* kernel, unsigned blocks, unsigned threads, void* stream, void** arguments);
char last_error[900];
}

inline const char* cudaGetErrorString(cudaError_t) { return last_error; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return cudaSuccess; }
inline cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t, cudaStream_t stream) {
  return on_launch ? cudaError_t(on_launch(kernel, grid.x, block.x, stream, arguments)) : cudaSuccess;
}
