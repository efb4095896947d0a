#include "cpu.h"

#include <algorithm>
#include <system_error>
#include <thread>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "rows.h"

namespace smoothciou {

// Chunks are summed in order, so the result does not depend on the number of threads.
constexpr int64_t kChunkRows = 16384;
constexpr int64_t kChunksPerThread = 2;  // less work than this does not pay for starting a thread

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> found;
#ifdef SMOOTHCIOU_HAS_AVX512
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) found.push_back({"avx512", sum_rows_avx512});
#endif
#ifdef SMOOTHCIOU_HAS_AVX2
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back({"avx2", sum_rows_avx2});
#endif
#ifdef SMOOTHCIOU_HAS_PORTABLE
    found.push_back({"portable", sum_rows_portable});
#endif
    found.push_back({"scalar", sum_rows<float>});
    return found;
  }();
  return sets;
}

// A gradient this large is fresh from the system, and faulting it in by small pages costs as much as the maths.
static void prefer_huge_pages([[maybe_unused]] const Operand& grad, [[maybe_unused]] int64_t rows) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20, kAlwaysFresh = 32 << 20;
  if (!grad.data) return;
  with_floats(grad, [&](auto* data) {
    const uintptr_t begin = (uintptr_t(data) + kHugePage - 1) & -kHugePage, end = uintptr_t(data + 4 * rows) & -kHugePage;
    if (end >= begin + kAlwaysFresh) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  });
#endif
}

static Totals sum_chunks(const Call& call, SumRows* sum, int max_threads) {
  const int64_t chunks = (call.rows + kChunkRows - 1) / kChunkRows;
  const int64_t threads = std::max<int64_t>(1, std::min<int64_t>(max_threads, chunks / kChunksPerThread));
  prefer_huge_pages(call.grad_pred, call.rows);
  prefer_huge_pages(call.grad_target, call.rows);
  std::vector<Totals> partials(chunks);
  // Each thread takes one stretch, so that no two fault in the same page of a fresh output.
  const auto work = [&](int64_t thread) {
    for (int64_t chunk = chunks * thread / threads; chunk < chunks * (thread + 1) / threads; ++chunk) {
      partials[chunk] = sum(call, chunk * kChunkRows, std::min(call.rows, (chunk + 1) * kChunkRows));
    }
  };
  std::vector<std::thread> helpers;
  helpers.reserve(threads);
  for (int64_t thread = 1; thread < threads; ++thread) {
    try {
      helpers.emplace_back(work, thread);
    } catch (const std::system_error&) {
      work(thread);  // the process may start no more threads
    }
  }
  work(0);
  for (std::thread& helper : helpers) helper.join();
  Totals totals{0, 0};
  for (const Totals& partial : partials) totals = {totals.loss + partial.loss, totals.count + partial.count};
  return totals;
}

void run_on_cpu(const Call& call, const InstructionSet& instruction_set, int max_threads) {
  SumRows* sum = call.in_float64() ? sum_rows<double> : instruction_set.sum_rows;
  const Totals totals = call.rows <= kChunkRows ? sum(call, 0, call.rows) : sum_chunks(call, sum, max_threads);
  if (!reduces(call)) return;
  if (call.in_float64()) write_reduced<double>(call, totals);
  else write_reduced<float>(call, totals);
}

}  // namespace smoothciou
