#include <cuda_runtime.h>

#include "gpu.h"
#include "rows.h"

namespace smoothciou {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 512;
// A composed kind, oriented boxes and float64 need twice the registers.
template <class Real>
constexpr int kUsualThreads = sizeof(Real) == 8 ? kMaxThreads / 2 : kMaxThreads;

template <class Sum>
__device__ Sum sum_over_warp(Sum value) {
  for (int offset = kWarp / 2; offset; offset /= 2) value += __shfl_down_sync(0xffffffffu, value, offset);
  return value;
}

// Adds in a fixed order, so that a result repeats bit for bit. Only thread 0 gets the totals.
template <class Sum>
__device__ Totals sum_over_block(Sum loss, Sum count) {
  __shared__ Sum losses[kMaxThreads / kWarp], counts[kMaxThreads / kWarp];
  loss = sum_over_warp(loss);
  count = sum_over_warp(count);
  if (threadIdx.x % kWarp == 0) {
    losses[threadIdx.x / kWarp] = loss;
    counts[threadIdx.x / kWarp] = count;
  }
  __syncthreads();
  if (threadIdx.x >= kWarp) return {0, 0};
  const bool filled = threadIdx.x < blockDim.x / kWarp;
  loss = sum_over_warp(filled ? losses[threadIdx.x] : Sum(0));
  count = sum_over_warp(filled ? counts[threadIdx.x] : Sum(0));
  return {double(loss), double(count)};
}

// Unless told that one block at a time will do, ptxas spills registers to fit two.
template <class Real, Gradients gradients, bool composed = false, int numbers = kUpright>
__global__ void __launch_bounds__(composed || numbers == kOriented ? kMaxThreads / 2 : kUsualThreads<Real>, 1)
    box_loss_kernel(const Call call, Totals* partials) {
  __shared__ Real settings[kMostNumbers];  // a step picks among them at run time, which registers do not allow
  if (threadIdx.x < kMostNumbers) settings[threadIdx.x] = read_setting<Real>(call, threadIdx.x);
  __syncthreads();
  Real loss = 0, count = 0;
  const int64_t first = int64_t(blockIdx.x) * blockDim.x + threadIdx.x, stride = int64_t(gridDim.x) * blockDim.x;
  if constexpr (composed) visit_rows<Real, gradients, numbers>(call, call.kind, settings, first, call.rows, stride, loss, count);
  else visit_rows<Real, gradients, numbers>(call, OneStep{call.kind}, settings, first, call.rows, stride, loss, count);
  if (!reduces(call)) return;
  const Totals totals = sum_over_block(loss, count);
  if (threadIdx.x != 0) return;
  if (gridDim.x == 1) write_reduced<Real>(call, totals);
  else partials[blockIdx.x] = totals;
}

template <class Real>
__global__ void __launch_bounds__(kMaxThreads) finish_kernel(const Call call, const Totals* partials, int blocks) {
  double loss = 0, count = 0;
  for (int block = threadIdx.x; block < blocks; block += blockDim.x) {
    loss += partials[block].loss;
    count += partials[block].count;
  }
  const Totals totals = sum_over_block(loss, count);
  if (threadIdx.x == 0) write_reduced<Real>(call, totals);
}

// Before CUDA 12.6 the runtime takes a kernel only in this form.
template <class... Parameters>
static const void* address_of(void (*kernel)(Parameters...)) {
  return reinterpret_cast<const void*>(kernel);
}

template <class Real>
static cudaError_t launch(Call call, Grid grid) {
  const auto stream = static_cast<cudaStream_t>(grid.stream);
  auto kernel = box_loss_kernel<Real, Gradients::none>;
  if (call.gradients() == Gradients::pred) kernel = box_loss_kernel<Real, Gradients::pred>;
  if (call.gradients() == Gradients::both) kernel = box_loss_kernel<Real, Gradients::both>;
  const bool composed = !call.kind.is_one_formula(), oriented = call.numbers() == kOriented;
  if (composed) kernel = box_loss_kernel<Real, Gradients::both, true>;
  if (oriented) kernel = box_loss_kernel<Real, Gradients::both, false, kOriented>;
  if (oriented && composed) kernel = box_loss_kernel<Real, Gradients::both, true, kOriented>;
  const int threads = composed || oriented ? kMaxThreads / 2 : kUsualThreads<Real>;
  if (grid.threads > threads) grid.threads = threads;
  void* arguments[] = {&call, &grid.partials, &grid.blocks};
  const cudaError_t error = cudaLaunchKernel(address_of(kernel), dim3(grid.blocks), dim3(grid.threads), arguments, 0, stream);
  if (error != cudaSuccess || grid.blocks == 1 || !reduces(call)) return error;
  return cudaLaunchKernel(address_of(finish_kernel<Real>), dim3(1), dim3(grid.threads), arguments, 0, stream);
}

static const char* describe(cudaError_t error) { return error == cudaSuccess ? nullptr : cudaGetErrorString(error); }

// Python has made `device` current. Setting it again binds its context to this thread, which our
// own copy of the CUDA runtime needs.
const char* check_device(int device) {
  if (const char* error = describe(cudaSetDevice(device))) return error;
  cudaFuncAttributes attributes;
  return describe(cudaFuncGetAttributes(&attributes, address_of(finish_kernel<float>)));
}

const char* run_on_cuda(const Call& call, const Grid& grid) {
  if (const char* error = describe(cudaSetDevice(grid.device))) return error;
  return describe(call.in_float64() ? launch<double>(call, grid) : launch<float>(call, grid));
}

}  // namespace smoothciou
