// The CUDA driver. Both functions return CUDA's message, or null on success.
#pragma once

#include "call.h"

namespace smoothciou {

struct Grid {
  int device;
  void* stream;
  int blocks, threads;  // threads: a multiple of 32, at most 512
  Totals* partials;     // one for each block, if several blocks reduce
};

const char* check_device(int device);
const char* run_on_cuda(const Call& call, const Grid& grid);

}  // namespace smoothciou
