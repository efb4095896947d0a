// The CPU driver: picks an instruction set, and shares the rows among threads.
#pragma once

#include <vector>

#include "call.h"

namespace smoothciou {

using SumRows = Totals(const Call& call, int64_t begin, int64_t end);
SumRows sum_rows_portable, sum_rows_avx2, sum_rows_avx512;

struct InstructionSet {
  const char* name;
  SumRows* sum_rows;
};

// Those that were built and that this CPU has, fastest first.
const std::vector<InstructionSet>& instruction_sets();

void run_on_cpu(const Call& call, const InstructionSet& instruction_set, int max_threads);

}  // namespace smoothciou
