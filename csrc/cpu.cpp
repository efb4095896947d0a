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

static void scale_rows(const Scaling& scaling, int64_t begin, int64_t end) {
  with_floats(scaling.grad, [&](auto* grad) {
    for (int64_t at = scaling.numbers * begin; at < scaling.numbers * end; ++at) encode(scaling.kept[at] * scaling.upstream, grad[at]);
  });
}

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> found;
#ifdef SMOOTHCIOU_HAS_AVX512
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq")) found.push_back(avx512);
#endif
#ifdef SMOOTHCIOU_HAS_AVX2
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back(avx2);
#endif
#ifdef SMOOTHCIOU_HAS_PORTABLE
    found.push_back(portable);
#endif
    found.push_back({"scalar", sum_rows<float>, scale_rows});
    return found;
  }();
  return sets;
}

// A gradient this large is fresh from the system, and faulting it in by small pages costs as much as the maths.
static void prefer_huge_pages([[maybe_unused]] const Operand& grad, [[maybe_unused]] int64_t size) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20, kAlwaysFresh = 32 << 20;
  if (!grad.data) return;
  with_floats(grad, [&](auto* data) {
    const uintptr_t begin = (uintptr_t(data) + kHugePage - 1) & -kHugePage, end = uintptr_t(data + size) & -kHugePage;
    if (end >= begin + kAlwaysFresh) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
  });
#endif
}

// Calls `use` with each chunk's first row and its end.
template <class Use>
static void share_chunks(int64_t rows, int max_threads, Use use) {
  const int64_t chunks = (rows + kChunkRows - 1) / kChunkRows;
  const int64_t threads = std::max<int64_t>(1, std::min<int64_t>(max_threads, chunks / kChunksPerThread));
  // Each thread takes one stretch, so that no two fault in the same page of a fresh output.
  const auto work = [&](int64_t thread) {
    for (int64_t chunk = chunks * thread / threads; chunk < chunks * (thread + 1) / threads; ++chunk) {
      use(chunk * kChunkRows, std::min(rows, (chunk + 1) * kChunkRows));
    }
  };
  std::vector<std::thread> helpers;
  helpers.reserve(threads - 1);
  for (int64_t thread = 1; thread < threads; ++thread) {
    try {
      helpers.emplace_back(work, thread);
    } catch (const std::system_error&) {
      work(thread);  // the process may start no more threads
    }
  }
  work(0);
  for (std::thread& helper : helpers) helper.join();
}

static Totals sum_chunks(const Call& call, SumRows* sum, int max_threads) {
  prefer_huge_pages(call.grad_pred, call.rows * call.numbers());
  prefer_huge_pages(call.grad_target, call.rows * call.numbers());
  std::vector<Totals> partials((call.rows + kChunkRows - 1) / kChunkRows);
  share_chunks(call.rows, max_threads, [&](int64_t begin, int64_t end) { partials[begin / kChunkRows] = sum(call, begin, end); });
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

void run_on_cpu(const Scaling& scaling, const InstructionSet& instruction_set, int max_threads) {
  prefer_huge_pages(scaling.grad, scaling.rows * scaling.numbers);
  share_chunks(scaling.rows, max_threads, [&](int64_t begin, int64_t end) { instruction_set.scale_rows(scaling, begin, end); });
}

}  // namespace smoothciou
