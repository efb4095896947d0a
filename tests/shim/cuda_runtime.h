// Enough of CUDA to run an unmodified __global__ kernel on a CPU: a thread for each lane, one block at a time.
#pragma once

#include <barrier>
#include <deque>
#include <thread>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __shared__ static

struct dim3 {
  unsigned x;
  explicit dim3(unsigned value = 0) : x(value) {}
};
inline thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

struct ShimWarp {
  std::barrier<> barrier{32};
  double values[32];
};
inline thread_local ShimWarp* shim_warp;
inline thread_local std::barrier<>* shim_block;

inline void __syncthreads() { shim_block->arrive_and_wait(); }

template <class T>
T __shfl_down_sync(unsigned, T value, int offset) {
  const unsigned lane = threadIdx.x % 32;
  shim_warp->values[lane] = value;
  shim_warp->barrier.arrive_and_wait();
  const T found = lane + offset < 32 ? T(shim_warp->values[lane + offset]) : value;
  shim_warp->barrier.arrive_and_wait();
  return found;
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
using cudaStream_t = void*;
struct cudaFuncAttributes {};

inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration argument"; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) { return cudaSuccess; }

template <class... Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters...), dim3 grid, dim3 block, void** arguments, size_t, cudaStream_t) {
  if (!grid.x || !block.x || block.x % 32 || block.x > 512) return cudaErrorInvalidConfiguration;
  std::barrier<> within_block(block.x), between_blocks(block.x);
  std::deque<ShimWarp> warps(block.x / 32);
  const auto run = [&]<size_t... i>(std::index_sequence<i...>) { kernel(*static_cast<Parameters*>(arguments[i])...); };
  std::vector<std::jthread> lanes;
  for (unsigned lane = 0; lane < block.x; ++lane) {
    lanes.emplace_back([&, lane] {
      threadIdx = dim3(lane), blockDim = block, gridDim = grid;
      shim_warp = &warps[lane / 32], shim_block = &within_block;
      for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
        run(std::index_sequence_for<Parameters...>());
        between_blocks.arrive_and_wait();
      }
    });
  }
  return cudaSuccess;
}
