// The CPU driver: picks an instruction set, and shares the rows among threads.
#pragma once

#include <vector>

#include "call.h"

namespace smoothciou {

// A float32 gradient that forward kept, to be multiplied by `upstream` and only then rounded into `grad`.
struct Scaling {
  const float* kept;
  float upstream;
  Operand grad;
  int64_t rows;
  int numbers;  // in a box
};

using SumRows = Totals(const Call& call, int64_t begin, int64_t end);
using ScaleRows = void(const Scaling& scaling, int64_t begin, int64_t end);
using ScoreRows = void(const Call& call, int64_t begin, int64_t end);

struct InstructionSet {
  const char* name;
  SumRows* sum_rows;
  ScaleRows* scale_rows;
  ScoreRows* (*scorer)(const Call& call);  // for one formula's scores of upright boxes; null if it has no loop of its own
};

extern const InstructionSet portable, avx2, avx512;

// Those that were built and that this CPU has, fastest first.
const std::vector<InstructionSet>& instruction_sets();

void run_on_cpu(const Call& call, const InstructionSet& instruction_set, int max_threads);
void run_on_cpu(const Scaling& scaling, const InstructionSet& instruction_set, int max_threads);

}  // namespace smoothciou
